"""A table with its numeric encoding, and the mapping of perturbed inputs back to rows."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.util import hash_pandas_object
from torch import Tensor

from casemate.data.tabular.cells import is_nested
from casemate.data.tabular.parsing import format_days, get_dtype_role
from casemate.data.tabular.schemas import TableSchema

NO_CATEGORY = -1
HASH_BLOCK_SIZE = 2**14
# Up to this, float64 holds every integer.
MAX_EXACT_INTEGER = 2**53


@dataclass(frozen=True, eq=False, repr=False)
class EncodedTable:
    """A DataFrame and its encoding. Rows are addressed by position.

    The encoding loses dtypes, missing values and precision, so rows are never rebuilt from it:
    `apply_changes` copies the user's rows, and overwrites the cells whose encoding has changed.

    Attributes:
        frame: The data as it was given or read.
        columns: The index in `frame` of each of the schema's columns.
        features: The index in `frame` of each column that the model takes, encoded or not.
        categories: For each of the schema's columns, a cell for each of its categories.
        values: For each of the schema's columns, its numbers or category indices; NaN if missing.
        is_imputed: Whether missing cells take the schema's `fill`.
        is_from_file: Whether `frame` was read from a file, and so holds the labels too.
        is_for_estimator: Whether the model takes rows of `frame`, and not their encoding.
        array: The NumPy array that `frame` wraps, if the data was one.
    """

    frame: pd.DataFrame
    schema: TableSchema
    columns: tuple[int, ...]
    features: tuple[int, ...]
    categories: tuple[tuple[Any, ...], ...]
    values: np.ndarray
    is_imputed: bool
    is_from_file: bool
    is_for_estimator: bool
    array: np.ndarray | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "EncodedTable":
        return self

    def encode_rows(self, rows: Tensor) -> Tensor:
        """Return the inputs of `rows`: finite numbers, with categories one-hot."""
        values = self.values[:, rows.cpu().numpy()].T
        values = np.where(np.isnan(values), self._fill, values)[:, self._column_indices]
        is_hot = values == self._category_indices
        return torch.from_numpy(np.ascontiguousarray(np.where(self._is_one_hot, is_hot, values)))

    def find_missing_values(self, rows: Tensor) -> Tensor | None:
        """Return the mask of inputs of `rows` that encode a missing number; None if no row does."""
        if not self._has_missing_numbers:
            return None
        is_missing = np.isnan(self.values[:, rows.cpu().numpy()].T)[:, self._column_indices]
        return torch.from_numpy(is_missing & ~self._is_one_hot).to(rows.device)

    def restore_missing_values(self, rows: Tensor, x: Tensor) -> Tensor:
        """Return `x` with NaN for each unperturbed missing number, unless `is_imputed`."""
        is_missing = None if self.is_imputed else self.find_missing_values(rows)
        if is_missing is None:
            return x
        return x.masked_fill(is_missing & (x == self.encode_rows(rows).to(x)), torch.nan)

    def apply_changes(self, rows: Tensor, x: Tensor) -> pd.DataFrame:
        """Return `rows` of `frame`, with each cell overwritten whose encoding differs in `x`."""
        indices, clean, attacked = self._convert_to_numpy(rows, x)
        frame = self.frame.take(indices)
        if self._is_homogeneous:
            numbers = _write_numbers(frame.to_numpy(), clean, attacked)
            return pd.DataFrame(numbers, frame.index, frame.columns)
        for index in np.unique(self._column_indices[(attacked != clean).any(0)]):
            column, span = self.columns[index], self.schema.column_slices[index]
            before, after = clean[:, span], attacked[:, span]
            frame.isetitem(column, self._write_column(index, frame.iloc[:, column], before, after))
        return frame

    def export_rows(self, rows: Tensor, x: Tensor) -> pd.DataFrame:
        """Return `apply_changes(rows, x)`, without a file's label and other non-feature columns."""
        frame = self.apply_changes(rows, x)
        return frame.iloc[:, list(self.features)] if self.is_from_file else frame

    def apply_changes_to_array(self, rows: Tensor, x: Tensor) -> np.ndarray:
        """Return `apply_changes(rows, x)` as an array, for data that was an array."""
        if self.array is None or not self._is_homogeneous:
            return np.asarray(self.apply_changes(rows, x), getattr(self.array, "dtype", None))
        indices, clean, attacked = self._convert_to_numpy(rows, x)
        return _write_numbers(self.array[indices], clean, attacked)

    def hash_rows(self) -> np.ndarray:
        """Return a 64-bit hash of each row, equal for rows that the model cannot distinguish."""
        hashes = np.zeros(len(self.frame), np.uint64)
        for values, fill in zip(self.values, self._fill, strict=True):
            if (is_missing := np.isnan(values)).any():
                values = np.where(is_missing, fill if self.is_imputed else np.inf, values)
            _mix_hashes(hashes, values.view(f"u{values.itemsize}"))
        for column in () if self.is_imputed else sorted(set(self.features) - set(self.columns)):
            _mix_hashes(hashes, _hash_cells(self.frame.iloc[:, column]))
        return hashes.view(np.int64)

    def compute_digest(self) -> str:
        """Return a hash of every feature's name, dtype and cells."""
        digest = hashlib.sha256(str(self.is_imputed).encode())
        for column in self.features:
            series = self.frame.iloc[:, column]
            digest.update(f"{series.name!r} {series.dtype!r}".encode())
            digest.update(_hash_cells(series).tobytes())
        return digest.hexdigest()

    def _convert_to_numpy(self, rows: Tensor, x: Tensor) -> tuple[np.ndarray, ...]:
        clean = self.encode_rows(rows).to(x.dtype)
        return rows.cpu().numpy(), clean.double().numpy(), x.detach().cpu().double().numpy()

    def _write_column(
        self, index: int, series: pd.Series, clean: np.ndarray, attacked: np.ndarray
    ) -> pd.Series:
        kind, categories = self.schema.kinds[index], self.categories[index]
        is_changed, role = (clean != attacked).any(1), get_dtype_role(series)
        if kind == "category":
            # A plain Lp ball moves one-hot values too, mostly too little to change the category.
            chosen = attacked.argmax(1)
            is_new = clean[np.arange(len(clean)), chosen] == 0
            is_changed &= is_new & (attacked.max(1) > 0.5)
            return _write_cells(series, is_changed, [categories[i] for i in chosen[is_changed]])
        clean, attacked = clean[:, 0], attacked[:, 0]
        if categories:
            flags = (attacked[is_changed] > 0.5).tolist()
            return _write_cells(series, is_changed, [categories[flag] for flag in flags])
        if kind == "date":
            texts = list(map(format_days, attacked[is_changed]))
            dates = _parse_dates_like(texts, series) if role else texts
            return _write_cells(series, is_changed, dates)
        if role != "numbers" or series.dtype == object:
            cells = [int(n) if n.is_integer() else n for n in attacked[is_changed].tolist()]
            is_text = role is None and series.dtype != object
            return _write_cells(series, is_changed, list(map(str, cells)) if is_text else cells)
        if isinstance(series.dtype, pd.SparseDtype):
            numbers = _write_numbers(series.to_numpy(series.dtype.subtype), clean, attacked)
            return pd.Series(numbers, series.index, series.dtype.update_dtype(numbers.dtype))
        dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
        if dtype is series.dtype:
            return pd.Series(_write_numbers(series.to_numpy(), clean, attacked), series.index)
        numbers = _write_numbers(series.to_numpy(dtype, na_value=0), clean, attacked)
        series = series if numbers.dtype == dtype else series.astype("Float64")
        return _write_cells(series, is_changed, numbers[is_changed])

    @cached_property
    def _is_homogeneous(self) -> bool:
        """Whether all columns are numbers of one NumPy dtype, which can be written at once."""
        dtype, *others = set(self.frame.dtypes)
        is_numeric = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
        is_complete = self.columns == tuple(range(self.frame.shape[1]))
        return is_numeric and is_complete and not others and not self._is_one_hot.any()

    @cached_property
    def _column_indices(self) -> np.ndarray:
        """For each value of an input, the index of its column in the schema."""
        widths = [span.stop - span.start for span in self.schema.column_slices]
        return np.repeat(np.arange(len(widths)), widths)

    @cached_property
    def _category_indices(self) -> np.ndarray:
        spans = self.schema.column_slices
        return np.concatenate([np.arange(span.stop - span.start) for span in spans])

    @cached_property
    def _is_one_hot(self) -> np.ndarray:
        return (np.array(self.schema.kinds) == "category")[self._column_indices]

    @cached_property
    def _fill(self) -> np.ndarray:
        fill = np.array(self.schema.fill, self.values.dtype)
        if not self.is_imputed:
            fill[np.array(self.schema.kinds) == "category"] = NO_CATEGORY
        return fill

    @cached_property
    def _has_missing_numbers(self) -> bool:
        columns = zip(self.schema.kinds, self.values, strict=True)
        return any(kind != "category" and np.isnan(values).any() for kind, values in columns)


