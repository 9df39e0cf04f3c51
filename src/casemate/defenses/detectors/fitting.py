"""Training attacks and linear classifiers for detectors that are fitted without the engine."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from casemate.attacks.base import Attack
from casemate.defenses.checks import require_instance
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.registry import build_component

RIDGE = 1e-3
MAX_ITERATIONS = 100
NON_ADAPTIVE_ATTACK = build_multi_step_attack(10)


def build_training_attack(id: str) -> Attack:
    """Build the attack `id` for a detector to train on. `pgd` is the 10-step training attack."""
    require_instance("attack", id, str, "an id from `casemate list attack`")
    return NON_ADAPTIVE_ATTACK if id == "pgd" else build_component("attack", id)


def fit_hyperplane(
    benign: Tensor, adversarial: Tensor, loss: Literal["logistic", "hinge"] = "logistic"
) -> Tensor:
    """Fit weights and a bias, with balanced `loss`, that score `adversarial` above `benign`."""
    rows = torch.cat([benign, adversarial]).cpu().double()
    std, mean = torch.std_mean(rows, 0, correction=0)
    std = std.where(std > 1e-6 * std.max(), torch.inf)
    groups = ((rows - mean) / std).split([len(benign), len(adversarial)])
    penalty = functional.softplus if loss == "logistic" else lambda s: (1 + s).relu().square()
    plane = rows.new_zeros(rows.shape[1] + 1, requires_grad=True)
    optimiser = torch.optim.LBFGS([plane], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        low, high = (apply_hyperplane(plane, group) for group in groups)
        total = penalty(low).mean() + penalty(-high).mean() + RIDGE * plane[:-1].square().sum()
        total.backward()
        return total.detach()

    optimiser.step(compute_loss)
    weights = plane.detach()[:-1] / std
    return torch.cat([weights, plane.detach()[-1:] - weights @ mean]).to(benign)


def apply_hyperplane(plane: Tensor, rows: Tensor) -> Tensor:
    """Return the score of each of `rows` under `plane`: the weights followed by the bias."""
    return rows.to(plane.dtype) @ plane[:-1] + plane[-1]
