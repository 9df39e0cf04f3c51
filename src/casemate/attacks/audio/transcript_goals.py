"""Attack goals for speech recognisers, whose outputs have shape (clips, frames, symbols)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from casemate.attacks.goals import Goal
from casemate.data.audio.transcripts import compute_edit_distance, count_word_errors
from casemate.models.speech import Alphabet


@dataclass(frozen=True, eq=False)
class TranscriptGoal(Goal):
    """A goal defined by one normalised text per clip.

    The loss stays on the device. Margins and success come from the decoded text, on the host.

    Attributes:
        tokens, token_counts: The padded output indices of each text, and their unpadded lengths.
    """

    alphabet: Alphabet
    texts: list[str]
    tokens: Tensor
    token_counts: list[int]

    @classmethod
    def from_texts(cls, alphabet: Alphabet, texts: list[str], device: torch.device) -> Self:
        encoded = [torch.tensor(alphabet.encode(text), dtype=torch.int64) for text in texts]
        tokens = pad_sequence(encoded, batch_first=True).to(device)
        return cls(alphabet, texts, tokens, [len(row) for row in encoded])

    def compute_nll(self, outputs: Tensor) -> Tensor:
        """Return the negative log-likelihood of each text under `outputs`, in nats."""
        return compute_ctc_loss(outputs, self.tokens, self.token_counts, self.alphabet.blank)

    def _compute_tie_break(self, outputs: Tensor) -> Tensor:
        """Return a value in [0, 0.5) that increases with the negative log-likelihood."""
        nll = self.compute_nll(outputs).clamp_min(0).log1p()
        return nll / (2 + 2 * nll)


@dataclass(frozen=True, eq=False)
class MatchTranscript(TranscriptGoal):
    """The transcript must be exactly the text."""

    def loss(self, outputs: Tensor) -> Tensor:
        return -self.compute_nll(outputs)

    def margin(self, outputs: Tensor) -> Tensor:
        errors = list(map(compute_edit_distance, self.texts, self.alphabet.decode(outputs)))
        return 0.5 - outputs.new_tensor(errors) - self._compute_tie_break(outputs)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.margin(outputs) > 0


@dataclass(frozen=True, eq=False)
class MaximiseWordErrors(TranscriptGoal):
    """Maximises word errors. It is reached when they equal the reference's word count."""

    def loss(self, outputs: Tensor) -> Tensor:
        return self.compute_nll(outputs)

    def margin(self, outputs: Tensor) -> Tensor:
        pairs = zip(self.texts, self.alphabet.decode(outputs), strict=True)
        errors = [count_word_errors(text, decoded) - len(text.split()) for text, decoded in pairs]
        return outputs.new_tensor(errors) + self._compute_tie_break(outputs)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.margin(outputs) >= 0


def compute_ctc_loss(logits: Tensor, tokens: Tensor, token_counts: list[int], blank: int) -> Tensor:
    """Return the CTC negative log-likelihood of the padded `tokens` under each row of `logits`."""
    frames = [logits.shape[1]] * len(logits)
    log_p = logits.log_softmax(-1).transpose(0, 1)
    return functional.ctc_loss(
        log_p, tokens, torch.tensor(frames), torch.tensor(token_counts), blank, reduction="none"
    )


def count_required_frames(tokens: list[int]) -> int:
    """Count the frames that `tokens` need: one each, and a blank between repeats."""
    return len(tokens) + sum(map(int.__eq__, tokens, tokens[1:]))
