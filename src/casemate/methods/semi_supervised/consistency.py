"""Label-free objectives that keep the model's own prediction constant under attack."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.goals import Diverge, compute_kl_divergence
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.engine.method import PoolUse
from casemate.methods.baselines import PgdAt
from casemate.methods.registration import register_semi_supervised_method
from casemate.methods.shared.unlabelled import SemiSupervised
from casemate.models.execution.state import restore_buffers_on_exit
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.threats.base import ContinuousRegion


@register_semi_supervised_method(
    "vat",
    paper="Miyato et al. 2018",
    cost="iterations + 3 passes",
    standing="baseline",
    departs="It perturbs within the threat, whatever its norm, and probes at 5% of the budget, "
    "because 1e-6 is lost in float32.",
)
@dataclass(frozen=True, kw_only=True)
class Vat(SemiSupervised):
    """Penalise the divergence along its most curved direction; a regulariser, not a defence.

    Args:
        share: Fraction of each batch that comes from the unlabelled data, if there is any.
        weight: Weight of the divergence.
        entropy: Weight of the predictions' entropy.
        iterations: Power iterations that find the direction.
        probe: Distance at which curvature is measured, as a fraction of epsilon. The authors' 1e-6
            is lost in float32 rounding.
    """

    pool_use: ClassVar[PoolUse] = "optional"

    weight: NonNegativeFloat = 1.0
    entropy: NonNegativeFloat = 0.0
    iterations: PositiveInt = 1
    probe: Annotated[float, Interval(ge=1e-06, le=1)] = 0.05

    def perturb(self, session: Session, batch: Batch) -> Batch:
        with session.model.freeze_module(), torch.no_grad():
            goal = Diverge(session.model.logits(batch, exact=True))
        return session.attack(batch, self._run_power_iteration, goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits, (labelled, _) = session.model.logits(batch), self.get_batch_slices(session, batch)
        with restore_buffers_on_exit(session.model.module):
            divergence = compute_kl_divergence(logits.detach(), session.model.logits(adversarial))
        losses = {
            "clean": session.cross_entropy(logits[labelled], batch.select(labelled)),
            "divergence": self.weight * session.mean(divergence, batch),
        }
        if self.entropy:
            log_p = logits.log_softmax(1)
            losses["entropy"] = -self.entropy * (log_p.exp() * log_p).sum(1).mean()
        return losses

    def _run_power_iteration(self, problem: Problem) -> Tensor:
        """Near the clean input, the divergence's gradient is its Hessian times the offset."""
        region = problem.region_as(ContinuousRegion)
        point = region.sample(problem.random)
        for _ in range(self.iterations):
            probe = region.origin.lerp(point, self.probe)
            point = region.extreme(problem.slope(probe, exact=True).gradient)
        return point


@register_semi_supervised_method(
    "pgd-unlabeled",
    paper="Zhai et al. 2019",
    cost="steps + 1.25 passes",
    standing="baseline",
    departs="The authors fill a batch in proportion to the sizes of the two sets. The expected "
    "loss is the same.",
)
@dataclass(frozen=True, kw_only=True)
class PgdUnlabeled(SemiSupervised, PgdAt):
    """PGD training that labels unlabelled examples with the model's current prediction.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        share: Fraction of each batch that comes from the unlabelled data.
        weight: Weight of the mean loss on the unlabelled examples.
    """

    steps: PositiveInt = 7
    weight: NonNegativeFloat = 0.1

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(adversarial)
        labelled, unlabelled = (
            session.cross_entropy(logits[indices], batch.select(indices))
            for indices in self.get_batch_slices(session, batch)
        )
        return {"adversarial": labelled, "unlabelled": self.weight * unlabelled}
