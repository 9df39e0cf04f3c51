"""The result of a case builder, and the data and networks that builders start from."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.cases import load_cases, read_tensors

EXAMPLE_COUNT = 50
TRAINING_BATCH_SIZE = 100

type NormThreat = cm.Linf | cm.L2


@dataclass(frozen=True)
class DefenseCase:
    """`run_reference_attack` returns one input within `threat` for each row of `x`."""

    model: nn.Module
    x: Tensor
    y: Tensor
    threat: NormThreat
    run_reference_attack: Callable[[], Tensor]
    is_stochastic: bool = False


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_test_examples(data_directory: Path, dataset: str) -> tuple[Tensor, Tensor]:
    return read_tensors(data_directory / f"{dataset}_test.npz", EXAMPLE_COUNT)


def load_training_examples(
    data_directory: Path, dataset: str, example_count: int | None = None
) -> tuple[Tensor, Tensor]:
    return read_tensors(data_directory / f"{dataset}_train.npz", example_count)


def load_network(data_directory: Path, name: str) -> nn.Sequential:
    return load_cases(data_directory, [name])[0].model.requires_grad_(False)


def train_on_mnist(
    data_directory: Path,
    network: nn.Module,
    compute_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    epoch_count: int = 2,
) -> None:
    """Minimise `compute_loss(x, y)`, by default the cross-entropy, then freeze `network`."""
    x, y = load_training_examples(data_directory, "mnist")
    compute_loss = compute_loss or (lambda inputs, labels: F.cross_entropy(network(inputs), labels))
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
    for _ in range(epoch_count):
        for batch in torch.randperm(len(x)).split(TRAINING_BATCH_SIZE):
            compute_loss(x[batch], y[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
    network.requires_grad_(False).eval()
