"""Conversion of an audit's result and a run's history to their stored records."""

import math
from typing import Any

import torch

from casemate.engine.history import History
from casemate.evaluation.result import AuditResult, CurvePoint, DetectionResult, RocResult
from casemate.reports.audit import record
from casemate.reports.audit.previews import describe_inputs
from casemate.reports.audit.record import AuditRecord, DetectionRecord, RocRecord, TrainingRecord
from casemate.reports.proportion import Proportion
from casemate.reports.serialisation import get_timestamp, get_versions
from casemate.runtime.serialisation import replace_non_finite
from casemate.threats.lp import NormThreat


def build_audit_record(
    result: AuditResult, class_names: tuple[str, ...] | None, title: str
) -> AuditRecord:
    """Convert `result`, except for the examples' names and previews, which are built lazily."""
    threat = result.threat
    eps = threat.scalar_eps if isinstance(threat, NormThreat) else None
    return AuditRecord(
        title=str(title),
        created=get_timestamp(),
        versions=get_versions(),
        threat=record.ThreatRecord(str(threat), threat.describe(), eps, result.knowledge),
        inputs=describe_inputs(result.adversarial),
        search=_build_search_record(result),
        findings=list(result.findings),
        curve=[
            CurvePoint(float(p.factor), p.threat, float(p.accuracy), int(p.examples))
            for p in result.curve
            if math.isfinite(p.factor) and p.examples > 0
        ],
        baselines=[],
        training=None,
        classes=int(result.classes),
        class_names=None if class_names is None else [str(name) for name in class_names],
        examples=_build_example_columns(result),
        exhibits=[],
        draws=result.draws,
        landscape=result.landscape,
        left_out=int(result.left_out),
        left_out_correct=int(result.left_out_correct),
        detection=_build_detection_record(result.detection) if result.detection else None,
    )


def build_training_record(history: History) -> TrainingRecord:
    """Convert a run's `history`, with None for non-finite losses and metrics."""
    epochs = []
    for epoch in history.epochs:
        losses, metrics = replace_non_finite(epoch.losses), replace_non_finite(epoch.metrics)
        epochs.append(record.TrainingEpoch(epoch.number, float(epoch.seconds), losses, metrics))
    recipe = history.method, list(history.addons), int(history.examples), history.precision
    return TrainingRecord(*recipe, history.best_epoch, epochs, list(history.events))


def _build_search_record(result: AuditResult) -> record.SearchRecord:
    stages = result.stages
    return record.SearchRecord(
        attack=result.attack,
        effort=result.effort,
        seed=int(result.seed),
        device=result.device,
        precision=result.precision,
        seconds=float(result.seconds),
        forward_passes=int(result.forward_passes),
        backward_passes=int(result.backward_passes),
        stages=[record.AttackStageRecord(s.name, int(s.attacked), int(s.broken)) for s in stages],
    )


def _build_detection_record(detection: DetectionResult) -> DetectionRecord:
    unbeaten = Proportion.from_probabilities((1 - detection.evaded).tolist())
    return DetectionRecord(
        chosen=float(detection.chosen),
        calibrated_on=detection.calibrated_on,
        false_alarms=Proportion.from_probabilities(detection.refused.tolist()),
        fooled=int(detection.fooled.sum()),
        refusals=[
            record.RejectionCounts(name, clean, detection.unaware_refusals[name])
            for name, clean in detection.clean_refusals.items()
        ],
        unbeaten=None if detection.has_excess_rejections else unbeaten,  # Rejecting all gives 100%.
        unaware=_build_roc_record(detection.unaware) if detection.unaware else None,
        adaptive=_build_roc_record(detection.adaptive) if detection.adaptive else None,
    )


def _build_roc_record(roc: RocResult) -> RocRecord:
    false_alarms, stopped = map(list, zip(*roc.points, strict=True))
    return RocRecord(false_alarms, stopped, roc.area, roc.examples)


def _build_example_columns(result: AuditResult) -> record.ExampleColumns:
    distance, detection = None, result.detection
    if result.distances is not None:
        distance = [d if math.isfinite(d) else None for d in result.distances.tolist()]
    return record.ExampleColumns(
        label=result.labels.tolist(),
        predicted=result.predicted.tolist(),
        correct=result.correct.tolist(),
        attacked_prediction=result.attacked_prediction.tolist(),
        robust=result.robust.tolist(),
        distance=distance,
        name=None,
        naive=_to_list(result.naive),
        clean_hits=_to_list(result.clean_hits),
        attacked_hits=_to_list(result.attacked_hits),
        refused=_to_list(detection.refused > 0.5) if detection else None,
        attacked_refused=_to_list(detection.attacked_refused) if detection else None,
        untested=_to_list(result.untested),
    )


def _to_list(column: torch.Tensor | None) -> list[Any] | None:
    return None if column is None else column.tolist()
