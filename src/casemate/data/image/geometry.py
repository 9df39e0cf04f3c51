"""The size and resize settings of image inputs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from annotated_types import Interval

from casemate.errors import CasemateError, require_choice, require_number
from casemate.runtime.constraints import PositiveInt, Validated

ImageShape = tuple[int, int, int]
PixelType = Literal["uint8", "uint16", "int32", "float32"]

MAX_NATIVE_SIDE = 256
DEFAULT_SIDE = 64
MAX_PIXELS = 80_000_000
# Pillow's filters, and torch's nearest-exact, which breaks ties between pixels in its own way.
INTERPOLATIONS = ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos", "box", "hamming")


@dataclass(frozen=True)
class ImageGeometry(Validated):
    """How an image file becomes an input of channels × height × width.

    Attributes:
        crop: The fraction of each side of the resized image that the centre crop keeps.
        resize: `box` resamples the largest central box of the output's aspect ratio. The others
            are timm's crop modes, which resize to integer sizes and then crop: `center` fits the
            shorter side, `squash` both sides, and `border` the longer side, with padding.
        floor_crop: Round the crop's offset down, as transformers does, and not half to even.
        fill: The padding colour, from 0 to 1 for each channel; black if empty.
        version: 1 decodes every file to 8 bits, as runs that were stored without this field need.
    """

    channels: PositiveInt
    height: PositiveInt
    width: PositiveInt
    crop: Annotated[float, Interval(ge=0.1, le=2)] = 1.0
    interpolation: str = "bilinear"
    resize: Literal["box", "center", "squash", "border"] = "box"
    floor_crop: bool = False
    fill: tuple[float, ...] = ()
    version: int = field(default=2, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.height * self.width > MAX_PIXELS:
            size = f"{self.height:,} × {self.width:,}"
            raise CasemateError(f"Images of {size} exceed {MAX_PIXELS:,} pixels; scale them down.")
        require_choice("interpolation", self.interpolation, INTERPOLATIONS)
        require_number("version", self.version, 1, 2)
        object.__setattr__(self, "fill", tuple(self.fill))
        for value in self.fill:
            require_number("fill", value, 0, 1)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{"version": 1, **stored})

    @property
    def shape(self) -> ImageShape:
        return self.channels, self.height, self.width

    def compute_resized_size(self, height: int, width: int) -> tuple[int, int]:
        """Return an image's size before the crop, rounded as timm and transformers round it."""
        # The epsilon absorbs the error of the division, where `crop` is a ratio of two sizes.
        target_height, target_width = (int(side / self.crop + 1e-6) for side in self.shape[1:])
        if self.resize == "squash":
            return target_height, target_width
        if self.resize != "border" and target_height == target_width:
            shorter = min(height, width)
            return target_height * height // shorter, target_width * width // shorter
        ratios = height / target_height, width / target_width
        ratio = max(ratios) if self.resize == "border" else min(ratios)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def compute_crop_offset(self, resized_length: int, output_length: int) -> int:
        """Return the crop's offset on one axis, which is negative if the image is padded."""
        excess = resized_length - output_length
        return int(excess / 2) if self.floor_crop or excess < 0 else round(excess / 2)


@dataclass(frozen=True)
class SizePolicy:
    """A `forced` geometry, or a `preferred` one for images without a usable common size."""

    forced: ImageGeometry | None = None
    preferred: ImageGeometry | None = None

    @property
    def version(self) -> int:
        return self.forced.version if self.forced else ImageGeometry.version

    def select_geometry(self, shapes: Collection[ImageShape]) -> ImageGeometry:
        if self.forced:
            return self.forced
        channels = max(shape[0] for shape in shapes)
        fallback = self.preferred or ImageGeometry(channels, DEFAULT_SIDE, DEFAULT_SIDE)
        size, *others = {shape[1:] for shape in shapes}
        if others or max(size) > max(MAX_NATIVE_SIDE, fallback.height, fallback.width):
            return fallback
        # A hub model does not resize a tensor of its own size, but its library crops such a file.
        if fallback.resize != "box" and size == fallback.shape[1:]:
            return fallback
        return ImageGeometry(channels, *size)
