"""FAB: follows the decision boundary towards the clean input."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.goals import MAX_TARGET_CLASSES, select_target_classes
from casemate.attacks.minimum_norm.base import MinimumNorm, MinimumNormState
from casemate.attacks.minimum_norm.linearisation import (
    compute_boundary_offset,
    find_nearest_boundary,
)
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import compute_dot_products, compute_lp_norms, normalise_examples, spread

MAX_BIAS = 0.1
OVERSHOOT = 1.05
BACKWARD_STEP = 0.9
# In bf16, a point with this fraction of the clean margin left counts as misclassified. The search
# would otherwise stall on the boundary, where rounding hides its last small step.
BF16_MARGIN_TOLERANCE = 0.01


@register(
    "attack", "fab", paper="Croce and Hein 2020", cost="candidates × steps × restarts gradients"
)
@dataclass(frozen=True, kw_only=True)
class Fab(MinimumNorm):
    """Project repeatedly onto the linearised boundary, with a bias towards the clean input.

    Args:
        steps: Number of steps in each run.
        restarts: Number of runs. All but the first start from a random point.
        candidates: Number of top wrong classes to consider.
        each_class: Run once for each candidate class (the paper's targeted FAB), instead of
            selecting the nearest at each step.
    """

    norms: ClassVar[tuple[float, ...]] = (1, 2, torch.inf)

    steps: PositiveInt = 100
    restarts: PositiveInt = 1
    candidates: PositiveInt = MAX_TARGET_CLASSES
    each_class: bool = False

    def minimise_norm(self, state: MinimumNormState) -> None:
        targets = select_target_classes(state.problem.goal, state.clean_outputs, self.candidates)
        groups = targets.split(1, 1) if self.each_class and targets is not None else (targets,)
        for group in groups:
            for restart in range(self.restarts):
                start = _sample_restart_point(state) if restart else state.ball.origin
                self._run_restart(state, start, group)

    def _run_restart(
        self, state: MinimumNormState, point: Tensor, target_classes: Tensor | None
    ) -> None:
        problem, ball, origin = state.problem, state.ball, state.ball.origin
        clean_margin = problem.goal.margin(state.clean_outputs)
        tolerance = BF16_MARGIN_TOLERANCE * clean_margin * problem.model.fast_path.bf16
        for _, exact in state.iterate_steps(self.steps):
            gap, normal = find_nearest_boundary(problem, point, target_classes, exact=exact)
            offset = compute_boundary_offset(ball, point, normal, gap)
            origin_gap = gap + compute_dot_products(normal, point - origin)
            origin_offset = compute_boundary_offset(ball, origin, normal, origin_gap)
            length, origin_length = (compute_lp_norms(x, ball.p) for x in (offset, origin_offset))
            bias = (length / (length + origin_length)).nan_to_num(0.0).clamp_max(MAX_BIAS)
            point = point.add(offset, alpha=OVERSHOOT)
            point.lerp_(origin.add(origin_offset, alpha=OVERSHOOT), spread(bias, point))
            point = ball.clip(point)
            outputs = problem.value(point, exact=exact).outputs
            state.update_best(point, outputs)
            is_crossed = problem.goal.margin(outputs) > (0 if exact else tolerance)
            point = point.lerp(origin, spread((1 - BACKWARD_STEP) * is_crossed.to(point), point))


def _sample_restart_point(state: MinimumNormState) -> Tensor:
    ball = state.ball
    direction = normalise_examples(state.problem.random.uniform(ball.origin, -1, 1), ball.p)
    length = torch.minimum(state.distance, ball.radius) / 2
    return ball.clip(torch.addcmul(ball.origin, direction, spread(length, direction)))
