"""A report's charts of accuracy, detection and training."""

import math
from bisect import bisect_right
from itertools import cycle

from casemate.evaluation.result import CurvePoint
from casemate.reports.audit.analysis import list_adversarial_distances
from casemate.reports.audit.record import AuditRecord, DetectionRecord, TrainingRecord
from casemate.reports.proportion import Proportion
from casemate.reports.rendering import charts, formatting
from casemate.reports.rendering.charts import PERCENT_AXIS, Axis, Chart, ChartLine, ChartPoint

# The axis covers this quantile of the distances, so that an outlier cannot flatten the rest.
DISTANCE_QUANTILE = 0.98
METRIC_STYLES = {
    "clean": ("Clean", "clean"),
    "one_step": ("One-step attack", "third"),
    "robust": ("Multi-step attack", "robust"),
}
LOSS_STYLES = ("ink", "third", "fourth", "clean")


def _list_budget_points(record: AuditRecord) -> list[CurvePoint]:
    """Return the audit's curve, with the headline accuracies where it has no point."""
    if not record.curve:
        return []
    total = record.clean.total
    points = {
        0.0: CurvePoint(0, "no attack", record.clean.value, total),
        1.0: CurvePoint(1, record.threat.name, record.robust.value, record.robust.total),
    }
    points |= {point.factor: point for point in record.curve}
    return [points[factor] for factor in sorted(points)]


def _to_proportion(record: AuditRecord, point: CurvePoint) -> Proportion:
    return Proportion(round(point.accuracy * point.examples), point.examples, record.redundancy)


def build_budget_chart(record: AuditRecord) -> Chart | None:
    """Chart accuracy against ε from the distances in `record`, or else from its curve."""
    eps, title = record.threat.eps, "Accuracy against the attacker’s budget"
    marker = None if eps is None else (eps, f"audited: {formatting.format_distance(eps, eps)}")
    if distances := list_adversarial_distances(record):
        finite = [distance for distance in distances if math.isfinite(distance)]
        furthest = finite[int(DISTANCE_QUANTILE * len(finite))] if finite else 0
        x = _build_budget_axis(max(furthest, eps or 0), eps)
        sizes = (x.high * n / charts.CURVE_SAMPLES for n in range(charts.CURVE_SAMPLES + 1))
        curve = [(size, _compute_accuracy_at(distances, record, size).value) for size in sizes]
        line = ChartLine("Under attack", "robust", curve)
        return Chart(title, "Budget ε", x, PERCENT_AXIS, [line], marker)
    if not (points := _list_budget_points(record)):
        return None
    unit = eps or 1
    line = ChartLine("Under attack", "robust", [(p.factor * unit, p.accuracy) for p in points])
    whiskers = [(p.factor * unit, *_to_proportion(record, p).interval) for p in points]
    x = _build_budget_axis(points[-1].factor * unit, eps)
    x_title, marker = ("Budget ε", marker) if eps else ("Multiple of the budget", (1, "audited"))
    return Chart(title, x_title, x, PERCENT_AXIS, [line], marker, whiskers)


def build_budget_rows(record: AuditRecord, chart: Chart) -> list[tuple[str, Proportion]]:
    """Return the labels and accuracies of the table under the budget `chart` of `record`."""
    if distances := list_adversarial_distances(record):
        ticks = chart.x.ticks.items()
        return [(label, _compute_accuracy_at(distances, record, size)) for size, label in ticks]
    return [(point.threat, _to_proportion(record, point)) for point in _list_budget_points(record)]


def build_roc_chart(detection: DetectionRecord) -> Chart | None:
    """Chart the ROC curves of `detection`, or return None if it has none."""
    lines = []
    for name, style, roc in (
        ("Adaptive attacker", "robust", detection.adaptive),
        ("Unaware attacker (non-adaptive)", "third", detection.unaware),
    ):
        if roc:
            points = list(zip(roc.false_alarms, roc.stopped, strict=True))
            lines.append(ChartLine(f"{name}, AUC {roc.area:.2f}", style, points))
    titles = "Attacks stopped", "Clean inputs refused"
    marker = detection.false_alarms.value, "deployed"
    return Chart(*titles, PERCENT_AXIS, PERCENT_AXIS, lines, marker) if lines else None


def build_training_charts(training: TrainingRecord) -> list[Chart]:
    """Chart the validation accuracy, other validation metrics and losses of `training`."""
    metrics, losses = _group_series(training, "metrics"), _group_series(training, "losses")
    styles = METRIC_STYLES.items()
    accuracies = [ChartLine(*style, metrics.pop(name)) for name, style in styles if name in metrics]
    result = []
    for title, lines in (
        ("Validation accuracy", accuracies),
        ("Other validation metrics", _build_lines(metrics)),
        ("Training loss", _build_lines(losses)),
    ):
        if lines:
            values = [value for line in lines for _, value in line.points]
            y = PERCENT_AXIS if lines is accuracies else Axis.from_values(values, "{:.3g}".format)
            result.append(_build_epoch_chart(title, training, y, lines))
    return result


def _build_epoch_chart(
    title: str, training: TrainingRecord, y: Axis, lines: list[ChartLine]
) -> Chart:
    numbers = [epoch.number for epoch in training.epochs]
    first, last = min(numbers), max(numbers)
    step = round(charts.choose_tick_step(first, last, min_step=1))
    ticks: dict[float, str] = {n: str(n) for n in range(first + -first % step, last + 1, step)}
    margin = max(last - first, 1) / 30
    x = Axis(first - margin, last + margin, ticks)
    marker = (training.best_epoch, "kept") if training.best_epoch in numbers else None
    events: list[float] = [e.epoch for e in training.events if first <= e.epoch <= last]
    return Chart(title, "Epoch", x, y, lines, marker, events=events)


def _group_series(training: TrainingRecord, field: str) -> dict[str, list[ChartPoint]]:
    series: dict[str, list[ChartPoint]] = {}
    for epoch in training.epochs:
        for name, value in getattr(epoch, field).items():
            if value is not None:
                series.setdefault(name, []).append((epoch.number, value))
    return series


def _build_lines(series: dict[str, list[ChartPoint]]) -> list[ChartLine]:
    return list(map(ChartLine, series, cycle(LOSS_STYLES), series.values()))


def _compute_accuracy_at(distances: list[float], record: AuditRecord, size: float) -> Proportion:
    """Return the proportion of examples whose adversarial distance exceeds `size`."""
    robust_count = len(distances) - bisect_right(distances, size * (1 + 1e-9))
    return Proportion(robust_count, len(record.examples.label), record.redundancy)


def _build_budget_axis(end: float, eps: float | None) -> Axis:
    if not formatting.is_pixel_budget(eps):
        return Axis.from_values([end], "{:.3g}".format)
    levels = Axis.from_values([end * 255], lambda n: formatting.format_distance(n / 255, eps), 1)
    return Axis(0, levels.high / 255, {n / 255: label for n, label in levels.ticks.items()})
