"""CSV and TSV files. pandas parses the cells; this finds the separator and the header for it."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, TextIO

import numpy as np
import pandas as pd

from casemate.data.tabular.cells import MISSING_TOKENS
from casemate.data.tabular.parsing import NUMBER_PATTERNS
from casemate.data.tabular.raw_table import RawTable, RowSource, check_table_size, normalise_header
from casemate.data.text_files import BLOCK_BYTES, open_text
from casemate.errors import CasemateError, summarise_error

# In order of preference: an earlier separator is less likely to occur inside a cell.
SEPARATORS = "\t;|,"
MAX_TITLE_ROWS = 50
SAMPLED_CHARACTERS = 2**21
SAMPLED_ROWS = 1000
QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
MISSING_NUMBERS = {"NaN"} | {s for t in MISSING_TOKENS for s in (t, t.upper(), t.title())}

NameFilter = Callable[[Sequence[str]], Collection[str]]
ParsingMode = Literal["plain", "pandas", "verbatim"]


def read_delimited(
    file: Path,
    expected_names: Collection[str],
    list_string_names: NameFilter,
    default_separator: str,
    parsing: ParsingMode,
) -> RawTable:
    """Read `file`. Plain numbers get numeric dtypes, and all other cells stay strings.

    Args:
        expected_names: Names that the header may have, to distinguish it from a title.
        list_string_names: Given the header's names, returns those of columns that stay strings.
        parsing: "pandas" gives names, dtypes and missing values as `pandas.read_csv` does, and
            "verbatim" gives the same cells as unchanged strings.
    """
    with open_text(file) as stream:
        expected = set(map(normalise_header, expected_names))
        body = _open_body(file, stream, expected, default_separator)
        names = [name.strip() for name in body.header]
        if parsing != "plain":
            body = replace(body, skips_spaces=False)
            options = {"dtype": str, "na_filter": False} if parsing == "verbatim" else {}
            frame, line_numbers = body.parse_frame(**options)
            names = [name or f"Unnamed: {index}" for index, name in enumerate(body.header)]
        else:
            forced = {normalise_header(name) for name in list_string_names(names)}
            is_forced = [normalise_header(name) in forced for name in names]
            frame, line_numbers = _parse_with_strings(body, is_forced)
    frame.columns = names
    return RawTable(frame, names, RowSource(str(file), line_numbers), False, body.separator)


@dataclass(frozen=True)
class _DelimitedBody:
    """The rows below the header, which can be read repeatedly.

    Attributes:
        header: The names as they are written, without any empty ones at the end.
        offset, first_line: Where the rows start in `stream`, and the number of that line.
    """

    file: Path
    stream: TextIO
    separator: str
    quoting: Any
    header: list[str]
    offset: int
    first_line: int
    skips_spaces: bool = True

    def parse_frame(self, **options: Any) -> tuple[pd.DataFrame, Sequence[int]]:
        """Return the rows, parsed with pandas `options`, and the line at which each starts."""
        width = len(self.header)
        line_count, separator_count, has_quotes, has_filler = self._count_lines()
        check_table_size(self.file, line_count * width, width)
        frame = None if has_filler else self._try_parsing(**options)
        if frame is not None and frame.shape == (line_count, width):
            # pandas pads short rows, and quoted separators invalidate the count that detects them.
            last = frame.iloc[:, -1]
            may_be_padded = has_quotes and (last.isna() | last.isin([""])).any()
            is_complete = has_quotes or separator_count == line_count * (width - 1)
            if is_complete and not may_be_padded:
                return frame, range(self.first_line, self.first_line + line_count)
        line_numbers, skipped = self._validate_rows()
        if not line_numbers:
            return pd.DataFrame(columns=range(width)), []
        if frame is None or skipped or frame.shape != (len(line_numbers), width):
            frame = self._try_parsing(skiprows=skipped, usecols=range(width), **options)
        if frame is None or len(frame) != len(line_numbers):
            raise CasemateError(f"{self.file} cannot be split into rows; check its quotes.")
        return frame, line_numbers

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        self.stream.seek(self.offset)
        dialect = {"quoting": self.quoting, "skipinitialspace": self.skips_spaces}
        reader = csv.reader(self.stream, delimiter=self.separator, strict=True, **dialect)
        line = self.first_line
        try:
            for cells in reader:
                yield line, cells
                line = self.first_line + reader.line_num
        except csv.Error as error:
            problem = f"Line {line} of {self.file} cannot be read ({summarise_error(error)})"
            raise CasemateError(f"{problem}; check its quotes and its length.") from error

    def _try_parsing(self, **options: Any) -> pd.DataFrame | None:
        self.stream.seek(self.offset)
        options |= {"quoting": self.quoting, "skipinitialspace": self.skips_spaces}
        try:
            with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                return pd.read_csv(self.stream, sep=self.separator, header=None, **options)
        except UnicodeError:
            raise
        except (ValueError, IndexError, OverflowError):  # `_validate_rows` then names the line.
            return None

    def _count_lines(self) -> tuple[int, int, bool, bool]:
        """Count lines and separators, and detect quotes and filler (blank or header lines)."""
        gap = re.escape(self.separator)
        names = f'[ "]*{gap}[ "]*'.join(re.escape(name.strip()) for name in self.header[:2])
        filler = re.compile(rf'\n[ "\ufeff]*(?:[\s"{gap}]*\n|{names})')
        filler_initials = list(f'\n\t "\ufeff{self.separator}{self.header[0].strip()[:1]}'.encode())
        line_count, separator_count, has_quotes, has_filler = 0, 0, False, False
        self.stream.seek(self.offset)
        while block := self.stream.read(BLOCK_BYTES) + self.stream.readline():
            if len(block) < BLOCK_BYTES:
                block = block.rstrip("\n") + "\n"
            # Searching the string itself would take a third as long as parsing it.
            block = "\n" + block
            characters = np.frombuffer(block.encode(), np.uint8)
            initials = characters[np.flatnonzero(characters[:-1] == ord("\n")) + 1]
            line_count += len(initials)
            separator_count += int(np.count_nonzero(characters == ord(self.separator)))
            has_quotes = has_quotes or '"' in block
            check_table_size(self.file, separator_count + line_count)
            if not has_filler and np.isin(initials, filler_initials).any():
                has_filler = bool(filler.search(block))
        return line_count, separator_count, has_quotes, has_filler

    def _validate_rows(self) -> tuple[list[int], list[int]]:
        """Return the line of each data row, and the indices of blank rows and repeated headers."""
        width, names = len(self.header), [name.strip() for name in self.header]
        line_numbers, skipped = [], []
        for index, (line, cells) in enumerate(self.iterate_rows()):
            first = cells[0].strip(" \ufeff") if cells else ""
            is_header = first == names[0] and [c.strip() for c in cells[1:width]] == names[1:]
            if is_header or not (first.strip() or "".join(cells).strip()):
                skipped.append(index)
            elif len(cells) < width or "".join(cells[width:]).strip():
                raise CasemateError(
                    f"Line {line} of {self.file} has {len(cells)} cells, and the header names "
                    f"{width}; give each column a name and each row a cell for it, and quote any "
                    "that hold the separator."
                )
            else:
                line_numbers.append(line)
        return line_numbers, skipped


def _open_body(file: Path, stream: TextIO, expected: set[str], default: str) -> _DelimitedBody:
    start = stream.tell()
    sample = stream.read(SAMPLED_CHARACTERS)
    separator, header_line, width = _find_layout(sample, expected - {""}, default)
    check_table_size(file, 0, width)
    stream.seek(start)
    lines = iter(stream.readline, "")  # Iterating over the stream itself would disable `tell`.
    for _ in range(header_line - 1):
        next(lines)
    start = stream.tell()
    is_unquoted = separator == "\t" and _has_literal_quotes(stream)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    stream.seek(start)
    is_padded = f'{separator} "' in sample.split("\n", header_line)[header_line - 1]
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=is_padded)
    try:
        header = next(reader, [])
    except csv.Error as error:
        message = f"The header of {file} cannot be read ({error}); check its quotes."
        raise CasemateError(message) from error
    while header and not header[-1].strip():
        header.pop()
    if not header:
        raise CasemateError(f"{file} has no rows of data; give the columns' names, then the rows.")
    first = header_line + reader.line_num
    return _DelimitedBody(file, stream, separator, quoting, header, stream.tell(), first)


def _find_layout(sample: str, expected_names: set[str], default: str) -> tuple[str, int, int]:
    """Return the separator, and the header's line number and width."""
    lines = enumerate(sample.split("\n"), start=1)
    filled = ((number, line) for number, line in lines if line.strip(' "' + SEPARATORS))
    # Line by line, so that one stray quote in a title cannot absorb the header.
    top = list(islice(filled, 2 * MAX_TITLE_ROWS))
    best_score: tuple[int, ...] = ()
    best = default, 1, 1
    for separator in SEPARATORS if top else ():
        rows = [_split_line(line, separator) for _, line in top]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        # A title has fewer cells than a header, which lacks at most the name of an index.
        ranks = []
        for cells in rows[:MAX_TITLE_ROWS]:
            matches = expected_names.intersection(map(normalise_header, set(cells)))
            ranks.append((len(matches), sum(map(bool, cells)) >= max(2, width - 1)))
        index = ranks.index(max(ranks))
        header = rows[index]
        agreeing = sum(len(cells) == len(header) for cells in rows) if len(header) > 1 else 0
        score = ranks[index][0], agreeing, not agreeing and separator == default
        if score > best_score:
            best_score, best = score, (separator, top[index][0], len(header))
    return best


