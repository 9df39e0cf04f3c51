"""Training on targeted universal perturbations."""

from dataclasses import dataclass, replace
from typing import ClassVar

from casemate.attacks.goals import Target
from casemate.attacks.gradient.universal import Universal
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.errors import require_number
from casemate.methods.registration import register_other_threat_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.session_utils import (
    build_step_problem,
    measure_accuracy,
    require_norm_balls,
)
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt, PositiveInt
from casemate.runtime.randomness import Randomness

VALIDATION_ATTACK = Universal(steps=20)


@register_other_threat_method(
    "tup",
    paper="after Wang et al. 2021",
    modalities=("image",),
    cost="steps × sample gradients a batch, and 2 passes",
    standing="baseline",
    departs="Built from the abstract. A perturbation is fitted afresh to each batch, by minibatch "
    "ascent towards a random class, where the authors retrain on a single one.",
)
@dataclass(frozen=True, kw_only=True)
class Tup(Method):
    """Train on clean inputs and on one targeted universal perturbation per batch.

    It defends against universal perturbations, and much less against per-input attacks, so
    checkpoints are selected by accuracy under the former. Requires norm balls.

    Args:
        steps: Steps in which the perturbation is fitted.
        step_size: Initial step size, as a fraction of epsilon. It decays towards zero.
        sample: Number of examples of the batch that each step uses.
        target: Target class; by default a random one for each batch.
    """

    judged_by: ClassVar[str] = "universal"

    steps: PositiveInt = 6
    step_size: NonNegativeFloat = 0.75
    sample: PositiveInt = 32
    target: NonNegativeInt | None = None

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=True)
        require_number("target", self.target or 0, most=session.model.class_count - 1)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        # Every process fits the same perturbation, to the whole batch.
        joint = Batch.of(session.ranks.joined(batch.x), session.ranks.joined(batch.targets))
        random = Randomness(session.derive_step_seed("tup"), session.device)
        target = random.integers(session.model.class_count, (1,))
        if self.target is not None:
            target.fill_(self.target)
        problem = build_step_problem(session, joint).replace_goal(Target(target.expand(len(joint))))
        attack = Universal(steps=self.steps, batch_size=self.sample, step_size=self.step_size)
        with session.model.freeze_module():
            fitted = attack.fit(replace(problem, random=random))
        return batch.with_inputs(fitted.run(build_step_problem(session, batch)))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        joint = concatenate_batches(batch, adversarial)
        return {"both": session.cross_entropy(session.model.logits(joint), joint)}

    def validate(self, session: Session) -> dict[str, float]:
        """Add `universal`, the accuracy under a perturbation fitted to each validation batch."""
        universal = measure_accuracy(session, VALIDATION_ATTACK)
        return super().validate(session) | {"universal": universal}
