"""The (example, target class) pairs of a search, and PGD runs on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.attacks.problem import Problem
from casemate.evaluation.attack_state import AttackState
from casemate.runtime.device import copy_to_host, move_to_device
from casemate.runtime.rows import find_group_argmax, find_true_indices, select_per_example, spread
from casemate.threats.balls import Ball

# A pair is steep if its first steps gain more than this multiple of the median.
STEEP_GAIN_RATIO = 10.0
# This fraction of an example's target classes is chosen by sensitivity, and the rest by margin.
SENSITIVE_TARGET_FRACTION = 0.25

# Rows are attacked in blocks of about this many input values: on a CPU, the cache size.
CPU_BLOCK_VALUES, STATIC_BLOCK_VALUES = 2**19, 2**26
MIN_BLOCK_SIZE = 16


def compute_block_size(problem: Problem) -> int:
    """Return how many rows of `problem` one PGD run should hold."""
    values = STATIC_BLOCK_VALUES if problem.model.chunker.has_static_shapes else CPU_BLOCK_VALUES
    return max(MIN_BLOCK_SIZE, 2 ** int(math.log2(values / problem.region.origin[0].numel())))


def compute_steepness(gains: Tensor, quantile: float = 0.5) -> Tensor:
    """Return how many times each of `gains` exceeds a multiple of this `quantile`, at least 1."""
    gains = gains.nan_to_num(0.0, 0.0, 0.0)
    if not (gains > 0).any():
        return torch.ones_like(gains)
    return (gains / (STEEP_GAIN_RATIO * gains[gains > 0].quantile(quantile))).clamp_min(1)


class PairRun(NamedTuple):
    """One PGD run on each of `pairs`, credited to `stage`.

    Attributes:
        resampled_fraction: The run starts at the example's best point, with this fraction of the
            coordinates resampled. If None, it starts at a random point.
    """

    stage: str
    pairs: Tensor
    pgd: AnnealedPgd
    resampled_fraction: float | None = None


class TargetPairs:
    """Pairs each active example of `state` with up to `target_count` wrong classes.

    Args:
        problem: That of `state`, with a calibrated model.
        can_stack: Whether runs with different smoothing may share model calls.

    Attributes:
        example_indices, target_classes: The two parts of each pair.
        margins: The highest margin so far of each pair's target logit over its label's, scaled
            down where the pair's logits are unusually steep.
        clean_pair_margins: The same margin at the clean input.
        movement: How far the attacks before this table changed each pair's margin.
        clean_margins: The margin of each example of `state` at its clean input.
        rounding_error: The largest error of the fast path in a margin.
    """

    def __init__(
        self, state: AttackState, problem: Problem, target_count: int, *, can_stack: bool
    ) -> None:
        self.state, self.problem, self._can_stack = state, problem, can_stack
        indices = state.active_indices
        subset = problem.select(indices)
        outputs = subset.evaluate_stacked([subset.region.origin, state.best_point[indices]]).outputs
        (clean, attacked), labels = copy_to_host(outputs, subset.require_goal(Misclassify).classes)
        goal = Misclassify(labels)
        self.clean_margins = torch.zeros_like(state.best_margin)
        self.clean_margins[indices] = goal.margin(clean).float()
        # The state's margins came from the fast path, at the same points.
        error = goal.margin(attacked) - state.best_margin[indices]
        self.rounding_error = float(error.abs().nan_to_num().max())
        clean, attacked = (z - z.gather(1, labels[:, None]) for z in (clean, attacked))
        margins, movement = torch.maximum(clean, attacked), (attacked - clean).abs()
        targets = _select_targets(goal, margins, movement, target_count)
        self.example_indices = indices.repeat(targets.shape[1])
        self.target_classes = targets.T.flatten()
        self.margins, self.clean_pair_margins, self.movement = (
            values.gather(1, targets).T.flatten().float() for values in (margins, clean, movement)
        )
        self._scales = torch.ones_like(self.margins)

    def rank_by_margin(self) -> Tensor:
        """Return the pairs of active examples, highest margin first."""
        pairs = find_true_indices(self.state.is_active[self.example_indices])
        return pairs[self.margins[pairs].argsort(descending=True, stable=True)]

    def keep_best_per_example(self, ranked: Tensor) -> Tensor:
        """Return the pair of highest margin of each example in `ranked`, in the same order."""
        best = find_group_argmax(self.example_indices[ranked], self.margins[ranked])
        return ranked[best.sort().values]

    def scale_steep_pairs(self, initial_margins: Tensor) -> None:
        """Rank a steep pair by its gain: it can be nearest to breaking with the lowest margin."""
        self._scales = compute_steepness(self.margins - initial_margins)
        self.margins /= self._scales

    def attack(self, runs: Sequence[PairRun]) -> list[Tensor]:
        """Make `runs` of equal length. Return each one's margins, NaN where it was not needed."""
        if self._can_stack or len(runs) == 1:
            return self._attack_stacked(runs)
        return [margins for run in runs for margins in self._attack_stacked([run])]

    def _attack_stacked(self, runs: Sequence[PairRun]) -> list[Tensor]:
        """Attack in blocks, dropping the rows of each example that breaks."""
        state, counts = self.state, [len(run.pairs) for run in runs]
        pairs, pgd = (
            torch.cat([r.pairs for r in runs]),
            AnnealedPgd.stack([r.pgd for r in runs], counts),
        )
        run_indices = torch.repeat_interleave(pairs.new_tensor(counts))
        fractions = [
            math.nan if r.resampled_fraction is None else r.resampled_fraction for r in runs
        ]
        row_fractions = self.margins.new_tensor(fractions)[run_indices]
        results = torch.full_like(row_fractions, torch.nan)
        rows, size = torch.arange(len(pairs), device="cpu"), compute_block_size(self.problem)
        while len(rows := rows[state.is_active[self.example_indices[pairs[rows]]]]):
            block, rows = rows[:size], rows[size:]
            indices = self.example_indices[pairs[block]]
            targets = move_to_device(self.target_classes[pairs[block]], state.best_point.device)
            problem = self.problem.select(indices).replace_target(targets)
            start = self._sample_starts(problem, indices, row_fractions[block])
            best, losses = pgd.select(block).run(problem, start)
            margins, losses = copy_to_host(best.margin, losses)
            results[block] = losses / self._scales[pairs[block]]
            self.margins.scatter_reduce_(0, pairs[block], results[block], "amax")
            # A float32 run from the best point replaces its margin, which bf16 may have raised.
            state.discard_margins(indices[(row_fractions[block] == 0) & pgd.exact])
            for stage in dict.fromkeys(run.stage for run in runs):
                is_in_stage = block.new_tensor([r.stage == stage for r in runs], dtype=torch.bool)
                if len(part := find_true_indices(is_in_stage[run_indices[block]])):
                    state.record_candidates(stage, indices[part], best.point[part], margins[part])
        return list(results.split(counts))

    def _sample_starts(self, problem: Problem, indices: Tensor, fractions: Tensor) -> Tensor:
        ball, random = problem.region_as(Ball), problem.random
        start = ball.sample(random)
        if fractions.isnan().all():
            return start
        fractions, best_point = (
            move_to_device(fractions, start.device),
            self.state.best_point[indices],
        )
        vertex = ball.ascend(ball.origin, random.normal(start), 1)
        is_resampled = random.uniform(start) < spread(fractions, start)
        resampled = ball.project(torch.where(is_resampled, vertex, best_point))
        return select_per_example(fractions.isnan(), start, resampled)


def _select_targets(goal: Misclassify, margins: Tensor, movement: Tensor, count: int) -> Tensor:
    """Return `count` wrong classes for each example: the nearest, then the most sensitive.

    A class with a low but steep logit moves far even when the attack targets another class.
    """
    sensitive_count = int(SENSITIVE_TARGET_FRACTION * count)
    if count >= margins.shape[1] - 1 or not sensitive_count:
        return goal.rank_wrong_classes(margins, count)
    nearest = goal.rank_wrong_classes(margins, count - sensitive_count)
    movement = movement.nan_to_num(0.0, 0.0, 0.0)
    sensitivity = torch.maximum(movement, movement.square().mean(0).sqrt())
    scores = (sensitivity / -margins).nan_to_num(0.0).abs().scatter(1, nearest, -1.0)
    return torch.cat([nearest, goal.rank_wrong_classes(scores, sensitive_count)], 1)
