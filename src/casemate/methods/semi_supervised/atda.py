"""Adversarial training with domain adaptation, on the logits."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from casemate.attacks.base import Attack
from casemate.attacks.goals import Misclassify, gather_class_logits
from casemate.attacks.gradient.pgd import Fgsm
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK
from casemate.engine.method import PoolUse
from casemate.methods.registration import register_semi_supervised_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.losses import compute_scatter_matrix
from casemate.methods.shared.session_utils import predict_classes, take_sample_batch
from casemate.methods.shared.unlabelled import SemiSupervised
from casemate.runtime.constraints import NonNegativeFloat, UnitFloat


@register_semi_supervised_method(
    "atda",
    paper="Song et al. 2019",
    cost="3.5 passes",
    standing="baseline",
    departs="The paper has no unlabelled data; here it joins the CORAL and MMD terms. As in the "
    "authors' code, CORAL is not divided by the batch size, so it weighs more in larger batches.",
)
@dataclass(frozen=True, kw_only=True)
class Atda(SemiSupervised):
    """One-step training that aligns clean and adversarial logits and pulls both to class centres.

    The paper has no unlabelled data. If provided, it enters the CORAL and MMD terms.

    Args:
        share: Fraction of each batch that comes from the unlabelled data, if there is any.
        weight: Weight of each of the CORAL, MMD and margin terms.
        centre_rate: Update rate of the class centres.
    """

    pool_use: ClassVar[PoolUse] = "optional"
    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    weight: NonNegativeFloat = 1 / 3
    centre_rate: UnitFloat = 0.1

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        classes = session.model.class_count
        session.state["atda.centres"] = take_sample_batch(session).x.new_zeros(classes, classes)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return session.attack(batch, Fgsm(), Misclassify(predict_classes(session.model, batch)))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        clean, attacked = session.model.logits(concatenate_batches(batch, adversarial)).chunk(2)
        indices, _ = self.get_batch_slices(session, batch)
        labelled = batch.select(indices)
        logits = torch.cat([clean[indices], attacked[indices]])
        doubled = concatenate_batches(labelled, labelled)
        session.step_cache["atda"] = logits.detach(), doubled.targets
        margins = _compute_margin_loss(logits, doubled.targets, session.state["atda.centres"])
        source, target = session.ranks.joined(clean), session.ranks.joined(attacked)
        return {
            "clean": session.cross_entropy(clean[indices], labelled),
            "adversarial": session.cross_entropy(attacked[indices], labelled),
            "coral": self.weight * _compute_coral_loss(source, target),
            "mmd": self.weight * (source - target).mean(0).abs().mean(),
            "margin": self.weight * session.mean(margins, doubled),
        }

    def after_update(self, session: Session) -> None:
        logits, targets = session.step_cache["atda"]
        centres = session.state["atda.centres"]
        one_hots = session.ranks.joined(one_hot(targets, len(centres)).to(logits.dtype))
        sums, counts = one_hots.T @ session.ranks.joined(logits), one_hots.sum(0)[:, None]
        centres -= self.centre_rate * (counts * centres - sums) / (1 + counts)


def _compute_coral_loss(source: Tensor, target: Tensor) -> Tensor:
    return (compute_scatter_matrix(source) - compute_scatter_matrix(target)).abs().mean()


def _compute_margin_loss(logits: Tensor, targets: Tensor, centres: Tensor) -> Tensor:
    """Compute a soft hinge on each example's distance to its own centre minus the others'."""
    distances = torch.cdist(logits, centres, p=1)
    excess = softplus(gather_class_logits(distances, targets)[:, None] - distances)
    return excess.scatter(1, targets[:, None], 0.0).sum(1) / (len(centres) - 1)
