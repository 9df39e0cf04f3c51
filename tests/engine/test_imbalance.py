"""Training defaults for imbalanced classes."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import casemate as cm
from casemate.data.examples import InMemory
from casemate.data.imbalance import resample_indices
from casemate.engine.defaults import resolve_recipe
from casemate.methods import Standard
from casemate.runtime.randomness import Randomness, fork_global_rng

CPU = torch.device("cpu")


def create_fraud_data(count, fraud_fraction, seed=0):
    """Overlapping classes, for which predicting no fraud is the most robust answer."""
    y = (torch.arange(count) < fraud_fraction * count).long()
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    x[:, :3] += 1.7 * y[:, None]
    return (0.5 + x / 12).clamp(0, 1), y


def create_model():
    with fork_global_rng(0, CPU):
        return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


@pytest.mark.parametrize(("count", "fraud_fraction"), [(1500, 0.05), (5000, 0.01)])
def test_harden_learns_a_rare_class_by_default(count, fraud_fraction):
    run = cm.harden(create_model(), create_fraud_data(count, fraud_fraction), "linf:0.03")
    x, y = create_fraud_data(1000, 0.5, seed=1)
    is_correct = (run.model(x).argmax(1) == y).float()
    assert min(is_correct[y == 0].mean(), is_correct[y == 1].mean()) > 0.75
    assert run.history.events == []


@pytest.mark.filterwarnings("ignore:The model has not learned")
@pytest.mark.parametrize("has_sampler", [False, True])
def test_validation_measures_balanced_accuracy(has_sampler):
    data = x, y = create_fraud_data(1000, 0.1)
    if has_sampler:
        sampler = WeightedRandomSampler(1 / y.bincount()[y].double(), len(y))
        data = DataLoader(TensorDataset(x, y), batch_size=50, sampler=sampler)
    constant_model = nn.Linear(8, 2)
    with torch.no_grad():
        constant_model.weight.zero_()
        constant_model.bias.copy_(torch.tensor([1.0, 0.0]))
    run = cm.harden(constant_model, data, "linf:0.03", epochs=1, learning_rate=0)
    assert run.history.epochs[0].metrics["clean"] == pytest.approx(0.5, abs=0.05)


def test_resample_indices_gives_each_index_its_expected_count():
    weights = torch.tensor([0.5] * 8 + [3.0] * 2)
    counts = resample_indices(torch.arange(10), weights, Randomness(0)).bincount()
    assert counts[8:].tolist() == [3, 3] and counts[:8].max() == 1 and counts.sum() == 10


@pytest.mark.parametrize(
    ("class_counts", "options", "class_sampling", "validation_size"),
    [
        ([990, 10], {}, pytest.approx((500 / 990, 50)), 4000),
        ([700, 300], {}, None, 256),
        ([500, 500, 1], {}, None, 256),
        ([990, 10], {"class_weights": "none"}, (), 256),
        ([990, 10], {"class_weights": "balanced"}, None, 4000),
        # Recipes that the first release stored.
        ([990, 10], {"stored": {"class_weights": None, "validation_size": 256}}, None, 256),
        ([990, 10], {"class_weights": [1, 9], "stored": {"validation_size": 256}}, None, 256),
    ],
)
def test_resolve_recipe_resamples_only_imbalanced_classes(
    class_counts, options, class_sampling, validation_size
):
    y = torch.repeat_interleave(torch.tensor(class_counts))
    train = InMemory(torch.zeros(len(y), 8), y)
    recipe = resolve_recipe(Standard(), create_model(), train, len(class_counts), **options)
    assert (recipe.class_sampling, recipe.validation_size) == (class_sampling, validation_size)
