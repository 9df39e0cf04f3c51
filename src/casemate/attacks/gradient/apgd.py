"""APGD: projected gradient ascent with an adaptive step size for each example."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack
from casemate.attacks.goals import MAX_TARGET_CLASSES, Loss, Misclassify, Target
from casemate.attacks.problem import LossAndGradient, Problem
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import PerExample, flatten_examples, select_per_example, spread
from casemate.threats.balls import L1Ball
from casemate.threats.base import ContinuousRegion

PAPER = "Croce and Hein 2020"
NEW_STEP_WEIGHT = 0.75
MIN_INCREASE_FRACTION = 0.75

# Multiples of the radius that the L1 search visits first, each for this fraction of the steps.
L1_RADIUS_FACTORS = (3, 2)
L1_PHASE_FRACTION = 0.3
L1_DECAY = 1.5
L1_MIN_STEP = 0.1
L1_SPARSITY_RATIO = 0.95


@dataclass(frozen=True, eq=False)
class _ApgdState(PerExample, ABC):
    """The state of each example's ascent. `step_size` is a fraction of the radius."""

    problem: Problem
    point: Tensor
    loss: Tensor
    gradient: Tensor
    step_size: Tensor
    best_point: Tensor
    best_loss: Tensor
    best_gradient: Tensor

    @staticmethod
    @abstractmethod
    def generate_checkpoints(steps: int) -> Iterator[int]:
        """Yield the step numbers at which the step size is adapted."""

    @abstractmethod
    def compute_next_point(self) -> Tensor: ...

    @abstractmethod
    def adapt_step_size(self, window: int) -> Self: ...

    def move_to(self, point: Tensor, slope: LossAndGradient) -> Self:
        is_higher = slope.loss > self.best_loss
        return replace(
            self,
            point=point,
            loss=slope.loss,
            gradient=slope.gradient,
            best_point=select_per_example(is_higher, point, self.best_point),
            best_loss=select_per_example(is_higher, slope.loss, self.best_loss),
            best_gradient=select_per_example(is_higher, slope.gradient, self.best_gradient),
        )

    def restore_best_point(self, mask: Tensor) -> Self:
        point = select_per_example(mask, self.best_point, self.point)
        gradient = select_per_example(mask, self.best_gradient, self.gradient)
        return replace(self, point=point, gradient=gradient)

    def run(self, steps: int, search: MarginSearch | None) -> Self:
        """Take `steps` steps, recording each point in `search` and dropping successful examples."""
        state, last_checkpoint, checkpoints = self, 0, set(self.generate_checkpoints(steps))
        for step in range(1, steps):
            point = state.compute_next_point()
            slope = state.problem.slope(point)
            state = state.move_to(point, slope)
            if step in checkpoints:
                state, last_checkpoint = state.adapt_step_size(step - last_checkpoint), step
            if search is not None:
                search.update_best(point, slope.outputs)
                (state,) = search.drop_successful(state)
                if not search:
                    return state
        # The last point needs no gradient.
        point = state.compute_next_point()
        loss, outputs = state.problem.value(point, exact=False)
        if search is not None:
            search.update_best(point, outputs)
        return state.move_to(point, LossAndGradient(loss, outputs, state.gradient))


@dataclass(frozen=True, eq=False)
class MomentumApgdState(_ApgdState):
    """Dense APGD, which halves the step and restores the best point when progress stalls."""

    previous_point: Tensor | None
    increase_count: Tensor
    was_halved: Tensor
    checkpoint_loss: Tensor

    @classmethod
    def start_at(cls, problem: Problem, point: Tensor, slope: LossAndGradient) -> Self:
        state, ones = (point, slope.loss, slope.gradient), torch.ones_like(slope.loss)
        return cls(problem, *state, 2 * ones, *state, None, 0 * ones, ones.bool(), slope.loss)

    @staticmethod
    def generate_checkpoints(steps: int) -> Iterator[int]:
        window, shrink, minimum = (max(int(fraction * steps), 1) for fraction in (0.22, 0.03, 0.06))
        step = window
        while step < steps:
            yield step
            window = max(window - shrink, minimum)
            step += window

    def compute_next_point(self) -> Tensor:
        region = self.problem.region_as(ContinuousRegion)
        move = region.direction(self.point, self.gradient)
        candidate = region.project(torch.addcmul(self.point, move, spread(self.step_size, move)))
        if self.previous_point is None:
            return candidate
        extrapolated = (self.point - self.previous_point).add_(self.point)
        return region.project(extrapolated.lerp_(candidate, NEW_STEP_WEIGHT))

    def move_to(self, point: Tensor, slope: LossAndGradient) -> Self:
        count = self.increase_count + (slope.loss > self.loss)
        state = super().move_to(point, slope)
        return replace(state, previous_point=self.point, increase_count=count)

    def adapt_step_size(self, window: int) -> Self:
        is_stalled = self.increase_count <= MIN_INCREASE_FRACTION * window
        is_stalled |= ~self.was_halved & (self.best_loss <= self.checkpoint_loss)
        return replace(
            self.restore_best_point(is_stalled),
            step_size=torch.where(is_stalled, self.step_size / 2, self.step_size),
            increase_count=torch.zeros_like(self.increase_count),
            was_halved=is_stalled,
            checkpoint_loss=self.best_loss,
        )


