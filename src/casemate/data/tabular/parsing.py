"""Inference of the role of a column, and parsing of its text as numbers or dates."""

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from pandas.tseries.api import guess_datetime_format

from casemate.data.tabular.cells import FEW_CATEGORIES, FactorisedColumn
from casemate.data.tabular.raw_table import RawTable
from casemate.errors import CasemateError

DIGIT_GROUP_SEPARATORS = " '’\u00a0\u202f"
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
TIME = r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m|z|utc|[-+]\d\d:?\d\d)?"
DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[-. ]+{MONTH}[-., ]+\d{{2,4}}|{MONTH}[-. ]+\d\d?[-, ]+\d{{2,4}}"
)
DATE = re.compile(rf"({DAY})([t ]{TIME})?", re.IGNORECASE)
SECONDS_PER_DAY = 86_400
ColumnRole = Literal["numbers", "flags", "categories", "dates", "texts"]

# A word among so few numbers, on this fraction of the rows, is a category, as in 2, 3, 4, more.
MAX_CODE_COUNT, MIN_WORD_FRACTION = 12, 0.05
SAMPLE_SIZE = 1000
MIN_PROSE_WORDS, MIN_PROSE_BYTES = 3, 20
MAX_PHRASES = 256
BOOLEAN_TOKENS = {"false": 0, "true": 1, "no": 0, "yes": 1}
# The keys are NumPy dtype kinds, and what `infer_dtype` returns for objects.
ROLES_BY_DTYPE: dict[str, ColumnRole] = {"b": "flags", "boolean": "flags", "M": "dates"}
NUMERIC_DTYPES = ("i", "u", "f", "integer", "floating", "mixed-integer-float", "decimal")
# A number with a symbol or a unit must not turn its column into categories: $12, 5%, (3.50), 7 kg.
NUMBER_WITH_SYMBOL = re.compile(
    r"""[-+−($€£¥'="\s]*(\d[\d.,'’\s]*+|inf(inity)?)[-%$€£¥)"\s]*""", re.I
)
NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?([^\W\d]{1,6}|°[CF]?)")
MIN_UNIT_COUNT = 5


def _build_pattern(mark: str, thousands: str) -> str:
    digits = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{DIGIT_GROUP_SEPARATORS}][0-9]{{3}})+)"
    return rf"[-+−]?(?:{digits}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


NUMBER_PATTERNS = {".": _build_pattern(".", ","), ",": _build_pattern(",", ".")}
NUMBER = re.compile("|".join(f"(?:{pattern})" for pattern in NUMBER_PATTERNS.values()))


