"""Adversarial training with a score-based, gradient-free attack."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.one_pixel import generate_offspring
from casemate.attacks.problem import Problem
from casemate.attacks.query_batching import iterate_query_batches
from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.methods.registration import register_other_adversary_method
from casemate.methods.shared.session_utils import measure_accuracy
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import select_per_example
from casemate.threats.base import ContinuousRegion


@dataclass(frozen=True)
class DifferentialEvolution(Attack):
    """Differential evolution among the points of any continuous threat."""

    knowledge: ClassVar[Knowledge] = "scores"

    population: int
    generations: int

    def run(self, problem: Problem) -> Tensor:
        initial = torch.stack(list(self._sample_population(problem)))
        members, fitness = _project_and_score(problem, initial)
        for _ in range(self.generations - 1):
            offspring = generate_offspring(members, fitness, problem.random)
            children, scores = _project_and_score(problem, offspring)
            is_fitter = (scores >= fitness).flatten()
            members = select_per_example(is_fitter, children.flatten(0, 1), members.flatten(0, 1))
            members, fitness = members.view_as(children), torch.maximum(scores, fitness)
        return members[fitness.argmax(0), torch.arange(len(problem), device=members.device)]

    def _sample_population(self, problem: Problem) -> Iterator[Tensor]:
        """Yield steps towards other examples, which raise the loss more than noise does."""
        region, random = problem.region_as(ContinuousRegion), problem.random
        for _ in range(self.population):
            direction = region.origin[random.permutation(len(problem))] - region.sample(random)
            yield region.ascend(region.origin, direction, 1.0)


def _project_and_score(problem: Problem, members: Tensor) -> tuple[Tensor, Tensor]:
    """Project `members` into the threat, and return them with their losses."""
    points, losses = [], []
    for chunk, repeated in iterate_query_batches(problem, len(members)):
        points.append(repeated.region_as(ContinuousRegion).project(members[chunk].flatten(0, 1)))
        losses.append(repeated.value(points[-1], exact=False).loss)
    return torch.cat(points).view_as(members), torch.cat(losses).view(members.shape[:2])


@register_other_adversary_method(
    "evolutionary",
    paper="after Zhao et al. 2022",
    cost="population × generations forward, and 1 pass",
    standing="baseline",
    departs="The survey proposes an evolutionary attacker without an algorithm. This is the "
    "one-pixel attack's differential evolution, initialised with steps towards other examples.",
)
@dataclass(frozen=True, kw_only=True)
class Evolutionary(Method):
    """Train on the fittest of a population of perturbations; much weaker than PGD in a norm ball.

    Training computes no input gradient. Checkpoints are selected by `evolved`, the accuracy under
    the same attack. The threat must be continuous.

    Args:
        population: Perturbations for each example.
        generations: Number of times the population is scored.
    """

    judged_by: ClassVar[str] = "evolved"

    population: Annotated[int, Interval(ge=4)] = 6
    generations: PositiveInt = 3

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return session.attack(batch, self._build_attack())

    def validate(self, session: Session) -> dict[str, float]:
        evolved = measure_accuracy(session, self._build_attack())
        return super().validate(session) | {"evolved": evolved}

    def _build_attack(self) -> DifferentialEvolution:
        return DifferentialEvolution(self.population, self.generations)
