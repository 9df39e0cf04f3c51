"""Searches for an input that fools the classifier and that every detector accepts."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Best
from casemate.attacks.goals import Goal
from casemate.attacks.problem import Problem
from casemate.attacks.query_batching import iterate_query_batches
from casemate.attacks.schedules import anneal_cosine
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.runtime.rows import compute_dot_products, flatten_examples, normalise_examples, spread
from casemate.threats.balls import LinfBall
from casemate.threats.base import ContinuousRegion

Balance = Literal["hinge", "least", "adaptive", "orthogonal"]

# How quickly the weight of a condition decays once it is met.
SHARPNESS = 4.0
WEIGHT_STEP = 0.4
MAX_LOG_WEIGHT_RANGE = 10.0
SECOND_MOMENT_DECAY = 0.95
# As a fraction of the radius.
PROBE_SIZE = 0.05
LINE_SEARCH_STEPS = 8


@dataclass(frozen=True, eq=False)
class EvadeDetectors(Goal):
    """Reach `base_goal` on the logits, and be accepted.

    The outputs are the margin of `base_goal`, then the conditions, each met at zero: the loss of
    `base_goal`, and each detector's threshold minus its score.

    Attributes:
        scale: A typical difference of logits.
        log_weights: The log weight of each condition, before met conditions are discounted.
        uses_worst_condition: Whether the most violated condition gets all the weight.
    """

    base_goal: Goal
    scale: float
    log_weights: Tensor
    uses_worst_condition: bool = False

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        model, origin = problem.model, problem.region.origin
        weights = origin.new_zeros(len(origin), 1 + model.detector_score_count)
        return cls(problem.goal.replace_loss("margin"), model.logit_scale, weights)

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        logits, scores = model.run_detectors(batch)
        goal = self.base_goal
        margins = torch.stack([goal.margin(logits), goal.loss(logits)], 1)
        return torch.cat([(margins / self.scale).asinh(), -scores], 1)

    def compute_weights(self, outputs: Tensor) -> Tensor:
        violation = -SHARPNESS * outputs[:, 1:].detach()
        urgency = SHARPNESS * violation if self.uses_worst_condition else logsigmoid(violation)
        return (self.log_weights + urgency).softmax(1)

    def loss(self, outputs: Tensor) -> Tensor:
        return compute_dot_products(self.compute_weights(outputs), outputs[:, 1:])

    def margin(self, outputs: Tensor) -> Tensor:
        return torch.minimum(outputs[:, 0], outputs[:, 2:].amin(1))

    def reached(self, outputs: Tensor) -> Tensor:
        return self.margin(outputs) > 0

    def scale_detector_weights(self, log_weight: float) -> Self:
        """Return this goal with the detectors' weights multiplied by exp(`log_weight`)."""
        weights = torch.zeros_like(self.log_weights)
        weights[:, 0] = -log_weight
        return replace(self, log_weights=weights)

    def adapt_weights(self, outputs: Tensor, rate: float) -> Self:
        """Raise the weights of unmet conditions by up to `rate`, as with Lagrange multipliers."""
        weights = self.log_weights - rate * (SHARPNESS * outputs[:, 1:]).nan_to_num().tanh()
        weights = (weights - weights.amax(1, keepdim=True)).clamp_min(-MAX_LOG_WEIGHT_RANGE)
        return replace(self, log_weights=weights)


@dataclass(frozen=True, eq=False)
class MatchReference(Goal):
    """Match the `reference` features (or logits, unless `uses_features`) of a real input."""

    reference: Tensor
    uses_features: bool

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        if self.uses_features:
            return flatten_examples(model.features(batch, exact=exact)[1])
        return model.logits(batch, exact=exact)

    def loss(self, outputs: Tensor) -> Tensor:
        return -(outputs - self.reference).square().sum(1)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.loss(outputs) == 0


