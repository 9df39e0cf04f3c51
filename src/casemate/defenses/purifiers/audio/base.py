"""The base classes of audio stages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.audio.waveforms import DEFAULT_SAMPLE_RATE, mask_padding
from casemate.defenses.checks import require_floats
from casemate.errors import CasemateError
from casemate.models.stages import Stage, attach_surrogate_gradient
from casemate.registry import get_registered_id

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 8000, 192_000
RAJARATNAM_2018 = "Rajaratnam, Shah and Kalita 2018"


class AudioStage(Stage):
    """A stage whose inputs are rows of mono samples, padded at the end with zeros."""

    bounds: ClassVar[tuple[float, float]] = (-1.0, 1.0)

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) != 1 or 0 in shape:
            raise CasemateError(
                f"{get_registered_id(self)} takes each clip as one row of samples, got shape "
                f"{tuple(shape)}; mix the clips down to mono, or choose another defence."
            )
        return shape

    def require_clips(self, x: Tensor) -> None:
        self.shape_after(tuple(x.shape[1:]))
        require_floats(self, x)


class AudioPurifier(AudioStage, ABC):
    """An audio purifier that clamps its output and keeps padding at zero for later stages."""

    @abstractmethod
    def transform_samples(self, x: Tensor) -> Tensor:
        """Return the transformed samples, treating `x` as zero beyond both ends."""

    def purify(self, x: Tensor) -> Tensor:
        self.require_clips(x)
        if not len(x):
            return x
        output = self.transform_samples(x).clamp(*self.bounds)
        # The padding keeps its gradient: trailing zeros may belong to the clip or come from an
        # earlier stage's rounding, and an attacker who changes them moves the clip's end.
        masked = mask_padding(output, compute_unpadded_lengths(x))
        return attach_surrogate_gradient(masked, output) if output.requires_grad else masked


@dataclass(eq=False, kw_only=True)
class SampleRateStage(AudioStage):
    """An audio stage whose options are in hertz or seconds.

    Args:
        rate: The sample rate of the inputs, in hertz.
    """

    rate: Annotated[int, Interval(ge=MIN_SAMPLE_RATE, le=MAX_SAMPLE_RATE)] = DEFAULT_SAMPLE_RATE

    @property
    def required_sample_rate(self) -> int:
        return self.rate


def compute_unpadded_lengths(x: Tensor) -> Tensor:
    """Return the length of each row of `x` without its trailing zeros."""
    counts = torch.arange(1, x.shape[1] + 1, device=x.device, dtype=torch.int32)
    return (counts * (x != 0)).amax(1)
