"""ART's adversarial trainers, each as a function that trains a model in place."""

import os
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from art.defences.trainer import (
    AdversarialTrainerFBFPyTorch,
    AdversarialTrainerMadryPGD,
    AdversarialTrainerTRADESPyTorch,
)
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn

from benchmarks.common.networks import CLASS_COUNT

BATCH_SIZE = 128
ADAM_LEARNING_RATE = 0.001
PGD_STEPS = 7
# As a fraction of the budget.
PGD_STEP_SIZE = 2.5 / PGD_STEPS
TRADES_BETA = 6.0


def train_madry(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    eps: float,
    epochs: int,
    attack_batch: int = BATCH_SIZE,
    steps: int = PGD_STEPS,
    step_size: float = PGD_STEP_SIZE,
) -> None:
    """Train with PGD and Adam. ART's default for `attack_batch` is 32."""
    classifier = _build_classifier(
        model, x, torch.optim.Adam(model.parameters(), ADAM_LEARNING_RATE)
    )
    trainer = AdversarialTrainerMadryPGD(
        classifier, epochs, BATCH_SIZE, eps, eps * step_size, steps
    )
    trainer.attack.set_params(batch_size=attack_batch)
    with _suppress_progress_bars():
        trainer.fit(x.numpy(), _encode_one_hot(y))


def train_fbf(model: nn.Module, x: Tensor, y: Tensor, eps: float, epochs: int) -> None:
    """Train with Fast is Better than Free and momentum SGD. ART sets the learning rate."""
    optimiser = torch.optim.SGD(model.parameters(), 0.21, momentum=0.9)
    trainer = AdversarialTrainerFBFPyTorch(_build_classifier(model, x, optimiser), eps)
    with _suppress_progress_bars():
        trainer.fit(x.numpy(), _encode_one_hot(y), batch_size=BATCH_SIZE, nb_epochs=epochs)


def train_trades(model: nn.Module, x: Tensor, y: Tensor, eps: float, epochs: int) -> None:
    """Train with TRADES, using the attack and the optimiser of `train_madry`."""
    classifier = _build_classifier(
        model, x, torch.optim.Adam(model.parameters(), ADAM_LEARNING_RATE)
    )
    attack = ProjectedGradientDescent(
        classifier,
        eps=eps,
        eps_step=eps * PGD_STEP_SIZE,
        max_iter=PGD_STEPS,
        num_random_init=1,
        batch_size=BATCH_SIZE,
        verbose=False,
    )
    trainer = AdversarialTrainerTRADESPyTorch(classifier, attack, TRADES_BETA)
    with _suppress_progress_bars():
        trainer.fit(x.numpy(), _encode_one_hot(y), batch_size=BATCH_SIZE, nb_epochs=epochs)


class _NonSequentialWrapper(nn.Module):
    """Hides a Sequential, which ART would split so that its trainers read the wrong output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


def _build_classifier(
    model: nn.Module, x: Tensor, optimiser: torch.optim.Optimizer
) -> PyTorchClassifier:
    # ART shuffles and draws its noise with NumPy, whose seed has 32 bits where torch's has 64.
    np.random.seed(torch.initial_seed() % 2**32)
    return PyTorchClassifier(
        _NonSequentialWrapper(model),
        nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        CLASS_COUNT,
        optimiser,
        clip_values=(0.0, 1.0),
        device_type="gpu" if next(model.parameters()).is_cuda else "cpu",
    )


def _encode_one_hot(y: Tensor) -> np.ndarray:
    return nn.functional.one_hot(y, CLASS_COUNT).float().numpy()


@contextmanager
def _suppress_progress_bars():
    with Path(os.devnull).open("w") as devnull, redirect_stderr(devnull):
        yield
