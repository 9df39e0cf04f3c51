"""PGD training on real images and on the samples of a class-conditional GAN."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, cast

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from casemate.attacks.goals import Goal, Misclassify, gather_class_logits
from casemate.data.batch import Batch
from casemate.defenses.purifiers.learned.generative.encoder_decoder import (
    NEGATIVE_SLOPE,
    ConvEncoder,
)
from casemate.engine import Losses, Session
from casemate.methods.baselines import PgdAt
from casemate.methods.generative.base import GeneratorMethod
from casemate.methods.generative.networks import (
    ImageGenerator,
    ImageNetwork,
    add_auxiliary_network,
    append_one_hot,
)
from casemate.methods.registration import register_generative_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.heads import add_head, count_features
from casemate.methods.shared.phases import TEACHER, teach
from casemate.methods.shared.session_utils import predict_classes
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples

GENERATOR, DISCRIMINATOR = "generator", "discriminator"
# With more momentum, the generator and the discriminator oscillate.
ADAM = partial(torch.optim.Adam, lr=2e-3, betas=(0.5, 0.99), fused=True)
R1_WEIGHT = 0.2
DISCRIMINATOR_HEAD = "realness"


def compute_gan_loss(logits: Tensor) -> Tensor:
    """Compute the cross-entropy of `logits` against "real". Negate `logits` for "fake"."""
    return softplus(-logits)


@dataclass(frozen=True, kw_only=True)
class GanAugmentedMethod(GeneratorMethod, PgdAt):
    """PGD training that appends generated images to each batch after a warm-up phase.

    Args:
        latent: Dimension of the generator's input noise.
        extra: Number of generated images added per real one.
    """

    steps: PositiveInt = 5
    warm_up: Annotated[float, Interval(ge=0.01, le=0.95)] = 0.5
    latent: Annotated[int, Interval(ge=1, le=1024)] = 32
    extra: Annotated[float, Interval(ge=0.01, le=10)] = 0.5

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        generator = ImageGenerator(session, self.latent + session.model.class_count, self.width)
        generator.decoder.initialise_for_gan()
        add_auxiliary_network(session, GENERATOR, generator, ADAM)

    def generate_fakes(self, session: Session, real: Batch) -> Batch:
        """Generate an image of the class of each `real` example, indexed after the training set."""
        noise = session.random.normal(real.x.new_empty(len(real), self.latent))
        codes = append_one_hot(noise, real.targets, session.model.class_count)
        images = session.networks[GENERATOR](codes)
        return replace(real, inputs=images, index=real.index + len(session.train))

    def generate_extra_fakes(self, session: Session, real: Batch) -> Batch:
        count = max(1, round(self.extra * len(real)))
        with torch.no_grad():
            indices = session.random.integers(len(real), [count])
            return self.generate_fakes(session, real.select(indices))


class ConditionalDiscriminator(ImageNetwork):
    """Outputs the log-odds that an image is real: a shared term plus a class-specific one."""

    def __init__(self, session: Session, width: int) -> None:
        super().__init__(session)
        self.layers = nn.Sequential(
            ConvEncoder(self.shape, 8 * width, width),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            nn.Linear(8 * width, session.model.class_count + 1),
        )

    def forward(self, batch: Batch) -> Tensor:
        logits = self.run_with_autocast(self.layers, self.to_unit_range(batch.x))
        return gather_class_logits(logits, batch.targets) + logits[:, -1]

    def compute_r1_penalty(self, real: Batch) -> Tensor:
        """Compute the R1 penalty (Mescheder et al. 2018): the mean squared gradient on `real`."""
        x = real.x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self(real.with_inputs(x)).sum(), x, create_graph=True)
        return (gradient * self.span).square().sum() / len(x)


@register_generative_method(
    "gan-samples",
    paper="after Zhao et al. 2022",
    modalities=("image",),
    cost="steps + 2 passes and a GAN's, then 1.5 × (steps + 1)",
    standing="baseline",
    departs="The survey proposes generated data without an algorithm, so the GAN, the labelling "
    "and the schedule are our choices.",
)
@dataclass(frozen=True, kw_only=True)
class GanSamples(GanAugmentedMethod):
    """PGD training on real images and fresh GAN samples, which a standard model labels.

    During warm-up the model sees only real images, while the GAN and a copy of the model train on
    them without attack. Samples are generated per batch and never stored, so validation has none.
    For samples from a stronger generator, use the method generated.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        warm_up: Fraction of the run in which the GAN and the labelling model learn.
        width: Channels of the GAN's layers.
        latent: Dimension of the generator's input noise.
        extra: Number of generated images added per real one after warm-up.
    """

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        discriminator = ConditionalDiscriminator(session, self.width)
        add_auxiliary_network(session, DISCRIMINATOR, discriminator, ADAM)
        session.networks.add(TEACHER, session.model.module, trained_by=TEACHER)

    def step(self, session: Session, batch: Batch) -> None:
        if self.warm_up_phase.is_active(session):
            for name in (GENERATOR, DISCRIMINATOR, TEACHER):
                self.warm_up_phase.set_learning_rate(session, name)
            self._update_gan(session, batch)
            teach(session, TEACHER, batch)
        else:
            fakes = self.generate_extra_fakes(session, batch)
            labels = predict_classes(session.view_of(session.networks[TEACHER]), fakes)
            batch = concatenate_batches(batch, replace(fakes, targets=labels))
        super().step(session, batch)

    def _update_gan(self, session: Session, real: Batch) -> None:
        critic = cast(ConditionalDiscriminator, session.networks[DISCRIMINATOR])
        fakes = self.generate_fakes(session, real)

        def compute_losses() -> Losses:
            joint = concatenate_batches(real, fakes.with_inputs(fakes.x.detach()))
            real_logits, fake_logits = critic(joint).chunk(2)
            loss = (compute_gan_loss(real_logits) + compute_gan_loss(-fake_logits)).mean()
            penalty = critic.compute_r1_penalty(real.select(slice(None, None, 4)))
            return {DISCRIMINATOR: loss, "steepness": R1_WEIGHT * penalty}

        session.update(compute_losses, optimiser=DISCRIMINATOR)
        session.update(
            lambda: {GENERATOR: compute_gan_loss(critic(fakes)).mean()}, optimiser=GENERATOR
        )


@dataclass(frozen=True, eq=False)
class FoolBothHeads(Goal):
    """Make a real image misclassified and scored as fake. The last output is `head`'s logit."""

    classes: Tensor
    head: nn.Module

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        logits, features = model.features(batch, exact=exact)
        return torch.cat([logits, self.head(flatten_examples(features))], 1)

    def loss(self, outputs: Tensor) -> Tensor:
        class_loss = cross_entropy(outputs[:, :-1], self.classes, reduction="none")
        return (class_loss + compute_gan_loss(outputs[:, -1])) / 2

    def reached(self, outputs: Tensor) -> Tensor:
        return Misclassify(self.classes).reached(outputs[:, :-1])


