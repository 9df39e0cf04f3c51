"""A class-conditional variational autoencoder (VAE), and attacks in its latent space."""

from dataclasses import dataclass
from typing import Annotated, cast

from annotated_types import Interval
from torch import Tensor, nn

from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.defenses.purifiers.learned.generative.encoder_decoder import ConvEncoder
from casemate.engine import Losses, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.methods.generative.base import ResynthesisMethod
from casemate.methods.generative.networks import (
    ImageGenerator,
    add_auxiliary_network,
    append_one_hot,
)
from casemate.methods.registration import register_generative_method
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.randomness import Randomness
from casemate.threats.lp import Linf

VAE = "vae"
LOG_STD_BOUNDS = (-10, 3)
# The decoder is trained on few codes beyond two standard deviations of the prior.
CODE_BOUNDS = (-2.0, 2.0)


class ConditionalVae(nn.Module):
    """A VAE whose decoder is class-conditional, so that moving a code tends to keep the class."""

    def __init__(self, session: Session, latent_size: int, width: int) -> None:
        super().__init__()
        self.class_count, hidden = session.model.class_count, 8 * width
        self.painter = ImageGenerator(session, latent_size + self.class_count, width)
        self.encoder = ConvEncoder(self.painter.shape, hidden, width)
        self.posterior = nn.Sequential(
            nn.Linear(hidden + self.class_count, hidden),
            nn.SiLU(),
            nn.Linear(hidden, 2 * latent_size),
        )

    def encode(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and standard deviation for each image of `batch`."""
        hidden = self.painter.run_with_autocast(self.encoder, self.painter.to_unit_range(batch.x))
        moments = self.posterior(append_one_hot(hidden, batch.targets, self.class_count))
        mean, log_std = moments.chunk(2, 1)
        return mean, log_std.clamp(*LOG_STD_BOUNDS).exp()

    def decode(self, codes: Tensor, targets: Tensor) -> Tensor:
        return self.painter(append_one_hot(codes, targets, self.class_count))

    def compute_losses(self, batch: Batch, random: Randomness) -> Losses:
        """Compute the two terms of the negative ELBO, per pixel."""
        mean, std = self.encode(batch)
        codes = append_one_hot(mean + std * random.normal(mean), batch.targets, self.class_count)
        divergence = ((mean**2 + std**2 - 1) / 2 - std.log()).sum(1)
        pixel_loss = self.painter.compute_pixel_loss(codes, batch.x)
        terms = {"reconstruction": pixel_loss, "prior": divergence}
        return {name: term.mean() / batch.x[0].numel() for name, term in terms.items()}


@dataclass(frozen=True, kw_only=True)
class VaeMethod(ResynthesisMethod):
    """A method whose adversary perturbs the codes of a VAE that trains only during warm-up.

    Args:
        latent: Dimension of the latent code.
    """

    latent: Annotated[int, Interval(ge=1, le=1024)] = 10

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        add_auxiliary_network(session, VAE, ConditionalVae(session, self.latent, self.width))

    def step(self, session: Session, batch: Batch) -> None:
        if self.warm_up_phase.is_active(session):
            self.warm_up_phase.set_learning_rate(session, VAE)
            vae = get_vae(session)
            session.update(lambda: vae.compute_losses(batch, session.random), optimiser=VAE)
        super().step(session, batch)


def get_vae(session: Session) -> ConditionalVae:
    """Return the VAE of `session`."""
    return cast(ConditionalVae, session.networks[VAE])


@dataclass(frozen=True, eq=False, kw_only=True)
class MisclassifyDecoded(Misclassify):
    """Misclassification of the image that `vae` decodes from a latent code."""

    vae: ConditionalVae

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return model.logits(batch.with_inputs(self.vae.decode(batch.x, self.classes)), exact=exact)


@register_generative_method(
    "on-manifold",
    paper="after Stutz et al. 2019",
    modalities=("image",),
    cost="steps / 2 passes of the model and of a decoder, + 1",
    standing="baseline",
    departs="One class-conditional VAE, trained in the first part of the run, replaces a VAE-GAN "
    "for each class, and the search is 5 steps of signed PGD.",
)
@dataclass(frozen=True, kw_only=True)
class OnManifold(VaeMethod):
    """Train on PGD in a VAE's latent space; it aims at generalisation, not at the threat.

    Args:
        warm_up: Fraction of the run in which the VAE trains and the model sees only real images.
        width: Channels of the VAE's layers.
        share: Fraction of each batch that is replaced.
        latent: Dimension of the latent code.
        steps: Number of attack steps.
        radius: L∞ radius in latent space, in standard deviations of the prior.
    """

    steps: PositiveInt = 5
    radius: Annotated[float, Interval(ge=0, le=CODE_BOUNDS[1])] = 0.3

    def synthesise_inputs(self, session: Session, batch: Batch) -> Tensor:
        vae = get_vae(session)
        codes = self.attack_codes(session.model, vae, batch, session.random)
        return vae.decode(codes, batch.targets)

    def attack_codes(
        self, model: Classifier, vae: ConditionalVae, batch: Batch, random: Randomness
    ) -> Tensor:
        codes = batch.with_inputs(vae.encode(batch)[0].detach().clamp(*CODE_BOUNDS))
        region = Linf(self.radius, bounds=CODE_BOUNDS).around(codes)
        problem = Problem(model, region, MisclassifyDecoded(batch.targets, vae=vae), random)
        return build_multi_step_attack(self.steps).run(problem)
