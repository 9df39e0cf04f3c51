"""A fallback to queries, for a single attack on a model without a usable gradient."""

from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor

from casemate.attacks.base import Attack, Best
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.attacks.verification import generate_candidates
from casemate.evaluation.config import AuditConfig
from casemate.evaluation.search.plan import SearchPlan
from casemate.runtime.rows import find_true_indices


@dataclass(frozen=True)
class QueryFallback(Attack):
    """Runs `attack`, then the score-based attacks of `config` on the surviving examples."""

    attack: Attack
    config: AuditConfig

    def run(self, problem: Problem) -> Tensor:
        point = generate_candidates(self.attack, problem)
        best = Best(problem.goal, point)
        best.offer(point, problem.value(point).outputs)
        for attack in self.config.list_score_based_attacks(problem.region):
            if not len(indices := find_true_indices(best.margin < 0)):
                break
            remaining = problem.select(indices)
            # Attacks that choose their own target class do not support a targeted goal.
            with suppress(UnsupportedProblemError):
                point = generate_candidates(attack, remaining)
                best.offer(point, remaining.value(point).outputs, indices)
        return best.point


def add_query_fallback(config: AuditConfig, plans: tuple[SearchPlan, ...]) -> Attack:
    """Return the attack of `config`, followed by queries if `plans` lack a complete gradient."""
    assert config.attack is not None
    if config.uses_own_gradient or all(plan.has_complete_gradient for plan in plans):
        return config.attack
    # A partial gradient does most of the work.
    has_gradient = all(plan.has_agreeing_gradient for plan in plans)
    return QueryFallback(config.attack, config.copy_with_quick_effort() if has_gradient else config)
