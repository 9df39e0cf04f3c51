"""Test and time Casemate on a GPU, in about ten minutes on an H100: `python -m benchmarks.gpu`.

It runs the CUDA tests, trains `recipes/cifar10.yaml`, compares the audit of that model with
AutoAttack and an epoch of PGD-10 training with ART's, and writes a profile. The options reduce it
to a smoke test on a CPU.
"""

import argparse
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml

import casemate as cm
from benchmarks import audit
from benchmarks.baselines import art_trainers
from benchmarks.common.cases import ModelCase, read_train_test_splits
from benchmarks.common.measurement import time_call
from casemate.data.examples import InMemory, Splits
from casemate.models.loading.factory import build_model
from casemate.runtime.device import select_device

ROOT = Path(__file__).parents[1]
RECIPE_PATH = ROOT / "recipes" / "cifar10.yaml"
MIN_ACCURACY, MIN_AUDIT_SPEEDUP, MIN_EPOCH_SPEEDUP = 0.50, 50, 3
FULL_TRAINING_SIZE, STEPS, STEP_SIZE, WARM_UP_EXAMPLES = 50_000, 10, 0.25, 512
PROFILED_STEPS = 10


def format_status(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def read_recipe() -> dict[str, Any]:
    """Return the recipe as arguments of `harden`."""
    recipe = yaml.safe_load(RECIPE_PATH.read_bytes())
    model_options = recipe["model"]
    return recipe | {"model": model_options.pop("id"), "model_options": model_options}


def run_cuda_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "-m", "gpu and not slow"]
    return subprocess.run([*command, "tests/integration/devices"], cwd=ROOT).returncode == 0


def benchmark_recipe(
    splits: Splits, args: argparse.Namespace, run_options: dict[str, Any]
) -> cm.Run:
    options = read_recipe() | run_options | {"data": splits, "out": None}
    options["budget"] = args.budget or options["budget"]
    seconds, run = time_call(cm.harden, **options)
    epochs = run.history.epochs
    training_seconds = sum(epoch.seconds for epoch in epochs)
    report = cm.audit(
        run.model, splits.test, run.threat, device=run_options["device"], limit=args.tested
    )
    example_count = len(splits.train) + len(splits.validation)
    status = (
        format_status(report.robust_accuracy >= MIN_ACCURACY)
        if example_count >= FULL_TRAINING_SIZE
        else "a part"
    )
    print(
        f"Recipe: {report.clean_accuracy:.1%} clean and {report.robust_accuracy:.1%} audited after "
        f"{training_seconds:.0f} s on {example_count:,} images ({status}), and "
        f"{seconds - training_seconds:.0f} s of set-up and compilation; {len(epochs)} epochs, "
        f"the median of {sorted(epoch.seconds for epoch in epochs)[len(epochs) // 2]:.2f} s"
    )
    return run


def benchmark_audit(run: cm.Run, splits: Splits, example_count: int, device: torch.device) -> None:
    test = splits.test.spread(example_count).to(device)
    case = ModelCase(
        "recipe", run.model.to(device).requires_grad_(False), test.x, test.targets, run.threat
    )
    first = audit.time_audit(case, example_count, 1)
    ours, (peer, _) = (
        audit.time_audit(case, example_count, 0),
        audit.time_autoattack(case, example_count, 0),
    )
    ratio, survivors = peer.seconds / ours.seconds, (len(ours.survivors), len(peer.survivors))
    print(
        f"Audit of {example_count:,} examples: {ours.seconds:.1f} s and {survivors[0]} left "
        f"({first.seconds:.1f} s while cuDNN first plans its kernels), "
        f"against AutoAttack's {peer.seconds:.0f} s and {survivors[1]}: {ratio:.0f}× "
        f"({format_status(ratio >= MIN_AUDIT_SPEEDUP and survivors[0] <= survivors[1])})"
    )


