"""`audit_speech`: attacks a speech recogniser, and scores its transcripts."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from casemate.attacks.base import Attack
from casemate.data.audio.reading import AudioSchema, read_clips
from casemate.data.audio.transcripts import (
    Utterance,
    has_transcripts,
    normalise_transcript,
    read_utterances,
)
from casemate.defenses.detectors.audio.temporal_dependency import TemporalDependency
from casemate.errors import CasemateError, require_count, require_seed
from casemate.evaluation.diagnostics.findings import check_knowledge, downgrade_if_all_broken
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.diagnostics.speech import DEFAULT_ATTACK, check_clean_transcripts
from casemate.evaluation.runner import AuditRunner
from casemate.models.execution.modules import get_weight_device
from casemate.models.execution.state import freeze_module, reset_autograd_modes
from casemate.models.inspection.identity import identify_model
from casemate.models.speech import CtcClassifier, Recogniser, is_recogniser, load_recogniser
from casemate.registry import build_component, get_registered_id
from casemate.reports.display_names import format_title, strip_common_directory
from casemate.reports.serialisation import get_timestamp, get_versions
from casemate.reports.speech import SpeechReport
from casemate.reports.speech.record import ComponentRecord, SpeechRecord, UtteranceResult
from casemate.runs.record import serialise_option
from casemate.runtime.device import FastPath, has_fast_bf16, select_device
from casemate.runtime.hashing import hash_value
from casemate.runtime.output_directory import Identity
from casemate.runtime.randomness import derive_seed, fork_global_rng
from casemate.runtime.ranks import Ranks
from casemate.tasks.speech import SpeechRecognition
from casemate.threats import L2, Linf, Threat, as_threat
from casemate.threats.snr import Snr
from casemate.version import __version__
from casemate.workflows.audit.job_directory import open_audit_directory
from casemate.workflows.audit.utterance import UtteranceAttack, parse_utterances
from casemate.workflows.inputs.job_identity import hash_examples

_REPORT_OUTPUT = SpeechReport.get_output_kind()
SPEECH_OUTPUT = replace(
    _REPORT_OUTPUT, files=(*_REPORT_OUTPUT.files, f"{'[0-9]' * 6}-*.wav"), is_exclusive=True
)


def is_speech_job(model: object, data: object) -> bool:
    """Return whether `data` has transcripts, or else (a hub lookup) `model` is a recogniser."""
    return has_transcripts(data) or is_recogniser(model)


def audit_speech(
    model: Recogniser | str,
    data: Any,
    threat: Threat | str = "snr:30",
    *,
    target: str | None = None,
    attack: str | Attack | type[Attack] | None = None,
    detect: Any = (),
    limit: int | None = None,
    device: str | None = None,
    bf16: bool = True,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    shard: bool = True,
) -> SpeechReport:
    """Measure a recogniser's word errors under attack, or make it write a chosen phrase.

    Args:
        model: A CTC model such as hf:facebook/wav2vec2-base-960h, a Recogniser, or
            file.py:function for a function without arguments that returns one.
        data: A directory of recordings with a transcripts.tsv, or (path, text) pairs.
        threat: The threat model, such as snr:30.
        target: The phrase that the model must write. Without one, the attack causes word errors.
        attack: By default cw-audio, which stops at a recording's first success.
        detect: temporal-dependency, to attack both ignoring the detector and adaptively.
        limit: Attack at most this many recordings, evenly spaced through the list.
        device: Where to run; by default where the model is, or the fastest device for a name.
        bf16: Search in bf16 where that is fast. Every transcript is made in full precision.
        seed: The same seed gives the same result.
        out: A new or empty directory for the WAV files, speech.json, speech.html and
            speech-examples.html. The same call resumes from it.
        shard: Divide the recordings among several processes. All must then make this call, and
            get the same report. Turn it off to audit in one process alone.
    """
    ranks = Ranks.from_environment() if shard else Ranks()
    with ranks.propagate_errors():
        require_seed(seed)
        search: Attack = DEFAULT_ATTACK if attack is None else build_component("attack", attack)
        detector, utterances = _build_detector(detect), _limit_utterances(data, limit)
        threat = _apply_audio_bounds(as_threat(threat))
        recogniser, torch_device = _load_on_device(model, device)
        paths = [utterance.path for utterance in utterances]
        clips = read_clips(paths, AudioSchema(recogniser.rate))
        transcripts = tuple(utterance.text for utterance in utterances)
        job = UtteranceAttack(
            recogniser,
            detector,
            clips,
            SpeechRecognition(recogniser.alphabet, transcripts, _parse_target(target, recogniser)),
            threat.resolve_for_data(clips),
            search,
            torch_device,
            FastPath(bf16=bf16 and has_fast_bf16(torch_device)),
            seed,
            writes_files=out is not None,
        )
        title = format_title(model if isinstance(model, str) else "A recogniser", data)
        with (
            reset_autograd_modes(torch_device),
            fork_global_rng(derive_seed(seed, "speech"), torch_device),
            freeze_module(recogniser),
        ):
            # Fail now, and not hours into the run.
            for index, path in enumerate(paths):
                job.validate_clip(index, path)
            identify = partial(_identify_job, job)
            with open_audit_directory(out, SPEECH_OUTPUT, ranks, identify) as directory:
                groups = list(torch.arange(len(clips)).split(1))
                runner = AuditRunner(groups, parse_utterances, ranks, directory)
                results = runner.run(job.run, "Attacking recordings")
                build = partial(_build_record, job, title, paths, results, runner.store.diagnostics)
                report = SpeechReport(ranks.run_on_main(build))
                if directory:
                    report.write_job_files(directory.path, ranks)
    return report


def _identify_job(job: UtteranceAttack) -> Identity:
    sample, task = job.load_clip(0), job.task
    return {
        "Casemate version": __version__,
        "data": hash_value([hash_examples(job.clips), task.transcripts, job.recogniser.rate]),
        "threat": hash_value(job.threat),
        "options": hash_value([job.detector, job.attack, job.seed, task]),
    } | identify_model(CtcClassifier(job.recogniser, sample), sample)


def _build_record(
    job: UtteranceAttack,
    title: str,
    paths: list[Path],
    results: list[UtteranceResult],
    diagnostics: Diagnostics,
) -> SpeechRecord:
    sources = strip_common_directory(list(map(str, paths)))
    record = SpeechRecord(
        title=title,
        threat=str(job.threat),
        threat_description=job.threat.describe(),
        target=job.task.target,
        attack=_record_component(job.attack),
        detector=_record_component(job.detector) if job.detector else None,
        seed=int(job.seed),
        clips=[replace(each, source=name) for each, name in zip(results, sources, strict=True)],
        created=get_timestamp(),
        versions=get_versions(),
    )
    rejected_fraction = sum(result.clean.refused for result in results) / len(results)
    findings = [
        *downgrade_if_all_broken(diagnostics.list_findings(), record.robust_accuracy == 0),
        *check_clean_transcripts(record.clean_wer, rejected_fraction),
        *check_knowledge(job.attack.knowledge),
    ]
    return replace(record, findings=list(findings))


def _limit_utterances(data: Any, limit: int | None) -> list[Utterance]:
    utterances = read_utterances(data)
    if limit is None:
        return utterances
    require_count("limit", limit)
    count = min(limit, len(utterances))
    return [utterances[index * len(utterances) // count] for index in range(count)]


def _load_on_device(model: Recogniser | str, name: str | None) -> tuple[Recogniser, torch.device]:
    """Load `model` on the device `name`. The caller's own module is copied, never moved."""
    recogniser = load_recogniser(model)
    original_device = get_weight_device(recogniser)
    device = select_device(original_device if name is None and recogniser is model else name)
    if device != original_device:
        recogniser = (copy.deepcopy(recogniser) if recogniser is model else recogniser).to(device)
    return recogniser, device


