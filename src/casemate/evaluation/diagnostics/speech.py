"""Checks of the attack on a speech recogniser, and of its clean transcripts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from casemate.attacks.audio.waveform import CwAudio, project_to_16_bits
from casemate.attacks.base import Attack
from casemate.attacks.black_box.random_noise import RandomNoise
from casemate.attacks.problem import Problem
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.result import MAX_REJECTED_FRACTION, Finding
from casemate.tasks.speech import SpeechRecognition
from casemate.threats.balls import Ball

DEFAULT_ATTACK = CwAudio(tighten=False)
SHORT_ATTACK = CwAudio(steps=50, tighten=False)
NOISE_ATTACK = RandomNoise(samples=4)
MAX_CROSS_CHECKS = 8
# Another attack counts as stronger if it raises a recording's error rate by more than this.
MIN_ERROR_RATE_GAP = 0.25
MAX_CLEAN_WER = 0.5


def check_speech_attack(
    task: SpeechRecognition,
    attack: Attack,
    problems: list[Problem],
    waveform: Tensor,
    diagnostics: Diagnostics,
) -> None:
    """Check the `waveform` that `attack` found for one recording, unless it reaches the goal.

    Args:
        problems: The recording's problem under each member of the threat.
    """
    batch, model = problems[0].region.batch, problems[0].model
    outputs = model.scores(batch.with_inputs(waveform))
    error_rate = float(task.compute_error_rates(outputs, batch))
    if error_rate >= 1:
        return

    def is_stronger(other: Attack, problem: Problem) -> bool:
        point = project_to_16_bits(problem.region_as(Ball), generate_candidates(other, problem))
        scores = verify_candidates(problem, point).scores
        return float(task.compute_error_rates(scores, batch)) > error_rate + MIN_ERROR_RATE_GAP

    if attack.knowledge == "white-box":
        gradients = (p.slope(p.region.sample(p.random)).gradient for p in problems)
        is_zero = not any(gradient.any() for gradient in gradients)
        diagnostics.record_count("unavailable-gradients", int(is_zero), 1)
        # A speech attack has no BPDA, so it misses whatever passes through such a step.
        with torch.no_grad():
            trace = model.run_traced(batch)[1].trace
        is_partial = bool(trace.discontinuities or trace.graph_cuts) or _is_saturated(outputs)
        diagnostics.record_count("nondifferentiable-step", int(is_partial and not is_zero), 1)
    cross_checks: dict[str, Attack] = {"random-wins": NOISE_ATTACK}
    # The sample depends on the index alone, so that sharding and resuming do not change it.
    stride = -(-len(task.transcripts) // MAX_CROSS_CHECKS)
    if attack != DEFAULT_ATTACK and int(batch.targets) % stride == 0:
        cross_checks["weak-attack"] = SHORT_ATTACK
    for rule_id, other in cross_checks.items():
        diagnostics.record_count(rule_id, int(any(is_stronger(other, p) for p in problems)), 1)


def _is_saturated(outputs: Tensor) -> bool:
    """Return whether most frames tie at their lowest finite score, as after a clamp."""
    scores = outputs.where(outputs.isfinite(), torch.inf)
    tie_counts = (scores == scores.amin(-1, keepdim=True)).sum(-1)
    return bool((tie_counts > 1).float().mean() > 0.5)


def check_clean_transcripts(clean_wer: float, rejected_fraction: float) -> Iterator[Finding]:
    """Yield findings for a `clean_wer` or a detector's `rejected_fraction` that is too high."""
    if clean_wer > MAX_CLEAN_WER:
        yield Finding(
            "high-clean-wer",
            "critical",
            f"The word error rate on clean recordings is {clean_wer:.1%}, above "
            f"{MAX_CLEAN_WER:.0%}. A recogniser that ignores its input resists any target.",
            "Check the weights, the alphabet, the sample rate and the transcripts.",
        )
    if rejected_fraction > MAX_REJECTED_FRACTION:
        yield Finding(
            "refuses-most",
            "critical",
            f"The detector rejects {rejected_fraction:.1%} of the clean recordings. A detector "
            "that rejects every input stops any attack.",
            "Raise the detector's `threshold`.",
        )
