"""The models that the benchmarks attack, loaded from checkpoints or trained on demand."""

import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.networks import build_two_conv_net
from casemate.data.examples import Splits
from casemate.data.reading import DEFAULT_DATA, read_examples, read_splits
from casemate.data.splitting import create_missing_splits
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import Threat, as_threat

RUNS_DIRECTORY = Path("runs/benchmarks")


def _build_gelu_network() -> nn.Module:
    with fork_global_rng(0, torch.device("cpu")):
        first, _, second, _, flatten, hidden, _, last = build_two_conv_net(1, 28)
    norms = [nn.BatchNorm2d(layer.out_channels) for layer in (first, second)]
    convolutions = [first, norms[0], nn.GELU(), second, norms[1], nn.GELU()]
    return nn.Sequential(*convolutions, flatten, hidden, nn.GELU(), last)


# Name: the threat to audit, and the arguments of `harden`.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "fashion_nfgsm": ("linf:0.1", {"model": "cnn", "method": "n-fgsm", "epochs": 6}),
    "fashion_trades": ("linf:0.2", {"model": "cnn", "method": "trades", "epochs": 4}),
    "fashion_pgd_l2": ("l2:1.5", {"model": "cnn", "method": "pgd-at", "epochs": 3}),
    "fashion_pgd_l1": ("l1:8", {"model": "cnn", "method": "pgd-at", "epochs": 2}),
    "fashion_free_mlp": ("linf:0.05", {"model": "mlp", "method": "free", "epochs": 8}),
    "fashion_gelu": ("linf:0.15", {"model": _build_gelu_network(), "method": "mart", "epochs": 2}),
    "fashion_plain": ("linf:0.02", {"model": "cnn", "method": "standard", "epochs": 6}),
}


@dataclass(frozen=True)
class ModelCase:
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    threat: Threat


def load_cases(
    data_directory: Path | None = None, names: Sequence[str] | None = None
) -> list[ModelCase]:
    """Load the cases in `names`, or all cases. Train them if `data_directory` is None.

    `data_directory` contains a `DATASET_test.npz` for each data set, and `models/zoo.py` with
    `load(name)` and `MODELS` (name: dataset, norm, eps).
    """
    if data_directory is None:
        return [_train_case(name) for name in names or RECIPES]
    zoo = runpy.run_path(str(data_directory / "models" / "zoo.py"))
    cases = []
    for name in names or zoo["MODELS"]:
        entry = zoo["MODELS"][name]
        threat = as_threat(f"{entry['norm']}:{entry['eps']!r}")
        data = read_tensors(data_directory / f"{entry['dataset']}_test.npz")
        cases.append(ModelCase(name, zoo["load"](name), *data, threat))
    return cases


def _train_case(name: str) -> ModelCase:
    threat_spec, recipe = RECIPES[name]
    threat = as_threat(threat_spec)
    run = cm.harden(data=DEFAULT_DATA, threat=threat, out=RUNS_DIRECTORY / name, **recipe)
    return ModelCase(name, run.model, *read_tensors(DEFAULT_DATA), threat)


def read_tensors(data: Path | str, count: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the inputs and labels of the first `count` examples, or of all."""
    examples = read_examples(data)
    batch = examples.take(torch.arange(len(examples))[:count])
    return batch.x.contiguous(), batch.targets


def read_train_test_splits(data: str, test: str | None) -> Splits:
    """Read the splits of `data`. `test` is a test file, for data without a test split."""
    if test is None:
        return read_splits(data)
    return create_missing_splits({"train": read_examples(data), "test": read_examples(test)}, 0)
