"""Single-step adversarial training with dropout scheduling (SADS)."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.purifiers.in_model.interception import LayerCall
from casemate.engine import Losses, Session
from casemate.methods.baselines import SingleStepMethod
from casemate.methods.registration import register_single_step_method
from casemate.methods.shared.activations import compute_hooked_logits


@register_single_step_method(
    "sads",
    paper="after Vivek and Babu 2020",
    cost="2 passes",
    standing="baseline",
    departs="The initial dropout rate and its duration are our choices, and the attack runs "
    "without dropout.",
)
@dataclass(frozen=True, kw_only=True)
class Sads(SingleStepMethod):
    """Train on one step, with decaying dropout after every activation.

    Feature maps drop whole channels. Requires a model with activations and no gradient
    checkpointing, and adds no layer to it.

    Args:
        dropout: Initial dropout rate.
        until: Fraction of the run over which the rate decays to zero.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    dropout: Annotated[float, Interval(ge=0, le=0.95)] = 0.7
    until: Annotated[float, Interval(ge=0.001, le=1)] = 1.0
    batch_statistics: bool = True

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        rate = self.dropout * (1 - session.progress / self.until)
        if rate <= 0:
            return super().loss(session, batch, adversarial)

        def apply_dropout(call: LayerCall) -> Tensor:
            drop = torch.feature_dropout if call.output.ndim > 3 else torch.dropout
            return drop(call.output, rate, True)

        logits = compute_hooked_logits(session, adversarial, apply_dropout)
        return {"adversarial": session.cross_entropy(logits, batch)}
