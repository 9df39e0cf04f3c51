"""Perceptual adversarial training: one threat as a proxy for unforeseen ones."""

from dataclasses import dataclass

from casemate.attacks.gradient.perceptual import PAPER, FastLpa
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.errors import require_number
from casemate.methods.registration import register_union_method
from casemate.methods.shared.session_utils import is_misclassified
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import select_per_example
from casemate.threats.perceptual import Perceptual

# The paper's bound for ImageNet. Its 0.5 for CIFAR-10 costs a small network much clean accuracy.
DEFAULT_BOUND = 0.25


@register_union_method(
    "pat",
    paper=PAPER,
    modalities=("image",),
    cost="2.5 × steps + 2 passes",
    standing="holds up",
    departs="The model itself measures the distance. The bound is 0.25, the authors' for ImageNet.",
)
@dataclass(frozen=True, kw_only=True)
class Pat(Method):
    """Train on Fast-LPA within a perceptual bound; the run's threat only selects the checkpoint.

    Args:
        bound: The LPIPS distance, as the model itself measures it; or a Perceptual threat, to
            measure with another network. By default the run's threat if that is perceptual, and
            otherwise 0.25.
        steps: Number of attack steps.
        penalty: Final weight of the attack's distance penalty.
        only_correct: Attack only the examples that the model classifies correctly.
    """

    bound: float | Perceptual | None = None
    steps: PositiveInt = 10
    penalty: NonNegativeFloat = 10.0
    only_correct: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.bound, Perceptual | None):
            require_number("bound", self.bound)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        model, goal, ramp = session.model, self.goal(session, batch), session.recipe.ramp
        scale = min(1, session.progress / ramp) if ramp else 1
        region = self._resolve_threat(session).scaled(scale).around(batch).bind_model(model)
        problem = Problem(session.attack_model, region, goal, session.random)
        with model.freeze_module():
            point = FastLpa(steps=self.steps, penalty=self.penalty, project=False).run(problem)
            if self.only_correct:
                point = select_per_example(is_misclassified(problem, batch.x), batch.x, point)
        return batch.with_inputs(point)

    def _resolve_threat(self, session: Session) -> Perceptual:
        run_threat = session.full_threat.members[0]
        if isinstance(self.bound, Perceptual):
            return self.bound
        if self.bound is None and isinstance(run_threat, Perceptual):
            return run_threat
        eps = DEFAULT_BOUND if self.bound is None else self.bound
        return Perceptual(eps, bounds=getattr(run_threat, "bounds", (0.0, 1.0)))
