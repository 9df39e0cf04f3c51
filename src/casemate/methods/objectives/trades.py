"""TRADES: a trade-off between clean accuracy and prediction stability."""

from dataclasses import dataclass

from torch import Tensor

from casemate.attacks.goals import Diverge, compute_kl_divergence
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.method import mark_traceable
from casemate.methods.registration import register_objective_method
from casemate.methods.shared.session_utils import compute_frozen_logits
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.threats.base import ContinuousRegion

# The KL divergence has zero gradient at the clean input. The authors start with noise of standard
# deviation 0.001 at epsilon 0.031; uniform noise over this fraction of the ball matches that.
START_FRACTION = 0.056


@register_objective_method(
    "trades",
    paper="Zhang et al. 2019",
    cost="steps + 2.5 passes",
    standing="holds up",
    departs="The attack starts from uniform noise of the same standard deviation.",
)
@dataclass(frozen=True, kw_only=True)
class Trades(Method):
    """Fit clean inputs, and penalise the KL divergence that an attack can cause.

    Args:
        beta: Weight of the divergence. Higher values trade clean accuracy for robustness.
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        batch_statistics: Use batch statistics in batch norm during the attack.
    """

    beta: NonNegativeFloat = 6.0
    steps: PositiveInt = 10
    step_size: NonNegativeFloat | None = None
    batch_statistics: bool = False

    def perturb(self, session: Session, batch: Batch) -> Batch:
        clean = compute_frozen_logits(session.model, batch, batch_statistics=self.batch_statistics)
        goal = Diverge(clean)
        return session.attack(batch, self._run_attack, goal, batch_statistics=self.batch_statistics)

    @mark_traceable
    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(batch)
        divergence = compute_kl_divergence(logits, session.model.logits(adversarial))
        return {
            "clean": session.cross_entropy(logits, batch),
            "divergence": self.beta * session.mean(divergence, batch),
        }

    def _run_attack(self, problem: Problem) -> Tensor:
        attack = Pgd(steps=self.steps, step_size=self.step_size, keep_best=False)
        return attack.run_ascent(problem, sample_near_origin(problem))


def sample_near_origin(problem: Problem) -> Tensor:
    """Sample a starting point for `problem` close to the clean input."""
    region = problem.region_as(ContinuousRegion)
    return region.origin.lerp(region.sample(problem.random), START_FRACTION)
