"""The worst input found so far for each example, under one member of a threat."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.problem import Problem
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.evaluation.result import AttackStageStats
from casemate.models.classifier import Classifier
from casemate.registry import get_registered_id
from casemate.runtime.device import copy_to_host
from casemate.runtime.rows import find_group_argmax, find_true_indices, select_per_example

SCREENING_SAMPLES = 8
SELECTION_SAMPLES = 24
# A mean margin this many standard deviations below zero is assumed to give no errors.
SAFE_DEVIATIONS = 5.0

ProgressCallback = Callable[[], None]
"""Called after each update, when it is safe to stop the audit by raising an exception."""


class AuditTimeoutError(Exception):
    """Raised by a progress callback when the time budget has run out."""


class AttackState(ABC):
    """Tracks the candidates of attacks. Only the deployed model's verdict on them counts.

    Only the points are on the model's device. Indices, masks and margins are on the CPU, so that
    the decisions of a search do not wait for an accelerator.

    Attributes:
        problem: The problem of all examples. Margins are in the units of its surrogate.
        is_included: Which examples are to be attacked at all.
        best_point: The worst point found for each example.
        best_margin: The goal's margin at `best_point`; -inf until an attack has run.
        error_rate: The deployed model's error rate at `best_point`.
        is_unconfirmed: Examples that a point broke in the surrogate but not in the deployed model.
        stages: The statistics of each named stage.
    """

    def __init__(self, problem: Problem, is_included: Tensor, on_progress: ProgressCallback):
        is_included = is_included.to("cpu", copy=True)
        self.problem, self.is_included, self.on_progress = problem, is_included, on_progress
        self.best_point = problem.region.origin.clone()
        self.best_margin = torch.full_like(is_included, -torch.inf, dtype=torch.float32)
        self.error_rate = torch.zeros_like(self.best_margin)
        self.is_unconfirmed = torch.zeros_like(is_included)
        self.stages: dict[str, AttackStageStats] = {}
        self._attacked_by_stage: dict[str, Tensor] = {}

    @property
    def is_active(self) -> Tensor:
        """Whether each example is still worth attacking."""
        return self.is_included & (self.error_rate < 1)

    @property
    def is_robust(self) -> Tensor:
        """Whether each example is still classified correctly on most draws."""
        return self.is_included & (self.error_rate < 0.5)

    @property
    def is_attacked(self) -> Tensor:
        """Whether any attack has run on each example."""
        masks = [torch.zeros_like(self.is_included), *self._attacked_by_stage.values()]
        return torch.stack(masks).any(0)

    @property
    def active_indices(self) -> Tensor:
        return find_true_indices(self.is_active)

    @property
    def robust_count(self) -> int:
        return int(self.is_robust.sum())

    @property
    def unconfirmed_count(self) -> int:
        return int((self.is_unconfirmed & self.is_robust).sum())

    def find_nearest(self, count: int) -> Tensor:
        """Return the indices of the `count` robust examples with the highest margins, in order."""
        indices = find_true_indices(self.is_robust)
        return indices[self.best_margin[indices].argsort(descending=True, stable=True)[:count]]

    def copy_subset(self, indices: Tensor, model: Classifier | None = None) -> "AttackState":
        """Return a new state for `indices`, for a search that must not change this one."""
        problem = self.problem.select(indices).replace_model(model or self.problem.model)
        return create_state(problem, self.is_included[indices], self.on_progress)

    def compute_margins(self, indices: Tensor, *points: Tensor) -> Tensor:
        """Return a row of margins for each of `points`, which have a row for each of `indices`."""
        problem = self.problem.select(indices)
        outputs = problem.evaluate_stacked(points).outputs
        return torch.stack([problem.goal.margin(x).float() for x in outputs]).cpu()

    def run_attack(self, attack: Attack, indices: Tensor | None = None) -> int:
        """Attack `indices`, by default all active examples. Return the number broken."""
        indices = self.active_indices if indices is None else indices[self.is_active[indices]]
        find_points = partial(generate_candidates, attack)
        return self.run_stage(get_registered_id(attack), indices, find_points)

    def run_stage(
        self, stage: str, indices: Tensor, find_points: Callable[[Problem], Tensor]
    ) -> int:
        """Submit the result of `find_points` for `indices`. Return the number broken."""
        if not len(indices):
            return 0
        return self.submit_candidates(stage, indices, find_points(self.problem.select(indices)))

    def submit_candidates(self, stage: str, indices: Tensor, points: Tensor) -> int:
        """Verify one of `points` for each of `indices`. Return the number broken.

        A point outside the region is replaced by the clean input.
        """
        region = self.problem.region.select(indices)
        points = select_per_example(region.contains(points), points, region.origin)
        return self._update_stage(stage, indices, points, None)

    def record_candidates(self, stage: str, indices: Tensor, points: Tensor, margin: Tensor) -> int:
        """Submit allowed `points` whose `margin` is known. `indices` may repeat."""
        margin = margin.float().cpu().nan_to_num(torch.inf, torch.inf, -torch.inf)
        best = find_group_argmax(indices, margin)
        return self._update_stage(stage, indices[best], points[best], margin[best])

    def _update_stage(
        self, stage: str, indices: Tensor, points: Tensor, margin: Tensor | None
    ) -> int:
        stats = self.stages.setdefault(stage, AttackStageStats(stage))
        is_attacked = self._attacked_by_stage.setdefault(stage, torch.zeros_like(self.is_included))
        is_attacked[indices] = True
        stats.attacked, robust_count = int(is_attacked.sum()), self.robust_count
        if len(valid := find_true_indices(self.is_active[indices])):
            margin = None if margin is None else margin[valid]
            self._keep_improved(indices[valid], points[valid], margin)
        broken_count = robust_count - self.robust_count
        stats.broken += broken_count
        self.on_progress()
        return broken_count

    @abstractmethod
    def _keep_improved(self, indices: Tensor, points: Tensor, margin: Tensor | None) -> None:
        """Evaluate allowed points of distinct active examples, and keep those that are worse."""

    def discard_margins(self, indices: Tensor) -> None:  # noqa: B027
        """Reset the margins of `indices`, which bf16 rounding may have overestimated."""


class DeterministicAttackState(AttackState):
    """The state for a deterministic model, where one misclassified input breaks an example."""

    def _keep_improved(self, indices: Tensor, points: Tensor, margin: Tensor | None) -> None:
        if margin is None:
            problem = self.problem.select(indices)
            margin = problem.goal.margin(problem.value(points).outputs).float()
            verdict = verify_candidates(problem, points).is_successful
            margin, verdict = copy_to_host(margin, verdict)
            margin, is_broken = margin.nan_to_num(torch.inf, torch.inf, -torch.inf), verdict
        else:
            is_broken = torch.zeros_like(indices, dtype=torch.bool)
            if len(to_verify := find_true_indices(margin >= 0)):
                problem = self.problem.select(indices[to_verify])
                is_broken[to_verify] = verify_candidates(
                    problem, points[to_verify]
                ).is_successful.cpu()
        if len(unconfirmed := find_true_indices((margin >= 0) & ~is_broken)):
            # bf16 rounding explains most of these. If the margin is still positive in float32, the
            # surrogate and the deployed model disagree.
            (exact_margin,) = self.compute_margins(indices[unconfirmed], points[unconfirmed])
            self.is_unconfirmed[indices[unconfirmed]] |= exact_margin > 0
            margin[unconfirmed] = exact_margin.nan_to_num().clamp_max(0)
        is_improved = is_broken | (margin > self.best_margin[indices])
        improved = find_true_indices(is_improved)
        self.best_point[indices[improved]] = points[improved]
        self.best_margin[indices[improved]] = margin[improved]
        self.error_rate[indices[is_broken]] = 1

    def discard_margins(self, indices: Tensor) -> None:
        self.best_margin[indices[self.is_active[indices]]] = -torch.inf


class StochasticAttackState(AttackState):
    """Keeps the point with the highest error rate, on draws that the attack has not seen.

    An example stays active until it is misclassified on every draw.

    Attributes:
        margin_std: The standard deviation of the margin at `best_point`.
    """

    def __init__(self, problem: Problem, is_included: Tensor, on_progress: ProgressCallback):
        super().__init__(problem, is_included, on_progress)
        self.margin_std = torch.zeros_like(self.best_margin)
        if len(indices := self.active_indices):
            self._keep_improved(indices, self.best_point[indices], None)

    def _keep_improved(self, indices: Tensor, points: Tensor, margin: Tensor | None) -> None:
        model = self.problem.model.replace_eot_samples(1)
        problem = self.problem.select(indices).replace_model(model)
        samples = [problem.value(points).outputs for _ in range(SCREENING_SAMPLES)]
        margins = torch.stack([problem.goal.margin(x).float() for x in samples]).cpu()
        std, mean = torch.std_mean(margins.nan_to_num(0.0, 1e18, -1e18), 0)
        error_rate = torch.zeros_like(mean)
        if len(uncertain := find_true_indices(mean + SAFE_DEVIATIONS * std >= 0)):
            subset, candidates = problem.select(uncertain), points[uncertain]
            results = (verify_candidates(subset, candidates) for _ in range(SELECTION_SAMPLES))
            is_successful = torch.stack([result.is_successful for result in results])
            error_rate[uncertain] = is_successful.float().mean(0).cpu()
        increase = error_rate - self.error_rate[indices]
        is_improved = (increase > 0) | ((increase == 0) & (mean > self.best_margin[indices]))
        improved = indices[is_improved]
        self.best_point[improved] = points[is_improved]
        self.error_rate[improved] = error_rate[is_improved]
        self.best_margin[improved], self.margin_std[improved] = mean[is_improved], std[is_improved]


def create_state(
    problem: Problem,
    is_included: Tensor | None = None,
    on_progress: ProgressCallback = lambda: None,
) -> AttackState:
    """Create the state for the model of `problem`. `is_included` defaults to all examples."""
    if is_included is None:
        is_included = torch.ones(len(problem), dtype=torch.bool, device="cpu")
    state_type = StochasticAttackState if problem.model.is_stochastic else DeterministicAttackState
    return state_type(problem, is_included, on_progress)
