"""Timing jobs for attacks, with budgets at which about half the examples are misclassified."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

import casemate as cm
from benchmarks.common.attack_cases import PATCH, TargetSelection, select_targets
from benchmarks.timing.job import TimingJob
from benchmarks.timing.workloads import Workload
from casemate.attacks import AddFeatures, Attack, Pgd, Pwws
from casemate.registry import RegistryEntry


class AttackJobSpec(NamedTuple):
    """The parameters of an attack's job at the small size."""

    threat: str
    example_count: int
    options: Mapping[str, float] = {}
    target_mode: TargetSelection = None


FIXED_STEPS = {"steps": 25, "step_size": 0.1}
JOB_SPECS = {
    "fgsm": AttackJobSpec("linf", 320),
    "r-fgsm": AttackJobSpec("linf", 320),
    "step-ll": AttackJobSpec("linf", 320, target_mode="least likely"),
    "r-step-ll": AttackJobSpec("linf", 320, target_mode="least likely"),
    "iter-ll": AttackJobSpec("linf", 16, FIXED_STEPS, "least likely"),
    "bim": AttackJobSpec("linf", 16, FIXED_STEPS),
    "mi-fgsm": AttackJobSpec("linf", 16, FIXED_STEPS),
    "pgd": AttackJobSpec("linf", 16, FIXED_STEPS),
    "apgd-ce": AttackJobSpec("linf", 16, {"steps": 25}),
    "apgd-dlr": AttackJobSpec("linf", 16, {"steps": 25}),
    "apgd-t": AttackJobSpec("linf", 16, {"steps": 10, "targets": 3}),
    "apgd-l1": AttackJobSpec("l1", 16, {"steps": 20}),
    "autoattack": AttackJobSpec("linf", 8, {"steps": 4, "queries": 50}),
    "autoattack-rand": AttackJobSpec("linf", 8, {"steps": 2}),
    "fmn": AttackJobSpec("l2", 16, {"steps": 24}),
    "fab": AttackJobSpec("l2", 8, {"steps": 6}),
    "deepfool": AttackJobSpec("l2", 24),
    "cw-l2": AttackJobSpec("l2", 12, {"steps": 20, "rounds": 2}),
    "cw-linf": AttackJobSpec("linf", 8, {"steps": 4}),
    "cw-l0": AttackJobSpec("l0", 8, {"steps": 3}),
    "lbfgs": AttackJobSpec("l2", 16, {"steps": 8, "rounds": 2}),
    "jsma": AttackJobSpec("l0", 16, target_mode="runner-up"),
    "sparse-pgd": AttackJobSpec("l0", 16, {"steps": 16, "restarts": 2}),
    "stadv": AttackJobSpec("flow", 16, {"steps": 20}),
    "flow-search": AttackJobSpec("flow", 16, {"steps": 20, "restarts": 2}),
    "roa": AttackJobSpec("patch", 16, {"steps": 10, "candidates": 30}),
    "patch-search": AttackJobSpec("patch", 16, {"starts": 8, "steps": 2}),
    "universal": AttackJobSpec("linf", 32, {"steps": 8, "batch_size": 32}),
    "patch": AttackJobSpec("patch", 32, {"steps": 8, "batch_size": 32}),
    "fast-lpa": AttackJobSpec("perceptual", 16, {"steps": 5}),
    "lpa": AttackJobSpec("perceptual", 16, {"steps": 4, "rounds": 2}),
    "ssp": AttackJobSpec("linf", 16, {"steps": 20}),
    "transfer": AttackJobSpec("linf", 24, {"steps": 16}),
    "square": AttackJobSpec("linf", 16, {"queries": 100}),
    "spsa": AttackJobSpec("linf", 16, {"steps": 4, "samples": 8}),
    "sparse-rs": AttackJobSpec("l0", 16, {"queries": 60}),
    "one-pixel": AttackJobSpec("l0", 12, {"population": 20, "generations": 5}),
    "random-noise": AttackJobSpec("linf", 16, {"samples": 100}),
    "hop-skip-jump": AttackJobSpec("l2", 8, {"steps": 2, "probes": 20}),
    "cw-audio": AttackJobSpec("snr", 32, {"steps": 20}),
    "genetic-audio": AttackJobSpec("snr", 16, {"generations": 5}),
    "greedy": AttackJobSpec("word-swap", 128),
    "pwws": AttackJobSpec("word-swap", 128),
    "word-search": AttackJobSpec("word-swap", 32),
    "add-only": AttackJobSpec("add-only", 256),
    "add-only-relaxed": AttackJobSpec("add-only", 256),
    "column-ascent": AttackJobSpec("columns", 32, {"steps": 3}),
    "column-search": AttackJobSpec("columns", 24, {"steps": 2}),
}

