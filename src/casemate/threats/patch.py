"""The threat that replaces one rectangle of an image with any pattern."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from casemate.data.batch import Batch
from casemate.errors import require_count
from casemate.registry import register
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import flatten_examples, select_per_example
from casemate.threats.base import ContinuousRegion
from casemate.threats.boxed import BoxedThreat
from casemate.threats.lp import require_image_size
from casemate.threats.per_example import convert_scalar
from casemate.threats.sparse import round_budget_down


@dataclass(frozen=True, eq=False)
class PatchRegion(ContinuousRegion):
    """A point is a flat row: the rectangle's top and left, then the full patched image.

    The gradient therefore covers the positions that the patch could move to.

    Attributes:
        size: The rectangle's height and width.
        low, high: The box of valid inputs.
    """

    size: tuple[int, int]
    low: Tensor
    high: Tensor

    @property
    def origin(self) -> Tensor:
        return pad(flatten_examples(self.batch.x), (2, 0))

    @property
    def position_counts(self) -> tuple[int, int]:
        """The number of vertical and of horizontal positions."""
        height, width = self.batch.x.shape[2:]
        return height - self.size[0] + 1, width - self.size[1] + 1

    def get_image(self, point: Tensor) -> Tensor:
        """Return the image part of `point`, or of a gradient, in the inputs' shape."""
        return point[:, 2:].reshape(self.batch.x.shape)

    def get_position(self, point: Tensor) -> Tensor:
        """Return the allowed integer top and left nearest to those of `point`."""
        return self.clamp_position(point[:, :2].nan_to_num().clamp(0, 2**24).round().long())

    def clamp_position(self, position: Tensor) -> Tensor:
        counts = enumerate(self.position_counts)
        return torch.stack([position[:, i].clamp(0, n - 1) for i, n in counts], 1)

    def sample_position(self, random: Randomness) -> Tensor:
        shape = (len(self.batch),)
        return torch.stack([random.integers(n, shape) for n in self.position_counts], 1)

    def decode_positions(self, flat_indices: Tensor) -> Tensor:
        """Convert row-major `flat_indices` to (top, left) positions."""
        width = self.position_counts[1]
        return torch.stack([flat_indices // width, flat_indices % width], -1)

    def crop_window(self, images: Tensor, position: Tensor) -> Tensor:
        """Crop `images` to the rectangle at `position`, as (examples, channels, height, width)."""
        values = flatten_examples(images).gather(1, self._compute_window_indices(position))
        return values.view(*images.shape[:2], *self.size)

    def compute_window_means(self, images: Tensor) -> Tensor:
        """Return the mean of `images` under the rectangle at every flat position."""
        # Separable pooling costs the sum of the rectangle's sides instead of their product.
        lines = avg_pool2d(images.mean(1, keepdim=True), (self.size[0], 1), stride=1)
        return flatten_examples(avg_pool2d(lines, (1, self.size[1]), stride=1))

    def paste_patch(self, position: Tensor, pattern: Tensor) -> Tensor:
        """Return the point with `pattern`, as fractions of each value's range, at `position`."""
        clean, indices, low, high = self._locate_window(position)
        values = torch.lerp(low, high, flatten_examples(pattern))
        return clean.scatter_(1, indices, values.clamp_(low, high))

    def build_grey_pattern(self) -> Tensor:
        """Return a mid-grey pattern for each example."""
        x = self.batch.x
        return x.new_full((*x.shape[:2], *self.size), 0.5)

    def render(self, point: Tensor) -> Batch:
        return self.batch.with_inputs(self.get_image(point))

    def contains(self, point: Tensor) -> Tensor:
        return (self.project(point) == point).all(1)

    def sample(self, random: Randomness) -> Tensor:
        position = self.sample_position(random)
        return self.paste_patch(position, random.uniform(self.build_grey_pattern()))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        return pad(gradient[:, 2:].sign().mul_(flatten_examples(self.high - self.low)), (2, 0))

    def project(self, point: Tensor) -> Tensor:
        clean, indices, low, high = self._locate_window(self.get_position(point))
        values = point.gather(1, indices).clamp(low, high)
        return clean.to(values.dtype).scatter_(1, indices, values)

    def ascend(self, point: Tensor, gradient: Tensor, step: float) -> Tensor:
        """Take a step. A rectangle without changes first moves to its position of highest gain."""
        moved = point.add(self.direction(point, gradient), alpha=step)
        is_unused = (point[:, 2:] == flatten_examples(self.batch.x)).all(1)
        best = self.decode_positions(self.compute_position_gains(gradient).argmax(1))
        moved[:, :2] = select_per_example(is_unused, best.to(point.dtype), point[:, :2])
        return self.project(moved)

    def compute_position_gains(self, gradient: Tensor) -> Tensor:
        """Return the gain of a linear model with `gradient` at every flat position."""
        gradient = self.get_image(gradient)
        offset = self.high.where(gradient > 0, self.low) - self.batch.x
        return self.compute_window_means(gradient * offset)

    def _locate_window(self, position: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the clean point at `position`, and the window's indices in it and bounds."""
        x, indices = flatten_examples(self.batch.x), self._compute_window_indices(position)
        low, high = (flatten_examples(b).gather(1, indices) for b in (self.low, self.high))
        return torch.cat([position.to(x.dtype), x], 1), indices + 2, low, high

    def _compute_window_indices(self, position: Tensor) -> Tensor:
        return position[:, :1] * self.batch.x.shape[3] + position[:, 1:] + self._window_offsets

    @cached_property
    def _window_offsets(self) -> Tensor:
        x = self.batch.x
        cells = torch.arange(x.shape[1:].numel(), device=x.device).view(x.shape[1:])
        return cells[:, : self.size[0], : self.size[1]].flatten()


@register("threat", "patch", paper="Brown et al. 2017", modalities=("image",))
@dataclass(frozen=True)
class Patch(BoxedThreat):
    """One rectangle, anywhere in the image, may hold any pattern.

    Args:
        size: The side in pixels, or (height, width). It is cut to fit a smaller image.
    """

    size: int | tuple[int, int]

    def __post_init__(self) -> None:
        vars(self)["size"] = convert_scalar(self.size)
        for side in self.sides:
            require_count("Each side of size", side, 0)
        super().__post_init__()
        self._require_finite_bounds()

    @property
    def sides(self) -> tuple[int, int]:
        if isinstance(self.size, tuple | list) and len(self.size) == 2:
            return self.size[0], self.size[1]
        return self.size, self.size

    def around(self, batch: Batch) -> PatchRegion:
        height, width = require_image_size(batch, self)
        low, high = self.build_box(batch)
        if 0 in self.sides:
            # One pixel that cannot move, so that no attack has to handle an empty rectangle.
            return PatchRegion(batch, (1, 1), batch.x, batch.x)
        size = min(self.sides[0], height), min(self.sides[1], width)
        return PatchRegion(batch, size, low, high)

    def scaled(self, factor: float) -> Self:
        """Return this threat with each side, not the area, multiplied by `factor`."""
        height, width = (round_budget_down(side * factor) for side in self.sides)
        return self._replace_unchecked(size=height if height == width else (height, width))

    def _describe_budget(self) -> str:
        height, width = self.sides
        return (
            f"The attacker may cover one area of {height} × {width} pixels, anywhere in an image, "
            "with any pattern."
        )

    def __str__(self) -> str:
        height, width = self.sides
        return f"patch:{height}" if height == width else f"patch:{height}x{width}"
