"""Methods that attack a model's hidden layers."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from casemate.attacks.base import Attack
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK
from casemate.errors import CasemateError
from casemate.methods.registration import register_hidden_layer_method
from casemate.methods.shared.activations import HiddenOffsets
from casemate.methods.shared.session_utils import (
    build_step_problem,
    require_norm_balls,
    update_and_get_gradient,
)
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt, PositiveInt, UnitFloat
from casemate.runtime.rows import compute_dot_products, compute_lp_norms, normalise_examples, spread
from casemate.threats.balls import Ball

NOISE = "hidden.noise"


@register_hidden_layer_method(
    "anp",
    paper="after Liu et al. 2021",
    cost="replays passes",
    standing="baseline",
    departs="Noise is added after each activation, for the whole run instead of the middle epochs. "
    "The input noise uses the threat's norm, and sets the norm of the hidden noise.",
)
@dataclass(frozen=True, kw_only=True)
class Anp(Method):
    """Replay each batch, with noise from the last backward pass in the input and shallow layers.

    Requires norm balls, and a model with activations and no gradient checkpointing.

    Args:
        replays: Updates per batch, the first of them clean. The default number of epochs is divided
            by it.
        step_size: Step size of the input noise, as a fraction of epsilon.
        hidden_share: The L2 length of a layer's step, as a fraction of the input's.
        memory: Fraction of the noise that is retained between replays.
        depth: Number of leading activations that receive noise.
    """

    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    replays: PositiveInt = 3
    step_size: NonNegativeFloat = 0.6
    hidden_share: NonNegativeFloat = 0.25
    memory: UnitFloat = 0.7
    depth: NonNegativeInt = 4

    @property
    def updates_per_batch(self) -> int:
        return self.replays

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)

    def step(self, session: Session, batch: Batch) -> None:
        ball = build_step_problem(session, batch).region_as(Ball)
        hidden = session.step_cache[NOISE] = HiddenOffsets(range(1, self.depth + 1))
        offset = torch.zeros_like(ball.origin)
        for _ in range(self.replays):
            point = ball.clip(ball.origin + offset)
            input_gradient = update_and_get_gradient(session, ball, point)
            move = self.step_size * ball.direction(point, input_gradient)
            offset = self.memory * offset + move
            length = self.hidden_share * compute_lp_norms(move, 2)
            for layer, gradient in hidden.gradients.items():
                step = normalise_examples(gradient, 2) * spread(length, gradient)
                hidden.offsets[layer] = self.memory * hidden.offsets.get(layer, 0) + step
        del session.step_cache[NOISE]

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if NOISE not in session.step_cache or not self.depth:
            return super().loss(session, batch, adversarial)
        logits = session.step_cache[NOISE].compute_logits(session, adversarial)
        return {"adversarial": session.cross_entropy(logits, batch)}


@register_hidden_layer_method(
    "layerwise",
    paper="after Chen and Zhang 2021",
    cost="2 passes",
    standing="baseline",
    departs="The step is our choice: it follows the sign of the layer's gradient, and raises the "
    "loss to first order as much as one input step would.",
)
@dataclass(frozen=True, kw_only=True)
class Layerwise(Method):
    """Train on a single-step attack on a hidden layer instead of on the input.

    Requires norm balls, and a model with activations and no gradient checkpointing.

    Args:
        layer: Activation to attack, numbered from 1 in execution order. 0 is the input.
        step_size: Size of the equivalent input step, as a fraction of epsilon.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    rescue: ClassVar[Attack] = FALLBACK_ATTACK

    layer: NonNegativeInt = 1
    step_size: NonNegativeFloat = 1.0
    batch_statistics: bool = True

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)

    def feed(self, session: Session, batch: Batch) -> Batch:
        session.step_cache.pop(NOISE, None)  # After a rescue, `perturb` no longer replaces it.
        return super().feed(session, batch)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        """Return the input step for add-ons, and cache its hidden equivalent for `loss`."""
        problem = build_step_problem(session, batch)
        hidden = HiddenOffsets(range(self.layer, self.layer + 1))
        x = batch.x.detach().requires_grad_()
        frozen = session.model.freeze_module(batch_statistics=self.batch_statistics)
        with frozen, torch.enable_grad():
            loss = problem.goal.loss(hidden.compute_logits(session, batch.with_inputs(x)))
            (gradient,) = torch.autograd.grad(loss.sum(), x)
        session.model.passes.backward += len(batch)
        ball = problem.region_as(Ball)
        point = ball.replace_radius(self.step_size * ball.radius).extreme(gradient.contiguous())
        if self.layer:
            if not hidden.gradients:
                raise CasemateError(
                    f"The model has no activation number {self.layer} that affects its output; "
                    f"lower the option layer of {self.name}."
                )
            layer_gradient = hidden.gradients.pop(self.layer)
            gain = compute_dot_products(gradient, point - ball.origin)
            size = (gain / compute_lp_norms(layer_gradient, 1)).nan_to_num(0.0, 0.0, 0.0)
            hidden.offsets[self.layer] = layer_gradient.sign() * spread(size, layer_gradient)
            session.step_cache[NOISE] = hidden
        return ball.render(point)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if NOISE not in session.step_cache:
            return super().loss(session, batch, adversarial)
        logits = session.step_cache[NOISE].compute_logits(session, batch)
        return {"adversarial": session.cross_entropy(logits, batch)}
