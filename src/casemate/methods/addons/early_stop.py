"""Early stopping on a validation plateau."""

import math
from dataclasses import dataclass
from typing import ClassVar, get_args

import torch

from casemate.engine import Addon, Session
from casemate.errors import CasemateError
from casemate.registry import Modality, register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt

MIN_PATIENCE = 3
PATIENCE_FRACTION = 0.2


@register(
    "addon",
    "early-stop",
    paper="after Rice et al. 2020",
    modalities=get_args(Modality),
    cost="nothing",
    standing="holds up",
    departs="Every run keeps its best checkpoint, which is the paper's method; this adds the "
    "stopping.",
)
@dataclass(frozen=True, kw_only=True)
class EarlyStop(Addon):
    """Skip the remaining epochs once validation has stopped improving, after Rice et al.

    Every run keeps an earlier checkpoint if it is significantly better than the last; this add-on
    saves the time spent after it. Epochs during the epsilon ramp do not count towards `patience`.

    Args:
        patience: Epochs without improvement before stopping; by default 20% of epochs, at least 3.
        least_gain: Minimum increase over the best score that counts as an improvement.
    """

    stops_early: ClassVar[bool] = True

    patience: PositiveInt | None = None
    least_gain: NonNegativeFloat = 0.0

    def prepare(self, session: Session) -> None:
        if session.recipe.epochs is None:
            raise CasemateError(
                "early-stop requires epochs, got a time budget; set epochs instead."
            )
        session.state["early-stop.best"] = torch.tensor(-math.inf)
        session.state["early-stop.waited"] = torch.tensor(0)

    def after_epoch(self, session: Session, metrics: dict[str, float]) -> None:
        best, stale_epochs = session.state["early-stop.best"], session.state["early-stop.waited"]
        score, epochs = metrics[session.method.judged_by], session.recipe.epochs or 0
        if best + self.least_gain < score:
            best.fill_(score)
            stale_epochs.zero_()
        elif session.progress >= session.recipe.ramp:
            stale_epochs += 1
        if stale_epochs >= (self.patience or max(MIN_PATIENCE, int(PATIENCE_FRACTION * epochs))):
            session.epoch = epochs - 1  # Make the current epoch the last.
