"""Score-based attacks, which need no gradient and continue only while they gain."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.square import Square
from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.evaluation.attack_state import AttackState
from casemate.evaluation.search.plan import limit_eot_samples
from casemate.models.classifier import Classifier
from casemate.runtime.rows import find_true_indices

TARGET_COUNT = 3
FIRST_ROUND_QUERIES = 64
QUERY_EOT_SAMPLES = 4
# An example gets the next round, of twice the queries, if this multiple of its gain in the last
# one would break it. Without a gradient there is no other search, so the multiple is larger.
GAIN_MULTIPLIER = 4.0
GAIN_MULTIPLIER_WITHOUT_GRADIENT = 12.0


@dataclass(frozen=True)
class TargetedSquare(Attack):
    """Square targeted at the wrong class of this `rank`; untargeted, it pursues the top one."""

    knowledge: ClassVar[Knowledge] = "scores"

    rank: int
    queries: int

    def run(self, problem: Problem) -> Tensor:
        return Square(queries=self.queries).run(build_targeted_problem(problem, self.rank))


def select_target_classes(problem: Problem, rank: int) -> Tensor:
    """Return each example's wrong class of this `rank` by clean logit, under `problem`."""
    logits = problem.value(problem.region.origin).outputs
    return problem.require_goal(Misclassify).rank_wrong_classes(logits, rank + 1)[:, -1]


def build_targeted_problem(problem: Problem, rank: int, model: Classifier | None = None) -> Problem:
    """Target `problem` at the wrong class of this `rank` under `model`, by default its own."""
    targets = select_target_classes(problem.replace_model(model or problem.model), rank)
    return problem.replace_goal(problem.require_goal(Misclassify).replace_target(targets))


def refine_by_queries(
    state: AttackState, model: Classifier, indices: Tensor, max_queries: int
) -> int:
    """Run Square on `model` from the best points of `indices`. Return the number broken."""
    problem, start = _build_query_problem(state, model, indices), state.best_point[indices]
    return _run_rounds(state, problem, indices, start, max_queries, GAIN_MULTIPLIER)


def search_by_queries(state: AttackState, model: Classifier, max_queries: int) -> int:
    """Run Square on `model` from scratch, untargeted and targeted. Return the number broken."""
    broken_count = 0
    for rank in (None, *range(min(TARGET_COUNT, model.class_count - 1) * (model.class_count > 2))):
        if not len(indices := find_true_indices(state.is_robust)):
            break
        problem = _build_query_problem(state, model, indices)
        problem = problem if rank is None else build_targeted_problem(problem, rank)
        start = Square(queries=FIRST_ROUND_QUERIES).run(problem)
        queries = max_queries if rank is None else max_queries // 5
        multiplier = GAIN_MULTIPLIER_WITHOUT_GRADIENT
        broken_count += _run_rounds(state, problem, indices, start, queries, multiplier)
    return broken_count


def _build_query_problem(state: AttackState, model: Classifier, indices: Tensor) -> Problem:
    averaged = limit_eot_samples(model, QUERY_EOT_SAMPLES)
    return state.problem.select(indices).replace_model(averaged).replace_loss("margin")


def _run_rounds(
    state: AttackState,
    problem: Problem,
    indices: Tensor,
    point: Tensor,
    max_queries: int,
    gain_multiplier: float,
) -> int:
    """Run rounds of doubling length from `point`, dropping examples that gain too little."""
    remaining, queries = max_queries // problem.model.eot_samples, FIRST_ROUND_QUERIES
    loss, broken_count = problem.value(point).loss, 0
    while len(indices) and remaining > 1:
        point = Square(queries=min(queries, remaining)).refine_points(problem, point)
        remaining, queries = remaining - queries, 2 * queries
        newly_broken = state.submit_candidates("square", indices, point)
        broken_count += newly_broken
        previous_loss, loss = loss, problem.value(point).loss
        gain = loss - previous_loss
        # Flat scores show no gain, so there only a success is evidence that more queries help.
        is_promising = torch.where(gain == 0, newly_broken > 0, loss + gain_multiplier * gain >= 0)
        kept = find_true_indices(state.is_robust[indices] & is_promising.cpu())
        problem, indices, point, loss = problem.select(kept), indices[kept], point[kept], loss[kept]
    return broken_count
