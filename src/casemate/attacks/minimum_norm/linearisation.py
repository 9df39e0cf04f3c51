"""Linearised decision boundaries, and the shortest offsets onto them inside the box."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from casemate.attacks.goals import (
    MAX_TARGET_CLASSES,
    Misclassify,
    gather_class_logits,
    select_target_classes,
)
from casemate.attacks.minimum_norm.base import MinimumNormState
from casemate.attacks.problem import Problem, compute_finite_gradient
from casemate.runtime.rows import compute_lp_norms, flatten_examples, select_per_example
from casemate.threats.balls import Ball
from casemate.threats.sparse import L0Ball

INITIAL_OVERSHOOT = 1.01
MAX_NEWTON_STEPS = 12
NEWTON_TOLERANCE = 1e-4
# An L1 offset seldom needs more than this fraction of the values, which saves a full sort.
L1_TOP_K_FRACTION = 1 / 16


class LinearisedBoundary(NamedTuple):
    """The true logit minus that of another class at a point, and the gradient of its negative."""

    gap: Tensor
    normal: Tensor

    def estimate_penalty_weight(self) -> Tensor:
        """Return the weight at which the linear margin balances the squared distance."""
        return (2 * self.gap / compute_lp_norms(self.normal, 2) ** 2).nan_to_num(1.0, 1.0)


def find_nearest_boundary(
    problem: Problem,
    point: Tensor,
    target_classes: Tensor | None,
    *,
    exact: bool = False,
    known_outputs: Tensor | None = None,
) -> LinearisedBoundary:
    """Return the nearest boundary with any of `target_classes`, or that of the problem's loss.

    One forward pass serves every class, and only two gradients are held at a time. Gaps come from
    `known_outputs` at `point`, if given, since bf16 is accurate for a gradient but not a small gap.
    """
    if target_classes is None:
        loss, _, gradient = problem.slope(point, exact=exact)
        loss = loss if known_outputs is None else problem.goal.loss(known_outputs)
        return LinearisedBoundary(-loss.to(point), gradient)
    compare = partial(_compare_classes, problem, point, target_classes, exact, known_outputs)
    return LinearisedBoundary(*problem.model.map_chunks(len(problem), compare))


@torch.enable_grad()
def _compare_classes(
    problem: Problem,
    point: Tensor,
    target_classes: Tensor,
    exact: bool,
    known_outputs: Tensor | None,
    rows: slice,
) -> LinearisedBoundary:
    problem, point = problem.select(rows), point[rows].detach().requires_grad_()
    model, goal, ball = problem.model, problem.require_goal(Misclassify), problem.region_as(Ball)
    samples = [goal.observe(model, ball.render(point), exact) for _ in range(model.eot_samples)]
    outputs = torch.stack(samples).mean(0)
    scores = outputs.detach() if known_outputs is None else known_outputs[rows]
    nearest = None
    for target in target_classes[rows].T:
        margin = gather_class_logits(outputs, target) - gather_class_logits(outputs, goal.classes)
        model.passes.backward += len(point) * model.eot_samples * margin.requires_grad
        normal = compute_finite_gradient(margin, point, retain_graph=True)
        gap = gather_class_logits(scores, goal.classes) - gather_class_logits(scores, target)
        gap = gap.to(point)
        candidate = [gap.abs() / compute_lp_norms(normal, ball.dual), gap, normal]
        if nearest is not None:
            keep_nearer = partial(select_per_example, candidate[0] < nearest[0])
            candidate = list(map(keep_nearer, candidate, nearest))
        nearest = candidate
    assert nearest is not None
    return LinearisedBoundary(*nearest[1:])


def solve_linearised(
    state: MinimumNormState, ball: Ball, candidate_count: int = MAX_TARGET_CLASSES
) -> tuple[Tensor, LinearisedBoundary]:
    """Record in `state` and return the nearest success in `ball`'s norm on the linearised model."""
    problem = state.problem.replace_region(ball)
    targets = select_target_classes(problem.goal, state.clean_outputs, candidate_count)
    outputs = state.clean_outputs
    boundary = find_nearest_boundary(problem, ball.origin, targets, known_outputs=outputs)
    # Saturating cells already overshoots.
    gap = boundary.gap if ball.p == 0 else INITIAL_OVERSHOOT * boundary.gap
    move = compute_boundary_offset(ball, ball.origin, boundary.normal, gap)
    point = ball.clip(move.add_(ball.origin))
    state.update_best(point, problem.value(point).outputs)
    return point, boundary


def compute_boundary_offset(ball: Ball, start: Tensor, normal: Tensor, gap: Tensor) -> Tensor:
    """Return the shortest offset from `start` in the box whose product with `normal` is `gap`.

    If the plane does not intersect the box, the offset goes as far as the box allows.
    """
    length = compute_lp_norms(normal, 2).clamp_min(torch.finfo(normal.dtype).tiny)
    slope = flatten_examples(normal) * (gap.sign() / length)[:, None]
    lower, upper = flatten_examples(ball.low - start), flatten_examples(ball.high - start)
    required_gain = (gap.abs() / length).nan_to_num(0.0)
    if isinstance(ball, L0Ball):
        return _compute_l0_offset(ball, slope.view_as(start), start, required_gain)
    if ball.p == 1:
        return _compute_l1_offset(slope, lower, upper, required_gain).view_as(start)
    direction = slope if ball.p == 2 else slope.sign()
    rates = direction * slope
    # The gain is concave in the scale, so Newton's steps rise to it without passing it.
    scale = required_gain / rates.sum(1).clamp_min(1e-12)
    for _ in range(MAX_NEWTON_STEPS):
        unclipped = direction * scale.nan_to_num_()[:, None]
        move = unclipped.clamp(lower, upper)
        missing = required_gain - (move * slope).sum(1)
        rate = unclipped.eq_(move).mul_(rates).sum(1)
        is_short = (missing > NEWTON_TOLERANCE * required_gain) & (rate > 0)
        if not is_short.any():
            break
        scale = torch.where(is_short, scale + missing / rate, scale)
    return move.view_as(start)


def _compute_l0_offset(ball: L0Ball, slope: Tensor, start: Tensor, required_gain: Tensor) -> Tensor:
    """Saturate cells in descending order of gain."""
    move = torch.where(slope > 0, ball.high, ball.low) - start
    gains, order = ball.to_cells(slope * move).sum(1).sort(descending=True)
    is_needed = (gains.cumsum(1) - gains < required_gain[:, None]) & (gains > 0)
    used = torch.zeros_like(is_needed).scatter_(1, order, is_needed)
    return (ball.to_cells(move) * used[:, None]).reshape(start.shape)


def _compute_l1_offset(
    slope: Tensor, lower: Tensor, upper: Tensor, required_gain: Tensor
) -> Tensor:
    """Saturate values in descending order of `slope` magnitude."""
    headroom = torch.where(slope > 0, upper, -lower)
    steepness = slope.abs() * headroom.sign()
    for count in (max(1, int(L1_TOP_K_FRACTION * slope.shape[1])), slope.shape[1]):
        rates, order = steepness.topk(count)
        gains = (rates * headroom.gather(1, order)).nan_to_num_(0.0)
        gains.clamp_max_(required_gain[:, None])
        total = gains.cumsum(1)
        if (total[:, -1] >= required_gain).all():
            break
    used = (required_gain[:, None] - (total - gains)).clamp_min_(0).clamp_max_(gains)
    sizes = used / rates.clamp_min(torch.finfo(rates.dtype).tiny)
    return torch.zeros_like(slope).scatter_(1, order, sizes).mul_(slope.sign())
