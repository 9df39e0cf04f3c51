"""Harden a text classifier against word swaps, and compare it with standard training.

With no arguments it generates reviews and a table of synonyms. For your own file, name its columns.
The synonyms then come from WordNet, unless you give a table with --swaps:

    python examples/harden_text.py reviews.csv --text review --label sentiment
"""

import argparse
import csv
import random
from itertools import product
from pathlib import Path

import casemate as cm

RUNS_DIRECTORY = Path("runs")
# Reviewers use only the first word of each list, so ordinary training never sees the others.
SYNONYMS = {
    "positive": [["good", "fine", "worthy"], ["funny", "comic"], ["moving", "stirring"]],
    "negative": [["bad", "poor", "shoddy"], ["boring", "tedious"], ["silly", "inane"]],
}
SWAPS = {word: synonyms for lists in SYNONYMS.values() for word, *synonyms in lists}
OPENINGS = ["I thought", "We agreed that", "My friend said", "Honestly,", "In the end", "Tonight"]
SUBJECTS = ["film", "plot", "script", "cast", "ending", "music", "sequel", "dialogue", "hero"]
DEGREES = ["very", "rather", "quite", "mostly", "really", "so", "often", "plainly"]


def write_synthetic_reviews(row_count: int) -> Path:
    rng, path = random.Random(0), RUNS_DIRECTORY / "reviews.csv"
    reviews = [
        (f"{opening} the {subject} was {degree} {words[0]}.", label)
        for label, lists in SYNONYMS.items()
        for words, opening, subject, degree in product(lists, OPENINGS, SUBJECTS, DEGREES)
    ]
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rng.sample(reviews, row_count)])
    return path


def main(arguments: list[str] | None = None) -> cm.Report:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="CSV, TSV, JSON Lines or Parquet")
    parser.add_argument("--text", help="the column of texts, where there are several")
    parser.add_argument("--label", help="the column of labels, unless it is called label")
    parser.add_argument("--swaps", type=Path, help="lines of a word and then its substitutes")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--rows", type=int, default=1000, help="the number of reviews to generate")
    args = parser.parse_args(arguments)

    path = args.file or write_synthetic_reviews(args.rows)
    threat = cm.WordSwap(2, args.swaps or (None if args.file else SWAPS))
    out = RUNS_DIRECTORY / path.stem
    report = cm.harden_and_audit(
        "gru", path, threat, text=args.text, label=args.label, epochs=args.epochs, out=out
    )
    print(report.summary())
    print(f"\n{out / 'report-examples.html'} shows any swaps that still fool the model.")
    return report


if __name__ == "__main__":
    main()
