"""A pretrained network's own preprocessing, moved inside the model so that attacks see it."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
import torch
from annotated_types import Interval
from PIL import Image
from torch import Tensor, nn

from casemate.data.image.geometry import INTERPOLATIONS, ImageGeometry
from casemate.data.image.resizing import compute_nearest_indices
from casemate.errors import CasemateError, require_choice, require_count, require_number
from casemate.runtime.constraints import Validated

MAX_IMAGE_SIZE = 4096
OVERSHOOTING_INTERPOLATIONS = ("bicubic", "lanczos")


@dataclass(frozen=True)
class Preprocessing(Validated):
    """The resizing and standardisation of images in [0, 1] that a network was trained with.

    Attributes:
        crop: The fraction of the resized image that the centre crop keeps.
        stretch: Whether resizing ignores the aspect ratio.
        bgr: Whether the network takes blue first. `mean` and `std` are in its order.
        letterbox: Whether the longer side is fitted, and the rest padded with the mean colour.
        floor_crop: See `ImageGeometry`.
        version: 1, in runs stored without this field, neither pads nor clips the resized image.
    """

    height: Annotated[int, Interval(ge=1, le=MAX_IMAGE_SIZE)]
    width: Annotated[int, Interval(ge=1, le=MAX_IMAGE_SIZE)]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: Annotated[float, Interval(ge=0.25, le=2)] = 1.0
    interpolation: str = "bilinear"
    stretch: bool = False
    bgr: bool = False
    letterbox: bool = False
    floor_crop: bool = False
    version: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("interpolation", self.interpolation, INTERPOLATIONS)
        for name, minimum in (("mean", -1e3), ("std", 1e-6)):
            object.__setattr__(self, name, tuple(getattr(self, name)))
            for value in getattr(self, name):
                require_number(name, value, minimum)

    def replace_size(self, size: int | None) -> Self:
        if size is None:
            return self
        require_count("size", size, 1, MAX_IMAGE_SIZE)
        return replace(self, height=size, width=size)

    @property
    def geometry(self) -> ImageGeometry:
        resize: Any = "squash" if self.stretch else "border" if self.letterbox else "center"
        fill = tuple(round(255 * value) / 255 for value in self.mean) if self.letterbox else ()
        shape = len(self.mean), self.height, self.width
        return ImageGeometry(*shape, self.crop, self.interpolation, resize, self.floor_crop, fill)


class Preprocessed(nn.Module):
    """A backbone that takes grey or colour images of any size in [0, 1] and gives logits."""

    mean: Tensor
    std: Tensor
    fill: Tensor

    def __init__(self, backbone: nn.Module, preprocessing: Preprocessing, **arguments: Any) -> None:
        """Wrap `backbone`, passing it the keyword `arguments` in every call."""
        super().__init__()
        self.backbone, self.preprocessing, self.arguments = backbone, preprocessing, arguments
        self.geometry = preprocessing.geometry
        mean, std, fill = preprocessing.mean, preprocessing.std, self.geometry.fill or (0.0,)
        for name, values in (("fill", fill), ("mean", mean), ("std", std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        output = self.backbone(self.preprocess(x), **self.arguments)
        return output if isinstance(output, Tensor) else output.logits

    def preprocess(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] not in (1, len(self.mean)):
            raise CasemateError(
                f"The model takes images as ({len(self.mean)}, height, width) or in grey, not "
                f"inputs of shape {tuple(x.shape[1:])}; convert them, or use the model 'mlp'."
            )
        if x.shape[2:] != (self.preprocessing.height, self.preprocessing.width):
            x = self._resize(x)
        # Broadcasting against the mean turns grey into colour.
        return ((x.flip(1) if self.preprocessing.bgr else x) - self.mean) / self.std

    def _resize(self, x: Tensor) -> Tensor:
        spec, (height, width) = self.preprocessing, x.shape[2:]
        new_height, new_width = self.geometry.compute_resized_size(height, width)
        if spec.version == 1 and not spec.stretch:
            min_height, min_width = (int(n / spec.crop + 1e-6) for n in (spec.height, spec.width))
            new_height = max(min_height, height * min_width // width)
            new_width = max(min_width, width * min_height // height)
        rows = _build_resampler(spec, height, new_height, spec.height, x.device, x.dtype)
        columns = _build_resampler(spec, width, new_width, spec.width, x.device, x.dtype)
        # bf16 would move a pixel by as much as a small perturbation does.
        with torch.autocast(x.device.type, enabled=False):
            if spec.version == 1:
                return rows @ x @ columns.T
            if spec.letterbox:
                return self._clip_overshoot(rows @ (x - self.fill) @ columns.T + self.fill)
            return self._clip_overshoot(rows @ self._clip_overshoot(x @ columns.T))

    def _clip_overshoot(self, x: Tensor) -> Tensor:
        """Clip overshoot, as 8-bit resizing does. `clamp` would have no gradient at 0 and 1."""
        if self.preprocessing.interpolation not in OVERSHOOTING_INTERPOLATIONS:
            return x
        return x + (-x).relu() - (x - 1).relu()


@lru_cache(maxsize=32)
def _build_resampler(
    preprocessing: Preprocessing,
    length: int,
    resized_length: int,
    output_length: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Build the matrix that resizes one axis and crops its centre. Rows of padding are zero.

    Unlike that of `interpolate`, a product's gradient is repeatable and exists on every device.
    """
    size, mode = (resized_length, length), preprocessing.interpolation
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        if mode in ("bilinear", "bicubic"):
            identity = torch.eye(length, device="cpu")[None, None]
            matrix = nn.functional.interpolate(identity, size, mode=mode, antialias=True)[0, 0]
        elif mode.startswith("nearest"):
            sources = torch.from_numpy(compute_nearest_indices(length, resized_length, mode))
            matrix = torch.eye(length, device="cpu")[sources]
        else:
            image = Image.fromarray(np.eye(length, dtype=np.float32))
            resized = image.resize(size[::-1], Image.Resampling[mode.upper()])
            matrix = torch.from_numpy(np.array(resized))
        start = preprocessing.geometry.compute_crop_offset(resized_length, output_length)
        if preprocessing.version == 1:
            start = round((resized_length - output_length) / 2)
        indices = torch.arange(start, start + output_length, device="cpu")
        inside = indices.clamp(0, resized_length - 1)
        is_kept = (indices == inside) | (preprocessing.version == 1)
        return (matrix[inside] * is_kept[:, None]).to(device, dtype)
