"""Duplicate inputs, whose outcomes are correlated and so are not independent samples."""

import numpy as np
import pandas as pd
from torch import Tensor

from casemate.runtime.randomness import Randomness

# Public datasets have a few duplicates. Up to this, they widen an interval by under 2.5%.
NEGLIGIBLE_DESIGN_EFFECT = 1.05


class DuplicateDataWarning(UserWarning):
    """A warning about duplicates in the data or its splits, independent of the model."""


def compute_design_effect(duplicate_keys: Tensor) -> float:
    """Return the factor by which equal `duplicate_keys` raise the variance of an accuracy.

    This is Kish's design effect, the mean group size over examples; 1 if it is negligible.
    """
    return compute_group_design_effect(find_first_occurrences(duplicate_keys))


def compute_group_design_effect(groups: np.ndarray) -> float:
    """Return the design effect of `groups`, a result of `find_first_occurrences`."""
    sizes = np.bincount(groups)
    factor = int(sizes @ sizes) / max(len(groups), 1)
    return factor if factor > NEGLIGIBLE_DESIGN_EFFECT else 1.0


def find_first_occurrences(duplicate_keys: Tensor) -> np.ndarray:
    """Return, for each of `duplicate_keys`, the index of its first occurrence."""
    ordered = np.sort(duplicate_keys.numpy())
    if (ordered[1:] != ordered[:-1]).all():  # The usual case, and far cheaper than grouping.
        return np.arange(len(duplicate_keys))
    del ordered
    # Codes are numbered in order of first appearance.
    codes = pd.factorize(duplicate_keys.numpy())[0]
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))[codes]


def deduplicate_indices(groups: np.ndarray, random: Randomness) -> np.ndarray:
    """Return one sorted index from each of `groups`, at `random` so that labels stay unbiased."""
    ranks = np.empty(len(groups), np.int64)
    ranks[random.permutation(len(groups)).numpy()] = np.arange(len(groups))
    lowest = ranks.copy()
    np.minimum.at(lowest, groups, ranks)
    return np.flatnonzero(ranks == lowest[groups])
