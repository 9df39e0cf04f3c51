"""Class imbalance: detecting it, and sampling so that rare classes are represented."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from casemate.data.examples import Examples
from casemate.data.labels import are_labels
from casemate.data.sampling import sample_stratified
from casemate.runtime.randomness import Randomness, derive_seed
from casemate.runtime.rows import find_true_indices

# Among 1,000 equally likely classes, the extreme counts differ by about 4.5 standard deviations.
MIN_COUNT_DEVIATIONS = 5
TARGET_CLASS_SIZE = 50
MAX_UNAUDITED_COUNT = 1000


def is_imbalanced(class_counts: Iterable[int], min_ratio: float) -> bool:
    """Return whether `class_counts` differ by a factor of `min_ratio`, beyond sampling noise."""
    counts = [count for count in class_counts if count]
    largest, smallest = max(counts, default=0), min(counts, default=0)
    noise = MIN_COUNT_DEVIATIONS * math.sqrt(largest + smallest)
    return largest >= min_ratio * smallest and largest - smallest > noise


def resample_indices(indices: Tensor, weights: Tensor, random: Randomness) -> Tensor:
    """Resample `indices` with replacement, in proportion to `weights`.

    Systematic resampling: every count is its expected value, rounded up or down.
    """
    count, order = len(indices), random.permutation(len(indices))
    bounds = weights[order].double().cumsum(0)
    offset = random.uniform(bounds[:1])
    points = (torch.arange(count, device="cpu") + offset) * bounds[-1] / count
    return indices[order[torch.searchsorted(bounds, points).clamp_max(count - 1)]]


def sample_unaudited(examples: Examples, limit: int | None, seed: int) -> Examples | None:
    """Sample `examples` outside an audit's sample of `limit`, to top up its small classes."""
    if limit is None or limit >= len(examples) or not are_labels(examples.targets):
        return None
    is_audited = torch.zeros(len(examples), dtype=torch.bool)
    is_audited[sample_stratified(examples, limit, seed)] = True
    labels = examples.targets.unique()
    class_size = min(TARGET_CLASS_SIZE, MAX_UNAUDITED_COUNT // len(labels))
    order = Randomness(derive_seed(seed, "unaudited")).permutation(len(examples))
    is_selected = torch.zeros_like(is_audited)
    for label in labels if class_size else ():
        members = order[examples.targets[order] == label]
        missing_count = max(0, class_size - int(is_audited[members].sum()))
        is_selected[members[~is_audited[members]][:missing_count]] = True
    return examples.subset(find_true_indices(is_selected)) if is_selected.any() else None
