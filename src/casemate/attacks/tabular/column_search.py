"""Attacks on table rows that score each column's edits, then combine the best."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.active_set import ActiveSet
from casemate.attacks.base import Attack, Best, Knowledge
from casemate.attacks.goals import MAX_TARGET_CLASSES, Misclassify
from casemate.attacks.problem import Problem
from casemate.attacks.tabular.enumeration import (
    MAX_BLOCK_ELEMENTS,
    apply_edits,
    evaluate_rows,
    search_exhaustively,
)
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeInt, PositiveInt
from casemate.runtime.rows import find_true_indices, select_per_example
from casemate.threats.tabular.add_only import AddOnlyRegion
from casemate.threats.tabular.region import CandidateEdits, TabularRegion

# An integer column with up to this many values has all of them enumerated.
MAX_ENUMERATED_LEVELS = 64


@dataclass(frozen=True, kw_only=True)
class _ColumnAttack(Attack):
    """Each step finds every column's best value, and tries the best 1, 2, 4, ... of them at once.

    One step is optimal for a model that is additive in its columns. If a step gains nothing, the
    search continues from the best of some random jumps.
    """

    steps: PositiveInt = 10
    restarts: PositiveInt = 1
    levels: Annotated[int, Interval(ge=2)] = 8
    jumps: PositiveInt = 16

    @abstractmethod
    def _compute_gains(
        self, problem: Problem, point: Tensor, loss: Tensor, edits: CandidateEdits
    ) -> tuple[Tensor, Tensor]:
        """Return the loss gain of each of `edits`, and that of reverting each column."""

    def _solve_exactly(self, problem: Problem, best: Best) -> Tensor:
        """Return the mask of examples whose worst case is known without a local search."""
        return torch.zeros_like(best.margin, dtype=torch.bool)

    def run(self, problem: Problem) -> Tensor:
        if isinstance(problem.region, AddOnlyRegion):
            problem = problem.replace_region(problem.region.to_tabular_region())
        problem = problem.replace_loss("margin")
        region, goal = problem.region_as(TabularRegion), problem.goal
        best, clean = Best(goal, region.origin), problem.value(region.origin).outputs
        best.offer(region.origin, clean)
        is_unsolved = ~self._solve_exactly(problem, best) & (region.high > region.low).any(1)
        goals = [goal]
        if isinstance(goal, Misclassify) and goal.target_classes is None:
            targets = goal.rank_wrong_classes(clean, MAX_TARGET_CLASSES)
            goals = [goal.replace_target(target) for target in targets.T]
        block = max(1, MAX_BLOCK_ELEMENTS // (region.origin.shape[1] * self.jumps))
        for run in range(max(self.restarts, len(goals))):
            targeted = problem.replace_goal(goals[run % len(goals)])
            start = region.origin if run < len(goals) else region.sample(problem.random)
            for chunk in find_true_indices(is_unsolved & (best.margin <= 0)).split(block):
                self._run_local_search(targeted, chunk, start[chunk], best)
        return best.point

    def _run_local_search(
        self, full_problem: Problem, indices: Tensor, point: Tensor, best: Best
    ) -> None:
        if not len(indices):
            return
        active = ActiveSet(full_problem.select(indices), point)
        loss = evaluate_rows(full_problem, indices, point).loss
        for _ in active.iterate_steps(self.steps):
            problem, point = active.problem, active.point
            region = problem.region_as(TabularRegion)
            edits = region.list_edits(self.levels, problem.random)
            gains, revert_gains = self._compute_gains(problem, point, loss, edits)
            rows = _combine_best_edits(region, point, edits, gains, revert_gains)
            mix, mix_loss, mix_outputs = _select_best_rows(problem, rows, point)
            rows = _sample_random_edits(problem, point, self.jumps)
            jump, jump_loss, jump_outputs = _select_best_rows(problem, rows, point)
            best.offer(mix, mix_outputs, indices)
            best.offer(jump, jump_outputs, indices)
            takes_mix = (mix_loss > loss) & (mix_loss >= jump_loss)
            active.point = select_per_example(takes_mix, mix, jump)
            loss = mix_loss.where(takes_mix, jump_loss)
            remaining = find_true_indices(best.margin[indices] <= 0)
            indices, loss = active.keep_examples(remaining, indices, loss)


@register("attack", "column-ascent", modalities=("table",), cost="1 gradient, 25 queries a step")
@dataclass(frozen=True, kw_only=True)
class ColumnAscent(_ColumnAttack):
    """Change the columns of a row that the gradient favours, several at a time.

    Args:
        steps: Number of steps in each run.
        restarts: Number of runs; at least one for each of the top nine wrong classes.
        levels: Number of candidate values for a numeric column in each step.
        jumps: Random changes tried in each step, to escape local maxima.
    """

    def _compute_gains(
        self, problem: Problem, point: Tensor, loss: Tensor, edits: CandidateEdits
    ) -> tuple[Tensor, Tensor]:
        region = problem.region_as(TabularRegion)
        gradient, totals = problem.slope(point, exact=True).gradient, region.layout.sum_by_column
        current = totals(gradient * point)[:, edits.column]
        gains = gradient[:, edits.feature_index] * edits.value - current
        return gains, totals(gradient * (region.origin - point))


@register("attack", "column-search", modalities=("table",), cost="each single change, each step")
@dataclass(frozen=True, kw_only=True)
class ColumnSearch(_ColumnAttack):
    """Try each change to a column and combine the best; try every row where there are few.

    Args:
        steps: Number of steps in each run.
        restarts: Number of runs; at least one for each of the top nine wrong classes.
        levels: Number of candidate values for a numeric column in each step.
        jumps: Random changes tried in each step, to escape local maxima.
        exhaustive: Enumerate all allowed rows of an example that has at most this many.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    jumps: int = 48
    exhaustive: NonNegativeInt = 5000

    def _solve_exactly(self, problem: Problem, best: Best) -> Tensor:
        return search_exhaustively(problem, best, MAX_ENUMERATED_LEVELS, self.exhaustive)

    def _compute_gains(
        self, problem: Problem, point: Tensor, loss: Tensor, edits: CandidateEdits
    ) -> tuple[Tensor, Tensor]:
        region = problem.region_as(TabularRegion)
        layout, gains = region.layout, torch.zeros_like(edits.value)
        revert_gains = layout.sum_by_column(torch.zeros_like(point))
        block = MAX_BLOCK_ELEMENTS // point.shape[1] + 1
        is_change = edits.is_allowed & (edits.value != point[:, edits.feature_index])
        for pairs in is_change.nonzero().split(block):
            if len(pairs):
                examples, options = pairs.unbind(1)
                rows = apply_edits(layout, edits, point[examples], examples, options)
                losses = evaluate_rows(problem, examples, rows).loss
                gains[examples, options] = losses - loss[examples]
        for pairs in region.mark_changed(point).nonzero().split(block):
            if len(pairs):
                examples, columns = pairs.unbind(1)
                is_other = layout.column_index != columns[:, None]
                rows = point[examples].where(is_other, region.origin[examples])
                losses = evaluate_rows(problem, examples, rows).loss
                revert_gains[examples, columns] = losses - loss[examples]
        return gains.nan_to_num(torch.inf), revert_gains.nan_to_num()


