"""Domain alignment between clean and adversarial features."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.data.batch import Batch
from casemate.engine import Addon, Losses, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.engine.method import PoolUse
from casemate.methods.shared.forward_passes import concatenate_batches, use_trainable_eval_mode
from casemate.methods.shared.heads import extract_features
from casemate.methods.shared.losses import compute_scatter_matrix
from casemate.methods.shared.session_utils import predict_classes
from casemate.methods.shared.unlabelled import sample_for_addon
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt

# Squared bandwidths of the Gaussian kernels, as multiples of the median squared distance.
BANDWIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


@register(
    "addon",
    "coral-mmd",
    paper="after Sun and Saenko 2016; Long et al. 2015",
    cost="2 passes, and steps + 2.5 more with unlabelled data",
    standing="baseline",
    departs="Deep CORAL and DAN align two data sets. Their use here, and the weights, come from no "
    "paper.",
)
@dataclass(frozen=True, kw_only=True)
class CoralMmd(Addon):
    """Match the distributions of clean and adversarial features, after Deep CORAL and DAN.

    Args:
        coral: Weight of the distance between the feature covariances.
        mmd: Weight of the squared maximum mean discrepancy.
        steps: Attack steps on unlabelled examples. Labelled ones use the method's attack.
    """

    pool_use: ClassVar[PoolUse] = "optional"

    coral: NonNegativeFloat = 1.0
    mmd: NonNegativeFloat = 1.0
    steps: PositiveInt = 10

    def feed(self, session: Session, batch: Batch) -> Batch:
        if unlabelled := sample_for_addon(session, len(batch), "coral-mmd"):
            unlabelled = replace(unlabelled, targets=predict_classes(session.model, unlabelled))
            attack = build_multi_step_attack(self.steps)
            attacked = session.attack(unlabelled, attack, Misclassify(unlabelled.targets))
            session.step_cache["coral-mmd"] = unlabelled, attacked
        return batch

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if unlabelled := session.step_cache.get("coral-mmd"):
            batch = concatenate_batches(batch, unlabelled[0])
            adversarial = concatenate_batches(adversarial, unlabelled[1])
        with use_trainable_eval_mode(session.model, batch_statistics=True):
            features = extract_features(session.model, concatenate_batches(batch, adversarial))
        domains = [session.ranks.joined(domain) for domain in features.chunk(2)]
        terms = {"coral": (self.coral, compute_coral_loss), "mmd": (self.mmd, compute_squared_mmd)}
        return {name: weight * term(*domains) for name, (weight, term) in terms.items() if weight}


def compute_coral_loss(source: Tensor, target: Tensor) -> Tensor:
    """Compute the Deep CORAL distance between the covariances of `source` and `target`."""
    difference = compute_scatter_matrix(source) - compute_scatter_matrix(target)
    return (difference / max(1, len(source) - 1)).square().mean() / 4


def compute_squared_mmd(source: Tensor, target: Tensor) -> Tensor:
    """Compute the biased squared MMD of `source` and `target`, which is 0 for a permutation."""
    joint = torch.cat([source, target])
    joint = joint - joint.mean(0)
    norms = joint.square().sum(1)
    distances = (norms[:, None] + norms - 2 * joint @ joint.T).clamp_min(0)
    scaled = distances / distances.detach().median().clamp_min(1e-12)
    kernel = torch.stack([(-scaled / width).exp() for width in BANDWIDTHS]).sum(0)
    count = len(source)
    within = kernel[:count, :count].mean() + kernel[count:, count:].mean()
    return within - 2 * kernel[:count, count:].mean()
