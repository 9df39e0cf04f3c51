"""The interface that separates an audit from the kind of prediction that a model makes."""

from abc import ABC, abstractmethod

from torch import Tensor

from casemate.attacks.goals import Goal
from casemate.data.batch import Batch


class Task[Predictions](ABC):
    """A kind of prediction. Subclasses are frozen dataclasses, hashed into a job's identity."""

    @abstractmethod
    def build_goal(self, batch: Batch) -> Goal:
        """Return the attacker's goal for the examples of `batch`."""

    @abstractmethod
    def decode_outputs(self, outputs: Tensor) -> Predictions:
        """Return the prediction for each row of the model's `outputs`."""

    def compute_error_rates(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Return, for each example of `batch`, the fraction of the goal that `outputs` reach."""
        return self.build_goal(batch).reached(outputs).float()
