"""Base class and state of the minimum-norm attacks."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.goals import ClassGoal, Goal
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.runtime.rows import compute_lp_norms, find_true_indices, select_per_example, spread
from casemate.threats.balls import Ball, WeightedLinfBall

# A success needs this margin relative to the largest score, or another batch size could undo it.
MARGIN_TOLERANCE = 1e-5
# The final fraction of a search's steps that runs in full precision.
EXACT_STEP_FRACTION = 0.2
# Scales tried in turn on a near miss, or on a success that the deployed model does not confirm.
EXTRAPOLATION_FACTORS = (1.0, 1.005, 1.03, 1.2, 2.0, 8.0, 64.0)
LINE_SEARCH_STEPS = 4
LINE_SEARCH_BIAS = 0.05
MAX_PENALTY_WEIGHT = 1e18
EXPANSION_FACTOR = 8.0
CONVERGENCE_RATIO = 1.05


def compute_safe_margin(goal: Goal, outputs: Tensor) -> Tensor:
    """Return the margin of `goal` on `outputs`, minus a tolerance for rounding errors."""
    tolerance = MARGIN_TOLERANCE * outputs.abs().amax(1).nan_to_num(0, 0)
    return (goal.margin(outputs) - tolerance).nan_to_num(torch.inf)


class MinimumNormState:
    """The nearest success of each example or, until there is one, its point of highest margin.

    Attributes:
        ball: The problem's region. Only its norm and its box matter here.
        clean_outputs: The model's exact outputs on the clean inputs.
        distance: The distance of the nearest success, or infinity.
    """

    def __init__(self, problem: Problem, clean_outputs: Tensor) -> None:
        self.problem, self.ball = problem, problem.region_as(Ball)
        self.clean_outputs = clean_outputs
        self.point = self.ball.origin.clone()
        self.distance = torch.full_like(self.ball.radius, torch.inf)
        self._margin = compute_safe_margin(problem.goal, clean_outputs)
        self._margin_offset = torch.zeros_like(self.distance)

    def update_best(self, point: Tensor, outputs: Tensor, indices: Tensor | None = None) -> Tensor:
        """Record `point` for all examples or distinct `indices`, and return the success mask."""
        index = slice(None) if indices is None else indices
        margin = compute_safe_margin(self.problem.goal.select(index), outputs).to(point)
        margin = margin - self._margin_offset[index]
        distance = self.ball.select(index).compute_distance(point)
        is_success, nearest = margin > 0, self.distance[index]
        improves_margin = nearest.isinf() & (margin > self._margin[index])
        is_better = torch.where(is_success, distance < nearest, improves_margin)
        self.point[index] = select_per_example(is_better, point, self.point[index])
        self._margin[index] = torch.where(is_better, margin, self._margin[index])
        self.distance[index] = torch.where(is_better & is_success, distance, nearest)
        return is_success

    def get_best_or(self, default: Tensor) -> Tensor:
        return select_per_example(self.distance.isfinite(), self.point, default)

    def iterate_steps(self, steps: int) -> Iterator[tuple[int, bool]]:
        """Yield (step, is_exact) pairs, verifying bf16 successes before the first exact step."""
        first_exact = int((1 - EXACT_STEP_FRACTION) * steps)
        is_bf16 = self.problem.model.fast_path.bf16
        if is_bf16:
            # bf16 may misclassify a clean input, and the search would then converge to it.
            outputs = self.problem.value(self.ball.origin, exact=False).outputs
            margin = self.problem.goal.margin(outputs)
            self._margin_offset = margin.nan_to_num(0).clamp_min(0).to(self._margin_offset)
        for step in range(steps):
            if step == first_exact and is_bf16:
                self._margin_offset.zero_()
                self._verify_successes(find_true_indices(self.distance.isfinite()))
            yield step, step >= first_exact

    def _verify_successes(self, indices: Tensor) -> None:
        """Extrapolate the points at `indices` until the deployed model errs, or mark failure."""
        for factor in EXTRAPOLATION_FACTORS:
            if not len(indices):
                return
            subset = self.problem.select(indices)
            ball = subset.region_as(Ball)
            point = ball.clip(torch.lerp(ball.origin, self.point[indices], factor))
            margin = _compute_deployed_margin(subset, point)
            is_verified = margin > 0
            previous = margin if factor == 1 else self._margin[indices]
            self._margin[indices] = margin.where(is_verified, previous)
            self.point[indices[is_verified]] = point[is_verified]
            self.distance[indices[is_verified]] = ball.compute_distance(point)[is_verified]
            indices = indices[~is_verified]
        self.distance[indices] = torch.inf

    def finalise_points(self) -> Tensor:
        """Verify the successes, and move each to the boundary by a line search to its input."""
        self._verify_successes(torch.arange(len(self.point), device=self.point.device))
        if self.ball.p == 0:
            return self.point
        origin, has_success = self.ball.origin, self.distance.isfinite()
        near, far = torch.zeros_like(self.distance), torch.ones_like(self.distance)
        near_margin = _compute_deployed_margin(self.problem, origin)
        far_margin, best = self._margin, self.point
        for _ in range(LINE_SEARCH_STEPS):
            crossing = (near_margin / (near_margin - far_margin)).nan_to_num(0.5).clamp(0, 1)
            weight = torch.lerp(near, far, crossing + LINE_SEARCH_BIAS * (1 - crossing)).to(far)
            point = self.ball.clip(torch.lerp(origin, self.point, spread(weight, origin)))
            margin = _compute_deployed_margin(self.problem, point)
            is_nearer = has_success & (margin > 0)
            best = select_per_example(is_nearer, point, best)
            far, far_margin = weight.where(is_nearer, far), margin.where(is_nearer, far_margin)
            near, near_margin = near.where(is_nearer, weight), near_margin.where(is_nearer, margin)
        return best


def _compute_deployed_margin(problem: Problem, point: Tensor) -> Tensor:
    scores = problem.model.scores(problem.region.render(point))
    return compute_safe_margin(problem.goal, scores).to(point.dtype)


class PenaltyBisection:
    """Geometric bisection for each example's smallest `weight` that gives a success."""

    def __init__(self, initial_weight: Tensor) -> None:
        self.weight = initial_weight.clamp(1 / MAX_PENALTY_WEIGHT, MAX_PENALTY_WEIGHT)
        self._lower = torch.zeros_like(initial_weight)
        self._upper = torch.full_like(initial_weight, torch.inf)

    @property
    def is_active(self) -> Tensor:
        """Whether each example's interval has not yet converged."""
        return self._upper > CONVERGENCE_RATIO * self._lower

    def update(self, is_successful: Tensor) -> None:
        """Narrow the open intervals by `is_successful`, and select the next weights."""
        is_active = self.is_active
        self._lower = self.weight.where(is_active & ~is_successful, self._lower)
        self._upper = self.weight.where(is_active & is_successful, self._upper)
        middle = self._lower.sqrt() * self._upper.sqrt()
        lower, higher = self.weight / EXPANSION_FACTOR, self.weight * EXPANSION_FACTOR
        weight = middle.where(middle.isfinite() & (middle > 0), lower.where(is_successful, higher))
        self.weight = weight.clamp(1 / MAX_PENALTY_WEIGHT, MAX_PENALTY_WEIGHT)


