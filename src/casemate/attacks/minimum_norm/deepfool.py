"""DeepFool: steps to the nearest linearised boundary until it is crossed."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from casemate.attacks.active_set import ActiveSet
from casemate.attacks.goals import MAX_TARGET_CLASSES, select_target_classes
from casemate.attacks.minimum_norm.base import MinimumNorm, MinimumNormState, compute_safe_margin
from casemate.attacks.minimum_norm.linearisation import (
    compute_boundary_offset,
    find_nearest_boundary,
)
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import compute_lp_norms, find_true_indices, spread
from casemate.threats.balls import Ball

PAPER = "Moosavi-Dezfooli et al. 2016"
# Each step passes the boundary by this fraction of the clean margin, so that it cannot stall.
MIN_PROGRESS = 1e-3
# After a step the point is near a boundary, so only the classes that score highest can be nearer.
LATER_CANDIDATE_COUNT = 3
# In L2, progress to this power is the fraction of the box's clipping that is compensated.
BOX_CORRECTION_EXPONENT = 3


@register(
    "attack", "deepfool", paper=PAPER, cost="candidates gradients, then 3 a step for a few steps"
)
@dataclass(frozen=True, kw_only=True)
class DeepFool(MinimumNorm):
    """Step onto the nearest linearised boundary, and repeat until the label changes.

    Args:
        steps: Maximum number of steps.
        candidates: Number of top wrong classes to consider in the first step.
        overshoot: How far to step past the boundary, as a fraction of the step.
    """

    norms: ClassVar[tuple[float, ...]] = (1, 2, torch.inf)

    steps: PositiveInt = 50
    candidates: PositiveInt = MAX_TARGET_CLASSES
    overshoot: NonNegativeFloat = 0.02

    def minimise_norm(self, state: MinimumNormState) -> None:
        active, outputs = ActiveSet(state.problem, state.ball.origin), state.clean_outputs
        extra = -MIN_PROGRESS * compute_safe_margin(state.problem.goal, outputs)
        for step in active.iterate_steps(self.steps):
            problem, point, ball = active.problem, active.point, active.problem.region_as(Ball)
            count = min(self.candidates, LATER_CANDIDATE_COUNT) if step else self.candidates
            targets = select_target_classes(problem.goal, outputs, count)
            gap, normal = find_nearest_boundary(problem, point, targets, known_outputs=outputs)
            gap = gap.clamp_min(0) + extra
            move = compute_boundary_offset(ball, point, normal, gap)
            if ball.p == 2:
                # Compensating at once for the box's clipping would overshoot on a curved boundary.
                scale = (gap / compute_lp_norms(normal, 2) ** 2).nan_to_num(0, 0)
                unclipped = normal * spread(scale, normal)
                move = unclipped.lerp_(move, ((step + 1) / self.steps) ** BOX_CORRECTION_EXPONENT)
            active.point = ball.clip(point.add(move, alpha=1 + self.overshoot))
            outputs = problem.value(active.point).outputs
            is_success = state.update_best(active.point, outputs, active.indices)
            outputs, extra = active.keep_examples(find_true_indices(~is_success), outputs, extra)
