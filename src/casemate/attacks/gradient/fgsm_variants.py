"""Variants of FGSM: random start, least likely target, iteration and momentum."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack
from casemate.attacks.goals import Misclassify, Target
from casemate.attacks.gradient.pgd import Fgsm, resolve_step_size
from casemate.attacks.problem import Problem
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.runtime.rows import normalise_examples
from casemate.threats.base import ContinuousRegion


def _select_least_likely_target(problem: Problem) -> Problem:
    """Target the class with the lowest logit, unless the goal already has a target."""
    problem.region_as(ContinuousRegion)
    if isinstance(problem.goal, Target):
        return problem
    problem.require_goal(Misclassify)
    return problem.replace_goal(Target(problem.value(problem.region.origin).outputs.argmin(1)))


@register("attack", "r-fgsm", paper="Tramèr et al. 2018", cost="1 gradient")
@dataclass(frozen=True, kw_only=True)
class RFgsm(Attack):
    """Take a random step away from the clean input, then one gradient step.

    Args:
        random_share: Fraction of the budget spent on the random step.
    """

    supports_chunking: ClassVar[bool] = True

    random_share: UnitFloat = 0.5

    def run(self, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        noise = problem.random.normal(region.origin)
        start = region.ascend(region.origin, noise, self.random_share)
        return region.ascend(start, problem.slope(start).gradient, 1 - self.random_share)


@register("attack", "step-ll", paper="Kurakin et al. 2017", cost="1 gradient")
@dataclass(frozen=True, kw_only=True)
class StepLl(Fgsm):
    """One step towards the least likely class. It uses no label, so it cannot leak one.

    Args:
        exact: Take the gradient in full precision, as for `Fgsm`.
    """

    def run(self, problem: Problem) -> Tensor:
        return super().run(_select_least_likely_target(problem))


@register("attack", "r-step-ll", paper="Tramèr et al. 2018", cost="1 gradient")
@dataclass(frozen=True, kw_only=True)
class RStepLl(RFgsm):
    """A random step, then one towards the least likely class.

    Args:
        random_share: Fraction of the budget spent on the random step.
    """

    def run(self, problem: Problem) -> Tensor:
        return super().run(_select_least_likely_target(problem))


@register("attack", "bim", paper="Kurakin et al. 2017", cost="steps gradients")
@dataclass(frozen=True, kw_only=True)
class Bim(Attack):
    """Small steepest steps from the clean input, each projected back into the threat.

    Args:
        steps: Number of steps.
        step_size: Step size as a fraction of the budget; by default 2.5 / steps.
        stop_early: Stop at the first success on an example, or else maximise the margin.
    """

    supports_chunking: ClassVar[bool] = True

    steps: PositiveInt = 10
    step_size: NonNegativeFloat | None = None
    stop_early: bool = True

    def update_direction(self, previous: Tensor, gradient: Tensor) -> Tensor:
        return gradient

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(ContinuousRegion)
        step = resolve_step_size(self.steps, self.step_size)
        search = MarginSearch(problem, stop_early=self.stop_early)
        point = search.problem.region.origin
        direction = torch.zeros_like(point)
        for _ in search.iterate_steps(self.steps):
            slope = search.problem.slope(point)
            search.update_best(point, slope.outputs)
            direction = self.update_direction(direction, slope.gradient)
            point = search.problem.region_as(ContinuousRegion).ascend(point, direction, step)
            point, direction = search.drop_successful(point, direction)
        if search:
            search.update_best(point, search.problem.value(point, exact=False).outputs)
        return search.collect_points()


@register("attack", "iter-ll", paper="Kurakin et al. 2017", cost="steps gradients")
@dataclass(frozen=True, kw_only=True)
class IterLl(Bim):
    """Small steps towards the least likely class.

    Args:
        steps: Number of steps.
        step_size: Step size as a fraction of the budget; by default 2.5 / steps.
        stop_early: Stop attacking an example once it reaches that class.
    """

    def run(self, problem: Problem) -> Tensor:
        return super().run(_select_least_likely_target(problem))


@register("attack", "mi-fgsm", paper="Dong et al. 2018", cost="steps gradients")
@dataclass(frozen=True, kw_only=True)
class MiFgsm(Bim):
    """Small steps along an accumulated gradient, which transfers better to other models.

    Args:
        steps: Number of steps.
        step_size: Step size as a fraction of the budget; by default 2.5 / steps.
        stop_early: Stop at the first success on an example, or else maximise the margin.
        momentum: Decay factor of the accumulated gradient.
    """

    momentum: NonNegativeFloat = 1.0

    def update_direction(self, previous: Tensor, gradient: Tensor) -> Tensor:
        return normalise_examples(gradient, 1).add_(previous, alpha=self.momentum)
