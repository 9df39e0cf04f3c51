"""A custom training method: an adversary and a loss."""

from dataclasses import dataclass

import casemate as cm
from casemate.attacks import Misclassify, Pgd
from casemate.errors import require_number
from casemate.methods import Method
from casemate.registry import register


@register("method", "hinge-at", cost="4 passes")
@dataclass(frozen=True, kw_only=True)
class HingeAt(Method):
    """Train with a hinge loss on the true class's margin on adversarial inputs.

    Args:
        lead: The target margin, in logits.
    """

    lead: float = 1.0

    def __post_init__(self):
        require_number("lead", self.lead)

    def perturb(self, session, batch):
        return session.attack(batch, Pgd(steps=3, loss="margin", keep_best=False))

    def loss(self, session, batch, adversarial):
        logits = session.model.logits(adversarial)
        shortfall = (self.lead + Misclassify(batch.targets).margin(logits)).relu()
        return {
            "adversarial": session.cross_entropy(logits, batch),
            "hinge": session.mean(shortfall, batch),
        }


if __name__ == "__main__":
    run = cm.harden("cnn", "fashion-mnist-small", "linf:0.1", method="hinge-at", epochs=1)
    print(run.history.epochs[-1].metrics)
