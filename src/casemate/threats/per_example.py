"""Threat options that are arrays, with a value for each feature or a row for each example."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import Examples, Splits
from casemate.errors import CasemateError
from casemate.threats.base import Threat


def convert_scalar(value: Any) -> Any:
    """Convert a one-element tensor or NumPy `value` to a Python number; pass others through."""
    if not isinstance(value, Tensor | np.ndarray | np.generic) or np.prod(value.shape) != 1:
        return value
    number = value.item()
    if value.dtype not in (torch.float32, np.float32) or not 0 < number < 2**24:
        return number
    # Recover the number before float32 rounded it: 8/255, or 0.06.
    fraction = round(number * 255) / 255
    is_fraction = number < 1 and np.float32(fraction) == np.float32(number)
    return fraction if is_fraction else float(str(np.float32(number)))


def convert_array(name: str, value: Any, dtype: torch.dtype) -> Tensor:
    """Copy the option `name` to the CPU, so that a later write to `value` has no effect."""
    try:
        values = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        return values.to("cpu", copy=True).to(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CasemateError(f"{name} must be an array of numbers, got {value!r:.60}.") from error


def has_example_rows(name: str, values: Tensor, input_shape: tuple[int, ...]) -> bool:
    """Return whether `values` has a row for each example; the rest must fit `input_shape`."""
    shape, rank = tuple(values.shape), len(input_shape)
    if name == "eps" and len(shape) == 1 and shape != input_shape:
        return True
    padded = (1,) * (rank + 1 - len(shape)) + shape
    sizes = zip(padded[1:], input_shape, strict=True)
    if len(shape) > rank + 1 or any(size not in (1, expected) for size, expected in sizes):
        raise CasemateError(
            f"The threat's {name} has shape {shape}, and each input has shape {input_shape}; give "
            "one value for each feature, or such values for each example."
        )
    return padded[0] > 1


@dataclass(frozen=True, eq=False)
class ExampleRows:
    """Which row of a threat's arrays belongs to each example, under any subset or order.

    Attributes:
        rows: The row for each `Batch.source_index`; -1 for an example that has none.
    """

    rows: Tensor

    @classmethod
    def from_examples(cls, name: str, values: Tensor, examples: Examples) -> Self:
        """Map the rows of `values` to `examples`, or else to the data that they are a subset of."""
        source, source_indices = examples.locate_source(torch.arange(len(examples)))
        row_count, input_shape = len(values), examples.input_shape or ()
        if row_count == len(examples) == len(source_indices.unique()):
            rows = torch.full((len(source),), -1)
            return cls(rows.index_copy_(0, source_indices, torch.arange(row_count)))
        if row_count == len(source):
            return cls(torch.arange(row_count))
        raise CasemateError(
            f"The threat's {name} has shape {tuple(values.shape)}, and the data has "
            f"{len(source):,} examples of shape {input_shape}; give a row for each example, or "
            f"shape {(1, *input_shape)} with 1 for any dimension that it is constant along."
        )

    def contains_examples(self, examples: Examples) -> bool:
        source, source_indices = examples.locate_source(torch.arange(len(examples)))
        return len(source) == len(self.rows) and bool((self.rows[source_indices] >= 0).all())

    def get_rows(self, batch: Batch) -> Tensor:
        if batch.source_index is not None:
            indices = batch.source_index.cpu()
            if (indices < len(self.rows)).all() and (self.rows[indices] >= 0).all():
                return self.rows[indices]
        raise CasemateError(
            "The threat has a row for each example, and is applied here to other inputs, such as "
            "generated ones; give one eps and mask for all examples, or choose another method."
        )


def require_rows_for_training(threat: Threat, splits: Splits, *, has_pool: bool) -> None:
    """Reject a per-example `threat` if validation or unlabelled data would get unrelated rows."""
    if not threat.is_per_example:
        return
    train = splits.train.locate_source(torch.arange(0))[0]
    validation = splits.validation.locate_source(torch.arange(0))[0]
    if has_pool or validation is not train:
        source = "`unlabeled`" if has_pool else "the validation split"
        raise CasemateError(
            f"The threat has a row for each training example, and none for {source}; give one eps "
            "and mask for all examples, or the data as one pair (x, y) without `unlabeled`."
        )
