"""The label and split columns of tables and manifests. Each distinct cell is examined once."""

import unicodedata
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from casemate.data.class_names import ClassNames, encode_class_names, parse_integer
from casemate.data.splitting import parse_split_name
from casemate.data.tabular.cells import is_nested
from casemate.data.tabular.parsing import NUMBER
from casemate.data.tabular.raw_table import RawTable, format_cell, normalise_header, normalise_label
from casemate.errors import CasemateError

FEW_CLASSES = 20
SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset")
MISSING_LABEL_TOKENS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?", "-"}

RowLocator = Callable[[int], str]
"""A function from a row index to a location for messages, such as "Line 3 of a.csv"."""


def read_targets(
    table: RawTable, column: int, classes: ClassNames | None, is_training: Any = slice(None)
) -> tuple[Tensor, ClassNames]:
    """Return the class indices in `column`, and `classes` (if None, of the training rows)."""
    name = f"The column {table.names[column]!r} of {table.source.name}"
    if is_nested(table.get_column(column)):
        raise CasemateError(f"{name} holds lists; give --label a column with one class a row.")
    codes, cells, locate = _encode_distinct_cells(table, column)
    if not classes and (
        len(cells) > max(FEW_CLASSES, len(table) / 2)
        or sum(parse_integer(c) is None and bool(NUMBER.fullmatch(c)) for c in cells) > FEW_CLASSES
    ):
        problem = f"{name} has {len(cells)} different values, which do not look like classes"
        raise CasemateError(f"{problem}; give --label a column with one class a row.")
    counts = np.bincount(codes[is_training], minlength=len(cells))
    splits = ["train" if count else "test" for count in counts]
    numbers, classes = read_labels(cells, splits, classes, locate)
    return numbers[torch.from_numpy(codes)], classes


def read_split_masks(
    table: RawTable, label_column: int, feature_names: Collection[str]
) -> tuple[dict[str, np.ndarray], int | None]:
    """Return each split's row mask and the column that names the splits, or ({}, None)."""
    for column, name in enumerate(table.names):
        is_candidate = normalise_header(name) in SPLIT_HEADERS and name not in feature_names
        if column == label_column or not is_candidate or is_nested(table.get_column(column)):
            continue
        codes, cells, locate = _encode_distinct_cells(table, column)
        named = {parse_split_name(cell.strip()) for cell in cells}
        # A feature may be called "set", and have "train" among "bus" and "car".
        required = 1 if normalise_header(name) == "split" or None not in named else 2
        if len(named - {None}) >= required:
            splits = np.array(read_splits_column([cell.strip() for cell in cells], locate))
            names = dict.fromkeys(splits.tolist())
            return {split: (splits == split)[codes] for split in names}, column
    return {}, None


def _encode_distinct_cells(
    table: RawTable, column: int
) -> tuple[np.ndarray, list[str], RowLocator]:
    """Return each row's code, each code's cell, and a function that locates a code's first row."""
    codes, values = pd.factorize(table.get_column(column), use_na_sentinel=False)
    cells = ["" if pd.isna(value) else format_cell(value) for value in values]
    if table.separator:
        cells = [cell.strip() for cell in cells]
    return codes, cells, lambda code: table.locate_row(int((codes == code).argmax()))


def read_splits_column(cells: Sequence[str], locate_row: RowLocator) -> list[str]:
    """Return the split that each of `cells` names. `locate_row` is for error messages."""
    splits = {cell: parse_split_name(cell) or "" for cell in dict.fromkeys(cells)}
    for cell, split in splits.items():
        if not split:
            location = locate_row(cells.index(cell))
            raise CasemateError(f"{location} has the split {cell!r}; use train, val or test.")
    return [splits[cell] for cell in cells]


def read_labels(
    cells: Sequence[str],
    splits: Sequence[str],
    classes: ClassNames | None,
    locate_row: RowLocator,
    *,
    has_cased_letters: bool = False,
) -> tuple[Tensor, ClassNames]:
    """Return the class index of each of `cells`, and `classes` (if None, of the training rows).

    With `has_cased_letters`, a and A are two classes, as they are when reading handwriting.
    """
    # A cell that equals a class name exactly is that class, even if the name is untidy.
    known = set(classes or ())
    cleaned = {
        cell: unicodedata.normalize("NFC", cell if cell in known else " ".join(cell.split()))
        for cell in dict.fromkeys(cells)
    }
    spellings: dict[str, str] = {}
    for cell, name in cleaned.items():
        other = spellings.setdefault(normalise_label(name), name)
        problem = _find_label_error(cell.strip())
        if other != name and not (has_cased_letters and len(name) == 1):
            problem = f"makes the labels {other!r} and {name!r} differ; spell each class one way"
        if problem and not (cell in known and other in known):
            raise CasemateError(f"{locate_row(cells.index(cell))} {problem}.")
    names = [cleaned[cell] for cell in cells]
    if not classes:
        _reject_mixed_labels(names, locate_row)
        trained = [name for name, split in zip(names, splits, strict=True) if split == "train"]
        classes = _get_signed_classes(names) or encode_class_names(trained or names, None)[1]
    return encode_class_names(_match_integer_names(names, classes), classes)


def _find_label_error(cell: str) -> str | None:
    if cell in MISSING_LABEL_TOKENS:
        return f"has no label ({cell!r}); add one, or remove the line"
    if any(unicodedata.category(character) == "Cc" for character in cell):
        return f"has a line break or control character in the label {cell[:40]!r}; remove it"
    return None


def _get_signed_classes(names: list[str]) -> ClassNames | None:
    """Treat the labels −1 and 1 as names, because they cannot be indices."""
    return ("-1", "1") if {parse_integer(name) for name in set(names)} == {-1, 1} else None


def _match_integer_names(names: list[str], classes: ClassNames) -> list[str]:
    """Replace spellings such as +1 and 1.0 with the class called 1."""
    known = {n: name for name in classes if (n := parse_integer(name)) is not None}
    unknown = set(names).difference(classes)
    spelling = {name: known.get(n, name) for name in unknown if (n := parse_integer(name))}
    return [spelling.get(name, name) for name in names]


def _reject_mixed_labels(names: list[str], locate_row: RowLocator) -> None:
    """Reject one word among class indices, which would make them all names and renumber them."""
    distinct = set(names)
    words = [name for name in distinct if parse_integer(name) is None]
    if len(words) == 1 and len(distinct) > 2:
        raise CasemateError(
            f"{locate_row(names.index(words[0]))} has the label {words[0]!r} and all other labels "
            "are integers; give it a class number too."
        )
