"""Reproduce Table 6 of the AToP paper: robustness to threats that were unseen in training."""

import argparse
import time
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import casemate as cm
from benchmarks.baselines.purifier_attacks import (
    ATTACK_KINDS,
    estimate_correct_rates,
    evaluate_attacks,
)
from benchmarks.common.cases import RUNS_DIRECTORY, read_train_test_splits
from benchmarks.common.markdown import format_table
from benchmarks.common.measurement import load_or_measure
from casemate.data.examples import Splits
from casemate.data.sampling import sample_stratified
from casemate.defenses import Atop, DiffPure
from casemate.reports.comparison import Comparison, Row
from casemate.runtime.device import select_device
from casemate.workflows.audit.target import AuditTarget
from casemate.workflows.compare.api import measure_inference_seconds

STANDARD_TRAINING, LINF_TRAINING, ATOP = "Ordinary training", "L∞ training", "AToP"
PRETRAINED, CLEAN_TUNED, DIFFPURE = "Purifier, pre-trained", "Purifier, tuned clean", "DiffPure"
LINF_REDUCED_ATTACK = "L∞ training, reduced attack"
CLASSIFIERS = (
    STANDARD_TRAINING,
    LINF_TRAINING,
    "L2 training",
    "StAdv training",
    "All three",
    "pat",
    "coreset",
)
PURIFIERS = (DIFFPURE, PRETRAINED, CLEAN_TUNED, ATOP)
AUDITED_EXAMPLES = 64
ROW_NAMES = (*CLASSIFIERS, LINF_REDUCED_ATTACK, *PURIFIERS)


@dataclass(frozen=True, kw_only=True)
class Table6Config:
    """Training options. Each `*_attack` is (image count, steps, EOT samples)."""

    linf: str
    classifier: dict[str, Any]
    atop: dict[str, Any]
    pretraining: dict[str, Any]
    fine_tuning: dict[str, Any]
    diffusion_training: dict[str, Any]
    diffpure: dict[str, Any] = field(default_factory=lambda: {"steps": 10})
    model: str = "cnn"
    training_size: int | None = None
    atop_attack: tuple[int, int, int] = (256, 40, 8)
    diffpure_attack: tuple[int, int, int] = (64, 20, 4)


CONFIGS = {
    "fashion": Table6Config(
        linf="linf:0.1",
        training_size=20_000,
        classifier={"epochs": 8},
        atop={"sigma": 0.5, "steps": 2, "weight": 2.0},
        pretraining={"epochs": 2, "learning_rate": 0.02},
        fine_tuning={"epochs": 5, "learning_rate": 0.006},
        diffpure={"steps": 10, "time": 0.2},
        diffusion_training={"epochs": 4},
    ),
    "cifar": Table6Config(
        linf="linf:8/255",
        classifier={"epochs": 20, "augment": "crop-flip", "model_options": {"width": 32}},
        atop={"sigma": 0.25, "steps": 2, "weight": 2.0},
        pretraining={"epochs": 4, "augment": "flip", "learning_rate": 0.02},
        fine_tuning={"epochs": 12, "augment": "flip", "learning_rate": 0.006},
        diffusion_training={"epochs": 8, "augment": "flip"},
    ),
    # For a GPU and all of CIFAR-10, with the attacks of Lee and Kim (2023).
    "cifar-full": Table6Config(
        linf="linf:8/255",
        model="preact-resnet",
        classifier={"epochs": 50, "augment": "crop-flip"},
        atop={"sigma": 0.25, "width": 128, "steps": 5},
        pretraining={"epochs": 30, "augment": "flip"},
        fine_tuning={"epochs": 30, "augment": "flip", "learning_rate": 0.006},
        diffpure={"steps": 100, "width": 128},
        diffusion_training={"epochs": 200, "augment": "flip"},
        atop_attack=(512, 200, 20),
        diffpure_attack=(512, 200, 20),
    ),
}