# For each threat, the bisection range of its budget and the attack that calibrates it.
CALIBRATION_ATTACK = Pgd(steps=3, random_start=False)
BUDGET_RANGES: dict[str, tuple[float, float, Attack]] = {
    "linf": (0.003, 0.3, CALIBRATION_ATTACK),
    "l2": (0.2, 20, CALIBRATION_ATTACK),
    "l1": (2, 2000, CALIBRATION_ATTACK),
    "l0": (2, 2000, CALIBRATION_ATTACK),
    "flow": (0.005, 0.5, CALIBRATION_ATTACK),
    "patch": (2, 128, CALIBRATION_ATTACK),
    "perceptual": (0.02, 2, cm.attacks.FastLpa(steps=2)),
    "snr": (60, 3, CALIBRATION_ATTACK),
    "word-swap": (1, 48, Pwws()),
    "add-only": (1, 400, AddFeatures()),
    "columns": (1, 400, CALIBRATION_ATTACK),
}
INTEGER_THREATS = ("l0", "patch", "word-swap", "add-only", "columns")
CALIBRATION_EXAMPLES, BISECTIONS = 6, 6
MAX_ONE_PIXEL_BUDGET = 5
NORMS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0, "patch": PATCH}

# Peers over five times slower than the fastest at the small size, which run at that size alone.
SLOW_PEERS = dict.fromkeys(("cw-l2", "cw-linf", "deepfool"), ("ART",))
# Peers that take a gradient for every class in each step, or compare every pair of values.
SKIPPED_PEERS = {
    ("fab", "classes"): ("torchattacks", "adv-lib"),
    ("deepfool", "classes"): ("torchattacks", "adv-lib"),
    ("jsma", "classes"): ("torchattacks",),
    ("jsma", "large"): ("torchattacks",),
}
DEFAULT_REASON = "Each call copies, folds and tries out the model, which weighs on so short a job."
REASONS = {
    **dict.fromkeys(
        ("fgsm", "r-fgsm", "step-ll", "r-step-ll"),
        "At 224 px one gradient does not repay studying the model and checking the result.",
    ),
    **dict.fromkeys(
        ("add-only", "add-only-relaxed", "column-ascent", "column-search"),
        "Surveying and ranking the columns is set against a network of three layers.",
    ),
    **dict.fromkeys(
        ("greedy", "pwws", "word-search"),
        "Checking the table and writing candidate texts is set against a network of three layers.",
    ),
    **dict.fromkeys(
        ("cw-audio", "genetic-audio"),
        "Every candidate is projected, rounded to 16 bits and checked, sample by sample.",
    ),
    **dict.fromkeys(("flow-search", "stadv"), "Warping and choosing colours touch every pixel."),
    "apgd-l1": "Each step ranks the gradient and bisects for the L1 projection.",
    "cw-l2": "torchattacks stops early, further away; the other peers take every step.",
    "deepfool": "It takes few steps, so studying the model and confirming each success weigh more.",
}