def benchmark_epoch(run: cm.Run, splits: Splits, run_options: dict[str, Any]) -> None:
    """Time an epoch in ART and a `harden` call, with equal network, batch size and optimiser."""
    device, train = run_options["device"], splits.train.take(torch.arange(len(splits.train)))
    options: dict[str, Any] = {
        "method": cm.methods.PgdAt(steps=STEPS, step_size=STEP_SIZE),
        "batch_size": art_trainers.BATCH_SIZE,
        "optimiser": lambda weights: torch.optim.Adam(weights, art_trainers.ADAM_LEARNING_RATE),
    }
    class_count = int(train.targets.max()) + 1
    for example_count in (WARM_UP_EXAMPLES, len(train)):
        x, y, record = train.x[:example_count], train.targets[:example_count], run.architecture
        peer_model, _ = build_model(
            record.name, input_shape=x.shape[1:], classes=class_count, options=record.options
        )
        attack = {"steps": STEPS, "step_size": STEP_SIZE}
        peer, _ = time_call(
            art_trainers.train_madry, peer_model.to(device), x, y, run.threat.eps, 1, **attack
        )
        data = Splits(InMemory(x, y), splits.validation, splits.test)
        seconds, timed = time_call(
            cm.harden, record.name, data, run.threat, epochs=1, **options, **run_options
        )
    ours = timed.history.epochs[0].seconds if run_options["compile"] else seconds
    ratio = peer / ours
    print(
        f"PGD-10 epoch of {example_count:,} images: {ours:.1f} s against ART's {peer:.1f} s: "
        f"{ratio:.1f}× ({format_status(ratio >= MIN_EPOCH_SPEEDUP)}); "
        f"{seconds:.1f} s with set-up and compilation"
    )


def write_profile(
    run: cm.Run, splits: Splits, args: argparse.Namespace, run_options: dict[str, Any]
) -> None:
    """Write the costliest operators of a short training run and of an audit to `args.profile`."""
    device, recipe = run_options["device"], read_recipe()
    train = splits.train.subset(
        torch.arange(len(splits.train))[: PROFILED_STEPS * recipe["batch_size"]]
    )
    options = recipe | run_options | {"out": None, "budget": None, "epochs": 1, "compile": False}
    jobs = {
        "Training": partial(cm.harden, **options | {"data": replace(splits, train=train)}),
        "Audit": partial(
            cm.audit, run.model, splits.test, run.threat, device=device, limit=args.examples
        ),
    }
    key = "self_cpu_time_total" if device.type == "cpu" else "self_device_time_total"
    sections = []
    for title, job in jobs.items():
        with torch.profiler.profile() as profile:
            job()
        sections.append(f"{title}\n{profile.key_averages().table(key, row_limit=25)}")
    args.profile.parent.mkdir(parents=True, exist_ok=True)
    args.profile.write_text("\n".join(sections))
    print(f"Profile: {args.profile}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", default="cifar10", help="cifar10, or a file of training images"
    )
    parser.add_argument("test", nargs="?", help="a file of test images, if `data` has none")
    parser.add_argument("--device")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tests", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", type=Path, default=Path("runs/benchmarks/gpu-profile.txt"))
    parser.add_argument(
        "--examples", type=int, default=1000, help="examples in the audit comparison"
    )
    parser.add_argument("--tested", type=int, help="test examples for the recipe; default: all")
    parser.add_argument("--budget", type=float, help="training seconds; overrides the recipe")
    parser.add_argument("--width", type=int, default=64, help="width of the ResNet")
    args = parser.parse_args(arguments)

    device, splits = select_device(args.device), read_train_test_splits(args.data, args.test)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{name}, torch {torch.__version__}, PreAct ResNet-18 of width {args.width}")
    run_options = {
        "device": device,
        "compile": args.compile,
        "model_options": read_recipe()["model_options"] | {"width": args.width},
    }
    has_passed = run_cuda_tests() if args.tests else True
    run = benchmark_recipe(splits, args, run_options)
    benchmark_audit(run, splits, args.examples, device)
    benchmark_epoch(run, splits, run_options)
    write_profile(run, splits, args, run_options)
    if not has_passed:
        sys.exit("The CUDA tests failed.")


if __name__ == "__main__":
    main()
