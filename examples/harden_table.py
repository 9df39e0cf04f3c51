"""Harden a tabular model, and compare its audit with that of standard training.

With no arguments it generates a file of loans, whose applicants may misstate their income and job.
For your own file, give its label column and what an attacker may change:

    python examples/harden_table.py apps.csv --label class --threat add-only:10
"""

import argparse
import csv
import random
from pathlib import Path

import casemate as cm

RUNS_DIRECTORY = Path("runs")
DEFAULT_THREAT = "columns:0:income=3000:job=any"


def write_synthetic_loans(row_count: int) -> Path:
    """Write `row_count` loans. The job is predictive but non-robust; age and income are robust."""
    rng, path = random.Random(0), RUNS_DIRECTORY / "loans.csv"
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["age", "income", "job", "label"])
        for _ in range(row_count):
            age, income = rng.randint(18, 80), round(rng.uniform(10_000, 90_000), 2)
            repaid = age / 50 + income / 50_000 > 2
            job = "salaried" if repaid == (rng.random() < 0.95) else "casual"
            writer.writerow([age, income, job, "repaid" if repaid else "defaulted"])
    return path


def main(arguments: list[str] | None = None) -> cm.Report:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="CSV, TSV, JSON Lines or Parquet")
    parser.add_argument("--label", help="the column of labels, unless it is called label")
    parser.add_argument("--threat", default=DEFAULT_THREAT, help="see docs/tables.md")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--rows", type=int, default=1000, help="the number of loans to generate")
    args = parser.parse_args(arguments)

    path = args.file or write_synthetic_loans(args.rows)
    out = RUNS_DIRECTORY / path.stem
    report = cm.harden_and_audit(
        "table-mlp", path, args.threat, label=args.label, epochs=args.epochs, out=out
    )
    print(report.summary())
    print(f"\n{out / 'report-examples.html'} shows the changes that still fool the model.")
    return report


if __name__ == "__main__":
    main()
