"""Methods that train on images decoded from the model's own features."""

from dataclasses import dataclass
from typing import Annotated, cast

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn.functional import multi_margin_loss

from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.methods.generative.base import ResynthesisMethod
from casemate.methods.generative.networks import (
    DECODER,
    ImageGenerator,
    add_auxiliary_network,
    compute_logits_and_codes,
    compute_reconstruction_loss,
    get_decoder,
)
from casemate.methods.registration import register_generative_method
from casemate.methods.shared.heads import add_head, count_features
from casemate.methods.shared.session_utils import sample_wrong_classes
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.rows import normalise_examples

SVM = "svm"
ATTENTION_RANK = 32
RIDGE = 0.01


@register_generative_method(
    "cae-at",
    paper="after Bai et al. 2017",
    modalities=("image",),
    cost="2.5 passes and a decoder's",
    standing="baseline",
    departs="The loss is our choice: cross-entropy on real and decoded images, plus the decoder's "
    "squared error. The decoder reads the last features and does not mirror the model.",
)
@dataclass(frozen=True, kw_only=True)
class CaeAt(ResynthesisMethod):
    """Also train on a decoder's reconstructions from the model's features; no attack is run.

    The decoder's error trains the model too. The model must end in nn.Linear.

    Args:
        warm_up: Fraction of the run before the model trains on decoded images.
        width: Channels of the decoder's layers.
        share: Fraction of the batch that is decoded for the second cross-entropy.
        weight: Weight of the decoder's mean squared error.
    """

    warm_up: Annotated[float, Interval(ge=0.01, le=0.95)] = 0.2
    share: Annotated[float, Interval(ge=0.01, le=1)] = 1.0
    weight: NonNegativeFloat = 20.0

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        add_head(session, DECODER, ImageGenerator(session, count_features(session), self.width))

    def synthesise_inputs(self, session: Session, batch: Batch) -> Tensor:
        return get_decoder(session)(compute_logits_and_codes(session, batch)[1])

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits, codes = compute_logits_and_codes(session, batch)
        losses = {
            "clean": session.cross_entropy(logits, batch),
            "reconstruction": self.weight * compute_reconstruction_loss(session, codes, batch),
        }
        if self.warm_up_phase.is_active(session):
            return losses
        return losses | super().loss(session, batch, adversarial)


class AttentiveSvm(nn.Module):
    """A linear SVM for each pair of classes, on features that an attention layer has weighted."""

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(
            nn.Linear(feature_count, ATTENTION_RANK),
            nn.Linear(ATTENTION_RANK, feature_count),
            nn.Tanh(),
        )
        self.planes = nn.Linear(feature_count, class_count)

    def compute_attention(self, codes: Tensor) -> Tensor:
        """Compute a weight for each feature of `codes`, with mean 1."""
        return self.attend(codes).softmax(1) * codes.shape[1]

    def compute_loss(self, codes: Tensor, targets: Tensor) -> Tensor:
        hinge = multi_margin_loss(self.planes(self.compute_attention(codes) * codes), targets)
        return hinge + RIDGE * self.planes.weight.square().sum(1).mean()

    def compute_normals(
        self, codes: Tensor, source_classes: Tensor, target_classes: Tensor
    ) -> Tensor:
        """Compute each boundary's unit normal towards `target_classes`, with attention fixed."""
        normals = self.planes.weight[target_classes] - self.planes.weight[source_classes]
        return normalise_examples(self.compute_attention(codes) * normals, 2)


@register_generative_method(
    "ladder",
    paper="after Zhou et al. 2019",
    modalities=("image",),
    cost="1.5 passes and a decoder's",
    standing="baseline",
    departs="The decoder and the SVM follow the features while the model trains, where the paper "
    "fits them to a finished model and retrains it. One SVM serves all pairs of classes.",
)
@dataclass(frozen=True, kw_only=True)
class Ladder(ResynthesisMethod):
    """Train on features moved along an SVM's normal and decoded; it ignores the threat.

    Each example moves towards a random other class and keeps its label. The model must end in
    nn.Linear.

    Args:
        warm_up: Fraction of the run before the model trains on decoded images.
        width: Channels of the decoder's layers.
        share: Fraction of each batch that is replaced.
        distance: Maximum move, as a fraction of the norm of the standardised features. Each
            example's is sampled uniformly up to it.
    """

    distance: NonNegativeFloat = 1.0

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        size = count_features(session)
        add_auxiliary_network(session, DECODER, ImageGenerator(session, size, self.width))
        add_auxiliary_network(session, SVM, AttentiveSvm(size, session.model.class_count), "adamw")

    def step(self, session: Session, batch: Batch) -> None:
        with session.model.freeze_module(), torch.no_grad():
            codes = compute_logits_and_codes(session, batch)[1]

        def compute_losses() -> Losses:
            return {"reconstruction": compute_reconstruction_loss(session, codes, batch)}

        session.update(compute_losses, optimiser=DECODER)
        svm = _get_svm(session)
        session.update(lambda: {SVM: svm.compute_loss(codes, batch.targets)}, optimiser=SVM)
        super().step(session, batch)

    def synthesise_inputs(self, session: Session, batch: Batch) -> Tensor:
        codes = compute_logits_and_codes(session, batch)[1]
        target_classes = sample_wrong_classes(session, batch)
        lengths = session.random.uniform(codes[:, :1], 0, self.distance * codes.shape[1] ** 0.5)
        normals = _get_svm(session).compute_normals(codes, batch.targets, target_classes)
        return get_decoder(session)(codes + lengths * normals)


def _get_svm(session: Session) -> AttentiveSvm:
    return cast(AttentiveSvm, session.networks[SVM])
