"""`Run`, `open_run` and `load`: a finished run, and loading one from its directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from casemate.data.builtin_datasets import needs_download
from casemate.data.examples import Examples, Splits, compute_spaced_indices
from casemate.data.reading import get_reader_options, read_splits
from casemate.data.standardisation import convert_to_input_units
from casemate.defenses import Learner, Pipeline
from casemate.defenses.composite import Assembly
from casemate.defenses.pipeline import storage
from casemate.defenses.pipeline.storage import CONFIG_FILE, FINGERPRINTS_FILE, STATE_FILE
from casemate.errors import CasemateError, require_choice
from casemate.models.execution.copying import copy_module
from casemate.models.execution.state import reset_autograd_modes
from casemate.models.inspection.provenance import set_training_fingerprints
from casemate.models.loading.factory import build_model, rebuild_model
from casemate.models.loading.user_file import is_file_spec
from casemate.models.model_io import clear_model_io, set_model_io
from casemate.models.stages import infer_output_shape, list_stages
from casemate.runs.directory import load_stored_weights, read_fingerprints, read_tensors
from casemate.runs.load_limits import AllocationLimit, check_layer_counts, require_self_contained
from casemate.runs.record import (
    DETECTORS_FILE,
    RECORD_FILE,
    WEIGHTS_FILES,
    RunRecord,
    translate_read_errors,
)
from casemate.runtime.device import CPU
from casemate.runtime.randomness import fork_global_rng

FINGERPRINT_SAMPLE_SIZE = 64

CheckpointName = Literal["best", "last"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(RunRecord):
    """A hardened model, with all attributes of its `RunRecord`.

    Attributes:
        model: The selected checkpoint, in evaluation mode. It carries the run's `ModelIO`.
        folder: Where the run is stored, if anywhere.
        fingerprints: Hashes of the inputs used in training: `train`, `validation`, and any
            `unlabelled` ones, or `earlier` ones of the run that it started from.
        splits: The data as `harden` read it; None for a run opened from its directory.
    """

    model: nn.Module = field(compare=False)
    folder: Path | None
    fingerprints: dict[str, Tensor] = field(compare=False)
    splits: Splits | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        set_training_fingerprints(self.model, self.trained_on)
        classifier, model_io = self.model, self.model_io
        if isinstance(self.model, Pipeline):
            bare = self.model.bare
            classifier = bare.model
            if not self.pipeline:  # The run started from a Pipeline, whose options are not stored.
                standardisation = bare.standardisation
                model_io = replace(model_io, standardisation=standardisation, select=bare.select)
            self.model.set_model_io(model_io)
        set_model_io(classifier, model_io)

    @classmethod
    def from_record(cls, record: RunRecord, **attributes: Any) -> Self:
        return cls(**{f.name: getattr(record, f.name) for f in fields(RunRecord)}, **attributes)

    @cached_property
    def trained_on(self) -> Tensor:
        """Fingerprints of every example used in training, for `audit`."""
        return torch.cat(list(self.fingerprints.values()))

    def read_splits(self) -> Splits:
        """Return the run's data, split as it was for training."""
        if self.splits is not None:
            return self.splits
        if self.data is None:
            raise CasemateError(f"{self.folder} was trained on data held in memory; give the data.")
        if needs_download(self.data):
            raise CasemateError(f"{self.data!r} would have to be downloaded; give it as the data.")
        path = Path(self.data)
        is_inside_run = self.folder and path.resolve().is_relative_to(self.folder.resolve())
        if not (is_inside_run and path.exists()):
            options = get_reader_options(self)
            splits = read_splits(self.data, label=self.label, seed=self.seed, **options)
            if self._matches_training_data(splits.train):
                return splits
        raise CasemateError(
            f"{self.data!r} is not the data that the run in {self.folder} was trained on; give "
            "the data."
        )

    def _matches_training_data(self, train: Examples) -> bool:
        """Check `train`: the data may have changed, or an untrusted run may name private files."""
        count = min(len(train), FINGERPRINT_SAMPLE_SIZE)
        sample = train.subset(compute_spaced_indices(len(train), count))
        if not torch.isin(sample.compute_fingerprints(), self.trained_on).any():
            bounds = self.threat.input_bounds if self.threat else (0.0, 1.0)
            sample, _ = convert_to_input_units(sample, bounds, self.model_io.standardisation)
        return bool(torch.isin(sample.compute_fingerprints(), self.trained_on).any())

    def __repr__(self) -> str:
        history = self.history
        return (
            f"Run({history.method} against {self.threat}, kept epoch {history.best_epoch} of "
            f"{len(history.epochs)}, folder={self.folder})"
        )


