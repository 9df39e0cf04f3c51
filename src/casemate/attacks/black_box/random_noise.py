"""Uniform random sampling, the baseline for other attacks."""

from dataclasses import dataclass
from typing import ClassVar, Final

from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.random_search import RandomSearchState
from casemate.attacks.problem import Problem
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.randomness import Randomness
from casemate.threats.balls import L2Ball, LinfBall
from casemate.threats.base import Region

MODALITIES: Final = ("image", "audio", "text", "table")


@register("attack", "random-noise", modalities=MODALITIES, cost="samples forward passes")
@dataclass(frozen=True, kw_only=True)
class RandomNoise(Attack):
    """Sample random allowed inputs, and keep the one with the highest margin.

    They are corners of an L∞ ball, points on an L2 sphere, and samples of any other threat.

    Args:
        samples: Maximum number of points for each example, besides the clean input.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    samples: PositiveInt = 1000

    def run(self, problem: Problem) -> Tensor:
        state = RandomSearchState(problem.replace_loss("margin"), problem.region.origin)
        for _ in state.iterate_rounds(self.samples):
            state.try_point(_sample_candidate(state.problem.region, problem.random))
        return state.collect_points()


def _sample_candidate(region: Region, random: Randomness) -> Tensor:
    if isinstance(region, LinfBall | L2Ball):
        sample = random.sample_signs if isinstance(region, LinfBall) else random.normal
        # The examples share a direction, since sampling one each costs as much as a small model.
        return region.ascend(region.origin, sample(region.origin[:1]).expand_as(region.origin), 1)
    return region.sample(random)
