"""Builds the stages of a pipeline from ids, classes, instances and functions."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from casemate.defenses.detectors.base import Detector, FunctionDetector
from casemate.errors import CasemateError
from casemate.models.stages import Stage
from casemate.registry import build_component, get_registered_id, list_entries

StageSpec = str | Stage | type[Stage]
DetectorSpec = str | Detector | type[Detector] | Callable[[Tensor], Any]


def build_stages(specs: StageSpec | Sequence[StageSpec]) -> list[Stage]:
    """Build and validate the purifiers that `specs` describes."""
    stages: list[Stage] = [build_component("purifier", spec) for spec in _as_sequence(specs)]
    for stage in stages:
        if isinstance(stage, Detector):
            raise CasemateError(f"{get_registered_id(stage)} is a detector; give it as `detect`.")
        if not isinstance(stage, Stage):
            raise CasemateError(
                f"The purifier {stage!r:.60} is not a Stage; give an id, or subclass "
                "casemate.defenses.Stage."
            )
    for stage in stages[:-1]:
        if stage.is_classifier:
            raise CasemateError(
                f"{get_registered_id(stage)} outputs the class scores; put it after other stages."
            )
    return stages


def build_detectors(specs: DetectorSpec | Sequence[DetectorSpec]) -> list[Detector]:
    """Build and validate the detectors that `specs` describes."""
    detectors = [_as_detector(build_component("detector", spec)) for spec in _as_sequence(specs)]
    if len(names := [get_registered_id(d) for d in detectors if d.answers]) > 1:
        raise CasemateError(f"{' and '.join(names)} each replace the logits; choose one of them.")
    return detectors


def _as_detector(component: Any) -> Detector:
    if isinstance(component, Detector):
        return component
    if any(entry.factory is type(component) for entry in list_entries("detector")):
        raise CasemateError(
            f"{get_registered_id(component)} tests a whole batch or a transcript, not a "
            f"classifier's input; see help(cm.defenses.{type(component).__name__})."
        )
    if isinstance(component, Stage):
        raise CasemateError(f"{get_registered_id(component)} is a purifier; give it as `purify`.")
    if not callable(component):
        raise CasemateError(
            f"detect must be an id or a function from inputs to scores, got {component!r:.60}."
        )
    return FunctionDetector(component)


def _as_sequence(specs: Any) -> Sequence[Any]:
    return specs if isinstance(specs, list | tuple) else [] if specs is None else [specs]
