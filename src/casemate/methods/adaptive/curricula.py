"""Methods whose attack strength increases during training."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from casemate.attacks.goals import Diverge, Goal
from casemate.attacks.gradient.pgd import Pgd, resolve_step_size
from casemate.attacks.problem import LossAndGradient, Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.methods.objectives.trades import Trades, sample_near_origin
from casemate.methods.registration import register_curriculum_method
from casemate.methods.shared.session_utils import (
    compute_frozen_logits,
    get_cpu_state,
    measure_accuracy,
    require_norm_balls,
)
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt, PositiveInt, UnitFloat
from casemate.runtime.rows import compute_dot_products, select_per_example
from casemate.threats.base import ContinuousRegion


@dataclass(frozen=True, kw_only=True)
class _CurriculumMethod(Method):
    steps: PositiveInt = 10
    step_size: NonNegativeFloat | None = None

    @property
    def _step_size(self) -> float:
        return resolve_step_size(self.steps, self.step_size)


@register_curriculum_method(
    "curriculum",
    paper="after Cai et al. 2018",
    cost="up to steps / 2 + 1 passes",
    standing="overstated",
    departs="A level also ends when its fraction of the run has elapsed; no quantisation.",
)
@dataclass(frozen=True, kw_only=True)
class Curriculum(_CurriculumMethod):
    """Add an attack step when validation plateaus, and mix in weaker attacks, after Cai et al.

    A plateau restores the level's best weights. Unlike in the paper, a level also ends once its
    fraction of the run has elapsed, so that short runs reach full strength, and inputs are not
    quantised.

    Args:
        steps: Attack steps at the last level. The first level has none.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        patience: Fraction of the run without validation improvement that ends a level.
        until: Fraction of the run by which the last level begins.
    """

    patience: UnitFloat = 0.05
    until: UnitFloat = 0.5

    def prepare(self, session: Session) -> None:
        session.networks.add("curriculum", session.model.module, trained_by=None)
        self._start_level(session, 0)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        scheduled = int(self.steps * _scale_progress(session, self.until))
        if scheduled > self.get_attack_steps(session):
            self._start_level(session, scheduled)
        return session.attack(batch, partial(self._run_attack, self.get_attack_steps(session)))

    def after_epoch(self, session: Session, metrics: dict[str, float]) -> None:
        level = self.get_attack_steps(session)
        if level == self.steps:
            return
        attack = Pgd(steps=level, step_size=self._step_size, random_start=False) if level else None
        accuracy = torch.tensor(measure_accuracy(session, attack))
        best, best_progress = get_cpu_state(session, "curriculum.best")
        model, best_model = session.model.module, session.networks["curriculum"]
        if accuracy > best:
            session.state["curriculum.best"] = torch.tensor([float(accuracy), session.progress])
            best_model.load_state_dict(model.state_dict())
        elif session.progress - best_progress >= self.patience:
            model.load_state_dict(best_model.state_dict())
            self._start_level(session, level + 1)

    def get_attack_steps(self, session: Session) -> int:
        """Return the step count of the current level."""
        return int(get_cpu_state(session, "curriculum.lesson"))

    def _start_level(self, session: Session, level: int) -> None:
        session.state["curriculum.lesson"] = torch.tensor(level)
        session.state["curriculum.best"] = torch.tensor([-1.0, 0.0])

    def _run_attack(self, level: int, problem: Problem) -> Tensor:
        """Attack equal slices of the batch with 0, 1, ..., `level` steps."""
        point = problem.region_as(ContinuousRegion).origin.clone()
        one_step = Pgd(steps=1, step_size=self._step_size)
        for step in range(1, level + 1):
            first = min(math.ceil(step * len(problem) / (level + 1)), len(problem) - 1)
            indices = slice(first, len(problem))
            point[indices] = one_step.run_ascent(problem.select(indices), point[indices])
        return point


@register_curriculum_method(
    "fat",
    paper="Zhang et al. 2020",
    cost="steps + 1 passes",
    standing="holds up",
    departs="`tau` rises in stages of equal length; no form with MART.",
)
@dataclass(frozen=True, kw_only=True)
class Fat(_CurriculumMethod):
    """Stop attacking each example soon after it is misclassified, to preserve clean accuracy.

    Args:
        steps: Maximum number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        tau: Number of steps allowed after an example is misclassified.
        rising: Increase that number from 0 to tau, in stages of equal length.
        beta: Use the attack and the loss of TRADES, with this weight on the divergence.
    """

    tau: NonNegativeInt = 2
    rising: bool = True
    beta: NonNegativeFloat | None = None

    def perturb(self, session: Session, batch: Batch) -> Batch:
        tau = min(self.tau, int(session.progress * (self.tau + 1))) if self.rising else self.tau
        goal = stop_goal = self.goal(session, batch)
        if self.beta is not None:
            goal = Diverge(compute_frozen_logits(session.model, batch))
        return session.attack(batch, partial(self._run_attack, stop_goal, tau), goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if self.beta is None:
            return super().loss(session, batch, adversarial)
        return Trades(beta=self.beta).loss(session, batch, adversarial)

    def _run_attack(self, stop_goal: Goal, tau: int, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        point = region.sample(problem.random) if self.beta is None else sample_near_origin(problem)
        error_count = torch.zeros(len(problem), device=point.device)
        for _ in range(self.steps):
            slope = problem.slope(point)
            error_count += stop_goal.reached(slope.outputs)
            moved = region.ascend(point, slope.gradient, self._step_size)
            point = select_per_example(error_count > tau, point, moved)
        return point


@register_curriculum_method(
    "dat", paper="Wang et al. 2019", cost="steps + 1 passes", standing="holds up"
)
@dataclass(frozen=True, kw_only=True)
class Dat(_CurriculumMethod):
    """Stop attacking each example at a stationarity threshold that tightens during training.

    Args:
        steps: Maximum number of attack steps. Every example takes at least one.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        threshold: Initial threshold on the first-order stationary condition (FOSC).
        until: Fraction of the run over which the threshold falls to zero.
    """

    threshold: NonNegativeFloat = 0.5
    until: UnitFloat = 0.8

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        threshold = self.threshold * (1 - _scale_progress(session, self.until))
        return session.attack(batch, partial(self._run_attack, threshold))

    def _run_attack(self, threshold: float, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        point = region.sample(problem.random)
        is_stopped = torch.zeros(len(problem), dtype=torch.bool, device=point.device)
        for step in range(self.steps):
            slope = problem.slope(point)
            if step and threshold:
                is_stopped |= compute_stationarity_gap(region, point, slope) <= threshold
            moved = region.ascend(point, slope.gradient, self._step_size)
            point = select_per_example(is_stopped, point, moved)
        return point


def compute_stationarity_gap(
    region: ContinuousRegion, point: Tensor, slope: LossAndGradient
) -> Tensor:
    """Compute the FOSC: the largest first-order cross-entropy gain from `point` in `region`."""
    # `slope` is the gradient of the log-odds, whose softplus is the cross-entropy.
    gain = compute_dot_products(region.extreme(slope.gradient) - point, slope.gradient)
    return gain * slope.loss.sigmoid()


def _scale_progress(session: Session, until: float) -> float:
    """Map the first `until` of the run to [0, 1]."""
    return session.progress / until if session.progress < until else 1.0
