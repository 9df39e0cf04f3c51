"""Entry points that read any supported data as `Examples`."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from casemate.data import builtin_datasets
from casemate.data.arrays import read_pair
from casemate.data.audio import reading as audio
from casemate.data.audio.reading import AudioSchema, is_audio_directory
from casemate.data.builtin_datasets import DEFAULT_DATA as DEFAULT_DATA
from casemate.data.class_directories import read_image_directories
from casemate.data.class_names import ClassNames
from casemate.data.datasets import read_dataset
from casemate.data.examples import Examples, Splits
from casemate.data.image import idx, manifests
from casemate.data.image.geometry import ImageGeometry, SizePolicy
from casemate.data.npz import read_npz
from casemate.data.prediction_inputs import read_prediction_inputs
from casemate.data.schema import Schema
from casemate.data.splitting import ExamplesBySplit, create_missing_splits, get_held_out_split
from casemate.data.tabular import reading as tabular
from casemate.data.tabular.formats import is_tabular
from casemate.data.tabular.schemas import TableSchema, TextSchema, is_estimator_request
from casemate.errors import CasemateError

MAX_TEXT_LENGTH = 100_000

Location = str | PathLike[str]

# `detect_schema` must parse a table, so it caches the last one for the read that follows.
_table_cache: dict[Hashable, ExamplesBySplit] = {}


class _TableOptions(NamedTuple):
    schema: Schema | None
    label: str | None
    text: str | None


def read_splits(
    data: Any,
    *,
    geometry: ImageGeometry | None = None,
    prefer: ImageGeometry | None = None,
    classes: Sequence[str] | None = None,
    schema: Schema | None = None,
    label: str | None = None,
    text: str | None = None,
    seed: int = 0,
) -> Splits:
    """Read training, validation and test examples. Missing splits come from the training data.

    Args:
        data: A pair (x, y), a Dataset, a DataLoader, a path, a name, `Examples` or `Splits`.
        geometry: The size to resize image files to.
        prefer: The size for image files that differ in size or are very large.
        classes: Class names to keep, such as those of the training data or a pretrained model.
        schema: The schema of earlier audio, text or tabular data, to read this data the same way.
        label, text: The names of a file's label column and text column.
        seed: The seed for creating missing splits.
    """
    policy, options = SizePolicy(geometry, prefer), _TableOptions(schema, label, text)
    with _translate_file_errors():
        return create_missing_splits(_read_by_split(data, policy, classes, options), seed)


def read_examples(
    data: Any,
    *,
    geometry: ImageGeometry | None = None,
    prefer: ImageGeometry | None = None,
    classes: Sequence[str] | None = None,
    schema: Schema | None = None,
    label: str | None = None,
    text: str | None = None,
) -> Examples:
    """Read the test split if the data has splits, or else all of it.

    Args:
        data, geometry, prefer, classes, schema, label, text: As in `read_splits`.
    """
    policy, options = SizePolicy(geometry, prefer), _TableOptions(schema, label, text)
    with _translate_file_errors():
        return get_held_out_split(_read_by_split(data, policy, classes, options))


def read_unlabelled(
    paths: Location | Iterable[Location],
    *,
    geometry: ImageGeometry | None = None,
    prefer: ImageGeometry | None = None,
    schema: Schema | None = None,
) -> Examples:
    """Read `paths` in order as `schema` describes, or else as images and .npz. Targets are −1."""
    locations = [paths] if isinstance(paths, str | PathLike) else paths
    with _translate_file_errors():
        files = [Path(location).expanduser() for location in locations]
        for file in files:
            file.stat()
        if isinstance(schema, AudioSchema):
            return audio.read_clips(files, schema)
        if schema:
            return tabular.read_unlabelled_rows(files, schema)
        return read_prediction_inputs(files, SizePolicy(geometry, prefer))


def get_reader_options(source: Any) -> dict[str, Any]:
    """Return the options that read more data like that of `source`, some examples or a run."""
    return {"geometry": source.geometry, "classes": source.classes, "schema": source.schema}


def detect_schema(location: Location, label: str | None, text: str | None) -> Schema | None:
    """Return the schema of the data at `location` (None for images), without decoding media."""
    path, options = Path(location).expanduser(), _TableOptions(None, label, text)
    with _translate_file_errors():
        if _is_table_file(path, options):
            _table_cache.clear()
            parts = tabular.read_tabular(path, label=label, text=text)
            _table_cache[_build_cache_key(path, options, None)] = parts
            return get_held_out_split(parts).schema
        return AudioSchema() if location and path.is_dir() and is_audio_directory(path) else None


def _is_table_file(path: Path, options: _TableOptions) -> bool:
    """Return whether `path` holds texts or a table, and not an image manifest."""
    schema, label, text = options
    expects_rows = is_estimator_request(schema) or isinstance(schema, TableSchema | TextSchema)
    return is_tabular(path) and bool(
        text or expects_rows or not manifests.is_image_list(path, label)
    )


def _build_cache_key(path: Path, options: _TableOptions, classes: ClassNames | None) -> Hashable:
    with path.open("rb") as file:
        return path.resolve(), hashlib.file_digest(file, "sha256").digest(), options, classes


@contextmanager
def _translate_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"Cannot read {error.filename or 'the data'} ({error.strerror or error})"
        raise CasemateError(f"{problem}; check the path and its permissions.") from error


def _read_by_split(
    data: Any, policy: SizePolicy, names: Sequence[str] | None, options: _TableOptions
) -> ExamplesBySplit:
    classes = None if names is None else tuple(map(str, names))
    path = Path(data).expanduser() if isinstance(data, str | PathLike) and data else None
    if path and _is_table_file(path, options):
        cached = _table_cache and _table_cache.get(_build_cache_key(path, options, classes))
        parts = cached or tabular.read_tabular(path, classes=classes, **options._asdict())
    elif path and path.is_file() and options.label and path.suffix.lower() in manifests.SUFFIXES:
        parts = manifests.read_manifest(path, policy, classes, options.label)
    elif options.label or options.text:
        raise CasemateError(
            "label and text name the columns of a file of texts or a table, and the data is no "
            "such file; check its path, or leave them out."
        )
    elif path and path.is_dir() and is_audio_directory(path):
        schema = options.schema if isinstance(options.schema, AudioSchema) else None
        parts = audio.read_audio_directories(path, schema, classes)
    elif isinstance(data, Splits):
        parts = dict(vars(data))
    elif isinstance(data, str | PathLike):
        parts = _read_location(data, policy, classes)
    elif _is_pair(data) and hasattr(type(data[0]), "tocsr"):
        # XGBoost reads absent entries as missing, so densifying could change the predictions.
        raise CasemateError(
            f"x is a SciPy sparse matrix ({type(data[0]).__name__}), and must be dense; give "
            "x.toarray(), with NaN for absent entries if the model treats them as missing."
        )
    elif _is_pair(data) and hasattr(data[0], "columns"):
        parts = {"train": tabular.read_frame(*data, schema=options.schema, classes=classes)}
    elif _is_pair(data) and (array := _get_estimator_array(data[0], options.schema)) is not None:
        parts = {"train": tabular.read_array(array, data[1], classes)}
    else:
        parts = {"train": _read_object(data, policy, classes)}
    for split, examples in parts.items():
        if not len(examples):
            subject = "The data" if len(parts) == 1 else f"The {split} split"
            raise CasemateError(f"{subject} has no examples; give at least one.")
        _check_text_lengths(examples)
    return parts


def _get_estimator_array(x: Any, schema: Schema | None) -> np.ndarray | None:
    """Return `x` as an array if it is a table for an estimator, and otherwise None."""
    if not is_estimator_request(schema):
        return None
    if isinstance(x, list) and x and all(isinstance(row, list | tuple) for row in x):
        objects = np.array(x, object)
        is_numeric = all(isinstance(cell, Real) for cell in objects.flat)
        x = np.array(x) if is_numeric else objects
    is_table = isinstance(x, np.ndarray) and x.ndim == 2 and x.size and x.dtype.kind in "biufOU"
    return np.asarray(x) if is_table else None


def _check_text_lengths(examples: Examples) -> None:
    """Reject very long texts, because an attack's cost is quadratic in the length."""
    if examples.geometry or examples.input_shape is not None:
        return
    for index, text in enumerate(examples.load_inputs(torch.arange(len(examples)))):
        if len(text) > MAX_TEXT_LENGTH:
            raise CasemateError(
                f"The text in {examples.describe_example(index)} has {len(text):,} characters, "
                f"and the limit is {MAX_TEXT_LENGTH:,}; shorten or split it."
            )


