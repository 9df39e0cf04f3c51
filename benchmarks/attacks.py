"""Compare each attack with peer libraries: `python -m benchmarks.attacks`.

Every library receives the same correctly classified examples, and one independent check verifies
the results. Casemate's time covers the entire `cm.attack` call.
"""

import argparse
import copy
import json
import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.baselines.peer_adapters import AttackRunner, PeerAttackTask, from_casemate
from benchmarks.baselines.peer_attacks import build_peer_runners
from benchmarks.common.attack_cases import (
    NORM_NAMES,
    PATCH,
    AttackCase,
    TargetSelection,
    generate_attack_cases,
    select_targets,
)
from benchmarks.common.cases import RECIPES, ModelCase, load_cases
from benchmarks.common.markdown import format_row, print_headings
from casemate.attacks import Fmn
from casemate.registry import get_registered_id
from casemate.runtime.device import has_fast_bf16
from casemate.threats import L0, L1, L2, Linf, Patch, Threat

THREATS = {math.inf: Linf, 2: L2, 1: L1, 0: L0, PATCH: Patch}
CASEMATE = "Casemate"
COLUMNS = (
    *("attack", "threat", "examples", CASEMATE, "best peer"),
    *(f"{CASEMATE}, s", "fastest peer, s", "ratio", "goal"),
)
CALIBRATION_SIZE, MIN_CALIBRATION_SIZE = 48, 7
BUDGET_TOLERANCE = 1e-4
# Distances within this ratio count as a tie.
TIE_RATIO = 1.01
# A run shorter than this is repeated, and its best time kept.
MIN_TOTAL_SECONDS = 0.5
MAX_REPEATS = 3


def build_threat(p: float, eps: float | None, task: PeerAttackTask) -> Threat:
    """Return the threat of norm `p`. If `eps` is None, use a budget that never binds."""
    return THREATS[p](eps or (0.999 if p == math.inf else task.x[0].numel()))


def compute_distances(task: PeerAttackTask, adversarial: Tensor, p: float) -> Tensor:
    """Return each perturbation's norm, or infinity if it is invalid or not adversarial."""
    adversarial = adversarial.detach().float().reshape(task.x.shape)
    is_valid = ((adversarial > -1e-6) & (adversarial < 1 + 1e-6)).flatten(1).all(1)
    with torch.no_grad():
        predictions = task.model(adversarial).argmax(1)
    is_adversarial = predictions != task.y if task.target is None else predictions == task.target
    delta = adversarial.double() - task.x.double()
    # A pixel counts once, and rounding in a peer's change of variables does not count.
    is_changed = (delta.abs() > 1e-5).any(1)
    if p == PATCH:
        size = torch.maximum(compute_extent(is_changed.any(1)), compute_extent(is_changed.any(2)))
    else:
        size = is_changed.sum((1, 2)) if p == 0 else delta.flatten(1).norm(p, 1)
    return size.double().where(is_valid & is_adversarial, math.inf)


def compute_extent(mask: Tensor) -> Tensor:
    """Return the length of each row of `mask` from its first True to its last."""
    return (mask.cummax(1).values & mask.flip(1).cummax(1).values.flip(1)).sum(1)


def time_runner(
    runner: AttackRunner, task: PeerAttackTask, clock: Callable[[], float]
) -> tuple[Tensor, float, float]:
    """Return the output of `runner`, its best time, and its forward passes per example."""
    times: list[float] = []
    batches: list[int] = []
    while len(times) < MAX_REPEATS and sum(times) < MIN_TOTAL_SECONDS:
        task_copy = replace(task, model=copy.deepcopy(task.model), x=task.x.clone())
        task_copy.model.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
        torch.manual_seed(0)
        np.random.seed(0)
        start = clock()
        adversarial = runner(task_copy)
        times.append(clock() - start)
    return adversarial, min(times), sum(batches) / len(times) / len(task.x)


def is_weaker(costs: Tensor, peer_costs: Tensor) -> bool:
    """Return whether `costs` significantly exceed `peer_costs`, by a sign test at two sigma."""
    loss_count, win_count = (
        int((costs > TIE_RATIO * peer_costs).sum()),
        int((peer_costs > TIE_RATIO * costs).sum()),
    )
    return loss_count - win_count > 2 * math.sqrt(loss_count + win_count)


