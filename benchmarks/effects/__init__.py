"""Method-specific metrics that the leaderboard's columns do not cover.

Each module defines `EFFECTS`, keyed by method id. A method's additional effects use `ID.SUFFIX`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from casemate.data.batch import Batch
from casemate.data.examples import Examples, Splits
from casemate.methods import Method


@dataclass(frozen=True)
class ControlModel:
    """A model that is trained only for a comparison, and evaluated at its last checkpoint."""

    name: str
    method: Method
    threat: str | None = None


@dataclass(frozen=True)
class Effect:
    """A `metric` that compares a method's model, or `variant` if set, with `baseline`."""

    description: str
    metric: Callable[[nn.Module, Splits], float]
    baseline: str | ControlModel = "standard"
    variant: ControlModel | None = None


def take_batch(examples: Examples, count: int) -> Batch:
    return examples.spread(min(count, len(examples)))


@torch.no_grad()
def measure_accuracy(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> float:
    return float((model(x).argmax(1) == labels).float().mean())