def _write_numbers(original: np.ndarray, clean: np.ndarray, attacked: np.ndarray) -> np.ndarray:
    """Copy `original` with the changed numbers. It becomes float64 only to hold fractions."""
    is_changed = attacked != clean
    numbers, result = attacked[is_changed], original.copy()
    if original.dtype.kind == "f":
        largest = np.finfo(original.dtype).max
        result[is_changed] = numbers.clip(-largest, largest)
    elif (numbers != np.trunc(numbers)).any():
        result = np.where(is_changed, attacked, original)
    elif original.dtype.kind == "b":
        result[is_changed] = numbers > 0
    else:
        limits = np.iinfo(original.dtype)
        if np.abs(clean[is_changed]).max(initial=0) >= MAX_EXACT_INTEGER:
            # The encoding has rounded such cells, so the change is added as a Python integer.
            steps = (numbers - clean[is_changed]).tolist()
            cells, starts = original[is_changed].tolist(), clean[is_changed].tolist()
            exact = [
                (cell if cell else int(start)) + int(step)
                for cell, start, step in zip(cells, starts, steps, strict=True)
            ]
            result[is_changed] = [min(max(number, limits.min), limits.max) for number in exact]
        else:
            highest = np.floor(np.nextafter(limits.max + 1.0, 0))
            result[is_changed] = numbers.clip(limits.min, highest)
    return result


