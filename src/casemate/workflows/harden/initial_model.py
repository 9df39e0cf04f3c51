"""The model that `harden` starts from, and the input format of the run that produced it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

from torch import nn

from casemate.data.examples import Examples, Splits
from casemate.data.image.geometry import ImageGeometry
from casemate.data.reading import read_splits
from casemate.data.standardisation import Standardisation
from casemate.errors import CasemateError
from casemate.models.interface.outputs import Selector
from casemate.models.interface.wrapped_models import find_model_io
from casemate.models.loading.factory import get_native_geometry
from casemate.models.loading.record import ModelRecord
from casemate.models.model_io import ModelIO
from casemate.runs.record import RunRecord
from casemate.runs.run import Run, find_weights_record
from casemate.threats import Threat, as_threat
from casemate.workflows.inputs.data_reading import ReadOptions, infer_model_io
from casemate.workflows.inputs.resolution import (
    MISSING_DATA_MESSAGE,
    MISSING_THREAT_MESSAGE,
    open_model_source,
)


@dataclass(frozen=True)
class InitialModel:
    """A module or a model's name (`source`), with its weights file and constructor options.

    Attributes:
        run: The run that `source` belongs to, if the caller gave one.
        model_io: The `ModelIO` attached to the module, or else recorded with its weights.
    """

    source: nn.Module | str
    weights: str | PathLike[str] | None
    options: Mapping[str, Any]
    run: Run | None
    model_io: ModelIO

    @classmethod
    def from_source(
        cls, model: Any, weights: str | PathLike[str] | None, options: Mapping[str, Any]
    ) -> Self:
        source: Any = open_model_source(model)
        run = source if isinstance(source, Run) else None
        model = run.model if run else source
        model_io = find_model_io(model) if isinstance(model, nn.Module) else None
        if model_io is None and weights is not None and (record := find_weights_record(weights)):
            model_io = record.model_io
        return cls(model, weights, options, run, model_io or ModelIO())

    @property
    def architecture(self) -> ModelRecord | None:
        """The run's `ModelRecord`, unless stages or an assembly wrap that model."""
        run = self.run
        if run is None or run.architecture is None or run.pipeline or run.assembly:
            return None
        return replace(run.architecture, trained=True)

    def resolve_threat(self, threat: Threat | str | None) -> Threat:
        if threat is None and self.run:
            threat = self.run.threat
        if threat is None:
            raise CasemateError(MISSING_THREAT_MESSAGE)
        return as_threat(threat)

    def read_splits(
        self, data: Any, options: ReadOptions, seed: int, stored: RunRecord | None
    ) -> Splits:
        """Read `data` in the format that the model, and the run to resume (`stored`), expect."""
        if data is None:
            if self.run is None:
                raise CasemateError(MISSING_DATA_MESSAGE)
            options.require_same_format(self.model_io)
            return self.run.read_splits()
        model, model_io = self.source, replace(self.model_io, classes=None)
        prefer = get_native_geometry(model, **self.options) if isinstance(model, str) else None
        arguments = options.build_reader_arguments(model, data, model_io)
        read = partial(read_splits, data, prefer=prefer, seed=seed, **arguments)
        splits, known = read(), self.model_io.classes or ()
        options.require_applied(splits.train, arguments["geometry"])
        is_path = isinstance(data, str | PathLike)
        if stored and is_path and _is_older_version(stored.geometry, splits.train.geometry):
            read = partial(read, geometry=stored.geometry)
            splits = read()
        # Known class names keep the model's order. Any other name starts a new set of classes.
        names = splits.train.classes
        needs_reordering = names and names != known and set(names) <= set(known)
        return read(classes=known) if needs_reordering else splits

    def infer_model_io(
        self, train: Examples, standardisation: Standardisation | None, select: Selector | None
    ) -> ModelIO:
        if self.weights is not None:
            standardisation = standardisation or self.model_io.standardisation
            select = self.model_io.select if select is None else select
        if not isinstance(self.source, nn.Module):
            return ModelIO(standardisation, select=select)
        return infer_model_io(self.source, train, standardisation, select)

    def resolve_class_names(self, train: Examples, class_count: int) -> tuple[str, ...] | None:
        """Return the class names of `train`, or the model's if the labels are only numbers."""
        known = self.model_io.classes
        return train.classes or (known if known and len(known) == class_count else None)

    def locate_data(self, data: Any, seed: int) -> str | None:
        """Return a path or name that gives the same splits from any working directory."""
        if data is None:
            return self.run.data if self.run and self.run.seed == seed else None
        if not isinstance(data, str | PathLike):
            return None
        path = Path(data).expanduser()
        return str(path.resolve()) if path.exists() else str(data)


def _is_older_version(stored: ImageGeometry | None, current: ImageGeometry | None) -> bool:
    """Return whether `stored` has the size and crop of `current`, but an older decoding version."""
    if stored is None or current is None:
        return False
    is_same_size = (stored.shape, stored.crop) == (current.shape, current.crop)
    return is_same_size and stored.version < current.version
