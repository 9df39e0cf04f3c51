"""The result types of an audit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from torch import Tensor

from casemate.attacks.base import Knowledge
from casemate.data.batch import Inputs
from casemate.evaluation.measurements.landscape_result import LossLandscape
from casemate.threats.base import Threat

Severity = Literal["info", "warning", "critical"]

# Detectors that reject more than this fraction of the clean inputs are not a working defence.
MAX_REJECTED_FRACTION = 0.5


@dataclass(frozen=True)
class Finding:
    """A diagnostic `message` and its remedy, `cure`. A critical one makes the result unreliable."""

    id: str
    severity: Severity
    message: str
    cure: str = ""


@dataclass
class AttackStageStats:
    """How many examples one search stage attacked, and how many it was first to break."""

    name: str
    attacked: int = 0
    broken: int = 0


@dataclass(frozen=True)
class CurvePoint:
    """Robust accuracy at `factor` times the threat's epsilon, over `examples` examples."""

    factor: float
    threat: str
    accuracy: float
    examples: int


@dataclass(frozen=True)
class RocResult:
    """(False-positive rate, fraction of attacks stopped) `points`, over `examples` attacks."""

    points: list[tuple[float, float]]
    area: float
    examples: int


@dataclass(frozen=True)
class DetectionResult:
    """The results of a pipeline's detectors. For a random model, fractions are over draws.

    Attributes:
        chosen: The false-positive rate that the thresholds were calibrated for.
        calibrated_on: The number of clean calibration examples.
        refused: For each example, the fraction of times that the clean input is rejected.
        attacked_refused: Whether the worst input found for it is rejected.
        evaded: The fraction of times that the clean or worst input is misclassified and accepted.
        fooled: Whether the classifier is correct when clean, and wrong under the unaware attack.
        clean_refusals, unaware_refusals: For each detector, how many it rejects of the clean
            inputs, and of the unaware attacker's for the `fooled` examples.
    """

    chosen: float
    calibrated_on: int
    refused: Tensor
    attacked_refused: Tensor
    evaded: Tensor
    fooled: Tensor
    clean_refusals: dict[str, int]
    unaware_refusals: dict[str, int]
    unaware: RocResult | None = None
    adaptive: RocResult | None = None

    @property
    def has_excess_rejections(self) -> bool:
        return float(self.refused.mean()) > MAX_REJECTED_FRACTION


@dataclass(frozen=True)
class ExampleResults:
    """Per-example tensors. `AuditResult` and `DetectionResult` describe the other fields.

    Attributes:
        clean_levels, unaware_levels: The detectors' levels on the clean input, and on that of the
            attack that ignores them.
        worst_levels: The levels on the worst input found; infinite unless it is misclassified.
    """

    predicted: Tensor
    correct: Tensor
    attacked_prediction: Tensor
    robust: Tensor
    distances: Tensor | None = None
    naive: Tensor | None = None
    clean_hits: Tensor | None = None
    attacked_hits: Tensor | None = None
    evaded: Tensor | None = None
    refused: Tensor | None = None
    attacked_refused: Tensor | None = None
    fooled: Tensor | None = None
    clean_levels: Tensor | None = None
    unaware_levels: Tensor | None = None
    worst_levels: Tensor | None = None

    @classmethod
    def from_columns(cls, columns: dict[str, Any]) -> Self:
        return cls(**{name: column for name, column in columns.items() if name != "adversarial"})

    def list_columns(self) -> dict[str, Tensor]:
        return {name: column.cpu() for name, column in vars(self).items() if column is not None}


@dataclass(frozen=True)
class AuditResult:
    """The result of an audit. Tensors are on the CPU, with one row per audited example.

    Attributes:
        predicted: The predicted class of the clean input.
        correct: Whether that is the label, with no tie, and no detector rejects the input.
        attacked_prediction: The predicted class of the worst input found.
        robust: Correct, and not broken by any input found.
        adversarial: The worst input found; a tensor mapped from disk when large.
        distances: The smallest perturbation found that fools the model: 0 for a clean error and
            infinity where none was found. None unless requested.
        naive: Whether each example survived PGD that ignores the defence, or the whole audit if
            that ignores the detectors; None if not run.
        draws: For a random model, how many scored each example. `correct` and `robust` are then
            by vote, and `clean_hits` and `attacked_hits` count the draws that were correct.
        attack: "search" for the default search, or the id of the chosen attack.
        precision: A description of the search's numeric precision.
        landscape: The loss around a few examples, where plots of it would not mislead.
        left_out: How many examples of the data the threat does not apply to. They have no rows.
        untested: Robust only because the threat allows no change; None if no example is.
        to_given_units: Converts `adversarial` from the threat's units to those of the data.
    """

    threat: Threat
    labels: Tensor
    predicted: Tensor
    correct: Tensor
    attacked_prediction: Tensor
    robust: Tensor
    adversarial: Inputs
    classes: int
    attack: str
    effort: str
    knowledge: Knowledge
    seed: int
    device: str
    precision: str
    seconds: float
    forward_passes: int
    backward_passes: int
    findings: list[Finding] = field(default_factory=list)
    stages: list[AttackStageStats] = field(default_factory=list)
    curve: list[CurvePoint] = field(default_factory=list)
    distances: Tensor | None = None
    naive: Tensor | None = None
    draws: int | None = None
    clean_hits: Tensor | None = None
    attacked_hits: Tensor | None = None
    detection: DetectionResult | None = None
    landscape: LossLandscape | None = None
    left_out: int = 0
    left_out_correct: int = 0
    untested: Tensor | None = None
    to_given_units: Callable[[Tensor], Tensor] | None = None
