"""The detector base class, and threshold calibration to a false-positive rate."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from casemate.data.standardisation import Bounds
from casemate.errors import CasemateError, summarise_error
from casemate.models.observation import Observation
from casemate.models.stages import Stage
from casemate.registry import get_registered_id
from casemate.runtime.rows import flatten_examples

DEFAULT_FALSE_POSITIVE_RATE = 0.05
MAX_CALIBRATION_EXAMPLES = 10_000
# Resampling and gradient estimation overshoot the bounds by less than this fraction of the range.
RANGE_MARGIN = 0.1


class Detector(Stage):
    """A stage that scores each input, so that suspicious inputs can be rejected.

    Subclass it like `Stage`, and define `score`.

    Attributes:
        answers: Whether `answer` replaces the classifier's logits.
        clean_scores: The scores of the calibration data, with a column for each kind of score.
        threshold: The highest accepted score in each column.
        spread: The standard deviation of the clean scores in each column.
        input_range: Exclusive bounds on the values of an accepted input.
    """

    answers: ClassVar[bool] = False
    clean_scores: Tensor
    threshold: Tensor
    spread: Tensor
    input_range: Tensor

    def __new__(cls, *_: Any, **__: Any) -> Self:
        detector = super().__new__(cls)
        detector.register_buffer("input_range", torch.tensor([-math.inf, math.inf]))
        detector.expect_scores(1)
        return detector

    def expect_scores(self, score_count: int) -> None:
        """Declare the width of `score`, so that too small a calibration set fails early.

        Args:
            score_count: The number of scores per input.
        """
        self.register_buffer("clean_scores", torch.zeros(0, score_count))
        self.register_buffer("threshold", torch.full((score_count,), math.inf))
        self.register_buffer("spread", torch.ones(score_count))

    @property
    def refuses(self) -> bool:
        """Whether flagged inputs are rejected. If False, `answer` corrects them instead."""
        return True

    def score(self, seen: Observation) -> Tensor:
        """Return one score, or a row of scores, per input. Larger is more suspicious.

        A score must not depend on the other inputs in the batch. Attach a smooth surrogate
        gradient if the true gradient is useless to an attacker.

        Args:
            seen: The inputs, with the classifier's activations and logits.
        """
        raise CasemateError(f"The detector {type(self).__name__} has no score; define `score`.")

    def answer(self, seen: Observation) -> Tensor:
        """Return the logits that the pipeline outputs if `answers` is true.

        Args:
            seen: The inputs, with the classifier's activations and logits.
        """
        return seen.logits

    def compute_score_matrix(self, observation: Observation) -> Tensor:
        """Return the scores of `observation` as (inputs, columns), without autocast."""
        with torch.autocast(observation.x.device.type, enabled=False):
            output = self.score(observation)
        try:
            scores = torch.as_tensor(output)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CasemateError(
                f"A detector returned a {type(output).__name__} that is not an array of numbers; "
                "expected one number, or one row, for each input."
            ) from error
        if scores.shape[:1] != observation.x.shape[:1] or scores.ndim > 2:
            raise CasemateError(
                f"A detector returned scores of shape {tuple(scores.shape)} for "
                f"{len(observation.x)} inputs; expected one number, or one row, for each input."
            )
        return (scores if scores.ndim == 2 else scores[:, None]).to(observation.x)

    def compute_suspicion(self, observation: Observation) -> Tensor:
        """Return (score - threshold) / spread for `observation`. Above 0 is an alarm."""
        excess = (self.compute_score_matrix(observation) - self.threshold) / self.spread
        # Flag out-of-range inputs: a purifier can hide them, and large values inflate confidence.
        return excess.where(self.is_in_range(observation.x)[:, None] | (excess > 1), 1)

    def is_in_range(self, x: Tensor) -> Tensor:
        """Return which inputs in `x` are finite and within `input_range`."""
        values = flatten_examples(x.detach())
        return (values.amin(1) > self.input_range[0]) & (values.amax(1) < self.input_range[1])

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        # Other shapes would broadcast, and could disable every threshold.
        columns = self.clean_scores.shape[1:]
        is_valid = self.threshold.shape == self.spread.shape == columns and len(columns) == 1
        is_valid = is_valid and all(columns) and self.input_range.shape == (2,)
        if not (is_valid and self.spread.min() > 0):
            name = get_registered_id(self)
            raise CasemateError(f"The stored thresholds of {name} are damaged; fit it again.")


class FunctionDetector(Detector):
    """A detector that wraps `function`, which maps a batch of inputs to scores."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        self.function = function

    def score(self, seen: Observation) -> Tensor:
        try:
            return self.function(seen.x.clone())
        except (TypeError, AttributeError) as error:  # Typical of other libraries' objects.
            raise CasemateError(
                f"The detector {self.function!r:.60} fails on a tensor of inputs "
                f"({summarise_error(error)}); give an id, or a function from inputs to scores."
            ) from error


