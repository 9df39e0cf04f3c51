"""The attack configurations that `benchmarks.attacks` compares."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf
from typing import Literal

from torch import Tensor

from casemate import attacks as ours

TargetSelection = Literal["least likely", "runner-up"] | None

# A sentinel for `p`: the distance is the side of the perturbation's bounding square.
PATCH = -1
NORM_NAMES = {inf: "L∞", 2: "L2", 1: "L1", 0: "L0", PATCH: "patch"}


@dataclass(frozen=True)
class AttackCase:
    """One row of the table.

    Attributes:
        eps: The budget, or None to compare minimal distances.
        example_count: How many examples; fewer where some peer is slow.
        target_mode: The target class, if any.
        min_speedup: How many times faster Casemate must be where bf16 is fast.
    """

    attack: ours.Attack
    p: float
    eps: float | None
    example_count: int
    target_mode: TargetSelection = None
    min_speedup: float = 1


def select_targets(target_mode: TargetSelection, logits: Tensor) -> Tensor | None:
    ranked = logits.argsort(1, descending=True)
    return {None: None, "runner-up": ranked[:, 1], "least likely": ranked[:, -1]}[target_mode]


def generate_attack_cases(budgets: Mapping[float, float], class_count: int) -> Iterator[AttackCase]:
    """Yield every case. `budgets` maps each norm to its epsilon."""
    yield from _generate_bounded_cases(budgets, class_count)
    yield from _generate_minimum_norm_cases(class_count)
    yield AttackCase(ours.Jsma(), 0, 2 * int(budgets[0]), 24, "runner-up")
    yield from _generate_black_box_cases(budgets)
    five_epochs = {"steps": 20, "batch_size": 32}
    yield AttackCase(ours.Universal(**five_epochs), inf, min(2 * budgets[inf], 0.9), 128)
    yield AttackCase(ours.UniversalPatch(**five_epochs), PATCH, 8, 128)


def _generate_bounded_cases(
    budgets: Mapping[float, float], class_count: int
) -> Iterator[AttackCase]:
    eps, large_eps = budgets[inf], min(3 * budgets[inf], 0.9)
    steps = {"steps": 20, "step_size": 0.125}
    yield AttackCase(ours.Fgsm(), inf, eps, 1000)
    yield AttackCase(ours.RFgsm(), inf, eps, 1000)
    yield AttackCase(ours.StepLl(), inf, large_eps, 1000, "least likely")
    yield AttackCase(ours.RStepLl(), inf, large_eps, 1000, "least likely")
    yield AttackCase(ours.IterLl(**steps), inf, large_eps, 200, "least likely")
    yield AttackCase(ours.Bim(**steps), inf, eps, 200)
    yield AttackCase(ours.MiFgsm(**steps), inf, eps, 200)
    yield AttackCase(ours.Pgd(**steps), inf, eps, 400, min_speedup=2)
    yield AttackCase(ours.Pgd(**steps), inf, eps, 200, "runner-up", min_speedup=2)
    yield from (AttackCase(ours.Pgd(**steps), p, budgets[p], 200, min_speedup=2) for p in (2, 1))
    yield from (AttackCase(ours.ApgdCe(steps=50), p, budgets[p], 200) for p in (inf, 2))
    yield AttackCase(ours.ApgdDlr(steps=50), inf, eps, 200)
    yield AttackCase(ours.ApgdT(steps=20, targets=class_count - 1), inf, eps, 100)
    yield AttackCase(ours.ApgdL1(steps=100), 1, budgets[1], 100)
    yield AttackCase(ours.AutoAttack(), inf, eps, 24)


def _generate_minimum_norm_cases(class_count: int) -> Iterator[AttackCase]:
    for p in (inf, 2, 1, 0):
        yield AttackCase(ours.Fmn(steps=100 - min(9, class_count - 1)), p, None, 128)
    for p in (inf, 2, 1):
        yield AttackCase(ours.Fab(steps=20, candidates=class_count - 1), p, None, 64)
    yield AttackCase(ours.DeepFool(steps=50), 2, None, 64)
    yield AttackCase(ours.DeepFool(steps=50), inf, None, 128)
    yield AttackCase(ours.CwL2(steps=50, rounds=5), 2, None, 32)
    yield AttackCase(ours.CwLinf(steps=20), inf, None, 8)
    yield AttackCase(ours.CwL0(steps=10), 0, None, 8)


def _generate_black_box_cases(budgets: Mapping[float, float]) -> Iterator[AttackCase]:
    yield AttackCase(ours.Square(queries=300), inf, 1.25 * budgets[inf], 64)
    yield AttackCase(ours.Square(queries=300), 2, 2 * budgets[2], 64)
    yield AttackCase(ours.RandomNoise(samples=100), inf, min(3 * budgets[inf], 0.9), 100)
    yield AttackCase(ours.RandomNoise(samples=100), 2, 10 * budgets[2], 100)
    yield AttackCase(ours.Spsa(steps=10, samples=32), inf, 1.25 * budgets[inf], 32)
    yield from (AttackCase(ours.HopSkipJump(steps=8, probes=50), p, None, 16) for p in (2, inf))
    yield AttackCase(ours.OnePixel(population=400, generations=4), 0, min(int(budgets[0]), 5), 16)
