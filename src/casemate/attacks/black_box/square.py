"""The Square attack: random search that changes one window at a time."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, ClassVar, NamedTuple, Self, cast

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.random_search import RandomSearchState, select_search_loss
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.registry import register
from casemate.runtime.constraints import UnitFloat
from casemate.runtime.rows import (
    compute_lp_norms,
    flatten_examples,
    normalise_examples,
    select_per_example,
    spread,
)
from casemate.threats.balls import Ball, L1Ball, L2Ball, LinfBall
from casemate.threats.flow import FlowRegion

BoxRegion = LinfBall | FlowRegion

# The window's area halves after these fractions of the queries.
HALVING_SCHEDULE = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
REFINE_WINDOW_FRACTION = 0.1
MAX_CHANNELS = 4
START_TILES = 5
FREED_MASS_FACTOR = 2
EXTRA_MASS_FRACTION = 0.5


@register("attack", "square", paper="Andriushchenko et al. 2020", cost="queries forward passes")
@dataclass(frozen=True, kw_only=True)
class Square(Attack):
    """Random search that resamples one window at a time, and keeps each improvement.

    Windows are squares on images, and intervals on signals and flat rows. Under a flow threat
    a window of the flow is resampled.

    Args:
        queries: Maximum number of forward passes for each example.
        window: Fraction of the input that the first window covers.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    queries: Annotated[int, Interval(ge=2)] = 5000
    window: UnitFloat = 0.8

    def run(self, problem: Problem) -> Tensor:
        region = _require_region(problem)
        state = RandomSearchState(select_search_loss(problem), region.origin)
        state.reset_loss()
        sample = sample_stripes if isinstance(region, BoxRegion) else _sample_tiled_point
        state.try_point(sample(problem))
        return _search_windows(state, self.queries - 2, self.window)

    def refine_points(self, problem: Problem, start: Tensor) -> Tensor:
        """Continue from `start` with small windows. No point returned is worse than its start."""
        region = _require_region(problem)
        start = select_per_example(region.contains(start), start, region.project(start))
        state = RandomSearchState(select_search_loss(problem), start)
        return _search_windows(state, self.queries - 1, self.window * REFINE_WINDOW_FRACTION)


class GridShape(NamedTuple):
    """The shape of an input of any rank, viewed as channels of a 2-D grid."""

    channels: int
    height: int
    width: int

    @classmethod
    def from_inputs(cls, x: Tensor) -> Self:
        *channels, height, width = 1, 1, *x.shape[1:]
        if x.ndim == 3 and height <= MAX_CHANNELS:
            return cls(height, 1, width)
        return cls(math.prod(channels), height, width)

    def compute_window_size(self, area_fraction: float, min_side: int) -> tuple[int, int]:
        """Return the most nearly square window that covers about `area_fraction` of the grid."""
        area = area_fraction * self.height * self.width
        side = max(round(math.sqrt(area)), min_side)
        if side > self.height:
            return self.height, min(max(round(area / self.height), min_side), self.width)
        if side > self.width:
            return min(max(round(area / self.width), min_side), self.height), self.width
        return side, side


def compute_area_factor(progress: float) -> float:
    """Return the window's area relative to its initial area, at `progress` from 0 to 1."""
    return 0.5 ** bisect_left(HALVING_SCHEDULE, progress)


def _require_region(problem: Problem) -> BoxRegion | L2Ball | L1Ball:
    if not isinstance(problem.region, BoxRegion | L2Ball | L1Ball):
        raise UnsupportedProblemError("it searches only L∞, L2 and L1 balls, and flows")
    return problem.region


def _search_windows(state: RandomSearchState, queries: int, initial_fraction: float) -> Tensor:
    grid = GridShape.from_inputs(state.point)
    is_box = isinstance(state.problem.region, BoxRegion)
    resample = _resample_box_window if is_box else _resample_lp_window
    for query in state.iterate_rounds(queries):
        resample(state, grid, initial_fraction * compute_area_factor(query / queries))
    return state.collect_points()


def _sample_window_indices(problem: Problem, grid: GridShape, size: tuple[int, int]) -> Tensor:
    """Return the flat indices of a random window for each example, excluding its padding."""
    batch = problem.region.batch
    draws = problem.random.integers(2**30, (2, len(batch)))
    width = grid.width if batch.lengths is None else batch.lengths.clamp_min(size[1])
    top, left = draws[0] % (grid.height - size[0] + 1), draws[1] % (width - size[1] + 1)
    return (top * grid.width + left)[:, None] + _build_window_offsets(grid, size, draws.device)


@lru_cache(maxsize=16)
def _build_window_offsets(grid: GridShape, size: tuple[int, int], device: torch.device) -> Tensor:
    cells = torch.arange(math.prod(grid), device=device).view(grid)
    return cells[:, : size[0], : size[1]].flatten().clone()


