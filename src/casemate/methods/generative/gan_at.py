"""Adversarial training against a perturbation generator."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import layer_norm

from casemate.data.batch import Batch
from casemate.defenses.purifiers.learned.generative.encoder_decoder import ConvDecoder, ConvEncoder
from casemate.engine import Losses, Method, Session
from casemate.engine.presets import Preset
from casemate.methods.generative.base import MAX_WIDTH
from casemate.methods.generative.gan import ADAM, GENERATOR
from casemate.methods.generative.networks import ImageNetwork, add_auxiliary_network
from casemate.methods.registration import register_generative_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.losses import compute_paired_losses
from casemate.methods.shared.session_utils import require_norm_balls
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import normalise_examples, spread
from casemate.threats.balls import Ball, LinfBall

# An output of one standard deviation then reaches 90% of the radius of an L∞ ball.
SIGMOID_GAIN = 3


class PerturbationGenerator(ImageNetwork):
    """Maps the clean images of a ball to points in it, without access to the model."""

    def __init__(self, session: Session, width: int) -> None:
        super().__init__(session)
        # An adversarial perturbation depends on the class, so the receptive field must be global.
        self.encoder = ConvEncoder(self.shape, 8 * width, width)
        self.decoder = ConvDecoder(8 * width, self.shape, width)
        self.decoder.initialise_for_gan()

    def forward(self, ball: Ball) -> Tensor:
        codes = self.run_with_autocast(self.encoder, self.to_unit_range(ball.origin))
        # Unnormalised outputs saturate at "darken everything", where the gradient vanishes.
        direction = layer_norm(self.run_with_autocast(self.decoder, codes), self.shape)
        if isinstance(ball, LinfBall):
            return torch.lerp(*ball.point_bounds, (SIGMOID_GAIN * direction).sigmoid())
        offset = spread(ball.radius, direction) * normalise_examples(direction, ball.p)
        return ball.clip(ball.origin + offset)


@register_generative_method(
    "gan-at",
    paper="after Wang and Yu 2019",
    modalities=("image",),
    cost="steps + 1 passes of the model and of a generator, + 2",
    standing="baseline",
    departs="The generator is a small encoder-decoder, and takes 2 steps per batch, not 5. The "
    "penalty's finite-difference step equals its weight.",
)
@dataclass(frozen=True, kw_only=True)
class GanAt(Method):
    """Train on clean images and on the outputs of a generator that learns to maximise the loss.

    Requires one norm ball. Checkpoints are scored by the mean of clean and robust accuracy, because
    robust accuracy alone may not separate a trained model from an untrained one.

    Args:
        steps: The generator's updates on each batch.
        gamma: Weight of the penalty on the squared norm of the generator's gradient.
        width: Channels of the generator's first layer.
    """

    judged_by: ClassVar[str] = "score"
    # At the default learning rate, the model overfits to the current generator.
    preset: ClassVar[Preset] = Preset(epochs=7, learning_rate=0.01)

    steps: PositiveInt = 2
    gamma: NonNegativeFloat = 0.01
    width: Annotated[int, Interval(ge=1, le=MAX_WIDTH)] = 16

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)
        add_auxiliary_network(session, GENERATOR, PerturbationGenerator(session, self.width), ADAM)

    def step(self, session: Session, batch: Batch) -> None:
        def compute_losses() -> Losses:
            return {GENERATOR: -compute_classifier_loss(session, batch)}

        with session.model.freeze_module():
            for _ in range(self.steps):
                session.update(compute_losses, optimiser=GENERATOR)
        super().step(session, batch)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        """Return the generator's output after a virtual step of gamma times its gradient.

        To first order, that adds gamma times the gradient's squared norm to the model's loss.
        """
        generator = session.networks[GENERATOR]
        weights: dict[str, Tensor] = dict(generator.named_parameters())
        if self.gamma:
            with session.model.freeze_module():
                loss = compute_classifier_loss(session, batch)
                gradients = torch.autograd.grad(loss, list(weights.values()))
            pairs = zip(weights.items(), gradients, strict=True)
            weights = {name: grad.mul_(self.gamma).add_(w.detach()) for (name, w), grad in pairs}
        with torch.no_grad():
            ball = session.threat.around(batch)
            return batch.with_inputs(functional_call(generator, weights, (ball,)))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(concatenate_batches(batch, adversarial))
        return compute_paired_losses(session, logits, batch, 1)

    def validate(self, session: Session) -> dict[str, float]:
        metrics = super().validate(session)
        return metrics | {"score": (metrics["clean"] + metrics["robust"]) / 2}


def compute_classifier_loss(session: Session, batch: Batch) -> Tensor:
    """Compute the model's cross-entropy on the generator's perturbations of `batch`."""
    images = session.networks[GENERATOR](session.threat.around(batch))
    return session.cross_entropy(session.model.logits(batch.with_inputs(images)), batch)
