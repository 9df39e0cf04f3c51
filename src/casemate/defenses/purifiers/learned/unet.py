"""The image-to-image network that the learned purifiers share."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

TIME_FREQUENCIES = 16
MIN_SIDE = 6
MAX_WIDTH_FACTOR = 4


class UNet(nn.Module):
    """A U-Net for images of any size. Its output starts near zero.

    It works on 2 × 2 blocks of pixels, as a CPU is slow at wide maps with few channels, and has no
    normalisation, so that no output depends on the rest of the batch.

    Args:
        side: The shorter side of the images, which sets the number of levels.
        has_time_input: Whether `forward` also takes a time in [0, 1] for each image.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        side: int,
        width: int = 32,
        *,
        has_time_input: bool = False,
    ) -> None:
        super().__init__()
        levels = max(2, int(math.log2(max(1, side / MIN_SIDE))))
        widths = [width * min(2**level, MAX_WIDTH_FACTOR) for level in range(levels)]
        pairs = list(pairwise(widths))
        self.stem = nn.Conv2d(in_channels, width, 4, 2, 1)
        self.before = nn.ModuleList(_UNetBlock(w, has_time_input) for w in widths)
        self.down = nn.ModuleList(nn.Conv2d(narrow, wide, 2, 2) for narrow, wide in pairs)
        self.up = nn.ModuleList(nn.Conv2d(wide, 4 * narrow, 1) for narrow, wide in pairs)
        self.after = nn.ModuleList(_UNetBlock(w, has_time_input) for w in widths)
        self.head = nn.Conv2d(width, 4 * out_channels, 3, padding=1)
        self.head.weight.data.mul_(0.1)

    def forward(self, x: Tensor, time: Tensor | None = None) -> Tensor:
        height, width = x.shape[2:]
        unit = 2 ** len(self.before)
        padded = functional.pad(x, (0, -width % unit, 0, -height % unit))
        time_embedding = None if time is None else _embed_time(time.to(x.dtype))
        hidden, skips = self.stem(padded.contiguous(memory_format=torch.channels_last)), []
        for level, block in enumerate(self.before):
            hidden = block(self.down[level - 1](hidden) if level else hidden, time_embedding)
            skips.append(hidden)
        for level in reversed(range(len(self.after))):
            if level < len(self.up):
                hidden = skips[level] + functional.pixel_shuffle(self.up[level](hidden), 2)
            hidden = self.after[level](hidden, time_embedding)
        return functional.pixel_shuffle(self.head(hidden), 2)[:, :, :height, :width].to(x.dtype)


class _UNetBlock(nn.Module):
    def __init__(self, width: int, has_time_input: bool) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 3, padding=1)
        self.time = nn.Linear(2 * TIME_FREQUENCIES, width) if has_time_input else None
        self.back = nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor, time_embedding: Tensor | None) -> Tensor:
        mixed = self.mix(x)
        if self.time is not None:
            mixed = mixed + self.time(time_embedding)[:, :, None, None]
        return x + self.back(mixed.relu())


def _embed_time(time: Tensor) -> Tensor:
    rates = torch.logspace(0, 2.5, TIME_FREQUENCIES, dtype=time.dtype, device=time.device)
    angles = time[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)
