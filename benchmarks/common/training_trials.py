"""The data, network and audit that the training benchmarks share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.cases import read_tensors
from benchmarks.common.networks import build_two_conv_net
from casemate.data.examples import InMemory, Splits
from casemate.data.splitting import MAX_VALIDATION_SIZE, VALIDATION_FRACTION
from casemate.threats import as_threat


@dataclass(frozen=True)
class TrainingBenchmarkTask:
    """Images in [0, 1], in memory, and an L∞ threat."""

    name: str
    x: Tensor
    y: Tensor
    test: tuple[Tensor, Tensor]
    threat: cm.Linf

    @classmethod
    def from_files(
        cls, train: str, test: str, eps: str, limit: int | None, test_count: int
    ) -> "TrainingBenchmarkTask":
        x, y = read_tensors(train, limit)
        threat = as_threat(f"linf:{eps}")
        name = f"{Path(train).name}, {len(x):,} examples, {threat}"
        return cls(name, x, y, read_tensors(test, test_count), threat)

    def build_network(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return build_two_conv_net(*self.x.shape[1:3])

    def build_splits(self, *, hold_out: bool = True) -> Splits:
        """Split the data. With `hold_out`, validation examples are removed from training."""
        validation_size = min(MAX_VALIDATION_SIZE, int(VALIDATION_FRACTION * len(self.x)))
        train_size = len(self.x) - validation_size * hold_out
        validation = InMemory(self.x[-validation_size:], self.y[-validation_size:])
        return Splits(
            InMemory(self.x[:train_size], self.y[:train_size]), validation, InMemory(*self.test)
        )


class TrainingTrial(NamedTuple):
    seconds: float
    clean: float
    robust: float

    def format_cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", f"{100 * self.clean:.1f}", f"{100 * self.robust:.1f}"]


def average_trials(trials: Iterable[TrainingTrial]) -> TrainingTrial:
    return TrainingTrial(*map(fmean, zip(*trials, strict=True)))


def audit_trial(
    task: TrainingBenchmarkTask, model: nn.Module, seconds: float, effort: str
) -> TrainingTrial:
    report = cm.audit(model.eval(), task.test, task.threat, effort=effort)
    return TrainingTrial(seconds, report.clean_accuracy, report.robust_accuracy)
