"""Training, validation and test splits: recognising existing ones and creating missing ones."""

import warnings

import numpy as np
import pandas as pd
import torch
from numpy import ndarray
from torch import Tensor

from casemate.data import duplicates
from casemate.data.class_names import MAX_CLASSES
from casemate.data.examples import Examples, Splits
from casemate.data.labels import are_labels
from casemate.errors import CasemateError
from casemate.runtime.randomness import Randomness, derive_seed
from casemate.runtime.rows import find_true_indices

ExamplesBySplit = dict[str, Examples]
"""Examples under "train", "validation" and "test". Data without splits is all "train"."""
SplitSizes = list[tuple[float, int]]
"""For each split to create, its fraction of the remaining examples and its maximum size."""

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "testset", "t10k"], "test"),
}
TEST_FRACTION, MAX_TEST_SIZE = 0.2, 10_000
VALIDATION_FRACTION, MAX_VALIDATION_SIZE = 0.1, 1_000
DEFAULT_SPLIT_SIZES = [(TEST_FRACTION, MAX_TEST_SIZE), (VALIDATION_FRACTION, MAX_VALIDATION_SIZE)]


def parse_split_name(name: str) -> str | None:
    """Return "train", "validation" or "test" if `name` is a spelling of one, or else None."""
    return SPLIT_NAMES.get(name.lower().replace("_", "").replace(" ", "").replace("-", ""))


def partition_by_split(examples: Examples, splits: list[str]) -> ExamplesBySplit:
    """Partition `examples` by `splits`, the split name of each example."""
    return {
        name: examples.subset(find_true_indices(torch.tensor([split == name for split in splits])))
        for name in dict.fromkeys(splits)
    }


def get_held_out_split(parts: ExamplesBySplit) -> Examples:
    """Return the test split of `parts`, or else the validation split, or else the training one."""
    return next(parts[name] for name in ("test", "validation", "train") if name in parts)


def create_missing_splits(parts: ExamplesBySplit, seed: int) -> Splits:
    """Create the splits that `parts` lacks from its training split, using `seed`."""
    if "train" not in parts:
        names = " and a ".join(parts)
        raise CasemateError(f"The data has only a {names} split; add a train split to train on.")
    train = parts["train"]
    _require_class_numbers(train)
    # Datasets with only train and val publish their results on val, so it is the test split.
    held_out = [parts[name] for name in ("test", "validation") if name in parts]
    if len(held_out) < 2:
        random = Randomness(derive_seed(seed, "split"))
        groups = duplicates.find_first_occurrences(train.compute_duplicate_keys())
        sizes = DEFAULT_SPLIT_SIZES[len(held_out) :]
        indices, *created = _split_indices(_rank_classes(train), groups, sizes, random)
        held_out += map(train.subset, created)
        train = train.subset(indices)
    return Splits(train, validation=held_out[1], test=held_out[0])


def _require_class_numbers(train: Examples) -> None:
    """Reject huge labels, because a model gets an output for every index up to the largest."""
    if are_labels(train.targets) and train.class_count > max(MAX_CLASSES, len(train)):
        name, label = train.describe_example(int(train.targets.argmax())), int(train.targets.max())
        problem = f"The label of {name} is {label}, and the limit is {MAX_CLASSES:,} classes"
        raise CasemateError(f"{problem}; number the classes from 0.")


def _rank_classes(examples: Examples) -> ndarray:
    """Return dense class indices in the narrowest dtype, for which NumPy uses radix sort."""
    if not are_labels(examples.targets):
        return np.zeros(len(examples), np.uint8)
    ranks, labels = pd.factorize(examples.targets.numpy(), sort=True)
    return np.asarray(ranks, np.min_scalar_type(len(labels)))


def _split_indices(
    classes: ndarray, groups: ndarray, sizes: SplitSizes, random: Randomness
) -> list[Tensor]:
    """Return the training indices, and then those of each split in `sizes`."""
    count = len(groups)
    candidates = all_indices = np.arange(count)
    if duplicates.compute_group_design_effect(groups) > 1:
        candidates = duplicates.deduplicate_indices(groups, random)
    if held_out := _select_held_out(candidates, classes, groups, sizes, random):
        trained = np.flatnonzero(~_build_mask(groups[np.concatenate(held_out)], count)[groups])
        if surplus := count - len(trained) - sum(map(len, held_out)):
            message = (
                f"The {count:,} examples have only {len(candidates):,} different inputs. Each "
                f"held-out input counts once, so {surplus:,} duplicates are left out."
            )
            warnings.warn(message, duplicates.DuplicateDataWarning, stacklevel=2)
    elif held_out := _select_held_out(all_indices, classes, all_indices, sizes, random):
        message = "Very few inputs are distinct, so held-out examples repeat training examples."
        warnings.warn(message, duplicates.DuplicateDataWarning, stacklevel=2)
        trained = np.flatnonzero(~_build_mask(np.concatenate(held_out), count))
    else:
        problem = "There are too few examples to set some aside for validation and testing"
        raise CasemateError(f"{problem}; give at least 3 of each class.")
    return [torch.from_numpy(indices) for indices in (trained, *held_out)]


def _select_held_out(
    indices: ndarray, classes: ndarray, groups: ndarray, sizes: SplitSizes, random: Randomness
) -> list[ndarray] | None:
    """Select some of `indices` for each split in `sizes`; None if there are too few.

    `groups` gives each example's first duplicate. `indices` has all or one of each group.
    """
    # A group is represented by its first index, so the split does not depend on the hashes.
    row_groups = groups[indices]
    group_sizes = np.bincount(row_groups, minlength=len(groups)).astype(np.int32)[row_groups]
    is_leader = (row_groups == indices) | (group_sizes == 1)
    leaders, group_sizes = indices[is_leader], group_sizes[is_leader]
    held_out = []
    for fraction, maximum in sizes:
        count = min(maximum, max(round(fraction * int(group_sizes.sum())), 1))
        chosen = _select_groups(classes[leaders], group_sizes, count, maximum, random)
        if not len(chosen):
            return None
        held_out.append(indices[_build_mask(groups[leaders[chosen]], len(groups))[row_groups]])
        is_left = ~_build_mask(chosen, len(leaders))
        leaders, group_sizes = leaders[is_left], group_sizes[is_left]
    return held_out


def _select_groups(
    classes: ndarray, sizes: ndarray, count: int, maximum: int, random: Randomness
) -> ndarray:
    """Select groups with about `count` examples in total, leaving a group of each class."""
    order = random.permutation(len(classes)).numpy()
    order = order[classes[order].argsort(stable=True)]
    group_counts = np.bincount(classes)
    group_counts = group_counts[group_counts > 0]

    # Interleave classes in proportion to their size. A group larger than the split goes last.
    turns = [np.arange(n - 1, dtype=np.float32) / np.float32(n) for n in group_counts]
    turn, order = np.concatenate(turns), np.delete(order, group_counts.cumsum() - 1)
    turn += (sizes > count)[order]
    queue = random.permutation(len(order)).numpy()
    if len(queue) > maximum:  # No more groups than this are taken, so the rest need no sorting.
        queue = queue[(turn <= np.partition(turn, maximum)[maximum])[queue]]
    queue = queue[turn[queue].argsort(stable=True)]
    queued_sizes = sizes[order[queue]]
    every_class = min(maximum, int(queued_sizes[turn[queue] == 0].sum()))
    return order[queue[queued_sizes.cumsum() - queued_sizes < max(count, every_class)]]


def _build_mask(indices: ndarray, size: int) -> ndarray:
    mask = np.zeros(size, bool)
    mask[indices] = True
    return mask
