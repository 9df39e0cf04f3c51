"""The distinct cells of a column, so that each is examined once however many rows hold it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from casemate.data.tabular.raw_table import RawTable, format_cell

# For numeric columns only. In a categorical column, NA may be Namibia.
MISSING_TOKENS = {"", "?", "-", "--", ".", "\\n"}
MISSING_TOKENS |= {"na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
NESTED_TYPES = (list, tuple, dict, set, np.ndarray)
# Up to this many values can be categories even where none repeats.
FEW_CATEGORIES = 20


@dataclass(frozen=True, eq=False)
class FactorisedColumn:
    """The distinct cells of column `index` of `table`, so that each is examined only once.

    Attributes:
        codes: For each row, its cell's index in `values`; -1 where the cell is missing.
        values: The distinct cells, as the DataFrame holds them.
        strings: `values` as strings, without the padding of a delimited file. They may repeat.
    """

    table: RawTable
    index: int
    codes: np.ndarray
    values: pd.Index
    strings: pd.Series

    @classmethod
    def from_column(cls, table: RawTable, column: int) -> Self:
        series = table.get_column(column)
        if isinstance(series.dtype, pd.CategoricalDtype):
            codes, values = series.cat.codes.to_numpy(), series.cat.categories
        else:
            codes, values = pd.factorize(series.astype(str) if is_nested(series) else series)
        is_text = isinstance(values.dtype, pd.StringDtype)
        strings = pd.Series(values if is_text else list(map(format_cell, values)), dtype=str)
        strings = strings.str.strip() if table.separator else strings
        return cls(table, column, codes, values, strings)

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    @cached_property
    def stripped(self) -> pd.Series:
        return self.strings.str.strip()

    @cached_property
    def is_present(self) -> np.ndarray:
        """For each distinct cell, whether it is not a missing-value token."""
        return ~self.stripped.str.lower().isin(MISSING_TOKENS).to_numpy()

    @cached_property
    def present(self) -> pd.Series:
        return self.stripped[self.is_present]

    @property
    def is_mostly_distinct(self) -> bool:
        return bool(2 * len(self.present) > self.counts[self.is_present].sum())

    def expand_to_rows(self, results: Any) -> np.ndarray:
        """Map `results`, one for each distinct cell, to rows. Missing cells get NaN."""
        return np.append(results, np.nan)[self.codes]

    def describe_first(self, mask: pd.Series) -> str:
        """Describe the first row whose cell is true in `mask`, which is indexed by code."""
        return self.table.describe_cell(self.index, np.isin(self.codes, mask.index[mask]))


def is_nested(series: pd.Series) -> bool:
    """Return whether `series` holds lists or records."""
    if isinstance(series.dtype, pd.ArrowDtype):
        return series.dtype.type in NESTED_TYPES
    types = set(map(type, series)) if series.dtype == object else ()
    return any(issubclass(cell_type, NESTED_TYPES) for cell_type in types)
