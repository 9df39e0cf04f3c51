"""Measuring the preprocessing of a transformers image processor on probe images.

Processors spell scaling, channel order and resizing in many ways, and the same option means
different things to different ones. So their options only suggest candidates.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from casemate.data.image.resizing import resize_image
from casemate.errors import CasemateError
from casemate.models.interface.preprocessing import Preprocessing

MAX_MEAN_ERROR = 1 / 255
# The usual ImageNet crop, which LeViT's processor applies without stating it.
IMAGENET_CROP = 224 / 256


def measure_preprocessing(processor: Any, model_name: str) -> Preprocessing:
    """Return the `Preprocessing` that reproduces `processor`, or raise, naming `model_name`."""
    size = dict(processor.size)
    side = size.get("shortest_edge") or size.get("height") or 64
    swatch_size = size.get("width") or side, side
    swatches = [Image.new("RGB", swatch_size, colour) for colour in ("black", "white", "red")]
    pixels = _run_processor(processor, swatches)
    height, width = pixels.shape[2:]
    black, white, red = pixels[:, :, height // 2, width // 2].double()
    preprocessing = Preprocessing(
        height=height,
        width=width,
        mean=tuple((black / (black - white)).round(decimals=6).tolist()),
        std=tuple((1 / (white - black)).round(decimals=6).tolist()),
        bgr=bool(red[-1] > black[-1]),
        version=2,
    )
    if not getattr(processor, "do_resize", True):
        # The user sizes the images for such a processor, so there is no resizing to reproduce.
        return preprocessing
    # Consecutive lengths give odd and even margins, and so show how the crop is rounded.
    length = max(height, width)
    probes = [_generate_probe(length + 1, length * 4 // 3 + extra) for extra in range(4)]
    probes.append(_generate_probe(length * 3 // 2, length + 7))
    mean, std = torch.tensor([preprocessing.mean, preprocessing.std]).view(2, -1, 1, 1)
    expected = [_run_processor(processor, [probe])[0] * std + mean for probe in probes]
    if all(image.shape[1:] == (height, width) for image in expected):
        for candidate in _list_candidates(processor, preprocessing, side):
            errors = map(_compute_error, [candidate] * len(probes), probes, expected)
            if all(error < MAX_MEAN_ERROR for error in errors):
                return candidate
    raise CasemateError(
        f"The {type(processor).__name__} of {model_name} is not a resize and a centre crop to one "
        "size, so it cannot be reproduced; give the network as a module, with its mean and std, "
        "and the processor's outputs as the data."
    )


def _run_processor(processor: Any, images: list[Image.Image]) -> Tensor:
    return processor(images, return_tensors="pt")["pixel_values"]


def _generate_probe(height: int, width: int) -> Image.Image:
    """Generate noise in blocks of a few pixels, which exposes a shift or another filter."""
    blocks = np.random.default_rng(0).integers(32, 224, (height // 3, width // 3, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def _list_candidates(
    processor: Any, preprocessing: Preprocessing, side: int
) -> Iterator[Preprocessing]:
    """Yield the plausible resizings. `side` is the processor's stated height or shortest edge."""
    fraction = getattr(processor, "crop_pct", None) or IMAGENET_CROP
    crops = preprocessing.height / side, preprocessing.height / int(side / fraction), 1.0
    stated = Image.Resampling(int(processor.resample)).name.lower()
    if stated == "nearest" and getattr(processor, "backend", None) == "torchvision":
        stated = "nearest-exact"
    # The torchvision backend substitutes a filter for those that it lacks.
    filters = dict.fromkeys([stated, "bicubic", "bilinear"])
    for interpolation, crop, stretch in product(filters, dict.fromkeys(crops), (False, True)):
        yield replace(
            preprocessing, crop=crop, interpolation=interpolation, stretch=stretch, floor_crop=True
        )


def _compute_error(preprocessing: Preprocessing, probe: Image.Image, expected: Tensor) -> float:
    actual = torch.tensor(resize_image(probe, preprocessing.geometry)) / 255
    return float(((actual.flip(0) if preprocessing.bgr else actual) - expected).abs().mean())
