"""Evasion of a malware detector by adding binary features, guided by its gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack, Best
from casemate.attacks.problem import Problem
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.threats.tabular.add_only import AddOnlyRegion

# The steps of a relaxed run add up to this, which leaves about e⁻³ of its random start.
TOTAL_STEP_SIZE = 3.0


@register(
    "attack",
    "add-only",
    paper="after Grosse et al. 2017",
    modalities=("table",),
    cost="restarts × the budget, in gradients",
)
@dataclass(frozen=True, kw_only=True)
class AddFeatures(Attack):
    """Turn on the allowed feature with the largest gradient, and repeat; optimal if linear.

    Args:
        restarts: Number of runs. Each after the first starts from a random subset of the best
            additions so far, plus one random addition.
        keep_best: Stop at the first success. Training turns this off to spend the full budget.
    """

    restarts: PositiveInt = 1
    keep_best: bool = True

    def run(self, problem: Problem) -> Tensor:
        problem = problem.replace_loss("margin")
        region = problem.region_as(AddOnlyRegion)
        steps = min(region.count, region.origin.shape[1])
        if self.restarts == 1 and not self.keep_best:
            point = region.origin
            for _ in range(steps):
                point = _add_best_feature(region, point, problem.slope(point).gradient)
            return point
        search = MarginSearch(problem, stop_early=self.keep_best)
        for restart in search.iterate_steps(self.restarts):
            point = _sample_restart_point(search) if restart else search.problem.region.origin
            for _ in search.iterate_steps(steps + 1):
                slope = search.problem.slope(point, exact=True)
                search.update_best(point, slope.outputs)
                region = search.problem.region_as(AddOnlyRegion)
                (point,) = search.drop_successful(_add_best_feature(region, point, slope.gradient))
        return search.collect_points()


@register(
    "attack",
    "add-only-relaxed",
    paper="after Al-Dujaili et al. 2018",
    modalities=("table",),
    cost="steps × restarts gradients and queries",
)
@dataclass(frozen=True, kw_only=True)
class AddRelaxed(Attack):
    """Relax the features to [0, 1], follow the gradient there, and round to the largest.

    Training against `add-only` can mask the gradient at binary rows, so that it does not predict
    the effect of a full step. Gradients between binary rows are harder to mask.

    Args:
        steps: Frank-Wolfe steps in each restart.
        restarts: Number of random starts.
    """

    steps: PositiveInt = 20
    restarts: PositiveInt = 1

    def run(self, problem: Problem) -> Tensor:
        problem = problem.replace_loss("margin")
        region = problem.region_as(AddOnlyRegion)
        relaxed, best = region.to_tabular_region(), Best(problem.goal, region.origin)
        best.offer(region.origin, problem.value(region.origin).outputs)
        for _ in range(self.restarts):
            point = torch.lerp(region.origin, region.sample(problem.random), 0.5)
            for _ in range(self.steps):
                vertex = relaxed.extreme(problem.slope(point).gradient)
                point = torch.lerp(point, vertex, min(1, TOTAL_STEP_SIZE / self.steps))
                rounded = relaxed.extreme(point - region.origin)
                best.offer(rounded, problem.value(rounded).outputs)
            # Rounding spends unused budget on residues of the start, so the vertex may be better.
            best.offer(vertex, problem.value(vertex).outputs)
        return best.point


def _add_best_feature(region: AddOnlyRegion, point: Tensor, gains: Tensor) -> Tensor:
    """Add the available feature of highest positive `gains` to each row of `point`."""
    gain, index = gains.where(region.mark_available(point), 0).max(1, keepdim=True)
    return point.scatter(1, index, point.gather(1, index).masked_fill_(gain > 0, 1))


def _sample_restart_point(search: MarginSearch) -> Tensor:
    region, random = search.problem.region_as(AddOnlyRegion), search.problem.random
    best = search.point
    is_kept = random.uniform(best) < random.uniform(best[:, :1])
    start = torch.where(is_kept, best, region.origin)
    return _add_best_feature(region, start, random.uniform(best))
