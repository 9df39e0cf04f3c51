"""Adversarial fine-tuning of a pretrained model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.gradient.apgd import ApgdCe
from casemate.attacks.gradient.pgd import Pgd
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.methods.registration import register_efficient_method
from casemate.methods.shared.forward_passes import use_trainable_eval_mode
from casemate.methods.shared.heads import LossOnlyGoal
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples

ORIGINAL = "finetune.original"


@dataclass(frozen=True, eq=False)
class MaximiseFeatureDistance(LossOnlyGoal):
    """Maximise the squared distance between the features and `reference`."""

    reference: Tensor

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return model.features(batch, exact=exact)[1]

    def loss(self, outputs: Tensor) -> Tensor:
        return flatten_examples(outputs - self.reference).square().sum(1)


@register_efficient_method(
    "finetune",
    paper="Singh et al. 2023; Schlarmann et al. 2024",
    cost="steps + 2 passes",
    standing="holds up",
    departs="Augmentation and `ema` must be added separately.",
)
@dataclass(frozen=True, kw_only=True)
class Finetune(Method):
    """Fine-tune a trained model with a short APGD, or without labels by preserving its features.

    Singh et al. combine it with augmentation and the add-on ema.

    Args:
        label_free: Use FARE: keep the features of attacked inputs near the initial model's clean
            features. The last layer and batch norm statistics are unchanged, and only validation
            reads labels.
        steps: Number of attack steps; by default 2 of APGD, or 10 of PGD when label-free.
    """

    label_free: bool = False
    steps: PositiveInt | None = None

    def prepare(self, session: Session) -> None:
        if self.label_free:
            session.networks.add(ORIGINAL, session.model.module, trained_by=None)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        if not self.label_free:
            return session.attack(batch, ApgdCe(steps=self.steps or 2, stop_early=False))
        attack = Pgd(steps=self.steps or 10, keep_best=False)
        return session.attack(batch, attack, _build_fare_goal(session, batch))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if not self.label_free:
            return super().loss(session, batch, adversarial)
        with use_trainable_eval_mode(session.model):
            _, features = session.model.features(adversarial)
        return {"displacement": _build_fare_goal(session, batch).loss(features).mean()}


def _build_fare_goal(session: Session, batch: Batch) -> MaximiseFeatureDistance:
    original = session.view_of(session.networks[ORIGINAL])
    with torch.no_grad():
        return MaximiseFeatureDistance(original.features(batch)[1])
