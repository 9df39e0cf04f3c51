"""The reference's Square attack. All examples share the window of a query."""

import math
from functools import partial
from itertools import product

import torch
from torch import Tensor

from casemate.attacks.active_set import ActiveSet
from casemate.attacks.black_box.square import (
    START_TILES,
    GridShape,
    build_pattern,
    compute_area_factor,
    sample_stripes,
)
from casemate.attacks.problem import Problem
from casemate.attacks.reference.objective import run_attempts
from casemate.attacks.reference.projections import NORM_EPSILON, normalise_rows, project_l1
from casemate.runtime.rows import compute_lp_norms, find_true_indices, select_per_example, spread
from casemate.threats.balls import Ball

INITIAL_AREA_FRACTION = 0.8
# The schedule is that of this many queries, whatever the actual limit.
SCHEDULE_QUERIES = 10_000
MIN_PATTERN_SIDE = 3
L1_RADIUS_FACTOR = 1 - 1e-6

WindowSize = tuple[int, int]


def run_square(problem: Problem, queries: int) -> Tensor:
    """Run random search on the margin: one initial point, then up to `queries` candidates."""

    def run_attempt(subset: Problem) -> tuple[Tensor, Tensor]:
        point = maximise_margin(subset, queries)
        return point, subset.is_successful(point)

    return run_attempts(problem.replace_loss("margin"), [run_attempt])


def maximise_margin(problem: Problem, queries: int) -> Tensor:
    """Return the best point of up to `queries` candidates. An example stops at a margin >= 0."""
    is_linf = problem.region_as(Ball).p == torch.inf
    sample_candidate = _sample_linf_candidate if is_linf else _sample_lp_candidate
    point = sample_stripes(problem) if is_linf else _sample_tiles(problem)
    active, margin = ActiveSet(problem, point), problem.value(point).loss
    for query in range(queries):
        remaining = find_true_indices(margin < 0)
        if not len(remaining):
            break
        if len(remaining) < len(active):
            (margin,) = active.keep_examples(remaining, margin)
        size = get_window_size(point, query, is_linf)
        candidate = sample_candidate(active.problem, active.point, size)
        loss = active.problem.value(candidate).loss
        active.point = select_per_example(loss > margin, candidate, active.point)
        margin = loss.where(loss > margin, margin)
    return active.collect_points()


def get_window_size(x: Tensor, query: int, is_linf: bool) -> WindowSize:
    """Return the window's height and width for inputs `x` at index `query` of the schedule."""
    grid, min_side = GridShape.from_inputs(x), 1 if is_linf else MIN_PATTERN_SIDE
    fraction = INITIAL_AREA_FRACTION * compute_area_factor(query / SCHEDULE_QUERIES)
    if x.ndim != 4:
        # The reference takes images only. On a signal, a square would cover one sample.
        return grid.compute_window_size(fraction, min_side)
    side = max(round(math.sqrt(fraction * grid.height * grid.width)), min_side)
    side = min(side if is_linf else side | 1, grid.height, grid.width)
    return side, side


def _reshape_to_grid(x: Tensor) -> Tensor:
    return x.reshape(len(x), *GridShape.from_inputs(x))


def _sample_window(problem: Problem, grid: Tensor, size: WindowSize) -> tuple[slice, ...]:
    """Return the index of a random window of `size` in `grid`."""
    # The reference never draws the largest offset, which would exclude a table's last column.
    extra_offset = int(problem.region.origin.ndim != 4)
    vertical, horizontal = problem.random.uniform(grid.new_empty(2)).tolist()
    top = int(vertical * (grid.shape[2] - size[0] + extra_offset))
    left = int(horizontal * (grid.shape[3] - size[1] + extra_offset))
    return slice(None), slice(None), slice(top, top + size[0]), slice(left, left + size[1])


def _sample_pattern(problem: Problem, grid: Tensor, size: WindowSize) -> Tensor:
    """Return a unit pattern in a random orientation, with a sign for each example and channel."""
    transposed = bool(problem.random.uniform(grid.new_empty(1)) > 0.5)
    pattern = build_pattern(size, problem.region_as(Ball).p, transposed, grid.device)
    return pattern.view(size) * problem.random.sample_signs(grid[:, :, :1, :1])


def _sample_linf_candidate(problem: Problem, point: Tensor, size: WindowSize) -> Tensor:
    ball, grid = problem.region_as(Ball), _reshape_to_grid(point).clone()
    window = _sample_window(problem, grid, size)
    signs = problem.random.sample_signs(grid[0, :, :1, :1])
    grid[window] += 2 * spread(ball.radius, grid) * signs
    return ball.project(grid.reshape(point.shape))


def _sample_tiles(problem: Problem) -> Tensor:
    ball = problem.region_as(Ball)
    offset = torch.zeros_like(_reshape_to_grid(ball.origin))
    height, width = offset.shape[2:]
    if ball.origin.ndim == 4 and height >= START_TILES:
        side = height // START_TILES
        size, start = (side, side), height % START_TILES // 2
    else:
        size = GridShape.from_inputs(ball.origin).compute_window_size(1 / START_TILES**2, 1)
        start = 0
    for row, column in product(range(height // size[0]), range(max(width // size[1], 1))):
        top, left = start + row * size[0], start + column * size[1]
        tile = offset[:, :, top : top + size[0], left : left + size[1]]
        # The reference raises an error on a tile that crosses the border; here it is cropped.
        tile += _sample_pattern(problem, offset, size)[:, :, : tile.shape[2], : tile.shape[3]]
    return _apply_offset(ball, offset.reshape(ball.origin.shape))


def _sample_lp_candidate(problem: Problem, point: Tensor, size: WindowSize) -> Tensor:
    """Move the mass of two windows, and any unused budget, into a pattern in the first."""
    ball = problem.region_as(Ball)
    p, offset = ball.p, _reshape_to_grid(point - ball.origin)
    channel_count = offset.shape[1]
    compute_norms = partial(torch.linalg.vector_norm, ord=p, dim=(2, 3), keepdim=True)
    destination, source = (_sample_window(problem, offset, size) for _ in range(2))
    mask = torch.zeros_like(offset[:1, :1])
    mask[destination] = mask[source] = 1
    unused = spread((ball.radius**p - compute_lp_norms(offset, p) ** p).clamp_min(0), offset)
    budget = (unused / channel_count + compute_norms(offset * mask) ** p) ** (1 / p)
    values = offset[destination] / (compute_norms(offset[destination]) + NORM_EPSILON)
    values += _sample_pattern(problem, offset, size)
    offset[source] = 0
    offset[destination] = values / (compute_norms(values) + NORM_EPSILON) * budget
    if p == 1:
        # The reference exceeds the budget by this factor, and relies on the projection.
        offset[destination] *= channel_count
    return _apply_offset(ball, offset.reshape(point.shape))


def _apply_offset(ball: Ball, offset: Tensor) -> Tensor:
    if ball.p == 1:
        return project_l1(ball.replace_radius(ball.radius * L1_RADIUS_FACTOR), offset)
    return ball.clip(ball.origin + normalise_rows(offset, 2) * spread(ball.radius, offset))