def parse_numbers(
    table: RawTable, columns: Sequence[FactorisedColumn]
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the numbers of each of `columns` of `table`, with NaN if missing.

    A column with an unambiguous decimal mark determines that of the others.
    """
    marks = list(map(_list_decimal_marks, columns))
    certain = {mark for mark in marks if len(mark) == 1}
    if table.separator and any(len(mark) > 1 for mark in marks):
        certain |= {"." for _, series in table.frame.items() if _has_fractions(series)}
    for cells, mark in zip(columns, marks, strict=True):
        if len(mark) > 1:
            mark = _select_decimal_mark(cells, certain)
        separators = f"[{',' if mark == '.' else '.'}{DIGIT_GROUP_SEPARATORS}]"
        text = cells.stripped.where(cells.is_present).str.replace(separators, "", regex=True)
        numbers = text.str.replace("−", "-").str.replace(",", ".").astype("float64[pyarrow]")
        yield cells.index, cells.expand_to_rows(numbers.to_numpy(float, na_value=np.nan))


def _has_fractions(series: pd.Series) -> bool:
    return series.dtype.kind == "f" and bool((series % 1 > 0).any())


def _list_decimal_marks(cells: FactorisedColumn) -> str:
    """Return the decimal marks that fit all `cells`."""
    fits = {mark: cells.present.str.fullmatch(pattern) for mark, pattern in NUMBER_PATTERNS.items()}
    if marks := "".join(mark for mark, mask in fits.items() if mask.all()):
        return marks
    if (is_invalid := ~(fits["."] | fits[","])).any():
        raise CasemateError(
            f"{cells.describe_first(is_invalid)}, which holds numbers; write a finite number "
            "with no unit or symbol, leave the cell empty, or remove the column."
        )
    location, other = cells.describe_first(~fits["."]), cells.present[~fits[","]].iloc[0]
    raise CasemateError(f"{location}, which also has {other!r}; use one decimal mark throughout.")


def _select_decimal_mark(cells: FactorisedColumn, known_marks: set[str]) -> str:
    has_mark = cells.present.str.contains("[.,]")
    marked = cells.present[has_mark]
    if marked.empty:
        return "."
    # A program that wrote the fraction 1.500 would not write 750 without decimals.
    is_grouped = not has_mark.all() and marked.str.endswith("0").any()
    is_shared = {mark: marked.str.contains(mark, regex=False).all() for mark in NUMBER_PATTERNS}
    if len(known_marks) == 1 and not (is_grouped and is_shared[min(known_marks)]):
        return min(known_marks)
    may_use_comma = cells.table.separator == ";" or "," in known_marks
    if is_shared["."] and not is_grouped and not may_use_comma:
        return "."
    raise CasemateError(
        f"{cells.describe_first(has_mark)}, which may be a fraction or thousands; save the file "
        "without thousands separators, and with a number of decimals other than three."
    )


def count_days(dates: pd.Series) -> np.ndarray:
    """Convert `dates` to days since 1970 in UTC."""
    utc = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return (utc - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def format_days(days: float) -> str:
    """Format `days` since 1970 in ISO 8601, to the second."""
    seconds = np.datetime64(round(days * SECONDS_PER_DAY), "s")
    return str(seconds).removesuffix("T00:00:00")


def parse_dates(cells: FactorisedColumn) -> np.ndarray:
    """Parse `cells` as dates, and return each row's days since 1970, or NaN if it is missing."""
    text = cells.stripped.where(cells.is_present)
    readings = [_parse_days(text, format="ISO8601")]
    if np.isnan(readings[0][cells.is_present]).any():
        readings += [_parse_in_order(text, is_day_first) for is_day_first in (True, False)]
    failures = [np.isnan(days) & cells.is_present for days in readings]
    valid = [days for days, failed in zip(readings, failures, strict=True) if not failed.any()]
    if not valid:
        failed = min(failures, key=np.sum)
        problem = "which is not a date in the format of the others"
    elif (failed := (valid[0] != valid[-1]) & cells.is_present).any():
        problem = "which may have the day or the month first"
    else:
        return cells.expand_to_rows(valid[0])
    location = cells.describe_first(pd.Series(failed))
    raise CasemateError(f"{location}, {problem}; write dates as YYYY-MM-DD, or remove the column.")


def _parse_in_order(text: pd.Series, is_day_first: bool) -> np.ndarray:
    first = text.dropna().iloc[0]
    with warnings.catch_warnings(action="ignore"):  # It warns where only the other order fits.
        pattern = guess_datetime_format(first, is_day_first and not first[:4].isdigit())
    return _parse_days(text, format=pattern or "mixed", dayfirst=is_day_first)


def _parse_days(text: pd.Series, **options: object) -> np.ndarray:
    return count_days(pd.to_datetime(text, errors="coerce", utc=True, **options))


def get_dtype_role(series: pd.Series) -> ColumnRole | None:
    """Return the role that the dtype of `series` implies; None for strings and other objects."""
    kind = infer_dtype(series) if series.dtype == object else series.dtype.kind
    return "numbers" if kind in NUMERIC_DTYPES else ROLES_BY_DTYPE.get(kind)


def infer_role(cells: FactorisedColumn) -> ColumnRole:
    """Infer the role of `cells`, which have no dtype role, for a model that takes numbers."""
    if cells.present.empty:
        return "categories"
    if cells.present.str.lower().isin(BOOLEAN_TOKENS).all():
        return "flags"
    if cells.table.is_categorical(cells.index):
        return "categories"
    sampled = cells.present.iloc[:: -(-len(cells.present) // SAMPLE_SIZE)]
    sample = dict(zip(sampled, cells.counts[sampled.index].tolist(), strict=True))
    if 2 * sum(n for cell, n in sample.items() if DATE.fullmatch(cell)) > sum(sample.values()):
        return "dates"
    if _are_numbers(sample) and (not cells.table.is_typed or _are_unparsed_numbers(cells)):
        return "numbers"
    is_varied = cells.is_mostly_distinct or len(cells.present) > MAX_PHRASES
    return "texts" if is_varied and 2 * sum(map(_is_prose, sample)) > len(sample) else "categories"


def _are_unparsed_numbers(cells: FactorisedColumn) -> bool:
    """Return whether strings in a typed table are numbers, and not codes such as "01"."""
    is_continuous = cells.is_mostly_distinct and len(cells.present) > FEW_CATEGORIES
    if cells.present.str.match("0[0-9]").any():
        return False
    is_explained = is_continuous or not cells.is_present.all()
    return is_explained and bool(cells.present.str.fullmatch(NUMBER.pattern).all())


def _are_numbers(counts: dict[str, int]) -> bool:
    """Return whether the cells are meant as numbers. Parsing then reports any invalid cell."""
    total = sum(counts.values())
    words = {
        cell: count
        for cell, count in counts.items()
        if not (NUMBER.fullmatch(cell) or NUMBER_WITH_SYMBOL.fullmatch(cell))
    }
    min_word_count = max(3, MIN_WORD_FRACTION * total)
    if len(counts) <= MAX_CODE_COUNT and words and min(words.values()) >= min_word_count:
        return False
    units = {match[1] if (match := NUMBER_WITH_UNIT.fullmatch(cell)) else None for cell in words}
    if len(words) >= MIN_UNIT_COUNT and len(units) == 1 and None not in units:
        return True
    return 2 * sum(words.values()) <= total


def _is_prose(cell: str) -> bool:
    # Some scripts put no spaces between words.
    is_unspaced = len(cell.encode()) >= max(MIN_PROSE_BYTES, 2 * len(cell))
    return len(cell.split()) >= MIN_PROSE_WORDS or is_unspaced
