"""The strong random image augmentations of SimCLR (Chen et al. 2020)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import select_per_example, spread

MIN_AREA = 0.08
MAX_ASPECT_RATIO = 4 / 3
JITTER_PROBABILITY, JITTER_STRENGTH, HUE_JITTER = 0.8, 0.4, 0.1
GREYSCALE_PROBABILITY = 0.2


def sample_image_view(x: Tensor, random: Randomness) -> Tensor:
    """Randomly crop, resize, flip and recolour `x`. Values may leave its range."""
    x = _apply_resized_crop(x, random)
    is_jittered = random.uniform(x[:, 0, 0, 0]) < JITTER_PROBABILITY
    x = select_per_example(is_jittered, _apply_colour_jitter(x, random), x)
    is_grey = random.uniform(x[:, 0, 0, 0]) < GREYSCALE_PROBABILITY
    return select_per_example(is_grey, x.mean(1, keepdim=True).expand_as(x), x)


def _apply_resized_crop(x: Tensor, random: Randomness) -> Tensor:
    like = x[:, 0, 0, 0]
    area = random.uniform(like, MIN_AREA, 1)
    aspect = MAX_ASPECT_RATIO ** random.uniform(like, -1, 1)
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp_max(1)
    centre = (1 - sides) * random.uniform(sides, -1, 1)
    sides[:, 0] *= random.sample_signs(like)
    affine = torch.cat([sides.diag_embed(), centre[..., None]], 2)
    grid = affine_grid(affine, list(x.shape), align_corners=False)
    return grid_sample(x, grid, padding_mode="border", align_corners=False)


def _apply_colour_jitter(x: Tensor, random: Randomness) -> Tensor:
    like = x[:, 0, 0, 0]
    brightness, contrast, saturation = (
        spread(random.uniform(like, 1 - JITTER_STRENGTH, 1 + JITTER_STRENGTH), x) for _ in range(3)
    )
    x = x.mean((1, 2, 3), keepdim=True).lerp(x, contrast) * brightness
    if x.shape[1] != 3:
        return x
    # A hue shift is a rotation about the grey axis.
    grey, angle = x.mean(1, keepdim=True), spread(random.uniform(like, -1, 1), x)
    angle = angle * HUE_JITTER * math.tau
    orthogonal = (x.roll(1, 1) - x.roll(-1, 1)) / math.sqrt(3)
    return grey + saturation * ((x - grey) * angle.cos() + orthogonal * angle.sin())
