"""A round trip through a real JPEG codec, with a differentiable surrogate for BPDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor
from torch.nn import functional

from casemate.defenses.purifiers.image.base import ImageStage, apply_separable
from casemate.defenses.registration import register_image_purifier
from casemate.defenses.tensor_ops import get_cached_tensor
from casemate.errors import CasemateError
from casemate.models.stages import Transform

BLOCK_SIZE = 8
MID_GREY = 128
MAX_BATCHED_PIXELS, MAX_FILE_HEIGHT = 2**12, 2**15
LUMA = (0.299, 0.587, 0.114)


@register_image_purifier(
    "jpeg",
    paper="Dziugaite et al. 2016; Guo et al. 2018",
    cost="1 encoding and decoding on the CPU",
)
@dataclass(eq=False, kw_only=True)
class Jpeg(ImageStage):
    """Compress each image as a JPEG file and read it back. Values are clipped to [0, 1].

    Args:
        quality: From 1 to 100.
        subsample: Whether chroma is stored at half resolution (4:2:0), as is standard.
    """

    gradient = "none"
    quality: Annotated[int, Interval(ge=1, le=100)] = 75
    subsample: bool = True

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if super().shape_after(shape)[0] not in (1, 3):
            raise CasemateError(
                f"jpeg takes 1 or 3 channels in the first dimension, got shape {tuple(shape)}; "
                "convert the inputs, or choose another purifier."
            )
        return shape

    def purify(self, x: Tensor) -> Tensor:
        self.require_image_size(x)
        levels = (x.detach() * 255).round_().clamp_(0, 255).byte()
        pixels = levels.permute(0, 2, 3, 1).squeeze(3).contiguous().cpu()
        self._compress_in_place(pixels.numpy())
        levels = pixels.to(x.device).view(len(x), *x.shape[2:], x.shape[1]).permute(0, 3, 1, 2)
        return levels.contiguous().to(x.dtype) / 255

    def stand_ins(self) -> Sequence[Transform]:
        return (self.approximate_codec, *super().stand_ins())

    def approximate_codec(self, x: Tensor) -> Tensor:
        """Apply the codec's lossy steps to `x`, with the cubic rounding of Shin and Song (2017)."""
        height, width = self.require_image_size(x)
        padding = [0, -width % (2 * BLOCK_SIZE), 0, -height % (2 * BLOCK_SIZE)]
        levels = functional.pad(x, padding, mode="replicate") * 255 - MID_GREY
        is_grey = x.shape[1] == 1
        levels = self._quantise_planes(levels, 0) if is_grey else self._quantise_colour(levels)
        return (levels[..., :height, :width] + MID_GREY) / 255

    def _compress_in_place(self, images: np.ndarray) -> None:
        """Small images are stacked into one file, as JPEG encodes blocks independently."""
        _, height, width, *colour = images.shape
        # Subsampled colour would bleed from one image into the next.
        if (colour and self.subsample) or height * width > MAX_BATCHED_PIXELS:
            for image in images:
                image[:] = np.asarray(_encode_jpeg(image, self.quality, self.subsample))
            return
        size = max(1, MAX_FILE_HEIGHT // (height + BLOCK_SIZE))
        for chunk in np.split(images, range(size, len(images), size)) if len(images) else ():
            # The codec itself fills a last block by repeating the edge.
            padded = chunk[:, np.arange(height + -height % BLOCK_SIZE).clip(max=height - 1)]
            strip = _encode_jpeg(padded.reshape(-1, width, *colour), self.quality, False)
            chunk[:] = np.asarray(strip).reshape(padded.shape)[:, :height]

    def _quantise_colour(self, levels: Tensor) -> Tensor:
        ycbcr = _mix_channels(levels, get_cached_tensor(levels, _build_ycbcr_matrix))
        luma, chroma = ycbcr.split([1, 2], 1)
        if self.subsample:
            halved = self._quantise_planes(functional.avg_pool2d(chroma, 2), 1)
            chroma = functional.interpolate(halved, scale_factor=2, mode="bilinear")
        else:
            chroma = self._quantise_planes(chroma, 1)
        ycbcr = torch.cat([self._quantise_planes(luma, 0), chroma], 1)
        return _mix_channels(ycbcr, get_cached_tensor(levels, _build_rgb_matrix))

    def _quantise_planes(self, planes: Tensor, table: int) -> Tensor:
        sides = planes.shape[2:]
        rows, columns = (get_cached_tensor(planes, build_block_dct, side) for side in sides)
        steps = get_cached_tensor(planes, _build_quantisation_steps, self.quality, table, *sides)
        exact = apply_separable(planes, rows, columns) / steps
        rounded = exact.detach().round()
        return apply_separable((rounded + (exact - rounded) ** 3) * steps, rows.T, columns.T)


def _encode_jpeg(pixels: np.ndarray, quality: int, subsample: bool) -> JpegImageFile:
    file = BytesIO()
    halved = subsample and pixels.ndim == 3
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=2 if halved else 0)
    file.seek(0)
    return JpegImageFile(file)


def _build_quantisation_steps(quality: int, table: int, height: int, width: int) -> np.ndarray:
    """Return the codec's quantisation step for each DCT coefficient of a plane."""
    file = _encode_jpeg(np.zeros((BLOCK_SIZE, BLOCK_SIZE, 3), np.uint8), quality, False)
    steps = np.reshape(file.quantization[table], (BLOCK_SIZE, BLOCK_SIZE))
    return np.tile(steps, (height // BLOCK_SIZE, width // BLOCK_SIZE))


def build_block_dct(side: int) -> np.ndarray:
    """Build the block-diagonal matrix of 8-point DCTs for an axis of length `side`."""
    from scipy import fft

    return np.kron(np.eye(side // BLOCK_SIZE), fft.dct(np.eye(BLOCK_SIZE), axis=0, norm="ortho"))


def _build_ycbcr_matrix() -> np.ndarray:
    blue, red = np.eye(3)[2] - LUMA, np.eye(3)[0] - LUMA
    return np.stack([LUMA, blue / (2 * blue[2]), red / (2 * red[0])])


def _build_rgb_matrix() -> np.ndarray:
    return np.linalg.inv(_build_ycbcr_matrix())


def _mix_channels(x: Tensor, matrix: Tensor) -> Tensor:
    return (matrix.expand(len(x), 3, 3) @ x.flatten(2)).view(x.shape)
