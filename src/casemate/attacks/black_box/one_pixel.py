"""Differential evolution over the positions and colours of a few pixels."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.problem import Problem
from casemate.attacks.query_batching import iterate_query_batches
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.randomness import Randomness
from casemate.threats.sparse import L0Ball

DIFFERENCE_WEIGHT = 0.5
CROSSOVER_RATE = 0.7


@register(
    "attack", "one-pixel", paper="Su et al. 2019", cost="population × generations forward passes"
)
@dataclass(frozen=True, kw_only=True)
class OnePixel(Attack):
    """Evolve the positions and colours of as many pixels as the L0 threat allows.

    Args:
        population: Number of candidates for each example.
        generations: Maximum number of generations.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    population: Annotated[int, Interval(ge=4)] = 100
    generations: PositiveInt = 50

    def run(self, problem: Problem) -> Tensor:
        ball, random = problem.region_as(L0Ball), problem.random
        search = MarginSearch(problem.replace_loss("ce"))
        if not search or not ball.max_cells:
            return search.collect_points()
        # A member has a row, a column and a colour for each pixel, as fractions of their ranges.
        gene_count = 2 + ball.to_cells(ball.origin).shape[1]
        shape = self.population, len(search), gene_count, ball.max_cells
        members = random.uniform(ball.origin.new_empty(shape))
        members[:, :, 2:].round_()
        fitness = _evaluate_population(search, members)
        for _ in range(self.generations - 1):
            members, fitness = search.drop_successful(members, fitness, force=True, dim=1)
            if not search:
                break
            children = generate_offspring(members, fitness, random).clamp_(0, 1)
            scores = _evaluate_population(search, children)
            members = children.where((scores >= fitness)[..., None, None], members)
            fitness = torch.maximum(scores, fitness)
        return search.collect_points()


def generate_offspring(members: Tensor, fitness: Tensor, random: Randomness) -> Tensor:
    """Return DE/best/1 offspring of `members`, which like `fitness` is (members, examples, ...)."""
    examples = torch.arange(members.shape[1], device=members.device)
    elite = fitness.topk(max(1, len(members) // 10), dim=0).indices
    base = members[elite[random.integers(len(elite), (len(members),))], examples]
    first, second = (members[random.permutation(len(members))] for _ in range(2))
    mutant = base.add(first - second, alpha=DIFFERENCE_WEIGHT)
    return mutant.where(random.uniform(members) < CROSSOVER_RATE, members)


def _evaluate_population(search: MarginSearch, members: Tensor) -> Tensor:
    """Return the loss of every member, and record each example's best in `search`."""
    losses = []
    for chunk, problem in iterate_query_batches(search.problem, len(members)):
        ball, genes = problem.region_as(L0Ball), members[chunk].flatten(0, 1)
        cells = ball.to_cells(ball.origin).shape[2]
        width = ball.origin.shape[3] if ball.origin.ndim == 4 else cells
        row = (genes[:, 0] * (cells // width)).long().clamp_max_(cells // width - 1)
        column = (genes[:, 1] * width).long().clamp_max_(width - 1)
        point = ball.set_cells(row * width + column, genes[:, 2:])
        loss, outputs = problem.value(point)
        search.record_best_query(point, outputs, problem.goal.margin(outputs))
        losses.append(loss.view(-1, len(search)))
    return torch.cat(losses)
