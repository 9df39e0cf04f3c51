"""The models, runs and recipes of a comparison, and the data that they share."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from casemate.data.class_names import ClassNames, parse_integer, remap_labels
from casemate.data.examples import Examples, Splits, Subset
from casemate.data.image.geometry import ImageGeometry
from casemate.data.reading import read_examples, read_splits
from casemate.errors import CasemateError
from casemate.models.estimators.adapter import build_table_request, is_estimator
from casemate.models.execution.modules import Model, as_module
from casemate.models.interface.sample_rates import get_required_sample_rate
from casemate.models.interface.wrapped_models import find_model_io
from casemate.models.loading.factory import get_native_geometry
from casemate.models.loading.user_file import is_file_spec
from casemate.models.model_io import ModelIO
from casemate.registry import build_component, list_entries
from casemate.runs.record import RunRecord
from casemate.runs.run import Run, open_run
from casemate.runtime.output_directory import OutputConflictError
from casemate.threats import Threat, as_threat
from casemate.workflows.audit.target import AuditTarget
from casemate.workflows.harden.api import harden
from casemate.workflows.inputs.data_reading import ReadOptions
from casemate.workflows.inputs.defaults import get_default_model

Candidate = Model | Run | str | PathLike[str] | Mapping[str, Any]
TrainedCandidate = Model | Run | str  # A string is a trained model's name.
RecipeOptions = dict[str, Any]

RECIPE_OPTIONS = inspect.signature(harden).parameters.keys() - {"data", "label", "text", "out"}
DURATION_OPTIONS = {"epochs", "budget"}


@dataclass(frozen=True)
class ComparisonData:
    """The examples to audit, and the splits that recipes train on.

    Attributes:
        data_options: The options of `harden` that give `splits` again, with `seed` and `prefer`.
    """

    test: Examples
    splits: Splits | None = None
    data_options: RecipeOptions = field(default_factory=dict)
    seed: int = 0
    prefer: ImageGeometry | None = None


@dataclass(frozen=True)
class CandidateSet:
    """The candidates by name. A recipe is added to `trained` once it is trained."""

    names: list[str]
    trained: dict[str, TrainedCandidate]
    recipes: dict[str, RecipeOptions]

    @classmethod
    def from_models(
        cls, models: Mapping[str, Candidate], model: nn.Module | str | None, shared: RecipeOptions
    ) -> Self:
        if not isinstance(models, Mapping):
            raise CasemateError(f"models must be a dict by name, got a {type(models).__name__}.")
        result = cls([str(name) for name in models], {}, {})
        for name, candidate in zip(result.names, models.values(), strict=True):
            with annotate_errors(name):
                if is_method(candidate):
                    candidate = {"method": candidate}
                if isinstance(candidate, Mapping):
                    result.recipes[name] = _build_recipe(candidate, model, shared)
                elif isinstance(candidate, str) and _is_model_name(candidate):
                    result.trained[name] = candidate
                elif isinstance(candidate, str | PathLike):
                    result.trained[name] = _open_run(Path(candidate).expanduser(), model)
                elif isinstance(candidate, Run) or is_estimator(candidate):
                    result.trained[name] = candidate
                else:
                    result.trained[name] = as_module(candidate)
        return result

    @property
    def runs(self) -> dict[str, Run]:
        return {name: item for name, item in self.trained.items() if isinstance(item, Run)}

    @property
    def threats(self) -> list[Threat]:
        """The distinct threats that the runs and the recipes train against."""
        threats = [run.threat for run in self.runs.values()]
        threats += [recipe.get("threat") for recipe in self.recipes.values()]
        return list({str(m): m for threat in threats if threat for m in threat.members}.values())

    def read_data(
        self, data: Any, seed: int, sample_rate: int | None, **columns: Any
    ) -> ComparisonData:
        runs = list(self.runs.values())
        geometry, schema = self._get_shared_format("geometry"), self._get_shared_format("schema")
        shared = ModelIO(geometry=geometry, schema=schema)
        models = [item for item in self.trained.values() if not isinstance(item, Run)]
        models += [recipe["model"] for recipe in self.recipes.values()]
        audio_model = next(filter(get_required_sample_rate, models), None)
        options = ReadOptions(sample_rate=sample_rate)
        arguments = options.build_reader_arguments(audio_model, data, shared)
        formats = {name: arguments[name] for name in ("geometry", "schema")}
        if data is None:
            if not runs:
                raise CasemateError("There is no run to take the data from; give the data.")
            splits = runs[0].read_splits()
            source = ComparisonData(splits.test, splits)
        elif self.recipes:
            prefer = _get_preferred_geometry(next(iter(self.recipes.values())))
            splits = read_splits(data, prefer=prefer, seed=seed, **formats, **columns)
            is_path = isinstance(data, str | PathLike) and not any(formats.values())
            options_to_reload = {"data": data, **columns} if is_path else {}
            source = ComparisonData(splits.test, splits, options_to_reload, seed, prefer)
        else:
            names = (item for item in self.trained.values() if isinstance(item, str))
            prefer = next(filter(None, map(get_native_geometry, names)), None)
            estimator = next(filter(is_estimator, self.trained.values()), None)
            formats["schema"] = formats["schema"] or build_table_request(estimator)
            source = ComparisonData(read_examples(data, prefer=prefer, **formats, **columns))
        ios = map(_get_candidate_io, self.trained.values())
        orders = {io.classes for io in ios if _has_named_classes(io.classes)}
        if len(orders) > 1 and not _has_named_classes(source.test.classes):
            raise CasemateError(
                "The runs number their classes differently, and the data has only numbers; "
                "give data that names its classes."
            )
        return source

    def train_recipe(
        self, name: str, data: ComparisonData, threat: Threat, out: Path | None
    ) -> None:
        recipe = {"threat": threat, **self.recipes[name]}
        if recipe["model"] is None:
            recipe["model"] = get_default_model(data.test.schema)
        # Pass the path where it gives the same splits, so that the run can be audited later.
        is_same = (recipe["seed"], _get_preferred_geometry(recipe)) == (data.seed, data.prefer)
        options = data.data_options if data.data_options and is_same else {"data": data.splits}
        self.trained[name] = harden(out=out, **options, **recipe)

    def _get_shared_format(self, attribute: str) -> Any:
        """Return the one `attribute` of all models: epsilon differs at another size or rate."""
        ios = {name: _get_candidate_io(model) for name, model in self.trained.items()}
        sizes = {size: name for name, io in ios.items() if (size := getattr(io, attribute))}
        if len(sizes) > 1:
            (one, first), (other, second), *_ = sizes.items()
            raise CasemateError(
                f"{first!r} takes inputs as {one!s:.90}, and {second!r} as {other!s:.90}, so "
                "they cannot face the same attack; audit them separately."
            )
        return next(iter(sizes), None)


def is_method(candidate: object) -> bool:
    """Return whether `candidate` is a method's id, and not a directory of the same name."""
    is_id = isinstance(candidate, str) and candidate in {e.id for e in list_entries("method")}
    return is_id and not Path(str(candidate)).is_dir()