def open_run(
    folder: str | PathLike[str],
    model: nn.Module | str | None = None,
    *,
    checkpoint: CheckpointName = "best",
) -> Run:
    """Open a finished run, with its model on the CPU.

    Args:
        folder, model, checkpoint: As for `load`.
    """
    require_choice("checkpoint", checkpoint, tuple(WEIGHTS_FILES))
    path = Path(folder).expanduser()
    if _is_saved_pipeline(path):
        raise CasemateError(
            f"{path} is a saved Pipeline, and not a run; open it with cm.load(folder, model=Net())."
        )
    record = RunRecord.read(path)
    has_detectors = record.pipeline and record.pipeline.detect
    if not record.finished or (record.recipe.get("detect") and not has_detectors):
        raise CasemateError(
            f"The run in {path} has not finished; repeat the same `harden` call to resume it."
        )
    weights = path / WEIGHTS_FILES[checkpoint]
    with _limit_allocation(path / RECORD_FILE, weights) as stored:
        module = _build_architecture(record, model, stored)
        if record.assembly:
            _require_enough_weights(module, record.assembly, stored)
            shape = _infer_model_input_shape(record)
            module = record.assembly.around(module, shape, trained=True)
        if record.pipeline:
            module = Pipeline.from_config(module, replace(record.pipeline, detect=[]))
    with reset_autograd_modes(CPU):
        load_stored_weights(module, weights)
    if record.pipeline and record.pipeline.detect:
        if checkpoint != "best":
            raise CasemateError("The run's detectors were fitted to its best checkpoint; use it.")
        module = load_detectors(module, record.pipeline, path)
    _require_fitted(module, path)
    fingerprints = read_fingerprints(path)
    return Run.from_record(record, model=module.eval(), folder=path, fingerprints=fingerprints)


def load(
    folder: str | PathLike[str],
    model: nn.Module | str | None = None,
    *,
    checkpoint: CheckpointName = "best",
) -> nn.Module:
    """Load the hardened model of a run, with no network access and no code from its directory.

    Args:
        folder: What `harden` was given as `out`, or where a Pipeline was saved.
        model: Your own architecture, as a module (which is copied) or as `file.py:Class`.
        checkpoint: best, which is the last epoch unless an earlier one validated significantly
            better; or last.
    """
    path = Path(folder).expanduser()
    if not _is_saved_pipeline(path):
        return open_run(path, model, checkpoint=checkpoint).model
    if isinstance(model, str) and is_file_spec(model):
        with fork_global_rng(0, CPU):
            model, _ = build_model(model, input_shape=(), classes=None)
    if not isinstance(model, nn.Module):
        raise CasemateError(
            "A saved pipeline never imports code; give its classifier's architecture, as in "
            "cm.load(folder, model=Net())."
        )
    require_self_contained(path)
    config = storage.read_pipeline_config(path)
    with _limit_allocation(path / CONFIG_FILE, path / STATE_FILE):
        pipeline = Pipeline.from_config(_copy_architecture(model), config)
    standardisation = pipeline.model_io.standardisation
    pipeline.set_model_io(replace(storage.read_data_format(path), standardisation=standardisation))
    with reset_autograd_modes(CPU):
        load_stored_weights(pipeline, path / STATE_FILE)
    if (path / FINGERPRINTS_FILE).exists():
        set_training_fingerprints(pipeline, read_fingerprints(path)["train"])
    return pipeline.eval()


def find_weights_record(weights: str | PathLike[str]) -> RunRecord | None:
    """Return the record of the run whose directory holds the file `weights`, or None."""
    directory = _find_run_directory(weights, RECORD_FILE)
    return RunRecord.read(directory) if directory else None


