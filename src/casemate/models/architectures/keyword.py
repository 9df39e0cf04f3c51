"""A small keyword-spotting network that takes waveforms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from casemate.data.audio.waveforms import DEFAULT_SAMPLE_RATE, mask_padding
from casemate.errors import require_count
from casemate.models.architectures.common import require_rank
from casemate.registry import register

# Frames of 32 ms, overlapping by half.
HOP_LENGTH = 256
MEL_BAND_COUNT = 40
# Bands far below this fraction of a loud frame's energy count as silent. Without a floor, the
# logarithm's slope there would dominate every other gradient.
ENERGY_FLOOR = 1e-4
DILATIONS = (1, 2, 4)
# Each new length costs a kernel compilation on a CPU.
LENGTH_MULTIPLE = 16 * HOP_LENGTH
EPSILON = 1e-12


class LogMel(nn.Module):
    """Mel energies on a log scale that starts from 0 at silence, whatever the clip's volume."""

    window: Tensor
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(2 * HOP_LENGTH), persistent=False)
        # Once for the real part of each frequency and once for the imaginary.
        filters = _build_mel_filters().repeat_interleave(2, 0)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map (clips, samples) to (clips, bands, frames)."""
        with torch.autocast(x.device.type, enabled=False):
            x = x.to(torch.promote_types(x.dtype, torch.float32))
            x = x * (x.square().sum(1, keepdim=True) + EPSILON).rsqrt()
            padding = HOP_LENGTH, HOP_LENGTH + -x.shape[1] % HOP_LENGTH
            halves = functional.pad(x, padding).unflatten(1, (-1, HOP_LENGTH))
            frames = torch.cat([halves[:, :-1], halves[:, 1:]], 2) * self.window
            parts = torch.view_as_real(torch.fft.rfft(frames)).flatten(2)
            energy = (parts * parts) @ self.filters.to(x.dtype)
            # A mean of the frames weighted by their own energy, to which silence adds nothing.
            totals = energy.sum(2)
            loudness = totals.square().sum(1) / (totals.sum(1) + EPSILON)
            return (energy / (ENERGY_FLOOR * loudness + EPSILON)[:, None, None]).log1p().mT


@register("model", "keyword", modalities=("audio",), cost="3 M multiply-adds a second of sound")
class Keyword(nn.Module):
    """Log-mel features and dilated convolutions over time, for clips of any length at 16 kHz.

    Every layer and the final mean are weighted by how audible each frame is, so neither the
    volume nor the amount of padding changes the output.

    Args:
        width: Channels of each convolution.
    """

    required_sample_rate = DEFAULT_SAMPLE_RATE

    def __init__(self, input_shape: Sequence[int], classes: int, *, width: int = 64) -> None:
        super().__init__()
        _require_waveform_shape(input_shape)
        require_count("width", width, 1, 1024)
        self.features = LogMel()
        self.stem = nn.Conv1d(MEL_BAND_COUNT, width, 5, padding=2)
        self.blocks = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding=step, dilation=step) for step in DILATIONS
        )
        self.head = nn.Sequential(
            nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, classes)
        )

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        _require_waveform_shape(x.shape[1:])
        # Reading `lengths` would synchronise an accelerator, and break a compiled graph.
        if lengths is not None and lengths.is_cpu and not torch.compiler.is_compiling() and len(x):
            longest = max(int(lengths.max()), 1)
            x = x[:, : longest + -longest % LENGTH_MULTIPLE]
        features = self.features(mask_padding(x, lengths)).to(x.dtype)
        audible = (2 * features.mean(1, keepdim=True)).tanh()
        hidden = self.stem(features / 2) * audible
        for block in self.blocks:
            hidden = torch.addcmul(hidden, block(functional.silu(hidden)), audible)
        return self.head(functional.silu(hidden).sum(2) / audible.sum(2).clamp_min(1e-3))


def _build_mel_filters() -> Tensor:
    """Build triangular filters evenly spaced on the mel scale, as (frequencies, bands)."""
    pitch = (torch.linspace(0, DEFAULT_SAMPLE_RATE / 2, HOP_LENGTH + 1) / 700).log1p()
    position = pitch / pitch[-1] * (MEL_BAND_COUNT + 1)
    return (1 - (position[:, None] - torch.arange(1, MEL_BAND_COUNT + 1)).abs()).clamp_min(0)


def _require_waveform_shape(shape: Sequence[int]) -> None:
    expected = "clips as one row of samples each"
    require_rank("keyword", shape, 1, expected, "give audio, or choose another model")
