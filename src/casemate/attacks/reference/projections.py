"""Exact projections, for any box and a radius for each example."""

import torch
from torch import Tensor

from casemate.attacks.minimum_norm.linearisation import compute_boundary_offset
from casemate.runtime.rows import compute_lp_norms, flatten_examples, spread
from casemate.threats.balls import Ball

NORM_EPSILON = 1e-12
MIN_NORMAL_COMPONENT = 1e-8


def normalise_rows(x: Tensor, p: float) -> Tensor:
    """Scale each row to norm 1. Rows much shorter than `NORM_EPSILON` stay near zero."""
    return x / spread(compute_lp_norms(x, p) + NORM_EPSILON, x)


def project_l2(ball: Ball, point: Tensor) -> Tensor:
    """Scale to the radius, then clip to the box. `L2Ball.project` clips first."""
    offset = point - ball.origin
    length = torch.minimum(compute_lp_norms(offset, 2), ball.radius)
    return ball.clip(ball.origin + normalise_rows(offset, 2) * spread(length, offset))


def compute_l1_correction(ball: Ball, offset: Tensor) -> Tensor:
    """Return the term that projects `origin + offset` onto the L1 `ball` and its box.

    Adding it leaves rounding residues, which the reference's APGD counts as changed values.
    """
    size = flatten_examples(offset.abs())
    slack = torch.minimum(ball.high - ball.origin - offset, ball.origin + offset - ball.low)
    excess = flatten_examples(-slack).clamp_min(0)
    # As the soft threshold decreases, a value starts to grow at `size` and stops at `excess`.
    breakpoints, order = torch.cat([size, excess], 1).sort(descending=True)
    slopes = torch.where(order < size.shape[1], 1, -1).cumsum(1)[:, :-1]
    norms = (slopes * -breakpoints.diff()).cumsum(1)
    radius = ball.radius[:, None]
    index = (norms <= radius).sum(1, keepdim=True).clamp_max(norms.shape[1] - 1)
    surplus = (norms.gather(1, index) - radius).clamp_min(0)
    threshold = breakpoints.gather(1, index + 1) + surplus / slopes.gather(1, index).clamp_min(1)
    return -offset.sign() * threshold.maximum(excess).minimum(size).view(offset.shape)


def project_l1(ball: Ball, offset: Tensor) -> Tensor:
    """Return the point of `ball` nearest to `origin + offset`."""
    return ball.clip(ball.origin + offset + compute_l1_correction(ball, offset))


def compute_exact_boundary_offset(ball: Ball, start: Tensor, normal: Tensor, gap: Tensor) -> Tensor:
    """Return the shortest offset from `start` in the box whose product with `normal` is `gap`.

    If the plane does not intersect the box, the offset ends at the nearest corner.
    """
    if ball.p != torch.inf:
        normal = normal * (normal.abs() > MIN_NORMAL_COMPONENT)
    if ball.p == 1:
        return compute_boundary_offset(ball, start, normal, gap)
    # `compute_boundary_offset` limits its Newton iterations in these norms, so it can undershoot.
    normal = flatten_examples(normal) * gap.sign()[:, None]
    direction = normal if ball.p == 2 else normal.sign()
    low, high = flatten_examples(ball.low - start), flatten_examples(ball.high - start)
    limits = (torch.where(normal > 0, high, low) / direction).where(normal != 0, 0)
    limits, order = limits.sort()
    rates = (direction * normal).gather(1, order)
    saturated_gains = torch.nn.functional.pad((rates * limits).cumsum(1)[:, :-1], (1, 0))
    free_rates = rates.flip(1).cumsum(1).flip(1)
    # The gain is concave and piecewise linear in the scale: the largest root of a piece solves it.
    scale = ((gap.abs()[:, None] - saturated_gains) / free_rates).nan_to_num(0.0).amax(1)
    return (direction * scale[:, None]).clamp(low, high).view(start.shape)
