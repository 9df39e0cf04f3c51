"""Calling an estimator on the user's own rows, in the container that it takes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from casemate.data.batch import Batch, Inputs
from casemate.data.examples import Examples
from casemate.data.tabular.encoded_table import EncodedTable
from casemate.data.tabular.raw_table import find_name, suggest_name
from casemate.errors import CasemateError, summarise_error
from casemate.runtime.rows import flatten_examples

Converter = Callable[[Any, Any, Any], Any]
"""Maps a table, row indices and those rows' inputs to an argument for `predict`."""


def get_feature_names(model: Any) -> tuple[str, ...] | None:
    """Return the names of the columns that `model` was fitted to, if it recorded them."""
    names = getattr(model, "feature_names_in_", None)
    names = None if names is None else tuple(map(str, names))
    # LightGBM makes these up when it is fitted to an array.
    return None if names == tuple(f"Column_{i}" for i in range(len(names or ()))) else names


class EstimatorCaller:
    """Builds an estimator's argument, and reports its failures.

    The argument is the data as the user gave it. Where the estimator fails on that, as one that
    was fitted to an array may on a DataFrame, it is the first other container that it accepts.
    """

    def __init__(self, model: Any, examples: Examples | None) -> None:
        self.model, self.feature_names = model, get_feature_names(model)
        self.table = examples.table if examples else None
        self.feature_sources = None
        if self.feature_names and self.table and self.table.array is None:
            self.feature_sources = _find_feature_sources(self.feature_names, self.table)
        self.convert: Converter = self._build_flat_array
        if examples:
            # A search sends several versions of one row, so the probe repeats one too.
            probe = examples.take(torch.tensor([0, 0, len(examples) - 1]))
            self.convert = self._choose_converter(probe)

    def build_features(self, x: Inputs, batch: Batch | None) -> Any:
        if batch is not None and batch.table is not None and batch.source_index is not None:
            return self.convert(batch.table, batch.source_index, x)
        # Inputs that come from no row, such as random probes, overwrite the first.
        return self.convert(self.table, torch.zeros(len(x), dtype=torch.int64), x)

    def call_method(self, method: str, features: Any) -> np.ndarray:
        # An estimator may write to its argument, which is used again for the scores.
        is_frame = isinstance(features, pd.DataFrame)
        argument = features.copy(deep=False) if is_frame else features.copy()
        try:
            result = np.asarray(getattr(self.model, method)(argument))
        except MemoryError:
            raise
        except Exception as error:
            raise CasemateError(
                f"The estimator's {method} fails on the data ({summarise_error(error)}); give the "
                "data in the form that it takes, and a threat that keeps to values that it accepts."
            ) from error
        if result.shape[:1] != (len(features),):
            raise CasemateError(
                f"The estimator's {method} gave an array of shape {result.shape} for "
                f"{len(features)} rows; it must give one result for each row."
            )
        return result

    def _choose_converter(self, probe: Batch) -> Converter:
        errors = []
        for convert in self._list_converters(probe):
            try:
                self.call_method("predict", convert(probe.table, probe.source_index, probe.inputs))
                return convert
            except CasemateError as error:
                errors.append(error)
        raise errors[0]

    def _list_converters(self, probe: Batch) -> list[Converter]:
        if not isinstance(probe.inputs, Tensor):
            if self.feature_names:
                return [lambda table, indices, x: pd.DataFrame(x, columns=self.feature_names)]
            return [lambda table, indices, x: list(x)]
        if self.table is None:
            unflattened: list[Converter] = [lambda table, indices, x: x.detach().cpu().numpy()]
            return [*(() if self.feature_names else unflattened), self._build_flat_array]
        if self.table.array is not None:
            return [self._build_array]
        frames: list[Converter] = [
            self._build_frame,
            lambda *inputs: self._build_frame(*inputs).reset_index(drop=True),
        ]
        if self.feature_names:
            return frames
        arrays: list[Converter] = [
            lambda *inputs: self._build_frame(*inputs).to_numpy(),
            self._build_encoding,
        ]
        # scikit-learn would have recorded string names, had it been fitted to this DataFrame.
        has_string_names = self.table.frame.columns.inferred_type == "string"
        is_sklearn = type(self.model).__module__.startswith("sklearn")
        was_array = has_string_names and is_sklearn and hasattr(self.model, "n_features_in_")
        return [*arrays, *frames] if was_array else [*frames, *arrays]

    def _build_frame(self, table: Any, indices: Tensor, x: Tensor) -> pd.DataFrame:
        frame = table.apply_changes(indices, x)
        if self.feature_sources is None or self.feature_names is None:
            return frame.iloc[:, list(table.features)]
        selected = frame.iloc[:, [column for column, _ in self.feature_sources]]
        for index, (_, category) in enumerate(self.feature_sources):
            if category is not None:
                selected.isetitem(index, _compute_dummy_column(selected.iloc[:, index], category))
        # LightGBM reports a name with underscores in place of its spaces.
        pairs = zip(map(str, selected), self.feature_names, strict=True)
        if any(name not in (label, label.replace(" ", "_")) for label, name in pairs):
            selected.columns = list(self.feature_names)
        return selected

    def _build_array(self, table: Any, indices: Tensor, x: Tensor) -> Any:
        return self._add_names(table.apply_changes_to_array(indices, x))

    def _build_encoding(self, table: Any, indices: Tensor, x: Tensor) -> Any:
        return self._build_flat_array(table, indices, table.restore_missing_values(indices, x))

    def _build_flat_array(self, table: Any, indices: Tensor, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return self._add_names(flatten_examples(x).detach().cpu().numpy())

    def _add_names(self, array: np.ndarray) -> Any:
        has_names = self.feature_names is not None and len(self.feature_names) == array.shape[1]
        return pd.DataFrame(array, columns=self.feature_names) if has_names else array


def _compute_dummy_column(series: pd.Series, category: str) -> pd.Series:
    """Compute the column of `series` that `get_dummies` names with the suffix `category`."""
    is_match = series.astype(str) == category
    if category in ("nan", "<NA>"):  # From dummy_na=True.
        return is_match | series.isna()
    if series.dtype.kind in "iuf":
        # One missing cell makes an integer column float, so 1 and 1.0 are the same category.
        number = pd.to_numeric(category, errors="coerce")
        return (series == number).fillna(False).astype(bool)
    return is_match


def _find_feature_sources(
    names: Sequence[str], table: EncodedTable
) -> list[tuple[int, str | None]]:
    """Return each feature's column, and its category if it is named as by `get_dummies`."""
    columns = {str(table.frame.columns[column]): column for column in table.features}
    headers = list(columns)
    expanded = [
        name
        for name, cells in zip(table.schema.names, table.categories, strict=True)
        if cells
        and any(
            _compute_dummy_column(pd.Series(cells), feature.removeprefix(f"{name}_")).any()
            for feature in names
            if feature.startswith(f"{name}_")
        )
    ]
    sources: list[tuple[int, str | None]] = []
    for name in names:
        index = headers.index(name) if name in columns else find_name(name, headers, "The data")
        prefix = max((p for p in expanded if name.startswith(f"{p}_")), key=len, default=None)
        if index is not None:
            sources.append((columns[headers[index]], None))
        elif prefix is not None:
            sources.append((columns[prefix], name.removeprefix(f"{prefix}_")))
        else:
            raise CasemateError(
                f"The estimator takes the column {name!r}, which is not among the data's features "
                f"({suggest_name(name, headers)}); give data with the columns it was fitted to."
            )
    return sources
