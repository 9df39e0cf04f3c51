"""`export`: writes a model as verified files, or raises an error and writes nothing."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from casemate.data.examples import Examples, compute_spaced_indices
from casemate.data.standardisation import Bounds, convert_to_input_units
from casemate.data.tabular import TextSchema
from casemate.defenses.detectors.base import Detector
from casemate.defenses.pipeline.core import Pipeline
from casemate.errors import CasemateError, require_choice, require_count, require_number
from casemate.exporting.formats import FORMATS
from casemate.exporting.inference import InferenceModule
from casemate.exporting.job import ExportError, ExportJob
from casemate.exporting.metadata import describe_processing
from casemate.exporting.verification import ExportCheck
from casemate.models.execution.modules import get_weight_dtype
from casemate.models.execution.state import freeze_module, reset_autograd_modes
from casemate.models.interface.outputs import Selector
from casemate.models.stages import list_stages
from casemate.registry import get_registered_id
from casemate.runs.run import Run
from casemate.runtime.device import CPU
from casemate.runtime.files import translate_write_errors
from casemate.runtime.output_directory import OutputKind, open_output_directory
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import Threat
from casemate.workflows.harden.trainable_model import copy_unwrapped_model
from casemate.workflows.inputs import resolution

DESCRIPTION_FILE = "model.json"
EXPORT_FILES = (DESCRIPTION_FILE, *(f"{format.file}*" for format in FORMATS.values()))
EXPORT_OUTPUT = OutputKind("export", "an export", EXPORT_FILES, is_exclusive=True)
TEXT_MODEL_ERROR = (
    "A model of text cannot be exported, as its tokenizer works on strings and a graph on tensors; "
    "serve it with cm.load, or with `casemate predict`."
)


@dataclass(frozen=True)
class Export:
    """Exported files that passed verification.

    Attributes:
        folder: The output directory.
        files: The path of each format's file.
        description: What model.json holds: inputs, outputs, preprocessing and class names.
        checks: For each format, how it compared with the original.
    """

    folder: Path
    files: dict[str, Path]
    description: dict[str, Any]
    checks: dict[str, ExportCheck]

    def summary(self) -> str:
        """Return a line for each file, with the result of its check."""
        lines = [f"{self.files[name]}: {_format_check(c)}" for name, c in self.checks.items()]
        lines.append(f"{self.folder / DESCRIPTION_FILE}: class names, and how to prepare inputs.")
        if "rejected" in self.description["outputs"]:
            lines.append("Check the output `rejected`: the scores of rejected inputs are invalid.")
        return "\n".join(lines)


def export(
    model: resolution.ModelSource,
    out: str | PathLike[str],
    data: Any = None,
    *,
    formats: Sequence[str] = ("pt2", "onnx"),
    threat: Threat | str | None = None,
    classes: Sequence[str] | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    select: Selector | None = None,
    sample_rate: int | None = None,
    limit: int = 256,
    tolerance: float = 1e-3,
) -> Export:
    """Write a model as files that take batches of any size, and check each against it.

    Args:
        model: A run or its directory, an nn.Module, a Pipeline or a trained model's name.
        out: A new or empty directory.
        data: Real inputs to check on, with or without labels; by default a run's test split.
        formats: pt2 for torch.export, onnx, or both.
        threat: Sets the range of the inputs, where that is not 0 to 1.
        classes: The class names in order; by default those of the run or of the data.
        mean: With std, the standardisation that the model expects. It becomes part of the graph.
        std: See mean.
        select: The key or position of the scores, if the model returns several things.
        sample_rate: The rate in Hz that the model takes recordings at.
        limit: The maximum number of inputs to check on.
        tolerance: The allowed score error, relative to the largest score. Labels must be equal.
    """
    formats = _validate_formats(formats)
    require_count("limit", limit)
    require_number("tolerance", tolerance, 1e-9, 1)
    directory = Path(out).expanduser()
    source = resolution.open_model_source(model)
    _require_exportable(source.model if isinstance(source, Run) else source)
    data = _prepare_data(source if isinstance(source, Run) else None, data)
    io: dict[str, Any] = {"mean": mean, "std": std, "select": select, "sample_rate": sample_rate}
    resolved = resolution.resolve_model(source, data, threat, uses_labels=False, **io)
    module, model_io, threat = resolved.model, resolved.model_io, resolved.threat
    examples = _prepare_check_examples(resolved)
    bounds = _resolve_bounds(threat, examples, model_io.pixel_range)
    indices = compute_spaced_indices(len(examples), min(limit, len(examples)))
    sample, _ = convert_to_input_units(examples.subset(indices), bounds, model_io.standardisation)
    batch = sample.take(torch.arange(len(indices))).to(CPU)
    is_float64 = get_weight_dtype(module) == torch.float64
    batch = batch.with_inputs(batch.x.to(torch.float64 if is_float64 else torch.float32))

    with (
        reset_autograd_modes(CPU),
        fork_global_rng(0, CPU),
        freeze_module(module),  # A function in a pipeline may reference the original modules.
        torch.no_grad(),
        _write_export(directory) as temporary,
    ):
        unwrapped = copy_unwrapped_model(getattr(module, "_orig_mod", module)).cpu().eval()
        standardisation = model_io.external_standardisation
        inference = InferenceModule(unwrapped, batch, standardisation, model_io.select)
        if not inference.compute_reference(batch.select(slice(2)))["scores"].isfinite().any():
            raise CasemateError("The model's scores are not finite; check its weights and inputs.")
        class_count = inference.classifier.class_count
        names = _resolve_class_names(class_count, classes, model_io.classes, examples.classes)
        metadata = {"classes": names} | describe_processing(inference, examples, bounds)
        job = ExportJob(temporary, formats, tolerance, metadata)
        try:
            description, checks = job.write_and_verify(inference, batch)
        except ExportError as failure:
            raise job.build_error(failure, unwrapped, batch) from failure
        description["checks"] = {name: asdict(check) for name, check in checks.items()}
        (temporary / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2), "utf-8")
    files = {name: directory / FORMATS[name].file for name in formats}
    return Export(directory, files, description, checks)


def _validate_formats(formats: Sequence[str]) -> list[str]:
    names: list[Any] = [formats] if isinstance(formats, str) else list(dict.fromkeys(formats))
    for name in names or [None]:
        require_choice("A format", name, tuple(FORMATS))
        FORMATS[name].require_packages()
    return names


def _require_exportable(module: Any) -> None:
    if isinstance(module, str):
        return
    if not isinstance(module, nn.Module):
        raise CasemateError(f"model must be a run, an nn.Module or a name, got {module!r:.60}.")
    detectors = module.detectors if isinstance(module, Pipeline) else []
    for stage in list_stages(module):
        if isinstance(stage, Detector) and stage not in detectors:
            raise CasemateError(
                f"The detector {get_registered_id(stage)} is inside another module, so its "
                "rejections would be lost; export the Pipeline that it guards."
            )


def _prepare_data(run: Run | None, data: Any) -> Any:
    if run and isinstance(run.schema, TextSchema):
        raise CasemateError(TEXT_MODEL_ERROR)
    if data is None and run is None:
        raise CasemateError("An export is checked on real inputs; give some as data (--data).")
    if isinstance(data, Tensor | np.ndarray) and data.ndim:
        return data, torch.zeros(len(data), dtype=torch.long)
    return data


def _prepare_check_examples(resolved: resolution.ResolvedModel) -> Examples:
    """Return the examples with the schema and geometry that the model's callers must apply."""
    examples, model_io, run = resolved.examples, resolved.model_io, resolved.run
    if examples.input_shape is None:
        raise CasemateError(TEXT_MODEL_ERROR)
    if run and examples.input_shape != run.input_shape and examples.lengths is None:
        raise CasemateError(
            f"The inputs have shape {examples.input_shape}; give inputs of shape "
            f"{run.input_shape}, like those that the run was trained on."
        )
    examples = examples.subset(torch.arange(len(examples)))
    examples.schema = examples.schema or model_io.schema
    examples.geometry = model_io.geometry if run else model_io.geometry or examples.geometry
    return examples


