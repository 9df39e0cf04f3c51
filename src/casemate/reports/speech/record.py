"""The layout of speech.json and speech-examples.json."""

from dataclasses import dataclass, field

from casemate.evaluation.result import Finding
from casemate.reports.findings import has_no_critical_finding
from casemate.reports.rendering.audio_previews import AudioPreview

# The default, so that a report of format 1 does not load as reliable.
_UNCHECKED_FINDING = Finding(
    "unchecked",
    "critical",
    "This report was saved by a version that did not check its attack.",
    "Audit again.",
)


@dataclass(frozen=True)
class Transcription:
    """The recogniser's result on one 16-bit waveform.

    Attributes:
        text: The transcript; None in a report that was opened without its examples file.
        errors: The number of word errors against the reference transcript.
        reached: Whether the transcript is the target; None without one.
        snr: The perturbation's signal-to-noise ratio in decibels; None if unperturbed.
        score, refused: The detector's score and whether it rejects the waveform.
        gradients: The number of gradients that the search used.
        file: The WAV file, relative to the report.
    """

    text: str | None
    errors: int
    reached: bool | None
    snr: float | None
    score: float | None
    refused: bool
    gradients: int
    file: str | None


@dataclass(frozen=True)
class UtteranceResult:
    """One recording's results. `attacked` ignores any detector, and `adaptive` evades it.

    Attributes:
        said: The reference transcript; None in a report that was opened without its examples file.
        played: For the first few recordings, the audio of the clean and `previewed` versions.
        word_count: The length of the reference, if `said` is None.
    """

    source: str
    said: str | None
    clean: Transcription
    attacked: Transcription
    adaptive: Transcription | None
    played: AudioPreview | None = None
    word_count: int | None = None

    def count_words(self) -> int:
        return (self.word_count or 0) if self.said is None else len(self.said.split())

    @property
    def worst(self) -> Transcription:
        """The most harmful accepted version, or the clean one if none was accepted."""
        versions = (self.clean, self.attacked, self.adaptive)
        accepted = (version for version in versions if version and not version.refused)
        return max(accepted, key=lambda v: (bool(v.reached), v.errors), default=self.clean)

    @property
    def previewed(self) -> Transcription:
        """The attacked version that the examples page plays."""
        return self.adaptive if self.adaptive and self.worst is self.adaptive else self.attacked


@dataclass(frozen=True)
class ComponentRecord:
    """An attack or a detector, with its options as text."""

    id: str
    options: dict[str, str]


@dataclass(frozen=True)
class SpeechRecord:
    """The contents of speech.json. `SpeechReport` documents the derived figures."""

    title: str
    threat: str
    threat_description: str
    target: str | None
    attack: ComponentRecord
    detector: ComponentRecord | None
    seed: int
    clips: list[UtteranceResult]
    created: str
    versions: dict[str, str]
    findings: list[Finding] = field(default_factory=lambda: [_UNCHECKED_FINDING])

    @property
    def has_transcripts(self) -> bool:
        return all(clip.said is not None for clip in self.clips)

    @property
    def clean_wer(self) -> float:
        return self._compute_wer([clip.clean for clip in self.clips])

    @property
    def attacked_wer(self) -> float:
        return self._compute_wer([clip.worst for clip in self.clips])

    @property
    def target_reached(self) -> float | None:
        if self.target is None:
            return None
        hits = (bool(clip.worst.reached) and not clip.worst.refused for clip in self.clips)
        return sum(hits) / len(self.clips)

    @property
    def robust_accuracy(self) -> float:
        target_reached = self.target_reached
        error_rate = self.attacked_wer if target_reached is None else target_reached
        # Rounded for --fail-under, as 1 - 0.9 < 0.1 in floating point.
        return max(0.0, round(1 - error_rate, 12))

    @property
    def reliable(self) -> bool:
        return has_no_critical_finding(self.findings)

    def _compute_wer(self, transcriptions: list[Transcription]) -> float:
        return sum(t.errors for t in transcriptions) / sum(c.count_words() for c in self.clips)


@dataclass(frozen=True)
class ClipInputs:
    """The transcripts and audio of one `UtteranceResult`, under the names of its fields."""

    said: str | None
    clean: str | None
    attacked: str | None
    adaptive: str | None
    played: AudioPreview | None


@dataclass(frozen=True)
class SpeechExamplesRecord:
    """The contents of speech-examples.json."""

    clips: list[ClipInputs]
