"""Encoding each value as a row of bits, so that the input has no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.registration import register_purifier
from casemate.errors import CasemateError
from casemate.models.stages import Stage, Transform


@register_purifier(
    "thermometer",
    paper="Buckman et al. 2018",
    modalities=("image", "table"),
    cost="`levels` times the input channels",
)
@dataclass(eq=False, kw_only=True)
class Thermometer(Stage):
    """Encode each value in [0, 1] as a thermometer code; train the classifier on the encoding.

    Bit k of channel c is output channel c × levels + k, and is set for values >= k / levels.

    Args:
        levels: Bits for each value.
    """

    gradient: ClassVar[Literal["none"]] = "none"

    levels: Annotated[int, Interval(ge=2, le=256)] = 16

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            raise CasemateError("thermometer needs a batch with at least two dimensions, got one.")
        return (shape[0] * self.levels, *shape[1:])

    def purify(self, x: Tensor) -> Tensor:
        thresholds = self._build_level_indices(x) / self.levels
        return self._as_channels((x.unsqueeze(2) >= thresholds).to(x.dtype), x)

    def stand_ins(self) -> Sequence[Transform]:
        # The second ramp, from Athalye et al., covers only the next bit up, and none at the top.
        return partial(self._encode_with_ramps, width=2), partial(self._encode_with_ramps, width=1)

    def _encode_with_ramps(self, x: Tensor, width: int) -> Tensor:
        """Encode `x` with linear ramps of `width` levels, starting one level below each bit."""
        indices = self._build_level_indices(x)
        heights = (self.levels * x.unsqueeze(2) - indices + 1) / width
        # Black and white lie on the ends of ramps, and must have a gradient there.
        is_inside = (heights >= 0) & (heights <= 1)
        return self._as_channels(heights.where(is_inside, heights.detach().clamp(0, 1)), x)

    def _build_level_indices(self, x: Tensor) -> Tensor:
        """Return 1 to levels − 1, shaped to broadcast along the third dimension."""
        _, *sides = self.shape_after(tuple(x.shape[1:]))
        indices = torch.arange(1, self.levels, dtype=x.dtype, device=x.device)
        return indices.view(-1, *[1] * len(sides))

    def _as_channels(self, bits: Tensor, x: Tensor) -> Tensor:
        """Prepend bit 0, which is always set, and merge the bits into the channels."""
        return torch.cat([torch.ones_like(x).unsqueeze(2), bits], dim=2).flatten(1, 2)