def build_job(entry: RegistryEntry, workload: Workload) -> TimingJob:
    spec = JOB_SPECS[entry.id]
    workload = workload.binary if spec.threat == "add-only" else workload
    count, options = workload.scale_count(spec.example_count), dict(spec.options)
    if "batch_size" in options:
        # Keep the number of epochs equal at every size.
        options["steps"] *= math.ceil(count / options["batch_size"])
    model, (x, y) = get_frozen_model(workload), workload.get_data(count)
    attack = entry.factory(**options, **({"surrogates": model} if entry.id == "transfer" else {}))
    budget = calibrate_budget(spec.threat, workload)
    if entry.id == "one-pixel":
        budget = min(budget, MAX_ONE_PIXEL_BUDGET)
    threat = format_threat(spec.threat, budget, workload)
    target = select_targets(spec.target_mode, model(x)) if spec.target_mode else None

    def build_command() -> list[str]:
        data = ["--data", workload.get_data_file(count), "--limit", str(count)]
        data += ["--out", workload.create_output_path()]
        flags = [f"--attack.{name.replace('_', '-')}={value}" for name, value in options.items()]
        attack_flags = ["--threat", threat, "--attack", entry.id, *flags]
        # A small sample may not contain every class.
        classes = ["--classes", *map(str, range(workload.size.class_count))]
        if workload.modality == "audio":
            classes[1:] = [name.zfill(4) for name in classes[1:]]
        return ["attack", *workload.model_flags, *classes, *data, *attack_flags]

    skipped = SKIPPED_PEERS.get((entry.id, workload.size.name), ())
    skipped += SLOW_PEERS.get(entry.id, ()) if workload.size.name != "small" else ()
    peers = build_installed_peers(
        attack, spec.threat, budget, (model, x, y, workload.size.class_count, target)
    )
    return TimingJob(
        partial(cm.attack, model, x, y, threat, attack=attack, target=target),
        None if entry.id == "transfer" else build_command,
        {name: peer for name, peer in peers.items() if name not in skipped},
        REASONS.get(entry.id, DEFAULT_REASON),
    )


def build_installed_peers(
    attack: Attack, threat: str, budget: float, task_arguments: tuple[Any, ...]
) -> dict[str, Callable[[], Any]]:
    try:
        from benchmarks.baselines.peer_adapters import PeerAttackTask
        from benchmarks.baselines.peer_attacks import build_peer_runners
    except ImportError:
        return {}
    task, eps = PeerAttackTask(*task_arguments), None if attack.minimises_distance else budget
    runners = build_peer_runners(attack, NORMS[threat], eps, task) if threat in NORMS else {}
    return {name: partial(runner, task) for name, runner in runners.items()}


@cache
def get_frozen_model(workload: Workload) -> nn.Module:
    """Return a frozen copy of the model, to exclude weight gradients from every library's time."""
    return copy.deepcopy(workload.model).requires_grad_(False)


def format_threat(name: str, budget: float, workload: Workload) -> str:
    if name == "word-swap":
        return f"{name}:{budget}:table={workload.swaps_file}"
    return f"columns:any:most={budget}" if name == "columns" else f"{name}:{budget}"


@cache
def calibrate_budget(name: str, workload: Workload) -> float:
    """Bisect geometrically for the budget at which a short attack succeeds on half the examples."""
    weak, strong, attack = BUDGET_RANGES[name]
    model = get_frozen_model(workload)
    # Only every other row is malicious.
    x, y = workload.get_data(CALIBRATION_EXAMPLES * (2 if name == "add-only" else 1))

    def round_budget(budget: float) -> float:
        return round(budget) if name in INTEGER_THREATS else float(f"{budget:.3g}")

    for _ in range(BISECTIONS):
        middle = math.sqrt(weak * strong)
        adversarial = cm.attack(
            model, x, y, format_threat(name, round_budget(middle), workload), attack=attack
        )
        broken_count = torch.count_nonzero(model(adversarial).argmax(1) != y)
        weak, strong = (
            (weak, middle) if 2 * broken_count >= CALIBRATION_EXAMPLES else (middle, strong)
        )
    return round_budget(strong)
