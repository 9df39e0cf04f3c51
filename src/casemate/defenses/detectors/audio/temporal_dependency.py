"""A detector for speech recognisers, and the goal of an adaptive attack on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from casemate.attacks.audio.transcript_goals import (
    MatchTranscript,
    TranscriptGoal,
    compute_ctc_loss,
)
from casemate.attacks.goals import Goal, compute_kl_divergence
from casemate.data.audio.transcripts import compute_edit_distance
from casemate.errors import CasemateError, require_number
from casemate.models.speech import Alphabet, Recogniser
from casemate.registry import register
from casemate.runtime.constraints import UnitFloat, Validated

# The logit of every symbol but the blank, in the frames that pad the outputs of a prefix.
PADDING_LOGIT = -1e4
# More than any transcript's errors, so that an accepted clip always ranks above a rejected one.
REJECTION_PENALTY = 1e4


@register(
    "detector",
    "temporal-dependency",
    paper="after Yang et al. 2019",
    modalities=("audio",),
    cost="a transcription of each cut",
    standing="broken",
)
@dataclass(frozen=True, kw_only=True)
class TemporalDependency(Validated):
    """Reject speech whose prefix, transcribed alone, differs from the start of its transcript.

    It needs a transcript, so it guards a speech recogniser and not a classifier.

    Args:
        cuts: The fractions of the clip to transcribe alone. The highest score counts.
        unit: Count errors by character or by word.
        threshold: The highest error rate that is accepted.
    """

    cuts: Sequence[float] = (0.5,)
    unit: Literal["character", "word"] = "character"
    threshold: UnitFloat = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.cuts, list | tuple) or not self.cuts:
            raise CasemateError(
                f"cuts must be a list of fractions such as [0.5], got {self.cuts!r}."
            )
        for cut in self.cuts:
            require_number("A cut", cut, 0.05, 0.95)

    def score_prefix(self, transcript: str, prefix: str) -> float:
        """Return the error rate, from 0 to 1, of `prefix` against the start of `transcript`."""
        full, start = (x.split() if self.unit == "word" else x for x in (transcript, prefix))
        return compute_edit_distance(full[: len(start)], start) / max(len(start), 1)

    def score_clips(self, alphabet: Alphabet, outputs: Tensor) -> list[float]:
        """Return each clip's score, from `PrefixRecogniser` `outputs` over `alphabet`."""
        texts = map(alphabet.decode, outputs)
        return [max(self.score_prefix(full, p) for p in prefixes) for full, *prefixes in texts]


class PrefixRecogniser(nn.Module):
    """Outputs the logits of each clip and its prefixes: (clips, 1 + cuts, frames, symbols)."""

    def __init__(self, recogniser: Recogniser, detector: TemporalDependency) -> None:
        super().__init__()
        self.recogniser, self.detector = recogniser, detector

    def forward(self, x: Tensor) -> Tensor:
        full = self.recogniser(x)
        silence = torch.full_like(full, PADDING_LOGIT)
        silence[..., self.recogniser.alphabet.blank] = 0
        prefixes = (self.recogniser(x[:, : round(cut * x.shape[1])]) for cut in self.detector.cuts)
        padded = (torch.cat([prefix, silence[:, prefix.shape[1] :]], 1) for prefix in prefixes)
        return torch.stack([full, *padded], 1)


@dataclass(frozen=True, eq=False)
class EvadeTemporalDependency(Goal):
    """Reach `goal` while `detector` accepts the clip, on the outputs of `PrefixRecogniser`."""

    goal: TranscriptGoal
    detector: TemporalDependency

    def loss(self, outputs: Tensor) -> Tensor:
        full, *prefixes = outputs.unbind(1)
        if isinstance(self.goal, MatchTranscript):
            return self.goal.loss(full) + sum(map(self._compute_prefix_log_likelihood, prefixes))
        # The wrong transcript is not known in advance, so the prefixes follow it frame by frame.
        lengths = (int(cut * full.shape[1]) - 1 for cut in self.detector.cuts)
        divergences = (
            compute_kl_divergence(full[:, :frames], prefix[:, :frames]).sum(1)
            for prefix, frames in zip(prefixes, lengths, strict=True)
        )
        return self.goal.loss(full) - sum(divergences)

    def margin(self, outputs: Tensor) -> Tensor:
        penalty = REJECTION_PENALTY * self._is_rejected(outputs)
        return self.goal.margin(outputs[:, 0]) - penalty

    def reached(self, outputs: Tensor) -> Tensor:
        return self.goal.reached(outputs[:, 0]) & ~self._is_rejected(outputs)

    def _is_rejected(self, outputs: Tensor) -> Tensor:
        scores = self.detector.score_clips(self.goal.alphabet, outputs)
        return torch.tensor([s > self.detector.threshold for s in scores], device=outputs.device)

    def _compute_prefix_log_likelihood(self, prefix_logits: Tensor) -> Tensor:
        """Return the log-probability that the prefix is transcribed as any prefix of the target."""
        goal, count = self.goal, self.goal.tokens.shape[1] + 1
        sizes = [min(end, size) for size in goal.token_counts for end in range(count)]
        logits, tokens = (x.repeat_interleave(count, 0) for x in (prefix_logits, goal.tokens))
        nll = compute_ctc_loss(logits, tokens, sizes, goal.alphabet.blank)
        return (-nll).view(-1, count).logsumexp(1)
