"""Compare `cm.audit` with AutoAttack on the same models and examples, in one process."""

import argparse
import json
import math
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.cases import ModelCase, load_cases
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import time_call
from casemate.registry import get_registered_id

WARM_UP_EXAMPLES = 8


@dataclass
class AuditTiming:
    seconds: float
    forward: int
    backward: int
    survivors: list[int]
    findings: tuple[str, ...] = ()


class PassCountingModel(nn.Module):
    """Counts the examples in a peer's forward and backward passes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forward_passes, self.backward_passes = model, 0, 0

    def forward(self, x: Tensor) -> Tensor:
        self.forward_passes += len(x)
        logits = self.model(x)
        if x.requires_grad and logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.backward_passes += len(gradient)


def find_robust_indices(case: ModelCase, adversarial: Tensor) -> list[int]:
    """Verify `adversarial` independently of both libraries, and return the robust indices."""
    x, y = case.x[: len(adversarial)], case.y[: len(adversarial)]
    p = {"linf": math.inf, "l2": 2, "l1": 1}[get_registered_id(case.threat)]
    size = torch.linalg.vector_norm((adversarial - x).flatten(1).double(), p, dim=1)
    assert (size <= case.threat.eps * (1 + 1e-4) + 1e-6).all(), "an input is outside the ball"
    assert adversarial.min() >= 0 and adversarial.max() <= 1, "an input is outside the box"
    with torch.no_grad():
        is_correct = [
            torch.cat([case.model(chunk) for chunk in v.split(250)]).argmax(1) == y
            for v in (x, adversarial)
        ]
    return (is_correct[0] & is_correct[1]).nonzero().squeeze(1).tolist()


def time_audit(case: ModelCase, example_count: int, seed: int, **options: bool) -> AuditTiming:
    data = case.x[:example_count], case.y[:example_count]
    seconds, report = time_call(cm.audit, case.model, data, case.threat, seed=seed, **options)
    passes = report.outcome.forward_passes, report.outcome.backward_passes
    findings = tuple(finding.id for finding in report.findings)
    return AuditTiming(
        seconds, *passes, find_robust_indices(case, report.adversarial.to(case.x.device)), findings
    )


def time_autoattack(
    case: ModelCase, example_count: int, seed: int
) -> tuple[AuditTiming, AuditTiming]:
    """Return the timings of the standard protocol and of its first two attacks (APGD)."""
    model = PassCountingModel(case.model).eval()
    norm = {"linf": "Linf", "l2": "L2", "l1": "L1"}[get_registered_id(case.threat)]
    peer = AutoAttack(
        model, norm=norm, eps=case.threat.eps, seed=seed, version="standard", device=case.x.device
    )
    protocol = list(peer.attacks_to_run)
    adversarial, seconds, timings = case.x[:example_count], 0.0, []
    for attacks in (protocol[:2], protocol[2:]):
        peer.attacks_to_run = attacks
        # Adversarial inputs are misclassified, so AutoAttack returns them unchanged.
        elapsed, (adversarial, _) = time_call(
            peer.run_standard_evaluation, adversarial, case.y[:example_count]
        )
        seconds += elapsed
        passes = model.forward_passes, model.backward_passes
        timings.append(AuditTiming(seconds, *passes, find_robust_indices(case, adversarial)))
    return timings[1], timings[0]


def measure_case(
    case: ModelCase, example_count: int, seed: int, extras: bool
) -> dict[str, AuditTiming]:
    # The peer takes input gradients only, so frozen weights are its fastest setting too.
    case.model.requires_grad_(False)
    time_audit(case, WARM_UP_EXAMPLES, seed)
    results = {
        "casemate": time_audit(case, example_count, seed),
        "float32": time_audit(case, example_count, seed, bf16=False),
    }
    if extras:
        results["with curve"] = time_audit(case, example_count, seed, curve=True)
        results["with distances"] = time_audit(case, example_count, seed, distances=True)
    results["autoattack"], results["apgd"] = time_autoattack(case, example_count, seed)
    return results


def format_cells(name: str, example_count: int, results: dict[str, AuditTiming]) -> list[object]:
    ours, peer = results["casemate"], results["autoattack"]
    return [
        name,
        example_count,
        f"{len(ours.survivors)} / {len(peer.survivors)} / {len(results['apgd'].survivors)}",
        len(set(ours.survivors) - set(peer.survivors)),
        f"{ours.seconds:.2f} / {peer.seconds:.0f}",
        *(f"{ratio(results):.0f}×" for ratio in RATIOS.values()),
    ]


def _count_passes(timing: AuditTiming) -> int:
    return timing.forward + timing.backward


RATIOS: dict[str, Callable[[dict[str, AuditTiming]], float]] = {
    "Speed-up": lambda r: r["autoattack"].seconds / r["casemate"].seconds,
    "In float32": lambda r: r["autoattack"].seconds / r["float32"].seconds,
    "Over APGD": lambda r: r["apgd"].seconds / r["casemate"].seconds,
    "Fewer passes": lambda r: _count_passes(r["autoattack"]) / _count_passes(r["casemate"]),
}
HEADINGS = [
    "Model",
    "Examples",
    "Survivors: ours / AA / APGD",
    "Missed",
    "Seconds: ours / AA",
    *RATIOS,
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="checkpoints; by default models are trained")
    parser.add_argument("--models", nargs="+", help="by default all")
    parser.add_argument("--examples", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--extras", action="store_true", help="also time the curve and distances")
    parser.add_argument("--json", type=Path, help="output file for all measurements")
    args = parser.parse_args(arguments)

    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print_headings(*HEADINGS)
    measured = {}
    for case in load_cases(args.folder, args.models):
        example_count = min(args.examples, len(case.x))
        measured[case.name] = measure_case(case, example_count, args.seed, args.extras)
        print_row(*format_cells(case.name, example_count, measured[case.name]))
        if args.json:
            args.json.write_text(json.dumps(measured, default=asdict))
    for heading, ratio in RATIOS.items():
        mean = math.prod(map(ratio, measured.values())) ** (1 / len(measured))
        print(f"\n{heading}, geometric mean: {mean:.0f}×", end="")
    ours, peer = (
        sum(len(r[side].survivors) for r in measured.values())
        for side in ("casemate", "autoattack")
    )
    print(f"\nSurvivors in all: {ours} against {peer}: {'met' if ours <= peer else 'MISSED'}")
    for name, results in measured.items():
        extras = [
            f"{side} {t.seconds:.1f} s" for side, t in results.items() if side.startswith("with")
        ]
        if extras or results["casemate"].findings:
            print(f"{name}: {', '.join([*extras, *results['casemate'].findings])}")


if __name__ == "__main__":
    main()