def _read_object(data: Any, policy: SizePolicy, classes: ClassNames | None) -> Examples:
    if isinstance(data, Examples):
        return data
    if _is_pair(data):
        x, y = data
        if isinstance(x, list | tuple) and x and isinstance(x[0], Image.Image) and len(x) == len(y):
            return read_dataset(zip(x, y, strict=True), policy, classes)
        return read_pair(x, y, classes)
    has_samples = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if not has_samples or isinstance(data, Tensor | np.ndarray | Mapping):
        remedy = "give a pair (x, y), a Dataset, a DataLoader, a path or the name of a dataset"
        raise CasemateError(f"The data is a {type(data).__name__}; {remedy}.")
    return read_dataset(data, policy, classes)


def _is_pair(data: Any) -> bool:
    """Return whether `data` is (x, y), and not a list of two samples."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    return isinstance(data, tuple) or not isinstance(data[0], tuple | Mapping)


def _read_location(
    location: Location, policy: SizePolicy, classes: ClassNames | None
) -> ExamplesBySplit:
    path = Path(location).expanduser()
    if not location or not path.exists():
        if name := builtin_datasets.find_dataset_name(str(location)):
            return builtin_datasets.read_named_dataset(name, policy, classes)
        remedy = f"give a path or one of {', '.join(builtin_datasets.DATASET_NAMES)}"
        raise CasemateError(f"There is no file or directory {str(location)!r}; {remedy}.")
    if path.is_dir() and not idx.find_idx_files(path, "images"):
        return read_image_directories(path, policy, classes)
    if path.is_dir() or idx.FILE_NAME.fullmatch(path.name):
        return idx.read_idx(path, policy, classes)
    if path.suffix.lower() == ".npz":
        return read_npz(path, policy, classes)
    if path.suffix.lower() in manifests.SUFFIXES:
        return manifests.read_manifest(path, policy, classes)
    raise CasemateError(
        f"{path} has an unsupported format; give a directory of class directories, or a CSV, TSV, "
        "JSON Lines, Parquet, .npz or IDX file."
    )
