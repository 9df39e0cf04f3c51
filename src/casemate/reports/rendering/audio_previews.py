"""A recording, clean and attacked, in a form that a page can play and draw."""

import base64
import math
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from casemate.data.audio.waveforms import DEFAULT_SAMPLE_RATE, encode_wav
from casemate.reports.rendering.pages import encode_png
from casemate.threats.snr import compute_snr_db

MAX_PREVIEW_SECONDS = 8
STFT_WINDOW = 254
SPECTROGRAM_WIDTH = 192
DYNAMIC_RANGE_DB = 80
# From silent to loud, rising steadily in lightness.
PALETTE = ((8, 8, 28), (86, 28, 116), (196, 62, 84), (248, 152, 44), (252, 250, 196))


@dataclass(frozen=True)
class AudioPreview:
    """WAV files and PNG spectrograms in base64. The spectrograms share one scale.

    Attributes:
        snr: Of the whole recording, in decibels; None where nothing was changed.
        start, seconds: The span that is shown.
        total_seconds: The length of the whole recording.
    """

    clean: str
    attacked: str
    clean_picture: str
    attacked_picture: str
    difference_picture: str
    snr: float | None
    start: float
    seconds: float
    total_seconds: float


def build_audio_preview(
    clean: Tensor, attacked: Tensor, rate: int = DEFAULT_SAMPLE_RATE
) -> AudioPreview:
    """Preview the most changed span of `clean` and `attacked` (at `rate` Hz), without padding."""
    pair = torch.stack([clean.flatten(), attacked.flatten()]).detach().cpu().float().nan_to_num()
    nonzero = pair.any(0).nonzero()
    length = int(nonzero[-1]) + 1 if len(nonzero) else 1
    snr = float(compute_snr_db(pair[:1], pair[1:]))
    span = min(length, MAX_PREVIEW_SECONDS * rate)
    energy = functional.pad((pair[1] - pair[0])[:length].double().square().cumsum(0), (1, 0))
    start = int((energy[span:] - energy[:-span]).argmax())
    before, after = pair[:, start : start + span]
    levels = _compute_spectrograms(torch.stack([before, after, after - before]))
    wavs = [base64.b64encode(encode_wav(clip, rate)).decode() for clip in (before, after)]
    clean_png, attacked_png, difference_png = map(_encode_spectrogram, levels)
    snr_db = snr if math.isfinite(snr) else None
    times = start / rate, span / rate, length / rate
    return AudioPreview(wavs[0], wavs[1], clean_png, attacked_png, difference_png, snr_db, *times)


def _compute_spectrograms(signals: Tensor) -> Tensor:
    """Return log spectrograms from 0 to 1 on one scale, with high frequencies at the top."""
    hop = min(max(signals.shape[1] // SPECTROGRAM_WIDTH, 1), STFT_WINDOW // 2)
    window = torch.hann_window(STFT_WINDOW, device="cpu")
    spectra = torch.stft(
        signals, STFT_WINDOW, hop, window=window, pad_mode="constant", return_complex=True
    )
    power = functional.adaptive_avg_pool1d(spectra.abs().square(), SPECTROGRAM_WIDTH)
    decibels = 10 * (power / power.max().clamp_min(1e-30)).log10()
    return (1 + decibels / DYNAMIC_RANGE_DB).clamp(0, 1).flip(1)


def _encode_spectrogram(levels: Tensor) -> str:
    stops = torch.tensor(PALETTE, dtype=torch.float32, device="cpu").T[None]
    palette = functional.interpolate(stops, DYNAMIC_RANGE_DB + 1, mode="linear", align_corners=True)
    image = Image.fromarray((levels * DYNAMIC_RANGE_DB).round().byte().numpy())
    image.putpalette(palette[0].T.round().int().flatten().tolist())
    return encode_png(image)
