"""A custom attack: it proposes points, and Casemate verifies them."""

from dataclasses import dataclass

import casemate as cm
from casemate.attacks.base import Attack, Best
from casemate.errors import require_count
from casemate.registry import register
from casemate.threats import ContinuousRegion


@register("attack", "frank-wolfe", cost="steps gradients")
@dataclass(frozen=True, kw_only=True)
class FrankWolfe(Attack):
    """Take decreasing steps towards the feasible point that maximises the linearised loss.

    Args:
        steps: The number of iterations.
    """

    steps: int = 20

    def __post_init__(self):
        require_count("steps", self.steps)

    def run(self, problem):
        region = problem.region_as(ContinuousRegion)
        point, best = region.origin, Best(problem.goal, region.origin)
        for step in range(self.steps):
            slope = problem.slope(point)
            best.offer(point, slope.outputs)
            point = region.project(point.lerp(region.extreme(slope.gradient), 2 / (step + 2)))
        best.offer(point, problem.value(point).outputs)
        return best.point


if __name__ == "__main__":
    run = cm.harden("cnn", "fashion-mnist-small", "linf:0.1", epochs=1)
    report = cm.audit(run.model, "fashion-mnist-small", "linf:0.1", attack="frank-wolfe", limit=100)
    print(report.clean_accuracy, report.robust_accuracy)
