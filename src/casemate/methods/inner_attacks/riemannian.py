"""One-step training in a metric that the curvature of the loss defines."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.problem import Problem
from casemate.engine import Session
from casemate.methods.baselines import FgsmAt
from casemate.methods.registration import register_other_threat_method
from casemate.methods.shared.session_utils import require_norm_balls
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import compute_dot_products, compute_lp_norms, spread
from casemate.threats.balls import Ball


@register_other_threat_method(
    "riemannian",
    paper="after Zhang et al. 2019",
    cost="probes + 3 passes",
    standing="baseline",
    departs="Built from the abstract. The metric is our choice: it is diagonal, from the Hessian's "
    "row norms, and scaled to the first-order gain of the plain step.",
)
@dataclass(frozen=True, kw_only=True)
class Riemannian(FgsmAt):
    """Train on clean inputs and on one step, measured in a metric of the loss's curvature.

    The step is longer in directions of low curvature and shorter in those of high curvature, so it
    may leave the threat. With zero curvature it is the FGSM step. Requires norm balls.

    Args:
        clean_weight: Loss weight of the clean inputs.
        batch_statistics: Use batch statistics in batch norm during the attack.
        probes: Number of random directions in which the gradient change is measured.
        damping: The change, as a fraction of the mean gradient, that doubles the metric.
    """

    probes: PositiveInt = 2
    damping: Annotated[float, Interval(ge=0.001)] = 1.0

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)

    def run_attack(self, problem: Problem) -> Tensor:
        ball = problem.region_as(Ball)
        gradient = problem.slope(ball.origin).gradient
        metric = self.estimate_metric(problem, gradient)
        return ball.clip(ball.origin + compute_steepest_step(ball, gradient, metric))

    def estimate_metric(self, problem: Problem, gradient: Tensor) -> Tensor:
        """Estimate the metric's diagonal. For random signs v, the mean of (Hv)² is diag(H²)."""
        ball, squares = problem.region_as(Ball), torch.zeros_like(gradient)
        for _ in range(self.probes):
            probe = ball.ascend(ball.origin, problem.random.sample_signs(gradient), 1.0)
            squares += (problem.slope(probe).gradient - gradient).square()
        mean_abs = spread(compute_lp_norms(gradient, 1), gradient) / gradient[0].numel()
        return 1 + ((squares / self.probes).sqrt() / (self.damping * mean_abs)).nan_to_num(0.0, 0.0)


def compute_steepest_step(ball: Ball, gradient: Tensor, metric: Tensor) -> Tensor:
    """Compute the steepest step in the norm ‖√metric · step‖; in L2 it is along gradient / metric.

    `metric` has no scale, so the step is scaled to the first-order gain of the plain one in `ball`.
    """
    stretch = metric.rsqrt()
    move = stretch * ball.direction(ball.origin, stretch * gradient)
    plain_gain = compute_dot_products(ball.direction(ball.origin, gradient), gradient)
    scale = plain_gain / compute_dot_products(move, gradient)
    return move * spread(scale.nan_to_num(0.0, 0.0), move)
