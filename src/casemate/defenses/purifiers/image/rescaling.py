"""Stages that crop, resize and shift each image at random."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.checks import RepeatCount
from casemate.defenses.purifiers.image.base import GUO_2018, ImageStage, apply_separable
from casemate.defenses.purifiers.smoothing import detect_output_form
from casemate.defenses.registration import register_image_purifier
from casemate.models.interface.outputs import compute_log_mean_probabilities
from casemate.models.stages import Transform

# The paper's 30 crops of 90 pixels in 224 would leave nothing to recognise in a small image.
PAPER_CROPS, PAPER_FRACTION, PAPER_SIDE = 30, 90 / 224, 224
SMALL_FRACTION, SMALL_SIDE = 7 / 8, 32


@register_image_purifier("crop-rescale", paper=GUO_2018, cost="1 pass for each crop")
@dataclass(eq=False, kw_only=True)
class CropRescale(ImageStage):
    """Average the class probabilities of random crops, each enlarged to the image's size.

    The scores are the logarithms of that average.

    Args:
        share: The crop side as a fraction of the image side. By default it decreases from 7/8 at
            32 pixels to 0.4 at 224.
        crops: The number of crops. By default it increases from 6 to 30 as `share` decreases.
    """

    share: Annotated[float, Interval(ge=0.01, le=1)] | None = None
    crops: RepeatCount | None = None

    @property
    def stochastic(self) -> bool:
        return self.share != 1

    def purify(self, x: Tensor) -> Tensor:
        """Return one random crop of each image in `x`, resized to the input size."""
        crop, matrices = x, []
        for axis, side in enumerate(self.require_image_size(x), 2):
            size = max(1, round(side * self._get_crop_fraction(x)))
            start = (_sample_uniform(x) * (side - size + 1)).floor()
            index = (start + _build_coordinates(size, start)).long().transpose(2, axis)
            shape = *crop.shape[:axis], size, *crop.shape[axis + 1 :]
            crop = crop.gather(axis, index.expand(shape))
            sources = _compute_source_coordinates(_build_coordinates(side, start), size, side)
            matrices.append(_build_bilinear_matrix(sources, size))
        return apply_separable(crop, *(matrix.to(x.dtype) for matrix in matrices))

    def fan_out(self, x: Tensor) -> int:
        ratio = min(1, (1 - self._get_crop_fraction(x)) / (1 - PAPER_FRACTION))
        return self.crops or max(1, round(PAPER_CROPS * ratio))

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        crops = self.fan_out(x)
        adapter, cropped = detect_output_form(rest, x), self(x.repeat_interleave(crops, 0))
        logits = adapter.compute_logits(partial(rest, cropped), len(cropped))
        return compute_log_mean_probabilities(logits.unflatten(0, (len(x), crops)))

    def _get_crop_fraction(self, x: Tensor) -> float:
        progress = math.log(min(self.require_image_size(x)) / SMALL_SIDE, PAPER_SIDE / SMALL_SIDE)
        progress = min(max(progress, 0), 1)
        return self.share or SMALL_FRACTION * (PAPER_FRACTION / SMALL_FRACTION) ** progress


@register_image_purifier("resize-pad", paper="Xie et al. 2018", cost="2 matrix products")
@dataclass(eq=False, kw_only=True)
class ResizePad(ImageStage):
    """Resize each image at random, and pad it at a random offset to a fixed canvas.

    Args:
        ratio: The canvas side divided by the smallest resized side.
        grow: Enlarge the canvas, as the paper does, for a network that accepts any size. Otherwise
            the canvas has the input's size and images shrink.
        fill: The padding value.
    """

    ratio: Annotated[float, Interval(ge=1, le=2)] = 331 / 299
    grow: bool = False
    fill: Annotated[float, Interval(ge=-math.inf)] = 0.5

    @property
    def stochastic(self) -> bool:
        return self.ratio > 1

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        channels, *sides = super().shape_after(shape)
        return (channels, *(self._compute_size_range(side)[1] for side in sides))

    def purify(self, x: Tensor) -> Tensor:
        sides, matrices = self.require_image_size(x), []
        # One sample sets the size of both axes, which keeps the aspect ratio.
        scale = _sample_uniform(x)
        for side in sides:
            min_size, canvas = self._compute_size_range(side)
            size = min_size + (scale * (canvas - min_size)).floor()
            offset = (_sample_uniform(x) * (canvas - size + 1)).floor()
            pixels = _build_coordinates(canvas, scale) - offset
            is_covered = (pixels >= 0) & (pixels < size)
            sources = _compute_source_coordinates(pixels, side, size).where(is_covered, -1)
            matrices.append(_build_bilinear_matrix(sources, side).to(x.dtype))
        return apply_separable(x - self.fill, *matrices) + self.fill

    def _compute_size_range(self, side: int) -> tuple[int, int]:
        """Return the smallest resized side and the canvas side. Even a tiny image can shift."""
        slack = int(self.stochastic)
        if self.grow:
            return side, max(round(side * self.ratio), side + slack)
        return max(1, min(round(side / self.ratio), side - slack)), side


def _sample_uniform(x: Tensor) -> Tensor:
    """Sample one value per image, shaped to broadcast over channels, rows and columns."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return torch.rand(len(x), 1, 1, 1, device=x.device, dtype=dtype)


def _build_coordinates(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=like.dtype)[:, None]


def _compute_source_coordinates(
    pixels: Tensor, source_size: int, target_size: Tensor | int
) -> Tensor:
    """Return the source coordinates of `pixels` after resizing an axis to `target_size`."""
    return ((pixels + 0.5) * source_size / target_size - 0.5).clamp(0, source_size - 1)


def _build_bilinear_matrix(sources: Tensor, side: int) -> Tensor:
    """Build matrices that interpolate an axis at `sources`. Coordinate −1 gives zero."""
    return (sources - _build_coordinates(side, sources).T).abs_().neg_().add_(1).clamp_min_(0)