@register_generative_method(
    "rob-gan",
    paper="after Liu and Hsieh 2019",
    modalities=("image",),
    cost="steps + 3 passes and a generator's, then 1.5 × (steps + 1)",
    standing="baseline",
    departs="The generator is small and trains on every batch, not on every fifth. After warm-up, "
    "the number of fakes replaces a weight on their loss.",
)
@dataclass(frozen=True, kw_only=True)
class RobGan(GanAugmentedMethod):
    """PGD training as a GAN's discriminator, and then on real and generated images alike.

    During warm-up, a head on the model's features separates attacked real images from fakes, which
    have no class loss. Afterwards, fakes are attacked and trained on with their conditioning class.
    The model must end in nn.Linear.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        warm_up: Fraction of the run in which the GAN trains.
        width: Channels of the generator's layers.
        latent: Dimension of the generator's input noise.
        extra: Number of generated images added per real one after warm-up.
    """

    def prepare(self, session: Session) -> None:
        super().prepare(session)
        add_head(session, DISCRIMINATOR_HEAD, nn.Linear(count_features(session), 1))

    def step(self, session: Session, batch: Batch) -> None:
        if not self.warm_up_phase.is_active(session):
            fakes = self.generate_extra_fakes(session, batch)
            super().step(session, concatenate_batches(batch, fakes))
            return
        fakes, goal = self.generate_fakes(session, batch), _build_goal(session, batch)

        def compute_generator_loss() -> Losses:
            return {GENERATOR: goal.loss(goal.observe(session.model, fakes, False)).mean()}

        self.warm_up_phase.set_learning_rate(session, GENERATOR)
        with session.model.freeze_module():
            session.update(compute_generator_loss, optimiser=GENERATOR)
        session.step_cache[GENERATOR] = fakes.with_inputs(fakes.x.detach())
        super().step(session, batch)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        goal = _build_goal(session, batch) if self.warm_up_phase.is_active(session) else None
        return self._attack_batch(session, batch, goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        if not self.warm_up_phase.is_active(session):
            return super().loss(session, batch, adversarial)
        # Use one pass, or batch norm statistics would separate real from fake images.
        joint = concatenate_batches(adversarial, session.step_cache[GENERATOR])
        real, fake = _build_goal(session, joint).observe(session.model, joint, False).chunk(2)
        return {
            "adversarial": session.cross_entropy(real[:, :-1], batch) / 2,
            "real": compute_gan_loss(real[:, -1]).mean() / 2,
            "fake": compute_gan_loss(-fake[:, -1]).mean(),
        }


def _build_goal(session: Session, batch: Batch) -> FoolBothHeads:
    return FoolBothHeads(batch.targets, session.networks[DISCRIMINATOR_HEAD])
