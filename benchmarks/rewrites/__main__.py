"""Audit decision-preserving rewrites of three models, and compare each with the bare model.

The exit status is 1 if a rewrite has more than one additional survivor per 100 examples, or if
its audit raises an exception.
"""

import argparse
import statistics
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

import casemate as cm
from benchmarks.common.cases import ModelCase, load_cases
from benchmarks.common.markdown import format_table, print_headings, print_row
from benchmarks.rewrites import rewrite_model

THREATS = {
    "mnist_fgsm": cm.Linf(0.3),
    "mnist_certified": cm.Linf(0.15),
    "cifar10_resnet2b": cm.Linf(4 / 255),
}
SUMMARY_HEADINGS = [
    "Model",
    "Bare survivors",
    "Rewrites",
    "Difference",
    "Over 1 in 100 above",
    "Over 1 in 100 below",
    "Unreliable",
    "Exceptions",
    "Median pass ratio",
    "Largest pass ratio",
]


@dataclass(frozen=True)
class RewriteMeasurement:
    survivor_count: int
    pass_count: int
    reliable: bool


@dataclass(frozen=True)
class RewriteComparison:
    """`excess` is 1 or -1 if `difference` is more than one example in 100 above or below 0."""

    difference: int
    excess: int
    reliable: bool
    pass_ratio: float


def measure_audit(model: nn.Module, case: ModelCase) -> RewriteMeasurement:
    report = cm.audit(model, (case.x, case.y), case.threat)
    pass_count = report.outcome.forward_passes + report.outcome.backward_passes
    return RewriteMeasurement(int(report.robust.sum()), pass_count, report.reliable)


def compare_rewrite(
    case: ModelCase, bare: RewriteMeasurement, seed: int
) -> RewriteComparison | None:
    """Audit the rewrite for `seed` and print its row. Return None if the audit raises."""
    model, names = rewrite_model(case.model, seed)
    cells = case.name, seed, ", ".join(names)
    try:
        rewritten = measure_audit(model, case)
    except Exception as error:
        traceback.print_exc()
        print_row(*cells, type(error).__name__, "-", "-")
        return None
    difference = rewritten.survivor_count - bare.survivor_count
    tolerance = len(case.x) / 100
    excess = (difference > tolerance) - (difference < -tolerance)
    pass_ratio = rewritten.pass_count / bare.pass_count
    print_row(*cells, f"{difference:+d}", rewritten.reliable, f"{pass_ratio:.2f}")
    return RewriteComparison(difference, excess, rewritten.reliable, pass_ratio)


def summarise_model(
    name: str, bare: RewriteMeasurement, comparisons: Sequence[RewriteComparison | None]
) -> list[object]:
    completed = [comparison for comparison in comparisons if comparison is not None]
    differences = [comparison.difference for comparison in completed]
    pass_ratios = [comparison.pass_ratio for comparison in completed]
    return [
        name,
        bare.survivor_count,
        len(comparisons),
        f"{min(differences):+d} to {max(differences):+d}" if completed else "-",
        sum(comparison.excess > 0 for comparison in completed),
        sum(comparison.excess < 0 for comparison in completed),
        sum(not comparison.reliable for comparison in completed),
        len(comparisons) - len(completed),
        f"{statistics.median(pass_ratios):.2f}" if completed else "-",
        f"{max(pass_ratios):.2f}" if completed else "-",
    ]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, metavar="DATA", help="has models/zoo.py and DATASET_test.npz"
    )
    parser.add_argument("--count", type=int, default=200, help="total number of rewrites")
    parser.add_argument("--examples", type=int, default=100, help="test examples in each audit")
    parser.add_argument("--first-seed", type=int, default=0, help="seed of the first rewrite")
    args = parser.parse_args(arguments)
    if min(args.count, args.examples) < 1:
        parser.error(f"--count ({args.count}) and --examples ({args.examples}) must be at least 1")

    cases = [
        replace(
            case, x=case.x[: args.examples], y=case.y[: args.examples], threat=THREATS[case.name]
        )
        for case in load_cases(args.data_directory, list(THREATS))
    ]
    baselines: dict[str, RewriteMeasurement] = {}
    comparisons: dict[str, list[RewriteComparison | None]] = {case.name: [] for case in cases}
    print_headings("Model", "Seed", "Rewrites", "Survivors minus bare", "Reliable", "Pass ratio")
    for seed in range(args.first_seed, args.first_seed + args.count):
        # The seed alone selects the model, so `--first-seed SEED --count 1` reproduces a row.
        case = cases[seed % len(cases)]
        if case.name not in baselines:
            baselines[case.name] = measure_audit(case.model, case)
        comparisons[case.name].append(compare_rewrite(case, baselines[case.name], seed))

    rows = [summarise_model(name, bare, comparisons[name]) for name, bare in baselines.items()]
    print(f"\n{format_table(SUMMARY_HEADINGS, rows)}", flush=True)
    results = [comparison for group in comparisons.values() for comparison in group]
    return int(any(comparison is None or comparison.excess > 0 for comparison in results))


if __name__ == "__main__":
    sys.exit(main())
