"""Stratified sampling of a dataset."""

import torch
from torch import Tensor

from casemate.data.examples import Examples
from casemate.data.labels import are_labels
from casemate.errors import require_count
from casemate.runtime.randomness import Randomness, derive_seed
from casemate.runtime.rows import find_true_indices

MAX_VARIED_INDICES = 200


def sample_stratified(examples: Examples, count: int, seed: int) -> Tensor:
    """Return `count` sorted indices of `examples`, with class proportions exact to one example.

    Every example is equally likely to be drawn, so accuracy on the sample is unbiased.
    """
    require_count("The number of examples", count)
    total = len(examples)
    if count >= total:
        return torch.arange(total)
    random = Randomness(derive_seed(seed, "sample"))
    order = random.permutation(total)
    if are_labels(examples.targets):
        order = order[examples.targets[order].argsort(stable=True)]
    evenly_spaced = (torch.arange(count) * total + random.integers(total, ())) // count
    return order[evenly_spaced].sort().values


def list_varied_indices(mask: Tensor, labels: Tensor) -> list[int]:
    """Return evenly spaced indices in `mask`, starting with one for each class in `labels`."""
    indices = find_true_indices(mask)
    indices = indices[:: len(indices) // MAX_VARIED_INDICES + 1]
    first: dict[int, int] = {}
    for index, label in zip(indices.tolist(), labels[indices].tolist(), strict=True):
        first.setdefault(label, index)
    return list(dict.fromkeys([*first.values(), *indices.tolist()]))
