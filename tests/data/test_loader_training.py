"""The effect of a loader's sampler and a dataset's random transforms on training."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler, default_collate

import casemate as cm
from casemate.data.reading import read_examples
from casemate.errors import CasemateError
from casemate.methods import Addon

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")

X = torch.rand(100, 4, generator=torch.Generator().manual_seed(0)) / 2
Y = (torch.arange(100) < 10).long()
PAIRS = list(zip(X, Y, strict=True))
BALANCING_WEIGHTS = 1 / Y.bincount()[Y]


@dataclass(frozen=True, kw_only=True, repr=False)
class BatchRecorder(Addon):
    batches: list = field(default_factory=list)

    def feed(self, session, batch):
        self.batches.append(batch)
        return batch


def record_training(data):
    """Return the inputs, targets and indices of all training batches."""
    recorder, model = BatchRecorder(), nn.Linear(4, 2)
    cm.harden(model, data, "linf:0.01", method="standard", addons=[recorder], epochs=4)
    names = "inputs", "targets", "index"
    return [torch.cat([getattr(batch, name) for batch in recorder.batches]) for name in names]


class TransformedDataset(Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(X[index]), Y[index]


class BalancingSampler:
    def __iter__(self):
        return iter(torch.multinomial(BALANCING_WEIGHTS, 100, replacement=True).tolist())


def add_noise(x):
    return x + torch.rand(x.shape) / 2


def collate_with_noise(samples):
    x, y = default_collate(samples)
    return add_noise(x), y


@pytest.mark.parametrize(
    ("sampler", "epoch_length"),
    [(WeightedRandomSampler(BALANCING_WEIGHTS, 200), 144), (BalancingSampler(), 72)],
)
def test_harden_follows_a_class_balancing_sampler(sampler, epoch_length):
    loader = DataLoader(PAIRS, 10, sampler=sampler)
    assert len(read_examples(loader)) == 100
    _, targets, _ = record_training(loader)
    assert len(targets) == 4 * epoch_length
    assert 0.4 < targets.float().mean() < 0.6


@pytest.mark.parametrize(
    "data",
    [TransformedDataset(add_noise), DataLoader(PAIRS, 10, collate_fn=collate_with_noise)],
    ids=["dataset", "collate_fn"],
)
def test_harden_redraws_a_random_transform_in_each_epoch(data):
    inputs, _, indices = record_training(data)
    assert len(indices.unique()) <= 72 < len(inputs)
    assert len(inputs.unique(dim=0)) == len(inputs)
    assert torch.equal(record_training(data)[0], inputs)


def test_redraw_transforms_returns_self_for_a_deterministic_dataset():
    examples = read_examples(TransformedDataset(torch.sqrt))
    assert examples.redraw_transforms(1) is examples


def test_redraw_transforms_redraws_images_from_a_private_generator():
    generator = np.random.default_rng(0)
    data = TransformedDataset(
        lambda _: Image.fromarray(generator.integers(0, 256, (3, 5), np.uint8))
    )
    examples, indices = read_examples(data), torch.arange(4)
    redrawn = examples.subset(indices).redraw_transforms(1).load_inputs(indices)
    assert redrawn.shape == (4, 1, 3, 5)
    assert not torch.equal(redrawn, examples.load_inputs(indices))


def test_harden_rejects_a_random_transform_if_the_method_stores_perturbations():
    with pytest.raises(CasemateError, match="random transform"):
        cm.harden(nn.Linear(4, 2), TransformedDataset(add_noise), "linf:0.01", method="atta")
