"""Denoisers that are trained on features, on pixels and against a critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from casemate.attacks.base import Attack
from casemate.attacks.gradient.ssp import Ssp
from casemate.data.batch import Batch
from casemate.defenses.checks import require_instance
from casemate.defenses.critic import CRITIC, add_critic
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.image.base import apply_separable
from casemate.defenses.purifiers.image.jpeg import BLOCK_SIZE, build_block_dct
from casemate.defenses.purifiers.learned.base import register_learned_purifier
from casemate.defenses.purifiers.learned.denoisers.base import ResidualDenoiser
from casemate.defenses.tensor_ops import get_cached_tensor
from casemate.engine.method import Losses
from casemate.models.loading.factory import build_model
from casemate.models.stages import Transform
from casemate.runtime.constraints import NonNegativeFloat

FEATURES = "features"


@dataclass(eq=False, kw_only=True)
class GanDenoiser(ResidualDenoiser):
    """A denoiser trained against a critic that distinguishes restored images from clean ones.

    Args:
        realism: The weight of the adversarial loss; the relative feature error has weight 1.
        features: A pretrained feature extractor, such as torchvision:vgg16; by default the
            classifier.
        layer: The name of the feature layer; by default one in the middle.
    """

    pixel_weight: ClassVar[float] = 1.0

    realism: NonNegativeFloat = 0.005
    features: str | None = None
    layer: str | None = None

    def __post_init__(self) -> None:
        require_instance("features", self.features, str | None, "a string")
        require_instance("layer", self.layer, str | None, "a string")
        super().__post_init__()

    @classmethod
    def drop_external_options(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"features": None, "layer": None} if stored.get("features") else stored

    def prepare(self, lesson: Lesson) -> None:
        shape, dtype = self.shape or (), self.network.stem.weight.dtype
        add_critic(lesson.session, self, shape[0], self.width)
        if self.features:
            network = build_model(self.features, input_shape=shape, classes=None)[0]
            lesson.session.networks.add(FEATURES, network.to(dtype), trained_by=None)

    def build_feature_attack(self, lesson: Lesson) -> Ssp:
        network = lesson.session.networks.get(FEATURES)
        return Ssp(steps=self.steps, network=network, layer=self.layer)

    def compute_restoration_losses(self, lesson: Lesson, restored: Tensor, batch: Batch) -> Losses:
        features = partial(self.build_feature_attack(lesson).extract_features, lesson.classifier)
        with torch.no_grad():
            clean = features(batch)
        distance = (features(batch.with_inputs(restored.clamp(0, 1))) - clean).abs().mean()
        return {
            # Networks differ widely in the scale of their features.
            FEATURES: distance / clean.abs().mean().clamp_min(1e-12),
            "pixels": self.pixel_weight * (restored - batch.x).square().mean(),
        }

    def compute_critic_loss(self, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
        """Return a loss that is low when `real_scores` exceed `fake_scores`."""
        return (functional.softplus(-real_scores) + functional.softplus(fake_scores)).mean()

    def step(self, lesson: Lesson, batch: Batch) -> None:
        critic, fakes = lesson.session.networks[CRITIC], []
        inputs = self.corrupt_batch(lesson, batch)

        def compute_critic_scores(restored: Tensor) -> Sequence[Tensor]:
            return critic(2 * torch.cat([batch.x, restored]) - 1).to(inputs.dtype).chunk(2)

        def compute_losses() -> Losses:
            restored = self.restore_unclipped(inputs)
            fakes.append(restored.detach().clamp(0, 1))
            real_scores, fake_scores = compute_critic_scores(restored.clamp(0, 1))
            realism = self.realism * self.compute_critic_loss(fake_scores, real_scores)
            return self.compute_restoration_losses(lesson, restored, batch) | {"realism": realism}

        lesson.update_weights(compute_losses)
        lesson.update_weights(
            lambda: {CRITIC: self.compute_critic_loss(*compute_critic_scores(fakes[-1]))}, CRITIC
        )


@register_learned_purifier(
    "nrp", paper="Naseer et al. 2020", cost="1 pass of a U-Net", standing="overstated"
)
@dataclass(eq=False, kw_only=True)
class Nrp(GanDenoiser):
    """A denoiser trained without labels, on attacks that displace hidden features."""

    pixel_weight = 0.01

    def build_attack(self, lesson: Lesson) -> Attack:
        return self.build_feature_attack(lesson)

    def compute_critic_loss(self, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
        """Return the relativistic loss, which depends only on the difference of the scores."""
        return functional.softplus(fake_scores - real_scores).mean()


@register_learned_purifier(
    "gcn", paper="Yuan and He 2020", cost="2 DCTs and 1 pass of a U-Net", standing="overstated"
)
@dataclass(eq=False, kw_only=True)
class Gcn(GanDenoiser):
    """Quantise the image's block DCT at random, and clean the result with a network.

    Args:
        quantum: The quantisation step of a coefficient, in 8-bit levels.
    """

    stochastic = True
    gradient = "none"

    quantum: Annotated[float, Interval(ge=0.01)] = 10.0

    def quantise_dct(self, x: Tensor) -> Tensor:
        """Quantise the block DCT of `x` by unbiased stochastic rounding."""
        height, width = x.shape[2:]
        padding = [0, -width % BLOCK_SIZE, 0, -height % BLOCK_SIZE]
        padded = functional.pad(x.detach(), padding, "replicate")
        rows, columns = (get_cached_tensor(x, build_block_dct, side) for side in padded.shape[2:])
        with torch.autocast(x.device.type, enabled=False):
            exact = apply_separable(padded.contiguous(), rows, columns) * (255 / self.quantum)
            rounded = (exact + torch.rand_like(exact)).floor() * (self.quantum / 255)
            return apply_separable(rounded, rows.T, columns.T)[:, :, :height, :width]

    def restore_unclipped(self, x: Tensor) -> Tensor:
        return super().restore_unclipped(self.quantise_dct(x))

    def stand_ins(self) -> Sequence[Transform]:
        return (self.denoise_unquantised, *super().stand_ins())

    def denoise_unquantised(self, x: Tensor) -> Tensor:
        """Apply only the network to `x`, as the quantiser is the identity in expectation."""
        return super().restore_unclipped(x).clamp(0, 1)