def compute_alarm_mask(suspicion: Tensor) -> Tensor:
    """Return which values of `suspicion` reject their input: those above 0, and NaN."""
    return ~(suspicion <= 0)


def compute_joint_thresholds(clean_scores: Tensor, false_positive_rate: float) -> Tensor:
    """Return per-column thresholds of `clean_scores` that jointly meet `false_positive_rate`.

    Every column is cut at the same rank. The example that sets a threshold counts as rejected,
    which for one column gives the conformal bound: the ⌈(n + 1)(1 − α)⌉-th smallest score.
    """
    count, columns = clean_scores.shape
    allowed = _count_allowed_alarms(count, columns, false_positive_rate)
    descending = clean_scores.sort(0, descending=True).values
    # The first rank at which each example is above some column's threshold.
    negated = -descending.T.contiguous(), -clean_scores.T.contiguous()
    first_alarm = torch.searchsorted(*negated, right=True)
    rank = int(first_alarm.amin(0).sort().values[min(allowed, count - 1)]) - 1
    return descending[rank]


def require_calibration_size(
    detectors: Sequence[Detector], example_count: int, false_positive_rate: float
) -> None:
    """Raise if `example_count` is too small to calibrate `detectors` to `false_positive_rate`."""
    example_count = min(example_count, MAX_CALIBRATION_EXAMPLES)
    for group in _group_detectors(detectors):
        columns = sum(len(detector.threshold) for detector in group)
        _count_allowed_alarms(example_count, columns, false_positive_rate)


def calibrate_thresholds(
    detectors: Sequence[Detector],
    clean_scores: Sequence[Tensor],
    false_positive_rate: float,
    bounds: Bounds,
) -> None:
    """Calibrate `detectors` to `false_positive_rate`, given `clean_scores` and input `bounds`."""
    low, high = float(torch.as_tensor(bounds[0]).min()), float(torch.as_tensor(bounds[1]).max())
    margin = RANGE_MARGIN * (high - low)
    for detector, scores in zip(detectors, clean_scores, strict=True):
        if not scores.isfinite().all():
            raise CasemateError(
                f"The scores of {type(detector).__name__} on clean data are not finite, so it "
                "cannot be calibrated; check the data and the model's outputs."
            )
        spread = scores.std(0).nan_to_num()
        detector.clean_scores, detector.spread = scores, spread.where(spread > 0, 1)
        detector.input_range = scores.new_tensor([low - margin, high + margin])
    for group in _group_detectors(detectors):
        joined = torch.cat([detector.clean_scores for detector in group], 1)
        widths = [detector.clean_scores.shape[1] for detector in group]
        thresholds = compute_joint_thresholds(joined, false_positive_rate).split(widths)
        for detector, threshold in zip(group, thresholds, strict=True):
            detector.threshold = threshold.clone()


def _group_detectors(detectors: Sequence[Detector]) -> list[list[Detector]]:
    """Group by false-positive budget: rejecting detectors share one, and others get one each."""
    rejecting = [detector for detector in detectors if detector.refuses]
    return list(filter(None, [rejecting, *([d] for d in detectors if not d.refuses)]))


def _count_allowed_alarms(example_count: int, score_count: int, false_positive_rate: float) -> int:
    allowed = math.floor(false_positive_rate * (example_count + 1) + 1e-9) - score_count
    if allowed >= 0:
        return allowed
    needed = math.ceil(score_count / false_positive_rate) - 1 if false_positive_rate else math.inf
    remedy = f"give at least {needed}, or " if needed <= MAX_CALIBRATION_EXAMPLES else ""
    raise CasemateError(
        f"{example_count} clean examples are too few to calibrate to a false-positive rate of "
        f"{false_positive_rate:.2%}; {remedy}raise false_alarms."
    )