class Table6Experiment:
    """Caches every model and result in `output_directory`, so that the experiment can resume."""

    def __init__(
        self, config: Table6Config, data: str, test: str | None, output_directory: Path
    ) -> None:
        self.config, self.output_directory = config, output_directory
        self.threats = {"L∞": config.linf, "L2": "l2:1", "StAdv": "flow:0.05"}
        splits = read_train_test_splits(data, test)
        train, held_out = splits.train, splits.test
        if config.training_size:
            train = train.subset(sample_stratified(train, config.training_size, 0))
        self.splits = Splits(train, splits.validation, held_out)
        order = torch.randperm(len(held_out), generator=torch.Generator().manual_seed(0))
        self.examples = held_out.subset(order[: config.atop_attack[0]])
        self.get_model = cache(self._build_model)

    def _build_model(self, name: str) -> tuple[torch.nn.Module, float]:
        """Return model `name` and its CPU training time, including the models it builds on."""
        config, (linf, l2, flow) = self.config, self.threats.values()
        if name == LINF_REDUCED_ATTACK:
            model, seconds = self.get_model(LINF_TRAINING)
            return cm.Pipeline(model), seconds
        if name in CLASSIFIERS:
            five_steps = cm.methods.PgdAt(steps=5)
            threat, method = {
                STANDARD_TRAINING: (linf, "standard"),
                LINF_TRAINING: (linf, None),
                "L2 training": (l2, None),
                "StAdv training": (flow, five_steps),
                "All three": (f"{linf},{l2},{flow}", five_steps),
                "pat": (linf, "pat"),
                "coreset": (linf, "coreset"),
            }[name]
            return self._train_model(name, config.model, threat, method, config.classifier)
        classifier, base_seconds = self.get_model(STANDARD_TRAINING)
        if name == DIFFPURE:
            stage, options = DiffPure(**config.diffpure), config.diffusion_training
        elif name == PRETRAINED:
            stage, options = Atop(**config.atop, pretrain=1), config.pretraining
        else:
            pretrained, base_seconds = self.get_model(PRETRAINED)
            against = "pipeline" if name == ATOP else "none"
            stage = pretrained.purifiers[0].continued(pretrain=0, against=against)
            options = config.fine_tuning
        model, seconds = self._train_model(name, classifier, linf, stage, options)
        return model, base_seconds + seconds

    def _train_model(self, name, model, threat, method, options):
        start, out = time.process_time(), self._get_path(name, "run")
        run = cm.harden(model, self.splits, threat, method=method, out=out, **options)
        return run.model, load_or_measure(
            self._get_path(name, "seconds"), lambda: time.process_time() - start
        )

    def measure_row(self, name: str) -> dict[str, Any]:
        """Return each example's correct rate, by column (`clean` or a threat) and attack."""
        return {column: self._load_cell(name, column) for column in ("clean", *self.threats)}

    def _load_cell(self, name: str, column: str) -> dict[str, list[float]]:
        def measure_cell() -> dict[str, list[float]]:
            rates = self._evaluate_model(name, self.threats.get(column))
            print(name, column, {k: round(float(c.float().mean()), 3) for k, c in rates.items()})
            return {kind: values.float().tolist() for kind, values in rates.items()}

        return load_or_measure(
            self._get_path(name, f"{['clean', *self.threats].index(column)}.json"), measure_cell
        )

    def _evaluate_model(self, name: str, threat: str | None) -> dict[str, torch.Tensor]:
        model = self.get_model(name)[0].to(select_device())
        device = next(model.parameters()).device
        batch = self.examples.take(torch.arange(len(self.examples))).to(device)
        if threat is None:
            return {
                "worst": estimate_correct_rates(model, batch, 16 if name in PURIFIERS else 1, 0)
            }
        if name in CLASSIFIERS:
            return {"worst": torch.as_tensor(cm.audit(model, self.examples, threat).robust)}
        images, steps, draws = self._get_attack_size(name)
        attack = partial(evaluate_attacks, model, batch.x[:images], batch.targets[:images], threat)
        return attack(
            steps=steps, draws=draws, kinds=ATTACK_KINDS if name in PURIFIERS else ("full",)
        )

    def audit_atop(self, column: str) -> tuple[float, float]:
        """Return AToP's accuracy on a subset, under the reduced attack and under the audit."""
        path = self._get_path(ATOP, f"audit-{list(self.threats).index(column)}")
        subset = self.examples.subset(torch.arange(len(self.examples))[:AUDITED_EXAMPLES])
        report = cm.audit(self.get_model(ATOP)[0], subset, self.threats[column], out=path)
        return fmean(
            self._load_cell(ATOP, column)["worst"][:AUDITED_EXAMPLES]
        ), report.robust_accuracy

    def _get_attack_size(self, name: str) -> tuple[int, int, int]:
        return self.config.diffpure_attack if name == DIFFPURE else self.config.atop_attack

    def build_row(self, name: str) -> Row:
        (model, seconds), measured = self.get_model(name), self.measure_row(name)
        clean = torch.tensor(measured.pop("clean")["worst"])
        robust = {column: torch.tensor(rates["worst"]) for column, rates in measured.items()}
        note = ""
        if name in PURIFIERS:
            note = "reduced attack: {1} steps × {2} draws on {0} images".format(
                *self._get_attack_size(name)
            )
        else:
            robust = {column: rates * clean for column, rates in robust.items()}
        inference = self.measure_inference_time(model)
        return Row.of(
            name, clean, robust, note=note, training_seconds=seconds, inference_seconds=inference
        )

    def measure_inference_time(self, model: torch.nn.Module) -> float:
        return measure_inference_seconds(AuditTarget(model, self.examples, cm.Linf(0)))

    def _get_path(self, name: str, suffix: str) -> Path:
        return self.output_directory / f"{ROW_NAMES.index(name):02}.{suffix}"


