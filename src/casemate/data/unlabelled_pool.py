"""Reading the `unlabeled` argument as examples that match the training set."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from casemate.data import npz
from casemate.data.arrays import as_inputs, from_unlabelled_array
from casemate.data.builtin_datasets import find_dataset_name
from casemate.data.class_directories import list_example_files
from casemate.data.class_names import ClassNames
from casemate.data.datasets import read_dataset
from casemate.data.examples import Examples, InMemory, Splits, Subset
from casemate.data.image import idx, manifests
from casemate.data.image.geometry import SizePolicy
from casemate.data.image.lazy_images import ImageFiles
from casemate.data.labels import UNLABELLED, build_null_targets, check_labels
from casemate.data.loaders import INPUT_KEYS, LABEL_KEYS, SampleReader
from casemate.data.reading import read_examples, read_splits, read_unlabelled
from casemate.errors import CasemateError
from casemate.runtime.rows import find_true_indices


def read_unlabelled_pool(
    source: Any,
    splits: Splits,
    prepare: Callable[[Examples], Examples],
    class_count: int,
    *,
    keep_labels: bool,
) -> tuple[Examples, Tensor]:
    """Return the examples of `source` that are not held out in `splits`, and their fingerprints.

    Args:
        source: The unlabelled data. If it has splits, only the training split is read.
        prepare: Converts examples to the device and units of training.
        class_count: The model's number of classes.
        keep_labels: Whether to keep any labels that `source` has.
    """
    pool = prepare(_read_source(source, splits.train, keep_labels))
    held_out = [prepare(part).compute_fingerprints() for part in (splits.validation, splits.test)]
    pool, fingerprints = _exclude_held_out(pool, torch.cat(held_out))
    if keep_labels:
        check_labels(pool.subset(find_true_indices(pool.targets != UNLABELLED)), class_count)
    else:
        pool.targets = build_null_targets(len(pool))
    return pool, fingerprints


def _read_source(source: Any, train: Examples, keep_labels: bool) -> Examples:
    classes = train.classes if keep_labels else None
    if isinstance(source, Tensor | np.ndarray):
        pool: Examples = InMemory(as_inputs(source), build_null_targets(len(source)))
    elif isinstance(source, str | PathLike):
        pool = _read_location(source, SizePolicy(train.geometry), classes, keep_labels)
    elif isinstance(source, Examples) or (isinstance(source, tuple) and len(source) == 2):
        pool = read_examples(source, geometry=train.geometry, classes=classes)
    else:
        pool = _read_samples(source, SizePolicy(train.geometry), classes)
    if not len(pool):
        raise CasemateError("unlabeled has no examples; give at least one, or leave it out.")
    actual, expected = map(_describe_inputs, (pool, train))
    if actual != expected:
        problem = f"The unlabelled inputs are {actual} but the training inputs are {expected}"
        raise CasemateError(f"{problem}; give inputs of the same form.")
    return pool


def _exclude_held_out(pool: Examples, held_out: Tensor) -> tuple[Examples, Tensor]:
    fingerprints = pool.compute_fingerprints()
    indices = find_true_indices(~torch.isin(fingerprints, held_out))
    if not len(indices):
        raise CasemateError(
            "Every unlabelled example is a validation or test example, and training on those would "
            "overstate robustness; give other inputs."
        )
    if count := len(pool) - len(indices):
        problem = f"{count} unlabelled examples are validation or test examples"
        warnings.warn(f"{problem}, and are left out of training.", stacklevel=4)
    return Subset(pool, indices), fingerprints[indices]


def _read_location(
    location: Any, policy: SizePolicy, classes: ClassNames | None, keep_labels: bool
) -> Examples:
    path = Path(location).expanduser()
    if not location or not (path.exists() or find_dataset_name(str(location))):
        raise CasemateError(f"There is no file or directory {str(location)!r}; correct unlabeled.")
    if not path.exists() or path.suffix.lower() in manifests.SUFFIXES:
        return read_splits(location, geometry=policy.forced, classes=classes).train
    if path.is_dir() and idx.find_idx_files(path, "images"):
        return _get_training_split(path, idx.read_idx(path, policy, classes))
    if idx.FILE_NAME.fullmatch(path.name):
        return from_unlabelled_array(idx.load_idx(path), policy)
    if path.suffix.lower() == ".npz" and path.is_file():
        if (x := npz.load_training_inputs(path, skip_labelled=keep_labels)) is not None:
            return from_unlabelled_array(x, policy)
        return _get_training_split(path, npz.read_npz(path, policy, classes))
    if classes and path.is_dir() and (files := list_example_files(path, "images")):
        indices = {name: index for index, name in enumerate(classes)}
        targets = [indices.get(file.parent.name, UNLABELLED) for file in files]
        return ImageFiles(files, torch.tensor(targets), classes, policy)
    return read_unlabelled(path, geometry=policy.forced)


def _get_training_split(path: Path, parts: Mapping[str, Examples]) -> Examples:
    if "train" not in parts:
        raise CasemateError(f"{path} has only held-out splits; give one with a train split.")
    return parts["train"]


def _read_samples(source: Any, policy: SizePolicy, classes: ClassNames | None) -> Examples:
    has_samples = hasattr(source, "__iter__") or hasattr(source, "__getitem__")
    if isinstance(source, Mapping | Splits) or not has_samples:
        remedy = "give a tensor, an array, a Dataset, a DataLoader or a path"
        raise CasemateError(f"unlabeled is of type {type(source).__name__}; {remedy}.")
    samples = SampleReader(source)
    if samples.has_custom_collate or (classes and hasattr(samples.dataset, "classes")):
        return read_dataset(source, policy, classes)
    return read_dataset(_iterate_pairs(samples), policy, classes)


def _iterate_pairs(samples: SampleReader) -> Iterator[tuple[Any, Any]]:
    """Yield each of `samples` as (input, label), with `UNLABELLED` if it has no label."""
    dataset, keys = samples.dataset, samples.keys
    for sample in dataset if keys is None else (dataset[key] for key in keys):
        if isinstance(sample, Mapping):
            x, y = ([sample[k] for k in names if k in sample] for names in (INPUT_KEYS, LABEL_KEYS))
            sample = [*(x[:1] or [sample]), *y]
        parts = [*sample, UNLABELLED] if isinstance(sample, tuple | list) else [sample, UNLABELLED]
        yield parts[0], parts[1]


def _describe_inputs(examples: Examples) -> str:
    shape, padding = examples.input_shape, "" if examples.lengths is None else " with lengths"
    return "text" if shape is None else f"of shape {shape}{padding}"
