"""Robustness to threats that the leaderboard omits, and ablations."""

import math
from functools import partial

from torch import nn

import casemate as cm
from benchmarks.effects import ControlModel, Effect, measure_accuracy, take_batch
from casemate.data.examples import Splits
from casemate.runtime.randomness import Randomness

EXAMPLES, QUERIES, SIGMA = 500, 100, 0.25


def measure_robust_accuracy(threat: str, model: nn.Module, splits: Splits) -> float:
    return cm.audit(model, splits.test, threat, effort="quick", limit=EXAMPLES).robust_accuracy


def measure_square_accuracy(model: nn.Module, splits: Splits) -> float:
    test = take_batch(splits.test, EXAMPLES)
    adversarial = cm.attack(
        model, test.x, test.targets, "linf:0.1", attack="square", queries=QUERIES
    )
    return measure_accuracy(model, adversarial, test.targets)


def measure_noise_accuracy(model: nn.Module, splits: Splits) -> float:
    test = take_batch(splits.test, len(splits.test))
    return measure_accuracy(model, test.x + SIGMA * Randomness(0).normal(test.x), test.targets)


def measure_hidden_pgd_accuracy(model: nn.Sequential, splits: Splits) -> float:
    """Attack the first ReLU's activations in L2, with a tenth of their mean norm as epsilon."""
    test, layers = take_batch(splits.test, EXAMPLES), list(model)
    split_index = 1 + [type(layer) for layer in layers].index(nn.ReLU)
    hidden, head = (
        nn.Sequential(*layers[:split_index])(test.x).detach(),
        nn.Sequential(*layers[split_index:]),
    )
    threat = cm.L2(float(hidden.flatten(1).norm(dim=1).mean()) / 10, bounds=(-math.inf, math.inf))
    return measure_accuracy(head, cm.attack(head, hidden, test.targets, threat), test.targets)


PATCH_EFFECT, L1_EFFECT = (
    Effect(f"Audited accuracy at `{threat}`", partial(measure_robust_accuracy, threat), "pgd-at")
    for threat in ("patch:5", "l1:8")
)
LINF_METRIC = "Audited accuracy at `linf:0.1`", partial(measure_robust_accuracy, "linf:0.1")
INPUT_NOISE = ControlModel("input noise alone", cm.methods.Anp(depth=0))
NOISE_EFFECT = Effect(f"Accuracy under Gaussian noise of deviation {SIGMA}", measure_noise_accuracy)
EFFECTS = {
    "doa": PATCH_EFFECT,
    "patch-at": PATCH_EFFECT,
    "msd": L1_EFFECT,
    "e-at": L1_EFFECT,
    "gaussian": NOISE_EFFECT,
    "consistency": NOISE_EFFECT,
    "anp": Effect(*LINF_METRIC, INPUT_NOISE),
    "anp.hidden": Effect(
        "Accuracy under PGD in the first hidden layer", measure_hidden_pgd_accuracy, INPUT_NOISE
    ),
    "lhfat": Effect(*LINF_METRIC, ControlModel("equal rates", cm.methods.Lhfat(brake=0, boost=0))),
    "evolutionary": Effect(f"Accuracy under {QUERIES} queries of Square", measure_square_accuracy),
}
