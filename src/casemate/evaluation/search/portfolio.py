"""Divides the search of an Lp ball between a model's surrogates."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.evaluation.attack_state import AttackState, StochasticAttackState
from casemate.evaluation.effort import Effort
from casemate.evaluation.search.budgeted import BudgetedSearch
from casemate.evaluation.search.eot import EotSearch
from casemate.evaluation.search.plan import SearchPlan
from casemate.models.classifier import Classifier

# Other surrogates get a full search until they have cost this multiple of the best one's.
SECONDARY_COST_FACTOR = 1.5
SPOT_CHECK_SAMPLE_SIZE = 8
SPOT_CHECK_STEPS = 16
GROWTH_FACTOR = 4
CHANCE_BREAK_FRACTION = 0.15
# The gradient of a discontinuous or random model varies from step to step.
MOMENTUM = 0.5


def run_portfolio(state: AttackState, plan: SearchPlan, effort: Effort) -> BudgetedSearch:
    """Search `state` with the best surrogate of `plan`, then with others while they succeed.

    Return the search with the best surrogate, which is the model of `state`.
    """
    passes = state.problem.model.passes
    initial_cost = passes.total
    is_stochastic = state.problem.model.is_stochastic
    is_ordinary = not (plan.is_suspect or is_stochastic)
    search = BudgetedSearch(state, effort, MOMENTUM * is_stochastic, is_ordinary=is_ordinary)
    search.run()
    best_search = search
    cost_limit = passes.total + SECONDARY_COST_FACTOR * (passes.total - initial_cost)
    for index, surrogate in enumerate(plan.surrogates[1:], start=1):
        if not state.is_robust.any():
            break
        is_promising = (plan.is_suspect or is_stochastic) and index < plan.strong_count
        is_scheduled = is_promising and passes.total < cost_limit
        if is_scheduled or (not is_stochastic and _run_spot_check(state, surrogate)):
            cost_before, momentum = passes.total, MOMENTUM * (is_stochastic or index % 2)
            survivor_count = state.robust_count
            secondary, broken_count = _run_secondary_search(surrogate, search, momentum)
            # A random model's examples cross to a majority of errors by chance too.
            if broken_count > is_stochastic * CHANCE_BREAK_FRACTION * survivor_count:
                cost_limit += passes.total - cost_before
                best_search = secondary
    if isinstance(state, StochasticAttackState):
        problem = state.problem.replace_model(best_search.problem.model)
        EotSearch(state, problem, best_search.smoothing, effort).run()
    elif plan.is_suspect:
        # With masked gradients, a few steps rank the examples less reliably.
        count = math.ceil(state.robust_count / GROWTH_FACTOR)
        expand_attacked_set(state, count, search.extend_search)
    return search


def expand_attacked_set(state: AttackState, count: int, attack: Callable[[Tensor], int]) -> int:
    """Run `attack` on the `count` nearest examples of `state`, then on more while any break."""
    is_attacked, total = torch.zeros_like(state.is_included), 0
    while True:
        ranked = state.find_nearest(len(is_attacked))
        indices = ranked[~is_attacked[ranked]][: max(count, SPOT_CHECK_SAMPLE_SIZE)]
        broken_count = attack(indices) if len(indices) else 0
        if not broken_count:
            return total
        is_attacked[indices], total = True, total + broken_count
        count = GROWTH_FACTOR * len(indices)


def _run_secondary_search(
    surrogate: Classifier, primary: BudgetedSearch, momentum: float
) -> tuple[BudgetedSearch, int]:
    """Search the survivors of `primary` again. Return the search and the number broken."""
    state, stage = primary.state, str(surrogate.surrogate)
    subset = state.copy_subset(indices := state.active_indices, surrogate)
    search = BudgetedSearch(subset, primary.effort, momentum)
    search.run()
    broken_count = state.submit_candidates(stage, indices, subset.best_point)
    best_surrogate = state.problem.model.surrogate
    if surrogate.surrogate.is_proxy and surrogate.surrogate.head != best_surrogate.head:
        # A proxy finds the right region, and the best surrogate refines the point.
        broken_count += primary.refine_points(stage, indices, subset.best_point)
    return search, broken_count


def _run_spot_check(state: AttackState, surrogate: Classifier) -> bool:
    """Return whether a short run on `surrogate` breaks one of the nearest examples."""
    indices = state.find_nearest(SPOT_CHECK_SAMPLE_SIZE)
    problem = state.problem.select(indices).replace_model(surrogate)
    pgd = AnnealedPgd(SPOT_CHECK_STEPS, smoothing=1.0, first_step=1.0)
    best, _ = pgd.run(problem, problem.region.sample(problem.random))
    return state.submit_candidates(str(surrogate.surrogate), indices, best.point) > 0
