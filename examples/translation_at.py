"""Hardening a model that is not a classifier, after Ruiz et al. 2020, Disrupting Deepfakes.

A small GAN sharpens blurred images, and a slight change to its input disrupts its output.
Training on such changes, for the generator alone or for both networks, makes that harder.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

import casemate as cm
from casemate.attacks import Goal, Pgd
from casemate.data.examples import InMemory
from casemate.data.reading import read_splits
from casemate.defenses.critic import Critic
from casemate.methods import Method

TRAINING_ATTACK = Pgd(steps=2, step_size=1, keep_best=False)
VALIDATION_ATTACK = Pgd(steps=20)
GAN_LOSS_WEIGHT = 0.01


@dataclass(frozen=True, eq=False)
class Disrupt(Goal):
    """Move the output as far as possible from `reference`. No label is involved."""

    reference: Tensor

    def loss(self, outputs):
        return (outputs - self.reference).square().flatten(1).mean(1)

    def reached(self, outputs):
        return torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)


@dataclass(frozen=True, kw_only=True)
class Translation(Method):
    """Ordinary training of a least-squares GAN, whose targets are images."""

    judged_by: ClassVar[str] = "psnr"

    def prepare(self, session):
        session.networks.add("critic", Critic(1, 8), trained_by="critic", optimiser="adamw")

    def goal(self, session, batch):
        return Disrupt(session.model.scores(batch))

    def perturb_critic_inputs(self, session, images, critic_targets):
        return images

    def loss(self, session, batch, adversarial):
        generated = session.model.logits(adversarial)
        return {
            "error": (generated - batch.targets).square().mean(),
            "realism": GAN_LOSS_WEIGHT
            * (session.networks["critic"](generated) - 1).square().mean(),
        }

    def step(self, session, batch):
        adversarial = self.perturb(session, batch)
        session.learn(batch, adversarial)
        real, generated = batch.targets, session.model.scores(adversarial)
        images = batch.select(torch.arange(len(batch), device=batch.device).repeat(2))
        critic_targets = torch.cat([torch.ones_like(real), torch.zeros_like(generated)])[
            ..., :1, :1
        ]
        critic_inputs = self.perturb_critic_inputs(
            session, images.with_inputs(torch.cat([real, generated])), critic_targets
        )
        critic = session.networks["critic"]
        session.update(
            lambda: {"critic": (critic(critic_inputs.x) - critic_targets).square().mean()},
            optimiser="critic",
        )

    def validate(self, session):
        """Disruption is the mean squared change that an attack makes to the output."""
        rows = []
        for batch in session.validation_batches():
            clean = session.model.scores(batch)
            attacked = session.model.scores(session.attack(batch, VALIDATION_ATTACK))
            error, change = Disrupt(batch.targets).loss, Disrupt(clean).loss
            rows.append(torch.stack([error(clean), error(attacked), change(attacked)], 1))
        means = torch.cat(rows).mean(0)
        session.ranks.average([means])
        psnr, attacked_psnr = (-10 * means[:2].log10()).tolist()
        return {"psnr": psnr, "attacked_psnr": attacked_psnr, "disruption": float(means[2])}


@dataclass(frozen=True, kw_only=True)
class TranslationAt(Translation):
    """Train the generator on disrupting inputs.

    Args:
        both: Also train the critic on images that are changed to mislead it.
    """

    judged_by: ClassVar[str] = "attacked_psnr"

    both: bool = False

    def perturb(self, session, batch):
        return session.attack(batch, TRAINING_ATTACK)

    def perturb_critic_inputs(self, session, images, critic_targets):
        if not self.both:
            return images
        critic = session.view_of(session.networks["critic"])
        return session.attack(images, TRAINING_ATTACK, Disrupt(critic_targets), victim=critic)


def train_generator(method, eps=0.05, examples=3000, epochs=3):
    sharp = read_splits("fashion-mnist-small").train.spread(examples).x
    pairs = InMemory(nn.functional.avg_pool2d(sharp, 3, 1, 1), sharp)
    torch.manual_seed(0)
    # With no sigmoid at the end, which Casemate would treat as a classifier's and invert.
    generator = nn.Sequential(
        nn.Conv2d(1, 16, 4, 2, 1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, 2, 1),
    )
    options = {"epochs": epochs, "batch_size": 32, "ramp": 0}
    return cm.harden(generator, pairs, cm.Linf(eps), method=method, **options)


if __name__ == "__main__":
    for method in (Translation(), TranslationAt(), TranslationAt(both=True)):
        history = train_generator(method).history
        metrics = history.epochs[history.best_epoch - 1].metrics
        print(f"{method!s:26}", *(f"{name} {value:.3g} " for name, value in metrics.items()))