def _combine_best_edits(
    region: TabularRegion, point: Tensor, edits: CandidateEdits, gains: Tensor, revert_gains: Tensor
) -> Tensor:
    """Return rows with the best 1, 2, 4, ... columns edited, as (mixes, examples, width)."""
    layout, columns = region.layout, edits.column.expand_as(gains)
    gains = gains.where(edits.is_allowed, -torch.inf)
    top = revert_gains.scatter_reduce(1, columns, gains, "amax")
    # Of a column's equally good options, the last is taken.
    indices = torch.arange(gains.shape[1], device=gains.device).expand_as(gains)
    is_top = (gains == top.gather(1, columns)) & (top > revert_gains)[:, edits.column]
    indices = indices.where(is_top, -1)
    winner = torch.full_like(top, -1, dtype=torch.long).scatter_reduce_(1, columns, indices, "amax")
    is_winner = (indices >= 0) & (indices == winner.gather(1, columns))
    examples, options = is_winner.nonzero().unbind(1)
    target = region.origin.masked_fill((winner >= 0)[:, layout.column_index], 0)
    target[examples, edits.feature_index[options]] = edits.value[examples, options]
    rank = top.argsort(dim=1, descending=True, stable=True).argsort(1)
    mixes = []
    for power in range((layout.column_count - 1).bit_length() + 1):
        is_selected = (rank < 2**power) & (top > 0)
        scores = top.where(is_selected, 0) - revert_gains
        rows = layout.select_by_column(is_selected, target, point)
        mixes.append(region.limit_changes(rows, scores))
    return torch.stack(mixes)


def _sample_random_edits(problem: Problem, point: Tensor, count: int) -> Tensor:
    """Return `count` copies of `point` with a random number of columns resampled."""
    random, examples = problem.random, torch.arange(len(point), device=point.device).repeat(count)
    region, current = problem.region_as(TabularRegion).select(examples), point[examples]
    sampled = region.sample(random)
    differs = region.mark_changed(sampled, reference=current)
    keys = random.uniform(region.layout.sum_by_column(current)).where(differs, 1)
    fraction = differs.sum(1, keepdim=True).clamp_min(1) ** -random.uniform(current[:, :1])
    is_selected = keys <= torch.maximum(fraction, keys.amin(1, keepdim=True))
    rows = region.layout.select_by_column(is_selected, sampled, current)
    rows = region.limit_changes(rows, random.uniform(keys) + is_selected)
    return rows.view(count, *point.shape)


def _select_best_rows(
    problem: Problem, rows: Tensor, point: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each example's candidate in `rows` of highest loss, its loss and its outputs."""
    count, examples = len(rows), torch.arange(rows.shape[1], device=rows.device)
    loss, outputs = evaluate_rows(problem, examples.repeat(count), rows.flatten(0, 1))
    loss = loss.nan_to_num(torch.inf).view(count, -1)
    # Excluding the current point lets the search leave a local maximum.
    top = loss.where((rows != point).any(2), -torch.inf).argmax(0), examples
    return rows[top], loss[top], outputs.unflatten(0, (count, -1))[top]
