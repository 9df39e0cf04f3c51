"""Checks on an attack that the user chose, made by tracing its queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal
from casemate.attacks.problem import LossAndGradient, LossAndOutputs, Problem
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.evaluation.attack_state import AttackState
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.registry import get_registered_id
from casemate.runtime.device import move_to_device
from casemate.runtime.rows import find_true_indices
from casemate.threats.base import DiscreteRegion, Region

# An attack has not converged if the last tenth of its queries brought this fraction of its gain.
MAX_LATE_GAIN = 0.05
MIN_QUERIES = 2


@dataclass
class _QueryTrace:
    """For each example: whether any query succeeded, and the best margin after each query."""

    has_succeeded: Tensor
    margins: list[Tensor]


@dataclass(frozen=True, eq=False)
class _TracedProblem(Problem):
    """Records every query. It keeps the true region and goal, which an attack may replace."""

    example_indices: Tensor
    true_region: Region
    true_goal: Goal
    trace: _QueryTrace

    def value(self, point: Tensor, *, exact: bool = True) -> LossAndOutputs:
        value = super().value(point, exact=exact)
        self._record_query(point, value.outputs)
        return value

    def slope(self, point: Tensor, *, exact: bool = False) -> LossAndGradient:
        slope = super().slope(point, exact=exact)
        self._record_query(point, slope.outputs)
        return slope

    def _record_query(self, point: Tensor, outputs: Tensor) -> None:
        margin = self.true_goal.margin(outputs).float()
        best = self.trace.margins[-1].scatter_reduce(0, self.example_indices, margin, "amax")
        self.trace.margins.append(best)
        indices, has_succeeded = self.example_indices, self.trace.has_succeeded
        if len(to_verify := find_true_indices((margin >= 0) & ~has_succeeded[indices])):
            problem = Problem(self.model, self.true_region, self.true_goal, self.random)
            result = verify_candidates(problem.select(to_verify), point[to_verify])
            has_succeeded[indices[to_verify[result.is_successful]]] = True


def run_traced_attack(state: AttackState, attack: Attack, diagnostics: Diagnostics) -> None:
    """Run `attack` on `state`, and count silent successes and runs that did not converge."""
    indices = state.active_indices
    problem = state.problem.select(indices)
    no_margin = torch.full((len(indices),), -torch.inf, device=problem.model.device)
    trace = _QueryTrace(torch.zeros_like(no_margin, dtype=torch.bool), [no_margin])
    example_indices = torch.arange(len(indices), device=no_margin.device)
    parts = (problem.model, problem.region, problem.goal, problem.random)
    traced = _TracedProblem(*parts, example_indices, problem.region, problem.goal, trace)
    state.submit_candidates(get_registered_id(attack), indices, generate_candidates(attack, traced))
    is_robust = move_to_device(state.is_robust[indices], no_margin.device)
    silent_count = int((trace.has_succeeded & is_robust).sum())
    diagnostics.record_count("silent-success", silent_count, len(indices))
    margins = trace.margins[1:]
    # A discrete search ends when its moves run out, and may gain most in its last step.
    if len(margins) >= MIN_QUERIES and not isinstance(problem.region, DiscreteRegion):
        late = margins[-1] - margins[-1 - max(1, len(margins) // 10)]
        is_rising = (late > MAX_LATE_GAIN * (margins[-1] - margins[0])) & is_robust
        diagnostics.record_count("incomplete-optimization", int(is_rising.sum()), len(indices))
