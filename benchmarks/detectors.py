"""Evaluate each detector under non-adaptive and adaptive attacks."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import casemate as cm
from benchmarks import detector_attacks
from benchmarks.common.cases import RUNS_DIRECTORY, read_tensors
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import compute_auc, load_or_measure, time_call
from benchmarks.common.networks import build_two_conv_net
from casemate.data.reading import read_splits
from casemate.data.sampling import sample_stratified
from casemate.defenses import Mmd
from casemate.methods import Ccat, Rce
from casemate.registry import build_component
from casemate.runtime.randomness import fork_global_rng

OUTPUT_DIRECTORY = RUNS_DIRECTORY / "detectors"
THREATS = {"mnist": cm.Linf(0.3), "cifar10": cm.Linf(8 / 255)}
TRAINING: dict[str, dict[str, Any]] = {
    "mnist": {"epochs": 5},
    "cifar10": {"epochs": 12, "augment": "crop-flip"},
}
METHODS = {"standard": "standard", "rce": Rce(), "ccat": Ccat(steps=10, step_size=1.0)}
# The attacks of the papers on MNIST, with their threats and options.
ATTACKS: dict[str, tuple[str, dict[str, Any]]] = {
    "fgsm": ("linf:0.3", {}),
    "pgd": ("linf:0.3", {}),
    "cw-l2": ("l2:4", {"steps": 100, "rounds": 4}),
    "lbfgs": ("l2:4", {}),
}
FITTING_EXAMPLES, ATTACKED_EXAMPLES, FALSE_POSITIVE_EXAMPLES = 5000, 500, 5000
MMD_BATCH, MMD_TRIALS = 50, 100


@dataclass(frozen=True)
class DetectorCase:
    """A detector and its attacks. `paper_attack` and `training_attack` apply to MNIST only."""

    detector: str
    paper_attack: str
    adaptive_attack: Callable[[detector_attacks.DetectorAttackState], None] = (
        detector_attacks.attack_jointly
    )
    training_attack: str | None = None
    method: str = "standard"
    options: dict[str, Any] = field(default_factory=dict)


DETECTOR_CASES = {
    "odds": DetectorCase("odds", "pgd", detector_attacks.match_logits),
    "pca": DetectorCase("pca", "fgsm", detector_attacks.attack_leading_components),
    "conv-stats": DetectorCase("conv-stats", "lbfgs", training_attack="deepfool"),
    "kde": DetectorCase("kde", "pgd"),
    "dropout-uncertainty": DetectorCase("dropout-uncertainty", "cw-l2"),
    "lid": DetectorCase("lid", "pgd", detector_attacks.attack_classifier_only),
    "binary-detector": DetectorCase(
        "binary-detector", "fgsm", detector_attacks.attack_with_reject_class, "fgsm"
    ),
    "layer-detector": DetectorCase(
        "layer-detector", "pgd", detector_attacks.attack_with_mixed_gradients
    ),
    "layer-dynamic": DetectorCase(
        "layer-detector",
        "pgd",
        detector_attacks.attack_with_mixed_gradients,
        options={"dynamic": True},
    ),
    "outlier-class": DetectorCase(
        "outlier-class", "fgsm", detector_attacks.attack_with_reject_class, "fgsm"
    ),
    "magnet": DetectorCase("magnet", "cw-l2"),
    "feature-squeeze": DetectorCase(
        "feature-squeeze", "cw-l2", detector_attacks.attack_all_squeezers
    ),
    "dcn": DetectorCase("dcn", "cw-l2", detector_attacks.attack_region_vote, "deepfool"),
    "confidence": DetectorCase("confidence", "cw-l2", detector_attacks.maximise_wrong_confidence),
    "rce": DetectorCase("rce", "pgd", method="rce"),
    "ccat": DetectorCase(
        "confidence", "pgd", detector_attacks.maximise_wrong_confidence, method="ccat"
    ),
}


def build_dropout_network() -> nn.Module:
    """Build a CNN with dropout before each linear layer, as Feinman et al. use for MNIST."""
    with fork_global_rng(0, torch.device("cpu")):
        *convolutions, hidden, activation, last = build_two_conv_net(1, 28)
    return nn.Sequential(*convolutions, nn.Dropout(), hidden, activation, nn.Dropout(), last)


@cache
def train_model(data_directory: Path, name: str, method: str) -> nn.Module:
    """Train a small CNN. The result is a pipeline if `method` includes a detector."""
    options = TRAINING[name] | {
        "method": METHODS[method],
        "out": OUTPUT_DIRECTORY / f"{name}_{method}_run",
    }
    options["model"] = "cnn"
    if (name, method) == ("mnist", "standard"):
        options |= {"model": build_dropout_network(), "epochs": 10, "optimiser": "adamw"}
    return cm.harden(
        data=data_directory / f"{name}_train.npz", threat=THREATS[name], **options
    ).model


def fit_pipeline(data_directory: Path, name: str, key: str) -> cm.Pipeline:
    """Fit detector `key`, calibrated on the validation split that training held out."""
    case, pipeline_directory = DETECTOR_CASES[key], OUTPUT_DIRECTORY / f"{name}_{key}"
    model = train_model(data_directory, name, case.method)
    if isinstance(model, cm.Pipeline):
        return model
    if not pipeline_directory.exists():
        attack_options = (
            {"attack": case.training_attack} if case.training_attack and name == "mnist" else {}
        )
        threat = ATTACKS[case.paper_attack][0] if attack_options else THREATS[name]
        splits = read_splits(data_directory / f"{name}_train.npz", seed=0)
        subset = splits.train.subset(sample_stratified(splits.train, FITTING_EXAMPLES, 0))
        pipeline = cm.Pipeline(
            model,
            detect=build_component("detector", case.detector, **case.options, **attack_options),
        )
        pipeline.fit(replace(splits, train=subset), threat).save(pipeline_directory)
    return cm.load(pipeline_directory, model=model)


@cache
def load_test_set(data_directory: Path, name: str) -> tuple[Tensor, Tensor]:
    return read_tensors(data_directory / f"{name}_test.npz")


def load_adversarial_examples(
    data_directory: Path, method: str, attack: str
) -> tuple[Tensor, Tensor]:
    """Return the successful results of `attack` on correctly classified MNIST test images."""
    path = OUTPUT_DIRECTORY / f"mnist_{method}_{attack}.pt"
    if not path.exists():
        model = train_model(data_directory, "mnist", method)
        model = getattr(model, "bare", model)
        x, y = (column[:ATTACKED_EXAMPLES] for column in load_test_set(data_directory, "mnist"))
        threat, options = ATTACKS[attack]
        adversarial = cm.attack(model, x, y, threat, attack=attack, **options)
        with torch.no_grad():
            is_adversarial = (model(x).argmax(1) == y) & (model(adversarial).argmax(1) != y)
        torch.save((adversarial[is_adversarial], y[is_adversarial]), path)
    return torch.load(path, weights_only=True)


def compute_detector_scores(pipeline: cm.Pipeline, x: Tensor) -> Tensor:
    (detector,) = pipeline.detectors
    with torch.no_grad():
        return torch.cat(
            [detector.compute_suspicion(pipeline.observe(v)).amax(1) for v in x.split(250)]
        )


def measure_non_adaptive(data_directory: Path, key: str, _: int) -> dict[str, str]:
    case, pipeline = DETECTOR_CASES[key], fit_pipeline(data_directory, "mnist", key)
    clean = compute_detector_scores(
        pipeline, load_test_set(data_directory, "mnist")[0][:ATTACKED_EXAMPLES]
    )

    @cache
    def format_auc(attack: str) -> str:
        attacked = compute_detector_scores(
            pipeline, load_adversarial_examples(data_directory, case.method, attack)[0]
        )
        return f"{compute_auc(clean, attacked):.3f}"

    x, y = load_adversarial_examples(data_directory, case.method, case.paper_attack)
    prediction = pipeline.predict(x)
    stopped_rate = (prediction.rejected | (prediction.labels == y)).float().mean()
    cells = {
        "Attack": f"`{case.paper_attack}`",
        "AUC": format_auc(case.paper_attack),
        "Stopped": f"{stopped_rate:.0%}",
    }
    return cells | {f"`{attack}`": format_auc(attack) for attack in ("fgsm", "pgd", "cw-l2")}


def measure_false_positives(data_directory: Path, key: str, _: int) -> dict[str, str]:
    """Measure the false-positive rate, ± 1.96 standard errors of calibration and testing."""
    cells = {}
    for name in THREATS:
        pipeline, x = (
            fit_pipeline(data_directory, name, key),
            load_test_set(data_directory, name)[0],
        )
        x = x[torch.randperm(len(x))[:FALSE_POSITIVE_EXAMPLES]]
        rate, calibration_size = pipeline.false_alarms, len(pipeline.detectors[0].clean_scores)
        error = 1.96 * math.sqrt(rate * (1 - rate) * (1 / calibration_size + 1 / len(x)))
        measured_rate = (compute_detector_scores(pipeline, x) > 0).float().mean()
        cells[name] = f"{100 * measured_rate:.1f} ± {100 * error:.1f}%"
    return cells


def measure_adaptive(data_directory: Path, key: str, example_count: int) -> dict[str, str]:
    """Measure accuracy under the reference attacks. The last column is their worst case."""
    pipeline, (x, y) = (
        fit_pipeline(data_directory, "cifar10", key),
        load_test_set(data_directory, "cifar10"),
    )
    x, y, pool, threat = x[:example_count], y[:example_count], x[-500:], THREATS["cifar10"]
    non_adaptive, adaptive = (
        detector_attacks.DetectorAttackState(pipeline, x, y, threat.eps, pool) for _ in range(2)
    )
    pgd_inputs = cm.attack(pipeline.bare, x, y, threat)
    non_adaptive.update_best(pgd_inputs, torch.arange(example_count))
    DETECTOR_CASES[key].adaptive_attack(adaptive)
    accuracies = {
        "Clean": float(adaptive.clean_correct_rate.mean()),
        "Unaware PGD": non_adaptive.measure_accuracy(),
    }
    accuracies["Its attack"] = adaptive.measure_accuracy()
    adaptive.update_best(pgd_inputs, torch.arange(example_count))
    for attack in (detector_attacks.attack_jointly, detector_attacks.match_features):
        if attack is not DETECTOR_CASES[key].adaptive_attack:
            attack(adaptive)
    accuracies["All by hand"] = adaptive.measure_accuracy()
    with torch.no_grad():
        is_adversarial = (pipeline.bare(x).argmax(1) == y) & (
            pipeline.bare(pgd_inputs).argmax(1) != y
        )
    auc = compute_auc(
        compute_detector_scores(pipeline, x),
        compute_detector_scores(pipeline, pgd_inputs[is_adversarial]),
    )
    return {"Unaware AUC": f"{auc:.2f}"} | {name: f"{f:.0%}" for name, f in accuracies.items()}


def measure_audit(data_directory: Path, key: str, example_count: int) -> dict[str, str]:
    x, y = (column[:example_count] for column in load_test_set(data_directory, "cifar10"))
    report = cm.audit(fit_pipeline(data_directory, "cifar10", key), (x, y), THREATS["cifar10"])
    return {"Audit": f"{report.robust_accuracy:.0%}", "Reliable": str(report.reliable)}


def measure_cost(data_directory: Path, key: str, example_count: int) -> dict[str, str]:
    pipeline, x = (
        fit_pipeline(data_directory, "cifar10", key),
        load_test_set(data_directory, "cifar10")[0][:example_count],
    )

    @torch.no_grad()
    def measure_min_time(call: Callable[[Tensor], Any]) -> float:
        return min(time_call(call, x)[0] for _ in range(15))

    return {"Cost": f"{measure_min_time(pipeline.screen) / measure_min_time(pipeline.bare):.1f}×"}


def measure_two_sample_test(data_directory: Path) -> dict[str, str]:
    """Run the MMD test on batches of MNIST test images against equally large clean batches."""
    clean = load_test_set(data_directory, "mnist")[0][ATTACKED_EXAMPLES:]

    def compute_p_values(x: Tensor | None) -> Tensor:
        p_values = []
        for seed in range(MMD_TRIALS):
            reference, batch = clean[torch.randperm(len(clean))[: 2 * MMD_BATCH]].chunk(2)
            batch = batch if x is None else x[torch.randperm(len(x))[:MMD_BATCH]]
            p_values.append(Mmd().test(reference, batch, seed=seed).p_value)
        return torch.tensor(p_values)

    null = compute_p_values(None)
    cells = {"Clean": f"{(null <= 0.05).float().mean():.0%} rejected"}
    for attack in ("fgsm", "cw-l2"):
        p_values = compute_p_values(
            load_adversarial_examples(data_directory, "standard", attack)[0]
        )
        rejection_rate, auc = (p_values <= 0.05).float().mean(), compute_auc(-null, -p_values)
        cells[f"`{attack}`"] = f"{rejection_rate:.0%} rejected, AUC {auc:.3f}"
    return cells


MEASUREMENTS = {
    "unaware": measure_non_adaptive,
    "alarms": measure_false_positives,
    "hand": measure_adaptive,
    "audit": measure_audit,
    "cost": measure_cost,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("columns", choices=[*MEASUREMENTS, "mmd"])
    parser.add_argument("data_directory", type=Path, help="with {mnist,cifar10}_{train,test}.npz")
    parser.add_argument("--only", nargs="+", choices=DETECTOR_CASES, help="the detectors to run")
    parser.add_argument("--examples", type=int, default=100, help="for hand, audit and cost")
    parser.add_argument("--again", action="store_true", help="ignore cached results")
    args = parser.parse_args(arguments)
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for index, key in enumerate(["mmd"] if args.columns == "mmd" else args.only or DETECTOR_CASES):
        measure = partial(measure_two_sample_test, args.data_directory)
        if key != "mmd":
            measure = partial(MEASUREMENTS[args.columns], args.data_directory, key, args.examples)
        torch.manual_seed(0)
        path = OUTPUT_DIRECTORY / f"{args.columns}_{key}_{args.examples}.json"
        cells = load_or_measure(path, measure, force=args.again)
        if not index:
            print_headings("Detector", *cells)
        print_row(f"`{key}`", *cells.values())


if __name__ == "__main__":
    main()
