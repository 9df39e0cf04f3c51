"""The sequence of attacks and diagnostics for one member of a threat."""

import math
from collections.abc import Callable
from functools import partial

from casemate.evaluation.attack_state import AttackState
from casemate.evaluation.config import AuditConfig
from casemate.evaluation.diagnostics.binarization import check_binarization
from casemate.evaluation.diagnostics.cross_check import run_cross_checks
from casemate.evaluation.diagnostics.gradients import (
    check_gradients_exist,
    check_label_leaking,
    check_opaque_decision,
    check_proxy_fidelity,
    check_survivors,
)
from casemate.evaluation.diagnostics.query_trace import run_traced_attack
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.search.black_box import refine_by_queries, search_by_queries
from casemate.evaluation.search.budgeted import SAMPLE_SIZE, BudgetedSearch
from casemate.evaluation.search.plan import SearchPlan
from casemate.evaluation.search.portfolio import GROWTH_FACTOR, expand_attacked_set, run_portfolio
from casemate.threats.text.word_swap import WordRegion

CROSS_CHECK_SAMPLE_SIZE = 64
GRADIENT_FAILURES = ("unavailable-gradients", "partial-gradient", "opaque-decision")


def run_attacks(
    state: AttackState,
    plan: SearchPlan,
    config: AuditConfig,
    diagnostics: Diagnostics | None = None,
) -> None:
    """Attack the active examples of `state`. Without `diagnostics` this is a side measurement."""
    attacked_count, region, search = state.robust_count, state.problem.region, None
    if not state.is_active.any():
        return
    if diagnostics and config.has_gradients(region):
        check_gradients_exist(state.problem, plan, diagnostics)
    if config.attack and diagnostics and not state.problem.model.is_stochastic:
        run_traced_attack(state, config.attack, diagnostics)
    elif config.attack or not config.can_search(region):
        _run_suite(state, plan, config)
    else:
        search = run_portfolio(state, plan, config.effort) if plan.has_agreeing_gradient else None
        _run_black_box(state, plan, config, search, diagnostics)
        if diagnostics and search and not search.has_converged:
            diagnostics.record_count("incomplete-optimization", state.robust_count, attacked_count)
    if diagnostics:
        sample_size = search.sample_size if search else SAMPLE_SIZE
        _run_diagnostics(state, plan, config, diagnostics, attacked_count, sample_size)


def _run_suite(state: AttackState, plan: SearchPlan, config: AuditConfig) -> None:
    """Run the chosen attack, or the fixed suite where `BudgetedSearch` does not apply."""
    region = state.problem.region
    attacks = config.list_attacks(region)
    for attack in attacks:
        state.run_attack(attack)
    if config.attack or not config.has_gradients(region):
        return
    white_box = [attack for attack in attacks if attack.knowledge == "white-box"]
    for surrogate in plan.surrogates[1:]:
        for attack in white_box:
            subset = state.copy_subset(indices := state.active_indices, surrogate)
            if not len(indices) or not subset.run_attack(attack):
                break
            state.submit_candidates(str(surrogate.surrogate), indices, subset.best_point)
    if not plan.has_agreeing_gradient and len(white_box) == len(attacks):
        for attack in config.list_score_based_attacks(region):
            state.run_attack(attack)


def _run_black_box(
    state: AttackState,
    plan: SearchPlan,
    config: AuditConfig,
    search: BudgetedSearch | None,
    diagnostics: Diagnostics | None,
) -> None:
    """Query all survivors if gradients fail, or the nearest ones if gradients are suspect."""
    model, queries = plan.query_model, config.effort.queries
    survivor_count, broken_count = state.robust_count, 0
    is_unreliable = search is None
    if search and diagnostics:
        is_unreliable = run_cross_checks(search, model, diagnostics)
        check_opaque_decision(state, plan, diagnostics)
        is_unreliable |= any(map(diagnostics.is_triggered, GRADIENT_FAILURES))
    if is_unreliable:
        broken_count += search_by_queries(state, model, queries)
    if is_unreliable or plan.is_suspect:
        refine = partial(refine_by_queries, state, model, max_queries=queries)
        count = math.ceil(state.robust_count / GROWTH_FACTOR)
        broken_count += expand_attacked_set(state, count, refine)
    if diagnostics and search:
        diagnostics.record_count("black-box-refines", broken_count, survivor_count)


def _run_diagnostics(
    state: AttackState,
    plan: SearchPlan,
    config: AuditConfig,
    diagnostics: Diagnostics,
    attacked_count: int,
    sample_size: int,
) -> None:
    problem, region = state.problem, state.problem.region
    diagnostics.record_count("transfer-failure", state.unconfirmed_count, attacked_count)
    if not state.is_robust.any():
        return
    is_searchable = config.can_search(region)
    if config.attack and (is_searchable or isinstance(region, WordRegion)):
        check_chosen_attack(state, plan, config, diagnostics, run_attacks)
    if not config.attack and config.has_gradients(region):
        check_proxy_fidelity(state, plan, diagnostics)
    if not (is_searchable and diagnostics.includes_model_checks):
        return
    check_survivors(state, diagnostics, sample_size)
    if not problem.model.is_stochastic:
        check_label_leaking(state, diagnostics)
        if config.effort.has_binarization_test:
            check_binarization(problem, partial(_attack_binarized_model, config), diagnostics)


def _attack_binarized_model(config: AuditConfig, state: AttackState) -> None:
    run_attacks(state, SearchPlan.from_model(state.problem.model), config)


def check_chosen_attack(
    state: AttackState,
    plan: SearchPlan,
    config: AuditConfig,
    diagnostics: Diagnostics,
    search: Callable[[AttackState, SearchPlan, AuditConfig], object],
) -> None:
    """Count survivors in `state` that a short `search` breaks. `state` is not changed."""
    # The reported figure must remain that of the chosen attack.
    if len(indices := state.find_nearest(CROSS_CHECK_SAMPLE_SIZE)):
        subset = state.copy_subset(indices, plan.best)
        search(subset, plan, config.copy_for_cross_check())
        missed_count = int((subset.error_rate - state.error_rate[indices] > 0.5).sum())
        diagnostics.record_count("weak-attack", missed_count, state.robust_count)
