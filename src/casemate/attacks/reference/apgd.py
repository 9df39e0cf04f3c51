"""The reference's APGD. Its step-size rules are shared with `casemate.attacks.gradient.apgd`."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from casemate.attacks.goals import Loss
from casemate.attacks.gradient.apgd import (
    L1_DECAY,
    L1_PHASE_FRACTION,
    L1_RADIUS_FACTORS,
    NEW_STEP_WEIGHT,
    MomentumApgdState,
    SparseApgdState,
)
from casemate.attacks.problem import LossAndGradient, Problem
from casemate.attacks.reference.objective import compute_eot_gradient, run_attempts, select_target
from casemate.attacks.reference.projections import (
    compute_l1_correction,
    normalise_rows,
    project_l1,
    project_l2,
)
from casemate.runtime.rows import compute_lp_norms, flatten_examples, select_per_example, spread
from casemate.threats.balls import Ball

L1_INITIAL_DENSITY = 0.2


@dataclass(frozen=True, eq=False)
class _ReferenceDenseState(MomentumApgdState):
    """The state of a run in L∞ or L2."""

    def compute_next_point(self) -> Tensor:
        ball = self.problem.region_as(Ball)
        if ball.p == 2:
            direction, project = normalise_rows(self.gradient, 2), partial(project_l2, ball)
        else:
            direction, project = self.gradient.sign(), partial(ball.project)
        step = spread(self.step_size * ball.radius, direction) * direction
        candidate = project(self.point + step)
        if self.previous_point is None:
            return project(self.point + (candidate - self.point))
        momentum = (self.point - self.previous_point) * (1 - NEW_STEP_WEIGHT)
        return project(self.point + (candidate - self.point) * NEW_STEP_WEIGHT + momentum)


@dataclass(frozen=True, eq=False)
class _ReferenceSparseState(SparseApgdState):
    """The state of a run in L1.

    Attributes:
        density: The fraction of values that a step changes; None derives it from `changed_count`.
    """

    density: float | None = None

    def compute_next_point(self) -> Tensor:
        ball = self.problem.region_as(Ball)
        # Components that point out of the box are ranked too, unlike in `SparseApgdState`.
        magnitudes = flatten_examples(self.gradient).abs()
        value_count = magnitudes.shape[1]
        density = self.changed_count / value_count / L1_DECAY
        if self.density is not None:
            density.fill_(self.density)
        index = ((1 - density) * value_count).clamp(0, value_count - 1).long()
        threshold = magnitudes.sort().values.gather(1, index[:, None])
        signs = self.gradient.sign() * (magnitudes >= threshold).view(self.point.shape)
        step_size = self.step_size * ball.radius / compute_lp_norms(signs, 1).clamp_min(1)
        return project_l1(ball, self.point + spread(step_size, signs) * signs - ball.origin)

    def adapt_step_size(self, window: int) -> Self:
        return replace(super().adapt_step_size(window), density=None)


def run_apgd(
    problem: Problem,
    loss: Loss,
    steps: int,
    *,
    restart_count: int = 1,
    eot_samples: int = 1,
    multi_radius: bool = False,
) -> Tensor:
    """Run untargeted APGD. `multi_radius` starts an L1 run at 3 and 2 times the radius."""
    attempt = partial(_run_restart, steps=steps, eot_samples=eot_samples, multi_radius=multi_radius)
    return run_attempts(problem.replace_loss(loss), [attempt] * restart_count)


def run_targeted_apgd(
    problem: Problem, steps: int, target_count: int, *, multi_radius: bool = False
) -> Tensor:
    """Run APGD on the targeted DLR loss for each of the `target_count` top wrong classes."""

    def run_target(rank: int, subset: Problem) -> tuple[Tensor, Tensor]:
        return _run_restart(select_target(subset, rank), steps, 1, multi_radius)

    attempts = [partial(run_target, rank) for rank in range(1, target_count + 1)]
    return run_attempts(problem.replace_loss("dlr"), attempts)


def _run_restart(
    problem: Problem, steps: int, eot_samples: int, multi_radius: bool
) -> tuple[Tensor, Tensor]:
    ball = problem.region_as(Ball)
    if multi_radius:
        return _run_multi_radius(problem, steps, eot_samples)
    if ball.p == 1:
        start = project_l1(ball, problem.random.normal(ball.origin))
    else:
        random, origin = problem.random, ball.origin
        noise = random.normal(origin) if ball.p == 2 else random.uniform(origin, -1, 1)
        direction = normalise_rows(noise, ball.p)
        start = ball.clip(ball.origin + spread(ball.radius, direction) * direction)
    slope = compute_eot_gradient(problem, start, eot_samples)
    state: _ReferenceDenseState | _ReferenceSparseState
    if ball.p == 1:
        state = _ReferenceSparseState.start_at(problem, start, slope)
        changed = torch.full_like(state.changed_count, start[0].numel())
        state = replace(state, changed_count=changed, density=L1_INITIAL_DENSITY)
    else:
        # The first checkpoint compares the first step's loss with 0, not with the initial loss.
        state = _ReferenceDenseState.start_at(problem, start, slope)
        state = replace(state, loss=torch.zeros_like(slope.loss))
    return _run_steps(state, slope.outputs, steps, eot_samples)[1:]


def _run_multi_radius(problem: Problem, steps: int, eot_samples: int) -> tuple[Tensor, Tensor]:
    ball = problem.region_as(Ball)
    wide_steps = math.ceil(L1_PHASE_FRACTION * steps)
    phases = [(multiple, wide_steps) for multiple in L1_RADIUS_FACTORS]
    phases.append((1, max(steps - len(phases) * wide_steps, 1)))
    start = ball.origin + problem.random.normal(ball.origin)
    widest = ball.replace_radius(phases[0][0] * ball.radius)
    start += compute_l1_correction(widest, start - ball.origin)
    for multiple, phase_steps in phases:
        region = ball.replace_radius(multiple * ball.radius)
        phase = problem.replace_region(region)
        start = ball.clip(start + compute_l1_correction(region, start - ball.origin))
        slope = compute_eot_gradient(phase, start, eot_samples)
        state = _ReferenceSparseState.start_at(phase, start, slope)
        start, point, is_successful = _run_steps(state, slope.outputs, phase_steps, eot_samples)
    return point, is_successful


def _run_steps(
    state: _ReferenceDenseState | _ReferenceSparseState,
    outputs: Tensor,
    steps: int,
    eot_samples: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the point of highest loss, the last misclassified point, and the success mask.

    There is no early stopping: on a randomised model, later successes are more reproducible.
    """
    problem, checkpoints, last_checkpoint = state.problem, set(state.generate_checkpoints(steps)), 0
    adversarial, is_successful = state.point, problem.goal.reached(outputs)
    for step in range(1, steps + 1):
        point = state.compute_next_point()
        if step < steps:
            slope = compute_eot_gradient(problem, point, eot_samples)
        else:
            # The gradient at the last point would be unused.
            slope = LossAndGradient(*problem.value(point), state.gradient)
        is_misclassified = problem.goal.reached(slope.outputs)
        adversarial = select_per_example(is_misclassified, point, adversarial)
        is_successful |= is_misclassified
        state = state.move_to(point, slope)
        if step in checkpoints:
            state, last_checkpoint = state.adapt_step_size(step - last_checkpoint), step
    return state.best_point, adversarial, is_successful
