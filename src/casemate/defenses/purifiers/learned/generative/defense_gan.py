"""Purification by projection onto the range of a generator."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.defenses.checks import RepeatCount
from casemate.defenses.critic import CRITIC
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import ImageLearner, register_learned_purifier
from casemate.defenses.purifiers.learned.generative.encoder_decoder import (
    NEGATIVE_SLOPE,
    ConvDecoder,
    ConvEncoder,
)
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.models.execution.state import reset_autograd_modes
from casemate.models.stages import Transform
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.rows import flatten_examples, normalise_examples, spread

GRADIENT_PENALTY = 10
MOMENTUM = 0.7
FINITE_DIFFERENCE_STEP = 0.01
RIDGE = 1e-3


@register_learned_purifier(
    "defense-gan",
    paper="Samangouei et al. 2018",
    cost="steps × restarts gradients of a generator",
    standing="broken",
)
@dataclass(eq=False, kw_only=True)
class DefenseGan(ImageLearner):
    """Replace an image with the nearest output of a Wasserstein GAN's generator.

    The search has no useful gradient. The stage uses that of an exact projection instead, which
    keeps an attack within the generator's range.

    Args:
        latent: The dimension of the latent code.
        steps: The number of steps in the latent search. The paper uses 200.
        restarts: The number of random restarts of that search. The paper uses 10.
        step_size: The length of the first step, in standard deviations of a latent coordinate.
    """

    stochastic = True
    gradient = "unreliable"
    supports_bf16 = False
    preset = Preset(epochs=10, batch_size=64, learning_rate=0.01, ramp=0)

    width: int = 16
    latent: Annotated[int, Interval(ge=1, le=1024)] = 32
    steps: RepeatCount = 30
    restarts: RepeatCount = 4
    step_size: NonNegativeFloat = 0.5

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.generator = ConvDecoder(self.latent, shape, self.width)
        self.generator.initialise_for_gan()

    def generate_images(self, codes: Tensor) -> Tensor:
        return self.generator(codes).sigmoid()

    def restore_images(self, x: Tensor) -> Tensor:
        codes = self.find_nearest_codes(x.detach())
        image = self.generate_images(codes).detach()
        if not (x.requires_grad and torch.is_grad_enabled()):
            return image
        return image + self._project_onto_tangent_space(codes, image, x - x.detach())

    def list_gradients(self) -> list[Transform | None]:
        return [None, *self.stand_ins()]

    def find_nearest_codes(self, x: Tensor) -> Tensor:
        """Search for the latent codes of `x`. Steps are normalised to suit any generator."""
        # These hooks exclude the search from the measurement of an attack's saved-tensor memory.
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with reset_autograd_modes(x.device), hooks:
            targets = x.repeat_interleave(self.restarts, 0)
            codes = torch.randn(len(targets), self.latent, dtype=x.dtype, device=x.device)
            momentum, length = torch.zeros_like(codes), self.step_size * self.latent**0.5
            for step in range(self.steps):
                image = self.generate_images(codes.requires_grad_())
                (gradient,) = torch.autograd.grad(image, codes, image.detach() - targets)
                momentum = momentum.lerp(normalise_examples(gradient, 2), 1 - MOMENTUM)
                codes = codes.detach() - length * (1 - step / self.steps) * momentum
            residuals = flatten_examples(self.generate_images(codes).detach() - targets)
        best = residuals.square().sum(1).view(len(x), -1).argmin(1)
        return codes.view(len(x), -1, self.latent).take_along_dim(best[:, None, None], 1)[:, 0]

    def prepare(self, lesson: Lesson) -> None:
        hidden = 8 * self.width
        layers = ConvEncoder(self.shape or (), hidden, self.width), nn.LeakyReLU(NEGATIVE_SLOPE)
        critic = nn.Sequential(*layers, nn.Linear(hidden, 1)).to(self.generator.mix.weight.dtype)
        adam = partial(torch.optim.Adam, lr=3e-3, betas=(0.5, 0.9))
        lesson.session.networks.add(CRITIC, critic, trained_by=CRITIC, optimiser=adam)

    def step(self, lesson: Lesson, batch: Batch) -> None:
        random, critic, real = lesson.session.random, lesson.session.networks[CRITIC], batch.x
        codes = random.normal(real.new_empty(len(real), self.latent))
        weight = spread(random.uniform(codes[:, 0]), real)

        def compute_critic_loss() -> Losses:
            with torch.no_grad():
                fake = self.generate_images(codes)
            mixed = real.lerp(fake, weight).requires_grad_()
            (gradient,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            real_scores, fake_scores = critic(torch.cat([real, fake])).float().chunk(2)
            penalty = (flatten_examples(gradient).norm(dim=1) - 1).square().mean()
            return {
                CRITIC: (fake_scores - real_scores).mean(),
                "penalty": GRADIENT_PENALTY * penalty,
            }

        lesson.update_weights(compute_critic_loss, CRITIC)
        lesson.update_weights(lambda: {"realism": -critic(self.generate_images(codes)).mean()})

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        """Return the validation loss, as critic scores are not comparable between epochs."""
        return {"projection": (self(batch.x) - batch.x).square().mean()}

    def _project_onto_tangent_space(self, codes: Tensor, image: Tensor, change: Tensor) -> Tensor:
        """Project `change` onto the generator's tangent space at `codes`."""
        eye = torch.eye(self.latent, dtype=codes.dtype, device=codes.device)
        shifted_codes = (codes[:, None] + FINITE_DIFFERENCE_STEP * eye).flatten(0, 1)
        shifted = self.generate_images(shifted_codes).detach().reshape(len(codes), self.latent, -1)
        tangents = (shifted - flatten_examples(image)[:, None]) / FINITE_DIFFERENCE_STEP
        gram = tangents @ tangents.mT
        ridge = RIDGE * gram.diagonal(dim1=1, dim2=2).mean(1).clamp_min(1e-20)
        inverse = torch.linalg.inv_ex(gram + spread(ridge, gram) * eye).inverse
        projected = flatten_examples(change)[:, None] @ tangents.mT @ inverse @ tangents
        return projected.view(image.shape)