class MinimumNorm(Attack):
    """A search for the nearest success in the threat's norm, regardless of its budget.

    Attributes:
        norms: The values of p that it can minimise.
    """

    minimises_distance: ClassVar[bool] = True
    norms: ClassVar[tuple[float, ...]]
    # Whether it measures and projects only through the ball, as a per-feature eps requires.
    supports_feature_eps: ClassVar[bool] = False

    @abstractmethod
    def minimise_norm(self, state: MinimumNormState) -> None:
        """Record candidates in `state`, whose problem has the margin as its loss."""

    def run(self, problem: Problem) -> Tensor:
        ball = problem.region_as(Ball)
        if isinstance(ball, WeightedLinfBall) and not self.supports_feature_eps:
            raise UnsupportedProblemError("it needs the same eps for every feature")
        if ball.p not in self.norms:
            raise UnsupportedProblemError(f"it does not search a {type(ball).__name__}")
        goal = problem.require_goal(ClassGoal)
        clean_outputs = problem.value(ball.origin).outputs
        indices = find_true_indices(~goal.reached(clean_outputs))
        if not len(indices):
            return ball.origin.clone()
        subset = problem.replace_loss("margin").select(indices)
        state = MinimumNormState(subset, clean_outputs[indices].to(ball.origin))
        self.minimise_norm(state)
        return ball.origin.index_copy(0, indices, state.finalise_points())


def compute_value_range(ball: Ball) -> Tensor:
    """Return the widest range of a value in `ball` for each example; unbounded counts as 1."""
    return compute_lp_norms((ball.high - ball.low).nan_to_num(posinf=1.0), torch.inf)
