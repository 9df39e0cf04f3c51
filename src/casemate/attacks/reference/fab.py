"""The reference's targeted FAB."""

from functools import partial

import torch
from torch import Tensor

from casemate.attacks.minimum_norm.fab import BACKWARD_STEP, MAX_BIAS, OVERSHOOT
from casemate.attacks.problem import Problem
from casemate.attacks.reference.objective import compute_eot_gradient, run_attempts, select_target
from casemate.attacks.reference.projections import compute_exact_boundary_offset
from casemate.runtime.rows import (
    compute_dot_products,
    compute_lp_norms,
    find_true_indices,
    select_per_example,
    spread,
)
from casemate.threats.balls import Ball

MIN_OFFSET_NORM = 1e-8


def run_targeted_fab(problem: Problem, steps: int, target_count: int) -> Tensor:
    """Run FAB from the clean input for each of the `target_count` top wrong classes."""
    attempts = [partial(_run_target, steps, rank) for rank in range(1, target_count + 1)]
    return run_attempts(problem.replace_loss("margin"), attempts)


def _run_target(steps: int, rank: int, problem: Problem) -> tuple[Tensor, Tensor]:
    ball = problem.region_as(Ball)
    point = ball.origin.clone()
    correct = find_true_indices(~problem.is_successful(point))
    if len(correct):
        point[correct] = minimise_distance(select_target(problem.select(correct), rank), steps)
    # A point beyond the radius is discarded, not projected.
    return point, problem.is_successful(point) & (ball.compute_distance(point) <= ball.radius)


def minimise_distance(problem: Problem, steps: int) -> Tensor:
    """Return the nearest misclassified iterate of `steps` steps, or else the clean input."""
    ball = problem.region_as(Ball)
    point = nearest = origin = ball.origin
    min_distance = torch.full_like(ball.radius, torch.inf)
    for _ in range(steps):
        margin, _, normal = compute_eot_gradient(problem, point)
        offset = compute_exact_boundary_offset(ball, point, normal, -margin)
        origin_gap = compute_dot_products(normal, point - origin) - margin
        origin_offset = compute_exact_boundary_offset(ball, origin, normal, origin_gap)
        length = compute_lp_norms(offset, ball.p).clamp_min(MIN_OFFSET_NORM)
        origin_length = compute_lp_norms(origin_offset, ball.p).clamp_min(MIN_OFFSET_NORM)
        bias = spread((length / (length + origin_length)).clamp_max(MAX_BIAS), point)
        moved, anchor = point + OVERSHOOT * offset, origin + OVERSHOOT * origin_offset
        point = ball.clip(moved * (1 - bias) + anchor * bias)
        misclassified, distance = problem.is_successful(point), ball.compute_distance(point)
        improved = misclassified & (distance < min_distance)
        nearest = select_per_example(improved, point, nearest)
        min_distance = distance.where(improved, min_distance)
        point = select_per_example(misclassified, origin + (point - origin) * BACKWARD_STEP, point)
    return nearest
