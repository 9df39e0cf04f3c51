"""Fully connected auto-encoders that differ in their training data and loss."""

import math
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from casemate.data.batch import Batch
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import ImageLearner, register_learned_purifier
from casemate.defenses.purifiers.learned.denoisers.base import AdversarialDenoiser
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.errors import CasemateError
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.rows import flatten_examples

GU_2014 = "Gu and Rigazio 2014"
COST = "4 linear layers"
DEFAULT_WIDTH = 256
MAX_WEIGHTS = 2**24


@dataclass(eq=False, kw_only=True)
class DenseAutoencoder(ImageLearner):
    """A dense auto-encoder with three hidden layers, the middle one half as wide."""

    preset = Preset(epochs=10, batch_size=128, learning_rate=0.06, ramp=0)

    width: int = DEFAULT_WIDTH

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        values = math.prod(shape)
        if values * self.width > MAX_WEIGHTS:
            raise CasemateError(
                f"Dense layers for images of shape {shape} take gigabytes to train; choose a "
                "convolutional denoiser, such as pixel-denoiser, or lower width."
            )
        sizes = (values, self.width, math.ceil(self.width / 2), self.width, values)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))

    def compute_activations(self, x: Tensor) -> list[Tensor]:
        """Return the output of each layer for `x`: ELUs, and finally a sigmoid."""
        *hidden, last = self.layers
        outputs = [flatten_examples(x) - 0.5]
        for layer in hidden:
            outputs.append(functional.elu(layer(outputs[-1])))
        return [*outputs[1:], last(outputs[-1]).to(x.dtype).sigmoid()]

    def restore_images(self, x: Tensor) -> Tensor:
        return self.compute_activations(x)[-1].view(x.shape)


@register_learned_purifier("ae", paper=GU_2014, cost=COST, standing="broken")
@dataclass(eq=False, kw_only=True)
class Ae(DenseAutoencoder, AdversarialDenoiser):
    """An auto-encoder trained to map attacked images, and clean ones, to the clean image."""


@register_learned_purifier("dae", paper=GU_2014, cost=COST, standing="broken")
@dataclass(eq=False, kw_only=True)
class Dae(DenseAutoencoder):
    """An auto-encoder trained to remove Gaussian noise, which needs no attack.

    Args:
        sigma: The standard deviation of the noise, which is added only in training.
    """

    sigma: NonNegativeFloat = 0.1

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        noisy = batch.x + self.sigma * lesson.session.random.normal(batch.x)
        return {"pixels": (self.restore_images(noisy) - batch.x).square().mean()}


@register_learned_purifier(
    "cae", paper=f"Rifai et al. 2011; {GU_2014}", cost=COST, standing="broken"
)
@dataclass(eq=False, kw_only=True)
class Cae(DenseAutoencoder):
    """An auto-encoder of clean images, with a penalty on the Jacobian of each layer.

    Args:
        weight: The weight of the Jacobians' squared norms, relative to an image's squared error.
    """

    weight: NonNegativeFloat = 0.003

    def compute_jacobian_penalty(self, activations: list[Tensor]) -> Tensor:
        """Return the summed squared Frobenius norms of the layers' Jacobians, per example."""
        *hidden, image = activations
        slopes = [*(output.clamp_max(0) + 1 for output in hidden), image * (1 - image)]
        rows = [weight.square().sum(1) for weight in self.layers.parameters() if weight.ndim == 2]
        terms = ((slope**2 * row).sum(1) for slope, row in zip(slopes, rows, strict=True))
        return sum(terms, image.new_zeros(()))

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        activations, clean = self.compute_activations(batch.x), flatten_examples(batch.x)
        error = (activations[-1] - clean).square().mean()
        penalty = self.weight * self.compute_jacobian_penalty(activations).mean()
        return {"pixels": error, "contraction": penalty / clean.shape[1]}
