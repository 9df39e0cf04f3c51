"""Methods that learn a perturbation budget for each example, stored as a multiple of epsilon."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import cross_entropy

from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Losses, Method, Session
from casemate.engine.presets import Preset
from casemate.errors import require_number
from casemate.methods.registration import register_budget_method
from casemate.methods.shared.session_utils import is_misclassified, require_norm_balls
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.runtime.rows import flatten_examples, normalise_examples, select_per_example, spread
from casemate.threats.balls import Ball

BUDGETS = "budgets"

# The papers' rates assume hundreds of epochs, so shorter runs scale them up.
IAAT_MIN_RATE, IAAT_TOTAL_RATE = 0.1, 5.0
CAT_MIN_GROWTH, CAT_TOTAL_GROWTH = 0.08, 4.0

# Search slightly past the hinge, to identify the examples whose margin exceeds it.
HINGE_OVERSHOOT = 1.05
# As in the paper, a budget that grows in every epoch reaches the cap early in the run.
IMA_MIN_GROWTH, IMA_TOTAL_GROWTH = 0.025, 4.0


@dataclass(frozen=True, kw_only=True)
class PerExampleBudgetMethod(Method):
    """PGD training with a per-example budget, stored in `session.state[BUDGETS]`."""

    initial_budget: ClassVar[float] = 0.0

    steps: PositiveInt = 10

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)
        budgets = torch.full((len(session.train),), self.initial_budget, device=session.device)
        session.keep_by_example(BUDGETS, budgets)

    def _run_attack(
        self, problem: Problem, budgets: Tensor, *, random_start: bool = True
    ) -> Tensor:
        ball = problem.region_as(Ball)
        attack = Pgd(steps=self.steps, random_start=random_start, keep_best=False)
        return attack.run(problem.replace_region(ball.replace_radius(ball.radius * budgets)))


@register_budget_method(
    "iaat",
    paper="Balaji et al. 2019",
    cost="3 × steps + 2.5 passes",
    standing="holds up",
    departs="Budgets move faster in runs under 50 epochs; steps are a quarter of the example's "
    "budget.",
)
@dataclass(frozen=True, kw_only=True)
class Iaat(PerExampleBudgetMethod):
    """Train each example near the largest budget at which it is robust; favours clean accuracy.

    Args:
        steps: Steps per attack. The step size scales with the example's budget.
        gamma: Distance from an example's budget to a proposed one, as a fraction of epsilon.
        rate: Interpolation rate towards the proposal; by default 5 / epochs, within 0.1 to 1.
        warm_up: Fraction of the run in which every example has epsilon.
    """

    initial_budget: ClassVar[float] = 1.0

    gamma: NonNegativeFloat = 0.24
    rate: UnitFloat | None = None
    warm_up: UnitFloat = 0.2

    def perturb(self, session: Session, batch: Batch) -> Batch:
        problem, budgets = session.problem(batch), session.state[BUDGETS][batch.index]
        with session.model.freeze_module():
            if session.progress >= self.warm_up:
                rate = resolve_epoch_rate(session, self.rate, IAAT_TOTAL_RATE, IAAT_MIN_RATE)
                budgets = budgets.lerp(self._propose_budgets(problem, budgets), rate)
                session.state[BUDGETS][batch.index] = budgets
            return batch.with_inputs(self._run_attack(problem, budgets))

    def _propose_budgets(self, problem: Problem, budgets: Tensor) -> Tensor:
        proposal = (budgets - self.gamma).clamp_min(0)
        for trial in (budgets, budgets + self.gamma):
            is_broken = is_misclassified(problem, self._run_attack(problem, trial))
            proposal = proposal.where(is_broken, trial)
        return proposal * ~is_misclassified(problem, problem.region.origin)


@register_budget_method(
    "mma",
    paper="Ding et al. 2020",
    cost="steps + 2.5 passes, and bisections forward",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Mma(PerExampleBudgetMethod):
    """Maximise each example's margin by training on the nearest point of the decision boundary.

    Args:
        steps: Number of attack steps that find the direction to the boundary.
        hinge: Margin above which an example is not attacked in the loss, as a multiple of epsilon.
        least: Minimum radius of the attack, as a fraction of epsilon.
        bisections: Bisection iterations of the boundary search.
        clean_weight: Loss weight of the clean inputs.
    """

    hinge: float = 2.5
    least: Annotated[float, Interval(ge=0.001)] = 0.16
    bisections: PositiveInt = 10
    clean_weight: UnitFloat = 1 / 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("hinge", self.hinge, minimum=self.least)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        problem = session.problem(batch)
        ball = problem.region_as(Ball)
        trial = session.state[BUDGETS][batch.index].clamp_min(self.least)
        with session.model.freeze_module():
            point = self._run_attack(problem, trial)
            distance = ball.compute_distance(point).clamp_min(torch.finfo(point.dtype).tiny)
            direction = (point - ball.origin) / spread(distance, point)

            def compute_point(budgets: Tensor) -> Tensor:
                return ball.clip(ball.origin + direction * spread(ball.radius * budgets, direction))

            def has_crossed(budgets: Tensor) -> Tensor:
                return problem.value(compute_point(budgets)).loss >= 0

            # The first iteration, at the attack's radius, selects the interval to bisect.
            maximum = HINGE_OVERSHOOT * self.hinge
            high = bisect_boundary(has_crossed, trial, maximum, 1 + self.bisections)
            is_wrong = is_misclassified(problem, ball.origin)
        session.state[BUDGETS][batch.index] = high * ~is_wrong
        return batch.with_inputs(select_per_example(is_wrong, ball.origin, compute_point(high)))

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        is_narrow = session.state[BUDGETS][batch.index] < self.hinge
        return compute_boundary_losses(session, batch, adversarial, is_narrow, self.clean_weight)


@dataclass(frozen=True, eq=False, kw_only=True)
class _SoftLabelGoal(Misclassify):
    """Misclassification, with the cross-entropy against soft `labels` as the loss."""

    labels: Tensor
    kappa: float | None

    def loss(self, outputs: Tensor) -> Tensor:
        loss = cross_entropy(outputs, self.labels.to(outputs.dtype), reduction="none")
        if self.kappa is None:
            return loss
        return loss + (self.margin(outputs) + self.kappa).relu()


@register_budget_method(
    "customized",
    paper="after Cheng et al. 2020",
    cost="steps + 1.5 passes",
    standing="overstated",
    departs="Budgets grow faster in runs under 50 epochs. The authors' code grows them when the "
    "attack succeeds.",
)
@dataclass(frozen=True, kw_only=True)
class Customized(PerExampleBudgetMethod):
    """Grow each example's budget while attacks fail, and smooth its label, after Cheng et al.

    Args:
        steps: Number of attack steps. The step size scales with the example's budget.
        growth: Budget increment after a failed attack, as a fraction of epsilon; by default 4 /
            epochs, within 0.08 to 1.
        cap: Maximum budget, as a multiple of epsilon.
        smoothing: Weight of the random label noise at a budget of epsilon.
        kappa: Add a hinge loss with this logit margin (the MIX variant, which uses 10).
    """

    growth: NonNegativeFloat | None = None
    cap: NonNegativeFloat = 1.1
    smoothing: float = 0.31
    kappa: NonNegativeFloat | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("smoothing", self.smoothing, most=1 / max(1, self.cap))

    def perturb(self, session: Session, batch: Batch) -> Batch:
        problem = session.problem(batch, self._build_soft_goal(session, batch))
        growth = resolve_epoch_rate(session, self.growth, CAT_TOTAL_GROWTH, CAT_MIN_GROWTH)
        budgets = session.state[BUDGETS][batch.index]
        grown = (budgets + growth).clamp_max(self.cap)
        with session.model.freeze_module():
            point = self._run_attack(problem, grown, random_start=False)
            is_broken = is_misclassified(problem, point)
            session.state[BUDGETS][batch.index] = budgets.where(is_broken, grown)
        return batch.with_inputs(point)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        losses = self._build_soft_goal(session, batch).loss(session.model.logits(adversarial))
        return {"adversarial": session.mean(losses, batch)}

    def _build_soft_goal(self, session: Session, batch: Batch) -> _SoftLabelGoal:
        one_hot = torch.zeros(len(batch), session.model.class_count, device=session.device)
        one_hot.scatter_(1, batch.targets[:, None], 1)
        # Exponential samples normalised to sum to 1 follow the flat Dirichlet distribution.
        noise = normalise_examples(-torch.log1p(-session.random.uniform(one_hot)), 1)
        mix = self.smoothing * session.state[BUDGETS][batch.index, None]
        return _SoftLabelGoal(batch.targets, labels=one_hot.lerp(noise, mix), kappa=self.kappa)


def compute_boundary_losses(
    session: Session, batch: Batch, adversarial: Batch, is_included: Tensor, clean_weight: float
) -> Losses:
    """Compute cross-entropy on `batch` and on the `is_included` boundary points `adversarial`."""
    clean = session.cross_entropy(session.model.logits(batch), batch)
    losses = cross_entropy(session.model.logits(adversarial), batch.targets, reduction="none")
    return {
        "clean": clean_weight * clean,
        "boundary": (1 - clean_weight) * session.mean(losses * is_included, batch),
    }


def bisect_boundary(
    has_crossed: Callable[[Tensor], Tensor], candidate: Tensor, maximum: float, iteration_count: int
) -> Tensor:
    """Bisect from `candidate` for the least value at which `has_crossed` holds, up to `maximum`."""
    low, high = torch.zeros_like(candidate), torch.full_like(candidate, maximum)
    for _ in range(iteration_count):
        is_beyond = has_crossed(candidate)
        low, high = low.where(is_beyond, candidate), candidate.where(is_beyond, high)
        candidate = (low + high) / 2
    return high


def resolve_epoch_rate(session: Session, rate: float | None, total: float, minimum: float) -> float:
    """Return `rate`, or else `total` divided by the epoch count and clamped to [`minimum`, 1]."""
    if rate is not None:
        return rate
    if session.recipe.epochs:
        fraction = 1 / session.recipe.epochs
    else:
        # With a time budget, estimate one epoch's fraction of the run from the progress so far.
        epochs = (session.step + 1) * session.recipe.batch_size / len(session.train)
        fraction = session.progress / epochs
    return min(max(total * fraction, minimum), 1.0)


@register_budget_method(
    "ima",
    paper="Ma and Liang 2020",
    cost="steps + 3 passes, and bisections forward",
    standing="holds up",
    departs="10 steps and 6 bisections replace the authors' 20 and 10, and only the last step is "
    "evaluated. The cap is our choice, and budgets grow faster in a short run.",
)
@dataclass(frozen=True, kw_only=True)
class Ima(PerExampleBudgetMethod):
    """Grow each budget until attacks succeed, and train on the boundary; favours clean accuracy.

    Misclassified and robust examples contribute only a clean loss. Requires one norm ball.

    Args:
        steps: Number of attack steps. The step size scales with the example's budget.
        growth: Initial budget, and increment after a failed attack, as a fraction of epsilon; by
            default 4 / epochs, within 0.025 to 1.
        cap: Maximum budget, as a multiple of epsilon.
        bisections: Bisection iterations of the boundary search.
        clean_weight: Loss weight of the clean inputs.
    """

    preset: ClassVar[Preset] = Preset(epochs=7)

    growth: NonNegativeFloat | None = None
    cap: NonNegativeFloat = 2.5
    bisections: PositiveInt = 6
    clean_weight: UnitFloat = 0.5

    def perturb(self, session: Session, batch: Batch) -> Batch:
        problem = session.problem(batch)
        ball = problem.region_as(Ball)
        growth = resolve_epoch_rate(session, self.growth, IMA_TOTAL_GROWTH, IMA_MIN_GROWTH)
        budgets = session.state[BUDGETS][batch.index]
        budgets = budgets.where(budgets > 0, min(growth, self.cap))
        with session.model.freeze_module():
            end = self._run_attack(problem, budgets)

            def interpolate_point(fractions: Tensor) -> Tensor:
                return ball.origin.lerp(end, spread(fractions, end).to(end.dtype))

            def has_crossed(fractions: Tensor) -> Tensor:
                return is_misclassified(problem, interpolate_point(fractions))

            is_correct = ~is_misclassified(problem, ball.origin)
            is_broken = is_correct & is_misclassified(problem, end)
            midpoints = torch.full_like(budgets, 0.5)
            fractions = bisect_boundary(has_crossed, midpoints, 1, self.bisections)
        point = interpolate_point(fractions * is_broken)
        margins = (ball.compute_distance(point) / ball.radius).to(budgets.dtype)
        budgets = torch.where(is_broken, (budgets + margins) / 2, budgets + growth * is_correct)
        session.state[BUDGETS][batch.index] = budgets.clamp_max(self.cap)
        return batch.with_inputs(point)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        is_moved = flatten_examples(adversarial.x != batch.x).any(1)
        return compute_boundary_losses(session, batch, adversarial, is_moved, self.clean_weight)
