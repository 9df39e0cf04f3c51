"""Objectives that compare the predictions on clean and adversarial inputs."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import one_hot

from casemate.attacks.goals import (
    Diverge,
    Goal,
    Misclassify,
    Target,
    compute_kl_divergence,
    gather_class_logits,
)
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.errors import require_choice
from casemate.methods.baselines import PgdAt
from casemate.methods.objectives.trades import Trades
from casemate.methods.registration import register_objective_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.losses import compute_paired_losses
from casemate.methods.shared.session_utils import compute_frozen_logits, sample_wrong_classes
from casemate.runtime.constraints import NonNegativeFloat

TargetMode = Literal["any", "random", "least-likely"]


@register_objective_method(
    "mart",
    paper="Wang et al. 2020",
    cost="steps + 2 passes",
    standing="overstated",
    departs="The attack starts at the clean input.",
)
@dataclass(frozen=True, kw_only=True)
class Mart(PgdAt):
    """Maximise the margin on adversarial inputs, and regularise low-confidence examples most.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        beta: Weight of the divergence.
    """

    random_start: bool = False
    beta: NonNegativeFloat = 5.0

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        clean, attacked = session.model.logits(batch), session.model.logits(adversarial)
        top_wrong = Misclassify(batch.targets).rank_wrong_classes(attacked.detach(), 1)
        # −log(1 − p) of the top wrong class, in a form that stays finite when p rounds to 1.
        margin = attacked.logsumexp(1) - attacked.scatter(1, top_wrong, -torch.inf).logsumexp(1)
        error_probability = 1 - gather_class_logits(clean.softmax(1), batch.targets)
        divergence = error_probability * compute_kl_divergence(clean, attacked)
        return {
            "adversarial": session.cross_entropy(attacked, batch),
            "margin": session.mean(margin, batch),
            "divergence": self.beta * session.mean(divergence, batch),
        }


@register_objective_method(
    "alp",
    paper="Kannan et al. 2018",
    cost="steps + 2 passes",
    standing="broken",
    departs="The attack is untargeted unless `aim` is set.",
)
@dataclass(frozen=True, kw_only=True)
class Alp(PgdAt):
    """Train on clean and adversarial inputs, and penalise the distance between their logits.

    Engstrom et al. 2018 broke the published models, which were trained on targeted attacks.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        weight: Weight of the mean squared difference of the logits.
        aim: Target class of the attack: any (untargeted), random or least-likely.
    """

    weight: NonNegativeFloat = 0.5
    aim: TargetMode = "any"

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return self._attack_batch(session, batch, self._build_goal(session, batch))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(concatenate_batches(batch, adversarial))
        losses = compute_paired_losses(session, logits, batch, 0.5)
        distance = torch.sub(*logits.chunk(2)).square().mean(1)
        return losses | {"pairing": self.weight * session.mean(distance, batch)}

    def _build_goal(self, session: Session, batch: Batch) -> Goal:
        if self.aim == "any":
            return self.goal(session, batch)
        if self.aim == "random":
            return Target(sample_wrong_classes(session, batch))
        logits = compute_frozen_logits(session.model, batch, batch_statistics=self.batch_statistics)
        return Target(logits.scatter(1, batch.targets[:, None], torch.inf).argmin(1))


@dataclass(frozen=True, eq=False)
class MaximiseSquaredDistance(Diverge):
    """Maximise the squared distance between the probabilities and those of `reference`."""

    def loss(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(1) - self.reference.softmax(1)).square().sum(1)


@register_objective_method(
    "score", paper="Pang et al. 2022", cost="steps + 2.5 passes", standing="holds up"
)
@dataclass(frozen=True, kw_only=True)
class Score(PgdAt):
    """TRADES with squared errors of the probabilities, which bound each example's loss.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat. The clean input has no gradient.
        batch_statistics: Use batch statistics in batch norm during the attack.
        beta: Weight of the distance between the clean and the adversarial probabilities.
        smoothing: Fraction of the label that is spread over the wrong classes.
    """

    beta: NonNegativeFloat = 4.0
    smoothing: Annotated[float, Interval(ge=0, le=0.5)] = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("random_start", self.random_start, (True,))

    def perturb(self, session: Session, batch: Batch) -> Batch:
        clean = compute_frozen_logits(session.model, batch, batch_statistics=self.batch_statistics)
        return self._attack_batch(session, batch, MaximiseSquaredDistance(clean))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        clean = session.model.logits(batch)
        label = torch.full_like(clean, self.smoothing / (clean.shape[1] - 1))
        label.scatter_(1, batch.targets[:, None], 1 - self.smoothing)
        shift = MaximiseSquaredDistance(clean).loss(session.model.logits(adversarial))
        return {
            "clean": session.mean((clean.softmax(1) - label).square().sum(1), batch),
            "shift": self.beta * session.mean(shift, batch),
        }


@register_objective_method(
    "ikl",
    paper="Cui et al. 2023",
    cost="steps + 2.5 passes",
    standing="holds up",
    departs="Add `awp` for the authors' recipe.",
)
@dataclass(frozen=True, kw_only=True)
class Ikl(Trades):
    """TRADES with a decoupled KL divergence, weighted by each class's mean prediction.

    The authors combine it with the add-ons awp and ema.

    Args:
        beta: Weight of the squared changes in pairwise logit differences.
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        batch_statistics: Use batch statistics in batch norm during the attack.
        alpha: Weight of the cross-entropy from the clean prediction to the adversarial one.
        temperature: Softmax temperature of the predictions that are averaged per class and epoch.
    """

    beta: NonNegativeFloat = 20.0
    alpha: NonNegativeFloat = 4.0
    temperature: Annotated[float, Interval(ge=0.01)] = 4.0

    def prepare(self, session: Session) -> None:
        classes = session.model.class_count
        session.state["ikl.totals"] = torch.zeros(classes, classes, device=session.device)
        session.state["ikl.usual"] = session.state["ikl.totals"] + 1 / classes

    def before_epoch(self, session: Session) -> None:
        totals = session.state["ikl.totals"]
        session.ranks.average([totals])
        counts = totals.sum(1, keepdim=True)
        session.state["ikl.usual"] = (totals / counts).where(counts > 0, session.state["ikl.usual"])
        totals.zero_()

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        clean, attacked = session.model.logits(batch), session.model.logits(adversarial)
        softened = (clean.detach() / self.temperature).softmax(1).float()
        session.state["ikl.totals"] += one_hot(batch.targets, clean.shape[1]).float().T @ softened
        gaps = sum_pairwise_squares(clean - attacked, session.state["ikl.usual"][batch.targets])
        agreement = -(clean.detach().softmax(1) * attacked.log_softmax(1)).sum(1)
        return {
            "clean": session.cross_entropy(clean, batch),
            "gaps": self.beta / 4 * session.mean(gaps, batch),
            "agreement": self.alpha * session.mean(agreement, batch),
        }


def sum_pairwise_squares(values: Tensor, weights: Tensor) -> Tensor:
    """Compute Σ w_j w_k (v_j − v_k)² per row of `values`, as twice the variance under `weights`."""
    centred = values - (weights * values).sum(1, keepdim=True)
    return 2 * (weights * centred.square()).sum(1)
