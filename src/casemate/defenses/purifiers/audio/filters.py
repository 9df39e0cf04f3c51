"""Zero-phase linear filters of rows of samples, with zero padding beyond both ends."""

from fractions import Fraction

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from casemate.defenses.tensor_ops import get_cached_tensor

# This half-width gives transition bands of about 100 Hz.
HALF_WIDTH_SECONDS = 0.016
# The resampler's sinc zero crossings on each side, and the shape of its Kaiser window.
SINC_ZEROS, KAISER_BETA = 10, 5.0


def apply_band_pass(x: Tensor, low: float, high: float, rate: int) -> Tensor:
    """Filter `x`, sampled at `rate`, to the band `low` to `high` Hz, with gain 0.5 at each edge."""
    from scipy.fft import next_fast_len

    taps = get_cached_tensor(x, _build_band_taps, low, high, rate)
    size = next_fast_len(x.shape[1] + len(taps) - 1, real=True)
    full = torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(taps, size), size)
    return full.narrow(1, len(taps) // 2, x.shape[1])


def resample_by_ratio(x: Tensor, ratio: Fraction, length: int) -> Tensor:
    """Return the first `length` samples of `x` resampled to `ratio` times its rate."""
    up, down = ratio.as_integer_ratio()
    if up == down:
        return functional.pad(x, (0, length - x.shape[1]))
    phases = get_cached_tensor(x, _build_polyphase_taps, up, down)
    before = compute_resampler_radius(ratio)
    needed = (length - 1) // up * down + phases.shape[1]
    padded = functional.pad(x, (before, needed - before - x.shape[1]))
    resampled = functional.conv1d(padded[:, None], phases[:, None], stride=down)
    return resampled.mT.flatten(1)[:, :length]


def compute_resampler_radius(ratio: Fraction) -> int:
    """Return how many input samples on each side affect an output sample at `ratio`."""
    return SINC_ZEROS * max(ratio.as_integer_ratio()) // ratio.numerator


def _build_band_taps(low: float, high: float, rate: int) -> np.ndarray:
    from scipy import signal

    edges = [edge for edge in (low, high) if 0 < edge < rate / 2]
    if not edges:
        return np.ones(1)
    tap_count = 2 * round(HALF_WIDTH_SECONDS * rate) + 1
    return signal.firwin(tap_count, edges, pass_zero=low == 0, fs=rate)


def _build_polyphase_taps(up: int, down: int) -> np.ndarray:
    """Build one row of taps for each of the `up` outputs per `down` inputs."""
    from scipy import signal

    half = SINC_ZEROS * max(up, down)
    taps = up * signal.firwin(2 * half + 1, 1 / max(up, down), window=("kaiser", KAISER_BETA))
    inputs = np.arange(-(half // up), ((up - 1) * down + half) // up + 1)
    offsets = down * np.arange(up)[:, None] - up * inputs
    return np.where(abs(offsets) <= half, taps.take(half + offsets, mode="clip"), 0)
