"""Table file formats: detection by suffix, and the readers of JSON and Parquet."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from casemate.data import text_files
from casemate.data.tabular.delimited import NameFilter, ParsingMode, read_delimited
from casemate.data.tabular.raw_table import RawTable, RowSource, check_table_size
from casemate.data.text_files import DECOMPRESSORS, check_byte_count, read_text
from casemate.errors import CasemateError, summarise_error

DEFAULT_SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_BATCH_ROWS = 2**16
PARQUET_ERRORS = pa.ArrowException, OSError, ValueError, OverflowError, LookupError, TypeError


def get_format(path: Path) -> str:
    """Return the suffix of `path`, ignoring a compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def is_tabular(path: Path) -> bool:
    """Return whether `path` is a file of rows: texts, a table or a manifest."""
    is_text = get_format(path) in (*DEFAULT_SEPARATORS, *JSON_SUFFIXES)
    return (is_text or path.suffix.lower() in PARQUET_SUFFIXES) and path.is_file()


def read_raw_table(
    file: Path,
    expected_names: Collection[str],
    list_string_names: NameFilter = lambda names: (),
    parsing: ParsingMode = "plain",
) -> RawTable:
    """Read the rows of `file`. The other arguments are those of `read_delimited`."""
    suffix = get_format(file)
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(file)
    if suffix in JSON_SUFFIXES:
        return _read_json(file)
    if separator := DEFAULT_SEPARATORS.get(suffix):
        return read_delimited(file, expected_names, list_string_names, separator, parsing)
    raise CasemateError(f"{file} has no rows to read; give a CSV, TSV, JSON Lines or Parquet file.")


def _read_json(file: Path) -> RawTable:
    """Read JSON Lines, or one JSON array of objects."""
    text = read_text(file)
    check_table_size(file, text.count(",") + text.count("\n"))
    if is_array := text.lstrip().startswith("["):
        records = dict(enumerate(_parse_json(file, text, 1), start=1))
    else:
        lines = enumerate(text.split("\n"), start=1)
        records = {n: _parse_json(file, line, n) for n, line in lines if line.strip()}
    unit = "row" if is_array else "line"
    names: dict[str, None] = {}
    for number, record in records.items():
        if not isinstance(record, dict):
            problem = f"{unit.title()} {number} of {file} is not an object"
            raise CasemateError(f'{problem}; write each row as {{"column": value, ...}}.')
        names.update(dict.fromkeys(record))
        check_table_size(file, len(records) * len(names), len(names))
    try:
        frame = pd.DataFrame(list(records.values()), columns=list(names))
    except (UnicodeError, OverflowError) as error:
        raise CasemateError(f"{file} has an invalid value ({summarise_error(error)}).") from error
    # Programs often write numbers as JSON strings.
    return RawTable(frame, list(names), RowSource(str(file), list(records), unit), is_typed=False)


def _parse_json(file: Path, text: str, line_number: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        line = line_number + getattr(error, "lineno", 1) - 1
        problem = f"Line {line} of {file} is not JSON ({getattr(error, 'msg', None) or error})"
        raise CasemateError(f"{problem}; write one complete object on each line.") from error


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object repeats a key")
    return record


def _read_parquet(file: Path) -> RawTable:
    import pyarrow.parquet  # Slow to import, and rarely needed.

    with file.open("rb") as opened:
        try:
            stored = pyarrow.parquet.ParquetFile(opened)
            fields = stored.schema_arrow
            check_table_size(file, stored.metadata.num_rows * len(fields), len(fields))
            if len(set(fields.names)) < len(fields):
                raise CasemateError(f"{file} has two columns of one name; rename one.")
            table = pa.Table.from_batches(_read_batches(file, stored), fields)
            table.validate(full=True)
            frame = table.to_pandas()
            for name in filter(None, frame.index.names):  # A named index holds data.
                if name not in frame:
                    frame[name] = frame.index.get_level_values(name)
        except PARQUET_ERRORS as error:
            message = f"{file} cannot be read as Parquet ({summarise_error(error)}); save it again."
            raise CasemateError(message) from error
    source = RowSource(str(file), range(1, len(frame) + 1), "row")
    return RawTable(frame, list(map(str, frame.columns)), source)


def _read_batches(file: Path, parquet_file: Any) -> Iterator[Any]:
    """Yield batches and check their size, which dictionary encoding hides from the metadata."""
    groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
    chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
    check_byte_count(file, sum(chunk.total_uncompressed_size for chunk in chunks))
    check_table_size(file, sum(chunk.num_values for chunk in chunks))
    longest: Counter[str] = Counter()
    for chunk in chunks:
        if chunk.physical_type.endswith("BYTE_ARRAY"):
            name = chunk.path_in_schema
            longest[name] = max(longest[name], chunk.total_uncompressed_size)
    size, row_count = 0, max(1, 2 * text_files.MAX_BYTES // max(longest.total(), 1))
    for batch in parquet_file.iter_batches(min(row_count, MAX_BATCH_ROWS)):
        size += batch.nbytes
        check_byte_count(file, size)
        yield batch
