"""MagNet: an auto-encoder of clean images, as a detector and as a reformer."""

from dataclasses import dataclass
from typing import Annotated, ClassVar
from weakref import WeakKeyDictionary

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.checks import require_fitted_shape, require_instance
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import compute_safe_log, is_grey_image
from casemate.defenses.learner import Learner, Lesson
from casemate.defenses.purifiers.image.base import require_images
from casemate.defenses.purifiers.learned.unet import UNet
from casemate.defenses.registration import register_image_detector
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.errors import require_number
from casemate.models.observation import Observation
from casemate.models.stages import attach_surrogate_gradient
from casemate.runtime.rows import flatten_examples

GREY_NOISE, COLOUR_NOISE = 0.1, 0.025

# `score` and `answer` share one forward pass over the reformed inputs.
_reformed_cache: WeakKeyDictionary[Observation, dict["Magnet", Observation]] = WeakKeyDictionary()


@register_image_detector("magnet", paper="Meng and Chen 2017", cost="an auto-encoder and 1 pass")
@dataclass(eq=False, kw_only=True)
class Magnet(Learner, Detector):
    """Reject inputs that a denoising auto-encoder changes much, and classify its output.

    The scores are the logs of the mean absolute error, the mean squared error and, for each
    temperature, the Jensen-Shannon divergence between the predictions before and after.

    Args:
        noise: The standard deviation of the training noise; by default 0.1 for grey images and
            0.025 for colour.
        temperatures: The softmax temperature of each divergence.
        reform: Whether the classifier is given the auto-encoder's output.
        width: Channels of the auto-encoder's first convolution.
    """

    preset: ClassVar[Preset] = Preset(epochs=5, ramp=0, learning_rate=0.02)

    noise: Annotated[float, Interval(ge=1e-6, le=1)] | None = None
    temperatures: tuple[float, ...] = (10.0, 40.0)
    reform: bool = True
    width: Annotated[int, Interval(ge=1, le=512)] = 16

    def __post_init__(self) -> None:
        require_instance("temperatures", self.temperatures, list | tuple, "a list")
        for temperature in self.temperatures:
            require_number("Each of temperatures", temperature, minimum=1e-3)
        self.expect_scores(2 + len(self.temperatures))
        super().__post_init__()

    @property
    def answers(self) -> bool:  # type: ignore[override]
        return self.reform

    def resolve_options(self, shape: tuple[int, ...], sample: Observation) -> None:
        require_images(self, shape)

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.network = UNet(shape[0], shape[0], min(shape[1:]), self.width)
        self._noise_std = self.noise or (GREY_NOISE if is_grey_image(shape) else COLOUR_NOISE)

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        noisy = (batch.x + self._noise_std * torch.randn_like(batch.x)).clamp(*self.bounds)
        error = (self._denoise_images(noisy) - batch.x) / self._noise_std
        return {"error": error.square().mean()}

    def reconstruct_images(self, x: Tensor) -> Tensor:
        require_fitted_shape(self, x, self.shape)
        with torch.autocast(x.device.type, enabled=False):
            denoised = self._denoise_images(x)
        return attach_surrogate_gradient(denoised.clamp(*self.bounds), denoised)

    def score(self, seen: Observation) -> Tensor:
        reformed = self._observe_reformed(seen)
        # The clamp has a straight-through gradient, but the error scores need the true one.
        is_clipped = (reformed.x <= self.bounds[0]) | (reformed.x >= self.bounds[1])
        error = flatten_examples(reformed.x.detach().where(is_clipped, reformed.x) - seen.x)
        columns = [compute_safe_log(error.abs().mean(1)), compute_safe_log(error.square().mean(1))]
        jsd = [_compute_log_jsd(seen.logits / t, reformed.logits / t) for t in self.temperatures]
        return torch.stack(columns + jsd, 1)

    def answer(self, seen: Observation) -> Tensor:
        return self._observe_reformed(seen).logits

    def _denoise_images(self, x: Tensor) -> Tensor:
        centred = (2 * x - 1).to(self.network.head.weight.dtype)
        return x + self._noise_std * self.network(centred).to(x.dtype)

    def _observe_reformed(self, observation: Observation) -> Observation:
        cache = _reformed_cache.setdefault(observation, {})
        if self not in cache:
            cache[self] = observation.of(self.reconstruct_images(observation.x))
        return cache[self]


def _compute_log_jsd(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return the log of the Jensen-Shannon divergence."""
    p, q = logits.log_softmax(1), other_logits.log_softmax(1)
    # Expanded around the mean, as the textbook form loses precision for similar distributions.
    skew = ((p - q) / 2).tanh()
    terms = torch.special.xlog1py(1 + skew, skew) + torch.special.xlog1py(1 - skew, -skew)
    exact = ((p.exp() + q.exp()) * terms).sum(1) / 4
    # This approximates a small divergence, but has no upper bound where its gradient vanishes.
    unbounded = ((p.exp() - q.exp()) * (p - q)).sum(1) / 8
    return attach_surrogate_gradient(compute_safe_log(exact), compute_safe_log(unbounded))
