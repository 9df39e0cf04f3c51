"""Self-supervised rotation prediction under attack."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from casemate.attacks.goals import Misclassify
from casemate.data.batch import Batch
from casemate.engine import Addon, Losses, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.engine.method import PoolUse
from casemate.errors import CasemateError
from casemate.methods.shared.forward_passes import concatenate_batches, use_trainable_eval_mode
from casemate.methods.shared.heads import HeadGoal, add_head, count_features, extract_features
from casemate.methods.shared.session_utils import take_sample_batch
from casemate.methods.shared.unlabelled import sample_for_addon
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt

NAME = "rotation"
ROTATION_COUNT = 4


@register(
    "addon",
    NAME,
    paper="Hendrycks et al. 2019",
    modalities=("image",),
    cost="4 × (steps + 1) passes",
    standing="baseline",
    departs="The rotated copies have a separate forward pass, which does not update batch norm's "
    "running statistics.",
)
@dataclass(frozen=True, kw_only=True)
class Rotation(Addon):
    """Train an auxiliary head to predict the rotation (0, 90, 180 or 270°) of attacked images.

    With unlabelled data, half of the rotated images are unlabelled.

    Args:
        weight: Weight of the head's cross-entropy.
        steps: Number of attack steps on the head.
    """

    pool_use: ClassVar[PoolUse] = "optional"

    weight: NonNegativeFloat = 0.5
    steps: PositiveInt = 10

    def prepare(self, session: Session) -> None:
        shape = tuple(take_sample_batch(session).x.shape[1:])
        if len(shape) != 3 or shape[1] != shape[2]:
            raise CasemateError(
                f"The add-on rotation requires square images, got shape {shape}; crop the images "
                "or remove the add-on."
            )
        add_head(session, NAME, nn.Linear(count_features(session), ROTATION_COUNT))

    def feed(self, session: Session, batch: Batch) -> Batch:
        images, half = batch, len(batch) // 2
        if unlabelled := sample_for_addon(session, len(batch) - half, NAME):
            images = concatenate_batches(batch.select(slice(half)), unlabelled)
        rotated = [images.with_inputs(images.x.rot90(k, (2, 3))) for k in range(ROTATION_COUNT)]
        copies = concatenate_batches(*rotated)
        rotations = torch.arange(len(copies), device=session.device) // len(images)
        goal = HeadGoal(Misclassify(rotations), session.networks[NAME])
        copies = replace(copies, targets=rotations)
        session.step_cache[NAME] = session.attack(copies, build_multi_step_attack(self.steps), goal)
        return batch

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        copies = session.step_cache[NAME]
        # Batch norm's running statistics are for upright images.
        with use_trainable_eval_mode(session.model, batch_statistics=True):
            logits = session.networks[NAME](extract_features(session.model, copies))
        return {NAME: self.weight * cross_entropy(logits, copies.targets)}
