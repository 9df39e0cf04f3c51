"""Purification by a class-conditional variational auto-encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

from casemate.data.batch import Batch
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import ImageLearner, register_learned_purifier
from casemate.defenses.purifiers.learned.generative.encoder_decoder import ConvDecoder, ConvEncoder
from casemate.defenses.tensor_ops import apply_in_chunks
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.models.stages import Transform
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.rows import flatten_examples

RECONSTRUCTION_WEIGHT = 0.01
CHUNK_VALUES = 2**19


@register_learned_purifier(
    "puvae", paper="Hwang et al. 2019", cost="1 decoding for each class", standing="overstated"
)
@dataclass(eq=False, kw_only=True)
class PuVae(ImageLearner):
    """Reconstruct an image conditioned on each class, and keep the nearest reconstruction.

    Args:
        latent: The dimension of the latent code.
        noise: The fraction of the posterior's standard deviation that is sampled at inference.
        kl_weight: The weight of the KL divergence from the prior. If it is too low, every class
            can reconstruct any image.
        class_weight: The weight of the classification loss on the reconstruction.
    """

    gradient = "unreliable"
    preset = Preset(epochs=5, batch_size=64, learning_rate=0.06, ramp=0)

    width: int = 16
    latent: Annotated[int, Interval(ge=1, le=1024)] = 32
    noise: NonNegativeFloat = 0.1
    kl_weight: NonNegativeFloat = 0.03
    class_weight: NonNegativeFloat = 1.0

    @property
    def stochastic(self) -> bool:
        return self.noise > 0

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        hidden = 8 * self.width
        self.encoder = ConvEncoder(shape, hidden, self.width)
        self.posterior = nn.Sequential(
            nn.Linear(hidden + classes, hidden), nn.SiLU(), nn.Linear(hidden, 2 * self.latent)
        )
        self.decoder = ConvDecoder(self.latent + classes, shape, self.width)

    def reconstruct_per_class(self, x: Tensor, noise: float) -> tuple[Tensor, Tensor]:
        """Return the reconstruction of `x` under each class, and its root mean squared error."""
        labels = torch.eye(self.classes or 0, dtype=x.dtype, device=x.device)
        features = self.encoder(x).repeat_interleave(len(labels), 0)
        logits = self._sample_and_decode(features, labels.repeat(len(x), 1), noise)[0]
        images = logits.sigmoid().unflatten(0, (len(x), -1))
        return images, (images - x[:, None]).flatten(2).norm(dim=2) / x[0].numel() ** 0.5

    def restore_images(self, x: Tensor) -> Tensor:
        return apply_in_chunks(self._select_nearest, x, CHUNK_VALUES // (self.classes or 1))

    def _select_nearest(self, x: Tensor) -> Tensor:
        images, errors = self.reconstruct_per_class(x, self.noise)
        return images[torch.arange(len(x), device=x.device), errors.argmin(1)]

    def stand_ins(self) -> Sequence[Transform]:
        return (self.blend_reconstructions, *super().stand_ins())

    def blend_reconstructions(self, x: Tensor) -> Tensor:
        """Blend the reconstructions of `x` by a softmax scaled to the gap between the best two."""
        images, errors = self.reconstruct_per_class(x, 0)
        nearest = errors.detach().topk(2, largest=False).values
        temperature = nearest.diff().maximum(0.1 * errors.detach().std(1, keepdim=True)) + 1e-12
        weights = (-errors / temperature).softmax(1)
        return (weights[:, :, None, None, None] * images.detach()).sum(1)

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        x = batch.x
        labels = torch.eye(self.classes or 0, dtype=x.dtype, device=x.device)[batch.targets]
        logits, mean, log_variance = self._sample_and_decode(self.encoder(x), labels, 1)
        error = functional.binary_cross_entropy_with_logits(logits, x, reduction="none")
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1) / 2
        scores = lesson.classifier.logits(batch.with_inputs(logits.sigmoid()))
        return {
            "reconstruction": RECONSTRUCTION_WEIGHT * flatten_examples(error).sum(1).mean(),
            "divergence": self.kl_weight * divergence.mean(),
            "classification": self.class_weight * lesson.session.cross_entropy(scores, batch),
        }

    def _sample_and_decode(
        self, features: Tensor, labels: Tensor, noise: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pixel logits, and the mean and log variance of the latent code."""
        moments = self.posterior(torch.cat([features, labels], 1)).to(labels.dtype)
        mean, log_variance = moments.chunk(2, 1)
        code = mean + noise * (log_variance / 2).exp() * torch.randn_like(mean) if noise else mean
        return self.decoder(torch.cat([code, labels], 1)), mean, log_variance
