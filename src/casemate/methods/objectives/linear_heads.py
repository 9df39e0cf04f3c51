"""Objectives that constrain the last linear layer: to cosines, or to Gaussian likelihoods."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from casemate.attacks.goals import Diverge, Goal, Misclassify, compute_kl_divergence
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.errors import require_choice
from casemate.methods.baselines import PgdAt
from casemate.methods.registration import register_objective_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.heads import (
    HeadGoal,
    extract_features,
    extract_frozen_features,
    get_last_linear,
    require_linear_head,
)
from casemate.methods.shared.losses import compute_paired_losses
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import NonNegativeFloat, UnitFloat


@register_objective_method(
    "he",
    paper="Pang et al. 2020",
    cost="steps + 1 passes",
    standing="holds up",
    departs="The architecture is kept, so logits are the cosines times the features' length.",
)
@dataclass(frozen=True, kw_only=True)
class He(PgdAt):
    """Attack and train on the cosines between features and class weights, with a margin.

    The architecture is unchanged. The last layer keeps unit-norm rows and a zero bias, so its
    logits are the cosines times the feature norm, and give the same predictions.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        scale: Multiplier of the cosines; by default 10, or 15 with beta.
        margin: Subtracted from the true class's cosine in the cross-entropy, but not in the attack.
        beta: If set, use the TRADES form with this weight on the divergence.
    """

    scale: Annotated[float, Interval(ge=1)] | None = None
    margin: UnitFloat = 0.2
    beta: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta is not None:
            require_choice("With beta, random_start", self.random_start, (True,))

    def prepare(self, session: Session) -> None:
        require_linear_head(session)
        self.after_update(session)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        head = partial(self._compute_cosine_logits, session.model)
        goal: Goal = Misclassify(batch.targets)
        if self.beta is not None:
            clean = extract_frozen_features(session, batch, batch_statistics=self.batch_statistics)
            goal = Diverge(head(clean).detach())
        return self._attack_batch(session, batch, HeadGoal(goal, head))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        model = session.model
        margins = self._scale * self.margin * one_hot(batch.targets, model.class_count)
        attacked = self._compute_cosine_logits(model, extract_features(model, adversarial))
        if self.beta is None:
            return {"adversarial": session.cross_entropy(attacked - margins, batch)}
        clean = self._compute_cosine_logits(model, extract_features(model, batch))
        return {
            "clean": session.cross_entropy(clean - margins, batch),
            "divergence": self.beta * session.mean(compute_kl_divergence(clean, attacked), batch),
        }

    def after_update(self, session: Session) -> None:
        head = get_last_linear(session.model)
        with torch.no_grad():
            head.weight.copy_(normalize(head.weight))
            if head.bias is not None:
                head.bias.zero_()

    def _compute_cosine_logits(self, model: Classifier, features: Tensor) -> Tensor:
        return self._scale * compute_cosines(model, features)

    @property
    def _scale(self) -> float:
        default = 10.0 if self.beta is None else 15.0
        return default if self.scale is None else self.scale


def compute_cosines(model: Classifier, features: Tensor) -> Tensor:
    """Compute the cosines between `features` and the class weights of `model`'s last layer."""
    return normalize(features) @ normalize(get_last_linear(model).weight).T


@register_objective_method(
    "atblr",
    paper="after Wan et al. 2020",
    cost="steps + 2 passes",
    standing="baseline",
    departs="Built from the abstract. The unit covariances, the weight and the gap are our "
    "choices.",
)
@dataclass(frozen=True, kw_only=True)
class Atblr(PgdAt):
    """PGD training that makes clean features likely under their class, and attacked ones less so.

    Each class is a Gaussian whose mean μ is a row of the last nn.Linear. That layer keeps a bias of
    −½‖μ‖², so its logits are the log-likelihoods −½‖h − μ‖² up to a per-example constant, and the
    architecture is unchanged.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        weight: Weight of the log-likelihoods.
        gap: Log-likelihood gap below the clean example at which an adversarial one stops being
            penalised. Without it the loss would be unbounded.
    """

    weight: NonNegativeFloat = 0.1
    gap: NonNegativeFloat = 2.0

    def prepare(self, session: Session) -> None:
        require_linear_head(session, bias=True)
        self.after_update(session)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        features = extract_features(session.model, concatenate_batches(batch, adversarial))
        means = get_last_linear(session.model).weight.to(features.dtype)
        # Recompute the logits, because the stored bias has no gradient with respect to the means.
        logits = features @ means.T - means.square().sum(1) / 2
        centres, (clean, attacked) = means[batch.targets], features.chunk(2)
        clean_nll = (clean - centres).square().sum(1) / 2
        # The means model clean features, so adversarial features must not move them.
        attacked_nll = (attacked - centres.detach()).square().sum(1) / 2
        likelihood = clean_nll - attacked_nll.minimum(clean_nll.detach() + self.gap)
        losses = compute_paired_losses(session, logits, batch, 0.5)
        return losses | {"likelihood": self.weight * session.mean(likelihood, batch)}

    def after_update(self, session: Session) -> None:
        head = get_last_linear(session.model)
        with torch.no_grad():
            head.bias.copy_(-head.weight.square().sum(1) / 2)
