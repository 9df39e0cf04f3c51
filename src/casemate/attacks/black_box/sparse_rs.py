"""Sparse-RS: random search for a few pixels, or for a patch and its position."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.active_set import MarginSearch, run_targeted_restarts
from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.random_search import RandomSearchState, select_search_loss
from casemate.attacks.black_box.square import compute_area_factor
from casemate.attacks.problem import Problem
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples, select_per_example, spread
from casemate.threats.patch import PatchRegion
from casemate.threats.sparse import L0Ball

INITIAL_CELL_FRACTION = 0.4
NEIGHBOUR_PROBABILITY = 0.3
INITIAL_WINDOW_FRACTION = 0.8
POSITION_SEARCH_FRACTION = 0.2
SHIFT_INTERVAL = 4


@register(
    "attack", "sparse-rs", paper="Croce et al. 2022", cost="queries × restarts forward passes"
)
@dataclass(frozen=True, kw_only=True)
class SparseRs(Attack):
    """Random search over pixels of extreme colour: scattered for L0, or together in a patch.

    Args:
        queries: Maximum number of forward passes for each example in each restart.
        restarts: Number of runs. The first is untargeted; each other targets one wrong class.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    queries: Annotated[int, Interval(ge=4)] = 5000
    restarts: PositiveInt = 1

    def run(self, problem: Problem) -> Tensor:
        if not isinstance(problem.region, PatchRegion) and not problem.region_as(L0Ball).max_cells:
            return problem.region.origin
        return run_targeted_restarts(select_search_loss(problem), self.restarts, self._run_restart)

    def _run_restart(self, problem: Problem, search: MarginSearch) -> None:
        state = RandomSearchState(problem, problem.region.origin)
        state.reset_loss()
        optimise = _search_patches if isinstance(problem.region, PatchRegion) else _search_cells
        # Three queries are spent on the clean input and on scoring the result.
        optimise(state, self.queries - 3)
        point = state.collect_points()
        search.update_best(point, problem.value(point).outputs)


def _search_cells(state: RandomSearchState, queries: int) -> None:
    """Replace a decreasing fraction of the changed cells with others."""
    full_region, random = state.problem.region_as(L0Ball), state.problem.random
    count, x, is_editable = full_region.max_cells, full_region.origin, full_region.is_editable
    channels, cells = full_region.to_cells(x).shape[1:]
    free = is_editable.to(torch.uint8).argsort(dim=1, descending=True)
    free_count = is_editable.sum(1, keepdim=True).clamp_min(1)
    best_cells = free.new_zeros(len(x), count)
    best_pattern = x.new_zeros(len(x), channels, count)
    for query in state.iterate_rounds(queries):
        ball, active = state.problem.region_as(L0Ball), state.indices
        indices, pattern = best_cells[active], best_pattern[active]
        decay = compute_area_factor(query / queries) ** 0.5
        fraction = INITIAL_CELL_FRACTION * decay if query else 1
        slots = random.uniform(pattern[:, 0]).topk(max(1, round(fraction * count))).indices
        sampled = free[active[:, None], random.integers(2**30, slots.shape) % free_count[active]]
        if query and x.ndim == 4:
            # Effective changes tend to be adjacent, and a pixel may need another colour.
            down, right = random.integers(3, (2, *slots.shape)) - 1
            near = indices.gather(1, random.integers(count, slots.shape))
            near += down * x.shape[3] + right
            is_near = random.uniform(slots.to(x)) < NEIGHBOUR_PROBABILITY
            sampled = near.clamp(0, cells - 1).where(is_near, sampled)
        low, high, clean = (
            ball.to_cells(values).take_along_dim(sampled[:, None], 2)
            for values in (ball.low, ball.high, ball.origin)
        )
        # The farther bound of a value is more likely to change the prediction.
        is_high = torch.lerp(low, high, random.uniform(clean)) > clean
        indices.scatter_(1, slots, sampled)
        pattern.scatter_(2, slots[:, None].expand_as(is_high), is_high.to(x))
        is_kept = state.try_point(ball.set_cells(indices, pattern))
        best_cells[active] = select_per_example(is_kept, indices, best_cells[active])
        best_pattern[active] = select_per_example(is_kept, pattern, best_pattern[active])


def _search_patches(state: RandomSearchState, queries: int) -> None:
    """Search positions with plain patches, then alternate window resampling and shifts."""
    full_region, random = state.problem.region_as(PatchRegion), state.problem.random
    best_position = full_region.sample_position(random)
    best_pattern = full_region.build_grey_pattern()
    position_queries = max(1, round(POSITION_SEARCH_FRACTION * queries))
    for query in state.iterate_rounds(queries):
        region, active = state.problem.region_as(PatchRegion), state.indices
        position, pattern = best_position[active], best_pattern[active]
        progress = (query - position_queries) / queries
        if query < position_queries:
            position = region.sample_position(random)
            pattern = (random.uniform(pattern[..., :1, :1]) < 0.5).to(pattern).expand_as(pattern)
            pattern = _resample_window(state, pattern, 0.5)
        elif query % SHIFT_INTERVAL == 0:
            position, pattern = _shift_patch(state, position, pattern)
        else:
            area = INITIAL_WINDOW_FRACTION * compute_area_factor(progress) ** 0.75
            pattern = _resample_window(state, pattern, area)
        is_kept = state.try_point(region.paste_patch(position, pattern))
        best_position[active] = select_per_example(is_kept, position, best_position[active])
        best_pattern[active] = select_per_example(is_kept, pattern, best_pattern[active])


def _resample_window(state: RandomSearchState, pattern: Tensor, area_fraction: float) -> Tensor:
    """Set a random window that covers about `area_fraction` of `pattern` to an extreme colour."""
    random, inside = state.problem.random, []
    for side in pattern.shape[2:]:
        length = max(1, round(side * area_fraction**0.5))
        start = random.integers(side - length + 1, (len(pattern), 1, 1))
        offsets = torch.arange(side, device=pattern.device) - start
        inside.append((offsets >= 0) & (offsets < length))
    window = inside[0][..., None] & inside[1][..., None, :]
    is_high = random.uniform(pattern[..., :1, :1]) < 0.5
    is_unchanged = flatten_examples(is_high.to(pattern).where(window, pattern) == pattern).all(1)
    is_high ^= spread(is_unchanged, is_high)
    return is_high.to(pattern).where(window, pattern)


def _shift_patch(
    state: RandomSearchState, position: Tensor, pattern: Tensor
) -> tuple[Tensor, Tensor]:
    """Shift the patch by up to one pixel; its pattern either moves with it or stays fixed."""
    region, random = state.problem.region_as(PatchRegion), state.problem.random
    moved = region.clamp_position(position + random.integers(3, position.shape) - 1)
    slide = (moved - position) * random.integers(2, (len(position), 1))
    for axis, side in enumerate(region.size):
        source = (torch.arange(side, device=slide.device) + slide[:, axis, None]).clamp(0, side - 1)
        index = source[:, None, None] if axis else source[:, None, :, None]
        pattern = pattern.take_along_dim(index, 2 + axis)
    return moved, pattern
