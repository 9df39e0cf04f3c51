"""Noise at the input and inside the classifier."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from casemate.defenses.checks import RepeatCount
from casemate.defenses.purifiers.in_model.interception import CONVOLUTIONS, intercept_layers
from casemate.defenses.purifiers.smoothing import (
    NoiseKind,
    SmoothingNoise,
    detect_output_form,
    expand_copies,
)
from casemate.defenses.registration import register_purifier
from casemate.errors import CasemateError
from casemate.models.interface.outputs import compute_log_mean_probabilities
from casemate.models.stages import Stage, Transform
from casemate.runtime.constraints import NonNegativeFloat


@register_purifier(
    "noise-layer", paper="Liu et al. 2018", cost="`passes` passes", standing="overstated"
)
@dataclass(eq=False, kw_only=True)
class NoiseLayer(Stage):
    """Add noise to the input or after each convolution; train the classifier with this noise.

    Nothing is clipped. Random Self-Ensemble is sigma 0.2 with inner_sigma 0.1.

    Args:
        sigma: The standard deviation of the noise on the input.
        inner_sigma: The standard deviation of the noise after each convolution.
        noise: gaussian or laplace. The Laplace scale is the standard deviation divided by √2.
        passes: The number of samples to average the probabilities over; 1 in training mode.
    """

    stochastic = True
    sigma: NonNegativeFloat = 0.2
    inner_sigma: NonNegativeFloat = 0.0
    noise: NoiseKind = "gaussian"
    passes: RepeatCount = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.sigma or self.inner_sigma):
            raise CasemateError("sigma and inner_sigma are both 0; raise one of them.")

    def purify(self, x: Tensor) -> Tensor:
        return self._add_noise(x, self.sigma) if self.sigma else x

    def fan_out(self, x: Tensor) -> int:
        return self.passes

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        if self.training or self.passes == 1:
            return self._run_pass(x, rest)
        repeated = expand_copies(x, self.passes).flatten(0, 1)
        adapter = detect_output_form(rest, x)
        logits = adapter.compute_logits(partial(self._run_pass, repeated, rest), len(repeated))
        return compute_log_mean_probabilities(logits.unflatten(0, (len(x), self.passes)))

    def _run_pass(self, x: Tensor, rest: Transform) -> Tensor:
        if not self.inner_sigma:
            return rest(self(x))
        perturb = partial(self._add_noise, sigma=self.inner_sigma)
        return intercept_layers(self, CONVOLUTIONS, lambda c: perturb(c.output), rest, self(x))

    def _add_noise(self, x: Tensor, sigma: float) -> Tensor:
        return x + SmoothingNoise(sigma, self.noise).sample_like(x)
