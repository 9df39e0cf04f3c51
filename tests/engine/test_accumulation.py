"""Gradient accumulation, compared with training on unsplit batches."""

import pytest
import torch
from support.cluster import build_blob_splits, build_smooth_net, flatten_weights
from support.training import THREAT

import casemate as cm
from casemate import methods
from casemate.engine.batch_slice import MAX_SHARED_RANDOM_VALUES, BatchSlice, SliceRandomness
from casemate.runtime.randomness import Randomness


def train_model(model=None, threat=THREAT, **options):
    """Batches of 12, 12 and 11, which do not all divide equally."""
    options = {"epochs": 1, "batch_size": 12, "optimiser": "sgd", "bf16": False} | options
    run = cm.harden(model or build_smooth_net(), build_blob_splits(), threat, **options)
    return flatten_weights(run.model), run.history.epochs[-1].losses


pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")


@pytest.mark.parametrize(
    "options",
    [
        {"method": methods.PgdAt(steps=2), "augment": "crop-flip", "class_weights": [1, 2, 3]},
        {"method": methods.Trades(steps=2), "addons": ["awp", "ema"], "optimiser": "adamw"},
        {"method": methods.Mma(steps=2, bisections=2)},
        {"method": "elle", "addons": ["awp"]},
        {"method": methods.Msd(steps=2, combine="average"), "threat": THREAT | cm.L2(0.2)},
    ],
    ids=["pgd-at", "trades", "mma", "elle", "msd"],
)
def test_accumulation_matches_the_update_of_the_unsplit_batch(options):
    (expected, losses), (actual, accumulated_losses) = (
        train_model(**options),
        train_model(accumulate=5, **options),
    )
    assert (expected - flatten_weights(build_smooth_net())).abs().max() > 1e-3
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)
    assert accumulated_losses == pytest.approx(losses)


def measure_peak_activations(accumulate):
    """Return the peak number of activation values that autograd saves during a step."""
    sizes = [0, 0]

    class SavedActivation:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            self.size = tensor.numel() if tensor.shape[1:] == (2, 8, 8) else 0
            sizes[0] += self.size
            sizes[1] = max(sizes)

        def __del__(self):
            sizes[0] -= self.size

    class PeakRecorder(methods.Addon):
        def before_epoch(self, session):
            sizes[1] = 0

        def after_update(self, session):
            peaks.append(sizes[1])

    peaks = []
    with torch.autograd.graph.saved_tensors_hooks(SavedActivation, lambda saved: saved.tensor):
        train_model(
            method=methods.Trades(steps=2), addons=["awp", PeakRecorder], accumulate=accumulate
        )
    return peaks[-1]


def test_accumulation_divides_peak_memory():
    assert measure_peak_activations(1) == 4 * measure_peak_activations(4) > 0


class LateCacheReader(methods.Addon):
    def feed(self, session, batch):
        session.step_cache["seen"] = batch
        return batch

    def after_update(self, session):
        session.state["seen"] = session.step_cache["seen"].index


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"method": "free"}, "free makes its own updates"),
        ({"method": "atda"}, "atda needs the whole batch"),
        ({"method": "fast", "addons": ["coral-mmd"]}, "or an add-on, needs the whole batch"),
        ({"method": "fast", "addons": [LateCacheReader]}, "reads the batch after its update"),
    ],
)
def test_accumulation_rejects_incompatible_hooks(options, reason):
    with pytest.raises(cm.CasemateError, match=f"{reason}.*omit accumulate"):
        train_model(accumulate=2, **options)


def test_slice_randomness_matches_the_unsplit_batch():
    def draw_values(random, count):
        like = torch.empty(count, 5)
        uniform, normal = random.uniform(like, -1, 1), random.normal(like)
        return torch.cat(
            [uniform, normal, random.integers(9, (2, count)).T, random.sample_signs(like)], 1
        )

    slices = BatchSlice(0, 7, 7).split(3)
    samples = [draw_values(SliceRandomness(3, "cpu", piece), piece.count) for piece in slices]
    assert torch.equal(torch.cat(samples), draw_values(Randomness(3), 7))


@pytest.mark.parametrize(("shape", "batch_size"), [((3,), 4), ((2,), 2 * MAX_SHARED_RANDOM_VALUES)])
def test_slice_randomness_differs_between_slices_for_other_shapes(shape, batch_size):
    first, second = (
        SliceRandomness(3, "cpu", BatchSlice(start, 2, batch_size)) for start in (0, 2)
    )
    assert not torch.equal(first.uniform(torch.empty(shape)), second.uniform(torch.empty(shape)))
