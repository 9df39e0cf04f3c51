"""Local linearity regularisation (LLR): keeping the loss linear near the data."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from casemate.attacks.gradient.pgd import Pgd
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.methods.registration import register_objective_method
from casemate.methods.shared.forward_passes import (
    concatenate_batches,
    enable_double_backward,
    use_trainable_eval_mode,
)
from casemate.methods.shared.heads import LossOnlyGoal
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import compute_dot_products


@dataclass(frozen=True, eq=False)
class MaximiseLinearityError(LossOnlyGoal):
    """Maximise the distance between the loss and its tangent plane at `clean_inputs`."""

    clean_inputs: Tensor
    clean_loss: Tensor
    gradient: Tensor

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return self.compute_error(batch, _compute_example_losses(model, batch))

    def compute_linear_term(self, batch: Batch) -> Tensor:
        return compute_dot_products(batch.x - self.clean_inputs, self.gradient)

    def compute_error(self, batch: Batch, losses: Tensor) -> Tensor:
        return (losses - self.clean_loss - self.compute_linear_term(batch)).abs()

    def loss(self, outputs: Tensor) -> Tensor:
        return outputs


@register_objective_method(
    "llr",
    paper="after Qin et al. 2019",
    cost="steps + 8 passes in float32",
    standing="holds up",
    departs="The search takes PGD's steps, not Adam's.",
)
@dataclass(frozen=True, kw_only=True)
class Llr(Method):
    """Penalise the loss's gradient and its worst-case linearity error, after Qin et al.

    The search takes PGD's steps, where the authors use Adam. Smooth activations suit it best.

    Args:
        clean_weight: Weight of the cross-entropy on clean inputs.
        gap_weight: Weight of the distance between the loss and its tangent plane.
        slope_weight: Weight of the linear term.
        steps: Steps of the search.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
    """

    clean_weight: NonNegativeFloat = 2.0
    gap_weight: NonNegativeFloat = 4.0
    slope_weight: NonNegativeFloat = 1.2
    steps: PositiveInt = 10
    step_size: NonNegativeFloat | None = None

    def perturb(self, session: Session, batch: Batch) -> Batch:
        x = batch.x.detach().requires_grad_()
        with session.model.freeze_module():
            clean_loss = _compute_example_losses(session.model, batch.with_inputs(x))
            (gradient,) = torch.autograd.grad(clean_loss.sum(), x)
        goal = MaximiseLinearityError(batch.x, clean_loss.detach(), gradient)
        attack = Pgd(steps=self.steps, step_size=self.step_size, keep_best=False)
        return session.attack(batch, attack, goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        model, x = session.model, batch.x.detach().requires_grad_()
        with use_trainable_eval_mode(model, batch_statistics=True), enable_double_backward(model):
            joint = concatenate_batches(batch.with_inputs(x), adversarial)
            clean_loss, attacked = _compute_example_losses(session.model, joint).chunk(2)
            (gradient,) = torch.autograd.grad(clean_loss.sum(), x, create_graph=True)
        plane = MaximiseLinearityError(batch.x, clean_loss, gradient)
        clean = session.cross_entropy(model.logits(batch), batch)
        gap = session.mean(plane.compute_error(adversarial, attacked), batch)
        slope = session.mean(plane.compute_linear_term(adversarial).abs(), batch)
        return {
            "clean": self.clean_weight * clean,
            "gap": self.gap_weight * gap,
            "slope": self.slope_weight * slope,
        }


def _compute_example_losses(model: Classifier, batch: Batch) -> Tensor:
    # The linearity error is of second order, and smaller than bf16 rounding.
    return cross_entropy(model.logits(batch, exact=True), batch.targets, reduction="none")