def _write_cells(series: pd.Series, is_changed: np.ndarray, cells: Sequence[Any]) -> pd.Series:
    """Write `cells`, widening the dtype only if a model's own schema makes that necessary."""
    array = series.array.copy()
    if isinstance(array, pd.Categorical):
        # Adding even an empty list would widen int8 categories, which XGBoost then rejects.
        unknown = [cell for cell in dict.fromkeys(cells) if cell not in array.categories]
        array = array.add_categories(unknown) if unknown else array
    with suppress(TypeError, ValueError):
        array[is_changed] = pd.array(cells, dtype=object if array.dtype == object else array.dtype)
        return pd.Series(array, series.index, dtype=object if series.dtype == object else None)
    objects = series.to_numpy(object, copy=True)
    objects[is_changed] = cells
    return pd.Series(objects, series.index, dtype=object)


def _parse_dates_like(texts: list[str], series: pd.Series) -> pd.DatetimeIndex:
    return pd.to_datetime(texts, format="ISO8601", utc=True).tz_convert(series.dt.tz)


def _mix_hashes(hashes: np.ndarray, bits: np.ndarray) -> None:
    """Mix `bits` into `hashes` in place with SplitMix64's finaliser, in cache-sized blocks."""
    for start in range(0, len(hashes), HASH_BLOCK_SIZE):
        block = hashes[start : start + HASH_BLOCK_SIZE]
        block ^= bits[start : start + HASH_BLOCK_SIZE]
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            block ^= block >> shift
            block *= multiplier
        block ^= block >> 31


def _hash_cells(series: pd.Series) -> np.ndarray:
    cells = series.astype(str) if series.dtype == object or is_nested(series) else series
    return np.asarray(hash_pandas_object(cells, index=False))
