"""Purification by diffusion: add noise, and then run the reverse process."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from casemate.data.batch import Batch
from casemate.defenses.checks import RepeatCount, require_instance
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import ImageLearner, register_learned_purifier
from casemate.defenses.purifiers.learned.generative.diffusion_models import (
    DiffusersNoisePredictor,
    NoisePredictor,
    UNetNoisePredictor,
    read_pretrained,
)
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.errors import CasemateError
from casemate.models.observation import Observation

FINE_TUNING_PRESET = Preset(epochs=1, optimiser="adamw", learning_rate=2e-5, ramp=0)


@register_learned_purifier(
    "diffpure", paper="Nie et al. 2022", cost="steps passes of a U-Net", standing="overstated"
)
@dataclass(eq=False, kw_only=True)
class DiffPure(ImageLearner):
    """Add Gaussian noise, and remove it step by step with a diffusion model.

    Each step is a DDPM step between two noise levels, however far apart. Its mean is that of the
    reverse process, so a short chain has less variance than a long one but does not drift.

    Args:
        time: The diffusion time, from 0 to 1. At 0.1, the noise has a standard deviation of 0.17
            for pixels in [0, 1]. Training covers the levels up to this time.
        steps: The number of network calls in the chain. It can be changed after training.
        checkpoint: Use gradient checkpointing, which saves memory and gives the same gradient.
        pretrained: The directory or hub name of a DDPM in diffusers format, to use instead of a
            small new model. It is not trained unless `epochs` is given.
        config: The architecture and schedule of that model, set by fitting.
    """

    stochastic = True
    preset = Preset(epochs=3, batch_size=64, learning_rate=0.06, ramp=0)

    time: Annotated[float, Interval(ge=0.001, le=1)] = 0.1
    steps: RepeatCount = 10
    checkpoint: bool = True
    pretrained: str | None = None
    config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require_instance("pretrained", self.pretrained, str | None, "a string")
        require_instance("config", self.config, dict | None, "a dict or omitted")
        if self.pretrained:
            self.epochs, vars(self)["preset"] = self.epochs or 0, FINE_TUNING_PRESET
        super().__post_init__()

    def build_from_sample(self, sample: Observation, classes: int) -> None:
        weights = None
        if self.pretrained and self.shape is None:
            self.config, weights = read_pretrained(self.pretrained)
        super().build_from_sample(sample, classes)
        if weights:
            self.diffusion.load_state_dict(weights)

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.diffusion: NoisePredictor
        if self.pretrained:
            self.diffusion = DiffusersNoisePredictor(self.config or {}, shape)
        else:
            self.diffusion = UNetNoisePredictor(shape, self.width)
        self.list_timesteps()

    def list_timesteps(self) -> list[int]:
        """Return the schedule levels that the chain visits, down to 0."""
        top = round(self.time * (len(self.diffusion.sigmas) - 1))
        if self.steps > top:
            raise CasemateError(
                f"steps must be at most {top}, the number of levels up to time {self.time}, got "
                f"{self.steps}; give fewer steps or a later time."
            )
        return [top * step // self.steps for step in range(self.steps, -1, -1)]

    def restore_images(self, x: Tensor) -> Tensor:
        levels, sigmas = self.list_timesteps(), self.diffusion.sigmas
        noisy = (2 * x - 1).add(_sample_noise(x), alpha=sigmas[levels[0]])
        for level, lower in pairwise(levels):
            removed = 1 - (sigmas[lower] / sigmas[level]) ** 2
            noisy = noisy.sub(self._predict_noise(noisy, level), alpha=removed * sigmas[level])
            if lower:
                # Addition saves no tensors for backward, so the noise is not stored or replayed.
                noisy = noisy.add(_sample_noise(x), alpha=sigmas[lower] * math.sqrt(removed))
        return ((noisy + 1) / 2).clamp(0, 1)

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        random = lesson.session.random
        levels = 1 + random.integers(self.list_timesteps()[0], [len(batch)])
        noise = random.normal(batch.x)
        noisy = 2 * batch.x - 1 + self.diffusion.get_sigma(levels) * noise
        return {"noise": (self.diffusion(noisy, levels) - noise).square().mean()}

    def _predict_noise(self, noisy: Tensor, level: int) -> Tensor:
        def run_network(x: Tensor) -> Tensor:
            return self.diffusion(x, torch.full((len(x),), level, device=x.device))

        if self.checkpoint and noisy.requires_grad:
            return checkpoint(run_network, noisy, use_reentrant=False)
        return run_network(noisy)


def _sample_noise(x: Tensor) -> Tensor:
    # A fixed layout, so that a seed gives the same noise whatever the strides of `x`.
    return torch.randn(x.shape, dtype=x.dtype, device=x.device)
