"""Sparse-PGD: gradient search under an L0 threat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch, run_targeted_restarts
from casemate.attacks.base import Attack
from casemate.attacks.problem import Problem
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import normalise_examples, select_per_example
from casemate.threats.sparse import L0Ball

VALUE_STEP = 0.25
MASK_STEP = 0.25
MAX_STALLED_STEPS = 3


@register("attack", "sparse-pgd", paper="Zhong et al. 2024", cost="steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class SparsePgd(Attack):
    """Optimise a value for every pixel, and a ranking that selects the pixels to change.

    The ranking is resampled whenever the selection stops changing.

    Args:
        steps: Number of steps in each restart.
        restarts: Number of runs. The first is untargeted; each other targets one wrong class.
        projected: Update only the selected values. By default all values are updated.
    """

    steps: PositiveInt = 100
    restarts: PositiveInt = 4
    projected: bool = False

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(L0Ball)
        return run_targeted_restarts(problem, self.restarts, self._run_restart)

    def _run_restart(self, problem: Problem, search: MarginSearch) -> None:
        ball, random = problem.region_as(L0Ball), problem.random
        count = ball.max_cells
        span, clean = ball.to_cells(ball.high - ball.low), ball.to_cells(ball.origin - ball.low)
        clean = clean / span.clamp_min(torch.finfo(span.dtype).tiny)
        values = random.uniform(span)
        bias = torch.zeros_like(span[:, 0]).masked_fill_(~ball.is_editable, -torch.inf)
        ranking = random.normal(bias) + bias
        used, stalled = torch.zeros_like(bias), torch.zeros_like(ball.radius)
        for _ in search.iterate_steps(self.steps):
            ball = problem.region_as(L0Ball)
            indices = ranking.topk(count).indices
            point = ball.set_cells(indices, values.take_along_dim(indices[:, None], 2))
            slope = problem.slope(point)
            search.update_best(point, slope.outputs)

            previous, used = used, torch.zeros_like(used).scatter_(1, indices, 1)
            is_same = (used.gather(1, indices) == previous.gather(1, indices)).all(1)
            stalled = (stalled + 1) * is_same
            gradient, weight = ball.to_cells(slope.gradient) * span, ranking.sigmoid()
            gain = (gradient * (values - clean)).sum(1) * weight * (1 - weight)
            ranking.add_(normalise_examples(gain, 2), alpha=MASK_STEP * gain.shape[1] ** 0.5)
            direction = gradient.sign() * used[:, None] if self.projected else gradient.sign()
            values.add_(direction, alpha=VALUE_STEP).clamp_(0, 1)
            resampled = random.normal(bias) + bias
            ranking = select_per_example(stalled >= MAX_STALLED_STEPS, resampled, ranking)
            state = search.drop_successful(
                problem, span, clean, values, bias, ranking, used, stalled
            )
            problem, span, clean, values, bias, ranking, used, stalled = state
