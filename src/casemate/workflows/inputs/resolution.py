"""Resolving a verb's `model` argument to a module, its `ModelIO`, its data and its threat."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from casemate.data.examples import Examples, Splits
from casemate.data.image.imagenet import expand_imagenet_classes
from casemate.data.standardisation import Standardisation
from casemate.errors import CasemateError
from casemate.models.estimators.adapter import is_estimator
from casemate.models.execution.modules import Model, as_module
from casemate.models.interface.outputs import Selector
from casemate.models.interface.wrapped_models import find_model_io
from casemate.models.loading.user_file import is_file_spec
from casemate.models.model_io import ModelIO
from casemate.registry import list_entries
from casemate.reports.display_names import format_title
from casemate.runs.run import Run, open_run
from casemate.threats import Threat, as_threat
from casemate.workflows.inputs.data_reading import (
    ReadOptions,
    SizeOption,
    count_outputs,
    infer_model_io,
    read_model_inputs,
    resolve_column_threat,
)
from casemate.workflows.inputs.named_model import NamedModel

ModelSource = Model | Run | str | PathLike[str]

MISSING_DATA_MESSAGE = "data is missing; give a pair (x, y), a Dataset, a path or a name."
MISSING_THREAT_MESSAGE = "threat is missing; give one, such as linf:8/255."


@dataclass(frozen=True)
class ResolvedModel:
    """A model with the examples to evaluate it on.

    Attributes:
        model: A module, or an estimator as it was given.
        threat: The caller's, or else the run's.
        run: The run that the model came from, if any.
        model_io: How to call the model, with the caller's options merged in.
        title: The names of the model and the data; empty for a model that has no name.
    """

    model: Any
    examples: Examples
    threat: Threat | None = None
    run: Run | None = None
    model_io: ModelIO = field(default=ModelIO())
    title: str = ""

    def require_threat(self) -> Threat:
        if self.threat is not None:
            return self.threat
        if run := self.run:
            raise CasemateError(f"The run in {run.folder} could not store its threat; give one.")
        raise CasemateError(MISSING_THREAT_MESSAGE)


def resolve_model(
    model: ModelSource,
    data: Any = None,
    threat: Threat | str | None = None,
    *,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    select: Selector | None = None,
    classes: Sequence[str] | None = (),
    size: SizeOption | None = None,
    crop: float = 1.0,
    sample_rate: int | None = None,
    label: str | None = None,
    text: str | None = None,
    weights: str | PathLike[str] | None = None,
    model_options: Mapping[str, Any] | None = None,
    uses_labels: bool = True,
) -> ResolvedModel:
    """Open or build `model`, and read `data` in its format. `audit` documents the options.

    With `uses_labels`, the class numbers of the data must match the model's outputs.
    """
    standardisation = Standardisation.from_optional(mean, std)
    threat = None if threat is None else as_threat(threat)
    options = ReadOptions(tuple(classes or ()), size, crop, sample_rate, label, text)
    source, title = open_model_source(model), ""
    run = source if isinstance(source, Run) else None
    if not isinstance(source, str) and (weights is not None or model_options):
        raise CasemateError("weights and model_options are for a model given by name; omit them.")
    if data is None and run is None:
        raise CasemateError(MISSING_DATA_MESSAGE)
    module: Any
    if isinstance(source, str):
        named = NamedModel(source, model_options or {}, weights, standardisation)
        module, examples = named.build_with_data(data, options)
        title = format_title(source, data)
    elif isinstance(source, Run):
        module, threat = source.model, source.threat if threat is None else threat
        if data is None:
            options.require_same_format(source.model_io)
            examples = source.read_splits().test
        else:
            examples = read_model_inputs(module, data, options)
        name = source.architecture.name if source.architecture else type(module).__name__
        title = format_title(name, source.data if data is None else data)
    else:
        module = source if is_estimator(source) else as_module(source)
        examples = read_model_inputs(module, data, options)
    model_io = infer_model_io(module, examples, standardisation, select)
    if not is_estimator(module) and not isinstance(data, Examples | Splits | None):
        if find_model_io(module) is None and any(model_io.data_format.values()):
            # The function calls a loaded model, whose format only the probe call revealed.
            examples = read_model_inputs(module, data, options, model_io)
        has_names = any(name != str(i) for i, name in enumerate(examples.classes or ()))
        if uses_labels and has_names and examples.classes != model_io.classes:
            examples = _match_class_count(module, model_io, examples, data, options)
    threat = threat and resolve_column_threat(threat, examples, model_io)
    return ResolvedModel(module, examples, threat, run, model_io, title)


def _match_class_count(
    module: nn.Module, model_io: ModelIO, examples: Examples, data: Any, options: ReadOptions
) -> Examples:
    """Require a name for each output, as a missing name shifts the numbers of later classes."""
    names, output_count = examples.classes or (), count_outputs(module, examples, model_io)
    if output_count == len(names):
        return examples
    if not options.classes and (classes := expand_imagenet_classes(names, output_count)):
        return read_model_inputs(module, data, replace(options, classes=classes))
    raise CasemateError(
        f"The data names {len(names)} classes but the model has {output_count}; "
        "give all of the model's class names, in order, as --classes."
    )


def open_model_source(model: ModelSource) -> Model | Run | str:
    """Open `model` if it is a run directory. A returned string is a model's name."""
    if not isinstance(model, str | PathLike):
        return model
    return open_run(model) if is_run_path(model) else str(model)


def is_run_path(model: str | PathLike[str]) -> bool:
    """Return whether `model` is a run's path. A built-in id takes precedence over a directory."""
    name, path = str(model), Path(model).expanduser()
    if isinstance(model, str) and any(entry.id == name for entry in list_entries("model")):
        return False
    if os.path.isdir(path):  # noqa: PTH112, as Path.is_dir raises for a name that is too long
        return True
    is_name = is_file_spec(name) or (":" in name and not path.drive)
    return not (is_name or os.path.exists(path) or model == path.name)  # noqa: PTH110


def resolve_surrogates(
    sources: ModelSource | Sequence[ModelSource], target: ResolvedModel
) -> list[nn.Module]:
    """Load the `sources` of a transfer attack on `target`, each with its own preprocessing."""
    is_list = isinstance(sources, Sequence | nn.ModuleList) and not isinstance(sources, str)
    modules: list[nn.Module] = []
    for source in sources if is_list else [sources]:  # type: ignore[union-attr]
        resolved = resolve_model(source, target.examples)  # type: ignore[arg-type]
        module, model_io = as_module(resolved.model), resolved.model_io
        names, expected = model_io.classes or (), target.examples.classes or ()
        if names != expected and sorted(names) == sorted(expected):
            raise CasemateError(
                f"A surrogate has the class order {list(names)!s:.80}, and the model has "
                f"{list(expected)!s:.80}; give surrogates with the model's class order."
            )
        modules.append(module)
    return modules
