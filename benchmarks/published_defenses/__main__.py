"""Compare `cm.audit` with adaptive attacks on eight published defences.

The exit status is 1 if an audit's robust accuracy is more than 3 points above the reference.
"""

import argparse
import sys
from pathlib import Path

import casemate as cm
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.published_defenses.attacks import measure_accuracy, run_plain_pgd
from benchmarks.published_defenses.case import seed_generators
from benchmarks.published_defenses.catalog import CASES, build_case

TOLERANCE = 0.03


def evaluate_case(name: str, data_directory: Path, seed: int, run_audit: bool) -> bool:
    """Print the row of `name`. Return False if the audit exceeds the reference by `TOLERANCE`."""
    case = build_case(name, data_directory)
    seed_generators(seed)
    clean = measure_accuracy(case, case.x)
    plain_pgd = measure_accuracy(case, run_plain_pgd(case))
    reference = measure_accuracy(case, case.run_reference_attack())
    paper, _ = CASES[name]
    cells = [name, f"After {paper}", *(f"{value:.1%}" for value in (clean, plain_pgd, reference))]
    if not run_audit:
        print_row(*cells, "-", "-", "-")
        return True
    seed_generators(seed)
    report = cm.audit(case.model, (case.x, case.y), case.threat, seed=seed)
    pass_count = report.outcome.forward_passes + report.outcome.backward_passes
    print_row(*cells, f"{report.robust_accuracy:.1%}", report.reliable, f"{pass_count:,}")
    return round(report.robust_accuracy - reference, 6) <= TOLERANCE


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data_directory",
        type=Path,
        metavar="DATA",
        help="a directory with {mnist,cifar10}_{train,test}.npz and models/zoo.py",
    )
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME", help="the cases to run")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the attacks and the audit")
    parser.add_argument("--no-audit", action="store_true", help="skip cm.audit")
    args = parser.parse_args(arguments)
    if not (args.data_directory / "models" / "zoo.py").is_file():
        parser.error(f"DATA={args.data_directory} does not contain models/zoo.py")

    print_headings(
        "Defence", "Paper", "Clean", "Plain PGD", "Reference", "Audit", "Reliable", "Passes"
    )
    results = [
        evaluate_case(name, args.data_directory, args.seed, run_audit=not args.no_audit)
        for name in args.only or CASES
    ]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
