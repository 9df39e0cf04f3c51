"""Conversion of labels to class indices, and checks of their range."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from casemate.data.examples import Examples
from casemate.errors import CasemateError, summarise_error

UNLABELLED = -1


def build_null_targets(count: int) -> Tensor:
    """Return `count` targets that are all `UNLABELLED`."""
    return torch.full((count,), UNLABELLED)


def convert_label(label: Any) -> Any:
    """Return `label` as a Python value if it is a tensor, and otherwise unchanged."""
    return label.tolist() if isinstance(label, Tensor) else label


def as_labels(y: Any, count: int) -> Tensor:
    """Convert `y` (a vector, a column or one-hot rows) to `count` int64 indices on the CPU."""
    values = as_label_array(y)
    if values.dtype.kind not in "biuf":
        raise CasemateError(f"The labels are of type {values.dtype}; give class numbers.")
    require_label_count(values, count)
    if not count:
        return torch.empty(0, dtype=torch.int64)
    if values.size == count:
        values = values.reshape(count)
    elif values.ndim == 2:
        values = _from_one_hot(values)
    else:
        raise CasemateError(f"The labels have shape {values.shape}; give one for each example.")
    invalid = np.flatnonzero((values != np.trunc(values * 1.0)) | (np.abs(values * 1.0) >= 2**62))
    if len(invalid):
        i = invalid[0]
        raise CasemateError(f"The label of example {i} is {values[i]}; give integer class numbers.")
    return torch.from_numpy(values.astype(np.int64))


def as_label_array(y: Any) -> np.ndarray:
    """Convert the labels `y`, of any container and type, to one array."""
    try:
        if isinstance(y, list | tuple):
            y = list(map(convert_label, y))
        elif isinstance(y, Tensor):
            y = y.detach().cpu()
            y = (y.double() if y.is_floating_point() else y).numpy()
        values = np.atleast_1d(np.asarray(y))
        return np.array(values.tolist()) if values.dtype == object else values
    except (ValueError, TypeError) as error:
        reason, remedy = summarise_error(error), "give one class for each example"
        raise CasemateError(f"The labels cannot be read ({reason}); {remedy}.") from error


def require_label_count(labels: np.ndarray, count: int) -> None:
    """Raise `CasemateError` unless there are `count` `labels`."""
    if len(labels) != count:
        raise CasemateError(f"There are {count} inputs and {len(labels)} labels; give one each.")


def _from_one_hot(values: np.ndarray) -> np.ndarray:
    invalid = np.flatnonzero(((values == 1).sum(1) != 1) | ((values != 0).sum(1) != 1))
    if len(invalid):
        problem = f"The labels have shape {values.shape} but row {invalid[0]} is not one-hot"
        raise CasemateError(f"{problem}; give one class number for each example.")
    return values.argmax(1)


def are_labels(targets: Tensor) -> bool:
    """Return whether `targets` are class indices, and not transcripts or measurements."""
    return targets.ndim == 1 and not targets.is_floating_point()


def check_labels(examples: Examples, class_count: int) -> None:
    """Raise `CasemateError` if a label of `examples` is outside 0 to `class_count` − 1."""
    labels = examples.targets
    if not are_labels(labels):
        return
    outside = ((labels < 0) | (labels >= class_count)).nonzero()
    if len(outside):
        index = int(outside[0])
        is_one_based = labels.min() >= 1 and labels.max() == class_count
        remedy = "if they count from 1, subtract 1" if is_one_based else "correct or remove it"
        raise CasemateError(
            f"The label of {examples.describe_example(index)} is {int(labels[index])}, but with "
            f"{class_count} classes labels run from 0 to {class_count - 1}; {remedy}."
        )
