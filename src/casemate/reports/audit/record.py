"""The layout of report.json and report-examples.json. None stands for a non-finite number.

Some classes repeat types of `evaluation` and `engine`, so that those can change and files cannot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from casemate.engine.history import Event
from casemate.evaluation.measurements.landscape_result import LossLandscape
from casemate.evaluation.result import CurvePoint, Finding
from casemate.reports.findings import has_no_critical_finding
from casemate.reports.proportion import Proportion
from casemate.reports.rendering.audio_previews import AudioPreview


@dataclass(frozen=True)
class ImagePreview:
    """PNG files in base64. `difference` is mid-grey plus `gain` times the change."""

    clean: str
    attacked: str
    difference: str
    gain: float


@dataclass(frozen=True)
class ValueChange:
    """One value of an input, before and after the attack."""

    position: list[int]
    clean: float | None
    attacked: float | None


@dataclass(frozen=True)
class CellChange:
    """One column of a table's row, before and after the attack, formatted as in its file."""

    column: str
    clean: str
    attacked: str


@dataclass(frozen=True)
class TextPreview:
    """An excerpt of a text, before and after the attack."""

    clean: str
    attacked: str


@dataclass(frozen=True)
class ExamplePreview:
    """One example, clean and attacked. `more_cells` counts the changes omitted from `cells`."""

    row: int
    pictures: ImagePreview | None = None
    texts: TextPreview | None = None
    changes: list[ValueChange] = field(default_factory=list)
    clips: AudioPreview | None = None
    cells: list[CellChange] = field(default_factory=list)
    more_cells: int = 0


@dataclass(frozen=True)
class ExamplesRecord:
    """The layout of report-examples.json."""

    exhibits: list[ExamplePreview]


@dataclass(frozen=True)
class ThreatRecord:
    """The audited threat. `eps` is None for a threat that has no single epsilon."""

    name: str
    description: str
    eps: float | None
    knowledge: str


@dataclass(frozen=True)
class InputRecord:
    """The inputs' kind, shape (for images: channels, height, width) and any sample `rate`."""

    kind: Literal["image", "array", "text"]
    shape: list[int]
    rate: int | None = None


@dataclass(frozen=True)
class AttackStageRecord:
    """The number of examples that one stage attacked, and that it was the first to break."""

    name: str
    attacked: int
    broken: int


@dataclass(frozen=True)
class SearchRecord:
    """The settings and the cost of an audit's search."""

    attack: str
    effort: str
    seed: int
    device: str
    precision: str
    seconds: float
    forward_passes: int
    backward_passes: int
    stages: list[AttackStageRecord]


@dataclass(frozen=True)
class ExampleColumns:
    """Columns with a row for each audited example. See `AuditResult` for their meaning."""

    label: list[int]
    predicted: list[int]
    correct: list[bool]
    attacked_prediction: list[int]
    robust: list[bool]
    distance: list[float | None] | None
    name: list[str] | None
    naive: list[bool] | None = None
    clean_hits: list[int] | None = None
    attacked_hits: list[int] | None = None
    refused: list[bool] | None = None
    attacked_refused: list[bool] | None = None
    untested: list[bool] | None = None


@dataclass(frozen=True)
class RejectionCounts:
    """The numbers of clean inputs and of non-adaptive attacks that one detector rejects."""

    detector: str
    clean: int
    unaware: int


@dataclass(frozen=True)
class RocRecord:
    """The fraction of `examples` attacks that are stopped, at each false-positive rate."""

    false_alarms: list[float]
    stopped: list[float]
    area: float
    examples: int


@dataclass(frozen=True)
class DetectionRecord:
    """The detectors' results. The last three fields are None if most clean inputs are rejected.

    Attributes:
        chosen: The false-positive rate that the thresholds were calibrated for.
        false_alarms: The measured false-positive rate.
        fooled: The number of correct predictions that the non-adaptive attack changed.
        unbeaten: The examples with no misclassified and accepted input, which papers report.
    """

    chosen: float
    calibrated_on: int
    false_alarms: Proportion
    fooled: int
    refusals: list[RejectionCounts]
    unbeaten: Proportion | None
    unaware: RocRecord | None
    adaptive: RocRecord | None


@dataclass(frozen=True)
class BaselineRecord:
    """The headline accuracies of another audit, shown beside this one."""

    name: str
    threat: ThreatRecord
    attack: str
    effort: str
    reliable: bool
    clean: Proportion
    robust: Proportion


@dataclass(frozen=True)
class TrainingEpoch:
    """The mean losses and the validation metrics of one epoch."""

    number: int
    seconds: float
    losses: dict[str, float | None]
    metrics: dict[str, float | None]


@dataclass(frozen=True)
class TrainingRecord:
    """The history of the run that trained the audited model."""

    method: str
    addons: list[str]
    examples: int
    precision: str
    best_epoch: int
    epochs: list[TrainingEpoch]
    events: list[Event]


@dataclass(frozen=True)
class AuditRecord:
    """The layout of report.json. `redundancy` is the design effect of duplicate examples."""

    title: str
    created: str
    versions: dict[str, str]
    threat: ThreatRecord
    inputs: InputRecord
    search: SearchRecord
    findings: list[Finding]
    curve: list[CurvePoint]
    baselines: list[BaselineRecord]
    training: TrainingRecord | None
    classes: int
    class_names: list[str] | None
    examples: ExampleColumns
    exhibits: list[ExamplePreview]
    draws: int | None = None
    left_out: int = 0
    left_out_correct: int = 0
    detection: DetectionRecord | None = None
    landscape: LossLandscape | None = None
    redundancy: float = 1.0

    @property
    def correct_probabilities(self) -> list[Sequence[float]]:
        """Each example's probability of being correct: clean, and under attack (0 if untested)."""
        columns, draws = self.examples, self.draws
        clean: Sequence[float] = columns.correct
        robust: Sequence[float] = columns.robust
        if draws and columns.clean_hits and columns.attacked_hits:
            clean = [hits / draws for hits in columns.clean_hits]
            robust = [hits / draws for hits in columns.attacked_hits]
        if columns.untested:
            pairs = zip(robust, columns.untested, strict=True)
            robust = [0 if is_untested else probability for probability, is_untested in pairs]
        return [clean, robust]

    @property
    def clean(self) -> Proportion:
        return self.compute_proportion(self.correct_probabilities[0])

    @property
    def robust(self) -> Proportion:
        return self.compute_tested_proportion(self.correct_probabilities[1])

    @property
    def reliable(self) -> bool:
        return has_no_critical_finding(self.findings)

    def compute_proportion(self, probabilities: Sequence[float]) -> Proportion:
        return Proportion.from_probabilities(probabilities, self.redundancy)

    def compute_tested_proportion(
        self, probabilities: Sequence[float], indices: Sequence[int] | None = None
    ) -> Proportion:
        """Average `probabilities` over the tested examples at `indices`; 0 if none is tested."""
        indices = range(len(probabilities)) if indices is None else indices
        untested = self.examples.untested
        tested = [probabilities[index] for index in indices if not (untested and untested[index])]
        return self.compute_proportion(tested or [0] * len(indices))

    def get_class_name(self, label: int) -> str:
        if self.class_names and 0 <= label < len(self.class_names):
            return self.class_names[label]
        return f"class {label}"

    def get_example_name(self, index: int) -> str:
        return self.examples.name[index] if self.examples.name else f"example {index}"

    def as_baseline(self, name: str) -> BaselineRecord:
        settings = self.threat, self.search.attack, self.search.effort
        return BaselineRecord(name, *settings, self.reliable, self.clean, self.robust)
