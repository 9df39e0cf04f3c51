"""Adversarial training against word substitutions."""

from dataclasses import dataclass
from typing import ClassVar

from casemate.attacks.text.word_swap import Pwws
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.presets import Preset
from casemate.methods.registration import register_text_table_method
from casemate.runtime.constraints import PositiveInt, UnitFloat


@register_text_table_method(
    "pwws-at",
    paper="Ren et al. 2019",
    modalities=("text",),
    cost="tried + 1 forward passes a word",
    standing="baseline",
)
@dataclass(frozen=True, kw_only=True)
class PwwsAt(Method):
    """Train on PWWS word substitutions, generated anew at every step.

    Args:
        clean_weight: Loss weight of the clean texts. Higher values reduce robustness.
        tried: Number of substitutes sampled per word; None tries all.
    """

    preset: ClassVar[Preset] = Preset(epochs=6)

    clean_weight: UnitFloat = 0.0
    tried: PositiveInt | None = 4

    def perturb(self, session: Session, batch: Batch) -> Batch:
        # Spend the full budget, as an audit's attacker may.
        return session.attack(batch, Pwws(reconsider=False, tried=self.tried, stop_early=False))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        weight = self.clean_weight
        attacked = session.cross_entropy(session.model.logits(adversarial), batch)
        losses = {"adversarial": (1 - weight) * attacked}
        if weight:
            losses["clean"] = weight * session.cross_entropy(session.model.logits(batch), batch)
        return losses
