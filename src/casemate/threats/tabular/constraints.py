"""Column constraints: their text form, and their values in the column's own units."""

import math
from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from casemate.errors import CasemateError
from casemate.threats.tabular.region import ColumnLayout

ANY, FIXED = "any", "fixed"

ColumnEncoding = Literal["number", "integer", "one-hot", "code"]


class ColumnConstraint(NamedTuple):
    """The allowed changes to one column, as plain data. None means no limit.

    Attributes:
        width: The number of input values that encode the column.
        max_decrease, max_increase: How far the value may move.
        low, high: The bounds of the value.
        codes: The valid values of a numerically coded categorical column.
    """

    name: str
    encoding: ColumnEncoding
    width: int
    max_decrease: float | None
    max_increase: float | None
    low: float | None
    high: float | None
    codes: tuple[float, ...] = ()

    @property
    def can_change(self) -> bool:
        if self.encoding in ("one-hot", "code"):
            return self.max_increase is None and max(self.width, len(self.codes)) > 1
        steps = self.max_decrease, self.max_increase
        span = math.inf if self.low is None or self.high is None else self.high - self.low
        furthest = min(max(math.inf if step is None else step for step in steps), span)
        return furthest >= 1 if self.encoding == "integer" else furthest > 0

    def __str__(self) -> str:
        if self.encoding in ("one-hot", "code"):
            return f"{self.name} to any category"
        if self.max_increase is None or self.max_decrease is None:
            return f"{self.name} to anything from {self.low:g} to {self.high:g}"
        if self.max_increase == self.max_decrease:
            return f"{self.name} by ±{self.max_increase:.4g}"
        return f"{self.name} by {0 - self.max_decrease:.4g} to {self.max_increase:+.4g}"


class ConstraintTensors(NamedTuple):
    """Column constraints as tensors, with an entry for each value of an input."""

    max_decrease: Tensor
    max_increase: Tensor
    low: Tensor
    high: Tensor
    layout: ColumnLayout


def normalise_budget(value: Any) -> str:
    """Convert a budget or bounds `value` to its stored text form: 2, 5%, 0..500 or any."""
    if isinstance(value, tuple | list) and len(value) == 2:
        return "..".join("" if end is None else normalise_budget(end) for end in value)
    if isinstance(value, Real) and not isinstance(value, bool):
        return f"{float(value):.15g}"
    return str(value).strip().lower()


def parse_budget(budget: str, span: float) -> tuple[float | None, float | None]:
    """Return the maximum decrease and increase under `budget` for a column of range `span`."""
    if budget in (ANY, FIXED):
        return (None, None) if budget == ANY else (0.0, 0.0)
    try:
        ends = [_parse_amount(end, span) for end in budget.split("..")]
    except ValueError:
        ends = []
    ends = [-ends[0], ends[0]] if len(ends) == 1 and not budget.startswith("+") else ends
    if len(ends) != 2 or not -math.inf < ends[0] <= 0 <= ends[1] < math.inf:
        raise CasemateError(
            f"Cannot read the budget {budget!r:.40}; write 2 or 5% for either way, 0..500 for "
            "a rise, -500..0 for a fall, any or fixed."
        )
    return abs(ends[0]), ends[1]


def _parse_amount(text: str, span: float) -> float:
    return float(text[:-1]) * span / 100 if text.endswith("%") else float(text)


def parse_bounds(text: str) -> tuple[float | None, float | None]:
    """Parse `text` such as 18..99, with None for an open end."""
    try:
        first, last = text.split("..")
        low, high = float(first or "-inf"), float(last or "inf")
    except ValueError:
        low = high = math.nan
    if not low <= high:
        raise CasemateError(f"Cannot read the bounds {text!r:.40}; write 18..99, 0.. or ..99.")
    return low if math.isfinite(low) else None, high if math.isfinite(high) else None


@lru_cache(maxsize=8)
def build_constraint_tensors(
    constraints: tuple[ColumnConstraint, ...], dtype: torch.dtype, device: torch.device
) -> ConstraintTensors:
    """Expand `constraints` to tensors of `dtype` on `device`."""
    # Cached, since a copy to a GPU synchronises. Autograd rejects tensors from inference mode.
    with torch.inference_mode(False):
        columns = torch.repeat_interleave(torch.tensor([rule.width for rule in constraints]))

        def expand_to_features(values: Sequence[float | None], default: float = math.inf) -> Tensor:
            filled = [default if value is None else value for value in values]
            return torch.tensor(filled, dtype=dtype)[columns].to(device)

        starts = torch.searchsorted(columns, torch.arange(len(constraints))).tolist()
        editable = [
            (i, rule) for i, rule in zip(starts, constraints, strict=True) if rule.can_change
        ]
        blocks = [slice(i, i + rule.width) for i, rule in editable if rule.encoding == "one-hot"]
        coded = [(i, rule.codes) for i, rule in editable if rule.encoding == "code"]
        codes = tuple((i, torch.tensor(values, dtype=dtype, device=device)) for i, values in coded)
        is_integer = expand_to_features([rule.encoding == "integer" for rule in constraints]).bool()
        layout = ColumnLayout(len(starts), columns.to(device), is_integer, tuple(blocks), codes)
        return ConstraintTensors(
            expand_to_features([rule.max_decrease for rule in constraints]),
            expand_to_features([rule.max_increase for rule in constraints]),
            expand_to_features([rule.low for rule in constraints], -math.inf),
            expand_to_features([rule.high for rule in constraints]),
            layout,
        )
