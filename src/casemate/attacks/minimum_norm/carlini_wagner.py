"""Carlini and Wagner's attacks: Adam on a distance plus a weighted hinge of the margin."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.minimum_norm.base import (
    EXACT_STEP_FRACTION,
    MAX_PENALTY_WEIGHT,
    MinimumNorm,
    MinimumNormState,
    PenaltyBisection,
    compute_value_range,
)
from casemate.attacks.minimum_norm.linearisation import solve_linearised
from casemate.attacks.schedules import anneal_cosine
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import compute_lp_norms, find_true_indices, spread
from casemate.threats.balls import Ball, L2Ball
from casemate.threats.sparse import L0Ball

ADAM_BETA1, ADAM_BETA2 = 0.8, 0.99
FINAL_RATE_FRACTION = 0.01
# Lower bound on the step scale, as a fraction of the value range, so that Adam can always move.
MIN_SCALE = 1e-4

# The fraction cut from the threshold: it grows with each gain, and halves with each failure.
LINF_INITIAL_REDUCTION, LINF_MAX_REDUCTION, LINF_MIN_REDUCTION = 0.1, 0.3, 0.005
L0_INITIAL_REDUCTION = 0.5
# An example is done once a successful round reduces its distance by less than this fraction.
L2_MIN_GAIN = 0.005

PAPER = "Carlini and Wagner 2017"
COST = "rounds × steps gradients at most"


@dataclass(frozen=True, kw_only=True)
class _CarliniWagner(MinimumNorm):
    steps: PositiveInt = 200
    rounds: PositiveInt = 6
    learning_rate: NonNegativeFloat = 0.1

    def _run_round(
        self,
        state: MinimumNormState,
        box: Ball,
        is_active: Tensor,
        start: Tensor,
        weight: Tensor,
        threshold: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run Adam for the `is_active` examples; the others stay at `start`, unsuccessful.

        The penalty is the squared L2 distance, or else the sum of all changes past `threshold`.
        Returns the success mask, the last point and the last gradient.
        """
        indices = find_true_indices(is_active)
        problem, box, point = state.problem.select(indices), box.select(indices), start[indices]
        point, weight = box.clip(point), weight[indices].clamp_max(MAX_PENALTY_WEIGHT)
        limit = None if threshold is None else spread(threshold[indices], point)
        largest = compute_lp_norms(point - box.origin, torch.inf)
        scale = torch.maximum(largest, MIN_SCALE * compute_value_range(box))
        mean, square = torch.zeros_like(point), torch.zeros_like(point)
        success = torch.zeros_like(indices, dtype=torch.bool)
        for step in range(self.steps):
            # The rate decays, so the best points of a round are its last.
            is_exact = step >= int((1 - EXACT_STEP_FRACTION) * self.steps)
            loss, outputs, gradient = problem.slope(point, exact=is_exact)
            if is_exact:
                success |= state.update_best(point, outputs, indices)
            offset = point - box.origin
            slope = 2 * offset if limit is None else (offset - offset.clamp(-limit, limit)).sign_()
            slope.addcmul_(gradient, spread(weight * (loss <= 0), point), value=-1)
            mean.lerp_(slope, 1 - ADAM_BETA1)
            square.lerp_(slope.square_().clamp_max_(1e36), 1 - ADAM_BETA2)
            debias = (1 - ADAM_BETA2 ** (step + 1)) ** 0.5 / (1 - ADAM_BETA1 ** (step + 1))
            decay = anneal_cosine(step / self.steps, 1, FINAL_RATE_FRACTION)
            rate = debias * self.learning_rate * decay
            move = square.add(1e-30).rsqrt_().mul_(mean)
            point = box.clip(point.addcmul(move, spread(scale, point), value=-rate))
        return (
            torch.zeros_like(is_active).index_copy_(0, indices, success),
            start.index_copy(0, indices, point),
            torch.zeros_like(start).index_copy_(0, indices, gradient),
        )


def _estimate_linf_weight(gradient: Tensor) -> Tensor:
    """Return the weight at which the largest component of `gradient` has magnitude 1."""
    return compute_lp_norms(gradient, torch.inf).reciprocal().nan_to_num(1.0, 1.0)