def _split_line(line: str, separator: str) -> list[str]:
    masked = QUOTED.sub(lambda quoted: quoted[0].replace(separator, " "), line)
    return [cell.strip(' "') for cell in masked.split(separator)]


def _has_literal_quotes(stream: TextIO) -> bool:
    """Return whether quotes are text: some are unmatched, and all lines have the same width."""
    widths, has_stray_quote = set(), False
    for line in iter(stream.readline, ""):
        if not line.isspace():
            widths.add(line.count("\t"))
        if '"' in line and not has_stray_quote:
            quoted = (cell.strip() for cell in line.split("\t") if '"' in cell)
            has_stray_quote = not all(map(QUOTED.fullmatch, quoted))
    return has_stray_quote and len(widths) == 1


def _parse_with_strings(
    body: _DelimitedBody, is_forced: list[bool]
) -> tuple[pd.DataFrame, Sequence[int]]:
    """Parse as numbers the columns whose first rows hold plain numbers, and verify the result."""
    width = len(is_forced)
    rows = [cells for _, cells in islice(body.iterate_rows(), SAMPLED_ROWS) if len(cells) >= width]
    samples = [{cells[column].strip() for cells in rows} for column in range(width)]
    dtypes = {
        column: "category" if 2 * len(sample) <= len(rows) and _has_words(sample) else str
        for column, sample in enumerate(samples)
        if is_forced[column] or not _are_plain_numbers(sample - MISSING_NUMBERS, body.separator)
    }
    while True:
        numeric = [column for column in range(width) if column not in dtypes]
        missing = dict.fromkeys(numeric, MISSING_NUMBERS)
        frame, lines = body.parse_frame(dtype=dtypes, keep_default_na=False, na_values=missing)
        failed = [
            column
            for column, (_, series) in enumerate(frame.items())
            if not _is_parsed_correctly(series, dtypes.get(column), samples[column], body.separator)
        ]
        if not failed or not lines:
            return frame, lines
        dtypes |= dict.fromkeys(failed, str)
        del frame


def _has_words(cells: set[str]) -> bool:
    return not all(map(PLAIN_NUMBER.fullmatch, cells))


def _is_parsed_correctly(series: pd.Series, dtype: Any, sample: set[str], separator: str) -> bool:
    """Return whether the whole `series` confirms the `dtype` that was chosen from `sample`."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        # pandas infers the type of the categories, which turns "01" into 1 and "true" into True.
        return isinstance(series.cat.categories.dtype, pd.StringDtype)
    if dtype is None and series.dtype.kind == "f" and separator != ",":
        # Below a sample of integers, 1.500 may have a thousands separator.
        return any("." in cell for cell in sample)
    return dtype is not None or series.dtype.kind in "iuf"


def _are_plain_numbers(cells: set[str], separator: str) -> bool:
    """Return whether pandas parses `cells` correctly. It always reads 1.500 as a fraction."""
    if _has_words(cells):
        return False
    dotted = [cell for cell in cells if "." in cell]
    if not dotted or (separator == "," and len(dotted) == len(cells)):
        return True
    return not all(re.fullmatch(NUMBER_PATTERNS[","], cell) for cell in dotted)
