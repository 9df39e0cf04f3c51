"""Batched image augmentation on the inputs' device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from casemate.errors import CasemateError, require_choice
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import select_per_example

AugmentFunction = Callable[[Tensor, Randomness], Tensor]


def crop_randomly(x: Tensor, random: Randomness) -> Tensor:
    """Shift each image of `x` by up to an eighth of its shorter side, padding with zeros."""
    _require_images(x)
    count, _, height, width = x.shape
    margin = min(height, width) // 8
    top, left = random.integers(2 * margin + 1, (2, count)).to(x.device)
    windows = functional.pad(x, [margin] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=x.device), :, top, left]


def flip_randomly(x: Tensor, random: Randomness) -> Tensor:
    """Flip each image of `x` horizontally with probability 0.5."""
    _require_images(x)
    return select_per_example(random.integers(2, (len(x),)).to(x.device, torch.bool), x.flip(3), x)


def crop_and_flip(x: Tensor, random: Randomness) -> Tensor:
    """Apply `crop_randomly` and then `flip_randomly` to `x`."""
    return flip_randomly(crop_randomly(x, random), random)


AUGMENTATIONS: dict[str, AugmentFunction | None] = {
    "none": None,
    "crop": crop_randomly,
    "flip": flip_randomly,
    "crop-flip": crop_and_flip,
}


def get_augmentation(name: str) -> AugmentFunction | None:
    """Return the augmentation called `name`; None for "none"."""
    require_choice("augment", name, AUGMENTATIONS)
    return AUGMENTATIONS[name]


def _require_images(x: Tensor) -> None:
    if x.ndim != 4:
        problem = f"Cropping and flipping need images, got inputs of shape {tuple(x.shape[1:])}"
        raise CasemateError(f"{problem}; set augment to 'none'.")