def _apply_audio_bounds(threat: Threat) -> Threat:
    """Replace the image bounds of norm balls, under which negative samples cannot change."""
    members = []
    for member in threat.members:
        if not isinstance(member, Snr | Linf | L2):
            raise CasemateError(f"The threat {member} is not for speech; give snr, linf or l2.")
        members.append(replace(member, bounds=(-1.0, 1.0)))
    return reduce(or_, members)


def _build_detector(detect: Any) -> TemporalDependency | None:
    specs = detect if isinstance(detect, Sequence) and not isinstance(detect, str) else [detect]
    built: list[Any] = [build_component("detector", spec) for spec in specs if spec is not None]
    if len(built) > 1 or not all(isinstance(each, TemporalDependency) for each in built):
        raise CasemateError("A recogniser takes one detector, temporal-dependency; give only that.")
    return built[0] if built else None


def _parse_target(target: str | None, recogniser: Recogniser) -> str | None:
    if target is None:
        return None
    if not isinstance(target, str) or not normalise_transcript(target):
        raise CasemateError(f"target must be a phrase such as 'open the door', got {target!r}.")
    if unknown := recogniser.alphabet.find_unknown_characters(normalise_transcript(target)):
        raise CasemateError(
            f"The model cannot write {unknown[0]!r}; spell the target in its own alphabet."
        )
    return normalise_transcript(target)


def _record_component(component: Attack | TemporalDependency) -> ComponentRecord:
    options = serialise_option(component)
    items = options.items() if isinstance(options, dict) else ()
    texts = {name: str(value) for name, value in items if name != "id"}
    return ComponentRecord(get_registered_id(component), texts)
