"""The threat to a malware detector: binary features can be added but not removed."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.data.tabular.raw_table import format_names, normalise_header
from casemate.data.tabular.schemas import TableSchema
from casemate.errors import CasemateError, require_choice, require_count
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeInt
from casemate.runtime.randomness import Randomness
from casemate.threats.base import DiscreteRegion, Threat
from casemate.threats.sparse import round_budget_down
from casemate.threats.tabular.column_lookup import (
    format_selector_options,
    match_columns,
    normalise_selectors,
    require_row_width,
    resolve_table_schema,
)
from casemate.threats.tabular.region import ColumnLayout, TabularRegion

BENIGN_NAMES = re.compile("benign|goodware|good|clean|legitimate|legit|normal|ham|safe")
MALICIOUS_NAMES = re.compile("malware|malicious|suspicious|spam|fraud|phishing|attack|bad")
INITIAL_PAIRS = (("b", "s"), ("b", "m"))
BOOLEAN_PAIRS = (("0", "1"), ("false", "true"), ("no", "yes"))


@dataclass(frozen=True, eq=False)
class AddOnlyRegion(DiscreteRegion):
    """Rows with up to `count` of their `is_addable` values set to 1. Points are the rows."""

    is_addable: Tensor
    count: int

    def mark_available(self, point: Tensor) -> Tensor:
        """Return the mask of values that one more move from `point` may set."""
        is_added = point != self.origin
        return self.is_addable & ~is_added & (is_added.sum(1, keepdim=True) < self.count)

    def contains(self, point: Tensor) -> Tensor:
        is_added = point != self.origin
        is_legal = ~is_added | (self.is_addable & (point == 1))
        return is_legal.all(1) & (is_added.sum(1) <= self.count)

    def sample(self, random: Randomness) -> Tensor:
        return self.to_tabular_region().extreme(random.uniform(self.origin, 1, 2))

    def moves(self, point: Tensor) -> tuple[Tensor, Tensor]:
        examples, indices = self.mark_available(point).nonzero().unbind(1)
        return examples, point[examples].scatter_(1, indices[:, None], 1)

    def to_tabular_region(self) -> TabularRegion:
        """Return the same set as a `TabularRegion`, for the general table attacks."""
        x = self.origin
        columns = torch.arange(x.shape[1], device=x.device)
        layout = ColumnLayout(len(columns), columns, columns >= 0)
        return TabularRegion(self.batch, x, x.masked_fill(self.is_addable, 1), layout, self.count)


class ResolvedFeatures(NamedTuple):
    """The result of `resolve_for_data`: the benign class, and the editable indices of a row."""

    benign_class: int
    benign_name: str
    width: int
    editable_indices: tuple[int, ...]


@register("threat", "add-only", paper="Grosse et al. 2017", modalities=("table",))
@dataclass(frozen=True)
class AddOnly(Threat):
    """Up to `count` binary features of a malicious row may be turned from 0 to 1.

    Args:
        count: Maximum number of features to add.
        benign: Name or index of the benign class, if the class names do not identify it.
        editable: The columns that may change: names, patterns, positions or a mask.
        fixed: The columns that may not change.
        settled: Set by `resolve_for_data`.
    """

    count: NonNegativeInt
    _: KW_ONLY
    benign: str | int | None = None
    editable: Any = None
    fixed: Any = ()
    settled: ResolvedFeatures | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.benign, str | None):
            require_count("benign", self.benign, 0)
        object.__setattr__(self, "fixed", normalise_selectors("fixed", self.fixed))
        if self.editable is not None:
            object.__setattr__(self, "editable", normalise_selectors("editable", self.editable))
        if self.settled is not None:
            benign, name, width, indices = self.settled
            vars(self)["settled"] = ResolvedFeatures(benign, name, width, tuple(indices))

    @classmethod
    def from_text(cls, budget: str, options: Sequence[str]) -> Self:
        """Parse the `budget` and `options` of `add-only:10:benign=B:fixed=SEND_SMS+READ_*`."""
        parsed: dict[str, Any] = {}
        for option in options:
            key, value = (part.strip() for part in option.split("=", 1))
            require_choice("An option of add-only", key, ("benign", "editable", "fixed"))
            parsed[key] = value if key == "benign" else [*parsed.get(key, ()), *value.split("+")]
        return cls(int(budget), **parsed)

    def resolve_for_data(self, examples: Examples) -> Self:
        width, stored = require_row_width(examples, self), self.settled
        if stored and stored.width == width and examples.schema is None:
            indices = stored.editable_indices
        else:
            indices = self._resolve_editable_indices(resolve_table_schema(examples))
        resolved = ResolvedFeatures(*self._resolve_benign_class(examples), width, indices)
        return replace(self, settled=resolved)

    def mark_attackable(self, targets: Tensor) -> Tensor:
        return targets != self._resolved.benign_class

    def around(self, batch: Batch) -> AddOnlyRegion:
        x, stored = batch.x, self._resolved
        is_editable = _build_editable_mask(stored.editable_indices, stored.width, x.device)
        is_addable = is_editable & (x == 0) & self.mark_attackable(batch.targets)[:, None]
        return AddOnlyRegion(batch, is_addable, int(self.count))

    def scaled(self, factor: float) -> Self:
        return replace(self, count=round_budget_down(self.count * factor))

    @property
    def input_bounds(self) -> tuple[float, float]:
        return -torch.inf, torch.inf

    def describe(self) -> str:
        stored = self.settled
        features = f"of {len(stored.editable_indices):,} features" if stored else "features"
        name = f" (the class {stored.benign_name!r})" if stored else ""
        return (
            f"The attacker may turn on up to {self.count} {features} of a malicious example, and "
            f"turn none off, to have it taken for benign{name}."
        )

    def __str__(self) -> str:
        benign = None if self.benign is None else (self.benign,)
        options = format_selector_options(benign=benign, editable=self.editable, fixed=self.fixed)
        return ":".join([f"add-only:{self.count}", *options])

    @property
    def _resolved(self) -> ResolvedFeatures:
        if self.settled is None:
            raise CasemateError(f"{self} is unresolved; call threat.resolve_for_data(examples).")
        return self.settled

    def _resolve_editable_indices(self, columns: TableSchema) -> tuple[int, ...]:
        all_indices = range(len(columns.names))
        editable = all_indices if self.editable is None else match_columns(self.editable, columns)
        selected = set(editable) - set(match_columns(self.fixed, columns))
        others = [columns.names[i] for i in sorted(selected) if columns.kinds[i] != "binary"]
        if others and (self.editable is None or set(others) & set(self.editable)):
            raise CasemateError(
                f"add-only changes 0 to 1, but there are other values in {format_names(others)}; "
                f"list those columns, as in add-only:{self.count}:fixed=A+B, or use the threat "
                "columns."
            )
        if len(others) == len(selected):
            raise CasemateError(f"{self} leaves no binary column to change; allow at least one.")
        binary = (i for i in sorted(selected) if columns.kinds[i] == "binary")
        return tuple(columns.column_slices[i].start for i in binary)

    def _resolve_benign_class(self, examples: Examples) -> tuple[int, str]:
        labels = examples.targets.unique().tolist()
        names = examples.classes or tuple(map(str, range(max(2, max(labels) + 1))))
        # Labels that count from 1 leave class 0 empty.
        are_numbers = len(names) > 2 and all(name == str(i) for i, name in enumerate(names))
        classes = {names[i]: i for i in (labels if are_numbers else range(len(names)))}
        if len(classes) > 2:
            raise CasemateError(
                f"add-only needs one benign and one malicious class, and the data has "
                f"{format_names(list(classes))}; give every malicious row the same label."
            )
        if stored := self.settled:
            if stored.benign_name in names and examples.classes:
                return names.index(stored.benign_name), stored.benign_name
            if not examples.classes:
                return stored.benign_class, stored.benign_name
        name = _infer_benign_name(self.benign, names, list(classes), examples)
        if name is None:
            raise CasemateError(
                f"Cannot infer which of the classes {format_names(list(classes))} is benign; name "
                f"it, as in add-only:{self.count}:benign={next(iter(classes))}."
            )
        return names.index(name), name


def _infer_benign_name(
    benign_option: str | int | None, names: Sequence[str], present: list[str], examples: Examples
) -> str | None:
    if isinstance(benign_option, str):
        return next((name for name in names if name.casefold() == benign_option.casefold()), None)
    if benign_option is not None:
        text = str(benign_option)
        return text if text in names else dict(enumerate(names)).get(benign_option)
    by_word = {name.casefold(): name for name in present}
    # In a column headed "legitimate", 1 is the benign class.
    header = normalise_header(getattr(examples.schema, "label", "")).removeprefix("is")
    for pair in (*INITIAL_PAIRS, *BOOLEAN_PAIRS):
        if set(pair) == set(by_word):
            is_inverted = pair in BOOLEAN_PAIRS and bool(BENIGN_NAMES.fullmatch(header))
            return by_word[pair[is_inverted]]
    benign = [name for word, name in by_word.items() if BENIGN_NAMES.fullmatch(word)]
    harmless = [name for word, name in by_word.items() if not MALICIOUS_NAMES.fullmatch(word)]
    matches = benign or (harmless if len(by_word) == 2 else [])
    return matches[0] if len(matches) == 1 else None


@lru_cache(maxsize=8)
def _build_editable_mask(indices: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    # Cached, because a copy to a GPU synchronises with it.
    with torch.inference_mode(False):
        return torch.isin(torch.arange(width), torch.tensor(indices)).to(device)
