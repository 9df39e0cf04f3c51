"""Statistics derived from an audit's per-example results."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass

from casemate.data.imbalance import is_imbalanced
from casemate.reports.audit.record import AuditRecord
from casemate.reports.proportion import Proportion

RESUBMISSION_COUNT = 10
MIN_IMBALANCE_RATIO = 2


@dataclass(frozen=True)
class AccuracyRow:
    """One row of a table of clean and robust accuracy."""

    name: str
    clean: Proportion
    robust: Proportion


def compute_class_recalls(record: AuditRecord) -> dict[int, AccuracyRow]:
    """Compute the recall of each class in `record` that has examples, by ascending label."""
    indices_by_label = defaultdict(list)
    for index, label in enumerate(record.examples.label):
        indices_by_label[label].append(index)
    clean, robust = record.correct_probabilities
    return {
        label: AccuracyRow(
            record.get_class_name(label),
            record.compute_proportion([clean[index] for index in indices]),
            record.compute_tested_proportion(robust, indices),
        )
        for label, indices in sorted(indices_by_label.items())
    }


def rank_classes(record: AuditRecord) -> list[AccuracyRow]:
    """List the classes in `record` that have examples, lowest robust recall first."""
    rows = compute_class_recalls(record).values()
    return sorted(rows, key=lambda row: (row.robust.value, -row.robust.total, row.clean.value))


def compute_balanced_accuracy(record: AuditRecord) -> tuple[float, float]:
    """Compute the mean clean recall and the mean robust recall of the classes in `record`."""
    recalls = compute_class_recalls(record).values()
    clean = statistics.fmean(recall.clean.value for recall in recalls)
    return clean, statistics.fmean(recall.robust.value for recall in recalls)


def has_imbalanced_classes(record: AuditRecord) -> bool:
    """Return whether the class sizes in `record` differ by `MIN_IMBALANCE_RATIO` or more."""
    return is_imbalanced(Counter(record.examples.label).values(), MIN_IMBALANCE_RATIO)


def compute_alternative_accuracies(record: AuditRecord) -> dict[str, AccuracyRow]:
    """Compute the accuracies of `record` by vote, under resubmission and under a naive attack."""
    columns, draws, rows = record.examples, record.draws, {}
    if draws and columns.clean_hits and columns.attacked_hits:
        robust_vote = record.compute_tested_proportion(columns.robust)
        clean_vote = record.compute_proportion(columns.correct)
        rows["vote"] = AccuracyRow(f"By a vote of {draws} draws", clean_vote, robust_vote)
        # An unbiased estimate: the fraction of all subsets of the draws that are entirely correct.
        clean, robust = (
            [math.comb(k, RESUBMISSION_COUNT) / math.comb(draws, RESUBMISSION_COUNT) for k in ks]
            for ks in (columns.clean_hits, columns.attacked_hits)
        )
        accuracies = record.compute_proportion(clean), record.compute_tested_proportion(robust)
        name = f"Right in all of {RESUBMISSION_COUNT} tries"
        rows["resubmitted"] = AccuracyRow(name, *accuracies)
    if columns.naive:
        naive = record.compute_tested_proportion(columns.naive)
        name = "Naive PGD, with no adapting"
        name = "Attack unaware of the detectors" if record.detection else name
        rows["naive"] = AccuracyRow(name, record.clean, naive)
    return rows


def list_adversarial_distances(record: AuditRecord) -> list[float]:
    """List the distances of the correct examples in `record`, ascending; inf if none was found."""
    columns, eps = record.examples, record.threat.eps
    if columns.distance is None:
        return []
    distances, rows = [], zip(columns.distance, columns.correct, columns.robust, strict=True)
    for distance, correct, robust in rows:
        if correct:
            # A broken example proves a distance within epsilon, whatever the search found.
            limit = math.inf if robust or eps is None else eps
            distances.append(limit if distance is None else min(distance, limit))
    return sorted(distances)


def compute_median_distance(record: AuditRecord) -> float | None:
    """Compute the median adversarial distance in `record`, or None if none was measured."""
    distances = list_adversarial_distances(record)
    return statistics.median(distances) if distances else None
