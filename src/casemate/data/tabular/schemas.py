"""The schemas of text and tabular data, which a run stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor

from casemate.data.schema import Schema
from casemate.data.tabular.parsing import format_days
from casemate.errors import CasemateError, require_choice, require_number
from casemate.registry import Modality

ColumnKind = Literal["number", "integer", "binary", "category", "date"]

UNKNOWN = "(unknown)"
# Above this, float32 cannot represent every integer.
MAX_FLOAT32_INTEGER = 2**24


@dataclass(frozen=True)
class TextSchema(Schema):
    """Texts, and the names of the columns that they and their labels came from."""

    modality: ClassVar[Modality] = "text"
    model: ClassVar[str] = "gru"
    threat: ClassVar[str | None] = "word-swap:2"
    method: ClassVar[str] = "pwws-at"

    text: str = "text"
    label: str = "label"


class FittedCategories(NamedTuple):
    """The categories of one column of an encoder. `name` is None if the column is not known."""

    name: str | None
    values: tuple[Any, ...]


@dataclass(frozen=True)
class TableRequest(Schema):
    """How a model that has no schema takes a table. Other kinds of data ignore it.

    Attributes:
        is_estimator: Whether the model takes the user's own cells, and not their encoding.
        feature_names: The columns that an estimator was fitted to, if it records them.
        known_categories: The categories that its encoders were fitted to, if they record them.
        needs_category_dtype: Whether it takes a file's strings only as pandas categories.
        is_float64: Whether a module computes in float64.
    """

    modality: ClassVar[Modality] = "table"

    is_estimator: bool = False
    feature_names: tuple[str, ...] | None = None
    known_categories: tuple[FittedCategories, ...] = ()
    needs_category_dtype: bool = False
    is_float64: bool = False


def is_estimator_request(schema: Schema | None) -> bool:
    """Return whether `schema` requests a table for an estimator."""
    return isinstance(schema, TableRequest) and schema.is_estimator


@dataclass(frozen=True)
class TableSchema(Schema):
    """The columns of a table. Numbers keep their own units; a category is one-hot encoded.

    A date is a number of days since 1970.

    Attributes:
        categories: A category column's names, or the words for a binary column's 0 and 1.
        low, high: The range of each column in the training file.
        fill: The value of a missing cell: the median, or the index of the commonest category.
        unencoded: Columns with no category to encode, such as lists and unique strings.
        is_case_sensitive: False in runs whose categories ignore case and a final full stop.
    """

    modality: ClassVar[Modality] = "table"
    model: ClassVar[str] = "table-mlp"
    threat: ClassVar[str | None] = None
    method: ClassVar[str] = "pgd-at"

    names: tuple[str, ...]
    kinds: tuple[ColumnKind, ...]
    categories: tuple[tuple[str, ...], ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    fill: tuple[float, ...]
    label: str = "label"
    unencoded: tuple[str, ...] = ()
    is_case_sensitive: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "unencoded", tuple(self.unencoded))
        for name in ("names", "kinds", "categories", "low", "high", "fill"):
            values = tuple(tuple(v) if isinstance(v, list) else v for v in getattr(self, name))
            object.__setattr__(self, name, values)
            if len(values) != len(self.names):
                raise CasemateError(f"{name} has {len(values)} entries; give one for each column.")
        for kind in self.kinds:
            require_choice("A column's kind", kind, get_args(ColumnKind))
        for number in (*self.low, *self.high, *self.fill):
            require_number("A column's range", number, -np.inf)

    @classmethod
    def from_tensor(cls, x: Tensor) -> Self:
        """Infer the schema of the unnamed columns of `x`, which are called 0, 1 and so on."""
        columns = x.detach().cpu().numpy().T
        kinds, low, high, fill = zip(*map(summarise_numbers, columns), strict=True)
        return cls(tuple(map(str, range(len(columns)))), kinds, ((),) * len(kinds), low, high, fill)

    @cached_property
    def column_slices(self) -> tuple[slice, ...]:
        """The slice of an input that encodes each column."""
        described = zip(self.kinds, self.categories, strict=True)
        widths = (len(names) if kind == "category" else 1 for kind, names in described)
        return tuple(slice(*ends) for ends in pairwise(accumulate(widths, initial=0)))

    @property
    def width(self) -> int:
        return self.column_slices[-1].stop

    def encode_fill(self) -> Tensor:
        """Return the input of a row whose cells are all missing."""
        row = torch.zeros(self.width)
        for kind, span, fill in zip(self.kinds, self.column_slices, self.fill, strict=True):
            if kind == "category":
                row[span] = torch.arange(span.stop - span.start) == fill
            else:
                row[span] = fill
        return row

    def decode_row(self, row: Tensor | Sequence[float]) -> dict[str, Any]:
        """Decode the input `row` to a number, date or category name for each column."""
        values = torch.as_tensor(row).detach().cpu().numpy()
        spans = self.column_slices
        return {name: self._decode_cell(i, values[spans[i]]) for i, name in enumerate(self.names)}

    def describe_changes(self, clean: Tensor, attacked: Tensor) -> list[tuple[str, str, str]]:
        """Return the name and both values of each column where `clean` and `attacked` differ."""
        before, after = self.decode_row(clean), self.decode_row(attacked)
        return [(n, str(before[n]), str(after[n])) for n in self.names if before[n] != after[n]]

    def _decode_cell(self, column: int, values: np.ndarray) -> Any:
        names = self.categories[column]
        if self.kinds[column] == "category":
            return names[values.argmax()] if values.any() else UNKNOWN
        if self.kinds[column] == "date":
            return format_days(float(values[0]))
        if names and values[0] in (0, 1):
            return names[int(values[0])]
        # NumPy prints the fewest digits that give this float32 back: 0.1, not 0.10000000149.
        number = float(str(values[0]))
        return int(number) if number.is_integer() and abs(number) < 1e15 else number


def summarise_numbers(values: np.ndarray) -> tuple[ColumnKind, float, float, float]:
    """Return the kind, minimum, maximum and lower median (so of that kind) of `values`."""
    ordered = np.sort(values)
    low, high, median = (float(ordered[i]) for i in (0, -1, (len(ordered) - 1) // 2))
    kind: ColumnKind = "number"
    is_exact = values.dtype == np.float64 or max(-low, high) <= MAX_FLOAT32_INTEGER
    if is_exact and (ordered == ordered.round()).all():
        kind = "binary" if low >= 0 and high <= 1 else "integer"
    return kind, low, high, median
