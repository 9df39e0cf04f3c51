"""Trains and evaluates leaderboard entries. Runs and metrics are cached, so it can resume."""

from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

import torch
from torch import Tensor, nn

import casemate as cm
from benchmarks import effects
from benchmarks.common.cases import read_train_test_splits
from benchmarks.common.measurement import load_or_measure
from benchmarks.leaderboard.entries import LeaderboardEntry, build_leaderboard_entries
from casemate.data.examples import Examples, Splits
from casemate.data.sampling import sample_stratified
from casemate.runtime.randomness import fork_global_rng

MODEL, TRAINING_EXAMPLES, TEST_EXAMPLES = "cnn", 10_000, 1_000
PURIFIER_TEST_EXAMPLES = 100
PGD = cm.attacks.Pgd(steps=20, step_size=0.25)
# The last iterate is far past the source model's boundary, and transfers best.
TRANSFER_ATTACK = replace(PGD, keep_best=False)
CPU = torch.device("cpu")

Metrics = dict[str, Any]


@dataclass(frozen=True)
class LeaderboardEvaluation:
    """The data files and threats of one table. `l1_threat` is added for multi-norm methods."""

    output_directory: Path
    train_path: str
    test_path: str
    threat: str
    unseen_threat: str
    l1_threat: str
    augment: str | None = None

    @cached_property
    def splits(self) -> Splits:
        splits = read_train_test_splits(self.train_path, self.test_path)
        subsets = (
            _sample_examples(splits.train, TRAINING_EXAMPLES),
            splits.validation,
            _sample_examples(splits.test, TEST_EXAMPLES),
        )
        return Splits(*(subset.cache_on_device(CPU) for subset in subsets))

    def train_entry(self, entry: LeaderboardEntry) -> cm.Run:
        splits, options = self.splits, {"augment": self.augment, **entry.options}
        if entry.needs_unlabelled:
            indices, labelled = (
                torch.arange(len(splits.train)),
                _sample_indices(splits.train, TRAINING_EXAMPLES // 2),
            )
            options["unlabeled"] = splits.train.take(indices[~torch.isin(indices, labelled)]).x
            splits = replace(splits, train=splits.train.subset(labelled))
        # Validate on the full split, to reduce the variance of checkpoint selection.
        options["validation_size"] = None if entry.is_purifier else len(splits.validation)
        threat = f"{self.threat},{self.l1_threat}" if entry.is_union else self.threat
        return cm.harden(MODEL, splits, threat, out=self.output_directory / entry.name, **options)

    def generate_transfer_inputs(self) -> Tensor:
        """Attack the test images on a standard model, trained with a seed that no entry uses."""
        options = {
            "method": "standard",
            "seed": 1,
            "augment": self.augment,
            "out": self.output_directory / "source",
        }
        source = cm.harden(MODEL, self.splits, self.threat, **options).model
        test = self.splits.test.take(torch.arange(len(self.splits.test)))
        return cm.attack(source, test.x, test.targets, self.threat, attack=TRANSFER_ATTACK)

    def evaluate_entry(self, name: str, transferred: Tensor) -> Metrics:
        return load_or_measure(
            self.output_directory / f"{name}.json",
            lambda: self._measure_entry(build_leaderboard_entries()[name], transferred),
        )

    def evaluate_effect(self, name: str) -> Metrics:
        def measure_effect() -> Metrics:
            effect = collect_effects()[name]
            sources = {"own": effect.variant or name.partition(".")[0], "other": effect.baseline}
            values = {
                key: effect.metric(self._load_model(source, f"{name}.{key}"), self.splits)
                for key, source in sources.items()
            }
            baseline_name = getattr(effect.baseline, "name", f"`{effect.baseline}`")
            return values | {"what": effect.description, "against": baseline_name}

        return load_or_measure(self.output_directory / f"{name}.effect.json", measure_effect)

    def _load_model(self, source: str | effects.ControlModel, name: str) -> nn.Module:
        if isinstance(source, str):
            return cm.load(self.output_directory / source)
        run_directory = self.output_directory / "controls" / name
        cm.harden(
            MODEL,
            self.splits,
            source.threat or self.threat,
            method=source.method,
            out=run_directory,
        )
        return cm.load(run_directory, checkpoint="last")

    def _measure_entry(self, entry: LeaderboardEntry, transferred: Tensor) -> Metrics:
        run, indices = self.train_entry(entry), torch.arange(len(self.splits.test))
        indices = (
            _sample_indices(self.splits.test, PURIFIER_TEST_EXAMPLES)
            if entry.is_purifier
            else indices
        )
        test, transferred = self.splits.test.subset(indices), transferred[indices]
        audit = cm.audit(run.model, test, self.threat)
        pgd = cm.audit(run.model, test, self.threat, attack=PGD)
        unseen = cm.audit(run.model, test, self.unseen_threat)
        is_robust = _compute_robust_mask(run.model, transferred, test.targets)
        return {
            "clean": audit.clean_accuracy,
            "pgd": pgd.robust_accuracy,
            "transfer": float(is_robust.float().mean()),
            "audited": audit.robust_accuracy,
            "unseen": unseen.robust_accuracy,
            "seconds": sum(epoch.seconds for epoch in run.history.epochs),
            # Examples that survived the audit but not one of the weaker attacks.
            "missed": int((audit.robust & ~(pgd.robust & is_robust)).sum()),
            "reliable": audit.reliable and unseen.reliable,
            "findings": [finding.id for finding in (*audit.findings, *unseen.findings)],
            "events": [event.id for event in run.history.events],
            "kept": [run.history.best_epoch, len(run.history.epochs)],
        }


def collect_effects() -> dict[str, effects.Effect]:
    modules = (
        import_module(f"{effects.__name__}.{m.name}") for m in iter_modules(effects.__path__)
    )
    return {name: effect for module in modules for name, effect in module.EFFECTS.items()}


def _compute_robust_mask(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the mask of inputs that `model` classifies correctly or rejects."""
    with fork_global_rng(0, CPU):
        prediction = (model if isinstance(model, cm.Pipeline) else cm.Pipeline(model)).predict(x)
    return (prediction.labels == y) | prediction.rejected


def _sample_indices(examples: Examples, max_count: int) -> Tensor:
    return sample_stratified(examples, max_count, 0)


def _sample_examples(examples: Examples, max_count: int) -> Examples:
    return examples.subset(_sample_indices(examples, max_count))
