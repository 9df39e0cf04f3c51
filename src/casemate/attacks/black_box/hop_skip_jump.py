"""HopSkipJump: a decision-based attack that needs only the predicted labels."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.attacks.query_batching import iterate_query_batches
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import (
    compute_lp_norms,
    find_true_indices,
    normalise_examples,
    select_per_example,
    spread,
)
from casemate.threats.balls import Ball, L2Ball, LinfBall

PAPER = "Chen et al. 2020"
MAX_PROBES = 10_000
EXTRA_BISECTIONS = 7
MAX_STEP_HALVINGS = 10
PROBE_SCALE = 0.2
MOMENTUM = 0.6
# A point exactly on the boundary could change class with the rounding of another batch size.
OVERSHOOT = 1e-4


@register(
    "attack", "hop-skip-jump", paper=PAPER, cost="about ⅔ × probes × steps^1.5 forward passes"
)
@dataclass(frozen=True, kw_only=True)
class HopSkipJump(Attack):
    """Alternate bisection to the decision boundary with steps along its estimated normal.

    It minimises the L2 or L∞ distance, and returns the clean input if it finds no initial success.

    Args:
        steps: Number of iterations.
        probes: Queries for the first normal estimate. They grow with the iteration's square root.
        starts: Maximum attempts at an initial success, using noise and other inputs of the batch.
    """

    knowledge: ClassVar[Knowledge] = "labels"
    minimises_distance: ClassVar[bool] = True

    steps: PositiveInt = 50
    probes: Annotated[int, Interval(ge=2)] = 100
    starts: PositiveInt = 100

    def run(self, problem: Problem) -> Tensor:
        if not isinstance(problem.region, L2Ball | LinfBall):
            raise UnsupportedProblemError("it measures only L2 and L∞ distances")
        result = problem.region.origin.clone()
        indices, start = self._find_initial_points(problem)
        if len(indices):
            result[indices] = self._minimise_distance(problem.select(indices), start)
        return result

    def _find_initial_points(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return the indices of the correct examples with an initial success, and its point."""
        ball, random = problem.region_as(Ball), problem.random
        start, is_correct = ball.origin.clone(), ~problem.is_successful(ball.origin)
        missing = find_true_indices(is_correct)
        for attempt in range(self.starts):
            if not len(missing):
                break
            subset = ball.select(missing)
            if attempt % 2:
                guess = ball.origin[random.integers(len(start), missing.shape)]
            else:
                # Unbounded inputs have no box to sample, so the noise widens with each attempt.
                width = (1 + subset.origin.abs()) * 2.0 ** (attempt // 2 % 12)
                low = subset.low.where(subset.low.isfinite(), subset.origin - width)
                high = subset.high.where(subset.high.isfinite(), subset.origin + width)
                fraction = random.uniform(low)
                guess = torch.lerp(low, high, fraction.round() if attempt % 4 else fraction)
            start[missing] = guess = subset.clip(guess)
            missing = missing[~problem.select(missing).is_successful(guess)]
        indices = find_true_indices(is_correct.index_fill(0, missing, False))
        return indices, start[indices]

    def _minimise_distance(self, problem: Problem, start: Tensor) -> Tensor:
        ball = problem.region_as(Ball)
        best = point = _bisect_to_boundary(problem, start)
        normal = torch.zeros_like(point)
        for step in range(1, self.steps + 1):
            probes = min(int(self.probes * math.sqrt(step)), max(MAX_PROBES, self.probes))
            normal = _estimate_normal(problem, point, probes).add_(normal, alpha=MOMENTUM)
            direction = normal.sign() if ball.p == torch.inf else normalise_examples(normal, 2)
            move = direction * spread(ball.compute_distance(point) / math.sqrt(step), point)
            point = _bisect_to_boundary(problem, _search_step_size(problem, point, move))
            is_nearer = ball.compute_distance(point) < ball.compute_distance(best)
            best = select_per_example(is_nearer, point, best)
        overshot = ball.clip(best.add(best - ball.origin, alpha=OVERSHOOT))
        return select_per_example(problem.is_successful(overshot), overshot, best)


def _bisect_to_boundary(problem: Problem, adversarial: Tensor) -> Tensor:
    """Bisect for the smallest ball in which the projection of `adversarial` still succeeds."""
    ball = problem.region_as(Ball)
    low, high, best = torch.zeros_like(ball.radius), ball.compute_distance(adversarial), adversarial
    # A probe moves only 1/√d of its length across the boundary, which must be found more finely.
    for _ in range(EXTRA_BISECTIONS + math.ceil(math.log2(adversarial.shape[1:].numel()) / 2)):
        middle = (low + high) / 2
        point = ball.replace_radius(middle).project(adversarial)
        is_success = problem.is_successful(point)
        low, high = low.where(is_success, middle), middle.where(is_success, high)
        best = select_per_example(is_success, point, best)
    return best


def _estimate_normal(problem: Problem, point: Tensor, probe_count: int) -> Tensor:
    """Estimate the unit normal of the boundary at `point` from `probe_count` random probes."""
    ball = problem.region_as(Ball)
    size = PROBE_SCALE * compute_lp_norms(point - ball.origin, 2) / math.sqrt(point[0].numel())
    weighted, total = torch.zeros_like(point), torch.zeros_like(point[0])
    votes = torch.zeros_like(size)
    for chunk, repeated in iterate_query_batches(problem, probe_count):
        noise = problem.random.normal(point.new_empty(chunk.stop - chunk.start, *point.shape[1:]))
        probe = ball.clip(torch.addcmul(point, noise[:, None], spread(size, point)))
        vote = repeated.is_successful(probe.flatten(0, 1)).view(len(noise), -1).to(noise) * 2 - 1
        weighted += torch.tensordot(vote, noise, ([0], [0]))
        total, votes = total + noise.sum(0), votes + vote.sum(0)
    baseline = (votes / probe_count).where(votes.abs() < probe_count, 0)
    normal = weighted - spread(baseline, point) * total
    return normalise_examples(normal * (ball.high > ball.low), 2)


def _search_step_size(problem: Problem, point: Tensor, move: Tensor) -> Tensor:
    """Halve `move` until `point + move` succeeds, and return that point."""
    ball = problem.region_as(Ball)
    is_done = torch.zeros_like(ball.radius, dtype=torch.bool)
    for halvings in range(MAX_STEP_HALVINGS):
        trial = ball.clip(point.add(move, alpha=0.5**halvings))
        is_success = problem.is_successful(trial) & ~is_done
        point, is_done = select_per_example(is_success, trial, point), is_done | is_success
        if is_done.all():
            break
    return point
