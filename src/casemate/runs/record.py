"""`run.json`. Later releases must open what this one writes: see docs/training.md."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, is_dataclass
from functools import partial, reduce
from operator import or_
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from casemate.data.image.geometry import ImageGeometry
from casemate.data.schema import Schema
from casemate.data.standardisation import Standardisation
from casemate.data.tabular import TableSchema
from casemate.defenses.composite import Assembly, parse_assembly
from casemate.defenses.pipeline.storage import PipelineConfig
from casemate.engine.history import History
from casemate.engine.state_serialisation import get_stored_class_name, hash_state
from casemate.errors import CasemateError, require_count, require_seed, summarise_error
from casemate.models import model_io as io
from casemate.models.loading.record import ModelRecord
from casemate.models.model_io import ModelIO
from casemate.registry import build_component, get_registered_id, list_entries
from casemate.runs.load_limits import require_self_contained
from casemate.runtime.device import FastPath
from casemate.runtime.files import write_text
from casemate.runtime.serialisation import decode_record, read_json
from casemate.threats.base import Threat
from casemate.version import __version__

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
WEIGHTS_FILES = {"best": "model.safetensors", "last": "last.safetensors"}
DETECTORS_FILE = "detectors.safetensors"
RESUME_FILE = "resume.safetensors"
# The largest real records hold a tokenizer, of some tens of megabytes.
MAX_RECORD_BYTES = 2**28
MAX_SERIALISED_VALUES = 2**20


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """Everything that is stored about a run, except its tensors.

    Attributes:
        recipe: Every training option, as plain data.
        digests: Hashes of the data and of the starting weights, which tell one run from another.
        threat: The threat; None once stored, if it was not a registered one with plain options.
        data: The absolute path or the name of the data; None if it was given in memory.
        seed: With `data`, `geometry` and `classes`, it gives the same splits again.
        architecture: How to rebuild the model; None if it was given as a module.
        classes: The name of each class, where the data has names.
        input_shape: The shape of one input; None for text.
        geometry: The size that image files are brought to.
        schema: How files of audio, texts or a table are read.
        array_columns: The training ranges of arrays that a threat treated as a table.
        label: The column of labels, where one was named.
        mean, std: The standardisation that the model expects its inputs to have had.
        select: Where the scores are in the model's output.
        assembly: What the method built around the model, such as an ensemble. It holds `select`.
        pipeline: The stages in front of the model, which then hold `mean`, `std` and `select`.
    """

    recipe: dict[str, Any]
    digests: dict[str, Any]
    threat: Threat | None
    data: str | None
    seed: int
    architecture: ModelRecord | None
    classes: tuple[str, ...] | None
    input_shape: tuple[int, ...] | None
    geometry: ImageGeometry | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    select: int | str | None
    fast_path: FastPath
    history: History
    schema: Schema | None = None
    label: str | None = None
    assembly: Assembly | None = None
    pipeline: PipelineConfig | None = None
    array_columns: TableSchema | None = None
    finished: bool = False

    @property
    def model_io(self) -> ModelIO:
        """The input and output conventions of the classifier, behind any pipeline stages."""
        source = self.pipeline or self
        declared = Standardisation.from_optional(source.mean, source.std)
        steps = self.architecture.preprocessing if self.architecture else None
        included = io.get_hub_standardisation(steps) if steps and declared is None else None
        bounds = self.threat.input_bounds if self.threat and self.geometry else None
        return ModelIO(
            declared or included,
            includes_standardisation=included is not None,
            select=source.select,
            geometry=self.geometry,
            schema=self.schema,
            classes=self.classes,
            pixel_range=bounds and io.compute_pixel_range(bounds),
            array_columns=self.array_columns,
        )

    def write(self, directory: Path) -> None:
        stored = {field.name: getattr(self, field.name) for field in fields(RunRecord)} | {
            "threat": _serialise_threat(self.threat),
            "architecture": self.architecture and self.architecture.to_json(),
            "schema": self.schema and self.schema.to_json(),
            "assembly": self.assembly and self.assembly.to_json(),
        }
        header = {"format": FORMAT_VERSION, "casemate": __version__}
        write_text(directory / RECORD_FILE, json.dumps(header | stored, indent=2, default=asdict))

    @classmethod
    def read(cls, directory: Path) -> Self:
        path = directory / RECORD_FILE
        if not os.path.lexists(path):
            raise CasemateError(
                f"{directory} is not a run, as it has no {RECORD_FILE}; give the `out` of `harden`."
            )
        require_self_contained(directory)
        with translate_read_errors(path):
            stored = read_json(path, MAX_RECORD_BYTES)
            require_count("format", stored["format"])
            if stored["format"] <= FORMAT_VERSION:
                return cls._parse_json(stored)
        raise CasemateError(
            f"{directory} was written by a newer Casemate (format {stored['format']}, and this one "
            f"reads up to {FORMAT_VERSION}); upgrade Casemate."
        )

    @classmethod
    def _parse_json(cls, stored: dict[str, Any]) -> Self:
        parsers: dict[str, Any] = {
            "threat": lambda members: reduce(or_, (_parse_threat_member(**m) for m in members)),
            "architecture": ModelRecord.from_json,
            "assembly": lambda options: parse_assembly(**options),
            "fast_path": lambda flags: FastPath(**{name: bool(on) for name, on in flags.items()}),
            "history": History.from_json,
        }
        require_seed(stored["seed"])
        model_io = io.parse_data_format(stored)
        decoded = {k: parse(stored[k]) for k, parse in parsers.items() if stored.get(k) is not None}
        decoded |= {"array_columns": model_io.array_columns, **model_io.data_format}
        return decode_record(cls, stored, "run", **decoded)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Report any error raised in the block as damage to the run's file `path`."""
    try:
        yield
    except Exception as error:  # A file may hold anything, and so cause any error.
        remedy = "delete it to train from the start" if path.name == RESUME_FILE else "restore it"
        raise CasemateError(
            f"{path} is damaged ({summarise_error(error)[:100]}); {remedy}, or train into "
            "another directory."
        ) from error