@register("attack", "cw-l2", paper=PAPER, cost=COST)
@dataclass(frozen=True, kw_only=True)
class CwL2(_CarliniWagner):
    """Adam on the squared distance plus a hinge of the margin, whose weight is found by bisection.

    Args:
        steps: Number of Adam steps in each round.
        rounds: Maximum number of penalty weights to try.
        learning_rate: Initial learning rate, as a fraction of the largest change so far.
    """

    norms: ClassVar[tuple[float, ...]] = (2,)

    learning_rate: float = 0.3

    def minimise_norm(self, state: MinimumNormState) -> None:
        point, boundary = solve_linearised(state, state.ball)
        penalty = PenaltyBisection(2 * boundary.estimate_penalty_weight())
        is_active, last = penalty.is_active, torch.full_like(state.distance, torch.inf)
        for _ in range(self.rounds):
            start = state.get_best_or(point)
            success, point, _ = self._run_round(state, state.ball, is_active, start, penalty.weight)
            penalty.update(success)
            has_converged = success & (state.distance > (1 - L2_MIN_GAIN) * last)
            is_active &= penalty.is_active & ~has_converged
            if not is_active.any():
                break
            last = state.distance.clone()


@register("attack", "cw-linf", paper=PAPER, cost=COST)
@dataclass(frozen=True, kw_only=True)
class CwLinf(_CarliniWagner):
    """Adam on a hinge of the margin, penalising changes past a decreasing threshold.

    Args:
        steps: Number of Adam steps in each round.
        rounds: Maximum number of thresholds to try.
        learning_rate: Initial learning rate, as a fraction of the largest change so far.
    """

    norms: ClassVar[tuple[float, ...]] = (torch.inf,)

    steps: int = 100
    rounds: int = 20

    def minimise_norm(self, state: MinimumNormState) -> None:
        ball = state.ball
        point, boundary = solve_linearised(state, ball)
        weight = _estimate_linf_weight(boundary.normal)
        threshold = ball.compute_distance(point)
        cut = torch.full_like(threshold, LINF_INITIAL_REDUCTION)
        for _ in range(self.rounds):
            is_active, previous = cut > LINF_MIN_REDUCTION, state.distance.clone()
            if not is_active.any():
                break
            start = state.get_best_or(point)
            _, point, gradient = self._run_round(state, ball, is_active, start, weight, threshold)
            has_success = state.distance.isfinite()
            has_improved = state.distance < (1 - cut / 2) * previous
            adapted = torch.where(has_improved, 1.5 * cut, cut / 2).clamp_max(LINF_MAX_REDUCTION)
            cut = adapted.where(has_success, cut)
            weight = _estimate_linf_weight(gradient)
            threshold = torch.where(has_success, (1 - cut) * state.distance, 2 * threshold)


@register("attack", "cw-l0", paper=PAPER, cost=COST)
@dataclass(frozen=True, kw_only=True)
class CwL0(_CarliniWagner):
    """Solve the L2 problem repeatedly, each time freezing the least important pixels.

    Args:
        steps: Number of Adam steps in each round.
        rounds: Maximum number of pixel sets to try.
        learning_rate: Initial learning rate, as a fraction of the largest change so far.
    """

    norms: ClassVar[tuple[float, ...]] = (0,)

    steps: int = 50
    rounds: int = 30
    learning_rate: float = 0.2

    def minimise_norm(self, state: MinimumNormState) -> None:
        ball = state.problem.region_as(L0Ball)
        euclidean = L2Ball(ball.batch, ball.radius, ball.low, ball.high)
        point, boundary = solve_linearised(state, euclidean)
        weight, box = 4 * boundary.estimate_penalty_weight(), ball
        cut = torch.full_like(weight, L0_INITIAL_REDUCTION)
        is_active = torch.ones_like(weight, dtype=torch.bool)
        for _ in range(self.rounds):
            start = state.get_best_or(point)
            success, point, gradient = self._run_round(state, box, is_active, start, weight)
            count = state.distance
            gains = ball.to_cells(gradient * (state.point - ball.origin)).sum(1)
            scores = gains.where(ball.mark_changed(state.point), -torch.inf)
            cut = torch.where(success | count.isinf(), cut, cut / 2)
            # At a cut this small, removing even one pixel has failed twice.
            is_active &= (count > 1) & (success | (cut * count > 0.25))
            if not is_active.any():
                break
            weight = weight * torch.where(success, 2, 4)
            box = _restrict_to_top_cells(ball, scores, (count * (1 - cut)).floor().clamp_min(1))


def _restrict_to_top_cells(ball: L0Ball, scores: Tensor, count: Tensor) -> L0Ball:
    """Return the box in which only the `count` cells of highest `scores` can change."""
    best = scores.topk(int(count.max().clamp_max(scores.shape[1]))).indices
    is_top = torch.arange(best.shape[1], device=best.device) < count[:, None]
    is_free = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, is_top)[:, None]
    low, high = (
        ball.to_cells(bound).where(is_free, ball.to_cells(ball.origin)).reshape(bound.shape)
        for bound in (ball.low, ball.high)
    )
    return replace(ball, low=low, high=high)