def run_attack_case(
    attack_case: AttackCase, task: PeerAttackTask, clock: Callable[[], float]
) -> dict[str, Any]:
    ours = from_casemate(attack_case.attack, build_threat(attack_case.p, attack_case.eps, task))
    peers = build_peer_runners(attack_case.attack, attack_case.p, attack_case.eps, task)
    costs, results = {}, {}
    for name, runner in {CASEMATE: ours, **peers}.items():
        adversarial, seconds, passes = time_runner(runner, task, clock)
        cost = compute_distances(task, adversarial, attack_case.p)
        if attack_case.eps is not None:
            cost = torch.where(cost <= attack_case.eps * (1 + BUDGET_TOLERANCE), 0.0, math.inf)
        median = float(cost.median())
        costs[name] = cost
        results[name] = {
            "success": float(cost.isfinite().float().mean()),
            "median": median if attack_case.eps is None and median < math.inf else None,
            "seconds": seconds,
            "forward": passes,
        }
    speedup = min(results[name]["seconds"] for name in peers) / results[CASEMATE]["seconds"]
    min_speedup = attack_case.min_speedup if has_fast_bf16(task.x.device) else 1
    missed = [f"weaker than {n}" for n in peers if is_weaker(costs[CASEMATE], costs[n])]
    missed += [f"under {min_speedup:g}× the speed"] * (speedup < min_speedup)
    return {
        "attack": get_registered_id(attack_case.attack),
        "norm": NORM_NAMES[attack_case.p],
        "eps": attack_case.eps,
        "aim": attack_case.target_mode,
        "examples": len(task.x),
        "results": results,
        "speedup": speedup,
        "missed": missed,
    }


def build_task(
    case: ModelCase, example_count: int, target_mode: TargetSelection = None
) -> PeerAttackTask:
    """Return a task with the first `example_count` correctly classified examples."""
    with torch.no_grad():
        logits = case.model(case.x[: 2 * example_count + 16])
    indices = (logits.argmax(1) == case.y[: len(logits)]).nonzero()[:example_count, 0]
    target = select_targets(target_mode, logits[indices])
    return PeerAttackTask(case.model, case.x[indices], case.y[indices], logits.shape[1], target)


def calibrate_budgets(task: PeerAttackTask) -> dict[float, float]:
    """Return, for each norm, a budget at which about half the examples can be misclassified."""
    budgets = {}
    for p in (math.inf, 2, 1, 0):
        threat = build_threat(p, None, task)
        adversarial = from_casemate(Fmn(), threat)(task)
        median = compute_distances(task, adversarial, p).median().clamp_max(threat.eps)
        budgets[p] = float(f"{median:.2g}")
    return budgets


def format_result_row(row: dict[str, Any]) -> str:
    peers = dict(row["results"])
    ours = peers.pop(CASEMATE)

    def get_strength(result: dict[str, Any]) -> float:
        return result["success"] if row["eps"] else -(result["median"] or math.inf)

    def format_strength(result: dict[str, Any]) -> str:
        return f"{get_strength(result):.1%}" if row["eps"] else f"{-get_strength(result):.4g}"

    best = max(peers, key=lambda name: get_strength(peers[name]))
    fastest = min(peers, key=lambda name: peers[name]["seconds"])
    cells = (
        f"`{row['attack']}`" + (f" to the {row['aim']}" if row["aim"] else ""),
        f"{row['norm']} {row['eps']:.3g}" if row["eps"] else f"least {row['norm']}",
        str(row["examples"]),
        format_strength(ours),
        f"{format_strength(peers[best])} {best}",
        f"{ours['seconds']:.2f}",
        f"{peers[fastest]['seconds']:.2f} {fastest}",
        f"{row['speedup']:.1f}×",
        "missed: " + ", ".join(row["missed"]) if row["missed"] else "met",
    )
    return format_row(*cells)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="checkpoints; by default a model is trained")
    parser.add_argument("--model", help="which model; by default the first")
    parser.add_argument("--only", nargs="+", metavar="ATTACK", help="ids of the attacks to run")
    parser.add_argument("--scale", type=float, default=1, help="multiplier of the example counts")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/attacks.json"))
    args = parser.parse_args(arguments)
    warnings.simplefilter("ignore")

    name = args.model or (None if args.folder else next(iter(RECIPES)))
    case = load_cases(args.folder, [name] if name else None)[0]
    # Exclude weight gradients from every library's time.
    case.model.eval().requires_grad_(False)
    task = build_task(case, max(MIN_CALIBRATION_SIZE, round(args.scale * CALIBRATION_SIZE)))
    attack_cases = list(generate_attack_cases(calibrate_budgets(task), task.class_count))
    known_ids = sorted({get_registered_id(attack_case.attack) for attack_case in attack_cases})
    if unknown := set(args.only or ()) - set(known_ids):
        parser.error(
            f"no peer has {', '.join(sorted(unknown))}; choose from {', '.join(known_ids)}"
        )

    print(f"Success rate or median distance on {case.name}, {torch.get_num_threads()} threads.\n")
    print_headings(*COLUMNS)
    clock = time.process_time if args.cpu_time else time.perf_counter
    args.out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for attack_case in attack_cases:
        if not args.only or get_registered_id(attack_case.attack) in args.only:
            task = build_task(
                case, max(2, round(args.scale * attack_case.example_count)), attack_case.target_mode
            )
            rows.append(run_attack_case(attack_case, task, clock))
            print(format_result_row(rows[-1]), flush=True)
            args.out.write_text(json.dumps({"model": case.name, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
