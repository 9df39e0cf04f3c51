"""Methods that perturb labels with inputs. Cross-entropy attacks overestimate all of them."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from casemate.attacks.goals import Diverge
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.errors import CasemateError
from casemate.methods.baselines import PgdAt
from casemate.methods.registration import register_soft_label_method
from casemate.methods.shared.forward_passes import get_gathered_indices
from casemate.methods.shared.heads import MaximiseCosineSimilarity, extract_frozen_features
from casemate.methods.shared.losses import compute_soft_cross_entropy
from casemate.methods.shared.session_utils import require_norm_balls
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.runtime.rows import compute_dot_products, spread
from casemate.threats.balls import Ball
from casemate.threats.base import ContinuousRegion

MIX_WEIGHTS = "avmixup.shares"
# The authors' smoothing of 0.5 over ten classes gives this weight to the uniform distribution.
SCATTER_UNIFORM_WEIGHT = 5 / 9


@register_soft_label_method(
    "avmixup",
    paper="Lee et al. 2020",
    cost="steps + 1 passes",
    standing="overstated",
    departs="The vertex's label is uniform for any class count, as the authors' is for ten.",
)
@dataclass(frozen=True, kw_only=True)
class AvMixup(PgdAt):
    """Train on mixtures of the clean input and an extrapolated PGD example, with soft labels.

    Requires one norm ball, and trains on inputs outside it.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        reach: Distance of the adversarial vertex, as a multiple of the perturbation.
        clean_label: Probability of the true class in the label at the clean input.
        vertex_label: Probability of the true class at the vertex; by default uniform.
    """

    reach: NonNegativeFloat = 2.0
    clean_label: UnitFloat = 1.0
    vertex_label: UnitFloat | None = None

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        # Sample here, because an add-on may compute the loss several times per update.
        session.step_cache[MIX_WEIGHTS] = session.random.uniform(batch.x.new_empty(len(batch)))
        return super().perturb(session, batch)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        ball, classes = session.problem(batch).region_as(Ball), session.model.class_count
        vertex = ball.clip(batch.x.lerp(adversarial.x, self.reach))
        mix = session.step_cache[MIX_WEIGHTS]
        mixed = batch.with_inputs(batch.x.lerp(vertex, spread(mix, vertex)))
        vertex_label = 1 / classes if self.vertex_label is None else self.vertex_label
        confidence = self.clean_label + mix[:, None] * (vertex_label - self.clean_label)
        labels = _smooth_labels(batch.targets, classes, confidence)
        return _compute_soft_loss(session, mixed, labels)


@dataclass(frozen=True, eq=False)
class _ShiftLogits(Diverge):
    """Move the logits from the `reference` ones along `direction`."""

    direction: Tensor

    def loss(self, outputs: Tensor) -> Tensor:
        return compute_dot_products(outputs - self.reference, self.direction)


@register_soft_label_method(
    "feature-scatter",
    paper="Zhang and Wang 2019",
    cost="3 passes",
    standing="overstated",
    departs="Sinkhorn's algorithm runs two rounds, which is about where the authors' loose "
    "tolerance stops it. With fewer than ten classes the labels are smoothed less.",
)
@dataclass(frozen=True, kw_only=True)
class FeatureScatter(Method):
    """Train with smoothed labels on one step that scatters the logits of the whole batch.

    The step uses no labels. From a random start, it increases the optimal transport cost between
    the clean and the perturbed logits of the batch.

    Args:
        step_size: Step size, as a fraction of epsilon.
        smoothing: Fraction of the label that is spread over the wrong classes; by default 0.5, or
            less with under ten classes.
        entropy: Entropic regularisation of the transport plan.
        rounds: Iterations of Sinkhorn's algorithm.
    """

    step_size: NonNegativeFloat = 1.0
    smoothing: UnitFloat | None = None
    entropy: Annotated[float, Interval(ge=0.0001)] = 0.01
    rounds: PositiveInt = 2

    def prepare(self, session: Session) -> None:
        classes = session.model.class_count
        if self._resolve_smoothing(classes) >= 1 - 1 / classes:
            raise CasemateError(
                f"smoothing must be below {1 - 1 / classes:.3g} with {classes} classes, so that "
                f"the true class stays the most likely, got {self.smoothing}."
            )

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return session.attack(batch, partial(self._run_attack, session))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        classes = session.model.class_count
        labels = _smooth_labels(batch.targets, classes, 1 - self._resolve_smoothing(classes))
        return _compute_soft_loss(session, adversarial, labels)

    def _run_attack(self, session: Session, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        start = region.sample(problem.random)
        # Gather the full batch once here, so that the step itself can be taken per example.
        clean, noisy = (
            session.ranks.joined(problem.value(point, exact=False).outputs)
            for point in (region.origin, start)
        )
        with torch.enable_grad():
            cost = compute_transport_cost(clean, noisy.requires_grad_(), self.entropy, self.rounds)
        (direction,) = torch.autograd.grad(cost, noisy)
        indices = get_gathered_indices(session, region.batch)
        slope = problem.replace_goal(_ShiftLogits(clean[indices], direction[indices])).slope(start)
        return region.ascend(start, slope.gradient, self.step_size)

    def _resolve_smoothing(self, class_count: int) -> float:
        default = min(0.5, SCATTER_UNIFORM_WEIGHT * (1 - 1 / class_count))
        return default if self.smoothing is None else self.smoothing


@register_soft_label_method(
    "adv-interp", paper="Zhang and Xu 2020", cost="steps + 1.5 passes", standing="overstated"
)
@dataclass(frozen=True, kw_only=True)
class AdvInterp(PgdAt):
    """Step each example's features towards a partner's, and its label away from the partner's.

    Partners come from the batch in reverse. The model must end in nn.Linear.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        shift: Fraction of the label that is spread over every class but the partner's.
    """

    steps: PositiveInt = 1
    step_size: NonNegativeFloat | None = 1.0
    shift: UnitFloat = 0.5

    def perturb(self, session: Session, batch: Batch) -> Batch:
        clean = extract_frozen_features(session, batch, batch_statistics=self.batch_statistics)
        goal = MaximiseCosineSimilarity(_gather_reversed(session, batch, clean))
        return self._attack_batch(session, batch, goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        classes = session.model.class_count
        others = _smooth_labels(_gather_reversed(session, batch, batch.targets), classes, 0.0)
        labels = (1 - self.shift) * one_hot(batch.targets, classes) + self.shift * others
        return _compute_soft_loss(session, adversarial, labels)


def _smooth_labels(targets: Tensor, class_count: int, confidence: Tensor | float) -> Tensor:
    """Build labels with `confidence` on `targets`, and the rest uniform over other classes."""
    is_target = one_hot(targets, class_count)
    return confidence * is_target + (1 - confidence) / (class_count - 1) * (1 - is_target)


def compute_transport_cost(
    source: Tensor, target: Tensor, entropy: float, iteration_count: int
) -> Tensor:
    """Compute the Sinkhorn cosine cost from `source` to `target`, differentiating the plan too."""
    costs = 1 - normalize(source) @ normalize(target).T
    plan = -costs / entropy
    for _ in range(iteration_count):
        plan = plan.log_softmax(1).log_softmax(0)
    return (plan.exp() * costs).sum(0).mean()


def _gather_reversed(session: Session, batch: Batch, values: Tensor) -> Tensor:
    return session.ranks.joined(values).flip(0)[get_gathered_indices(session, batch)]


def _compute_soft_loss(session: Session, batch: Batch, labels: Tensor) -> Losses:
    logits = session.model.logits(batch)
    return {"adversarial": compute_soft_cross_entropy(session, logits, labels.to(logits), batch)}
