"""Schema inference for a `RawTable`, and its conversion to an `EncodedTable`."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from casemate.data.tabular.cells import FEW_CATEGORIES, MISSING_TOKENS, FactorisedColumn, is_nested
from casemate.data.tabular.encoded_table import NO_CATEGORY, EncodedTable
from casemate.data.tabular.parsing import (
    BOOLEAN_TOKENS,
    ColumnRole,
    count_days,
    get_dtype_role,
    infer_role,
    parse_dates,
    parse_numbers,
)
from casemate.data.tabular.raw_table import RawTable, format_names, normalise_label
from casemate.data.tabular.schemas import ColumnKind, TableRequest, TableSchema, summarise_numbers
from casemate.errors import CasemateError

MAX_CATEGORIES = 1024
ROLES_BY_KIND: dict[ColumnKind, ColumnRole] = {"category": "categories", "date": "dates"}

Roles = Mapping[int, ColumnRole]
Categories = Mapping[int, Mapping[str, Any]]
"""For each column, a cell for each category name."""


@dataclass
class TableEncoder:
    """Encodes the columns of `table` as one number for each cell.

    Attributes:
        request: How a trained model takes the table; None where a schema is part of the model.
        code_columns: The indices of numeric columns to encode as categories.
    """

    table: RawTable
    request: TableRequest | None = None
    code_columns: Collection[int] = ()
    _cells: dict[int, FactorisedColumn] = field(default_factory=dict)
    _roles: dict[int, ColumnRole] = field(default_factory=dict)

    @property
    def is_for_estimator(self) -> bool:
        return bool(self.request and self.request.is_estimator)

    def get_cells(self, column: int) -> FactorisedColumn:
        if column not in self._cells:
            self._cells[column] = FactorisedColumn.from_column(self.table, column)
        return self._cells[column]

    def get_role(self, column: int) -> ColumnRole:
        if column in self.code_columns:
            return "categories"
        if column not in self._roles:
            series = self.table.get_column(column)
            self._roles[column] = get_dtype_role(series) or self._infer_role(column)
        return self._roles[column]

    def fit(self, columns: Sequence[int], label: str, is_training: Any) -> EncodedTable:
        """Infer a schema and encode `columns`. Ranges and fills come from `is_training` rows."""
        self._require_unique_names(columns)
        categories = {column: self._list_categories(column) for column in columns}
        # A column of unique strings has no category to encode. An estimator still receives it.
        unencoded = [c for c in columns if self.get_role(c) == "categories" and not categories[c]]
        categories = {c: names for c, names in categories.items() if c not in unencoded}
        values = self._encode_columns({c: self.get_role(c) for c in categories}, categories, True)
        if all(np.isnan(numbers).all() for numbers in values):
            raise CasemateError(
                f"{self.table.source.name} has no column of numbers or categories besides its "
                "labels; give each feature a column, or name the texts with --text COLUMN."
            )
        summaries = [
            self._summarise_column(column, numbers, is_training)
            for column, numbers in zip(categories, values, strict=True)
        ]
        kinds, low, high, fill = zip(*summaries, strict=True)
        names = tuple(self.table.names[column] for column in categories)
        unencoded_names = tuple(self.table.names[column] for column in unencoded)
        words = tuple(map(tuple, categories.values()))
        schema = TableSchema(names, kinds, words, low, high, fill, label, unencoded_names, True)
        return self._build_table(schema, values, columns, categories)

    def transform(self, schema: TableSchema) -> EncodedTable:
        """Encode the columns of `schema`, which may be in any order and among other columns."""
        remedy = "give every column that the training data had"
        columns = [self.table.require_column(name, remedy) for name in schema.names]
        if len(set(columns)) < len(columns):
            shared = self.table.names[Counter(columns).most_common(1)[0][0]]
            source = self.table.source.name
            raise CasemateError(f"The column {shared!r} of {source} fits two names; {remedy}.")
        roles = {
            column: ROLES_BY_KIND.get(kind) or ("flags" if self._has_flags(column) else "numbers")
            for column, kind in zip(columns, schema.kinds, strict=True)
        }
        categories = {
            column: self._match_cells(column, names, roles[column])
            for column, names in zip(columns, schema.categories, strict=True)
        }
        values = self._encode_columns(roles, categories, schema.is_case_sensitive)
        return self._build_table(schema, values, columns, categories)

    def _infer_role(self, column: int) -> ColumnRole:
        if is_nested(self.table.get_column(column)):
            return "categories"
        cells = self.get_cells(column)
        if not self.is_for_estimator:
            return infer_role(cells)
        flags = [BOOLEAN_TOKENS.get(cell.lower(), -1) for cell in cells.stripped[:3]]
        return "flags" if sorted(flags) == [0, 1] else "categories"

    def _has_flags(self, column: int) -> bool:
        if role := get_dtype_role(self.table.get_column(column)):
            return role == "flags"
        present = self.get_cells(column).present
        return not present.empty and bool(present.str.lower().isin(BOOLEAN_TOKENS).all())

    def _list_categories(self, column: int) -> dict[str, Any]:
        """Map the name of each category, or of a flag's 0 and 1, to a cell that holds it."""
        role, series = self.get_role(column), self.table.get_column(column)
        if role == "flags":
            return self._list_flags(column)
        if role != "categories" or is_nested(series):
            return {}
        cells = self.get_cells(column)
        is_kept = np.ones(len(cells.values), bool)
        if self.is_for_estimator:
            is_kept &= len(is_kept) <= MAX_CATEGORIES
        else:
            is_kept &= (cells.stripped != "").to_numpy()
            if cells.is_mostly_distinct and len(cells.present) > FEW_CATEGORIES:
                is_kept &= cells.counts > 1  # One example of a category can only be memorised.
        by_count = np.flatnonzero(is_kept)[np.argsort(-cells.counts[is_kept], kind="stable")]
        indices = np.sort(by_count[:MAX_CATEGORIES])
        categories = dict(zip(cells.strings.iloc[indices], cells.values[indices], strict=True))
        if self.table.is_categorical(column) and cells.values.inferred_type != "string":
            return categories
        return {n: categories[n] for n in sorted(categories, key=lambda n: (normalise_label(n), n))}

    def _list_flags(self, column: int) -> dict[str, Any]:
        if get_dtype_role(self.table.get_column(column)):
            return {"False": False, "True": True}
        cells = self.get_cells(column)
        flags = {
            BOOLEAN_TOKENS[name.lower()]: (name, cells.values[index])
            for index, name in cells.present[::-1].items()
        }
        is_yes_no = cells.present.iloc[0].lower() in ("no", "yes")
        defaults = ("no", "yes") if is_yes_no else ("False", "True")
        return dict(flags.get(flag, (name, name)) for flag, name in enumerate(defaults))

    def _match_cells(self, column: int, names: Sequence[str], role: ColumnRole) -> dict[str, Any]:
        """Return `_list_categories` for a schema's category `names`, which the table may lack."""
        if role != "categories":
            return self._list_flags(column) if role == "flags" else {}
        cells = self.get_cells(column)
        is_known = cells.strings.isin(names).to_numpy()
        by_name = dict(zip(cells.strings[is_known], cells.values[is_known], strict=True))
        is_numeric = cells.values.dtype.kind in "iuf"
        defaults = {n: pd.to_numeric(n) if is_numeric and n.isdecimal() else n for n in names}
        return {name: by_name.get(name, default) for name, default in defaults.items()}

    def _encode_columns(
        self, roles: Roles, categories: Categories, is_case_sensitive: bool
    ) -> np.ndarray:
        """Return a row for each column: numbers or category indices, and NaN for missing cells."""
        is_float64 = self.request and (self.request.is_estimator or self.request.is_float64)
        values = np.empty((len(roles), len(self.table)), "float64" if is_float64 else "float32")
        indices = {column: index for index, column in enumerate(roles)}
        for column, numbers in self._iterate_numbers(roles, categories, is_case_sensitive):
            row = values[indices[column]]
            with np.errstate(over="ignore"):
                np.add(numbers, 0.0, out=row, casting="same_kind")  # −0 would hash differently.
            if (is_infinite := np.isinf(row)).any() and not self.is_for_estimator:
                location = self.table.describe_cell(column, is_infinite)
                raise CasemateError(f"{location}, which is too large; rescale the column.")
            row[is_infinite] = np.nan  # Like a missing number, it cannot be perturbed.
        return values

    def _iterate_numbers(
        self, roles: Roles, categories: Categories, is_case_sensitive: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        unparsed = []
        for column, role in roles.items():
            series = self.table.get_column(column)
            dtype_role = get_dtype_role(series)
            if role == "categories":
                names = list(categories[column])
                yield column, self._encode_categories(column, names, is_case_sensitive)
            elif role == dtype_role == "dates":
                yield column, count_days(series)
            elif role == "dates":
                yield column, parse_dates(self.get_cells(column))
            elif role == dtype_role:
                is_plain = isinstance(series.dtype, np.dtype) and series.dtype != object
                numbers = series.to_numpy() if is_plain else series.to_numpy(float, na_value=np.nan)
                yield column, numbers
            elif role == "flags":
                cells = self.get_cells(column)
                flags = cells.stripped.str.lower().map(BOOLEAN_TOKENS).to_numpy(float)
                yield column, cells.expand_to_rows(flags)
            else:
                unparsed.append(self.get_cells(column))
        yield from parse_numbers(self.table, unparsed)

    def _encode_categories(
        self, column: int, names: list[str], is_case_sensitive: bool
    ) -> np.ndarray:
        """Return each row's index in `names`, matching normalised names if no exact one fits."""
        cells = self.get_cells(column)
        indices = pd.Index(names, dtype=str).get_indexer(cells.strings).astype(float)
        normalise = _normalise_category if is_case_sensitive else normalise_label
        keys = Counter(map(normalise, names))
        by_key = {normalise(n): i for i, n in enumerate(names) if keys[normalise(n)] == 1}
        unmatched = cells.strings[indices == NO_CATEGORY]
        if not self.is_for_estimator:
            indices[unmatched.index] = [
                by_key.get(key, np.nan if key.lower() in MISSING_TOKENS else NO_CATEGORY)
                for key in map(normalise, unmatched)
            ]
        return cells.expand_to_rows(indices)

    def _summarise_column(
        self, column: int, numbers: np.ndarray, is_training: Any
    ) -> tuple[ColumnKind, float, float, float]:
        """Return the kind, minimum, maximum and fill value of an encoded column."""
        role = self.get_role(column)
        is_known = numbers >= 0 if role == "categories" else ~np.isnan(numbers)
        sample = numbers[is_training]
        if not is_known.all():
            sample = sample[is_known[is_training]]
        sample = sample if len(sample) else numbers[is_known]
        if role == "categories":
            mode = np.bincount(sample.astype(int), minlength=1).argmax()
            return "category", 0.0, 1.0, float(mode)
        kind, low, high, fill = summarise_numbers(sample if len(sample) else np.zeros(1))
        if role == "dates":
            kind = "date"
        elif kind != "number" and (numbers != np.trunc(numbers))[is_known].any():
            kind = "number"
        return kind, low, high, fill

    def _build_table(
        self, schema: TableSchema, values: np.ndarray, features: Iterable[int], cells: Categories
    ) -> EncodedTable:
        columns = tuple(cells)
        if not self.is_for_estimator:
            self._warn_about_lost_cells(schema, columns, values)
        categories = tuple(tuple(by_name.values()) for by_name in cells.values())
        encoding = schema, columns, tuple(features), categories, values
        return EncodedTable(
            self.table.frame,
            *encoding,
            is_imputed=self.request is None,
            is_from_file=self.table.source.is_file,
            is_for_estimator=self.is_for_estimator,
        )

    def _warn_about_lost_cells(
        self, schema: TableSchema, columns: Sequence[int], values: np.ndarray
    ) -> None:
        encoded = list(zip(columns, schema.kinds, values, strict=True))
        if self.request is None:
            self._warn_about_cells(
                "Missing cells take their column's median or commonest category",
                ((column, np.isnan(row)) for column, _, row in encoded),
            )
        self._warn_about_cells(
            "Categories that the training data lacked, or had too rarely, are encoded as zeros",
            ((column, row == NO_CATEGORY) for column, kind, row in encoded if kind == "category"),
        )
        if schema.unencoded and any(map(self.table.names.__contains__, schema.unencoded)):
            subject = f"The columns {format_names(schema.unencoded)} of {self.table.source.name}"
            problem = "hold lists, or no string that repeats, so they have no categories"
            warnings.warn(f"{subject} {problem} for the model.", stacklevel=2)

    def _warn_about_cells(self, treatment: str, masks: Iterator[tuple[int, np.ndarray]]) -> None:
        counts, example = {}, ""
        for column, mask in masks:
            if count := int(mask.sum()):
                counts[self.table.names[column]] = count
                example = example or self.table.describe_cell(column, mask)
        if counts:
            total, names = sum(counts.values()), format_names(list(counts))
            warnings.warn(f"{treatment}: {total} in {names}. {example}.", stacklevel=2)

    def _require_unique_names(self, columns: Sequence[int]) -> None:
        counts = Counter(self.table.names[column] for column in columns)
        for name, count in counts.items():
            if count > 1 or not (name or self.table.is_typed):
                problem = f"two columns named {name!r}" if name else "a column with no name"
                source = self.table.source.name
                raise CasemateError(f"{source} has {problem}; give each column a name of its own.")


def _normalise_category(name: str) -> str:
    """Strip `name` and compose its accents, which some systems store decomposed."""
    return unicodedata.normalize("NFC", name.strip())