def serialise_option(value: Any) -> Any:
    """Convert `value` to plain data that is equal in every process, for comparison only."""
    if isinstance(value, Tensor) and value.numel() > MAX_SERIALISED_VALUES:
        return hash_state({"values": value})
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return [serialise_option(item) for item in value]
    if isinstance(value, dict):
        return {str(key): serialise_option(item) for key, item in value.items()}
    if isinstance(value, partial):
        return serialise_option([value.func, value.args, value.keywords])
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, FunctionType):
        return f"{value.__qualname__} {_hash_function(value)}"
    if isinstance(value, nn.Module) and value.state_dict():
        return f"{get_stored_class_name(value)} {hash_state(value.state_dict())}"
    if is_dataclass(value):
        options = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"id": get_registered_id(value)} | serialise_option(options)
    if type(value).__repr__ is object.__repr__:
        return {"id": get_registered_id(value)} | _filter_scalars(getattr(value, "__dict__", {}))
    return re.sub(r" at 0x\w+", "", repr(value))


def _hash_function(function: FunctionType) -> str:
    """Hash the names and the scalars that `function` uses, to distinguish two lambdas."""
    code = function.__code__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    global_values = [function.__globals__.get(name) for name in code.co_names]
    values = [*code.co_consts, *(function.__defaults__ or ()), *cells, *global_values]
    used = code.co_names, list(_filter_scalars(dict(enumerate(values))).values())
    return hashlib.sha256(repr(used).encode()).hexdigest()[:12]


def _filter_scalars(values: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in values.items() if isinstance(value, str | int | float)}


def _serialise_threat(threat: Threat | None) -> list[dict[str, Any]] | None:
    registered = {entry.factory for entry in list_entries("threat")}
    if threat is None or threat.is_per_example:
        return None
    if not all(type(m) in registered and is_dataclass(m) for m in threat.members):
        return None
    return serialise_option(threat.members)


def _parse_threat_member(id: str, **options: Any) -> Threat:
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in options.items()}
    return build_component("threat", id, **options)
