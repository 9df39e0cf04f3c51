"""Charts of the loss landscape. A map's cells are unit squares, counted from its top left."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from casemate.evaluation.measurements.landscape_result import LossLandscape, LossPlane
from casemate.reports.audit.record import AuditRecord
from casemate.reports.rendering.charts import Axis, Chart, ChartLine

GridCell = tuple[int, int]
SHADE_COUNT = 8
# Orange and purple stay apart for colour-blind readers, and further colours would not.
WRONG_CLASS_STYLES = ("third", "fourth")


@dataclass(frozen=True)
class ClassArea:
    """The cells predicted as one class, as the SVG paths of their fill (`path`) and `edge`."""

    name: str
    style: str
    path: str
    edge: str


@dataclass(frozen=True)
class PlaneMaps:
    """The loss and the predictions over one plane.

    Attributes:
        shades: A path for each of equal bands of the loss, from `lowest` to `highest`.
        limit: The outline of the inputs that the threat allows.
        has_adversarial: Whether any of those inputs is misclassified.
    """

    plane: LossPlane
    side: int
    axis: Axis
    lowest: float
    highest: float
    shades: list[str]
    areas: list[ClassArea]
    limit: str
    has_adversarial: bool


def build_plane_maps(record: AuditRecord, plane: LossPlane) -> PlaneMaps:
    """Convert the grids of `plane`, from the audit `record`, to SVG paths."""
    side, label = len(plane.loss), record.examples.label[plane.row]
    lowest, highest = min(map(min, plane.loss)), max(map(max, plane.loss))

    def quantise_loss(loss: float) -> int:
        return min(int(SHADE_COUNT * ((loss - lowest) / (highest - lowest or 1))), SHADE_COUNT - 1)

    bands = [[*map(quantise_loss, line)] for line in plane.loss]
    allowed = _find_cells(plane.allowed, bool)
    end = plane.reach * side / (side - 1)
    axis = Axis(-end, end, {-1: "−1", 0: "0", 1: "1"})
    shades = [_to_fill_path(_find_cells(bands, band.__eq__)) for band in range(SHADE_COUNT)]
    areas, limit = list(_iterate_areas(record, plane, label)), _to_outline_path(allowed)
    has_adversarial = bool(allowed - _find_cells(plane.answer, label.__eq__))
    return PlaneMaps(plane, side, axis, lowest, highest, shades, areas, limit, has_adversarial)


def build_ascent_chart(record: AuditRecord, landscape: LossLandscape) -> Chart:
    """Chart the mean loss by step in `landscape`, for broken and robust examples of `record`."""
    lines = []
    for is_robust, name, style in ((False, "the audit broke", "third"), (True, "held", "robust")):
        losses = [a.loss for a in landscape.ascents if record.examples.robust[a.row] == is_robust]
        if losses:
            means = map(fmean, zip(*losses, strict=True))
            lines.append(ChartLine(f"{len(losses)} that {name}", style, list(enumerate(means))))
    steps = len(landscape.ascents[0].loss) - 1
    x = Axis.from_values([steps], lambda step: f"{step:g}" if step else "clean", min_step=1)
    y = Axis.from_values([loss for line in lines for _, loss in line.points], "{:.3g}".format)
    return Chart("Mean loss by attack step", "Step", x, y, lines, has_legend=True)


def _iterate_areas(record: AuditRecord, plane: LossPlane, label: int) -> Iterator[ClassArea]:
    """Yield the true class, the most frequent wrong classes, and all others as one area."""
    counts = Counter(index for line in plane.answer for index in line if index != label)
    wrong_classes = (index for index, _ in counts.most_common())
    styles = {label: "clean"} | dict(zip(wrong_classes, WRONG_CLASS_STYLES, strict=False))
    parts = [
        (record.get_class_name(index) + " (true)" * (index == label), style, index.__eq__)
        for index, style in styles.items()
    ]
    for name, style, predicate in [*parts, ("other classes", "ink", lambda a: a not in styles)]:
        if cells := _find_cells(plane.answer, predicate):
            yield ClassArea(name, style, _to_fill_path(cells), _to_outline_path(cells))


def _find_cells(grid: list[list[Any]], predicate: Callable[[Any], bool]) -> set[GridCell]:
    lines = enumerate(reversed(grid))
    return {(x, y) for y, line in lines for x, value in enumerate(line) if predicate(value)}


def _to_fill_path(cells: set[GridCell]) -> str:
    return "".join(f"M{x} {y}h1v1h-1z" for x, y in sorted(cells))


def _to_outline_path(cells: set[GridCell]) -> str:
    sides = ((0, -1, "h"), (0, 1, "h"), (-1, 0, "v"), (1, 0, "v"))
    return "".join(
        f"M{x + max(right, 0)} {y + max(down, 0)}{stroke}1"
        for x, y in sorted(cells)
        for right, down, stroke in sides
        if (x + right, y + down) not in cells
    )
