"""Adversarial training with perturbations that persist across epochs."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from casemate.attacks.base import Attack
from casemate.attacks.gradient.pgd import Pgd
from casemate.data.batch import Batch
from casemate.data.image.augmentation import AUGMENTATIONS
from casemate.engine import Method, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK
from casemate.errors import CasemateError
from casemate.methods.baselines import FgsmAt
from casemate.methods.registration import register_gradient_reuse_method
from casemate.methods.shared.session_utils import allocate_offsets, require_norm_balls
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import flatten_examples, spread
from casemate.threats.balls import Ball

OFFSETS = "atta.offsets"


@dataclass(frozen=True, kw_only=True)
class PersistentPerturbationMethod(Method):
    """A method that resumes each example's attack from its perturbation of the previous epoch."""

    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    step_size: NonNegativeFloat = 0.5
    reset_every: PositiveInt = 10
    batch_statistics: bool = False

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)
        if session.recipe.augment not in AUGMENTATIONS.values():
            raise CasemateError(
                f"The method {self.name} must invert the augmentation, and cannot undo a custom "
                f"one; set augment to one of {', '.join(AUGMENTATIONS)}."
            )
        session.keep_by_example(OFFSETS, flatten_examples(allocate_offsets(session, "n-fgsm")))

    def before_epoch(self, session: Session) -> None:
        if session.epoch % self.reset_every == 0:
            session.state[OFFSETS].zero_()

    def feed(self, session: Session, batch: Batch) -> Batch:
        return batch.with_inputs(_apply_augmentation(session, batch.x))

    def perturb(self, session: Session, batch: Batch) -> Batch:
        problem = session.problem(batch)
        ball, x = problem.region_as(Ball), batch.x
        # Offsets are in units of epsilon, so that float16 suits any threat.
        offsets, budget = session.state[OFFSETS], spread(ball.radius, x)
        # Augmenting an index image gives each value's source index. Zero marks padding.
        positions = torch.arange(1, offsets.shape[1] + 1, device=x.device).view(x.shape[1:])
        sources = flatten_examples(_apply_augmentation(session, positions.expand_as(x)))
        stored = pad(offsets[batch.index], (1, 0))
        start = ball.project(x + budget * stored.gather(1, sources).view(x.shape))
        with session.model.freeze_module(batch_statistics=self.batch_statistics):
            point = self._build_attack().run_ascent(problem, start)
        updated = flatten_examples((point - x) / budget).nan_to_num(0.0).to(stored.dtype)
        offsets[batch.index] = stored.scatter(1, sources, updated)[:, 1:]
        return ball.render(point)

    def _build_attack(self) -> Pgd:
        return Pgd(steps=1, step_size=self.step_size, keep_best=False)


@register_gradient_reuse_method(
    "atta",
    paper="Zheng et al. 2020",
    cost="steps + 1 passes",
    standing="holds up",
    departs="The padding that a crop adds stores no perturbation.",
)
@dataclass(frozen=True, kw_only=True)
class Atta(PersistentPerturbationMethod):
    """Store each example's perturbation, and continue its attack in every epoch.

    The perturbation follows the built-in crop and flip, except on a crop's padding. Storage is two
    bytes per training value, up to 4 GiB.

    Args:
        steps: Attack steps per epoch.
        step_size: Step size, as a fraction of epsilon.
        reset_every: Epochs between resets of the perturbations to zero.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    steps: PositiveInt = 1

    def _build_attack(self) -> Pgd:
        return Pgd(steps=self.steps, step_size=self.step_size, keep_best=False)


@register_gradient_reuse_method(
    "epoch-fgsm",
    paper="after Liu et al. 2020",
    cost="3 passes",
    standing="baseline",
    departs="The step size, the reset interval and the clean weight are our choices. Perturbations "
    "follow the built-in crop and flip.",
)
@dataclass(frozen=True, kw_only=True)
class EpochFgsm(PersistentPerturbationMethod, FgsmAt):
    """Train on clean inputs and on stored perturbations that take one large step per epoch.

    This is `atta` with larger steps and a clean loss. Steps of a full epsilon reach only corners,
    which leads to gradient masking. Requires one norm ball, inputs of one size, and two bytes per
    training value, up to 4 GiB.

    Args:
        clean_weight: Loss weight of the clean inputs.
        batch_statistics: Use batch statistics in batch norm during the attack.
        step_size: Step size, as a fraction of epsilon.
        reset_every: Epochs between resets of the perturbations to zero.
    """

    step_size: NonNegativeFloat = 0.75
    reset_every: PositiveInt = 20


def _apply_augmentation(session: Session, x: Tensor) -> Tensor:
    """Augment `x` with the same crops and flips on every call within a step."""
    if session.recipe.augment is None:
        return x
    return session.recipe.augment(x, session.stream("atta"))  # type: ignore[call-arg]
