"""Speech recognition with CTC outputs of shape (clips, frames, symbols)."""

from dataclasses import dataclass

from torch import Tensor

from casemate.attacks.audio.transcript_goals import (
    MatchTranscript,
    MaximiseWordErrors,
    TranscriptGoal,
)
from casemate.data.audio.transcripts import count_word_errors
from casemate.data.batch import Batch
from casemate.models.speech import Alphabet
from casemate.tasks.base import Task


@dataclass(frozen=True)
class SpeechRecognition(Task[list[str]]):
    """Transcribe speech. The attacker forces `target`, or causes word errors if that is None.

    Attributes:
        transcripts: The normalised reference transcripts, indexed by `Batch.targets`.
    """

    alphabet: Alphabet
    transcripts: tuple[str, ...]
    target: str | None = None

    def build_goal(self, batch: Batch) -> TranscriptGoal:
        goal_type = MaximiseWordErrors if self.target is None else MatchTranscript
        texts = [self.target or self.transcripts[index] for index in batch.targets.tolist()]
        return goal_type.from_texts(self.alphabet, texts, batch.device)

    def decode_outputs(self, outputs: Tensor) -> list[str]:
        return self.alphabet.decode(outputs)

    def compute_error_rates(self, outputs: Tensor, batch: Batch) -> Tensor:
        if self.target is not None:
            return super().compute_error_rates(outputs, batch)
        pairs = zip(self.build_goal(batch).texts, self.decode_outputs(outputs), strict=True)
        rates = [count_word_errors(text, decoded) / len(text.split()) for text, decoded in pairs]
        return outputs.new_tensor(rates).clamp_max(1)
