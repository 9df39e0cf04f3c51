"""FGSM training from a random start, and remedies for its catastrophic overfitting."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.methods.baselines import SingleStepMethod
from casemate.methods.registration import register_single_step_method
from casemate.methods.shared.session_utils import (
    get_cpu_state,
    is_misclassified,
    measure_accuracy,
    require_norm_balls,
)
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.runtime.rows import flatten_examples, select_per_example
from casemate.threats.balls import Ball, LinfBall
from casemate.threats.base import ContinuousRegion

PAPER_NOISE = 2.0
MIN_NOISE = 0.5
# Inputs perturbed by half their range are unrecognisable, and the model learns poorly.
MAX_RANGE_FRACTION = 0.45


@register_single_step_method(
    "fast",
    paper="Wong et al. 2020",
    cost="2 passes",
    standing="holds up",
    departs="Catastrophic overfitting is repaired, where the authors stop training.",
)
@dataclass(frozen=True, kw_only=True)
class Fast(SingleStepMethod):
    """Train on one projected step from a random start; can overfit at a large epsilon.

    Args:
        step_size: Step size, as a fraction of epsilon.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    step_size: NonNegativeFloat = 1.25
    batch_statistics: bool = True

    def run_attack(self, problem: Problem) -> Tensor:
        return self._take_step(problem)[0]

    def _take_step(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Return the point after the step, and the model's outputs at its start."""
        region = problem.region_as(ContinuousRegion)
        start = region.sample(problem.random)
        slope = problem.slope(start)
        return region.ascend(start, slope.gradient, self.step_size), slope.outputs


@register_single_step_method(
    "stable-fgsm",
    paper="Kim et al. 2021",
    cost="2 passes, and checkpoints - 1 forward",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class StableFgsm(Fast):
    """Train on the first misclassified point along the step of `fast`.

    Args:
        step_size: Step size, as a fraction of epsilon.
        batch_statistics: Use batch statistics in batch norm during the attack.
        checkpoints: Number of equal segments that the perturbation is split into.
    """

    checkpoints: PositiveInt = 3

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)

    def run_attack(self, problem: Problem) -> Tensor:
        origin, (end, start_outputs) = problem.region.origin, self._take_step(problem)
        chosen = end
        for segment in range(self.checkpoints - 1, 0, -1):
            point = origin.lerp(end, segment / self.checkpoints)
            chosen = select_per_example(is_misclassified(problem, point), point, chosen)
        # The prediction at the random start approximates the clean one, which saves a pass.
        return select_per_example(problem.goal.reached(start_outputs), origin, chosen)


@register_single_step_method(
    "fastadv-plus",
    paper="after Li et al. 2020",
    cost="about 2.5 passes; steps + 1 while recovering",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class FastAdvPlus(Fast):
    """Train as `fast` does, and switch to PGD temporarily when robustness drops, after Li et al.

    Args:
        step_size: Size of the single step, as a fraction of epsilon.
        batch_statistics: Use batch statistics in batch norm during the attack.
        interval: Batches between checks, which is also the length of a PGD period.
        drop: Decrease in robust accuracy between checks that starts a PGD period.
        steps: PGD steps, for both checks and training.
        examples: Size of the fixed validation subset that each check attacks.
        finish: Final fraction of the run, which always uses PGD (FastAdvW).
    """

    interval: PositiveInt = 20
    drop: UnitFloat = 0.1
    steps: PositiveInt = 10
    examples: PositiveInt = 128
    finish: UnitFloat = 0.0

    def prepare(self, session: Session) -> None:
        session.state["fastadv.accuracies"] = torch.zeros(2)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        is_finishing = session.progress > 1 - self.finish
        accuracies = get_cpu_state(session, "fastadv.accuracies")
        if session.step and session.step % self.interval == 0 and not is_finishing:
            latest = self._measure_robustness(session)
            accuracies.copy_(torch.tensor([float(accuracies[1]), latest]))
        if is_finishing or accuracies[0] - accuracies[1] > self.drop:
            attack = build_multi_step_attack(self.steps)
            return session.attack(batch, attack, batch_statistics=self.batch_statistics)
        return super().perturb(session, batch)

    def _measure_robustness(self, session: Session) -> float:
        count = len(session.validation)
        size = min(count, self.examples)
        indices = session.ranks.share(torch.arange(size)) * count // size
        chunks = [chunk for chunk in indices.split(session.recipe.batch_size) if len(chunk)]
        batches = (session.validation.take(chunk).to(session.device) for chunk in chunks)
        return measure_accuracy(session, build_multi_step_attack(self.steps), batches)


@register_single_step_method(
    "n-fgsm",
    paper="de Jorge et al. 2022",
    cost="2 passes",
    standing="holds up",
    departs="Less noise where an L∞ budget is over 15% of the input range.",
)
@dataclass(frozen=True, kw_only=True)
class NFgsm(SingleStepMethod):
    """Train on one step from strong noise, without projecting back into the threat.

    Args:
        noise: The radius of the noise, as a multiple of epsilon. By default 2, and down to 0.5
            where an L∞ budget is over 15% of the inputs' range.
        step_size: Step size, as a fraction of epsilon.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    noise: NonNegativeFloat | None = None
    step_size: NonNegativeFloat = 1.0
    batch_statistics: bool = True

    def run_attack(self, problem: Problem) -> Tensor:
        ball = problem.region_as(Ball)
        noisy = ball.replace_radius(self._compute_noise_radius(ball)).sample(problem.random)
        move = ball.direction(noisy, problem.slope(noisy).gradient)
        return ball.clip(noisy.add_(move, alpha=self.step_size))

    def _compute_noise_radius(self, ball: Ball) -> Tensor:
        if self.noise is not None:
            return self.noise * ball.radius
        if not isinstance(ball, LinfBall):
            return PAPER_NOISE * ball.radius
        limit = MAX_RANGE_FRACTION * flatten_examples(ball.high - ball.low).amax(1) - ball.radius
        return limit.clamp(MIN_NOISE * ball.radius, PAPER_NOISE * ball.radius)
