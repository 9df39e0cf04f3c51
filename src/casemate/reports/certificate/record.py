"""The layout of certificate.json."""

from dataclasses import dataclass

import numpy as np

from casemate.defenses.purifiers.smoothing import NoiseKind
from casemate.evaluation.result import Finding
from casemate.reports.findings import has_no_critical_finding
from casemate.reports.proportion import Proportion
from casemate.verification.smoothing.bounds import Bound, compute_attacked_probability


@dataclass(frozen=True)
class SmoothingRecord:
    """The test's settings. `radius` is the requested one, and `ceiling` the largest possible."""

    noise: NoiseKind
    sigma: float
    bound: Bound
    alpha: float
    selection: int
    draws: int
    radius: float | None
    ceiling: float
    seed: int

    @property
    def norm(self) -> str:
        return "L1" if self.noise == "laplace" else "L2"


@dataclass(frozen=True)
class CertifiedExamples:
    """Columns with a row for each example. See `VoteResults` for their meaning."""

    label: list[int]
    selected: list[int]
    draws: list[int]
    hits: list[int]
    chance: list[float]
    radius: list[float]


@dataclass(frozen=True)
class CertificateRecord:
    """The layout of certificate.json. `identity` hashes the model, the data and the smoothing."""

    title: str
    created: str
    versions: dict[str, str]
    identity: str
    smoothing: SmoothingRecord
    input_shape: list[int]
    device: str
    seconds: float
    findings: list[Finding]
    examples: CertifiedExamples
    redundancy: float = 1.0

    @property
    def is_correct(self) -> np.ndarray:
        return np.equal(self.examples.selected, self.examples.label)

    @property
    def radii(self) -> np.ndarray:
        """Each example's radius; 0 where the smoothed classifier is wrong or abstains."""
        return np.where(self.is_correct, self.examples.radius, 0.0)

    @property
    def clean(self) -> Proportion:
        return self._to_proportion(self.is_correct)

    @property
    def abstained(self) -> Proportion:
        return self._to_proportion(np.equal(self.examples.radius, 0))

    @property
    def headline(self) -> Proportion:
        """The accuracy certified at the requested radius, or else at any radius."""
        return self.compute_certified_accuracy(self.smoothing.radius or 0)

    @property
    def reliable(self) -> bool:
        return has_no_critical_finding(self.findings)

    def compute_certified_accuracy(self, radius: float) -> Proportion:
        # The theorems are about open balls.
        return self._to_proportion(self.radii > radius)

    def compute_single_pass_bound(self, radius: float) -> float:
        """Compute Pinot et al.'s lower bound on the accuracy of one noisy pass at `radius`."""
        probability = np.where(self.is_correct, self.examples.chance, 0.0)
        return float(compute_attacked_probability(probability, self.smoothing.sigma, radius).mean())

    def _to_proportion(self, mask: np.ndarray) -> Proportion:
        return Proportion(int(mask.sum()), len(mask), self.redundancy)
