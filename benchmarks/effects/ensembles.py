"""Diversity metrics for the members of an ensemble."""

from itertools import permutations
from statistics import mean

import torch
from torch import nn

import casemate as cm
from benchmarks.effects import ControlModel, Effect, take_batch
from casemate.data.examples import Splits
from casemate.defenses.composite import EnsembleModel
from casemate.methods.ensembles.diversity import EnsembleMethod, compute_log_diversity

THREAT = cm.Linf(0.1)
ATTACK = cm.attacks.Pgd(steps=20, keep_best=False)
EXAMPLES = 300


def measure_transferability(model: nn.Module, splits: Splits) -> float:
    """Return the transfer rate of PGD between members, on examples that all classify correctly."""
    members, batch = list(EnsembleModel.find_in(model).branches), take_batch(splits.test, EXAMPLES)
    with torch.no_grad():
        is_correct = torch.stack([member(batch.x).argmax(1) == batch.targets for member in members])
    batch = batch.select(is_correct.all(0))
    adversarial = {m: cm.attack(m, batch.x, batch.targets, THREAT, attack=ATTACK) for m in members}
    with torch.no_grad():
        return mean(
            float((victim(adversarial[source]).argmax(1) != batch.targets).float().mean())
            for source, victim in permutations(members, 2)
        )


@torch.no_grad()
def measure_diversity(model: nn.Module, splits: Splits) -> float:
    """Return a value from 0 (equal wrong-class probabilities) to 1 (orthogonal ones)."""
    batch = take_batch(splits.test, EXAMPLES)
    logits = torch.stack([member(batch.x) for member in EnsembleModel.find_in(model).branches], 1)
    return float(compute_log_diversity(logits, batch.targets).exp().mean())


INDEPENDENT_CONTROL = ControlModel("independent members", EnsembleMethod())
TRANSFER_EFFECT = Effect(
    "Attacks on one member that fool another (lower is better)",
    measure_transferability,
    INDEPENDENT_CONTROL,
)
EFFECTS = {
    "adp": Effect(
        "Diversity of the members' wrong-class predictions", measure_diversity, INDEPENDENT_CONTROL
    ),
    "gal": TRANSFER_EFFECT,
    "dverge": TRANSFER_EFFECT,
}
