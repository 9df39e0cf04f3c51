"""GanDef: logits that do not reveal whether the input was attacked."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.methods.baselines import PgdAt
from casemate.methods.generative.gan import ADAM, DISCRIMINATOR, compute_gan_loss
from casemate.methods.generative.networks import add_auxiliary_network
from casemate.methods.registration import register_generative_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.losses import compute_paired_losses
from casemate.runtime.constraints import NonNegativeFloat

HIDDEN_WIDTH = 32


@register_generative_method(
    "gandef",
    paper="after Liu et al. 2019",
    cost="steps + 2 passes",
    standing="baseline",
    departs="The discriminator takes one step per model step, on that step's logits. The weight of "
    "its loss is our choice.",
)
@dataclass(frozen=True, kw_only=True)
class GanDef(PgdAt):
    """Train on clean and PGD inputs, against a discriminator that tells their logits apart.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        gamma: Weight of the discriminator's loss, which the model maximises.
    """

    gamma: NonNegativeFloat = 1.0

    def prepare(self, session: Session) -> None:
        discriminator = nn.Sequential(
            nn.Linear(session.model.class_count, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, 2 * HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(2 * HIDDEN_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, 1),
        )
        add_auxiliary_network(session, DISCRIMINATOR, discriminator, ADAM)

    def step(self, session: Session, batch: Batch) -> None:
        super().step(session, batch)
        logits = session.step_cache[DISCRIMINATOR]
        session.update(
            lambda: {DISCRIMINATOR: compute_discriminator_loss(session, logits)},
            optimiser=DISCRIMINATOR,
        )

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(concatenate_batches(batch, adversarial))
        session.step_cache[DISCRIMINATOR] = logits.detach()
        losses = compute_paired_losses(session, logits, batch, 0.5)
        return losses | {"concealment": -self.gamma * compute_discriminator_loss(session, logits)}


def compute_discriminator_loss(session: Session, logits: Tensor) -> Tensor:
    """Compute the discriminator's loss on `logits`: a clean half, then an adversarial half."""
    clean, attacked = session.networks[DISCRIMINATOR](logits).chunk(2)
    return compute_gan_loss(torch.cat([clean, -attacked])).mean()
