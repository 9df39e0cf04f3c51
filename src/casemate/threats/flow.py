"""The spatial threat, which resamples each pixel from a nearby position."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import flatten_examples, spread
from casemate.threats.base import ContinuousRegion
from casemate.threats.boxed import BoxedThreat
from casemate.threats.lp import build_radii, require_image_size
from casemate.threats.per_example import convert_scalar


@dataclass(frozen=True, eq=False)
class FlowRegion(ContinuousRegion):
    """Points are flows of shape (examples, 2, height, width): down, then to the right.

    The image spans 2 units each way. No pixel is read from outside it.

    Attributes:
        radius: The bound on each component, for each example.
        low, high: The box of valid inputs.
    """

    radius: Tensor
    low: Tensor
    high: Tensor

    @property
    def origin(self) -> Tensor:
        x = self.batch.x
        return x.new_zeros(len(x), 2, *x.shape[2:])

    @cached_property
    def pixels_per_unit(self) -> Tensor:
        x = self.batch.x
        return torch.stack([x.new_full((1, 1), side / 2) for side in x.shape[2:]])

    @cached_property
    def point_bounds(self) -> tuple[Tensor, Tensor]:
        """The minimum and maximum flow at each pixel."""
        radius = spread(self.radius, self.batch.x)
        offsets = self._grid / self.pixels_per_unit
        return -torch.minimum(radius, offsets), torch.minimum(radius, offsets.flip(1, 2))

    @cached_property
    def _grid(self) -> Tensor:
        x = self.batch.x
        axes = [torch.arange(side, dtype=x.dtype, device=x.device) for side in x.shape[2:]]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))

    def render(self, point: Tensor) -> Batch:
        # Not grid_sample, whose rounding moves pixels under a zero flow.
        x = self.batch.x
        height, width = x.shape[2:]
        source = torch.addcmul(self._grid, point, self.pixels_per_unit).flatten(2)
        top, down = _split_coordinate(source[:, :1], height)
        left, right = _split_coordinate(source[:, 1:], width)
        corner = top * width + left

        def gather_neighbour(row_offset: int, column_offset: int) -> Tensor:
            shift = row_offset * width * (height > 1) + column_offset * (width > 1)
            return x.flatten(2).gather(2, (corner + shift).expand(-1, x.shape[1], -1))

        upper, lower = (
            torch.lerp(gather_neighbour(row, 0), gather_neighbour(row, 1), right) for row in (0, 1)
        )
        warped = torch.lerp(upper, lower, down).view(x.shape)
        valid = warped.detach().clamp(self.low, self.high)
        return self.batch.with_inputs(warped.where(valid == warped, valid))

    def contains(self, point: Tensor) -> Tensor:
        return flatten_examples(self.project(point) == point).all(1)

    def sample(self, random: Randomness) -> Tensor:
        return self.project(torch.lerp(*self.point_bounds, random.uniform(self.point_bounds[0])))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        return gradient.sign().mul_(spread(self.radius, gradient))

    def project(self, point: Tensor) -> Tensor:
        return point.clamp(*self.point_bounds)


def _split_coordinate(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Split `position` into the index of the previous pixel and the fractional remainder."""
    before = position.detach().nan_to_num().floor_().clamp_(0, max(size - 2, 0))
    return before.long(), position - before


@register("threat", "flow", paper="Xiao et al. 2018", modalities=("image",))
@dataclass(frozen=True)
class Flow(BoxedThreat):
    """Each pixel may be read from up to eps away, where the image spans 2.

    Args:
        eps: The bound on each component of the flow; 0.05 is 0.8 of a pixel at a width of 32.
    """

    eps: NonNegativeFloat

    def __post_init__(self) -> None:
        vars(self)["eps"] = convert_scalar(self.eps)
        super().__post_init__()
        if self.eps >= 1:
            raise CasemateError(
                f"eps must be < 1 (half the image), got {self.eps:g}; the budget is "
                "2 × pixels / width, such as flow:0.05."
            )

    def around(self, batch: Batch) -> FlowRegion:
        require_image_size(batch, self)
        return FlowRegion(batch, build_radii(batch, self.eps), *self.build_box(batch))

    def scaled(self, factor: float) -> Self:
        return self._replace_unchecked(eps=self.eps * factor)

    def _describe_budget(self) -> str:
        return (
            f"The attacker may warp an image, moving each pixel by up to {self.eps / 2:.1%} of "
            "its width and height."
        )

    def __str__(self) -> str:
        return f"flow:{self.eps:.10g}"
