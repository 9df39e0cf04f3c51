"""One U-Net denoiser, with its error measured at four depths of the classifier."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from casemate.attacks.gradient.ssp import capture_layer_inputs
from casemate.data.batch import Batch
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import register_learned_purifier
from casemate.defenses.purifiers.learned.denoisers.base import ResidualDenoiser
from casemate.engine.method import Losses
from casemate.models.classifier import Classifier

_register_denoiser = partial(
    register_learned_purifier, paper="Liao et al. 2018", cost="1 pass of a U-Net", standing="broken"
)


@_register_denoiser("pixel-denoiser")
@dataclass(eq=False, kw_only=True)
class PixelDenoiser(ResidualDenoiser):
    """A denoiser trained on the L1 distance between restored and clean pixels."""

    def compute_restoration_losses(self, lesson: Lesson, restored: Tensor, batch: Batch) -> Losses:
        return {"pixels": (restored - batch.x).abs().mean()}


@_register_denoiser("hgd-fgd")
@dataclass(eq=False, kw_only=True)
class HgdFgd(ResidualDenoiser):
    """A denoiser trained on the L1 distance between the classifier's top convolutional features."""

    def compute_restoration_losses(self, lesson: Lesson, restored: Tensor, batch: Batch) -> Losses:
        with torch.no_grad():
            clean = extract_top_features(lesson.classifier, batch)
        features = extract_top_features(lesson.classifier, batch.with_inputs(restored.clamp(0, 1)))
        return {"features": (features - clean).abs().mean()}


@_register_denoiser("hgd-lgd")
@dataclass(eq=False, kw_only=True)
class HgdLgd(ResidualDenoiser):
    """A denoiser trained on the L1 distance between the classifier's logits."""

    def compute_restoration_losses(self, lesson: Lesson, restored: Tensor, batch: Batch) -> Losses:
        with torch.no_grad():
            clean = lesson.classifier.logits(batch)
        logits = lesson.classifier.logits(batch.with_inputs(restored.clamp(0, 1)))
        return {"logits": (logits - clean).abs().mean()}


@_register_denoiser("hgd-cgd")
@dataclass(eq=False, kw_only=True)
class HgdCgd(ResidualDenoiser):
    """A denoiser trained on the classifier's cross-entropy."""

    def compute_restoration_losses(self, lesson: Lesson, restored: Tensor, batch: Batch) -> Losses:
        logits = lesson.classifier.logits(batch.with_inputs(restored.clamp(0, 1)))
        return {"classification": lesson.session.cross_entropy(logits, batch)}


def extract_top_features(model: Classifier, batch: Batch) -> Tensor:
    """Return the input of the first linear layer after the last convolution of `model`."""
    layers = capture_layer_inputs(model.module, batch, partial(model.logits, batch))
    last_map = max((i for i, layer in enumerate(layers) if layer.ndim > 2), default=-1)
    return layers[min(last_map + 1, len(layers) - 1)]
