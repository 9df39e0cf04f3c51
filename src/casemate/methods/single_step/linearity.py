"""Methods that keep the loss flat, or linear, around each example."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.errors import require_number
from casemate.methods.baselines import SingleStepMethod
from casemate.methods.registration import register_foundation_method, register_single_step_method
from casemate.methods.shared.forward_passes import (
    concatenate_batches,
    enable_double_backward,
    use_trainable_eval_mode,
)
from casemate.methods.shared.session_utils import build_step_problem, require_norm_balls
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.rows import (
    compute_dot_products,
    compute_lp_norms,
    flatten_examples,
    normalise_examples,
    spread,
)
from casemate.threats.balls import Ball, LinfBall

# The papers give one weight for this L∞ epsilon, relative to the input range, and one for twice it.
PAPER_BUDGET = 8 / 255

# ELLE's adaptive weight spikes at an error this many standard deviations above its mean.
SPIKE_STD_COUNT = 2
SPIKE_WEIGHT = 4000.0
SPIKE_DECAY = 0.99


@dataclass(frozen=True, kw_only=True)
class _NormBallMethod(SingleStepMethod):
    """A method that trains on one FGSM step from the clean input to the edge of a norm ball."""

    batch_statistics: bool = True

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)

    def _use_eval_mode(self, session: Session) -> AbstractContextManager[None]:
        # Dropout noise would be measured as curvature.
        return use_trainable_eval_mode(session.model, batch_statistics=self.batch_statistics)


@dataclass(frozen=True, kw_only=True)
class _PenaltyMethod(_NormBallMethod):
    paper_weights: ClassVar[tuple[float, float]]

    weight: NonNegativeFloat | None = None

    def _resolve_weight(self, ball: Ball) -> Tensor | float:
        """Return `weight`, or else a geometric interpolation of the paper's two weights.

        Above the paper's larger epsilon it decreases again, because a large weight can stop
        learning.
        """
        if self.weight is not None:
            return self.weight
        low, high = self.paper_weights
        if not isinstance(ball, LinfBall):
            return low
        span = flatten_examples(ball.high - ball.low).amax(1)
        fraction = (ball.radius / span).nan_to_num(0.0, 0.0).mean()
        return low * (high / low) ** (1 - (fraction / PAPER_BUDGET - 2).abs()).clamp_min(0)


@register_single_step_method(
    "gradalign",
    paper="Andriushchenko and Flammarion 2020",
    cost="6 passes, 4 of them without bf16",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class GradAlign(_PenaltyMethod):
    """Train on one step, and keep the input gradient aligned throughout the threat.

    Args:
        batch_statistics: Use batch statistics in batch norm in the attack and penalty.
        weight: Weight of the misalignment; by default 0.2, and up to 2 around L∞ 16/255.
    """

    paper_weights: ClassVar[tuple[float, float]] = (0.2, 2.0)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        problem = build_step_problem(session, batch)
        with self._use_eval_mode(session):
            clean = problem.slope(batch.x, exact=True).gradient
            point = problem.region.sample(problem.random)
            _, noisy = _compute_differentiable_gradient(session, problem, point)
        clean, noisy = flatten_examples(clean), flatten_examples(noisy)
        is_valid = clean.any(1) & noisy.any(1)
        misalignment = (1 - cosine_similarity(clean, noisy)) * is_valid
        penalty = session.mean(misalignment, batch) * len(batch) / is_valid.sum().clamp_min(1)
        weight = self._resolve_weight(problem.region_as(Ball))
        return super().loss(session, batch, adversarial) | {"alignment": weight * penalty}


@register_single_step_method(
    "elle",
    paper="Abad Rocamora et al. 2024",
    cost="5 passes, 3 of them without bf16",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Elle(_PenaltyMethod):
    """Train on one step, and keep the loss linear along random lines through the threat.

    Args:
        batch_statistics: Use batch statistics in batch norm in the attack and penalty.
        weight: Weight of the squared error of linear interpolation; by default 1000, and up to 5000
            around L∞ 16/255, or 4000 when adaptive.
        adaptive: Apply the weight only when the error spikes, and then decay it (ELLE-A).
    """

    paper_weights: ClassVar[tuple[float, float]] = (1000.0, 5000.0)

    adaptive: bool = False

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        if self.adaptive:
            session.state["elle.past"] = torch.zeros(4, device=session.device)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        ball = build_step_problem(session, batch).region_as(Ball)
        first, last = ball.sample(session.random), ball.sample(session.random)
        mix = session.random.uniform(flatten_examples(first)[:, 0])
        points = first, last, first.lerp(last, spread(mix, first))
        # One pass, so that batch norm treats the three points alike.
        joint = concatenate_batches(*[ball.render(point) for point in points])
        with self._use_eval_mode(session):
            logits = session.model.logits(joint, exact=True)
        losses = cross_entropy(logits, joint.targets, reduction="none")
        first_loss, last_loss, mid_loss = losses.view(3, -1)
        residual = mid_loss - first_loss.lerp(last_loss, mix.to(losses))
        error = session.mean(residual.square(), batch)
        weight = self._adapt_weight(session, error) if self.adaptive else self._resolve_weight(ball)
        return super().loss(session, batch, adversarial) | {"linearity": weight * error}

    def after_update(self, session: Session) -> None:
        # Commit here, because an add-on may compute the loss several times per update.
        if self.adaptive:
            session.state["elle.past"] = session.state.pop("elle.present")

    def _adapt_weight(self, session: Session, error: Tensor) -> Tensor:
        error = error.detach().to(torch.float32, copy=True)
        session.ranks.average([error])
        weight, count, mean, squares = session.state["elle.past"]
        threshold = mean + SPIKE_STD_COUNT * (squares / count.clamp_min(1)).sqrt()
        peak = SPIKE_WEIGHT if self.weight is None else self.weight
        weight = torch.where((count > 1) & (error > threshold), peak, SPIKE_DECAY * weight)
        new_mean = mean + (error - mean) / (count + 1)
        squares = squares + (error - mean) * (error - new_mean)
        session.state["elle.present"] = torch.stack([weight, count + 1, new_mean, squares])
        return weight


@register_foundation_method(
    "grad-reg",
    paper="after Lyu et al. 2015",
    cost="2 passes; 4 as a penalty",
    standing="baseline",
    departs="The step is sized to gain as much, to first order, as the threat can.",
)
@dataclass(frozen=True, kw_only=True)
class GradReg(_NormBallMethod):
    """Shrink the input gradient, by training on the steepest step in any Lp norm, after Lyu et al.

    The step raises the loss, to first order, as much as the threat can. In the threat's own norm it
    is therefore as long as the budget; in another, it may leave the threat.

    Args:
        batch_statistics: Use batch statistics in batch norm in the attack and penalty.
        p: The norm of the step, from 1 to inf.
        penalty: Take no step, and add its length times the gradient's dual norm to the loss.
    """

    p: float = 2.0
    penalty: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.p != math.inf:
            require_number("p", self.p, minimum=1)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return batch if self.penalty else super().perturb(session, batch)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        losses = super().loss(session, batch, adversarial)
        if not self.penalty:
            return losses
        problem = build_step_problem(session, batch)
        with self._use_eval_mode(session):
            log_odds, gradient = _compute_differentiable_gradient(session, problem, batch.x)
        ball = problem.region_as(Ball)
        # Cross-entropy is the softplus of the log odds, and the chain rule gives its gradient.
        step = self._compute_step(ball, gradient.detach())
        penalty = compute_dot_products(gradient, step) * log_odds.sigmoid()
        return losses | {"gradient": session.mean(penalty, batch)}

    def run_attack(self, problem: Problem) -> Tensor:
        ball = problem.region_as(Ball)
        gradient = problem.slope(ball.origin).gradient
        return ball.clip(ball.origin + self._compute_step(ball, gradient))

    def _compute_step(self, ball: Ball, gradient: Tensor) -> Tensor:
        scaled = normalise_examples(gradient * (ball.high > ball.low), math.inf)
        direction = scaled.sign() * scaled.abs() ** (1 / (self.p - 1) if self.p > 1 else math.inf)
        # The largest scaled entry is 1, so the dot product is at least 1 unless the gradient is 0.
        gain = ball.radius * compute_lp_norms(scaled, ball.dual)
        length = gain / compute_dot_products(scaled, direction).clamp_min(1)
        return direction * spread(length, direction)


@register_single_step_method(
    "fgsmr",
    paper="after Huang et al. 2020",
    cost="8 passes, 6 of them without bf16",
    standing="holds up",
    departs="The penalty is multiplied by the step's norm, so that one weight suits any epsilon "
    "and input scale. That weight is our choice.",
)
@dataclass(frozen=True, kw_only=True)
class Fgsmr(_NormBallMethod):
    """Train on one step, and keep the input gradient the same at both of its ends.

    Args:
        batch_statistics: Use batch statistics in batch norm in the attack and penalty.
        weight: Weight of the change in the gradient times the step's length, both in L2.
    """

    weight: NonNegativeFloat = 0.1

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        ends = concatenate_batches(batch, adversarial)
        problem = build_step_problem(session, ends)
        with self._use_eval_mode(session):
            log_odds, gradient = _compute_differentiable_gradient(session, problem, ends.x)
        # Cross-entropy is the softplus of the log odds, and the chain rule gives its gradient.
        before, after = (gradient * spread(log_odds.sigmoid(), gradient)).chunk(2)
        length = compute_lp_norms(adversarial.x - batch.x, 2)
        curvature = session.mean(compute_lp_norms(after - before, 2) * length, batch)
        return super().loss(session, batch, adversarial) | {"curvature": self.weight * curvature}


def _compute_differentiable_gradient(
    session: Session, problem: Problem, point: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the goal's loss at `point` and its input gradient, differentiable in the weights."""
    model, point = session.model, point.detach().requires_grad_()
    with enable_double_backward(model):
        loss = problem.goal.loss(model.logits(problem.region.render(point), exact=True))
    model.passes.backward += len(point)
    return loss, torch.autograd.grad(loss.sum(), point, create_graph=True)[0]
