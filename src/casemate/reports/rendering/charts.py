"""The data and geometry of charts. Positions are percentages of the plot, from its top left."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

ChartPoint = tuple[float, float]
MAX_TICK_STEPS = 5
MAX_DOTS = 30
MIN_TICK_STEP = 1e-100
CURVE_SAMPLES = 400


@dataclass(frozen=True)
class Axis:
    """A linear axis from `low` to `high`, with a label for each value in `ticks`."""

    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def from_values(
        cls, values: Sequence[float], format_label: Callable[[float], str], min_step: float = 0
    ) -> "Axis":
        """Build an axis with round limits that covers `values` and zero."""
        low, high = min(0, *values), max(0, *values)
        step = choose_tick_step(low, high, min_step)
        first = math.floor(low / step)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        ticks = {n * step: format_label(n * step) for n in range(first, last + 1)}
        return cls(first * step, last * step, ticks)

    def to_percent(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


PERCENT_AXIS = Axis(0, 1, {n / 4: f"{n / 4:.0%}" for n in range(5)})


@dataclass(frozen=True)
class ChartLine:
    """A named series of points. `style` is its CSS class."""

    name: str
    style: str
    points: list[ChartPoint]

    @property
    def dots(self) -> list[ChartPoint]:
        return self.points if len(self.points) <= MAX_DOTS else []


@dataclass(frozen=True)
class Chart:
    """A line chart. `marker` labels one x value, and a whisker is (x, lowest y, highest y).

    A single line of robust accuracy gets no title or legend, unless `has_legend` is set.
    """

    title: str
    x_title: str
    x: Axis
    y: Axis
    lines: list[ChartLine]
    marker: tuple[float, str] | None = None
    whiskers: list[tuple[float, float, float]] = field(default_factory=list)
    events: list[float] = field(default_factory=list)
    has_legend: bool = False

    def to_y_percent(self, value: float) -> float:
        return round(100 - self.y.to_percent(value), 2)

    def format_points(self, line: ChartLine) -> str:
        return " ".join(f"{self.x.to_percent(x)},{self.to_y_percent(y)}" for x, y in line.points)


def choose_tick_step(low: float, high: float, min_step: float) -> float:
    """Return a round step >= `min_step` that divides `low` to `high` into a few ticks."""
    rough = max((high - low) / MAX_TICK_STEPS, min_step)
    rough = rough if rough > MIN_TICK_STEP else 1
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * n for n in (1, 2, 5, 10) if power * n >= rough * (1 - 1e-9))
