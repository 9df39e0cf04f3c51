"""Round trips through real audio codecs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from casemate.data.audio.waveforms import FULL_SCALE, to_16_bits
from casemate.defenses.purifiers.audio.base import (
    RAJARATNAM_2018,
    AudioPurifier,
    SampleRateStage,
    compute_unpadded_lengths,
)
from casemate.defenses.purifiers.audio.ffmpeg import CodecConfig, run_round_trips
from casemate.defenses.purifiers.audio.filters import apply_band_pass
from casemate.defenses.registration import register_audio_purifier
from casemate.errors import require_choice, require_number
from casemate.models.stages import Transform

DAS_2018 = "Das et al. 2018"
# Above this frequency, low-bitrate codecs preserve a band's energy but not its waveform.
SURROGATE_CUTOFF_HZ = 3800.0
AMR_MODES = (4.75, 5.15, 5.9, 6.7, 7.4, 7.95, 10.2, 12.2)
MPEG_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)

_register_codec = partial(
    register_audio_purifier, cost="1 encoding and decoding by ffmpeg, on the CPU"
)


@dataclass(eq=False, kw_only=True)
class AudioCodec(SampleRateStage, AudioPurifier):
    """A 16-bit codec round trip at the lowest of `rates` that is >= `rate`, or else the highest.

    Attributes:
        encoder, decoder: The codec's names in ffmpeg.
        bitrates: The minimum and maximum bitrate, in kbit/s.
    """

    gradient: ClassVar[Literal["none"]] = "none"
    encoder: ClassVar[str]
    decoder: ClassVar[str]
    rates: ClassVar[tuple[int, ...]]
    bitrates: ClassVar[tuple[float, float]]

    bitrate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("bitrate", self.bitrate, *self.bitrates)

    @property
    def codec_config(self) -> CodecConfig:
        coded = next((rate for rate in self.rates if rate >= self.rate), self.rates[-1])
        return CodecConfig(self.encoder, self.decoder, round(1000 * self.bitrate), coded, self.rate)

    def transform_samples(self, x: Tensor) -> Tensor:
        rows = (to_16_bits(x.detach().float().nan_to_num()) * FULL_SCALE).short().cpu().numpy()
        clips = [row[:n] for row, n in zip(rows, compute_unpadded_lengths(x).tolist(), strict=True)]
        coded = np.zeros_like(rows)
        decoded = run_round_trips(clips, self.codec_config, torch.get_num_threads())
        for index, clip in enumerate(decoded):
            coded[index, : len(clip)] = clip
        return torch.from_numpy(coded).to(x) / FULL_SCALE

    def stand_ins(self) -> Sequence[Transform]:
        surrogates = [*super().stand_ins(), self.apply_low_pass]
        return surrogates if self.codec_config.coded_rate >= self.rate else surrogates[::-1]

    def apply_low_pass(self, x: Tensor) -> Tensor:
        self.require_clips(x)
        return apply_band_pass(x, 0, SURROGATE_CUTOFF_HZ, self.rate)


@_register_codec("mp3", paper=DAS_2018)
@dataclass(eq=False, kw_only=True)
class Mp3(AudioCodec):
    """Encode each clip as MP3 and decode it.

    Args:
        bitrate: In kbit/s. The encoder uses the nearest supported value at this sample rate.
    """

    encoder, decoder = "libmp3lame", "mp3float"
    rates, bitrates = MPEG_RATES, (8, 320)
    bitrate: float = 32.0


@_register_codec("aac", paper=RAJARATNAM_2018)
@dataclass(eq=False, kw_only=True)
class Aac(AudioCodec):
    """Encode each clip as AAC and decode it.

    Args:
        bitrate: In kbit/s. The encoder uses at most 6 bits for each sample.
    """

    encoder, decoder = "aac", "aac"
    rates, bitrates = MPEG_RATES, (8, 288)
    bitrate: float = 32.0


@_register_codec("opus", paper=RAJARATNAM_2018, standing="overstated")
@dataclass(eq=False, kw_only=True)
class Opus(AudioCodec):
    """Encode each clip as Opus and decode it.

    Args:
        bitrate: In kbit/s.
    """

    encoder, decoder = "libopus", "libopus"
    rates, bitrates = (8000, 12_000, 16_000, 24_000, 48_000), (6, 256)
    bitrate: float = 16.0


@_register_codec("speex", paper=RAJARATNAM_2018, standing="overstated")
@dataclass(eq=False, kw_only=True)
class Speex(AudioCodec):
    """Encode each clip as Speex and decode it.

    Args:
        bitrate: In kbit/s. The encoder uses its best mode within this bitrate.
    """

    encoder, decoder = "libspeex", "libspeex"
    rates, bitrates = (8000, 16_000, 32_000), (6, 44)
    bitrate: float = 16.8


@_register_codec("amr", paper=DAS_2018, standing="overstated")
@dataclass(eq=False, kw_only=True)
class Amr(AudioCodec):
    """Encode each clip as narrow-band AMR, the 8 kHz telephone codec, and decode it.

    Args:
        bitrate: In kbit/s: 4.75, 5.15, 5.9, 6.7, 7.4, 7.95, 10.2 or 12.2.
    """

    encoder, decoder = "libopencore_amrnb", "libopencore_amrnb"
    rates, bitrates = (8000,), (AMR_MODES[0], AMR_MODES[-1])
    bitrate: float = 12.2

    def __post_init__(self) -> None:
        require_choice("bitrate", self.bitrate, AMR_MODES)
        super().__post_init__()
