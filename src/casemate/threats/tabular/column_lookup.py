"""Lookup of the columns that a threat names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch

from casemate.data.examples import Examples
from casemate.data.tabular.raw_table import find_name, suggest_name
from casemate.data.tabular.schemas import TableSchema
from casemate.errors import CasemateError

ColumnSelector = str | int
"""A column's name, a pattern such as READ_*, or a position."""


def require_row_width(examples: Examples, threat: object) -> int:
    """Return the row width of `examples`, or raise an error that `threat` needs a table."""
    shape = examples.input_shape
    if shape is None or len(shape) != 1 or examples.lengths is not None:
        actual = "texts" if shape is None else f"inputs of shape {shape}"
        raise CasemateError(f"{threat} needs the rows of a table, not {actual}; choose another.")
    if examples.is_uint8:
        raise CasemateError(f"{threat} cannot use uint8 inputs, which are rescaled; give floats.")
    return shape[0]


def resolve_table_schema(examples: Examples) -> TableSchema:
    """Return the schema of `examples`, or infer one from their values."""
    if isinstance(examples.schema, TableSchema):
        return examples.schema
    chunks = [examples.take(indices).x for indices in examples.iterate_chunks()]
    return TableSchema.from_tensor(torch.cat(chunks))


def match_columns(names: Iterable[ColumnSelector], columns: TableSchema) -> list[int]:
    """Return the indices of `names` in `columns`. A name without a match is an error."""
    return [position for name in names for position in _find_column_indices(name, columns.names)]


def _find_column_indices(name: ColumnSelector, column_names: tuple[str, ...]) -> list[int]:
    if isinstance(name, int):
        indices = [name] if 0 <= name < len(column_names) else []
    elif name not in column_names and set(name) & set("*?["):
        indices = [i for i, other in enumerate(column_names) if fnmatchcase(other, name)]
    else:
        position = find_name(name, column_names, "The data")
        indices = [] if position is None else [position]
    if not indices:
        raise CasemateError(
            f"The threat names the column {name!r}, which is not among the data's features "
            f"({suggest_name(str(name), column_names)}); correct the name."
        )
    return indices


def normalise_selectors(option: str, selectors: Any) -> tuple[ColumnSelector, ...]:
    """Convert `selectors`, one selector, a collection or a mask, to a tuple for `option`."""
    values = selectors.tolist() if hasattr(selectors, "tolist") else selectors
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    names = list(values) if is_collection else [values]
    if names and all(isinstance(name, bool) for name in names):
        return tuple(position for position, marked in enumerate(names) if marked)
    if not all(isinstance(name, str | int) for name in names):
        raise CasemateError(f"{option} must be column names or indices, got {selectors!r:.60}.")
    return tuple(names)


def format_selector_options(**options: tuple[ColumnSelector, ...] | None) -> list[str]:
    """Format `options` as on the command line."""
    return [f"{key}={'+'.join(map(str, names))}" for key, names in options.items() if names]
