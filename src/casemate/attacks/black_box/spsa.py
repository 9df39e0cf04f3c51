"""SPSA: ascent along a gradient that is estimated from the scores alone."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.random_search import select_search_loss
from casemate.attacks.problem import Problem
from casemate.attacks.query_batching import iterate_query_batches
from casemate.attacks.schedules import anneal_cosine
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import normalise_examples, spread
from casemate.threats.balls import Ball

MOMENTUM = 0.9


@register("attack", "spsa", paper="Uesato et al. 2018", cost="2 × samples × steps forward passes")
@dataclass(frozen=True, kw_only=True)
class Spsa(Attack):
    """Estimate the gradient from pairs of opposite random probes, and step along it.

    Args:
        steps: Maximum number of steps.
        samples: Number of probe pairs in each step.
        spacing: Probe offset as a fraction of each value's range (of the budget, if unbounded).
            It must exceed any quantisation step of the model.
        step_size: Initial step size as a fraction of the budget. It decays to zero.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    steps: PositiveInt = 100
    samples: PositiveInt = 128
    spacing: Annotated[float, Interval(ge=1e-6, le=1)] = 0.01
    step_size: NonNegativeFloat = 0.5

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(Ball)
        search = MarginSearch(select_search_loss(problem))
        point = search.problem.region.origin
        momentum = torch.zeros_like(point)
        for step in search.iterate_steps(self.steps):
            problem = search.problem
            gradient = self._estimate_gradient(problem, point)
            momentum.lerp_(normalise_examples(gradient, 2), 1 - MOMENTUM)
            size = self.step_size * anneal_cosine(step / self.steps)
            point = problem.region_as(Ball).ascend(point, momentum, size)
            search.update_best(point, problem.value(point).outputs)
            point, momentum = search.drop_successful(point, momentum, force=True)
        return search.collect_points()

    def _estimate_gradient(self, problem: Problem, point: Tensor) -> Tensor:
        """Estimate the gradient at `point`, up to a factor for each example."""
        ball, random = problem.region_as(Ball), problem.random
        span = ball.high - ball.low
        offset = self.spacing * span.where(span.isfinite(), spread(ball.radius, span))
        above, below = ball.clip(point + offset), ball.clip(point - offset)
        total = torch.zeros_like(point)
        for chunk, repeated in iterate_query_batches(problem, self.samples):
            # The examples share their probes, since sampling them costs as much as a small model.
            signs = random.sample_signs(point.new_empty(chunk.stop - chunk.start, *point.shape[1:]))
            is_up = signs[:, None] > 0
            seed = int(random.integers(2**62, ())) if problem.model.eot_samples > 1 else None
            losses = []
            for probe in (above.where(is_up, below), below.where(is_up, above)):
                # Both probes of a pair use the same model noise, which then cancels.
                with nullcontext() if seed is None else fork_global_rng(seed, point.device):
                    losses.append(repeated.value(probe.flatten(0, 1)).loss)
            change = (losses[0] - losses[1]).nan_to_num(0, 0, 0).view(len(signs), -1).to(signs)
            total += torch.tensordot(change, signs, ([0], [0]))
        return (total / offset).where(offset > 0, 0)
