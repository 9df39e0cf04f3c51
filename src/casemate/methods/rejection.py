"""Methods whose model is deployed with a detector that rejects adversarial inputs."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import one_hot

from casemate.attacks.goals import Misclassify, Target
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.defenses.detectors.base import DEFAULT_FALSE_POSITIVE_RATE
from casemate.defenses.detectors.features import drop_top_class
from casemate.defenses.detectors.uncertainty import compute_uncertainty
from casemate.engine import Losses, Method, Session
from casemate.engine.presets import Preset
from casemate.engine.validation import get_validation_weights
from casemate.methods.registration import register_rejection_method
from casemate.methods.shared.losses import compute_soft_cross_entropy
from casemate.methods.shared.session_utils import require_norm_balls, transform_first_inputs
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import select_per_example, spread
from casemate.threats.balls import Ball

BACKTRACKING_FACTOR = 1.5


@dataclass(frozen=True, eq=False)
class MaximiseWrongConfidence(Misclassify):
    """Maximise the log-odds of the most likely wrong class."""

    def loss(self, outputs: Tensor) -> Tensor:
        return Target(self.rank_wrong_classes(outputs, 1)[:, 0]).loss(outputs)


@register_rejection_method(
    "ccat", paper="Stutz et al. 2020", cost="steps / 2 + 2 passes", standing="overstated"
)
@dataclass(frozen=True, kw_only=True)
class Ccat(Method):
    """Train half of each batch towards uniform outputs under attack, and reject low confidence.

    The result is a Pipeline with the detector confidence, without which it has no robustness.

    Args:
        steps: Number of attack steps, which raise the confidence in any wrong class.
        step_size: Initial step size, as a fraction of epsilon. A failed step is reverted, and the
            next one is smaller.
        momentum: Momentum of the attack's direction.
        power: The true label has weight (1 − distance / epsilon) to this power; the rest is
            uniform.
    """

    judged_by: ClassVar[str] = "screened"
    detectors: ClassVar[tuple[str, ...]] = ("confidence",)
    # An epsilon ramp would begin by training uniform outputs right next to every example.
    preset: ClassVar[Preset] = Preset(ramp=0)

    steps: PositiveInt = 40
    step_size: NonNegativeFloat = 1 / 6
    momentum: Annotated[float, Interval(ge=0, le=0.999)] = 0.9
    power: NonNegativeFloat = 10.0

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        half = (len(batch) + 1) // 2
        return transform_first_inputs(batch, half, lambda part: self._attack_batch(session, part).x)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(adversarial)
        labels = self.compute_soft_labels(session, batch, adversarial)
        return {"calibrated": compute_soft_cross_entropy(session, logits, labels, batch)}

    def compute_soft_labels(self, session: Session, batch: Batch, adversarial: Batch) -> Tensor:
        """Interpolate from the true class at the clean input to uniform at distance epsilon."""
        ball, classes = session.problem(batch).region_as(Ball), session.model.class_count
        distance = (ball.compute_distance(adversarial.x) / ball.radius).nan_to_num(0.0).clamp_max(1)
        confidence = (1 - distance[:, None]) ** self.power
        return confidence * one_hot(batch.targets, classes) + (1 - confidence) / classes

    def validate(self, session: Session) -> dict[str, float]:
        """Add `screened`: the fraction that is correct and accepted, with no accepted error."""
        columns = []
        with session.model.freeze_module():
            for batch in session.validation_batches():
                goal = Misclassify(batch.targets)
                versions = batch, self._attack_batch(session, batch)
                with torch.no_grad():
                    logits = [session.model.logits(version) for version in versions]
                rows = [*map(compute_uncertainty, logits), *map(goal.reached, logits)]
                columns.append(torch.stack([get_validation_weights(session, batch), *rows]).cpu())
        gathered = [part for parts in session.ranks.gather(columns) for part in parts]
        weights, clean, attacked, is_wrong, is_broken = torch.cat(gathered, 1)
        threshold = clean.quantile(1 - DEFAULT_FALSE_POSITIVE_RATE)
        is_evaded = is_broken.bool() & (attacked <= threshold)
        is_error = is_wrong.bool() | (clean > threshold) | is_evaded
        error_rate = float(((weights * is_error).sum() / weights.sum()).nan_to_num(1.0))
        return super().validate(session) | {"screened": 1 - error_rate}

    def run_attack(self, problem: Problem) -> Tensor:
        """Run momentum ascent with backtracking, from the clean input or a random distance."""
        ball, random = problem.region_as(Ball), problem.random
        distance = random.uniform(ball.radius, -1, 1).clamp_min(0)
        point = ball.origin.lerp(ball.sample(random), spread(distance, ball.origin))
        loss, _, gradient = problem.slope(point)
        direction, size = torch.zeros_like(point), torch.full_like(distance, self.step_size)
        for _ in range(self.steps):
            direction = direction.lerp(ball.direction(point, gradient), 1 - self.momentum)
            trial = ball.project(point + spread(size, point) * direction)
            result = problem.slope(trial)
            is_better = result.loss >= loss
            point = select_per_example(is_better, trial, point)
            gradient = select_per_example(is_better, result.gradient, gradient)
            loss = loss.maximum(result.loss)
            size = size.where(is_better, size / BACKTRACKING_FACTOR)
        return point

    def _attack_batch(self, session: Session, batch: Batch) -> Batch:
        return session.attack(batch, self.run_attack, MaximiseWrongConfidence(batch.targets))


@register_rejection_method("rce", paper="Pang et al. 2018", cost="1 pass", standing="broken")
@dataclass(frozen=True, kw_only=True)
class Rce(Method):
    """Train the non-maximal classes to be uniform, and reject inputs on which they are not.

    The paper negates the trained network's outputs. Here the loss negates them, so the model gives
    standard logits. The result is a Pipeline with the detector rce.
    """

    judged_by: ClassVar[str] = "clean"
    detectors: ClassVar[tuple[str, ...]] = ("rce",)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        log_p = (-session.model.logits(batch)).log_softmax(1)
        return {"reverse": session.mean(-drop_top_class(log_p, batch.targets).mean(1), batch)}
