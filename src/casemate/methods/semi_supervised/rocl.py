"""Robust contrastive learning (RoCL): label-free robust features with a linear classifier."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn.functional import normalize

from casemate.data.batch import Batch
from casemate.engine import Losses, Objective, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.engine.method import PoolUse
from casemate.engine.presets import Preset
from casemate.errors import CasemateError
from casemate.methods.registration import register_semi_supervised_method
from casemate.methods.semi_supervised.views import sample_image_view
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.heads import (
    HeadGoal,
    LossOnlyGoal,
    add_head,
    count_features,
    extract_features,
    extract_frozen_features,
    get_last_linear,
)
from casemate.methods.shared.session_utils import take_sample_batch
from casemate.methods.shared.unlabelled import SemiSupervised
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt

PROJECTOR, SECOND_VIEW = "rocl.projector", "rocl.partner"
# The authors' projector takes 512 features through 2,048 to 128.
PROJECTOR_EXPANSION, MAX_PROJECTOR_WIDTH, PROJECTION_SIZE = 4, 2048, 128


@dataclass(frozen=True, eq=False)
class MaximiseContrastiveLoss(LossOnlyGoal):
    """Maximise the NT-Xent loss between each projection and its `positive`."""

    positive: Tensor
    temperature: float

    def loss(self, outputs: Tensor) -> Tensor:
        return compute_nt_xent([outputs, self.positive], self.temperature)[: len(outputs)]


def compute_nt_xent(views: list[Tensor], temperature: float) -> Tensor:
    """Compute the NT-Xent loss at `temperature` for each row of `views`.

    As in the authors' code, a row gets a gradient only from its own loss.
    """
    rows = normalize(torch.cat(views))
    index = torch.arange(len(rows), device=rows.device)
    is_self, example = index[:, None] == index, index % len(views[0])
    log_p = (rows @ rows.detach().T / temperature).masked_fill(is_self, -torch.inf).log_softmax(1)
    return -log_p.where((example[:, None] == example) & ~is_self, 0).sum(1)


@register_semi_supervised_method(
    "rocl",
    paper="Kim et al. 2020",
    cost="steps + 3.5 passes",
    standing="baseline",
    departs="The last layer also follows the detached features from the start, so that validation "
    "can choose a checkpoint. It is fitted to attacked inputs unless `robust_fit` is off. Images "
    "get built-in views (resized crop, flip, colour); other inputs get theirs from `augment`.",
)
@dataclass(frozen=True, kw_only=True)
class Rocl(SemiSupervised):
    """Learn features by adversarial contrastive learning, then fit only the last layer.

    Requires many epochs. The last layer trains on detached features from the start, so that
    validation is meaningful. Non-image inputs get their two views from `augment`.

    Args:
        share: Fraction of each batch that comes from the unlabelled data, if there is any.
        steps: Number of attack steps.
        temperature: Temperature of the contrastive loss.
        weight: Weight of the further term that pairs the attacked view with the other one.
        fitting: Final fraction of the run, which trains only the last layer.
        robust_fit: Fit that layer to adversarial inputs instead of clean ones.
    """

    pool_use: ClassVar[PoolUse] = "optional"
    preset: ClassVar[Preset] = Preset(epochs=100)

    steps: PositiveInt = 7
    temperature: Annotated[float, Interval(ge=0.001)] = 0.5
    weight: NonNegativeFloat = 1 / 256
    fitting: Annotated[float, Interval(ge=0, le=0.99)] = 0.25
    robust_fit: bool = True

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        if take_sample_batch(session).x.ndim != 4 and session.recipe.augment is None:
            raise CasemateError(
                "The method rocl needs two views of each input, and has built-in views only for "
                "images; set augment to a function that randomly distorts a batch."
            )
        width, last = count_features(session), get_last_linear(session.model)
        is_head = (last.in_features, last.out_features) == (width, session.model.class_count)
        if not is_head or not last.weight.requires_grad:
            raise CasemateError(
                "The method rocl needs a model that ends in a trainable nn.Linear with one output "
                "for each class; change the head, or use rst."
            )
        hidden = min(PROJECTOR_EXPANSION * width, MAX_PROJECTOR_WIDTH)
        layers = nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, PROJECTION_SIZE)
        add_head(session, PROJECTOR, nn.Sequential(*layers))

    def feed(self, session: Session, batch: Batch) -> Batch:
        if self._is_fitting(session):
            return session.augmented(batch)
        batch = self.mix_unlabelled(session, batch)
        session.step_cache[SECOND_VIEW] = _sample_view(session, batch)
        return _sample_view(session, batch)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        attack = build_multi_step_attack(self.steps)
        if self._is_fitting(session):
            return session.attack(batch, attack) if self.robust_fit else batch
        projector = session.networks[PROJECTOR]
        positive = projector(extract_frozen_features(session, session.step_cache[SECOND_VIEW]))
        goal = HeadGoal(MaximiseContrastiveLoss(positive.detach(), self.temperature), projector)
        return session.attack(batch, attack, goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if self._is_fitting(session):
            return {"last layer": session.cross_entropy(session.model.logits(adversarial), batch)}
        views = concatenate_batches(batch, session.step_cache[SECOND_VIEW], adversarial)
        features = extract_features(session.model, views)
        labelled, _ = self.get_batch_slices(session, batch)
        projections = session.networks[PROJECTOR](features).chunk(3)
        first, second, attacked = (session.ranks.joined(view) for view in projections)
        logits = get_last_linear(session.model)(features[labelled].detach())
        return {
            "contrast": compute_nt_xent([first, second, attacked], self.temperature).mean(),
            "pairing": self.weight * compute_nt_xent([attacked, second], self.temperature).mean(),
            "last layer": session.cross_entropy(logits, batch.select(labelled)),
        }

    def around_update(
        self, session: Session, objective: Objective, descend: Callable[[], None]
    ) -> None:
        if not self._is_fitting(session):
            descend()
            return
        # The optimiser skips parameters whose gradient is None.
        session.model.module.zero_grad()
        with session.model.freeze_module():
            get_last_linear(session.model).requires_grad_()
            descend()

    def _is_fitting(self, session: Session) -> bool:
        return session.progress > 1 - self.fitting


def _sample_view(session: Session, batch: Batch) -> Batch:
    if batch.x.ndim != 4:
        return session.augmented(batch)
    low, high = (torch.as_tensor(bound) for bound in session.full_threat.input_bounds)
    view = sample_image_view(batch.x, session.random)
    return batch.with_inputs(view.clamp(float(low.min()), float(high.max())))
