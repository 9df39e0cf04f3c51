"""Ensembles whose members are trained to differ, in their predictions or their gradients."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.data.batch import Batch
from casemate.defenses.composite import EnsembleModel, EnsembleSpec
from casemate.defenses.detectors.features import drop_top_class
from casemate.engine import Losses, Method, Session
from casemate.errors import CasemateError
from casemate.methods.registration import register_ensemble_method
from casemate.methods.shared.forward_passes import enable_double_backward
from casemate.models.interface.outputs import compute_log_mean_probabilities
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.rows import flatten_examples

# Keeps the determinant positive when members agree.
RIDGE = 1e-6


@dataclass(frozen=True, kw_only=True)
class EnsembleMethod(Method):
    """An ensemble whose members are trained independently on the labels.

    Args:
        members: Number of model copies, whose probabilities are averaged.
    """

    judged_by: ClassVar[str] = "clean"

    members: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        EnsembleSpec(members=self.members)  # Validates members.

    @property
    def assembly(self) -> EnsembleSpec:
        return EnsembleSpec(members=self.members)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = self._stack_member_logits(session, batch)
        return {"members": self._sum_member_losses(session, logits, batch)}

    def _stack_member_logits(self, session: Session, batch: Batch) -> Tensor:
        """Return logits of shape (examples, members, classes)."""
        logits = [compute_member_logits(session, n, batch) for n in range(self.members)]
        return torch.stack(logits, 1)

    def _sum_member_losses(self, session: Session, logits: Tensor, batch: Batch) -> Tensor:
        losses = [session.cross_entropy(member, batch) for member in logits.unbind(1)]
        return torch.stack(losses).sum()


@register_ensemble_method("adp", paper="Pang et al. 2019", cost="members passes", standing="broken")
@dataclass(frozen=True, kw_only=True)
class Adp(EnsembleMethod):
    """An ensemble whose members agree on the label and differ on the non-maximal classes.

    Requires at least three classes. Full diversity requires more classes than members.

    Args:
        members: Number of model copies, whose probabilities are averaged.
        alpha: Weight of the entropy of the mean prediction.
        beta: Weight of the diversity of the members' wrong-class probabilities.
    """

    alpha: NonNegativeFloat = 2.0
    beta: NonNegativeFloat = 0.5

    def prepare(self, session: Session) -> None:
        if session.model.class_count < 3:
            raise CasemateError(
                "adp diversifies wrong classes, and two classes leave only one; use gal or dverge."
            )

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = self._stack_member_logits(session, batch)
        mean = compute_log_mean_probabilities(logits)
        return {
            "members": self._sum_member_losses(session, logits, batch),
            "entropy": self.alpha * session.mean((mean.exp() * mean).sum(1), batch),
            "diversity": -self.beta
            * session.mean(compute_log_diversity(logits, batch.targets), batch),
        }


@register_ensemble_method(
    "gal",
    paper="after Kariyappa and Qureshi 2019",
    cost="3 × members passes",
    standing="overstated",
    departs="The model keeps its own activations and inputs get no noise, where the paper has "
    "leaky ReLUs and Gaussian noise.",
)
@dataclass(frozen=True, kw_only=True)
class Gal(EnsembleMethod):
    """An ensemble whose members' input gradients are misaligned, so that attacks transfer less.

    The model must be twice differentiable. It gives little robustness to white-box attacks.

    Args:
        members: Number of model copies, whose probabilities are averaged.
        weight: Weight of the gradients' alignment.
    """

    weight: NonNegativeFloat = 0.5

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        inputs = [batch.x.detach().requires_grad_() for _ in range(self.members)]
        with enable_double_backward(session.model):
            batches = enumerate(map(batch.with_inputs, inputs))
            logits = [compute_member_logits(session, *indexed) for indexed in batches]
            # The log-odds gradient is parallel to that of cross-entropy, and cannot underflow.
            odds = torch.stack([Misclassify(batch.targets).loss(member) for member in logits])
            gradients = torch.autograd.grad(odds.sum(), inputs, create_graph=True)
        alignment = compute_alignment(torch.stack([*map(flatten_examples, gradients)], 1))
        total = self._sum_member_losses(session, torch.stack(logits, 1), batch)
        return {
            "members": total / self.members,
            "alignment": self.weight * session.mean(alignment, batch),
        }


def compute_member_logits(session: Session, member_index: int, batch: Batch) -> Tensor:
    """Compute the logits of ensemble member `member_index` for `batch`."""
    with EnsembleModel.find_in(session.model.module).use_branch(member_index):
        return session.model.logits(batch)


def compute_log_diversity(logits: Tensor, labels: Tensor) -> Tensor:
    """Compute the log-determinant diversity of member `logits` over classes not in `labels`."""
    wrong_logits = torch.stack([drop_top_class(member, labels) for member in logits.unbind(1)], 1)
    vectors = torch.nn.functional.normalize(wrong_logits.softmax(2), dim=2)
    # With more members than wrong classes, only the smaller Gram matrix has full rank.
    gram = vectors @ vectors.mT if vectors.shape[1] <= vectors.shape[2] else vectors.mT @ vectors
    ridge = RIDGE * torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.slogdet(gram + ridge).logabsdet


def compute_alignment(gradients: Tensor) -> Tensor:
    """Compute a smooth maximum of pairwise cosines of `gradients`: (examples, members, values)."""
    directions, members = torch.nn.functional.normalize(gradients, dim=2), gradients.shape[1]
    first, second = torch.triu_indices(members, members, 1, device=gradients.device)
    return (directions @ directions.mT)[:, first, second].logsumexp(1)
