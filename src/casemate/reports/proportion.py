"""A count out of a total, with its uncertainty."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

Z_95 = 1.959963984540054  # The normal distribution's 97.5% quantile.


@dataclass(frozen=True)
class Proportion:
    """A `count` out of a `total`. For a random model, `count` is an expected value.

    Attributes:
        redundancy: The design effect: the factor by which duplicates inflate the variance.
    """

    count: float
    total: int
    redundancy: float = 1.0

    @classmethod
    def from_probabilities(cls, probabilities: Sequence[float], redundancy: float = 1.0) -> Self:
        return cls(float(sum(probabilities)), len(probabilities), redundancy)

    @property
    def value(self) -> float:
        return self.count / self.total

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval: valid near 0 and 1, and conservative for an expected count."""
        weight = Z_95**2 * self.redundancy / self.total
        centre = (self.value + weight / 2) / (1 + weight)
        margin = math.sqrt(weight * self.value * (1 - self.value) + weight**2 / 4) / (1 + weight)
        low = 0.0 if self.count == 0 else centre - margin
        return low, 1.0 if self.count == self.total else centre + margin
