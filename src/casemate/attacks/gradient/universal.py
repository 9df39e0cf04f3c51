"""Universal attacks: one perturbation that is fitted on some inputs and applied to any."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.problem import Problem
from casemate.attacks.schedules import anneal_cosine
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import normalise_examples, spread
from casemate.threats.balls import Ball, WeightedLinfBall
from casemate.threats.patch import PatchRegion

COST = "steps × batch_size gradients in all"
MOMENTUM = 0.8
# By the last step, an example's weight decays with this power of its negative margin.
FINAL_WEIGHT_EXPONENT = 4


@dataclass(frozen=True, eq=False)
class FixedPerturbation(Attack):
    """Add a fixed perturbation to every input and project, without querying the model.

    Args:
        offset: The perturbation, in the shape of one input.
    """

    knowledge: ClassVar[Knowledge] = "transfer"

    offset: Tensor

    def run(self, problem: Problem) -> Tensor:
        ball = problem.region_as(Ball)
        _require_shape("perturbation", self.offset, ball.origin)
        return ball.project(ball.origin + self.offset.to(ball.origin))


@dataclass(frozen=True, eq=False)
class FixedPatch(Attack):
    """Paste a fixed patch at a random position on every input, without querying the model.

    Args:
        shares: The patch, of shape (channels, height, width), from 0 to 1 of each value's range.
    """

    knowledge: ClassVar[Knowledge] = "transfer"

    shares: Tensor

    def run(self, problem: Problem) -> Tensor:
        region = problem.region_as(PatchRegion)
        grey = region.build_grey_pattern()
        _require_shape("patch", self.shares, grey)
        position = region.sample_position(problem.random)
        return region.paste_patch(position, self.shares.to(grey).expand_as(grey))


@dataclass(frozen=True, kw_only=True)
class _UniversalAttack(Attack):
    steps: PositiveInt = 200
    batch_size: PositiveInt = 64
    step_size: NonNegativeFloat = 0.25

    @abstractmethod
    def fit(self, problem: Problem) -> Attack:
        """Fit on `problem`, and return an attack that applies the result to any inputs."""

    def run(self, problem: Problem) -> Tensor:
        return self.fit(problem).run(problem) if len(problem) else problem.region.origin

    def _iterate_minibatches(self, problem: Problem) -> Iterator[tuple[Problem, float]]:
        """Return an iterator over random minibatches and the fraction of steps taken."""
        if not len(problem):
            raise CasemateError("There are no examples to fit the attack on; give some.")
        problem = problem.replace_loss("ce")
        orders = (problem.random.permutation(len(problem)) for _ in range(self.steps))
        batches = (problem.select(order[: self.batch_size]) for order in orders)
        return ((batch, step / self.steps) for step, batch in enumerate(batches))


@register("attack", "universal", paper="Moosavi-Dezfooli et al. 2017", cost=COST)
@dataclass(frozen=True, kw_only=True)
class Universal(_UniversalAttack):
    """One perturbation for all inputs, by minibatch ascent.

    `run` fits on the inputs that it is scored on, which overstates generalisation. To measure
    that, run the attack that `fit` returns on held-out inputs.

    Args:
        steps: Number of minibatch steps.
        batch_size: Number of examples in each minibatch.
        step_size: Initial step size as a fraction of the budget. It decays to zero.
    """

    def fit(self, problem: Problem) -> FixedPerturbation:
        ball = problem.region_as(Ball)
        minibatches, offsets = self._iterate_minibatches(problem), _build_offset_ball(ball)
        offset = momentum = offsets.origin
        for batch, progress in minibatches:
            point = FixedPerturbation(offset[0]).run(batch)
            gradient = _compute_weighted_gradient(batch, point, progress)
            direction = normalise_examples(gradient.sum(0, keepdim=True), 2)
            momentum = momentum.lerp(direction, 1 - MOMENTUM)
            offset = offsets.ascend(offset, momentum, self.step_size * anneal_cosine(progress))
        return FixedPerturbation(offset[0])


@register("attack", "patch", paper="Brown et al. 2017", modalities=("image",), cost=COST)
@dataclass(frozen=True, kw_only=True)
class UniversalPatch(_UniversalAttack):
    """One patch for all inputs, fitted to work at any position.

    It is scored at one random position on each input, without rotation or scaling, since the threat
    is an upright rectangle. To score it on held-out inputs, run the attack that `fit` returns.

    Args:
        steps: Number of minibatch steps.
        batch_size: Number of examples in each minibatch.
        step_size: Initial step size as a fraction of a value's range. It decays to zero.
    """

    def fit(self, problem: Problem) -> FixedPatch:
        pattern = problem.random.uniform(problem.region_as(PatchRegion).build_grey_pattern().sum(0))
        momentum = torch.zeros_like(pattern)
        for batch, progress in self._iterate_minibatches(problem):
            region, point = batch.region_as(PatchRegion), FixedPatch(pattern).run(batch)
            gradient = region.get_image(_compute_weighted_gradient(batch, point, progress))
            gradient = gradient * (region.high - region.low)
            window = region.crop_window(gradient, region.get_position(point))
            momentum.lerp_(window.sum(0), 1 - MOMENTUM)
            step_size = self.step_size * anneal_cosine(progress)
            pattern = pattern.add(momentum.sign(), alpha=step_size).clamp_(0, 1)
        return FixedPatch(pattern)


def _compute_weighted_gradient(problem: Problem, point: Tensor, progress: float) -> Tensor:
    """Down-weight examples well past success and, as `progress` grows, those far from it."""
    slope = problem.slope(point)
    deficit = -slope.loss.to(point)
    weight = deficit.sigmoid() / (1 + deficit.relu()) ** (FINAL_WEIGHT_EXPONENT * progress)
    return slope.gradient * spread(weight, point)


def _build_offset_ball(ball: Ball) -> Ball:
    """Return the offsets within every example's budget and within at least one example's box."""
    low = (ball.low - ball.origin).amin(0, keepdim=True)
    high = (ball.high - ball.origin).amax(0, keepdim=True)
    zero = Batch.of(torch.zeros_like(low), ball.batch.targets[:1])
    radius = ball.radius.amin(0, keepdim=True)
    if isinstance(ball, WeightedLinfBall):
        weights = (ball.feature_radius.amin(0, keepdim=True) / radius).nan_to_num(0)
        return WeightedLinfBall(zero, radius, low, high, weights)
    return type(ball)(zero, radius, low, high)


def _require_shape(name: str, fitted: Tensor, inputs: Tensor) -> None:
    if fitted.shape != inputs.shape[1:]:
        raise CasemateError(
            f"The {name} must have shape {tuple(inputs.shape[1:])}, got {tuple(fitted.shape)}; "
            "fit it with the same threat and size of input."
        )
