"""The group-sequential test: when to test the votes, and what each interim test certifies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np
from annotated_types import Interval
from numpy.typing import NDArray

from casemate.defenses.purifiers.smoothing import SmoothingNoise
from casemate.errors import CasemateError
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, Validated
from casemate.verification.smoothing import bounds
from casemate.verification.smoothing.bounds import Bound, FloatArray

CountArray = NDArray[np.int64]

FIRST_TEST_SAMPLES = 32
GROWTH_FACTOR = 1.5
# The fraction of alpha for the final test, which then certifies nearly as much as a single test.
FINAL_ALPHA_FRACTION = 0.5
# The probability, at each interim test, of abandoning an example that could have been certified.
FUTILITY_ALPHA = 0.001


class InterimTest(NamedTuple):
    """A test after `sample_count` draws in total, at significance level `alpha`."""

    sample_count: int
    alpha: float


@dataclass(frozen=True)
class SequentialTest(Validated):
    """Interim tests, fixed in advance, whose levels sum to `alpha`, so stopping at any is valid.

    Attributes:
        selection: The number of draws that select the class. They count towards no bound.
        draws: The maximum number of further draws for one example.
        radius: Stop once this is certified or unreachable; None to make all the draws.
    """

    noise: SmoothingNoise
    bound: Bound
    classes: int
    alpha: Annotated[float, Interval(ge=1e-12, le=0.5)]
    selection: PositiveInt
    draws: PositiveInt
    radius: NonNegativeFloat | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise.kind == "laplace" and self.bound != "pixel-dp":
            raise CasemateError(
                f"The bound {self.bound} is for Gaussian noise; for Laplace noise choose pixel-dp."
            )
        if self.max_radius <= (self.radius or 0):
            raise CasemateError(
                f"Even if all {self.draws:,} draws agree, {self.bound} certifies no more than "
                f"{self.max_radius:.3g} at sigma {self.noise.sigma:g}; give more draws"
                f"{', a larger sigma or a smaller radius' if self.radius else ''}."
            )

    @cached_property
    def interim_tests(self) -> list[InterimTest]:
        counts, draws = [], FIRST_TEST_SAMPLES
        while self.radius is not None and draws < self.draws:
            counts.append(draws)
            draws = round(draws * GROWTH_FACTOR)
        last = FINAL_ALPHA_FRACTION * self.alpha if counts else self.alpha
        tests = [InterimTest(draws, (self.alpha - last) / len(counts)) for draws in counts]
        return [*tests, InterimTest(self.draws, last)]

    @property
    def max_radius(self) -> float:
        """The radius of an example on which every draw agrees."""
        final_test = self.interim_tests[-1]
        return float(self.compute_bounds(np.array(self.draws), np.array(0), final_test)[1])

    def compute_bounds(
        self, top_counts: CountArray, runner_up_counts: CountArray, test: InterimTest
    ) -> tuple[FloatArray, FloatArray]:
        """Return the selected class's lower probability bound and its radius, at `test`."""
        count, alpha = test
        if self.bound == "pixel-dp":
            alpha /= self.classes  # A union bound, as the runner-up is not known in advance.
            lower = bounds.compute_lower_bound(top_counts, count, alpha)
            upper = bounds.compute_upper_bound(runner_up_counts, count, alpha)
            runner_up = np.asarray(np.minimum(upper, 1 - lower))
            return lower, bounds.compute_pixel_dp_radius(lower, runner_up, self.noise)
        lower = bounds.compute_lower_bound(top_counts, count, alpha)
        return lower, bounds.RADIUS_FUNCTIONS[self.bound](lower, self.noise.sigma)

    def should_continue(
        self, top_counts: CountArray, runner_up_counts: CountArray, test: InterimTest
    ) -> NDArray[np.bool_]:
        """Mark the examples that `test` does not certify but the final test still might."""
        last = self.interim_tests[-1]
        if self.radius is None or test == last:
            return np.zeros(top_counts.shape, dtype=bool)
        upper = bounds.compute_upper_bound(top_counts, test.sample_count, FUTILITY_ALPHA)
        lower = bounds.compute_lower_bound(runner_up_counts, test.sample_count, FUTILITY_ALPHA)
        max_top_counts = np.ceil(last.sample_count * upper).astype(np.int64)
        min_runner_up_counts = np.floor(last.sample_count * lower).astype(np.int64)
        _, best_radius = self.compute_bounds(max_top_counts, min_runner_up_counts, last)
        _, radius = self.compute_bounds(top_counts, runner_up_counts, test)
        return (radius <= self.radius) & (best_radius > self.radius)
