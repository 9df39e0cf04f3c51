"""Standard training, FGSM and PGD adversarial training, and the bag-of-tricks preset."""

from dataclasses import dataclass
from typing import ClassVar, get_args

from torch import Tensor
from torch.nn.functional import cross_entropy

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal
from casemate.attacks.gradient.pgd import Fgsm
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK, build_multi_step_attack
from casemate.engine.presets import Preset
from casemate.methods.registration import register_foundation_method
from casemate.registry import Modality
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat


class SingleStepMethod(Method):
    """A method whose adversary is one gradient step, which risks catastrophic overfitting.

    It is not a dataclass, so each subclass declares the option `batch_statistics`.
    """

    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    batch_statistics: bool

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return session.attack(batch, self.run_attack, batch_statistics=self.batch_statistics)

    def run_attack(self, problem: Problem) -> Tensor:
        """Return the point after the step on `problem`; by default that of FGSM."""
        return Fgsm(exact=False).run(problem)


@register_foundation_method(
    "standard", modalities=get_args(Modality), cost="1 pass", standing="baseline"
)
@dataclass(frozen=True, kw_only=True)
class Standard(Method):
    """Standard training on clean inputs, as a baseline."""

    judged_by: ClassVar[str] = "clean"

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        return {"clean": session.cross_entropy(session.model.logits(batch), batch)}


@register_foundation_method(
    "fgsm-at", paper="Goodfellow et al. 2015", cost="3 passes", standing="baseline"
)
@dataclass(frozen=True, kw_only=True)
class FgsmAt(SingleStepMethod):
    """Train on clean and FGSM inputs; prone to catastrophic overfitting.

    Args:
        clean_weight: Loss weight of the clean inputs.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    clean_weight: UnitFloat = 0.5
    batch_statistics: bool = True

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        clean_weight = self.clean_weight
        terms = ("clean", clean_weight, batch), ("adversarial", 1 - clean_weight, adversarial)
        return {
            name: weight * session.cross_entropy(session.model.logits(inputs), batch)
            for name, weight, inputs in terms
            if weight
        }


@register_foundation_method(
    "pgd-at",
    paper="Madry et al. 2018",
    modalities=get_args(Modality),
    cost="steps + 1 passes",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class PgdAt(Method):
    """Train on the last iterate of PGD, or of a greedy search in a discrete threat.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    steps: PositiveInt = 10
    step_size: NonNegativeFloat | None = None
    random_start: bool = True
    batch_statistics: bool = False

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return self._attack_batch(session, batch, None)

    def _attack_batch(self, session: Session, batch: Batch, goal: Goal | None) -> Batch:
        attack = build_multi_step_attack(self.steps, self.step_size, self.random_start)
        return session.attack(batch, attack, goal, batch_statistics=self.batch_statistics)


@register_foundation_method(
    "tricks", paper="Pang et al. 2021", cost="steps + 1 passes", standing="holds up"
)
@dataclass(frozen=True, kw_only=True)
class Tricks(PgdAt):
    """A preset: 110 epochs of PGD training with SGD, weight decay and mild label smoothing.

    Args:
        smoothing: Label smoothing: the probability mass spread over all classes.
    """

    preset: ClassVar[Preset] = Preset(
        epochs=110,
        batch_size=128,
        optimiser="sgd",
        learning_rate=0.1,
        weight_decay=5e-4,
        scheduler="steps",
        ramp=0.0,
        augment="crop-flip",
    )

    smoothing: UnitFloat = 0.1

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits, targets = session.model.logits(adversarial), batch.targets
        losses = cross_entropy(logits, targets, reduction="none", label_smoothing=self.smoothing)
        return {"adversarial": session.mean(losses, batch)}
