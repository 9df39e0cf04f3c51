"""A comparison as one self-contained HTML file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from casemate.reports.comparison import text
from casemate.reports.comparison.record import CLEAN, ComparisonRecord
from casemate.reports.comparison.statistics import compute_differences, find_dominated
from casemate.reports.proportion import Proportion
from casemate.reports.rendering.charts import Axis, Chart, ChartLine, ChartPoint
from casemate.reports.rendering.pages import render_template

# Dots closer than this, in percentages of the plot, would print their numbers over each other.
LABEL_WIDTH, LABEL_HEIGHT = 5, 6


@dataclass(frozen=True)
class ScatterPoint:
    """One model in a trade-off plot. `number` is its row number in the table."""

    number: int
    name: str
    clean: Proportion
    robust: Proportion
    reliable: bool


@dataclass(frozen=True)
class TradeOffPlot:
    """Robust against clean accuracy. The chart's line is the Pareto front of the reliable dots."""

    chart: Chart
    dots: list[ScatterPoint]
    labels: dict[ChartPoint, list[int]]


def render_comparison(record: ComparisonRecord) -> str:
    """Render comparison.html for `record`."""
    differences = compute_differences(record)
    extent = max((abs(end) for d in differences for end in d.interval), default=1)
    plots = [_build_trade_off_plot(record, column) for column in record.columns[1:]]
    return render_template(
        "comparison.html",
        record=record,
        text=text,
        flagged=[row for row in record.rows if text.merge_findings(row)],
        differences=differences,
        dominated=find_dominated(differences),
        difference_axis=Axis(-extent, extent, {}),
        plots=[plot for plot in plots if plot],
    )


def _build_trade_off_plot(record: ComparisonRecord, column: str) -> TradeOffPlot | None:
    dots = [
        ScatterPoint(number, row.name, clean, robust, row.is_reliable(column))
        for number, row in enumerate(record.rows, start=1)
        if (clean := record.compute_accuracy(row, CLEAN))
        and (robust := record.compute_accuracy(row, column))
    ]
    if not dots:
        return None
    x = _build_interval_axis([dot.clean for dot in dots])
    y = _build_interval_axis([dot.robust for dot in dots])
    front = find_pareto_front([(dot.clean.value, dot.robust.value) for dot in dots if dot.reliable])
    title = text.format_heading(column)
    chart = Chart(title, "Clean accuracy", x, y, [ChartLine("Best trade-offs", "clean", front)])
    labels: dict[ChartPoint, list[int]] = {}
    for dot in dots:
        left, top = x.to_percent(dot.clean.value), chart.to_y_percent(dot.robust.value)
        near = (p for p in labels if abs(p[0] - left) < LABEL_WIDTH)
        near = (p for p in near if abs(p[1] - top) < LABEL_HEIGHT)
        labels.setdefault(next(near, (left, top)), []).append(dot.number)
    return TradeOffPlot(chart, dots, labels)


def find_pareto_front(points: Sequence[ChartPoint]) -> list[ChartPoint]:
    """Return the `points` that no other exceeds in both coordinates, by descending x."""
    front: list[ChartPoint] = []
    for point in sorted(points, reverse=True):
        if not front or point[1] > front[-1][1]:
            front.append(point)
    return front


def _build_interval_axis(proportions: Sequence[Proportion]) -> Axis:
    """Build an axis that covers every interval. It need not include zero."""
    low, high = min(s.interval[0] for s in proportions), max(s.interval[1] for s in proportions)
    step = next(step for step in (1, 2, 5, 10, 20) if 100 * (high - low) <= 5 * step)
    first, last = math.floor(100 * low / step), math.ceil(100 * high / step)
    ticks = {n * step / 100: f"{n * step}%" for n in range(first, last + 1)}
    return Axis(min(ticks), max(ticks), ticks)