@dataclass(frozen=True)
class JointAscent:
    """Steps that raise the classifier's margin and lower the detectors' scores together.

    Attributes:
        balance: How the two are weighted. `hinge` adds them, with `weight` on the detectors, and
            drops whichever is met; `least` optimises the most violated; `adaptive` learns each
            example's weights; `orthogonal` projects each gradient off the other (after Bryniarski
            et al. 2022).
        first_step: Initial step size as a fraction of the radius.
        is_variance_scaled: In an L∞ ball, shorten steps where the gradient's sign alternates, as
            Adam does. Full steps there add noise, which many detectors flag.
        lacks_gradient: For each condition, whether its gradient is estimated from queries.
        probe_count: The number of query pairs in each such estimate.
    """

    steps: int
    first_step: float
    balance: Balance = "adaptive"
    weight: float = 1.0
    momentum: float = 0.75
    is_variance_scaled: bool = True
    lacks_gradient: tuple[bool, ...] = ()
    probe_count: int = 0

    def run(self, problem: Problem, start: Tensor) -> Tensor:
        """Ascend from `start`; return the best point, or the last one on a stochastic model."""
        goal = EvadeDetectors.from_problem(problem)
        goal = replace(goal, uses_worst_condition=self.balance == "least")
        problem = problem.replace_goal(goal.scale_detector_weights(math.log(self.weight)))
        search = MarginSearch(problem)
        problem, point = search.problem, start[search.indices]
        mean, square = point.new_zeros(2, *point.shape)
        for step in search.iterate_steps(self.steps):
            outputs, gradient = self._compute_direction(problem, point)
            search.update_best(point, outputs)
            direction = normalise_examples(gradient, 2)
            mean = mean.lerp(direction, max(1 - self.momentum, 1 / (step + 1)))
            square = square.lerp(direction.square(), max(1 - SECOND_MOMENT_DECAY, 1 / (step + 1)))
            region = problem.region_as(ContinuousRegion)
            size = anneal_cosine(step / self.steps, self.first_step)
            if self.is_variance_scaled and isinstance(region, LinfBall):
                move = (mean * (square + 1e-30).rsqrt()).clamp_(-1, 1)
                point = region.project(point + move * spread(size * region.radius, move))
            else:
                point = region.ascend(point, mean, size)
            if self.balance == "adaptive":
                rate = anneal_cosine(step / self.steps, WEIGHT_STEP, WEIGHT_STEP / 4)
                goal = problem.require_goal(EvadeDetectors).adapt_weights(outputs, rate)
                problem = problem.replace_goal(goal)
            problem, point, mean, square = search.drop_successful(problem, point, mean, square)
        if problem.model.eot_samples > 1:
            return point
        if search:
            search.update_best(point, problem.value(point).outputs)
        return search.collect_points()

    def _compute_direction(self, problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
        if self.balance == "orthogonal":
            return _compute_orthogonal_direction(problem, point)
        if self.lacks_gradient and all(self.lacks_gradient):
            outputs, gradient = problem.value(point).outputs, torch.zeros_like(point)
        else:
            _, outputs, gradient = problem.slope(point)
        if any(self.lacks_gradient):
            weights = problem.require_goal(EvadeDetectors).compute_weights(outputs)
            weights = weights * outputs.new_tensor(self.lacks_gradient)
            gradient = gradient + _estimate_gradient(problem, point, weights, self.probe_count)
        return outputs, gradient


def _compute_orthogonal_direction(problem: Problem, point: Tensor) -> tuple[Tensor, Tensor]:
    goal = problem.require_goal(EvadeDetectors)
    goals = (goal.scale_detector_weights(sign * 1e4) for sign in (-1, 1))
    slopes = [problem.replace_goal(weighted).slope(point) for weighted in goals]
    model_gradient, detector_gradient = (normalise_examples(slope.gradient, 2) for slope in slopes)
    conflict = spread(compute_dot_products(model_gradient, detector_gradient).clamp_max(0), point)
    fraction = spread(goal.compute_weights(slopes[0].outputs)[:, 0], point)
    start = normalise_examples(detector_gradient - conflict * model_gradient, 2)
    end = normalise_examples(model_gradient - conflict * detector_gradient, 2)
    return slopes[0].outputs, start.lerp(end, fraction)


def _estimate_gradient(
    problem: Problem, point: Tensor, weights: Tensor, probe_count: int
) -> Tensor:
    """Estimate the gradient of the weighted conditions by finite differences in the region."""
    total = torch.zeros_like(point)
    for _, repeated in iterate_query_batches(problem, probe_count):
        region, repeats = repeated.region_as(ContinuousRegion), len(repeated) // len(problem)
        centre = torch.cat([point] * repeats)
        noise = region.direction(centre, repeated.random.normal(centre))
        forward, backward = (region.project(centre + side * PROBE_SIZE * noise) for side in (1, -1))
        changes = repeated.value(forward).outputs - repeated.value(backward).outputs
        change = compute_dot_products(weights.repeat(repeats, 1), changes[:, 1:].nan_to_num())
        offset = forward - backward
        slope = change / flatten_examples(offset).square().mean(1).clamp_min(1e-30)
        total += (offset * spread(slope, offset)).unflatten(0, (repeats, -1)).sum(0)
    return total / probe_count


def search_line_to_origin(problem: Problem, point: Tensor) -> Tensor:
    """Return the best point between the clean input and `point`; smaller changes evade better."""
    region, goal = problem.region_as(ContinuousRegion), EvadeDetectors.from_problem(problem)
    best, joint = Best(goal, point), problem.replace_goal(goal)

    def try_fraction(fraction: Tensor) -> Tensor:
        candidate = region.project(region.origin.lerp(point, spread(fraction, point)))
        outputs = joint.value(candidate).outputs
        best.offer(candidate, outputs)
        return outputs[:, 0] > 0

    near, far = point.new_zeros(len(point)), point.new_ones(len(point))
    for step in range(LINE_SEARCH_STEPS):
        try_fraction(torch.full_like(far, 1 - step / LINE_SEARCH_STEPS))
        middle = (near + far) / 2
        is_fooled = try_fraction(middle)
        near, far = near.where(is_fooled, middle), middle.where(is_fooled, far)
    return best.point
