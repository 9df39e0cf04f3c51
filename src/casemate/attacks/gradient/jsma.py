"""JSMA: changes pairs of pixels that a Jacobian saliency map selects."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack
from casemate.attacks.goals import ClassGoal, Goal, select_target_classes
from casemate.attacks.problem import Problem
from casemate.registry import register
from casemate.threats.sparse import L0Ball

# Pairs are selected among this many cells, since the cost is quadratic in their number.
MAX_PAIR_CANDIDATES = 32


@dataclass(frozen=True, eq=False)
class _WeightedLogits(Goal):
    """A weighted sum of the logits, to take the gradient of."""

    weights: Tensor

    def loss(self, outputs: Tensor) -> Tensor:
        return (outputs * self.weights).sum(1)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.loss(outputs) > 0


@register("attack", "jsma", paper="Papernot et al. 2016", cost="1 gradient for each pixel changed")
@dataclass(frozen=True, kw_only=True)
class Jsma(Attack):
    """Saturate the pair of pixels that best raises one class and lowers the rest, and repeat.

    Without a target, that class is the likeliest wrong one at each step.

    Args:
        direction: The direction in which values may change: up, down or both.
    """

    direction: Literal["both", "up", "down"] = "both"

    def run(self, problem: Problem) -> Tensor:
        max_cells = problem.region_as(L0Ball).max_cells
        problem.require_goal(ClassGoal)
        search = MarginSearch(problem)
        point, outputs = search.problem.region.origin, search.clean_outputs
        for _ in search.iterate_steps(max_cells):
            moved = self._perturb_pair(search.problem, point, outputs)
            if torch.equal(moved, point):
                break
            point, outputs = moved, search.problem.value(moved, exact=False).outputs
            search.update_best(point, outputs)
            point, outputs = search.drop_successful(point, outputs)
        return search.collect_points()

    def _perturb_pair(self, problem: Problem, point: Tensor, outputs: Tensor) -> Tensor:
        ball = problem.region_as(L0Ball)
        targets = select_target_classes(problem.goal, outputs, 1)
        target = problem.require_goal(ClassGoal).classes[:, None] if targets is None else targets
        # Other classes are weighted by probability, so that unlikely ones are ignored.
        rest = outputs.nan_to_num().scatter(1, target, -torch.inf).softmax(1)
        raising, lowering = (
            problem.replace_goal(_WeightedLogits(weights)).slope(point).gradient
            for weights in (torch.zeros_like(rest).scatter_(1, target, 1), -rest)
        )
        low = point if self.direction == "up" else ball.low
        high = point if self.direction == "down" else ball.high
        values = torch.where(raising + lowering > 0, high, low)
        gains = [ball.to_cells(slope * (values - point)).sum(1) for slope in (raising, lowering)]
        is_unused = ~ball.mark_changed(point)
        remaining = ball.radius - (~is_unused).sum(1)
        is_selected = _select_salient_pair(gains[0] * is_unused, gains[1] * is_unused, remaining)
        cells = ball.to_cells(values).where(is_selected[:, None], ball.to_cells(point))
        return cells.reshape(point.shape)


def _select_salient_pair(
    target_gains: Tensor, other_gains: Tensor, remaining_budget: Tensor
) -> Tensor:
    """Return a mask of the most salient pair, or of the best cell if no pair is salient or fits."""
    count = min(MAX_PAIR_CANDIDATES, target_gains.shape[1])
    total, cells = (target_gains + other_gains).topk(count)
    saliency = (total[:, :, None] > 0) & (total[:, None] > 0)
    for gain in (target_gains.gather(1, cells), other_gains.gather(1, cells)):
        saliency = saliency * (gain[:, :, None] + gain[:, None]).clamp_min(0)
    best, index = saliency.triu(1).flatten(1).max(1)
    index = index * ((best > 0) & (remaining_budget >= 2))
    pair = cells.gather(1, torch.stack([index // count, index % count], 1))
    is_useful = (total[:, :1] > 0) & (remaining_budget[:, None] >= 1)
    mask = torch.zeros_like(target_gains, dtype=torch.bool)
    return mask.scatter_(1, pair, is_useful.expand_as(pair))