def sample_stripes(problem: Problem) -> Tensor:
    """Return the initial L∞ point for `problem`: vertical stripes of random sign."""
    region = _require_region(problem)
    grid = region.origin.reshape(len(problem), *GridShape.from_inputs(region.origin))
    signs = problem.random.sample_signs(grid[:, :, :1]).expand_as(grid)
    return region.extreme(signs.reshape(region.origin.shape))


def _resample_box_window(state: RandomSearchState, grid: GridShape, area_fraction: float) -> None:
    """Set each channel of a random window to its highest or lowest allowed values."""
    problem, count = state.problem, len(state.point)
    indices = _sample_window_indices(problem, grid, grid.compute_window_size(area_fraction, 1))
    low, high, current = (
        flatten_examples(values).gather(1, indices).view(count, grid.channels, -1)
        for values in (*cast(BoxRegion, problem.region).point_bounds, state.point)
    )
    is_high = problem.random.uniform(current[..., :1]) < 0.5
    # A sample that would change nothing is inverted, so that no query is wasted.
    is_high ^= spread(flatten_examples(torch.where(is_high, high, low) == current).all(1), is_high)
    state.try_values(indices, flatten_examples(torch.where(is_high, high, low)))


@lru_cache(maxsize=32)
def build_pattern(
    size: tuple[int, int], p: float, is_horizontal: bool, device: torch.device
) -> Tensor:
    """Return a positive and a negative peak in a flat window of `size`, with L`p` norm 1."""
    if size[0] == 1 or (is_horizontal and size[1] > 1):
        half = size[1] // 2
        peaks = [_build_peak(size[0], half, p), -_build_peak(size[0], size[1] - half, p)]
        pair = torch.cat(peaks, 1)
    else:
        half = size[0] // 2
        pair = torch.cat([_build_peak(half, size[1], p), -_build_peak(size[0] - half, size[1], p)])
    return normalise_examples(pair.view(1, -1), p)[0].to(device)


def _build_peak(height: int, width: int, p: float) -> Tensor:
    """Return a sum of concentric rectangles, steeper for L1."""
    rows, columns = ((torch.arange(n) - n // 2).abs() for n in (height, width))
    weights = torch.arange(max(height, width) // 2 + 1, 0, -1) ** (-4 / p)
    peak = weights.cumsum(0).flip(0)[torch.maximum(rows[:, None], columns)]
    return peak / torch.linalg.vector_norm(peak, p)


def _sample_tiled_point(problem: Problem) -> Tensor:
    ball = problem.region_as(Ball)
    x, grid = ball.origin, GridShape.from_inputs(ball.origin)
    size = grid.compute_window_size(1 / START_TILES**2, 1)
    row_count, column_count = -(-grid.height // size[0]), -(-grid.width // size[1])
    shape = len(x), grid.channels, row_count, 1, column_count, 1
    signs = problem.random.sample_signs(x.new_empty(shape))
    tiles = signs * build_pattern(size, ball.p, False, x.device).view(size[0], 1, size[1])
    offset = tiles.flatten(4).flatten(2, 3)[..., : grid.height, : grid.width].reshape(x.shape)
    if ball.p == 1:
        return ball.project(x + offset * spread(ball.radius, x))
    return ball.extreme(offset)


def _resample_lp_window(state: RandomSearchState, grid: GridShape, area_fraction: float) -> None:
    """Clear one window, and spend the freed budget on a pattern in another."""
    problem, ball, count = state.problem, state.problem.region_as(Ball), len(state.point)
    p, origin = ball.p, flatten_examples(ball.origin)
    size = grid.compute_window_size(area_fraction, 3 if grid.height * grid.width > 100 else 1)
    filled = _sample_window_indices(problem, grid, size)
    cleared = _sample_window_indices(problem, grid, size)
    point = flatten_examples(state.point).clone()
    clean = origin.gather(1, filled)
    old = (point.gather(1, filled) - clean).view(count * grid.channels, -1)
    point.scatter_(1, cleared, origin.gather(1, cleared)).scatter_(1, filled, clean)
    freed = (ball.radius**p - compute_lp_norms(point - origin, p) ** p).clamp_min(0)
    # Exceeding the budget makes the projection shrink all other values, pruning useless ones.
    # The excess is random: large moves explore, and small ones converge.
    excess = problem.random.uniform(freed)
    extra = EXTRA_MASS_FRACTION * excess**4 * ball.radius**p
    mass = (1 + FREED_MASS_FACTOR * excess) * freed + extra

    stacked, adjacent = (build_pattern(size, p, flag, point.device) for flag in (False, True))
    pattern = torch.where(problem.random.uniform(old[:, :1]) < 0.5, adjacent, stacked)
    signs = problem.random.sample_signs(old[:, :1])
    offset = (normalise_examples(old, p) + pattern * signs).view(count, -1)
    if p == 1:
        offset = offset**3  # The worst cases in L1 are sparse.
    values = torch.addcmul(clean, normalise_examples(offset, p), mass[:, None] ** (1 / p))
    point.scatter_(1, filled, values)
    state.try_point(ball.project(point.view_as(state.point)))
