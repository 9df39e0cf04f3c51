"""Logit pairing between single-step and multi-step attacks on a small queue of examples."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from casemate.attacks.base import Attack
from casemate.attacks.gradient.pgd import resolve_step_size
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK
from casemate.errors import CasemateError
from casemate.methods.registration import register_single_step_method
from casemate.methods.shared.session_utils import require_norm_balls
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.threats.balls import Ball

QUEUE_KEYS = ("pap.clean", "pap.targets", "pap.one_step", "pap.many_steps")
FINISHED = "pap.finished"


@register_single_step_method(
    "pap",
    paper="after Vivek et al. 2020",
    cost="2 passes, on a batch that is steps × examples larger",
    standing="holds up",
    departs="The penalty (a mean square on logits), its weight and the queue size are our choices.",
)
@dataclass(frozen=True, kw_only=True)
class Pap(Method):
    """Train on one step, and match its logits to those of many steps on a few examples.

    Those examples wait in a queue, and take one attack step in each batch's own pass. Requires one
    norm ball and inputs of one size.

    Args:
        steps: Number of batches for which an example stays in the queue.
        step_size: Step size in the queue, as a fraction of epsilon; by default 2.5 / steps.
        examples: Number of examples enqueued from each batch, or from each shard of a batch.
        weight: Weight of the mean squared difference between the logits.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    steps: PositiveInt = 7
    step_size: NonNegativeFloat | None = None
    examples: PositiveInt = 4
    weight: NonNegativeFloat = 1.0
    batch_statistics: bool = True

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)
        if session.train.lengths is not None:
            raise CasemateError(
                f"The method {self.name} concatenates examples from several batches, so it needs "
                "inputs of one size; use n-fgsm."
            )

    def feed(self, session: Session, batch: Batch) -> Batch:
        session.step_cache.pop(FINISHED, None)  # After a rescue, `perturb` no longer replaces it.
        return super().feed(session, batch)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        indices = torch.arange(self.examples, device=batch.device) % len(batch)
        x, size = batch.x, len(batch)
        enqueued = x[indices], batch.targets[indices], x[indices], x[indices]
        clean, targets, one_step, point = (
            torch.cat([session.state.get(key, new[:0]), new])
            for key, new in zip(QUEUE_KEYS, enqueued, strict=True)
        )
        joint = Batch.of(torch.cat([x, clean]), torch.cat([batch.targets, targets]))
        problem = session.problem(joint)
        ball, start = problem.region_as(Ball), torch.cat([x, point])
        with session.model.freeze_module(batch_statistics=self.batch_statistics):
            gradient = problem.slope(start).gradient
        stepped = ball.extreme(gradient)[:size]
        one_step[-self.examples :] = stepped[indices]
        step = resolve_step_size(self.steps, self.step_size)
        point = ball.ascend(start, gradient, step)[size:]
        count = self.examples if len(point) == self.steps * self.examples else 0
        if count:
            session.step_cache[FINISHED] = targets[:count], one_step[:count], point[:count]
        for key, column in zip(QUEUE_KEYS, (clean, targets, one_step, point), strict=True):
            session.state[key] = column[count:]
        return batch.with_inputs(stepped)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if FINISHED not in session.step_cache:
            return super().loss(session, batch, adversarial)
        targets, *pair = session.step_cache[FINISHED]
        # One pass, since the pairs are too few for batch norm on their own.
        labels = torch.cat([batch.targets, targets, targets])
        logits = session.model.logits(Batch.of(torch.cat([adversarial.x, *pair]), labels))
        one_step, many_steps = logits[len(batch) :].chunk(2)
        gaps = (one_step - many_steps).square().mean(1)
        return {
            "adversarial": session.cross_entropy(logits[: len(batch)], batch),
            "pairing": self.weight * session.mean(gaps, Batch.of(pair[0], targets)),
        }
