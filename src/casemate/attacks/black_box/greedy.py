"""Greedy search over the moves of a discrete threat."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.problem import LossAndOutputs, Problem
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import find_group_argmax, find_true_indices
from casemate.threats.base import DiscreteRegion

# About 15,000 tokens: enough to saturate a device, and few enough for a large model's memory.
MAX_BATCH_CHARACTERS = 2**16


@register("attack", "greedy", modalities=("text", "table"), cost="every legal move, each step")
@dataclass(frozen=True, kw_only=True)
class Greedy(Attack):
    """Try every legal move of a discrete threat, keep the best, and repeat.

    Args:
        steps: Maximum number of moves.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    steps: PositiveInt = 100

    def run(self, problem: Problem) -> Tensor:
        problem = problem.replace_loss("margin")
        region = problem.region_as(DiscreteRegion)
        point = region.origin.clone()
        loss, outputs = problem.value(point)
        active = find_true_indices(~problem.goal.reached(outputs))
        for _ in range(self.steps):
            if not len(active):
                break
            parents, moves = region.select(active).moves(point[active])
            if not len(parents):
                break
            examples = active[parents]
            value = evaluate_candidates(problem, examples, moves)
            best = find_group_argmax(examples, value.loss)
            best = best[value.loss[best] > loss[examples[best]]]
            moved = examples[best]
            point[moved], loss[moved] = moves[best], value.loss[best]
            active = moved[~problem.goal.select(moved).reached(value.outputs[best])]
        return point


def evaluate_candidates(
    problem: Problem, example_indices: Tensor, points: Tensor, *, exact: bool = True
) -> LossAndOutputs:
    """Evaluate `points` for `example_indices`, batching texts by length to minimise padding."""
    inputs = problem.region.batch.inputs
    if isinstance(inputs, Tensor):
        return problem.select(example_indices).value(points, exact=exact)
    lengths = torch.tensor([len(text) for text in inputs], device=example_indices.device)
    lengths, order = lengths[example_indices].sort(stable=True)
    _, sizes = (lengths.cumsum(0) // MAX_BATCH_CHARACTERS).unique_consecutive(return_counts=True)
    chunks = order.split(sizes.tolist())
    parts = [problem.select(example_indices[i]).value(points[i], exact=exact) for i in chunks]
    inverse = order.argsort()
    return LossAndOutputs(*(torch.cat(column)[inverse] for column in zip(*parts, strict=True)))
