"""A purifier that resamples each value within its quantisation interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.registration import register_image_purifier
from casemate.models.stages import Stage, Transform

MAX_INTERVALS = 256
# As a fraction of an interval's length.
SIGMOID_WIDTH = 0.2


@register_image_purifier(
    "interval-noise",
    paper="after Ho et al. 2022",
    cost="1 draw for each value",
    standing="overstated",
)
@dataclass(eq=False, kw_only=True)
class IntervalNoise(Stage):
    """Resample each value within its interval; the method alat trains a classifier for it.

    Args:
        intervals: The number of equal intervals that [0, 1] is divided into.
    """

    stochastic = True
    gradient = "none"
    intervals: Annotated[int, Interval(ge=2, le=MAX_INTERVALS)] = 3

    def purify(self, x: Tensor) -> Tensor:
        interval = (x * self.intervals).floor().clamp(0, self.intervals - 1)
        return (interval + torch.rand(x.shape, dtype=x.dtype, device=x.device)) / self.intervals

    def stand_ins(self) -> Sequence[Transform]:
        return (self._apply_soft_step, *super().stand_ins())

    def _apply_soft_step(self, x: Tensor) -> Tensor:
        """Apply a sigmoid that is steepest at the interval boundaries."""
        scaled = x * self.intervals
        edge = scaled.detach().round().clamp(1, self.intervals - 1)
        return ((scaled - edge) / SIGMOID_WIDTH).sigmoid() / self.intervals
