"""Runs other attacks on a sample of the search's survivors, and on more if they succeed."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.black_box.random_noise import RandomNoise
from casemate.attacks.black_box.square import Square
from casemate.attacks.gradient.apgd import ApgdCe
from casemate.attacks.gradient.pgd import Fgsm
from casemate.attacks.verification import generate_candidates
from casemate.evaluation.attack_state import AttackState
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.search.black_box import QUERY_EOT_SAMPLES
from casemate.evaluation.search.budgeted import BudgetedSearch
from casemate.evaluation.search.plan import limit_eot_samples
from casemate.evaluation.search.portfolio import GROWTH_FACTOR, expand_attacked_set
from casemate.models.classifier import Classifier
from casemate.registry import get_registered_id

MIN_APGD_STEPS = 12

# A score-based attack beats the search on an example if it gains MIN_RELATIVE_GAIN more margin.
# The gradients are suspect if it does so on MIN_IMPROVED_FRACTION of the sample.
MIN_RELATIVE_GAIN = 0.1
MIN_IMPROVED_FRACTION = 0.25

# A pruned search is first checked with this fraction of the queries. That suffices unless the
# queries gain MAX_SCREENING_GAIN of the search's gain on as many examples as a finding needs.
SCREENING_QUERY_FRACTION = 1 / 9
MAX_SCREENING_GAIN = 0.7


def run_cross_checks(
    search: BudgetedSearch, query_model: Classifier, diagnostics: Diagnostics
) -> bool:
    """Cross-check `search`, querying `query_model`. Return whether the gradients are suspect."""
    state, effort = search.state, search.effort
    survivor_count = state.robust_count
    if not survivor_count:
        return False
    size = max(search.sample_size, math.ceil(effort.cross_check_fraction * survivor_count))
    indices = _sample_survivors(state, size)
    query_model = limit_eot_samples(query_model, QUERY_EOT_SAMPLES)
    min_improved = max(2, MIN_IMPROVED_FRACTION * len(indices))

    def run_attack(attack: Attack, indices: Tensor) -> Tensor:
        problem = state.problem.select(indices)
        model = query_model if attack.knowledge == "scores" else problem.model
        return generate_candidates(attack, problem.replace_model(model))

    def submit_attack(attack: Attack, indices: Tensor) -> int:
        points = run_attack(attack, indices)
        return state.submit_candidates(get_registered_id(attack), indices, points)

    def run_suite(queries: int) -> dict[str, _CheckResult]:
        attacks = _list_attacks(queries, query_model.is_stochastic)
        points = [run_attack(attack, indices) for attack in attacks.values()]
        references = state.problem.region.origin[indices], state.best_point[indices]
        margins = state.compute_margins(indices, *references, *points)
        results = zip(attacks.items(), points, margins[2:], strict=True)
        return {
            k: _CheckResult(attack, x, m, margins[0], margins[1]) for (k, attack), x, m in results
        }

    queries = effort.cross_check_queries // query_model.eot_samples
    min_competitive = min(min_improved, len(indices))
    results = run_suite(math.ceil(SCREENING_QUERY_FRACTION * queries)) if search.prunes else {}
    if not results or results["black-box-wins"].count_competitive() >= min_competitive:
        results = run_suite(queries)
    improved_counts = dict.fromkeys(results, 0)
    for rule_id, result in results.items():
        is_compared = result.attack.knowledge == "scores" and not query_model.is_stochastic
        if is_compared and (is_improved := result.mark_improved()).sum() >= min_improved:
            # Most survivors had only a few steps, so extend their search first.
            search.extend_search(indices[is_improved])
            (searched,) = state.compute_margins(indices, state.best_point[indices])
            improved_counts[rule_id] = int(result._replace(searched=searched).mark_improved().sum())
    # Merged last, so that one attack's success cannot hide another's.
    for rule_id, (attack, points, margin, *_) in results.items():
        stage = get_registered_id(attack)
        if search.is_ordinary:
            broken_count = state.record_candidates(stage, indices, points, margin)
        else:
            broken_count = state.submit_candidates(stage, indices, points)
        if improved_counts[rule_id] >= min_improved:
            diagnostics.record_count(rule_id, improved_counts[rule_id], len(indices))
            continue
        if broken_count:
            submit = partial(submit_attack, attack)
            broken_count += expand_attacked_set(state, GROWTH_FACTOR * len(indices), submit)
        diagnostics.record_count(rule_id, broken_count, survivor_count)
    return max(improved_counts.values()) >= min_improved


class _CheckResult(NamedTuple):
    """An attack's points and their `margin`, beside the clean margin and that of the search."""

    attack: Attack
    points: Tensor
    margin: Tensor
    clean: Tensor
    searched: Tensor

    def mark_improved(self) -> Tensor:
        min_gain = MIN_RELATIVE_GAIN * (self.margin - self.clean).abs() + 1e-3 * self.clean.abs()
        return self.margin - self.searched > min_gain

    def count_competitive(self) -> int:
        max_gain = MAX_SCREENING_GAIN * (self.searched - self.clean)
        return int((~(self.margin - self.clean < max_gain)).sum())


def _list_attacks(queries: int, is_stochastic: bool) -> dict[str, Attack]:
    """Return the attack of each diagnostic rule, for a budget of `queries`."""
    square = Square(queries=max(2, queries))
    if is_stochastic:
        # Noise would decide any comparison of single candidates, so only breaks count.
        return {"black-box-wins": square}
    return {
        "one-step-wins": Fgsm(),
        "random-wins": RandomNoise(samples=max(1, queries // 8)),
        "black-box-wins": square,
        "incomplete-optimization": ApgdCe(steps=max(MIN_APGD_STEPS, queries // 8)),
    }


def _sample_survivors(state: AttackState, count: int) -> Tensor:
    """Sample `count` survivors: half with the highest margins, and half at random."""
    ranked = state.find_nearest(len(state.is_included))
    nearest, others = ranked[: count // 2], ranked[count // 2 :]
    drawn = state.problem.random.permute_on_host(len(others))[: count - len(nearest)]
    return torch.cat([nearest, others[drawn]])
