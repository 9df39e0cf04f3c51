"""Resizing of a decoded image to the size and channel count of an `ImageGeometry`."""

import numpy as np
import torch
from PIL import Image

from casemate.data.image.geometry import ImageGeometry
from casemate.errors import require_choice

Pixels = Image.Image | np.ndarray
"""An 8-bit image in mode L or RGB, or a deeper one as float32 (height, width, channels)."""

# ITU-R 601, as in Pillow's conversion to mode L.
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def resize_image(image: Pixels, geometry: ImageGeometry) -> np.ndarray:
    """Resize `image` to `geometry`, channels first: uint8 if it has 8 bits, or else float32."""
    require_choice("The number of channels for image files", geometry.channels, (1, 3))
    mode = "L" if geometry.channels == 1 else "RGB"
    fill = np.broadcast_to(geometry.fill[: geometry.channels] or 0, geometry.channels)
    if isinstance(image, Image.Image):
        resized, offset = _resample_image(image, geometry)
        pixels = np.atleast_3d(np.asarray(resized.convert(mode)))
        fill = (fill * 255).round()
    else:
        channels = map(Image.fromarray, np.moveaxis(image, 2, 0))
        planes = [_resample_image(channel, geometry) for channel in channels]
        pixels, offset = np.dstack([np.asarray(plane) for plane, _ in planes]), planes[0][1]
        if pixels.shape[2] > geometry.channels:
            pixels = pixels @ LUMA_WEIGHTS[:, None]
        # Bicubic and Lanczos filters overshoot at edges.
        pixels = pixels.clip(min(0, image.min()), max(1, image.max()))
        pixels = np.broadcast_to(pixels, (*pixels.shape[:2], geometry.channels))
    if pixels.shape[:2] != geometry.shape[1:]:
        padded = np.full((*geometry.shape[1:], geometry.channels), fill, pixels.dtype)
        padded[offset[0] :, offset[1] :][: pixels.shape[0], : pixels.shape[1]] = pixels
        pixels = padded
    return pixels.transpose(2, 0, 1)


def describe_image_steps(geometry: ImageGeometry) -> list[str]:
    """Return instructions for reading an image file at `geometry` as Casemate does."""
    colours = "grey" if geometry.channels == 1 else "RGB"
    mode = f"8-bit {colours}" if geometry.version == 1 else colours
    decoding = f"Decode to {mode}, upright by its EXIF tag, with any transparency on white."
    size = f"{geometry.height} high and {geometry.width} wide"
    resampling = f"({geometry.interpolation}, antialiased)"
    if geometry.resize == "box":
        fraction = "" if geometry.crop == 1 else f"{geometry.crop:g} of each side of "
        region = f"{fraction}the largest central box of the right proportions"
        return [decoding, f"Resize {region} to {size} {resampling}."]
    height, width = geometry.compute_resized_size(geometry.height, geometry.width)
    relation = {"center": "cover", "squash": "exactly", "border": "fit inside"}[geometry.resize]
    return [
        decoding,
        f"Resize to {relation} {height} high and {width} wide {resampling}.",
        f"Crop the centre to {size}, and pad it with `fill` if it is smaller.",
    ]


def compute_nearest_indices(length: int, resized_length: int, interpolation: str) -> np.ndarray:
    """Return the source index of each resized pixel, with the rounding of torch or Pillow."""
    if interpolation == "nearest-exact":
        indices = torch.arange(length, dtype=torch.float32, device="cpu")[None, None]
        resized = torch.nn.functional.interpolate(indices, resized_length, mode=interpolation)
        return resized[0, 0].long().numpy()
    row = Image.fromarray(np.arange(length, dtype=np.int32)[None])
    return np.array(row.resize((resized_length, 1), Image.Resampling.NEAREST))[0]


def _resample_image(
    image: Image.Image, geometry: ImageGeometry
) -> tuple[Image.Image, tuple[int, int]]:
    """Return the cropped part of the resized `image`, and its (top, left) in the output."""
    size = geometry.width, geometry.height
    if image.size == size and geometry.crop == 1:
        return image, (0, 0)
    resampling = Image.Resampling[geometry.interpolation.removesuffix("-exact").upper()]
    if geometry.resize == "box":
        scale = geometry.crop * min(image.width / size[0], image.height / size[1])
        left = max(0, (image.width - scale * size[0]) / 2)
        top = max(0, (image.height - scale * size[1]) / 2)
        box = left, top, image.width - left, image.height - top
        return image.resize(size, resampling, box), (0, 0)
    resized_height, resized_width = geometry.compute_resized_size(image.height, image.width)
    x_offset = geometry.compute_crop_offset(resized_width, geometry.width)
    y_offset = geometry.compute_crop_offset(resized_height, geometry.height)
    left, top = max(0, x_offset), max(0, y_offset)
    size = min(resized_width, geometry.width), min(resized_height, geometry.height)
    offset = max(0, -y_offset), max(0, -x_offset)
    if resampling == Image.Resampling.NEAREST:
        rows = compute_nearest_indices(image.height, resized_height, geometry.interpolation)
        columns = compute_nearest_indices(image.width, resized_width, geometry.interpolation)
        crop = np.ix_(rows[top:][: size[1]], columns[left:][: size[0]])
        return Image.fromarray(np.asarray(image)[crop]), offset
    # Resampling only the cropped box equals resizing and then cropping, in bounded memory.
    box = (
        left * image.width / resized_width,
        top * image.height / resized_height,
        (left + size[0]) * image.width / resized_width,
        (top + size[1]) * image.height / resized_height,
    )
    return image.resize(size, resampling, box), offset