def print_table(lines: list[list[str]]) -> None:
    print(format_table(lines[0], lines[1:]), end="\n\n")


def print_report(experiment: Table6Experiment) -> None:
    comparison = Comparison.of(
        map(experiment.build_row, ROW_NAMES), title="Threats seen and unseen"
    )
    comparison.save(experiment.output_directory, overwrite=True)
    print_table(comparison.build_table())
    lines = [["Bare classifier / BPDA / full gradients", *experiment.threats]]
    for name in PURIFIERS:
        cells = [experiment.measure_row(name)[column] for column in experiment.threats]
        means = [[100 * fmean(cell[kind]) for kind in ATTACK_KINDS] for cell in cells]
        lines.append([name, *(" / ".join(f"{mean:.1f}" for mean in values) for values in means)])
    print_table(lines)
    for baseline, columns in (
        (PRETRAINED, ("clean", "L∞")),
        (LINF_TRAINING, ("clean", "L2", "StAdv")),
    ):
        for column in columns:
            print(comparison.difference(ATOP, baseline, column, alone=True))
    for column in ("L∞", "L2"):
        reduced, audited = experiment.audit_atop(column)
        print(
            f"AToP, {column}, {AUDITED_EXAMPLES} images: "
            f"reduced {reduced:.1%}, audited {audited:.1%}"
        )
    diffpure = experiment.get_model(DIFFPURE)[0]
    long_chain = diffpure.replace_purifiers([diffpure.purifiers[0].continued(steps=100)])
    ratio = experiment.measure_inference_time(long_chain) / experiment.measure_inference_time(
        experiment.get_model(ATOP)[0]
    )
    print(f"AToP's inference is {ratio:.0f} times as fast as DiffPure's at 100 steps.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=CONFIGS)
    parser.add_argument("data", help="the training data, with or without a test split")
    parser.add_argument("--test", help="the test data, if it is a separate file")
    parser.add_argument("--rows", nargs="*", type=int, help="measure only these, counted from 0")
    parser.add_argument(
        "--attack", nargs=3, type=int, metavar=("IMAGES", "STEPS", "DRAWS"), help="on purifiers"
    )
    args = parser.parse_args(arguments)
    config, output_directory = CONFIGS[args.size], RUNS_DIRECTORY / f"table6-{args.size}"
    if attack := tuple(args.attack or ()):
        config = replace(config, atop_attack=attack, diffpure_attack=attack)
        output_directory = output_directory / "-".join(map(str, attack))
    experiment = Table6Experiment(config, args.data, args.test, output_directory)
    for index in args.rows or ():
        experiment.measure_row(ROW_NAMES[index])
    if not args.rows:
        print_report(experiment)


if __name__ == "__main__":
    main()
