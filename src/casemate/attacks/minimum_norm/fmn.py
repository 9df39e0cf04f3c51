"""Projected ascent in a ball that shrinks at each success and grows at each failure."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from casemate.attacks.goals import MAX_TARGET_CLASSES
from casemate.attacks.minimum_norm.base import MinimumNorm, MinimumNormState, compute_value_range
from casemate.attacks.minimum_norm.linearisation import solve_linearised
from casemate.attacks.schedules import anneal_cosine
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.runtime.rows import compute_lp_norms, normalise_examples, spread

# The first step, as a multiple of the perturbation's L2 length (in L0, of a value's range).
STEP_SIZES = {0: 10.0, 1: 1.5, 2: 1.0, torch.inf: 6.0}
FINAL_STEP_FRACTION = 0.01
FINAL_GROWTH = 0.001
# While no success is known, the radius is multiplied by a factor within these limits.
MIN_RADIUS_FACTOR, MAX_RADIUS_FACTOR = 1.05, 1.5


@register("attack", "fmn", paper="Pintor et al. 2021", cost="steps + candidates gradients")
@dataclass(frozen=True, kw_only=True)
class Fmn(MinimumNorm):
    """Fast minimum norm: ascend in a ball that shrinks on success and grows on failure.

    Args:
        steps: Number of steps.
        step_size: Initial step size, as a multiple of the perturbation's L2 norm (in L0, of a
            value's range). The default depends on the norm.
        growth: Initial fraction by which the radius changes in a step.
        candidates: Number of top wrong classes; the search starts towards the nearest.
    """

    norms: ClassVar[tuple[float, ...]] = tuple(STEP_SIZES)
    supports_feature_eps: ClassVar[bool] = True

    steps: PositiveInt = 100
    step_size: NonNegativeFloat | None = None
    growth: UnitFloat = 0.05
    candidates: PositiveInt = MAX_TARGET_CLASSES

    def minimise_norm(self, state: MinimumNormState) -> None:
        problem, ball = state.problem, state.ball
        first_step = STEP_SIZES[ball.p] if self.step_size is None else self.step_size
        guess, _ = solve_linearised(state, ball, self.candidates)
        # An L0 radius grows quickly from zero, but shrinks slowly from a bad initial guess.
        point = ball.origin if ball.p == 0 else guess
        radius = ball.compute_distance(point)
        for step, exact in state.iterate_steps(self.steps):
            slope = problem.slope(point, exact=exact)
            is_success = state.update_best(point, slope.outputs)
            change = radius * anneal_cosine(step / self.steps, self.growth, FINAL_GROWTH)
            if ball.p == 0:
                change, limit = change.floor().clamp_min(1), (MIN_RADIUS_FACTOR * radius).ceil()
                length = compute_value_range(ball)
            else:
                limit = radius - slope.loss.to(radius) / compute_lp_norms(slope.gradient, ball.dual)
                low, high = MIN_RADIUS_FACTOR * radius, MAX_RADIUS_FACTOR * radius
                limit = limit.nan_to_num().clamp(low, high)
                length = compute_lp_norms(point - ball.origin, 2)
            grown = torch.where(state.distance.isfinite(), radius + change, limit)
            shrunk = torch.minimum(radius - change, state.distance)
            radius = torch.where(is_success, shrunk, grown).clamp(float(ball.p == 0), 1e12)
            length *= first_step * anneal_cosine(step / self.steps, 1, FINAL_STEP_FRACTION)
            direction = normalise_examples(ball.mask_blocked_gradient(point, slope.gradient), 2)
            moved = point.addcmul(direction, spread(length, point))
            point = ball.replace_radius(radius).project(moved)
        state.update_best(point, problem.value(point).outputs)
