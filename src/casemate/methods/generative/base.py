"""Methods that train a generator first, and use its images in the rest of the run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.methods.shared.phases import Phase, forbid_early_stop
from casemate.methods.shared.session_utils import measure_accuracy, transform_first_inputs

MAX_WIDTH = 512


@dataclass(frozen=True, kw_only=True)
class GeneratorMethod(Method):
    """A method that trains a generator in a warm-up phase, whose checkpoints are never selected.

    Args:
        warm_up: Fraction of the run before the model trains on the generator's images.
        width: Channels of the generator's layers.
    """

    judged_by: ClassVar[str] = "score"

    warm_up: Annotated[float, Interval(ge=0.01, le=0.95)] = 0.3
    width: Annotated[int, Interval(ge=1, le=MAX_WIDTH)] = 16

    @property
    def warm_up_phase(self) -> Phase:
        return Phase(end=self.warm_up)

    def prepare(self, session: Session) -> None:
        forbid_early_stop(session)

    def validate(self, session: Session) -> dict[str, float]:
        metrics = super().validate(session)
        if self.warm_up_phase.is_active(session):
            return metrics | {"score": 0.0}
        return metrics | {"score": self.score_checkpoint(session, metrics)}

    def score_checkpoint(self, session: Session, metrics: dict[str, float]) -> float:
        """Return the score that selects among the checkpoints after warm-up."""
        return metrics["robust"]


@dataclass(frozen=True, kw_only=True)
class ResynthesisMethod(GeneratorMethod, ABC):
    """A method that replaces part of each batch by decoder outputs with the same labels.

    Training ignores the threat, so checkpoints are scored by mean accuracy on the validation images
    and on their resynthesised versions.

    Args:
        share: Fraction of each batch that is resynthesised.
    """

    share: Annotated[float, Interval(ge=0.01, le=1)] = 0.5

    @abstractmethod
    def synthesise_inputs(self, session: Session, batch: Batch) -> Tensor:
        """Return a resynthesised version of each image of `batch`. The model is frozen."""

    def perturb(self, session: Session, batch: Batch) -> Batch:
        if self.warm_up_phase.is_active(session):
            return batch
        count = max(1, round(self.share * len(batch)))
        with session.model.freeze_module(), torch.no_grad():
            return transform_first_inputs(batch, count, partial(self.synthesise_inputs, session))

    def score_checkpoint(self, session: Session, metrics: dict[str, float]) -> float:
        """Return the mean of clean and resynthesised accuracy."""
        versions = (
            b.with_inputs(self.synthesise_inputs(session, b)) for b in session.validation_batches()
        )
        with torch.no_grad():
            return (metrics["clean"] + measure_accuracy(session, None, versions)) / 2
