"""The headline figures and the validation of report.json."""

from dataclasses import replace
from typing import Any

from casemate.evaluation.measurements.landscape_result import LossLandscape
from casemate.reports.audit import analysis
from casemate.reports.audit.record import AuditRecord, ExamplesRecord
from casemate.reports.serialisation import InputSplit, RecordFormat, require_valid


def _compute_headline(record: AuditRecord) -> dict[str, Any]:
    clean, robust = record.clean.value, record.robust.value
    return {"clean_accuracy": clean, "robust_accuracy": robust, "reliable": record.reliable}


def _compute_extras(record: AuditRecord) -> dict[str, Any]:
    balanced_clean, balanced_robust = analysis.compute_balanced_accuracy(record)
    recalls = [
        {"label": label, "name": row.name, "examples": row.clean.total}
        | {"clean": row.clean.value, "robust": row.robust.value}
        for label, row in analysis.compute_class_recalls(record).items()
    ]
    return {
        "interval": record.robust.interval,
        "balanced_clean_accuracy": balanced_clean,
        "balanced_robust_accuracy": balanced_robust,
        "class_recall": recalls,
    }


def _validate_record(record: AuditRecord) -> None:
    columns, count = record.examples, len(record.examples.label)
    require_valid(count > 0, "it has no examples")
    for name, column in vars(columns).items():
        is_complete = column is None or len(column) == count
        require_valid(is_complete, f"examples.{name} is not {count} long")
    for hits in filter(None, (columns.clean_hits, columns.attacked_hits)):
        draws = record.draws or 0
        require_valid(draws >= analysis.RESUBMISSION_COUNT, "draws is too small")
        require_valid(0 <= min(hits) <= max(hits) <= draws, "hits are out of range")
    pairs = zip(columns.robust, columns.correct, strict=True)
    require_valid(all(r <= c for r, c in pairs), "a clean error is marked robust")
    require_valid(all(0 <= e.row < count for e in record.exhibits), "an exhibit has no example")
    require_valid(1 <= record.redundancy <= count, "redundancy is out of range")
    require_valid(record.inputs.kind != "image" or len(record.inputs.shape) == 3, "shape is not 3D")
    ratios = [(p.accuracy * p.examples, p.examples) for p in record.curve]
    ratios += [(record.left_out_correct, record.left_out)] if record.left_out else []
    if detection := record.detection:
        ratios += [(r.clean, count) for r in detection.refusals]
        ratios += [(r.unaware, max(detection.fooled, 1)) for r in detection.refusals]
        for roc in filter(None, (detection.unaware, detection.adaptive)):
            require_valid(len(roc.false_alarms) == len(roc.stopped) > 0, "a curve is incomplete")
            ratios += [(fraction, 1) for fraction in (*roc.false_alarms, *roc.stopped, roc.area)]
    stored = [p for b in record.baselines for p in (b.clean, b.robust)]
    stored += filter(None, (detection.false_alarms, detection.unbeaten) if detection else ())
    ratios += [(value, p.total) for p in stored for value in (p.count, p.redundancy)]
    require_valid(all(0 <= k <= n and n > 0 for k, n in ratios), "a count is out of range")
    sizes = [record.threat.eps, *(columns.distance or []), *(p.factor for p in record.curve)]
    require_valid(all(size is None or size >= 0 for size in sizes), "a size is negative")
    if record.landscape:
        _check_landscape(record.landscape, count)


def _check_landscape(landscape: LossLandscape, count: int) -> None:
    planes, ascents = landscape.planes, landscape.ascents
    indices = [plane.row for plane in planes] + [ascent.row for ascent in ascents]
    require_valid(all(0 <= row < count for row in indices), "a plot has no example")
    steps = {len(ascent.loss) for ascent in ascents}
    require_valid(len(steps) == 1 and min(steps) > 1, "the losses by step are incomplete")
    for plane in planes:
        side, grids = len(plane.loss), (plane.loss, plane.answer, plane.allowed)
        is_square = all(len(value) == side for grid in grids for value in (grid, *grid))
        require_valid(is_square and side > 1 and plane.reach >= 1, "a plane is incomplete")
        require_valid(min(map(min, plane.loss)) >= 0, "a loss is negative")


def _split_inputs(record: AuditRecord) -> tuple[AuditRecord, ExamplesRecord | None]:
    inputs = ExamplesRecord(record.exhibits) if record.exhibits else None
    return replace(record, exhibits=[]), inputs


_INPUTS = InputSplit(ExamplesRecord, _split_inputs, lambda r, e: replace(r, exhibits=e.exhibits))
FORMAT = RecordFormat(
    "report", AuditRecord, _validate_record, _compute_headline, _compute_extras, inputs=_INPUTS
)
