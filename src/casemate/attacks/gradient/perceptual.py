"""The Lagrangian perceptual attacks, which turn the bound on LPIPS into a penalty."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack
from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.models.lpips import LayerFeatures, compute_lpips_distance
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt, PositiveInt
from casemate.runtime.rows import select_per_example, spread
from casemate.threats.perceptual import PerceptualRegion

PAPER = "Laidlaw et al. 2021"
START_NOISE = 0.01
# Over one run the step size decays by this factor, and λ grows by it.
SCHEDULE_FACTOR = 10.0


@register("attack", "fast-lpa", paper=PAPER, modalities=("image",), cost="2 gradients a step")
@dataclass(frozen=True, kw_only=True)
class FastLpa(Attack):
    """Maximise the margin minus a growing penalty on the perceptual distance past the bound.

    Args:
        steps: Number of steps.
        penalty: The final penalty weight λ.
        project: Project the result onto the bound. Training omits this.
    """

    steps: PositiveInt = 10
    penalty: NonNegativeFloat = 10.0
    project: bool = True

    def run(self, problem: Problem) -> Tensor:
        return _run_in_chunks(problem, self._run_ascent)

    def _run_ascent(self, problem: Problem, point: Tensor) -> Tensor:
        region, clean = problem.region_as(PerceptualRegion), _extract_clean_features(problem)
        for step in range(self.steps):
            growth = SCHEDULE_FACTOR ** (step / self.steps)
            weight = torch.full_like(region.radius, self.penalty * growth / SCHEDULE_FACTOR)
            gradient = problem.slope(point).gradient
            point, _ = _take_penalised_step(region, clean, point, gradient, weight, 1 / growth)
        return region.project(point) if self.project else point


@register("attack", "lpa", paper=PAPER, modalities=("image",), cost="2 × rounds × steps gradients")
@dataclass(frozen=True, kw_only=True)
class Lpa(Attack):
    """Search each example for the least penalty that keeps it within the perceptual bound.

    Args:
        steps: Number of steps in each round.
        rounds: Number of rounds. After each, λ grows tenfold for examples outside the bound.
        penalty: The initial penalty weight λ.
        confidence: The margin past which only the penalty counts.
        rival: Rank of the wrong class to target, from 0 for the likeliest; by default untargeted.
    """

    steps: PositiveInt = 20
    rounds: PositiveInt = 5
    penalty: NonNegativeFloat = 0.01
    confidence: NonNegativeFloat = 1.0
    rival: NonNegativeInt | None = None

    def run(self, problem: Problem) -> Tensor:
        if self.rival is not None:
            goal = problem.require_goal(Misclassify)
            clean = problem.value(problem.region.origin).outputs
            problem = problem.replace_target(goal.rank_wrong_classes(clean, self.rival + 1)[:, -1])
        return _run_in_chunks(problem, self._run_rounds)

    def _run_rounds(self, problem: Problem, start: Tensor) -> Tensor:
        search = MarginSearch(problem)
        point = start[search.indices]
        weight = point.new_full((len(point),), self.penalty)
        for _ in search.iterate_steps(self.rounds):
            point = self._run_round(search, point, weight)
            region = search.problem.region_as(PerceptualRegion)
            weight = weight.where(region.contains(point), SCHEDULE_FACTOR * weight)
            projected = region.project(point)
            search.update_best(projected, search.problem.value(projected).outputs)
            point, weight = search.drop_successful(point, weight, force=True)
        return search.collect_points()

    def _run_round(self, search: MarginSearch, point: Tensor, weight: Tensor) -> Tensor:
        problem = search.problem
        region, clean = problem.region_as(PerceptualRegion), _extract_clean_features(problem)
        for step in range(self.steps):
            slope = problem.slope(point)
            gradient = slope.gradient * spread(slope.loss < self.confidence, point)
            size = SCHEDULE_FACTOR ** (-step / self.steps)
            moved, distance = _take_penalised_step(region, clean, point, gradient, weight, size)
            is_inside = region.is_within_safe_radius(distance)
            outputs = select_per_example(is_inside, slope.outputs, search.clean_outputs)
            search.update_best(select_per_example(is_inside, point, region.origin), outputs)
            point = moved
        return point


def _run_in_chunks(problem: Problem, search: Callable[[Problem, Tensor], Tensor]) -> Tensor:
    """Run `search` chunk by chunk, since it holds the clean features in memory throughout."""
    region, problem = problem.region_as(PerceptualRegion), problem.replace_loss("margin")
    # The distance has no gradient at the clean input.
    start = region.clip(region.origin + START_NOISE * problem.random.normal(region.origin))
    chunks = problem.model.map_chunks(len(problem), lambda i: [search(problem.select(i), start[i])])
    return chunks[0]


@torch.no_grad()
def _extract_clean_features(problem: Problem) -> LayerFeatures:
    return problem.region_as(PerceptualRegion).extract_features(problem.region.origin)


def _take_penalised_step(
    region: PerceptualRegion,
    clean_features: LayerFeatures,
    point: Tensor,
    gradient: Tensor,
    weight: Tensor,
    step_size: float,
) -> tuple[Tensor, Tensor]:
    """Step `step_size` radii up the penalised loss; return that point and `point`'s distance."""
    with torch.enable_grad():
        leaf = point.detach().requires_grad_()
        features = region.extract_features(leaf)
        distance = compute_lpips_distance(features, clean_features)
        penalty = (weight * (distance - region.radius).relu()).sum()
    if penalty.requires_grad:
        (penalty_gradient,) = torch.autograd.grad(penalty, leaf, materialize_grads=True)
        gradient = gradient - penalty_gradient.nan_to_num(0.0, 0.0, 0.0)
    with torch.no_grad():
        move = region.compute_direction(point, gradient, features)
        return region.clip(point.add(move, alpha=step_size)), distance.detach()