def _is_model_name(text: str) -> bool:
    """Return whether `text` names a trained model. Built-in names have no colon and no weights."""
    path = Path(text).expanduser()
    return ":" in text and not path.drive and not path.exists()


def build_audit_target(
    candidate: TrainedCandidate, examples: Examples, threat: Threat
) -> AuditTarget:
    """Pair `candidate` with `examples` and `threat`, with labels in the model's class order."""
    model_io = _get_candidate_io(candidate)
    if size := model_io.geometry:
        shape = size.channels, size.height, size.width
        if shape != examples.input_shape:
            raise CasemateError(
                f"It was trained on images of shape {shape}, and these have shape "
                f"{examples.input_shape}; give image files, or images of its size."
            )
    if model_io.classes:
        labels, classes = remap_labels(examples.targets, examples.classes, model_io.classes)
        if not torch.equal(labels, examples.targets):
            examples = _RelabelledExamples(examples, labels, classes)
    if isinstance(candidate, nn.Module):
        return AuditTarget(candidate, examples, threat)
    return AuditTarget.from_source(candidate, examples, threat)


def _get_candidate_io(candidate: TrainedCandidate) -> ModelIO:
    if isinstance(candidate, Run):
        return candidate.model_io
    return (find_model_io(candidate) if isinstance(candidate, nn.Module) else None) or ModelIO()


@contextmanager
def annotate_errors(name: str) -> Iterator[None]:
    """Prefix the model's `name` to any `CasemateError` raised in the block."""
    try:
        yield
    except CasemateError as error:
        kind = OutputConflictError if isinstance(error, OutputConflictError) else CasemateError
        raise kind(f"{name!r}: {error}") from error


class _RelabelledExamples(Subset):
    def __init__(self, parent: Examples, targets: Tensor, classes: ClassNames | None) -> None:
        super().__init__(parent, torch.arange(len(parent)))
        self.targets, self.classes = targets, classes

    def subset(self, rows: Tensor) -> Examples:
        return Subset(self, rows)

    def cache_on_device(self, device: torch.device) -> Examples:
        return _RelabelledExamples(self.parent.cache_on_device(device), self.targets, self.classes)


def _build_recipe(
    options: Mapping[str, Any], model: nn.Module | str | None, shared: RecipeOptions
) -> RecipeOptions:
    if options.keys() & DURATION_OPTIONS:
        shared = {name: value for name, value in shared.items() if name not in DURATION_OPTIONS}
    recipe = {"model": model, **shared, **options}
    if unknown := recipe.keys() - RECIPE_OPTIONS:
        raise CasemateError(
            f"A recipe has no option {min(map(str, unknown))!r}; give those of `harden`, "
            "except data, label, text and out."
        )
    if recipe.get("method") is not None:
        build_component("method", recipe["method"])
    if "threat" in recipe:
        recipe["threat"] = as_threat(recipe["threat"])
    return recipe


def _open_run(directory: Path, model: nn.Module | str | None) -> Run:
    if not directory.exists():
        raise CasemateError(f"There is no run or method {str(directory)!r}; see `casemate list`.")
    architecture = RunRecord.read(directory).architecture
    is_custom = architecture is None or is_file_spec(architecture.name)
    return open_run(directory, model if is_custom else None)


def _get_preferred_geometry(recipe: RecipeOptions) -> ImageGeometry | None:
    model, options = recipe["model"], recipe.get("model_options") or {}
    return get_native_geometry(model, **options) if isinstance(model, str) else None


def _has_named_classes(classes: ClassNames | None) -> bool:
    return any(parse_integer(name) != index for index, name in enumerate(classes or ()))
