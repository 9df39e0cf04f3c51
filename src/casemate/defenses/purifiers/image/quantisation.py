"""Stages that quantise each value independently, for inputs of any rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval
from torch import Tensor

from casemate.defenses.registration import register_purifier
from casemate.models.stages import Stage, Transform
from casemate.runtime.constraints import UnitFloat

SIGMOID_WIDTH = 0.1


@register_purifier(
    "threshold",
    paper="Osadchy et al. 2017",
    modalities=("image", "table"),
    cost="1 comparison for each value",
    standing="baseline",
)
@dataclass(eq=False, kw_only=True)
class Threshold(Stage):
    """Make each value 0 or 1, which suits data that is nearly binary already.

    Args:
        level: Values above this become 1.
    """

    gradient = "none"
    level: UnitFloat = 0.5

    def purify(self, x: Tensor) -> Tensor:
        return (x > self.level).to(x.dtype)

    def stand_ins(self) -> Sequence[Transform]:
        # The sigmoid favours values near the threshold; the identity also reaches distant ones.
        return (lambda x: ((x - self.level) / SIGMOID_WIDTH).sigmoid(), *super().stand_ins())


@register_purifier(
    "bit-depth", paper="Xu et al. 2018; Guo et al. 2018", cost="1 rounding for each value"
)
@dataclass(eq=False, kw_only=True)
class BitDepth(Stage):
    """Round each value to the nearest of a few evenly spaced levels.

    Args:
        bits: The bit depth, which gives 2**bits levels in [0, 1].
    """

    gradient = "none"
    bits: Annotated[int, Interval(ge=1, le=16)] = 3

    def purify(self, x: Tensor) -> Tensor:
        steps = 2**self.bits - 1
        return (x * steps).round() / steps
