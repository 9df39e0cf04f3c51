"""Checks that a model's scores depend neither on earlier calls nor on other rows of the batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.errors import CasemateError, summarise_error
from casemate.models.classifier import RESET_REMEDY, Classifier
from casemate.runtime.device import is_out_of_memory
from casemate.runtime.randomness import fork_global_rng

# Some accelerator kernels sum in no fixed order.
RELATIVE_TOLERANCE = 1e-4
# Relative changes of centred scores. Rounding stays below them, even in bf16.
MAX_DIRECTION_DRIFT, MAX_BINARY_DRIFT = 0.02, 0.05
# The batch sets the scales of dynamic int8 layers.
QUANTISED_DRIFT_FACTOR = 5
MIN_SPREAD, MAX_SPREAD = 1e-6, 1e12


def adapt_to_batch_sizes(classifier: Classifier, sample: Batch) -> Classifier:
    """Return a `classifier` that takes any batch size. Raise if earlier calls affect scores."""
    module = classifier.deployed
    pair = sample.select(torch.arange(2, device=sample.device) % len(sample))
    if _list_state(module):
        with _restore_state_on_exit(module):
            first = _compute_scores(classifier, pair)
            has_changed = not are_scores_equal(first, _compute_scores(classifier, pair))
        # A model with its own generator is not repeatable, whatever is restored.
        if has_changed and are_scores_equal(first, _compute_scores(classifier, pair)):
            raise CasemateError(
                "The model keeps state between calls, so the same input gets other scores each "
                f"time; {RESET_REMEDY}"
            )
    try:
        _compute_scores(classifier, sample.select(slice(0, 1)))
    except CasemateError:
        _compute_scores(classifier, pair)
        return classifier.replace(needs_two_rows=True)
    return classifier


def normalise_output_scale(classifier: Classifier, scores: Tensor) -> Classifier:
    """Return `classifier` with extreme `scores` rescaled by a power of two, which is exact."""
    finite = scores.nan_to_num(0.0, 0.0, 0.0)
    spread = float((finite.amax(1) - finite.amin(1)).median())
    if spread == 0 or MIN_SPREAD <= spread <= MAX_SPREAD or spread == math.inf:
        return classifier
    return classifier.replace(output_scale=2.0 ** -round(max(math.log2(spread), -120)))


def count_batch_dependent(classifier: Classifier, sample: Batch) -> int:
    """Count the examples of `sample` that a deterministic model scores differently alone."""
    singles = [classifier.scores(sample.select(slice(i, i + 1))) for i in range(len(sample))]
    scores = torch.stack([torch.cat(singles), classifier.scores(sample)]).nan_to_num(0.0, 0.0, 0.0)
    centred = scores - scores.mean(2, keepdim=True)
    factor = QUANTISED_DRIFT_FACTOR if classifier.breaks_ties else 1
    if classifier.class_count == 2:
        limit = factor * MAX_BINARY_DRIFT * centred[1].norm(dim=1).mean()
        return int(((centred[0] - centred[1]).norm(dim=1) > limit).sum())
    # A scale that the batch sets changes no decision.
    alone, together = nn.functional.normalize(centred, dim=2, eps=1e-30)
    return int(((alone - together).norm(dim=1) > factor * MAX_DIRECTION_DRIFT).sum())


def are_scores_equal(first: Tensor, second: Tensor) -> bool:
    """Return whether `first` and `second` are equal within `RELATIVE_TOLERANCE`."""
    first, second = first.nan_to_num(), second.nan_to_num()
    return bool((first - second).abs().max() <= RELATIVE_TOLERANCE * first.abs().max())


def _compute_scores(classifier: Classifier, sample: Batch) -> Tensor:
    try:
        with fork_global_rng(0, classifier.device):
            return classifier.scores(sample)
    except Exception as error:  # User code may raise any exception.
        if isinstance(error, CasemateError) or is_out_of_memory(error):
            raise
        raise CasemateError(
            f"The model fails on a batch of size {len(sample)} but not on an earlier one "
            f"({summarise_error(error)}). It must take any batch size. If it keeps state between "
            f"calls, {RESET_REMEDY}"
        ) from error


def _list_state(module: nn.Module) -> list[tuple[dict[str, Tensor | None], str, Tensor]]:
    """List the tensors that a forward pass may replace or overwrite, with their dict and key."""
    return [
        (attributes, name, value)
        for submodule in module.modules()
        for attributes in (vars(submodule), submodule._buffers)
        for name, value in attributes.items()
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_inference()
    ]


@contextmanager
def _restore_state_on_exit(module: nn.Module) -> Iterator[None]:
    saved = [(*entry, entry[2].detach().clone()) for entry in _list_state(module)]
    try:
        yield
    finally:
        for attributes, name, tensor, values in saved:
            # A read-only tensor is on the CPU, and a comparison elsewhere waits for the device.
            if not (tensor.is_cpu and tensor.equal(values)):
                tensor.data.copy_(values)
            attributes[name] = tensor
