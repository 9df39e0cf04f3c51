"""Selection and typing of the columns of a file or DataFrame that an estimator takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from casemate.data.tabular.encoded_table import MAX_EXACT_INTEGER
from casemate.data.tabular.encoding import MAX_CATEGORIES, TableEncoder
from casemate.data.tabular.formats import read_raw_table
from casemate.data.tabular.parsing import NUMBER, get_dtype_role, parse_numbers
from casemate.data.tabular.raw_table import RawTable, format_cell
from casemate.data.tabular.schemas import TableRequest
from casemate.errors import CasemateError


def read_for_estimator(path: Path, encoder: TableEncoder, request: TableRequest) -> RawTable:
    """Read the file that `encoder` holds as `pandas.read_csv` would for fitting an estimator."""
    table = encoder.table
    if not table.separator:
        return replace(table, is_typed=True)
    raw = read_raw_table(path, table.names, parsing="pandas")
    if raw.frame.shape != table.frame.shape:
        problem = f"{path} has spaces before its quotes, which pandas reads as text"
        raise CasemateError(f"{problem}; read it yourself, and give the data as (frame, y).")
    restored = _restore_categories(path, raw, request)
    localised = [
        cells
        for column in range(len(table.names))
        if table.separator != ","
        and column not in restored
        and get_dtype_role(table.get_column(column)) is None
        and (cells := encoder.get_cells(column)).present.str.fullmatch(NUMBER.pattern).all()
        and cells.present.str.contains("[.,]").any()
    ]
    for column, numbers in parse_numbers(table, localised):
        raw.frame.isetitem(column, numbers)
    for column in range(len(raw.names)):
        series = restored.get(column, raw.get_column(column))
        if request.needs_category_dtype and isinstance(series.dtype, pd.StringDtype):
            raw.frame.isetitem(column, series.astype("category"))
        elif column in restored:
            raw.frame.isetitem(column, series)
    return replace(raw, is_typed=True, separator=None)


def _restore_categories(path: Path, raw: RawTable, request: TableRequest) -> dict[int, pd.Series]:
    """Restore the categorical columns that the fitted estimator records; a file has no dtypes."""
    named = _list_dummy_categories(raw, request)
    unnamed = []
    for name, group in request.known_categories:
        if (column := None if name is None else raw.find_column(name)) is None:
            unnamed.append(group)
        else:
            named.setdefault(column, group)
    if not (named or unnamed):
        return {}
    verbatim = read_raw_table(path, raw.names, parsing="verbatim")
    restored = {}
    for column, values in (_assign_categories(raw, verbatim, unnamed, request) | named).items():
        series, known = raw.get_column(column), pd.Index(values).dropna()
        if known.inferred_type == "string":
            written = verbatim.get_column(column)
            _require_unambiguous_blanks(verbatim, column, values)
            written = written.where(written.isin(known), _strip_to_match(written, known))
            if (is_known := written.isin(known)).any():
                series = restored[column] = written.where(is_known | series.notna())
        if request.needs_category_dtype:
            restored[column] = _convert_to_categorical(series, known)
    return restored


def _strip_to_match(cells: pd.Series, known: pd.Index) -> pd.Series:
    stripped = cells.str.strip()
    return stripped.where(stripped.isin(known), cells)


def _require_unambiguous_blanks(verbatim: RawTable, column: int, values: Sequence[Any]) -> None:
    is_blank = (verbatim.get_column(column) == "").to_numpy()
    if is_blank.any() and "" in pd.Index(values).dropna() and pd.Index(values).hasnans:
        raise CasemateError(
            f"{verbatim.describe_cell(column, is_blank)}, and the estimator has one category for "
            "the empty string and another for missing values; give the data as (frame, y)."
        )


def _convert_to_categorical(series: pd.Series, known: pd.Index) -> pd.Series:
    """Convert `series`. Its categories are `known`, in their dtype and order, then any others."""
    by_name = {format_cell(value): value for value in known.to_numpy()}
    codes, cells = pd.factorize(series)
    values = [by_name.setdefault(format_cell(cell), cell) for cell in cells]
    categories = pd.Index(list(by_name.values()))
    codes = np.append(categories.get_indexer(values), -1)[codes]
    return pd.Series(pd.Categorical.from_codes(codes, categories), series.index)


def _assign_categories(
    raw: RawTable, verbatim: RawTable, groups: Sequence[Sequence[Any]], request: TableRequest
) -> dict[int, Sequence[Any]]:
    """Match category `groups`, whose encoder records no column name, to columns by their cells."""
    if not groups:
        return {}
    assigned, numeric = {}, []
    for column in range(len(raw.names)):
        series = raw.get_column(column)
        if get_dtype_role(series) and series.notna().any():
            numeric.append(column)
            continue
        counts = verbatim.get_column(column).value_counts()
        stripped = counts.index.str.strip()
        matches = [counts[counts.index.isin(g) | stripped.isin(g)].sum() for g in groups]
        if max(matches):
            assigned[column] = groups[matches.index(max(matches))]
    features = select_features(raw, numeric, request) if request.needs_category_dtype else []
    for group in groups:
        candidates = [c for c in features if raw.get_column(c).dropna().isin(group).all()]
        if len(candidates) == 1:
            assigned.setdefault(candidates[0], group)
    return assigned


def _list_dummy_categories(table: RawTable, request: TableRequest) -> dict[int, Sequence[Any]]:
    """Map each column that the estimator takes only through `get_dummies` to its suffixes."""
    named, unmatched = _match_feature_names(table, request)
    suffixes = {
        column: [n.removeprefix(f"{name}_") for n in unmatched if n.startswith(f"{name}_")]
        for column, name in enumerate(table.names)
        if column not in named
    }
    return {column: names for column, names in suffixes.items() if names}


def _match_feature_names(table: RawTable, request: TableRequest) -> tuple[set[int], list[str]]:
    """Return the columns that the estimator names, and its names that match no column."""
    columns = {name: table.find_column(name) for name in request.feature_names or ()}
    unmatched = [name for name, column in columns.items() if column is None]
    return {column for column in columns.values() if column is not None}, unmatched


def list_code_columns(table: RawTable, columns: Sequence[int], request: TableRequest) -> set[int]:
    """Return the numeric `columns` to treat as categories: dummy sources and huge integers."""
    dummies = _list_dummy_categories(table, request)
    return {
        column
        for column in columns
        if get_dtype_role(series := table.get_column(column)) == "numbers"
        and (column in dummies or _has_inexact_codes(series))
    }


def _has_inexact_codes(series: pd.Series) -> bool:
    """Return whether `series` has few distinct integers, of which float64 would merge some."""
    if series.dtype.kind == "f":
        return False
    present = series.dropna()
    if present.empty or max(-float(present.min()), float(present.max())) < MAX_EXACT_INTEGER:
        return False
    return bool(present.astype(float).nunique() < present.nunique() <= MAX_CATEGORIES)


def select_features(table: RawTable, columns: Sequence[int], request: TableRequest) -> list[int]:
    """Return the `columns` that `request` names, directly or as dummies; all if it names none."""
    named, unmatched = _match_feature_names(table, request)
    named |= {c for c in columns if any(n.startswith(f"{table.names[c]}_") for n in unmatched)}
    # A saved index is a feature where the estimator was fitted to it; the labels never are.
    allowed = {*range(min(columns, default=0)), *columns}
    return sorted(named & allowed) or list(columns)