@dataclass(frozen=True, eq=False)
class SparseApgdState(_ApgdState):
    """L1 APGD, whose step sparsity follows `changed_count`, the L0 norm of the best offset."""

    changed_count: Tensor

    @classmethod
    def start_at(cls, problem: Problem, point: Tensor, slope: LossAndGradient) -> Self:
        state, ones = (point, slope.loss, slope.gradient), torch.ones_like(slope.loss)
        return cls(problem, *state, ones, *state, _count_changed_values(problem, point))

    @staticmethod
    def generate_checkpoints(steps: int) -> Iterator[int]:
        window = max(int(0.04 * steps), 1)
        return iter(range(window, steps, window))

    def compute_next_point(self) -> Tensor:
        ball = self.problem.region_as(L1Ball)
        gradient = flatten_examples(ball.mask_blocked_gradient(self.point, self.gradient))
        counts = (self.changed_count / L1_DECAY).ceil().clamp_min(1)[:, None]
        top = gradient.abs().topk(int(counts.max())).indices
        signs = gradient.gather(1, top).sign_()
        signs *= torch.arange(signs.shape[1], device=signs.device) < counts
        signs *= (self.step_size * ball.radius / signs.abs().sum(1).clamp_min(1))[:, None]
        moved = flatten_examples(self.point).scatter_add(1, top, signs)
        return ball.project(moved.view_as(self.point))

    def adapt_step_size(self, window: int) -> Self:
        changed = _count_changed_values(self.problem, self.best_point)
        is_sparser = changed < L1_SPARSITY_RATIO * self.changed_count
        step = torch.where(is_sparser, 1, (self.step_size / L1_DECAY).clamp_min(L1_MIN_STEP))
        return replace(self.restore_best_point(is_sparser), step_size=step, changed_count=changed)


def _count_changed_values(problem: Problem, point: Tensor) -> Tensor:
    return flatten_examples(point != problem.region.origin).sum(1)


def _run_apgd_restart(problem: Problem, steps: int, search: MarginSearch) -> None:
    """Run APGD from a random start. `problem` is that of `search`, with the loss to maximise."""
    region = problem.region_as(ContinuousRegion)
    state_class: type[SparseApgdState | MomentumApgdState]
    if isinstance(region, L1Ball):
        state_class, wide_steps = SparseApgdState, int(L1_PHASE_FRACTION * steps)
        point = region.origin + problem.random.normal(region.origin)
        for multiple in L1_RADIUS_FACTORS if wide_steps else ():
            ball = region.replace_radius(multiple * region.radius)
            wide, point = problem.replace_region(ball), ball.project(point)
            state = state_class.start_at(wide, point, wide.slope(point))
            point = state.run(wide_steps, None).best_point
            steps -= wide_steps
        point = region.project(point)
    else:
        state_class, point = MomentumApgdState, region.sample(problem.random)
    slope = problem.slope(point)
    search.update_best(point, slope.outputs)
    state_class.start_at(problem, point, slope).run(steps, search)
    search.drop_successful(force=True)


@dataclass(frozen=True, kw_only=True)
class _Apgd(Attack):
    steps: PositiveInt = 100
    restarts: PositiveInt = 1
    stop_early: bool = True

    def _run_restarts(self, problem: Problem, loss: Loss, target_count: int = 0) -> Tensor:
        """Run the restarts for each of `target_count` wrong classes, or untargeted if it is 0."""
        problem.region_as(ContinuousRegion)
        search = MarginSearch(problem.replace_loss(loss), stop_early=self.stop_early)
        for run in search.iterate_steps(max(target_count, 1) * self.restarts):
            problem = search.problem
            if target_count:
                goal = problem.require_goal(Misclassify)
                targets = goal.rank_wrong_classes(search.clean_outputs, target_count)
                problem = problem.replace_target(targets[:, run // self.restarts])
            _run_apgd_restart(problem, self.steps, search)
        return search.collect_points()


@register("attack", "apgd-ce", paper=PAPER, cost="steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class ApgdCe(_Apgd):
    """PGD with momentum and no step size to tune, on the cross-entropy.

    Args:
        steps: Number of steps in each restart.
        restarts: Number of restarts.
        stop_early: Stop at the first success on an example, or else maximise the margin.
    """

    loss: ClassVar[Loss] = "ce"

    def run(self, problem: Problem) -> Tensor:
        return self._run_restarts(problem, self.loss)


@register("attack", "apgd-dlr", paper=PAPER, cost="steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class ApgdDlr(ApgdCe):
    """APGD on the difference of logits ratio (DLR), which is invariant to the logits' scale.

    Args:
        steps: Number of steps in each restart.
        restarts: Number of restarts.
        stop_early: Stop at the first success on an example, or else maximise the margin.
    """

    loss: ClassVar[Loss] = "dlr"


@register("attack", "apgd-t", paper=PAPER, cost="targets × steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class ApgdT(_Apgd):
    """APGD towards each of the likeliest wrong classes in turn.

    Args:
        steps: Number of steps in each restart.
        restarts: Number of restarts for each class.
        stop_early: Stop at the first success on an example, or else maximise the margin.
        targets: Maximum number of target classes. A `Target` goal uses its own class only.
    """

    targets: PositiveInt = MAX_TARGET_CLASSES

    def run(self, problem: Problem) -> Tensor:
        if isinstance(problem.goal, Target):
            return self._run_restarts(problem, "dlr")
        problem.require_goal(Misclassify)
        return self._run_restarts(problem, "dlr", min(self.targets, problem.model.class_count - 1))


@register("attack", "apgd-l1", paper="Croce and Hein 2021", cost="steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class ApgdL1(_Apgd):
    """APGD for L1, with adaptive sparsity and a radius that shrinks to the budget.

    Args:
        steps: Number of steps in each restart.
        restarts: Number of restarts.
        stop_early: Stop at the first success on an example, or else maximise the margin.
        loss: The loss to maximise: ce, margin or dlr.
    """

    loss: Loss = "ce"

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(L1Ball)
        return self._run_restarts(problem, self.loss)