def _resolve_bounds(threat: Threat | None, examples: Examples, default: Bounds | None) -> Bounds:
    # A table's ranges constrain the attacker, not the inputs of the deployed model.
    if threat and not examples.schema:
        return threat.resolve_for_data(examples).input_bounds
    return default or ((0.0, 1.0) if examples.geometry else (-math.inf, math.inf))


def _resolve_class_names(
    class_count: int,
    classes: Sequence[str] | None,
    run_classes: Sequence[str] | None,
    data_classes: Sequence[str] | None,
) -> list[str]:
    """Name each score. Data that lacks a class has shifted labels, so its names are not used."""
    if classes and len(classes) != class_count:
        raise CasemateError(f"classes must have {class_count} names, got {len(classes)}.")
    complete_names = data_classes if data_classes and len(data_classes) == class_count else ()
    names = classes or run_classes or complete_names
    return [str(names[index] if index < len(names) else index) for index in range(class_count)]


@contextmanager
def _write_export(path: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files move to `path` once the block has finished."""
    with open_output_directory(path, EXPORT_OUTPUT) as directory, translate_write_errors(path):
        # An existing export may be deployed, so it is never replaced.
        if directory.is_finished:
            directory.require_no_other_files()
        # An export has no progress worth resuming, so whatever a killed one left is deleted.
        directory.delete_progress()
        directory.delete_state()
        directory.write_identity({})
        temporary = directory.checkpoints.directory / "files"
        temporary.mkdir()
        yield temporary
        # The description is moved last, as it marks the export as finished.
        for file in sorted(temporary.iterdir(), key=lambda file: file.name == DESCRIPTION_FILE):
            file.rename(path / file.name)
        directory.delete_state()


def _format_check(check: ExportCheck) -> str:
    if check.same_labels is None:
        return f"random, and like the original over {check.draws} draws of {check.examples} inputs."
    ties = "" if check.same_labels == check.examples else " (the others are ties)"
    return (
        f"the same label for {check.same_labels} of {check.examples} inputs{ties}, and scores "
        f"within {check.largest_difference:.1g} of the largest."
    )
