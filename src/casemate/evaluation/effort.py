"""The effort levels of an audit. Sizes are relative to the number of unbroken examples."""

from dataclasses import dataclass
from typing import Literal

EffortName = Literal["quick", "standard", "thorough"]


@dataclass(frozen=True)
class SearchRound:
    """PGD runs on the (example, target class) pairs with the highest margins.

    A round takes the pairs whose gap the previous round's gain could close, within `min_pairs` to
    `max_pairs` per example. `exact` turns bf16 off, as a long run exploits its rounding errors.
    """

    steps: int
    min_pairs: float
    max_pairs: float
    restarts: int = 1
    exact: bool = False


@dataclass(frozen=True)
class Effort:
    """The settings of one effort level.

    Attributes:
        target_count: How many wrong classes of each example are ranked.
        extension_count: How often the last round may be repeated while it still breaks examples.
        hop_count: The maximum number of basin hops from each example.
        cross_check_fraction: The fraction of survivors that other kinds of attack cross-check.
        cross_check_queries: The black-box queries per cross-checked example.
        queries: The queries per example when gradients are useless or not allowed.
        eot_samples: The maximum number of EOT samples per step.
        eot_steps: The steps of the longest EOT run.
        evasion_steps: The steps of a run against detectors.
        evasion_target_count: The number of target classes of those runs.
        roc_sample_size: The number of examples attacked again at each detector threshold.
        allows_pruning: Whether an ordinary model's search may skip what is far from breaking.
    """

    target_count: int
    rounds: tuple[SearchRound, ...]
    extension_count: int
    hop_count: int
    cross_check_fraction: float
    cross_check_queries: int
    queries: int
    eot_samples: int
    eot_steps: int
    evasion_steps: int
    evasion_target_count: int
    roc_sample_size: int
    has_binarization_test: bool = False
    allows_pruning: bool = True

    def estimate_gradient_count(self) -> int:
        """Estimate the number of gradients per example, for the progress bar."""
        rounds = sum(r.steps * r.restarts * (r.min_pairs + r.max_pairs) / 2 for r in self.rounds)
        return round(4 * min(self.target_count, 10) + rounds)


EFFORTS: dict[str, Effort] = {
    "quick": Effort(
        target_count=4,
        rounds=(SearchRound(10, 0.2, 1),),
        extension_count=0,
        hop_count=0,
        cross_check_fraction=0.01,
        cross_check_queries=100,
        queries=1000,
        eot_samples=8,
        eot_steps=30,
        evasion_steps=20,
        evasion_target_count=2,
        roc_sample_size=16,
    ),
    "standard": Effort(
        target_count=32,
        rounds=(
            SearchRound(10, 0.4, 3),
            SearchRound(20, 0.1, 1),
            SearchRound(20, 0.02, 0.1, restarts=4, exact=True),
        ),
        extension_count=4,
        hop_count=12,
        cross_check_fraction=0.02,
        cross_check_queries=200,
        queries=5000,
        eot_samples=20,
        eot_steps=100,
        evasion_steps=40,
        evasion_target_count=9,
        roc_sample_size=32,
    ),
    "thorough": Effort(
        target_count=50,
        rounds=(
            SearchRound(20, 4, 9),
            SearchRound(50, 1, 4, restarts=2),
            SearchRound(100, 0.1, 0.5, restarts=5, exact=True),
        ),
        extension_count=8,
        hop_count=30,
        cross_check_fraction=0.1,
        cross_check_queries=2000,
        queries=10000,
        eot_samples=40,
        eot_steps=300,
        evasion_steps=100,
        evasion_target_count=20,
        roc_sample_size=200,
        has_binarization_test=True,
        allows_pruning=False,
    ),
}
