"""Robustness to the generative adversaries that the learned methods train against.

Each adversary is trained from scratch, so neither compared model was trained against it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import casemate as cm
from benchmarks.effects import ControlModel, Effect, take_batch
from casemate.data.batch import Batch
from casemate.data.examples import Examples, Splits
from casemate.engine import Recipe, Session, Trainer
from casemate.methods import GanAt, GanDef, OnManifold, Stackelberg
from casemate.methods.generative.gan import GENERATOR
from casemate.methods.generative.gan_at import compute_classifier_loss
from casemate.methods.generative.stackelberg import LatentShiftGame
from casemate.methods.generative.vae import VAE, ConditionalVae, get_vae
from casemate.models.architectures.small import Cnn
from casemate.models.classifier import Classifier
from casemate.models.execution.copying import copy_module
from casemate.models.execution.fast_path import select_fast_path
from casemate.runtime.randomness import Randomness, fork_global_rng
from casemate.threats import Linf

CPU = torch.device("cpu")
SEED = 1
EXAMPLES = 500
THREAT = Linf(0.1)
PROPOSALS = 30
GENERATOR_EXAMPLES = 6400
PROBE_EXAMPLES, PROBE_WIDTH, PROBE_STEPS = 1500, 32, 200


@dataclass(frozen=True)
class VaeOnlyMethod(OnManifold):
    def step(self, session: Session, batch: Batch) -> None:
        session.update(
            lambda: get_vae(session).compute_losses(batch, session.random), optimiser=VAE
        )

    def validate(self, session: Session) -> dict[str, float]:
        return {"score": 0.0}


@dataclass(frozen=True)
class GeneratorOnlyMethod(GanAt):
    def step(self, session: Session, batch: Batch) -> None:
        with session.model.freeze_module():
            session.update(
                lambda: {GENERATOR: -compute_classifier_loss(session, batch)}, optimiser=GENERATOR
            )

    def validate(self, session: Session) -> dict[str, float]:
        return {"score": 0.0}


def build_fast_classifier(model: nn.Module, examples: Examples) -> Classifier:
    classifier = Classifier(copy_module(model).eval(), examples.spread())
    return select_fast_path(classifier, examples.spread())


def train_one_epoch(
    method: VaeOnlyMethod | GeneratorOnlyMethod, model: Classifier, train: Examples
) -> Session:
    with fork_global_rng(SEED, CPU):
        session = Session(model, train, train, THREAT, Recipe(method=method, epochs=1, seed=SEED))
        Trainer(session).run()
    return session


@cache
def train_vae(train: Examples) -> ConditionalVae:
    placeholder = build_fast_classifier(Cnn(train.input_shape or (), train.class_count), train)
    return get_vae(train_one_epoch(VaeOnlyMethod(), placeholder, train))


def attack_latent_pgd(model: Classifier, batch: Batch, train: Examples) -> Tensor:
    vae = train_vae(train)
    return vae.decode(OnManifold().attack_codes(model, vae, batch, Randomness(SEED)), batch.targets)


def attack_latent_annealing(model: Classifier, batch: Batch, train: Examples) -> Tensor:
    method = Stackelberg()
    game = LatentShiftGame(model, train_vae(train), batch, Randomness(SEED), method.price)
    start = torch.zeros(model.class_count, 2, method.latent)
    with torch.no_grad():
        return game.decode_images(game.anneal_shifts(start, range(PROPOSALS), 0))


def attack_with_generator(model: Classifier, batch: Batch, train: Examples) -> Tensor:
    subset = train.subset(torch.arange(min(GENERATOR_EXAMPLES, len(train))))
    return train_one_epoch(GeneratorOnlyMethod(), model, subset).networks[GENERATOR](
        THREAT.around(batch)
    )


def build_accuracy_effect(
    description: str, adversary: Callable[[Classifier, Batch, Examples], Tensor]
) -> Effect:
    def measure_attacked_accuracy(model: nn.Module, splits: Splits) -> float:
        batch = take_batch(splits.test, EXAMPLES)
        classifier = build_fast_classifier(model, splits.train)
        attacked = batch.with_inputs(adversary(classifier, batch, splits.train).detach())
        return float((classifier.scores(attacked).argmax(1) == batch.targets).float().mean())

    return Effect(f"Accuracy under {description}", measure_attacked_accuracy)


def build_probe_data(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the logits of clean and attacked inputs, with labels 0 and 1 respectively."""
    attacked = cm.attack(model, batch.x, batch.targets, THREAT, attack="pgd", steps=10, seed=SEED)
    with torch.no_grad():
        logits = torch.cat([model(batch.x), model(attacked)])
    return logits / logits.std(), torch.arange(2.0).repeat_interleave(len(batch))[:, None]


def measure_probe_accuracy(model: nn.Module, splits: Splits) -> float:
    logits, is_attacked = build_probe_data(model, take_batch(splits.train, PROBE_EXAMPLES))
    with fork_global_rng(SEED, CPU):
        hidden = nn.Linear(logits.shape[1], PROBE_WIDTH)
        probe = nn.Sequential(hidden, nn.ReLU(), nn.Linear(PROBE_WIDTH, 1))
    optimiser = torch.optim.Adam(probe.parameters(), 0.02)
    for _ in range(PROBE_STEPS):
        optimiser.zero_grad()
        binary_cross_entropy_with_logits(probe(logits), is_attacked).backward()
        optimiser.step()
    logits, is_attacked = build_probe_data(model, take_batch(splits.test, EXAMPLES))
    return float(((probe(logits) > 0) == is_attacked).float().mean())


EFFECTS = {
    "gandef": Effect(
        "How often a new network tells attacked logits from clean ones (lower is better)",
        measure_probe_accuracy,
        ControlModel("no discriminator", GanDef(gamma=0)),
    ),
    "gan-at": build_accuracy_effect(
        "a new generator trained against the model", attack_with_generator
    ),
    "on-manifold": build_accuracy_effect("PGD in a new VAE's latent space", attack_latent_pgd),
    "stackelberg": build_accuracy_effect(
        "annealed shifts of a new VAE's codes", attack_latent_annealing
    ),
}
