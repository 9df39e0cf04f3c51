"""The threat to a table: a budget and bounds for each column, in its own units."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Self

import torch

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.tabular.encoded_table import MAX_EXACT_INTEGER
from casemate.data.tabular.schemas import TableSchema
from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt
from casemate.threats.base import Threat
from casemate.threats.tabular.column_lookup import (
    ColumnSelector,
    format_selector_options,
    match_columns,
    normalise_selectors,
    require_row_width,
    resolve_table_schema,
)
from casemate.threats.tabular.constraints import (
    ANY,
    FIXED,
    ColumnConstraint,
    ColumnEncoding,
    build_constraint_tensors,
    normalise_budget,
    parse_bounds,
    parse_budget,
)
from casemate.threats.tabular.region import TabularRegion

NAME_LIST_OPTIONS = ("fixed", "integer", "continuous", "categorical")
MAX_CODES = 256
MAX_DESCRIBED_COLUMNS = 8
# A fraction of a range may be slightly below the integer step that it equals.
ROUNDING_TOLERANCE = 1e-6


@register("threat", "columns", modalities=("table",))
@dataclass(frozen=True)
class ByColumn(Threat):
    """Each column of a table may change within a budget and bounds of its own.

    A budget is a number in the column's units, a fraction of its range such as "5%", a pair such as
    (0, 500) for the largest fall and rise, "any" or "fixed". Only "any" changes a category.

    Args:
        budget: The default budget of a column.
        budgets: A mapping from names or patterns to budgets. The last match applies.
        bounds: A mapping from names to (lowest, highest). By default a non-negative column stays
            non-negative, a binary one stays binary, and "any" keeps to the observed range.
        fixed: Columns that may not change.
        integer: Columns that move in integer steps; by default those that hold integers.
        continuous: Columns that may take fractions, although they hold integers.
        categorical: Columns whose numbers are codes, and may become only other codes.
        most: Maximum number of columns that may change in one row.
        factor: Multiplies the budgets, and `most`.
        rules: Set by `resolve_for_data`.
    """

    budget: Any = FIXED
    _: KW_ONLY
    budgets: Any = ()
    bounds: Any = ()
    fixed: Any = ()
    integer: Any = ()
    continuous: Any = ()
    categorical: Any = ()
    most: NonNegativeInt | None = None
    factor: NonNegativeFloat = 1.0
    rules: tuple[ColumnConstraint, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_budget(normalise_budget(self.budget), 1)
        vars(self).update(
            {name: normalise_selectors(name, getattr(self, name)) for name in NAME_LIST_OPTIONS},
            budget=normalise_budget(self.budget),
            budgets=_parse_named_values("budgets", self.budgets, lambda x: parse_budget(x, 1)),
            bounds=_parse_named_values("bounds", self.bounds, parse_bounds),
            rules=tuple(ColumnConstraint._make([*r[:-1], tuple(r[-1])]) for r in self.rules),
        )

    @classmethod
    def from_text(cls, budget: str, options: Sequence[str]) -> Self:
        """Parse the `budget` and `options` of `columns:5%:age=2:age@18..99:fixed=zip:most=3`."""
        if "=" in budget or "@" in budget:
            budget, options = FIXED, [budget, *options]
        parsed: dict[str, Any] = {name: [] for name in ("budgets", "bounds", *NAME_LIST_OPTIONS)}
        for option in options:
            key, value = (part.strip() for part in option.rsplit("=" if "=" in option else "@", 1))
            if "=" not in option:
                parsed["bounds"].append((key, value))
            elif key in NAME_LIST_OPTIONS:
                parsed[key] += value.split("+")
            elif key in ("most", "factor"):
                parsed[key] = int(value) if key == "most" else float(value)
            else:
                parsed["budgets"].append((key, value))
        return cls(budget, **parsed)

    def resolve_for_data(self, examples: Examples) -> Self:
        """Resolve `rules` from `examples`. They then hold for any data with the same columns."""
        width, schema = require_row_width(examples, self), examples.schema
        names = tuple(rule.name for rule in self.rules)
        same_names = not isinstance(schema, TableSchema) or schema.names == names
        if same_names and sum(rule.width for rule in self.rules) == width:
            return self
        rules = self._build_constraints(resolve_table_schema(examples), examples)
        if not any(rule.can_change for rule in rules):
            raise CasemateError(
                f"{self} lets no column change, as integers move in integer steps and "
                "categories only by NAME=any; give larger budgets, or add-only:10 for 0s and 1s."
            )
        return replace(self, rules=rules)

    def around(self, batch: Batch) -> TabularRegion:
        if not self.rules:
            raise CasemateError(f"{self} is unresolved; call threat.resolve_for_data(examples).")
        x = batch.x
        down, up, low, high, layout = build_constraint_tensors(self.rules, x.dtype, x.device)
        if not self.factor:
            return TabularRegion(batch, x, x, layout, 0)
        # A row that lies outside its bounds is left there, and may move towards them.
        low = torch.maximum(x - down * self.factor, torch.minimum(low, x))
        high = torch.minimum(x + up * self.factor, torch.maximum(high, x))
        fall = torch.minimum(down * self.factor + ROUNDING_TOLERANCE, x - low).floor_()
        rise = torch.minimum(up * self.factor + ROUNDING_TOLERANCE, high - x).floor_()
        low = (x - fall).where(layout.is_integer, low)
        high = (x + rise).where(layout.is_integer, high)
        if (is_missing := batch.find_missing_values()) is not None:
            # A missing number has no neighbours, so only the budget "any" can replace it.
            is_fixed = is_missing & up.isfinite()
            low, high = x.where(is_fixed, low), x.where(is_fixed, high)
        return TabularRegion(batch, low, high, layout, self._max_changed)

    def scaled(self, factor: float) -> Self | None:
        budgets = {self.budget, *(budget for _, budget in self.budgets)}
        if self.most is None and budgets <= {ANY, FIXED}:
            return None
        return self._replace_unchecked(factor=self.factor * factor)

    @property
    def input_bounds(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def describe(self) -> str:
        if not self.rules:
            return f"The attacker may change the columns of a row within {self}."
        editable = [rule for rule in self.rules if rule.can_change]
        listing = "; ".join(map(str, editable[:MAX_DESCRIBED_COLUMNS]))
        hidden_count = len(editable) - MAX_DESCRIBED_COLUMNS
        more = f"; and {hidden_count} more" if hidden_count > 0 else ""
        default_text = ""
        if self.budget.endswith("%") and ".." not in self.budget:
            default_text = f", by default by up to {self.budget} of the column's range"
        limit = "" if self.most is None else f", at most {self._max_changed} in a row"
        times = "" if self.factor == 1 else f", each {self.factor:g} times as far"
        count = f"{len(editable)} of the {len(self.rules)} columns"
        return f"The attacker may change {count}{limit}{default_text}: {listing}{more}{times}."

    def __str__(self) -> str:
        parts = [
            *([self.budget] if self.budget != FIXED or not self.budgets else []),
            *(f"{name}={budget}" for name, budget in self.budgets),
            *(f"{name}@{bounds}" for name, bounds in self.bounds),
            *format_selector_options(**{name: getattr(self, name) for name in NAME_LIST_OPTIONS}),
            *([] if self.most is None else [f"most={self.most}"]),
            *([] if self.factor == 1 else [f"factor={self.factor:g}"]),
        ]
        return ":".join(["columns", *parts])

    @property
    def _max_changed(self) -> int | None:
        most = self.most
        return None if most is None else math.floor(most * self.factor + ROUNDING_TOLERANCE)

    def list_unfrozen_columns(self, columns: TableSchema) -> list[str]:
        """Return the names in `columns` with a non-zero budget, even one too small to use."""
        budgets = dict.fromkeys((*columns.names, *columns.unencoded), self.budget)
        budgets |= {columns.names[i]: text for i, text in self._match_budgets(columns).items()}
        for pattern, budget in self._named_budgets:
            budgets |= {n: budget for n in columns.unencoded if _matches_pattern(n, pattern)}
        return [name for name, budget in budgets.items() if parse_budget(budget, 1) != (0, 0)]

    @property
    def _named_budgets(self) -> tuple[tuple[ColumnSelector, str], ...]:
        return *self.budgets, *((name, FIXED) for name in self.fixed)

    def _match_budgets(self, columns: TableSchema) -> dict[int, str]:
        """Return the explicit budget of each column that has one, by index."""
        budgets: dict[int, str] = {}
        for name, budget in self._named_budgets:
            unencoded = [other for other in columns.unencoded if _matches_pattern(other, name)]
            if name in unencoded and budget != FIXED:
                raise CasemateError(
                    f"The column {name!r} holds lists, or too many different values to search, so "
                    f"it cannot have the budget {budget!r}; make it fixed."
                )
            if not unencoded or any(_matches_pattern(other, name) for other in columns.names):
                budgets |= dict.fromkeys(match_columns([name], columns), budget)
        return budgets

    def _build_constraints(
        self, columns: TableSchema, examples: Examples
    ) -> tuple[ColumnConstraint, ...]:
        explicit = self._match_budgets(columns)
        bounds = {i: text for name, text in self.bounds for i in match_columns([name], columns)}
        declared: dict[ColumnEncoding, Any] = {"integer": self.integer, "number": self.continuous}
        declared["code"] = self.categorical
        by_index = {
            i: key for key, names in declared.items() for i in match_columns(names, columns)
        }
        rules = []
        for i, (name, kind) in enumerate(zip(columns.names, columns.kinds, strict=True)):
            default: ColumnEncoding = "number" if kind in ("number", "date") else "integer"
            encoding: ColumnEncoding = "one-hot" if kind == "category" else by_index.get(i, default)
            is_fixed = kind == "date" and self.budget != ANY
            budget = explicit.get(i, FIXED if is_fixed else self.budget)
            if encoding in ("one-hot", "code"):
                if explicit.get(i, ANY) not in (ANY, FIXED) or i in bounds:
                    raise CasemateError(
                        f"The column {name!r} holds categories, which have no distance or "
                        "order; give it no bounds, and the budget any or fixed."
                    )
                rule = _build_categorical_constraint(columns, i, encoding, budget == ANY, examples)
            else:
                rule = _build_numeric_constraint(columns, i, encoding, budget, bounds.get(i))
            rules.append(rule)
        return tuple(rules)


def _matches_pattern(name: str, pattern: ColumnSelector) -> bool:
    return isinstance(pattern, str) and (name == pattern or fnmatchcase(name, pattern))


def _parse_named_values(
    option: str, values: Any, validate: Callable[[str], Any]
) -> tuple[tuple[ColumnSelector, str], ...]:
    try:
        items = values.items() if isinstance(values, Mapping) else values
        pairs = [(name, normalise_budget(value)) for name, value in items]
    except (TypeError, ValueError) as error:
        raise CasemateError(f"{option} must map names to values, got {values!r:.60}.") from error
    for _, text in pairs:
        validate(text)
    return tuple((normalise_selectors(option, [name])[0], text) for name, text in pairs)


def _build_numeric_constraint(
    columns: TableSchema, index: int, encoding: ColumnEncoding, budget: str, bounds: str | None
) -> ColumnConstraint:
    is_binary = columns.kinds[index] == "binary"
    observed = (0.0, 1.0) if is_binary else (columns.low[index], columns.high[index])
    low, high = parse_bounds(bounds) if bounds else (0.0 if observed[0] >= 0 else None, None)
    if budget == ANY or (is_binary and not bounds):
        low = low if bounds and low is not None else observed[0]
        high = high if high is not None else observed[1]
    # Explicit bounds define the range better than a sample does.
    span = high - low if low is not None and high is not None else observed[1] - observed[0]
    decrease, increase = parse_budget(budget, span)
    return ColumnConstraint(columns.names[index], encoding, 1, decrease, increase, low, high)


def _build_categorical_constraint(
    columns: TableSchema,
    index: int,
    encoding: ColumnEncoding,
    is_editable: bool,
    examples: Examples,
) -> ColumnConstraint:
    name, block = columns.names[index], columns.column_slices[index]
    step = None if is_editable else 0.0
    if encoding == "one-hot":
        return ColumnConstraint(name, encoding, block.stop - block.start, step, step, 0.0, 1.0)
    values = torch.cat([examples.take(i).x[:, block.start] for i in examples.iterate_chunks()])
    codes = tuple(values.unique().tolist())
    if len(codes) > MAX_CODES:
        raise CasemateError(
            f"The column {name!r} has {len(codes):,} values, and a categorical one at most "
            f"{MAX_CODES}; treat it as a number, or as fixed."
        )
    is_for_estimator = examples.table and examples.table.is_for_estimator
    if is_editable and is_for_estimator and max(map(abs, codes)) >= MAX_EXACT_INTEGER:
        raise CasemateError(
            f"The column {name!r} has codes of 2**53 or more, which float64 rounds; give it the "
            "dtype category in a DataFrame, or renumber its codes."
        )
    return ColumnConstraint(name, encoding, 1, step, step, codes[0], codes[-1], codes)


def convert_lp_to_columns(p: float, eps: float, examples: Examples) -> Threat | None:
    """Convert an L`p` budget `eps` to a `ByColumn` threat, or None if `examples` is no table."""
    if not isinstance(examples.schema, TableSchema):
        return None
    if p == math.inf:
        return ByColumn(f"{100 * eps:.10g}%").resolve_for_data(examples)
    if p == 0:
        return ByColumn(ANY, most=int(eps)).resolve_for_data(examples)
    raise CasemateError(
        f"An L{p:g} distance would add up columns of different units; use a threat such as "
        "columns:5%, or give the threat bounds to measure it in the file's own units."
    )
