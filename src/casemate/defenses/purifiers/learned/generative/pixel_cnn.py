"""A PixelCNN that decodes a whole image at the arithmetic cost of one forward pass.

No layer reads more than one pixel to the right per row above. Pixels with equal column + 2 × row
therefore form a wavefront that depends only on earlier wavefronts, and are decoded together, with
the same result as in raster order. Each layer's activations are cached.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from casemate.defenses.tensor_ops import get_cached_tensor

LEVELS = 256
PADDING = 2
WAVEFRONT_SKEW = 2

Taps = tuple[tuple[int, int], ...]

PIXEL_TAPS: Taps = tuple(
    (row, column)
    for row in range(-PADDING, 1)
    for column in range(-PADDING, PADDING + 1)
    if column + WAVEFRONT_SKEW * row < 0
)
HIDDEN_TAPS: Taps = ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 0))


class PixelCnn(nn.Module):
    """Predicts a distribution over each sub-pixel's level from the preceding sub-pixels.

    Images are channels-last integers from 0 to 255.
    """

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(len(PIXEL_TAPS) * channels, width)
        hidden_inputs = len(HIDDEN_TAPS) * width
        self.hidden = nn.ModuleList(nn.Linear(hidden_inputs, width) for _ in range(depth))
        self.heads = nn.ModuleList(nn.Linear(width + before, width) for before in range(channels))
        self.levels = nn.Linear(width, LEVELS)

    def forward(self, image: Tensor, indices: Tensor | slice = slice(None)) -> Tensor:
        """Return (example, pixel, channel, level) logits of `image` at raster-order `indices`."""
        pixels = self._normalise_levels(image)
        hidden = self.first(_stack_neighbours(pixels, PIXEL_TAPS)).relu()
        for layer in self.hidden:
            hidden = hidden + layer(_stack_neighbours(hidden, HIDDEN_TAPS)).relu()
        hidden, pixels = hidden.flatten(1, 2)[:, indices], pixels.flatten(1, 2)[:, indices]
        logits = [self._compute_logits(hidden, pixels, c) for c in range(len(self.heads))]
        return torch.stack(logits, 2)

    @torch.no_grad()
    def rewrite_pixels(self, image: Tensor, choose: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Replace each level of `image`, in order, with `choose(logits, level)`."""
        rows, columns = image.shape[1:3]
        pitch, weight = columns + 2 * PADDING, self.first.weight
        levels = _pad_image(image).flatten(1, 2)
        pixels = weight.new_zeros(levels.shape)
        caches = [weight.new_zeros(*levels.shape[:2], len(weight)) for _ in self.hidden]
        pixel_taps = get_cached_tensor(levels, _build_tap_indices, rows, columns, PIXEL_TAPS)
        hidden_taps = get_cached_tensor(levels, _build_tap_indices, rows, columns, HIDDEN_TAPS)

        def gather_taps(values: Tensor, tap_indices: Tensor) -> Tensor:
            gathered = values.index_select(1, tap_indices.flatten())
            return gathered.view(len(image), len(tap_indices), -1)

        for front in range(columns + WAVEFRONT_SKEW * (rows - 1)):
            top = max(0, -((columns - 1 - front) // WAVEFRONT_SKEW))
            end = min(rows, front // WAVEFRONT_SKEW + 1)
            if top >= end:
                continue
            # In the flattened image, the pixels of a front are evenly spaced.
            start, gap = PADDING * pitch + PADDING + front, pitch - WAVEFRONT_SKEW
            span = slice(start + top * gap, start + (end - 1) * gap + 1, gap)
            hidden = self.first(gather_taps(pixels, pixel_taps[span])).relu_()
            for layer, values in zip(self.hidden, caches, strict=True):
                values[:, span] = hidden
                hidden = hidden + layer(gather_taps(values, hidden_taps[span])).relu_()
            for channel in range(len(self.heads)):
                logits = self._compute_logits(hidden, pixels[:, span], channel)
                levels[:, span, channel] = chosen = choose(logits, levels[:, span, channel])
                pixels[:, span, channel] = self._normalise_levels(chosen)
        return levels.unflatten(1, (-1, pitch))[:, PADDING:, PADDING:-PADDING]

    def _compute_logits(self, hidden: Tensor, pixels: Tensor, channel: int) -> Tensor:
        context = torch.cat([hidden, pixels[..., :channel].to(hidden.dtype)], 2)
        return self.levels(self.heads[channel](context).relu())

    def _normalise_levels(self, levels: Tensor) -> Tensor:
        return levels.to(self.first.weight.dtype) * (2 / (LEVELS - 1)) - 1


def _pad_image(values: Tensor) -> Tensor:
    return functional.pad(values, (0, 0, PADDING, PADDING, PADDING, 0))


def _stack_neighbours(values: Tensor, taps: Taps) -> Tensor:
    padded, (rows, columns) = _pad_image(values), values.shape[1:3]
    shifted = (padded.narrow(1, PADDING + r, rows).narrow(2, PADDING + c, columns) for r, c in taps)
    return torch.cat(list(shifted), 3)


def _build_tap_indices(rows: int, columns: int, taps: Taps) -> np.ndarray:
    """Return, for each index in the padded and flattened image, the indices its `taps` read."""
    pitch = columns + 2 * PADDING
    return np.arange((rows + PADDING) * pitch)[:, None] + np.array(taps) @ (pitch, 1)
