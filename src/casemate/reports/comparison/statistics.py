"""Significance tests for the paired differences between two rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist

import numpy as np
from scipy.optimize import brentq

from casemate.reports.comparison.record import ComparisonRecord, Row

ERROR_RATE = 0.05


@dataclass(frozen=True)
class Difference:
    """The accuracy of `first` minus that of `second`, on the examples that both share."""

    first: str
    second: str
    column: str
    examples: int
    value: float
    interval: tuple[float, float]
    reliable: bool

    @property
    def real(self) -> bool:
        """Whether it is significant: the interval excludes zero, and both figures are reliable."""
        low, high = self.interval
        return self.reliable and not low <= 0 <= high


def compute_paired_interval(
    gains: float, losses: float, count: float, alpha: float
) -> tuple[float, float]:
    """Compute Tango's (1998) score interval for a difference of `count` paired proportions.

    It excludes zero exactly when McNemar's test rejects at level `alpha`. `gains` and `losses` are
    the sums of the positive and negative differences. Fractional outcomes vary less than binary
    ones with the same sum, so the interval is conservative for random models.
    """
    z = NormalDist().inv_cdf(1 - alpha / 2)
    lower = -_compute_upper_limit(losses, gains, count, z)
    return lower, _compute_upper_limit(gains, losses, count, z)


def _compute_upper_limit(gains: float, losses: float, count: float, z: float) -> float:
    def compute_residual(delta: float) -> float:
        # The maximum-likelihood probability of a loss, given delta, is the root of a quadratic.
        linear = (2 * count - gains + losses) * delta - gains - losses
        root = math.sqrt(max(0, linear**2 + 8 * count * losses * delta * (1 - delta)))
        variance = (root - linear) / (2 * count) + delta * (1 - delta)
        return count * delta - gains + losses - z * math.sqrt(count * max(0, variance))

    # Where the rows never disagree, the estimate itself is a root too.
    start = (gains - losses) / count + 1e-12
    if start >= 1 or compute_residual(start) >= 0:
        return 1.0
    return float(brentq(compute_residual, start, 1))


def count_comparisons(record: ComparisonRecord) -> int:
    """Count the pairs of measured rows over all columns of `record`."""
    return sum(math.comb(len(_list_measured_rows(record, column)), 2) for column in record.columns)


def compute_difference(
    record: ComparisonRecord, first: Row, second: Row, column: str, comparison_count: int
) -> Difference:
    """Compare `first` and `second` in `column`, Bonferroni-corrected for `comparison_count`."""
    outcomes, others = (record.get_probabilities(row, column) or [] for row in (first, second))
    count = min(len(outcomes), len(others))
    change = np.subtract(outcomes[:count], others[:count])
    gains, losses = float(change.clip(min=0).sum()), float((-change).clip(min=0).sum())
    effect, alpha = max(first.redundancy, second.redundancy), ERROR_RATE / comparison_count
    interval = compute_paired_interval(gains / effect, losses / effect, count / effect, alpha)
    reliable = first.is_reliable(column) and second.is_reliable(column)
    value = (gains - losses) / count
    return Difference(first.name, second.name, column, count, value, interval, reliable)


def compute_differences(record: ComparisonRecord) -> list[Difference]:
    """Compare every pair of rows in every column of `record`, with the higher row first."""
    comparison_count = count_comparisons(record)
    return [
        compute_difference(record, first, second, column, comparison_count)
        for column in record.columns
        for first, second in combinations(rank_rows(record, column), 2)
    ]


def rank_rows(record: ComparisonRecord, column: str) -> list[Row]:
    """List the rows of `record` that were measured in `column`, most accurate first."""
    rows = _list_measured_rows(record, column)
    return sorted(rows, key=lambda row: -np.mean(record.get_probabilities(row, column) or 0))


def find_dominated(differences: Sequence[Difference]) -> set[tuple[str, str]]:
    """Return the name and column of each figure that `differences` shows to be dominated."""
    return {(d.second if d.value > 0 else d.first, d.column) for d in differences if d.real}


def _list_measured_rows(record: ComparisonRecord, column: str) -> list[Row]:
    return [row for row in record.rows if record.get_probabilities(row, column)]
