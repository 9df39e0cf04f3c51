"""Projected gradient ascent, in one step and in many."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from casemate.attacks.base import Attack, Best
from casemate.attacks.goals import Loss
from casemate.attacks.problem import Problem
from casemate.models.surrogate.smoothing import CONSTANT_SMOOTHING_FRACTION
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.threats.base import ContinuousRegion

# By default the steps add up to this many times the budget.
TOTAL_STEP_SIZE = 2.5


def resolve_step_size(steps: int, step_size: float | None) -> float:
    """Return `step_size`, or its default for `steps` steps, as a fraction of the budget."""
    return TOTAL_STEP_SIZE / steps if step_size is None else step_size


def _anneal_smoothing(problem: Problem, progress: float) -> Problem:
    """Decay the surrogate's smoothing with `progress`, to explore first and converge later."""
    smoothing = problem.model.surrogate.smoothing / CONSTANT_SMOOTHING_FRACTION
    if not smoothing:
        return problem
    return problem.replace_model(problem.model.replace_smoothing(smoothing * (1 - progress)))


@register("attack", "fgsm", paper="Goodfellow et al. 2015", cost="1 gradient")
@dataclass(frozen=True, kw_only=True)
class Fgsm(Attack):
    """One step to the edge of the threat, along the gradient at the clean input.

    Args:
        exact: Compute the gradient in full precision. bf16 flips the sign of small components,
            and no later step corrects that.
    """

    supports_chunking: ClassVar[bool] = True

    exact: bool = True

    @property
    def is_exact(self) -> bool:
        return self.exact

    def run(self, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        return region.extreme(problem.slope(region.origin, exact=self.exact).gradient)


@register("attack", "pgd", paper="Madry et al. 2018", cost="steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class Pgd(Attack):
    """Steepest steps from a random start, each projected back into the threat.

    Args:
        steps: Number of steps in each restart.
        step_size: Step size as a fraction of the budget; by default 2.5 / steps.
        restarts: Number of restarts.
        random_start: Start from a random allowed point instead of the clean input.
        loss: The loss to maximise: ce, margin or dlr.
        keep_best: Return the best iterate instead of the last, which costs one more forward pass.
    """

    supports_chunking: ClassVar[bool] = True

    steps: PositiveInt = 40
    step_size: NonNegativeFloat | None = None
    restarts: PositiveInt = 1
    random_start: bool = True
    loss: Loss = "ce"
    keep_best: bool = True

    def run(self, problem: Problem) -> Tensor:
        problem = problem.replace_loss(self.loss)
        region = problem.region_as(ContinuousRegion)
        if self.restarts == 1 and not self.keep_best:
            return self.run_ascent(problem, self._get_initial_point(problem))
        best = Best(problem.goal, region.origin)
        for _ in range(self.restarts):
            start = self._get_initial_point(problem)
            point = self.run_ascent(problem, start, best if self.keep_best else None)
            best.offer(point, problem.value(point, exact=False).outputs)
        return best.point

    def run_ascent(self, problem: Problem, point: Tensor, best: Best | None = None) -> Tensor:
        """Ascend from `point` and return the last iterate, offering the earlier ones to `best`."""
        region = problem.region_as(ContinuousRegion)
        step = resolve_step_size(self.steps, self.step_size)
        for index in range(self.steps):
            slope = _anneal_smoothing(problem, (index + 0.5) / self.steps).slope(point)
            if best is not None:
                best.offer(point, slope.outputs)
            point = region.ascend(point, slope.gradient, step)
        return point

    def _get_initial_point(self, problem: Problem) -> Tensor:
        return problem.region.sample(problem.random) if self.random_start else problem.region.origin
