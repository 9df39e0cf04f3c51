"""The files of a saved pipeline. Later releases must open what this one writes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from casemate.data.standardisation import Standardisation
from casemate.defenses.learner import Learner
from casemate.defenses.pipeline.limits import require_bounded_cost
from casemate.errors import CasemateError, summarise_error
from casemate.models.inspection.provenance import get_training_fingerprints
from casemate.models.interface.outputs import Selector
from casemate.models.loading.weights import save_weights
from casemate.models.model_io import ModelIO, parse_data_format
from casemate.models.stages import Stage
from casemate.registry import EntryKind, build_component, get_entry, get_registered_id, list_entries
from casemate.runtime.files import require_empty_directory, write_atomically, write_text
from casemate.runtime.serialisation import decode_record, read_json

FORMAT_VERSION = 1
CONFIG_FILE = "pipeline.json"
STATE_FILE = "pipeline.safetensors"
FINGERPRINTS_FILE = "fingerprints.safetensors"
DATA_FORMAT_FILE = "data_format.json"
MAX_CONFIG_BYTES = 2**20
MAX_DATA_FORMAT_BYTES = 2**28
MAX_EMPTY_DIMENSION = 2**16
PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class PipelineConfig:
    """The content of pipeline.json. `purify` and `detect` hold each stage's `id` and options."""

    purify: list[dict[str, Any]]
    detect: list[dict[str, Any]]
    false_alarms: float
    mean: Sequence[float] | None
    std: Sequence[float] | None
    select: int | str | None

    def __post_init__(self) -> None:
        if not all(isinstance(stage.get("id"), str) for stage in (*self.purify, *self.detect)):
            raise ValueError("every stage must have a string id")
        require_bounded_cost(self.purify, self.detect)

    @classmethod
    def from_stages(
        cls,
        stages: Sequence[Stage],
        detectors: Sequence[Stage],
        false_alarms: float,
        standardisation: Standardisation | None,
        select: Selector | None,
    ) -> Self:
        if callable(select):
            raise CasemateError("A function cannot be saved; give `select` as a key or position.")
        mean, std = (standardisation.mean, standardisation.std) if standardisation else (None, None)
        purify, detect = ([*map(_serialise_stage, group)] for group in (stages, detectors))
        return cls(purify, detect, false_alarms, mean, std, select)

    def build_purifiers(self) -> list[Stage]:
        return [_build_stored_stage("purifier", **stored) for stored in self.purify]

    def build_detectors(self) -> list[Any]:
        return [_build_stored_stage("detector", **stored) for stored in self.detect]


def save_pipeline(
    pipeline: nn.Module, config: PipelineConfig, model_io: ModelIO, directory: Path
) -> None:
    """Write the tensors of `pipeline`, its `config` and `model_io` to the empty `directory`."""
    require_empty_directory(directory)
    save_weights(pipeline, directory / STATE_FILE)
    if (fingerprints := get_training_fingerprints(pipeline)) is not None:
        with write_atomically(directory / FINGERPRINTS_FILE) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save({"train": fingerprints}))
    if any((data_format := model_io.serialise_data_format()).values()):
        write_text(directory / DATA_FORMAT_FILE, json.dumps(data_format))
    header = {"format": FORMAT_VERSION, "sha256": _compute_checksum(directory / STATE_FILE)}
    write_text(directory / CONFIG_FILE, json.dumps(header | asdict(config), indent=2))


def read_pipeline_config(directory: Path) -> PipelineConfig:
    """Read the config in `directory`, and verify the checksum of the tensors saved with it."""
    path, state_path = directory / CONFIG_FILE, directory / STATE_FILE
    try:
        stored = read_json(path, MAX_CONFIG_BYTES)
        if stored["format"] > FORMAT_VERSION:
            raise CasemateError(f"{directory} was written by a newer Casemate; upgrade Casemate.")
        config, checksum = decode_record(PipelineConfig, stored, "pipeline"), stored["sha256"]
    except (OSError, RecursionError, *PARSE_ERRORS) as error:
        raise _build_corruption_error(path, summarise_error(error)) from error
    _require_intact(state_path, checksum)
    return config


def read_data_format(directory: Path) -> ModelIO:
    """Read the image size, schema and class names saved in `directory`, if there are any."""
    path = directory / DATA_FORMAT_FILE
    if not path.exists():
        return ModelIO()
    try:
        return parse_data_format(read_json(path, MAX_DATA_FORMAT_BYTES))
    except (OSError, RecursionError, CasemateError, *PARSE_ERRORS) as error:
        raise _build_corruption_error(path, summarise_error(error)) from error


def _require_intact(state_path: Path, checksum: str) -> None:
    try:
        with safe_open(state_path, "pt") as tensors:
            shapes = [tensors.get_slice(key).get_shape() for key in tensors.keys()]  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise _build_corruption_error(state_path, summarise_error(error)) from error
    if _compute_checksum(state_path) != checksum:
        raise _build_corruption_error(state_path, f"its checksum is not the one in {CONFIG_FILE}")
    # An empty tensor takes no space in the file, yet a loop over its rows could be endless.
    if any(0 in shape and max(shape) > MAX_EMPTY_DIMENSION for shape in shapes):
        raise _build_corruption_error(state_path, "a tensor has rows but no values")


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _build_corruption_error(path: Path, cause: str) -> CasemateError:
    return CasemateError(f"{path} is damaged ({cause[:100]}); restore it.")


def _build_stored_stage(kind: EntryKind, /, id: str, **stored: Any) -> Any:
    """Build a stage from the registry only, so that a stored name never triggers an import."""
    options = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
    factory = get_entry(kind, id).factory
    if isinstance(factory, type) and issubclass(factory, Learner):
        # Its first `fit` could fetch a pretrained model that the file names.
        if options.get("shape") is None or options.get("classes") is None:
            raise CasemateError(f"The stored {id} was never fitted; fit it, and save it again.")
        options = factory.drop_external_options(options)
    try:
        return build_component(kind, id, **options)
    except (RuntimeError, *PARSE_ERRORS) as error:
        cause = summarise_error(error)[:100]
        message = f"The stored options of {id} are damaged ({cause}); restore them."
        raise CasemateError(message) from error


def _serialise_stage(stage: Stage) -> dict[str, Any]:
    name = get_registered_id(stage)
    if all(entry.factory is not type(stage) for entry in list_entries()):
        raise CasemateError(f"The stage {name} cannot be rebuilt once saved; register its class.")
    return {"id": name} | (asdict(stage) if is_dataclass(stage) else {})
