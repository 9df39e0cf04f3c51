"""Measure the gain from unlabelled data at 2,000 labels: `python -m benchmarks.unlabelled DATA`.

DATA contains the IDX files of Fashion-MNIST. For each seed, every method has the same labels,
initial weights, step count and recipe. Results are cached in `--out`, so the benchmark can resume.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import torch

import casemate as cm
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import load_or_measure
from benchmarks.common.networks import build_two_conv_net
from casemate.data.examples import Splits
from casemate.data.reading import read_splits
from casemate.data.sampling import sample_stratified
from casemate.runtime.randomness import fork_global_rng

THREAT = "linf:0.1"
LABEL_COUNT = 2000
RECIPE: dict[str, Any] = {
    "batch_size": 128,
    "optimiser": "muon",
    "learning_rate": 0.03,
    "scheduler": "linear",
    "ramp": 0.15,
    "validation_size": 500,
}
BASELINE = "trades"
METHOD_OPTIONS: dict[str, dict[str, Any]] = {
    BASELINE: {"method": "trades"},
    "rst": {"method": "rst"},
    "uat": {"method": "uat"},
    "vat": {"method": "vat"},
    "trades+rotation": {"method": "trades", "addons": ["rotation"]},
    "trades+coral-mmd": {"method": "trades", "addons": ["coral-mmd"]},
}


def evaluate_method(
    data_directory: Path, name: str, seed: int, epochs: int, limit: int
) -> dict[str, Any]:
    splits = read_splits(data_directory, seed=seed)
    labelled = sample_stratified(splits.train, LABEL_COUNT, seed)
    indices = torch.arange(len(splits.train))
    unlabelled = splits.train.subset(indices[~torch.isin(indices, labelled)])
    with fork_global_rng(seed, torch.device("cpu")):
        model = build_two_conv_net(1, 28)
    run = cm.harden(
        model,
        Splits(splits.train.subset(labelled), splits.validation, splits.test),
        THREAT,
        unlabeled=None if name == BASELINE else unlabelled,
        epochs=epochs,
        seed=seed,
        **RECIPE,
        **METHOD_OPTIONS[name],
    )
    report = cm.audit(run.model, splits.test, THREAT, limit=limit, trained_on=run.trained_on)
    return {
        "clean": report.clean_accuracy,
        "robust": report.robust_accuracy,
        "reliable": report.reliable,
        "best_epoch": run.history.best_epoch,
    }


def format_cells(results: list[dict[str, Any]]) -> list[str]:
    clean, robust = ([100 * result[key] for result in results] for key in ("clean", "robust"))
    by_seed = ", ".join(f"{value:.1f}" for value in robust)
    suffix = "" if all(result["reliable"] for result in results) else " (unreliable)"
    return [f"{mean(clean):.1f}", f"{mean(robust):.1f}{suffix}", by_seed]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--only", nargs="+", choices=METHOD_OPTIONS, default=list(METHOD_OPTIONS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=25)
    parser.add_argument("--limit", type=int, default=2000, help="Test examples to audit.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/unlabelled"))
    options = parser.parse_args(arguments)
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in options.only}
    for name, seed in product(options.only, options.seeds):
        path = options.out / f"{name}-seed{seed}-epochs{options.epochs}-limit{options.limit}.json"
        job = partial(
            evaluate_method, options.data_directory, name, seed, options.epochs, options.limit
        )
        results[name].append(load_or_measure(path, job))
    print_headings("Method", "Clean %", "Robust %", "Robust % by seed")
    for name, seed_results in results.items():
        print_row(f"`{name}`", *format_cells(seed_results))


if __name__ == "__main__":
    main()
