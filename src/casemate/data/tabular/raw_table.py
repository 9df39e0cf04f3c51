"""A DataFrame with the source of its rows, and column name matching."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from casemate.errors import CasemateError

MAX_CELLS = 30_000_000
MAX_COLUMNS = 20_000


class RowSource(NamedTuple):
    """A file or a DataFrame, and the number of the line or row (`unit`) of each of its rows."""

    name: str
    row_numbers: Sequence[int]
    unit: str = "line"
    is_file: bool = True

    def describe_row(self, row: int) -> str:
        return f"{self.unit} {self.row_numbers[row]} of {self.name}"


@dataclass(frozen=True, eq=False)
class RawTable:
    """The rows of one source. Columns are addressed by index.

    Attributes:
        names: Each column's name as a string.
        is_typed: Whether the format distinguishes numbers from strings (Parquet, but not CSV).
        separator: The delimiter of a delimited file, in which spaces around a cell are ignored.
    """

    frame: pd.DataFrame
    names: Sequence[str]
    source: RowSource
    is_typed: bool = True
    separator: str | None = None

    def __post_init__(self) -> None:
        if not len(self.frame):
            remedy = "give the columns' names, then the rows"
            raise CasemateError(f"{self.source.name} has no rows of data; {remedy}.")

    def __len__(self) -> int:
        return len(self.frame)

    def get_column(self, column: int) -> pd.Series:
        return self.frame.iloc[:, column]

    def is_categorical(self, column: int) -> bool:
        """Return whether the source itself declares `column` to be categorical."""
        return self.is_typed and isinstance(self.get_column(column).dtype, pd.CategoricalDtype)

    def locate_row(self, row: int) -> str:
        """Return the location of `row` to start a message, such as "Line 3 of a.csv"."""
        description = self.source.describe_row(row)
        return description[0].upper() + description[1:]

    def describe_cell(self, column: int, mask: np.ndarray) -> str:
        """Describe the first cell of `column` where `mask` is true, to start a message."""
        row = int(mask.argmax())
        cell = str(self.frame.iat[row, column]).strip()
        return f"{self.locate_row(row)} has {cell[:40]!r} in the column {self.names[column]!r}"

    def find_column(self, name: str) -> int | None:
        index = self._unique_names.get(name)
        return find_name(name, self.names, self.source.name) if index is None else index

    def require_column(self, name: str, remedy: str) -> int:
        if (index := self.find_column(name)) is None:
            hint = suggest_name(name, self.names)
            raise CasemateError(f"{self.source.name} has no column {name!r} ({hint}); {remedy}.")
        return index

    @cached_property
    def _unique_names(self) -> dict[str, int]:
        """The index of each name that is used once, since a wide table has many to look up."""
        counts = Counter(self.names)
        return {name: column for column, name in enumerate(self.names) if counts[name] == 1}


def format_cell(value: Any) -> str:
    """Format `value`, with integral floats as integers; pandas makes them floats beside NaN."""
    is_integer = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_integer else value)


def fold_case(cell: str) -> str:
    """Normalise the case, whitespace and Unicode form of `cell`."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split())


def normalise_label(cell: str) -> str:
    """Return a key for `cell` that is equal for spellings of one label or category."""
    return fold_case(cell).rstrip(".") or cell


def normalise_header(name: str) -> str:
    """Return the column `name` in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]+", "", fold_case(name))


def find_name(name: str, names: Sequence[str], source: str) -> int | None:
    """Return the index of `name` in `names`: exact, or else ignoring case, or else punctuation."""
    for normalise in (str, str.casefold, normalise_header):
        key = normalise(name)
        matches = [i for i, n in enumerate(names) if (key or not n) and normalise(n) == key]
        if len(matches) > 1:
            raise CasemateError(f"{source} has two columns named {name!r}; rename one.")
        if matches:
            return matches[0]
    return None


def suggest_name(name: str, names: Sequence[str]) -> str:
    """Return a hint with the closest of `names` to `name`, or else the first few of them."""
    near = get_close_matches(name[:100], names, n=1)
    return f"did you mean {near[0]!r}?" if near else f"it has {format_names(names)}"


def format_names(names: Sequence[str], max_count: int = 6) -> str:
    """Format the first `max_count` of `names` for a message."""
    text = ", ".join(repr(name[:40]) for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count} more"


def check_table_size(source: object, cell_count: int, column_count: int = 0) -> None:
    """Raise `CasemateError` if `source` has too large a `cell_count` or `column_count`."""
    if column_count > MAX_COLUMNS:
        problem = f"{column_count:,} or more columns, and the limit is {MAX_COLUMNS:,}"
    elif cell_count > MAX_CELLS:
        problem = f"about {cell_count:,} cells, and the limit is {MAX_CELLS:,} cells"
    else:
        return
    raise CasemateError(f"{source} has {problem}; give a part, or a DataFrame.")
