"""Validates speech.json, and splits recordings and transcripts into the examples file."""

from dataclasses import replace
from typing import Any

from casemate.reports.serialisation import InputSplit, RecordFormat, require_valid
from casemate.reports.speech.record import (
    ClipInputs,
    SpeechExamplesRecord,
    SpeechRecord,
    UtteranceResult,
)


def _compute_headline(record: SpeechRecord) -> dict[str, Any]:
    return {name: getattr(record, name) for name in ("clean_wer", "attacked_wer", "target_reached")}


def _validate_record(record: SpeechRecord) -> None:
    require_valid(len(record.clips) > 0, "it has no recordings")
    for clip in record.clips:
        word_count = clip.count_words()
        require_valid(word_count > 0, "a recording has no transcript")
        for version in filter(None, (clip.clean, clip.attacked, clip.adaptive)):
            text, errors = version.text, version.errors
            require_valid((text is None) != record.has_transcripts, "a transcript is missing")
            is_consistent = errors >= 0
            if text is not None:
                length = len(text.split())
                reached = None if record.target is None else text == record.target
                is_possible = abs(word_count - length) <= errors <= max(word_count, length)
                is_consistent = is_possible and version.reached == reached
            require_valid(is_consistent, "a transcript and its figures differ")
            is_valid = version.refused <= (version.score is not None) == bool(record.detector)
            require_valid(is_valid, "a score is inconsistent with the detector")


def _extract_inputs(clip: UtteranceResult) -> ClipInputs:
    adaptive = clip.adaptive.text if clip.adaptive else None
    return ClipInputs(clip.said, clip.clean.text, clip.attacked.text, adaptive, clip.played)


def _replace_inputs(clip: UtteranceResult, inputs: ClipInputs) -> UtteranceResult:
    return replace(
        clip,
        said=inputs.said,
        clean=replace(clip.clean, text=inputs.clean),
        attacked=replace(clip.attacked, text=inputs.attacked),
        adaptive=clip.adaptive and replace(clip.adaptive, text=inputs.adaptive),
        played=inputs.played,
        word_count=clip.count_words() if inputs.said is None else None,
    )


def _split_inputs(record: SpeechRecord) -> tuple[SpeechRecord, SpeechExamplesRecord | None]:
    inputs = list(map(_extract_inputs, record.clips))
    no_inputs = SpeechExamplesRecord([ClipInputs(None, None, None, None, None)] * len(inputs))
    public_record = _merge_inputs(record, no_inputs)
    return public_record, SpeechExamplesRecord(inputs) if record.has_transcripts else None


def _merge_inputs(record: SpeechRecord, inputs: SpeechExamplesRecord) -> SpeechRecord:
    require_valid(len(inputs.clips) == len(record.clips), f"clips is not {len(record.clips)} long")
    return replace(record, clips=list(map(_replace_inputs, record.clips, inputs.clips)))


FORMAT = RecordFormat(
    "speech",
    SpeechRecord,
    _validate_record,
    _compute_headline,
    lambda record: {"robust_accuracy": record.robust_accuracy, "reliable": record.reliable},
    version=2,
    inputs=InputSplit(SpeechExamplesRecord, _split_inputs, _merge_inputs),
)