def find_weights_fingerprints(weights: str | PathLike[str]) -> Tensor | None:
    """Return the training fingerprints of the run that holds the file `weights`, or None."""
    directory = _find_run_directory(weights, FINGERPRINTS_FILE)
    return torch.cat(list(read_fingerprints(directory).values())) if directory else None


def _find_run_directory(weights: str | PathLike[str], required_file: str) -> Path | None:
    path = Path(weights).expanduser().resolve()
    is_in_run = path.name in WEIGHTS_FILES.values() and (path.parent / required_file).is_file()
    return path.parent if is_in_run else None


def load_detectors(module: nn.Module, config: storage.PipelineConfig, directory: Path) -> Pipeline:
    """Wrap `module` with the detectors of `config`, using their tensors in `directory`."""
    with _limit_allocation(directory / RECORD_FILE, directory / DETECTORS_FILE):
        detectors = config.build_detectors()
        guarded = Pipeline(module, detect=detectors, false_alarms=config.false_alarms)
    with reset_autograd_modes(CPU):
        load_stored_weights(guarded.guards, directory / DETECTORS_FILE)
        guarded.fitted.fill_(True)
    return guarded.eval()


def _is_saved_pipeline(directory: Path) -> bool:
    """Return False if `directory` also holds a run, so that `load` and `audit` use one model."""
    return (directory / CONFIG_FILE).exists() and not (directory / RECORD_FILE).exists()


@contextmanager
def _limit_allocation(record: Path, weights: Path) -> Iterator[list[Tensor]]:
    """Limit allocations in the block by the size of `weights`; blame `record` for any error."""
    stored = list(read_tensors(weights).values())
    try:
        with reset_autograd_modes(CPU), fork_global_rng(0, CPU), AllocationLimit(stored):
            yield stored
    except CasemateError:
        raise
    except Exception:
        with translate_read_errors(record):
            raise


def _require_fitted(module: nn.Module, directory: Path) -> None:
    """Reject unfitted stages: fitting one later could download a model that the file names."""
    is_unfitted = any(isinstance(s, Learner) and s.shape is None for s in list_stages(module))
    with translate_read_errors(directory / RECORD_FILE):
        if is_unfitted or (isinstance(module, Pipeline) and not module.is_ready):
            raise ValueError("its stages have not been fitted")


def _infer_model_input_shape(record: RunRecord) -> tuple[int, ...]:
    purifiers = record.pipeline.build_purifiers() if record.pipeline else ()
    return infer_output_shape(purifiers, record.input_shape)


def _require_enough_weights(module: nn.Module, assembly: Assembly, stored: list[Tensor]) -> None:
    """Reject an `assembly` that needs more copies of `module` than `stored` could fill."""
    parameters = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    if assembly.copy_count * sum(map(torch.numel, parameters)) > sum(map(torch.numel, stored)):
        raise CasemateError(
            f"The run's weights are too few for {assembly.copy_count} of this model; give the "
            "architecture that the run was trained from, or restore its run.json."
        )


def _copy_architecture(model: nn.Module) -> nn.Module:
    """Copy `model` without its `ModelIO`, which does not apply to other weights."""
    module = copy_module(model)
    if not isinstance(module, Pipeline):
        clear_model_io(module)
    return module


def _build_architecture(
    record: RunRecord, model: nn.Module | str | None, stored: list[Tensor]
) -> nn.Module:
    architecture = record.architecture
    if isinstance(model, nn.Module):
        return _copy_architecture(model)
    if isinstance(model, str):
        options = architecture.options if architecture else {}
        classes = architecture.classes if architecture else len(record.classes or ()) or None
        shape = architecture.input_shape if architecture else _infer_model_input_shape(record)
        return build_model(model, input_shape=shape, classes=classes, options=options)[0]
    if model is not None:
        raise CasemateError(f"model must be an nn.Module, such as model=Net(), got {model!r:.60}.")
    if architecture is None:
        raise CasemateError(
            "The model was your own, and a run never imports code; give its class again, as "
            "--model file.py:Class or cm.load(folder, model=Net())."
        )
    if architecture.config:  # transformers lists every class and layer before it makes a tensor.
        check_layer_counts(architecture.config)
        if (architecture.classes or 0) > max(max(tensor.shape, default=0) for tensor in stored):
            raise ValueError("it has more classes than its weights have")
    return rebuild_model(architecture)
