"""The odds test: noise moves an attacked input's logits back towards its true class."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.batching import collect_outputs
from casemate.defenses.checks import RepeatCount, require_fitted_shape
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import (
    add_clipped_noise,
    compute_class_margins,
    drop_top_class,
    sample_logits,
)
from casemate.defenses.registration import register_detector
from casemate.models.observation import Observation
from casemate.models.stages import Fitting
from casemate.runtime.constraints import PositiveInt

# The paper's 30/255 is about this fraction of CIFAR-10's standard deviation.
NOISE_STD_RATIO = 0.5
FIT_SAMPLE_COUNT = 8


@register_detector("odds", paper="Roth et al. 2019", cost="draws passes")
@dataclass(eq=False, kw_only=True)
class Odds(Detector):
    """Score how much more than on clean data another class gains on the prediction under noise.

    Args:
        sigma: The standard deviation of the Gaussian noise; by default half that of the data.
        draws: The number of noisy copies to average over. The paper uses 256.
        examples: The maximum number of training examples from which to estimate the clean gains.
    """

    stochastic = True
    needs_fitting = True
    sigma: Annotated[float, Interval(ge=1e-9)] | None = None
    draws: RepeatCount = 32
    examples: PositiveInt = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_empty_buffers("noise", "usual", "deviation")

    def fit(self, fitting: Fitting) -> None:
        def extract_moments(batch: Batch) -> list[Tensor]:
            observation = fitting.observe(batch.x, batch.lengths)
            gains = self._sample_margin_gains(observation, FIT_SAMPLE_COUNT)
            return [observation.logits.argmax(1), gains.mean(1), gains.square().mean(1)]

        x = next(fitting.batches(self.examples)).x
        self.noise: Tensor = x.new_tensor(self.sigma) if self.sigma else NOISE_STD_RATIO * x.std()
        top, means, squares = collect_outputs(self, fitting.batches(self.examples), extract_moments)
        one_hot = torch.nn.functional.one_hot(top, means.shape[1]).T.to(means.dtype)
        counts = one_hot.sum(1, keepdim=True)
        self.usual: Tensor = one_hot @ means / counts.clamp_min(1)
        scatter = (one_hot @ squares - counts * self.usual.square()).clamp_min(0)
        # A prior of one typical sample covers classes that were rarely or never predicted.
        variance = (scatter + squares.mean() / FIT_SAMPLE_COUNT) / (counts + 1 / FIT_SAMPLE_COUNT)
        self.deviation: Tensor = variance.sqrt().where(variance > 0, 1)

    def score(self, seen: Observation) -> Tensor:
        require_fitted_shape(self, seen.logits, self.usual.shape[-1:])
        top = seen.logits.argmax(1)
        gains = self._sample_margin_gains(seen, self.draws).mean(1)
        return drop_top_class((gains - self.usual[top]) / self.deviation[top], top).amax(1)

    def _sample_margin_gains(self, observation: Observation, sample_count: int) -> Tensor:
        def add_noise(x: Tensor) -> Tensor:
            return add_clipped_noise(x, self.noise * torch.randn_like(x))

        noisy, logits = sample_logits(observation, sample_count, add_noise), observation.logits
        return compute_class_margins(noisy - logits[:, None], logits.argmax(1))
