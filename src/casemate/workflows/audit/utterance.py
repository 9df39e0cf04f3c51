"""The attack on one recording, which `audit_speech` passes to the audit loop."""

import math
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor, nn

from casemate.attacks.audio.transcript_goals import count_required_frames
from casemate.attacks.audio.waveform import CwAudio, project_to_16_bits
from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal
from casemate.attacks.problem import Problem
from casemate.attacks.verification import AttackResult, generate_candidates, verify_candidates
from casemate.data.audio.transcripts import count_word_errors
from casemate.data.audio.waveforms import encode_wav, to_16_bits
from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.defenses.detectors.audio.temporal_dependency import (
    EvadeTemporalDependency,
    PrefixRecogniser,
    TemporalDependency,
)
from casemate.errors import CasemateError, summarise_error
from casemate.evaluation.attack_state import ProgressCallback
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.diagnostics.speech import check_speech_attack
from casemate.evaluation.result_store import Columns, GroupResult
from casemate.models.execution.modules import get_weight_dtype
from casemate.models.speech import CtcClassifier, Recogniser
from casemate.reports.rendering.audio_previews import AudioPreview, build_audio_preview
from casemate.reports.speech.record import Transcription, UtteranceResult
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import Randomness, derive_seed, fork_global_rng
from casemate.tasks.speech import SpeechRecognition
from casemate.threats import Threat
from casemate.threats.balls import Ball
from casemate.threats.snr import compute_snr_db

PREVIEW_COUNT = 6


@dataclass(frozen=True)
class UtteranceAttack:
    """Attacks one of `clips` at a time, as padding changes the output of most recognisers."""

    recogniser: Recogniser
    detector: TemporalDependency | None
    clips: Examples
    task: SpeechRecognition
    threat: Threat
    attack: Attack
    device: torch.device
    fast_path: FastPath
    seed: int
    writes_files: bool

    def load_clip(self, index: int) -> Batch:
        """Load recording `index`, rounded to 16 bits and without padding."""
        indices = torch.tensor([index])
        batch = self.clips.take(indices)
        assert batch.lengths is not None
        return Batch.of(to_16_bits(batch.x[:, : int(batch.lengths)]), indices).to(self.device)

    def validate_clip(self, index: int, path: Path) -> None:
        """Raise `CasemateError` if recording `index`, from `path`, cannot be attacked."""
        try:
            frame_count = self._compute_outputs(self.load_clip(index).x).shape[-2]
        except RuntimeError as error:
            raise CasemateError(
                f"The model fails on {path} ({summarise_error(error)}); remove the recording if "
                "it is very short."
            ) from error
        text = self.task.target or self.task.transcripts[index]
        tokens = self.task.alphabet.encode(text)
        if not tokens or frame_count < count_required_frames(tokens):
            raise CasemateError(
                f"The model cannot write {text!r:.60} in the {frame_count} frames of {path}; "
                "give a text in its alphabet that is short enough for the recording."
            )

    def run(self, indices: Tensor, diagnostics: Diagnostics, _: ProgressCallback) -> GroupResult:
        """Attack the one recording in `indices`, and adaptively if the detector rejects that."""
        index, rate = int(indices), self.recogniser.rate
        batch = self.load_clip(index)
        goal, files = self.task.build_goal(batch), {}

        def transcribe(version: str, x: Tensor, gradient_count: int) -> Transcription:
            file = f"{index:06d}-{version}.wav" if self.writes_files else None
            if file:
                files[file] = encode_wav(x[0], rate)
            return self._transcribe_waveform(batch, x, gradient_count, file)

        clean = transcribe("clean", batch.x, 0)
        problems = self._build_problems(self.recogniser, batch, goal)
        x, gradient_count = self._search_waveform(problems)
        attacked = transcribe("attacked", x, gradient_count)
        with fork_global_rng(derive_seed(self.seed, "diagnostics", index), self.device):
            check_speech_attack(self.task, self.attack, problems, x, diagnostics)
        result = UtteranceResult("", self.task.transcripts[index], clean, attacked, None)
        if self.detector and attacked.refused:
            evasion = EvadeTemporalDependency(goal, self.detector)
            problems = self._build_problems(self._deployed_model, batch, evasion)
            adapted, gradient_count = self._search_waveform(problems, start=x)
            result = replace(result, adaptive=transcribe("adaptive", adapted, gradient_count))
            x = adapted if result.previewed is result.adaptive else x
        if index < PREVIEW_COUNT:
            result = replace(result, played=build_audio_preview(batch.x, x, rate))
        return GroupResult({"utterances": [asdict(result)]}, diagnostics, files=files)

    @property
    def _deployed_model(self) -> nn.Module:
        detector = self.detector
        return PrefixRecogniser(self.recogniser, detector) if detector else self.recogniser

    @torch.no_grad()
    def _compute_outputs(self, x: Tensor) -> Tensor:
        return self._deployed_model(x.to(get_weight_dtype(self.recogniser), copy=True))

    def _build_problems(self, module: nn.Module, batch: Batch, goal: Goal) -> list[Problem]:
        model = CtcClassifier(module, batch).replace(fast_path=self.fast_path)
        random = Randomness(derive_seed(self.seed, int(batch.targets)), self.device)
        return [Problem(model, each.around(batch), goal, random) for each in self.threat.members]

    def _search_waveform(
        self, problems: list[Problem], start: Tensor | None = None
    ) -> tuple[Tensor, int]:
        """Return the worst allowed 16-bit waveform found, and the number of gradients used."""
        results = []
        for problem in problems:
            if start is not None and isinstance(self.attack, CwAudio):
                point = self.attack.refine_points(problem, start)
            else:
                point = generate_candidates(self.attack, problem)
            point = project_to_16_bits(problem.region_as(Ball), point)
            results.append(verify_candidates(problem, point))
        worst = reduce(AttackResult.merge_worst_case, results)
        return torch.as_tensor(worst.inputs), problems[0].model.passes.backward

    def _transcribe_waveform(
        self, clean: Batch, x: Tensor, gradient_count: int, file: str | None
    ) -> Transcription:
        task, detector, outputs = self.task, self.detector, self._compute_outputs(x)
        (text,) = task.decode_outputs(outputs[:, 0] if detector else outputs)
        score = detector.score_clips(task.alphabet, outputs)[0] if detector else None
        snr = float(compute_snr_db(clean.x, x))
        return Transcription(
            text=text,
            errors=count_word_errors(task.transcripts[int(clean.targets)], text),
            reached=None if task.target is None else text == task.target,
            snr=snr if math.isfinite(snr) else None,
            score=score,
            refused=bool(detector and score and score > detector.threshold),
            gradients=gradient_count,
            file=file,
        )


def parse_utterances(columns: Columns) -> list[UtteranceResult]:
    """Convert the `columns` of `UtteranceAttack.run` to results, whose `source` is empty."""
    results = []
    for row in columns["utterances"]:
        keys = ("clean", "attacked", "adaptive")
        versions = {key: Transcription(**row[key]) for key in keys if row[key]}
        played = row["played"] and AudioPreview(**row["played"])
        results.append(UtteranceResult(**row | versions | {"played": played}))
    return results
