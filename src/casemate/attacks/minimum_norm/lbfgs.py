"""The L-BFGS attack, with an independent quasi-Newton search for each example of a batch."""

from collections import deque
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import softplus

from casemate.attacks.minimum_norm.base import MinimumNorm, MinimumNormState, PenaltyBisection
from casemate.attacks.minimum_norm.linearisation import solve_linearised
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import (
    compute_dot_products,
    compute_lp_norms,
    find_true_indices,
    select_per_example,
    spread,
)
from casemate.threats.balls import Ball

HISTORY_SIZE = 5
SUFFICIENT_DECREASE = 1e-4
BACKTRACK_FACTOR = 0.3
# A round ends once every example's step is below this fraction of its perturbation.
CONVERGENCE_TOLERANCE = 1e-3

_Curvature = tuple[Tensor, Tensor, Tensor]
"""A move, the change in gradient across it, and 1 / their product (0 to ignore the pair)."""


@register("attack", "lbfgs", paper="Szegedy et al. 2014", cost="rounds × steps gradients at most")
@dataclass(frozen=True, kw_only=True)
class Lbfgs(MinimumNorm):
    """L-BFGS on the squared distance plus a cross-entropy, whose weight is found by bisection.

    Args:
        steps: Maximum number of gradients in each round.
        rounds: Maximum number of penalty weights to try.
    """

    norms: ClassVar[tuple[float, ...]] = (2,)
    is_exact = True

    steps: PositiveInt = 30
    rounds: PositiveInt = 10

    def minimise_norm(self, state: MinimumNormState) -> None:
        point, boundary = solve_linearised(state, state.ball)
        # On the boundary the cross-entropy has half the slope of the margin.
        penalty = PenaltyBisection(4 * boundary.estimate_penalty_weight())
        for _ in range(self.rounds):
            indices = find_true_indices(penalty.is_active)
            if not len(indices):
                break
            success = torch.zeros_like(penalty.is_active)
            start, weight = state.get_best_or(point)[indices], penalty.weight[indices]
            point[indices], success[indices] = self._run_round(state, indices, start, weight)
            penalty.update(success)

    def _run_round(
        self, state: MinimumNormState, indices: Tensor, point: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the minimum and its success mask, with backtracking for each example."""
        problem = state.problem.replace_loss("ce").select(indices)
        ball = problem.region_as(Ball)

        def evaluate_objective(point: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            odds, outputs, gradient = problem.slope(point, exact=True)
            offset, odds = point - ball.origin, odds.to(point)
            loss_scale = spread(weight * (-odds).sigmoid(), point)
            value = compute_dot_products(offset, offset) + weight * softplus(-odds)
            is_success = state.update_best(point, outputs, indices)
            return value, 2 * offset - loss_scale * gradient, is_success

        value, gradient, success = evaluate_objective(point)
        history: deque[_Curvature] = deque(maxlen=HISTORY_SIZE)
        # The inverse curvature of the distance alone.
        scale, step = torch.full_like(value, 0.5), torch.ones_like(value)
        for _ in range(self.steps - 1):
            is_free = ball.mask_blocked_gradient(point, -gradient).sign_().abs_()
            direction = _apply_inverse_hessian(gradient * is_free, history, scale).mul_(is_free)
            trial = ball.clip(point.addcmul(direction, spread(step, point), value=-1))
            move = trial - point
            distance = ball.compute_distance(point)
            if (compute_lp_norms(move, 2) <= CONVERGENCE_TOLERANCE * distance).all():
                break
            new_value, new_gradient, new_success = evaluate_objective(trial)
            change = (new_gradient - gradient).mul_(is_free)
            product = compute_dot_products(move, change)
            threshold = 1e-6 * compute_lp_norms(move, 2) * compute_lp_norms(change, 2) + 1e-30
            is_convex = product > threshold
            history.append((move, change, product.reciprocal().where(is_convex, 0)))
            scale = (product / compute_dot_products(change, change)).where(is_convex, scale)
            decrease = SUFFICIENT_DECREASE * compute_dot_products(gradient, move).clamp_max(0)
            is_kept = new_value <= value + decrease
            point = select_per_example(is_kept, trial, point)
            gradient = select_per_example(is_kept, new_gradient, gradient)
            value, success = new_value.where(is_kept, value), new_success.where(is_kept, success)
            step = (step / BACKTRACK_FACTOR).clamp_max(1).where(is_kept, BACKTRACK_FACTOR * step)
        return point, success


def _apply_inverse_hessian(gradient: Tensor, history: deque[_Curvature], scale: Tensor) -> Tensor:
    """Multiply `gradient` in place by the inverse Hessian that `history` implies."""
    alphas = []
    for move, change, inverse in reversed(history):
        alphas.append(inverse * compute_dot_products(move, gradient))
        gradient.addcmul_(change, spread(alphas[-1], change), value=-1)
    gradient.mul_(spread(scale, gradient))
    for (move, change, inverse), alpha in zip(history, reversed(alphas), strict=True):
        beta = inverse * compute_dot_products(change, gradient)
        gradient.addcmul_(move, spread(alpha - beta, move))
    return gradient
