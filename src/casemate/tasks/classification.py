"""Single-label classification."""

from dataclasses import dataclass

from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.data.batch import Batch
from casemate.tasks.base import Task


@dataclass(frozen=True)
class Classification(Task[Tensor]):
    """Predict one class. The attacker succeeds if any other class ties with or beats the label."""

    def build_goal(self, batch: Batch) -> Misclassify:
        return Misclassify(batch.targets)

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)
