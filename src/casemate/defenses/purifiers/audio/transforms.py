"""Audio purifiers that quantise, smooth, filter or resample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal

from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from casemate.data.audio.waveforms import FULL_SCALE
from casemate.defenses.purifiers.audio.base import RAJARATNAM_2018, AudioPurifier, SampleRateStage
from casemate.defenses.purifiers.audio.filters import (
    apply_band_pass,
    compute_resampler_radius,
    resample_by_ratio,
)
from casemate.defenses.purifiers.image.filters import (
    compute_pairwise_median,
    should_use_pairwise_median,
)
from casemate.defenses.registration import register_audio_purifier
from casemate.defenses.tensor_ops import apply_in_chunks
from casemate.errors import CasemateError, require_count, require_number
from casemate.models.stages import Transform
from casemate.runtime.constraints import UnitFloat

YANG_2019 = "Yang et al. 2019"
MAX_WINDOW_SIZE = 255
# Limiting the denominator of a resampling ratio bounds the size of the filter table.
MAX_DENOMINATOR = 1000


@register_audio_purifier("audio-quantize", paper=YANG_2019, cost="1 rounding for each sample")
@dataclass(eq=False, kw_only=True)
class AudioQuantize(AudioPurifier):
    """Round each sample to the nearest multiple of a step.

    Args:
        step: The step, in 16-bit units (full scale is 32768).
    """

    gradient = "none"
    step: Annotated[int, Interval(ge=1, le=FULL_SCALE)] = 256

    def transform_samples(self, x: Tensor) -> Tensor:
        step = self.step / FULL_SCALE
        return (x / step).round() * step


@register_audio_purifier(
    "audio-smooth", paper=YANG_2019, cost="1 selection or mean for each sample"
)
@dataclass(eq=False, kw_only=True)
class AudioSmooth(AudioPurifier):
    """Replace each sample with the median or the mean of those around it.

    Args:
        by: median or mean.
        size: The window size in samples, an odd number.
    """

    by: Literal["median", "mean"] = "median"
    size: Annotated[int, Interval(ge=1, le=MAX_WINDOW_SIZE)] = 7

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % 2 == 0:
            raise CasemateError(f"size must be an odd number, got {self.size}.")

    @property
    def gradient(self) -> Literal["exact", "unreliable"]:  # type: ignore[override]
        return "exact" if self.by == "mean" else "unreliable"

    def transform_samples(self, x: Tensor) -> Tensor:
        if self.by == "mean":
            return self._apply_mean(x)
        return apply_in_chunks(self._apply_median, x, 2**16)

    def stand_ins(self) -> Sequence[Transform]:
        return () if self.by == "mean" else (self._apply_mean,)

    def _apply_mean(self, x: Tensor) -> Tensor:
        self.require_clips(x)
        return functional.avg_pool1d(self._pad_samples(x)[:, None], self.size, 1)[:, 0]

    def _apply_median(self, x: Tensor) -> Tensor:
        windows = self._pad_samples(x).unfold(1, self.size, 1)
        if should_use_pairwise_median(x, self.size):
            return compute_pairwise_median(list(windows.unbind(2)))
        return windows.median(2).values

    def _pad_samples(self, x: Tensor) -> Tensor:
        return functional.pad(x, [self.size // 2] * 2)


@register_audio_purifier("audio-downsample", paper=YANG_2019, cost="2 convolutions")
@dataclass(eq=False, kw_only=True)
class AudioDownsample(SampleRateStage, AudioPurifier):
    """Resample to a lower rate and back, which removes frequencies above half that rate.

    Args:
        through: The lower sample rate, in hertz.
    """

    through: int = 8000

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("through", self.through, 1000, self.rate - 1)

    def transform_samples(self, x: Tensor) -> Tensor:
        ratio = Fraction(self.through, self.rate).limit_denominator(MAX_DENOMINATOR)
        # Keep the ringing past the end, as upsampling spreads it back into the clip.
        count = math.ceil((x.shape[1] + compute_resampler_radius(ratio)) * ratio)
        return resample_by_ratio(resample_by_ratio(x, ratio, count), 1 / ratio, x.shape[1])


@register_audio_purifier("band-pass", paper=RAJARATNAM_2018, cost="2 Fourier transforms")
@dataclass(eq=False, kw_only=True)
class BandPass(SampleRateStage, AudioPurifier):
    """Keep only the band of frequencies that carries speech.

    Args:
        low: The lower cutoff, in hertz; 0 for none.
        high: The upper cutoff, in hertz; half of `rate` for none.
    """

    low: float = 300.0
    high: float = 3400.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("high", self.high, 1, self.rate / 2)
        require_number("low", self.low, 0, self.high - 1)

    def transform_samples(self, x: Tensor) -> Tensor:
        return apply_band_pass(x, self.low, self.high, self.rate)


@register_audio_purifier("pan-lengthen", paper=RAJARATNAM_2018, cost="1 convolution")
@dataclass(eq=False, kw_only=True)
class PanLengthen(AudioPurifier):
    """Pan the clip to one side, mix it back to mono, and play it a little slower.

    Args:
        pan: From 0, the centre, to 1. Stereo power is constant, so the mono mix is quieter.
        stretch: The fraction by which the clip is slowed. It is cut to its original length.
    """

    pan: UnitFloat = 0.4
    stretch: Annotated[float, Interval(ge=0, le=0.5)] = 0.01

    def transform_samples(self, x: Tensor) -> Tensor:
        ratio = Fraction(1 + self.stretch).limit_denominator(MAX_DENOMINATOR)
        return math.cos(self.pan * math.pi / 4) * resample_by_ratio(x, ratio, x.shape[1])
