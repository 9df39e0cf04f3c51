"""Base class of threats on numeric inputs with valid bounds and an optional mask."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.errors import CasemateError
from casemate.runtime.rows import spread
from casemate.threats.base import Threat
from casemate.threats.per_example import ExampleRows, convert_array, has_example_rows


@dataclass(frozen=True, kw_only=True)
class BoxedThreat(Threat):
    """A threat on numbers that must stay in a valid range.

    Args:
        bounds: The lowest and highest valid value: two numbers, or two arrays with one for each
            feature.
        mask: True for each feature that may change, or a row of those for each example. By
            default all may.
    """

    # Set on a copy by `resolve_for_data`. It is not a field, since it is not stored or compared.
    _example_rows: ClassVar[ExampleRows | None] = None

    bounds: tuple[Any, Any] = (0.0, 1.0)
    mask: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not bool((self._span >= 0).all() and self._span.max() > 0):
            raise CasemateError(f"bounds must be (lowest, highest) in order, got {self.bounds}.")
        if self.mask is not None:
            vars(self)["mask"] = convert_array("mask", self.mask, torch.bool)

    def resolve_for_data(self, examples: Examples) -> Threat:
        has_arrays = self._list_arrays() or any(bound.ndim for bound in self.input_bounds)
        if not has_arrays or (input_shape := examples.input_shape) is None:
            return self
        if any(has_example_rows("bounds", bound, input_shape) for bound in self.input_bounds):
            raise CasemateError(
                "The threat's bounds have a row for each example; give one value for each feature."
            )
        arrays = self._list_arrays()
        arrays = {name: x for name, x in arrays.items() if has_example_rows(name, x, input_shape)}
        if len({len(values) for values in arrays.values()}) > 1:
            shapes = " and ".join(str(tuple(values.shape)) for values in arrays.values())
            raise CasemateError(f"mask and eps have shapes {shapes}; give both a row per example.")
        if not arrays or (self._example_rows and self._example_rows.contains_examples(examples)):
            return self
        rows = ExampleRows.from_examples(*arrays.popitem(), examples)
        return self._replace_unchecked(_example_rows=rows)

    def describe(self) -> str:
        if self.mask is None:
            return self._describe_budget()
        percent = 100 * (int(self.mask.count_nonzero()) / max(self.mask.numel(), 1))
        return f"{self._describe_budget()} A mask allows this on {percent:.3g}% of the values."

    @abstractmethod
    def _describe_budget(self) -> str:
        """Return the text of `describe` without the mask."""

    @property
    def is_per_example(self) -> bool:
        return self._example_rows is not None

    def build_box(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the lowest and highest allowed value of each feature of `batch`.

        Masked features, padding and the missing cells of a table cannot move.
        """
        x = batch.x
        try:
            limits = [
                b if isinstance(b, int | float) else torch.as_tensor(b).to(x) for b in self.bounds
            ]
            # Widened to hold the clean input, which rounding may have left just outside.
            low, high = x.clamp_max(limits[0]), x.clamp_min(limits[1])
        except (RuntimeError, TypeError, ValueError) as error:
            raise CasemateError(
                f"The threat's bounds do not fit inputs of shape {tuple(x.shape[1:])}; "
                "give one value for each feature."
            ) from error
        masks = []
        if self.mask is not None:
            masks.append(self._select_rows("mask", self.mask, batch).to(x.device))
        if batch.lengths is not None:
            masks.append(torch.arange(x.shape[-1], device=x.device) < spread(batch.lengths, x))
        if (is_missing := batch.find_missing_values()) is not None:
            masks.append(~is_missing)
        for is_free in masks:
            low, high = low.where(is_free, x), high.where(is_free, x)
        return low, high

    def _list_arrays(self) -> dict[str, Tensor]:
        """Return the options that may have a row for each example."""
        return {} if self.mask is None else {"mask": self.mask}

    def _select_rows(self, name: str, values: Tensor, batch: Batch) -> Tensor:
        """Return the rows of `values` for `batch`, with as many dimensions as its inputs."""
        rank = batch.x.ndim
        if not has_example_rows(name, values, tuple(batch.x.shape[1:])):
            return values.reshape((1,) * (rank - values.ndim) + values.shape)
        if self._example_rows:
            rows = self._example_rows.get_rows(batch)
        elif len(values) == len(batch) > batch.index.max():
            rows = batch.index.cpu()
        else:
            raise CasemateError(
                f"The threat's {name} has {len(values):,} rows, and the batch has {len(batch):,} "
                "examples; give one value for each feature, or call resolve_for_data(examples)."
            )
        return spread(values[rows], batch.x) if values.ndim == 1 else values[rows]

    @property
    def input_bounds(self) -> tuple[Tensor, Tensor]:
        try:
            low, high = (torch.as_tensor(bound, dtype=torch.float64) for bound in self.bounds)
            torch.broadcast_tensors(low, high)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CasemateError(
                f"bounds must be (lowest, highest), got {self.bounds!r}."
            ) from error
        return low, high

    @property
    def _span(self) -> Tensor:
        low, high = self.input_bounds
        return high - low

    def _require_finite_bounds(self) -> None:
        if not self._span.isfinite().all():
            raise CasemateError(f"{self} needs finite bounds, got {self.bounds}; give finite ones.")
