"""Attacks that warp an image within a flow threat."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch, run_targeted_restarts
from casemate.attacks.base import Attack
from casemate.attacks.problem import Problem
from casemate.attacks.schedules import anneal_cosine
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import normalise_examples, spread
from casemate.threats.balls import LinfBall
from casemate.threats.flow import FlowRegion

ADAM_BETAS = (0.9, 0.999)
MOMENTUM = 0.8


@register(
    "attack", "stadv", paper="Xiao et al. 2018", modalities=("image",), cost="steps gradients"
)
@dataclass(frozen=True, kw_only=True)
class StAdv(Attack):
    """Optimise a smooth warp with Adam on the margin minus the flow's total variation.

    Args:
        steps: Number of Adam steps from the zero flow.
        step_size: Learning rate as a fraction of the budget.
        smoothness: Weight of the total variation, which is measured in units of the budget.
    """

    steps: PositiveInt = 100
    step_size: NonNegativeFloat = 0.2
    smoothness: NonNegativeFloat = 0.0025

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(FlowRegion)
        return run_targeted_restarts(problem.replace_loss("margin"), 1, self._run_restart)

    def _run_restart(self, problem: Problem, search: MarginSearch) -> None:
        flow = problem.region.origin
        mean, square = torch.zeros_like(flow), torch.zeros_like(flow)
        for step in search.iterate_steps(self.steps):
            region = problem.region_as(FlowRegion)
            radius = spread(region.radius, flow)
            slope = problem.slope(flow)
            search.update_best(flow, slope.outputs)
            weight = self.smoothness / radius.clamp_min(1e-12)
            ascent = slope.gradient - weight * _compute_variation_gradient(flow)
            mean.lerp_(ascent, 1 - ADAM_BETAS[0])
            square.lerp_(ascent.square(), 1 - ADAM_BETAS[1])
            first_bias, second_bias = (1 - beta ** (step + 1) for beta in ADAM_BETAS)
            rate = self.step_size * second_bias**0.5 / first_bias
            flow = region.project(flow + rate * radius * mean / (square.sqrt() + 1e-8))
            problem, flow, mean, square = search.drop_successful(problem, flow, mean, square)
        if search:
            search.update_best(flow, problem.value(flow).outputs)


def _compute_variation_gradient(flow: Tensor) -> Tensor:
    """Return the gradient of the total variation of `flow` over four-neighbourhoods."""
    gradient = torch.zeros_like(flow)
    for axis in (2, 3):
        gap = flow.diff(dim=axis)
        term = 2 * gap * (gap.square().sum(1, keepdim=True) + 1e-10).rsqrt()
        gradient.narrow(axis, 1, gap.shape[axis]).add_(term)
        gradient.narrow(axis, 0, gap.shape[axis]).sub_(term)
    return gradient


@register("attack", "flow-search", modalities=("image",), cost="steps × restarts gradients")
@dataclass(frozen=True, kw_only=True)
class FlowSearch(Attack):
    """Move each pixel to the reachable extreme colour that best aligns with the gradient.

    The gradient with respect to the flow is local, and zero in uniform areas. The gradient with
    respect to the colours lets a pixel move in any direction.

    Args:
        steps: Number of steps in each restart.
        restarts: Number of runs. The first is untargeted; each other targets one wrong class.
    """

    steps: PositiveInt = 40
    restarts: PositiveInt = 4

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(FlowRegion)
        return run_targeted_restarts(problem, self.restarts, self._run_restart)

    def _run_restart(self, problem: Problem, search: MarginSearch) -> None:
        region = problem.region_as(FlowRegion)
        offsets = _list_flow_vertices(region)
        flows = (region.project(offset + region.origin) for offset in offsets.unbind(1))
        colours = torch.stack([region.render(flow).x for flow in flows], 1)
        ball = LinfBall(region.batch, region.radius, region.low, region.high)
        problem = problem.replace_region(ball)
        choice = problem.random.integers(offsets.shape[1], colours[:, 0, :1].shape)
        ascent = torch.zeros_like(region.batch.x)
        for step in search.iterate_steps(self.steps + 1):
            image = colours.take_along_dim(choice[:, None], 1)[:, 0]
            flow = region.project(offsets.take_along_dim(choice[:, None], 1)[:, 0])
            slope = problem.slope(image)
            search.update_best(flow, slope.outputs)
            ascent.lerp_(normalise_examples(slope.gradient, 2), 1 - MOMENTUM)
            best = (colours * ascent[:, None]).sum(2).max(1, keepdim=True).indices
            is_updated = problem.random.uniform(image[:, :1]) < anneal_cosine(step / self.steps)
            choice = best.where(is_updated, choice)
            state = problem, region, offsets, colours, choice, ascent
            problem, region, offsets, colours, choice, ascent = search.drop_successful(*state)


def _list_flow_vertices(region: FlowRegion) -> Tensor:
    """Return the flows at which interpolation can peak, as (examples, count, 2, 1, 1).

    These are the bounds and integer offsets between them: all of those up to a radius of 2 pixels.
    """
    levels = []
    for scale in region.pixels_per_unit.flatten():
        inner = (region.radius * scale / 2).ceil() / scale
        radii = [region.radius, inner] if (inner < region.radius).any() else [region.radius]
        levels.append([torch.zeros_like(inner), *radii, *(-radius for radius in radii)])
    pairs = [torch.stack(pair, 1) for pair in itertools.product(*levels)]
    return torch.stack(pairs, 1)[..., None, None]
