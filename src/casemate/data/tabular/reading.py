"""Reading a file of rows, a DataFrame or an array as text or tabular examples."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from casemate.data.arrays import as_targets
from casemate.data.batch import Inputs
from casemate.data.class_names import ClassNames
from casemate.data.examples import Examples, InMemory, RawExamples, hash_byte_strings
from casemate.data.labels import as_label_array, build_null_targets, require_label_count
from casemate.data.schema import Schema
from casemate.data.splitting import ExamplesBySplit
from casemate.data.tabular import estimator_inputs, raw_table, schemas
from casemate.data.tabular.cells import is_nested
from casemate.data.tabular.encoded_table import EncodedTable
from casemate.data.tabular.encoding import TableEncoder
from casemate.data.tabular.formats import get_format, read_raw_table
from casemate.data.tabular.raw_table import (
    RawTable,
    RowSource,
    fold_case,
    format_names,
    normalise_header,
)
from casemate.data.tabular.schemas import TableRequest, TableSchema, TextSchema
from casemate.data.tabular.targets import read_split_masks, read_targets
from casemate.data.text_files import read_text
from casemate.errors import CasemateError

LABEL_NAMES = ("label", "labels")
# Features have such names too, so these count only in the first or the last column.
OUTER_LABEL_NAMES = ("class", "target", "y")
TEXT_NAMES = ("text", "sentence", "review", "tweet", "comment", "message", "content", "body")
NO_TEXT = "none"
TOTAL_ROW_NAMES = ("total", "totals", "grandtotal", "sum", "mean", "average")
# What pandas and R write, and pandas reads back, as the name of a saved index.
INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)?")

Labels = tuple[Tensor, ClassNames | None]
RowSchema = TextSchema | TableSchema | TableRequest


class TableRows(RawExamples):
    """The rows of `table`, which are one-hot encoded on access."""

    table: EncodedTable

    def __init__(self, table: EncodedTable, labels: Labels, source: RowSource | None) -> None:
        self.table, self.schema, self.source = table, table.schema, source
        self.targets, self.classes = labels

    def read_raw(self, indices: Tensor) -> Inputs:
        return self.table.encode_rows(indices)

    def describe_example(self, index: int) -> str:
        return self.source.describe_row(index) if self.source else super().describe_example(index)

    def compute_duplicate_keys(self) -> Tensor:
        return torch.from_numpy(self.table.hash_rows())


class SourcedInputs(InMemory):
    """Texts, or encoded rows, from one or more sources in order."""

    def __init__(
        self, stored: Inputs, labels: Labels, schema: Schema, sources: list[RowSource]
    ) -> None:
        super().__init__(stored, *labels)
        self.schema, self.sources = schema, sources

    def describe_example(self, index: int) -> str:
        for source in self.sources:
            if index < len(source.row_numbers):
                return source.describe_row(index)
            index -= len(source.row_numbers)
        raise IndexError(index)

    def compute_duplicate_keys(self) -> Tensor:
        if isinstance(self.stored, Tensor):
            return super().compute_duplicate_keys()
        texts = map(fold_case, self.stored)
        return hash_byte_strings(text.encode(errors="surrogatepass") for text in texts)


def read_tabular(
    path: Path,
    *,
    label: str | None = None,
    text: str | None = None,
    schema: Schema | None = None,
    classes: ClassNames | None = None,
) -> ExamplesBySplit:
    """Read the labelled texts or table rows in `path`.

    Args:
        label: The column of labels; by default the schema's, or one with a name such as "label".
        text: The column of texts, or "none" to read a table and leave out any texts in it.
        schema: Read the file as the training data was read, or as a `TableRequest` asks.
        classes: Class names to keep.
    """
    known = None if schema is None else _require_row_schema(schema, path)
    label = label or getattr(known, "label", None)
    label_names = [label] if label else [*LABEL_NAMES, "class", "target"]

    def list_string_names(names: Sequence[str]) -> list[str]:
        candidates = [label] if label else [names[i] for i in _list_label_columns(names)]
        return [*candidates, text or NO_TEXT, *_list_string_names(known)]

    expected = [*label_names, *([text] if text else _list_names(known))]
    table = read_raw_table(path, expected, list_string_names)
    label_column = _find_label_column(table, label)
    masks, split_column = read_split_masks(table, label_column, _list_names(known))
    _require_no_totals(table)
    is_training = masks.get("train", slice(None))
    labels = read_targets(table, label_column, classes, is_training)
    excluded = {label_column, split_column}
    columns = [column for column in _list_data_columns(table.names) if column not in excluded]
    name = table.names[label_column]
    rows = _build_examples(table, columns, labels, name, text, known, is_training, path)
    parts = {split: rows.subset(torch.from_numpy(np.flatnonzero(m))) for split, m in masks.items()}
    return parts or {"train": rows}


def read_frame(
    frame: Any, y: Any, *, schema: Schema | None = None, classes: ClassNames | None = None
) -> Examples:
    """Read `frame` with the labels `y`. Rows are numbered from 0, as by `iloc`."""
    frame = frame.to_pandas() if hasattr(type(frame), "to_pandas") else frame
    source = RowSource("the data frame", range(len(frame)), "row", is_file=False)
    # With copy-on-write, a shallow copy is enough to keep the user's later edits out.
    table = RawTable(frame.copy(deep=False), list(map(str, frame.columns)), source)
    values = as_label_array(y).reshape(-1)
    require_label_count(values, len(table))
    name = str(getattr(y, "name", None) or "label")
    labels = read_targets(RawTable(pd.DataFrame({name: values}), [name], source), 0, classes)
    known = None if schema is None else _require_row_schema(schema, source.name)
    names, is_for_estimator = table.names, schemas.is_estimator_request(known)
    columns = range(len(names)) if is_for_estimator else _list_data_columns(names)
    return _build_examples(table, columns, labels, name, None, known, slice(None))


def read_array(array: np.ndarray, y: Any, classes: ClassNames | None) -> Examples:
    """Read the two-dimensional `array` with the labels `y`, for an estimator."""
    frame = pd.DataFrame(array, dtype=object if array.dtype == object else None, copy=False)
    source = RowSource("the array", range(len(frame)), "row", is_file=False)
    table = RawTable(frame, list(map(str, frame.columns)), source)
    encoder = TableEncoder(table, TableRequest(is_estimator=True))
    encoded = replace(encoder.fit(range(array.shape[1]), "label", slice(None)), array=array)
    rows = TableRows(encoded, as_targets(y, len(array), classes), None)
    if array.dtype.kind in "biuf":
        rows.schema = None  # An Lp threat is then the plain ball, as on any other array.
    return rows


def read_unlabelled_rows(files: Sequence[Path], schema: Schema) -> Examples:
    """Read the rows of `files` in order, as `schema` describes. Every target is −1."""
    if not files:
        raise CasemateError("There are no inputs; give CSV, TSV, JSON Lines or Parquet files.")
    known = _require_row_schema(schema, files[0])
    tables = [_read_unlabelled_table(file, known) for file in files]
    stored: Inputs
    if isinstance(known, TableSchema):
        encoded = (TableEncoder(table).transform(known) for table in tables)
        stored = torch.cat([t.encode_rows(torch.arange(len(t.frame))) for t in encoded])
    else:
        (name,), remedy = _list_names(known), "give the text column that name"
        stored = [text for t in tables for text in _read_texts(t, t.require_column(name, remedy))]
    sources = [table.source for table in tables]
    return SourcedInputs(stored, (build_null_targets(len(stored)), None), known, sources)


def _read_unlabelled_table(file: Path, schema: RowSchema) -> RawTable:
    if isinstance(schema, TextSchema) and get_format(file) == ".txt":
        lines = enumerate(read_text(file).split("\n"), start=1)
        texts = {number: line.strip() for number, line in lines if line.strip()}
        first_cells = next(iter(texts.values()), "").split("\t")
        if normalise_header(schema.text) not in map(normalise_header, first_cells):
            frame = pd.DataFrame({schema.text: list(texts.values())})
            return RawTable(frame, [schema.text], RowSource(str(file), list(texts)))
    return read_raw_table(file, _list_names(schema), lambda _: _list_string_names(schema))


def _require_row_schema(schema: Schema, source: object) -> RowSchema:
    if not isinstance(schema, RowSchema):
        raise CasemateError(f"The model takes {schema.modality}, not rows; replace {source}.")
    return schema


def _list_names(schema: RowSchema | None) -> Sequence[str]:
    if isinstance(schema, TextSchema):
        return (schema.text,)
    if isinstance(schema, TableSchema):
        return schema.names
    return (schema and schema.feature_names) or ()


def _list_string_names(schema: RowSchema | None) -> list[str]:
    """Return the names of the columns that stay strings even if they look numeric."""
    if isinstance(schema, TableSchema):
        return [n for n, kind in zip(schema.names, schema.kinds, strict=True) if kind == "category"]
    return [schema.text] if isinstance(schema, TextSchema) else []


def _list_data_columns(names: Sequence[str]) -> list[int]:
    """Return every column except a saved index, which comes first and is unnamed."""
    start = next((i for i, name in enumerate(names) if not INDEX_NAME.fullmatch(name)), 0)
    return list(range(start, len(names)))


def _list_label_columns(names: Sequence[str]) -> list[int]:
    columns = _list_data_columns(names)
    matches = [column for column in columns if normalise_header(names[column]) in LABEL_NAMES]
    outer = {*columns[:1], *columns[-1:]}
    return matches or [i for i in outer if normalise_header(names[i]) in OUTER_LABEL_NAMES]


def _find_label_column(table: RawTable, label: str | None) -> int:
    if label:
        remedy = "the first row must name the columns, and --label one of them"
        return table.require_column(label, remedy)
    if len(candidates := _list_label_columns(table.names)) != 1:
        raise CasemateError(
            f"It is not clear which column of {table.source.name} holds the labels (it has "
            f"{format_names(table.names)}); name the columns in the first row, and give "
            "--label COLUMN."
        )
    return candidates[0]


def _require_no_totals(table: RawTable) -> None:
    cells = table.get_column(0)
    last = cells.iloc[-1]
    is_total = isinstance(last, str) and normalise_header(last) in TOTAL_ROW_NAMES
    if is_total and len(cells) > 2 and (cells == last).sum() == 1:
        location = table.locate_row(len(cells) - 1)
        raise CasemateError(f"{location} looks like a row of totals; remove it.")


def _build_examples(
    table: RawTable,
    columns: Sequence[int],
    labels: Labels,
    label: str,
    text: str | None,
    schema: RowSchema | None,
    is_training: Any,
    path: Path | None = None,
) -> Examples:
    """Build examples from the encoded `columns`, or from the texts in one of them."""
    omits_texts = text is not None and normalise_header(text) == NO_TEXT and text not in table.names
    if isinstance(schema, TableSchema):
        if text and not omits_texts:
            raise CasemateError("The model takes the rows of a table; leave --text out.")
        return TableRows(TableEncoder(table).transform(schema), labels, table.source)
    request = schema if isinstance(schema, TableRequest) else None
    encoder = TableEncoder(table, request and replace(request, is_estimator=False))
    is_for_estimator = schemas.is_estimator_request(schema)
    if isinstance(schema, TextSchema):
        text = text or schema.text
    column = None
    if omits_texts:
        columns = [index for index in columns if encoder.get_role(index) != "texts"]
    elif text:
        column = table.require_column(text, "give --text COLUMN")
    else:
        column = _find_text_column(encoder, columns, is_for_estimator)
    if column is not None:
        if column not in columns and table.names[column] == label:
            raise CasemateError("The texts and the labels are one column; name two.")
        if not isinstance(schema, TextSchema):
            schema = TextSchema(table.names[column], label)
        return SourcedInputs(_read_texts(table, column), labels, schema, [table.source])
    if request and is_for_estimator:
        table = estimator_inputs.read_for_estimator(path, encoder, request) if path else table
        columns = estimator_inputs.select_features(table, columns, request)
        code_columns = estimator_inputs.list_code_columns(table, columns, request)
        encoder = TableEncoder(table, request, code_columns)
    return TableRows(encoder.fit(columns, label, is_training), labels, table.source)


def _find_text_column(
    encoder: TableEncoder, columns: Sequence[int], is_for_estimator: bool
) -> int | None:
    """Return the text column, or None if the data is tabular."""
    table, request = encoder.table, encoder.request
    if request and request.feature_names:
        columns = estimator_inputs.select_features(table, columns, request)
        if len(columns) > 1:
            return None
    # An estimator may take every column of a DataFrame.
    is_exact = is_for_estimator and table.is_typed
    texts = [column for column in columns if encoder.get_role(column) == "texts"]
    named = [
        column
        for column in columns
        if normalise_header(table.names[column]) in TEXT_NAMES
        and encoder.get_role(column) in ("texts", "categories")
        and not table.is_categorical(column)
    ]
    candidates = {*texts, *named}
    if len(candidates) == 1:
        (column,) = candidates
        others = (other for other in columns if other != column)
        if all(not is_exact and ((named and texts) or _is_key_column(encoder, c)) for c in others):
            return column
    if texts and not is_for_estimator:
        names = format_names([table.names[column] for column in texts])
        raise CasemateError(
            f"{table.source.name} has texts in {names}, among other columns; give --text COLUMN "
            f"to classify one, or --text {NO_TEXT} to leave them out."
        )
    return None


def _is_key_column(encoder: TableEncoder, column: int) -> bool:
    """Return whether `column` only identifies the rows."""
    series = encoder.table.get_column(column)
    return series.dtype.kind != "f" and not is_nested(series) and series.is_unique


def _read_texts(table: RawTable, column: int) -> list[str]:
    series = table.get_column(column)
    if is_nested(series):
        name = f"The column {table.names[column]!r} of {table.source.name}"
        raise CasemateError(f"{name} holds lists; give plain texts.")
    cells = zip(series.tolist(), series.isna().tolist(), strict=True)
    texts = ["" if is_missing else raw_table.format_cell(cell) for cell, is_missing in cells]
    stripped = [text.strip() for text in texts]
    if "" in stripped:
        location = table.locate_row(stripped.index(""))
        raise CasemateError(f"{location} has no text; add one, or remove the row.")
    return stripped if table.source.is_file else texts
