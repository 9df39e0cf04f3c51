"""Measures the loss around a few audited examples, for the report's plots."""

from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from casemate.attacks.base import Best
from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.problem import Problem
from casemate.data.examples import Examples
from casemate.data.sampling import list_varied_indices
from casemate.evaluation.config import SEARCHABLE_REGIONS
from casemate.evaluation.measurements.landscape_result import (
    LossLandscape,
    LossPlane,
    LossTrajectory,
)
from casemate.evaluation.model_analysis import ModelAnalysis
from casemate.evaluation.result import ExampleResults
from casemate.models.classifier import Classifier, PassCounter
from casemate.models.stages import list_stages
from casemate.runtime.device import copy_to_host
from casemate.runtime.randomness import Randomness, derive_seed, fork_global_rng
from casemate.runtime.rows import flatten_examples, spread
from casemate.threats.balls import Ball
from casemate.threats.base import ContinuousRegion

STEPS = 10
PLANE_EXTENT = 2.0
MAX_PASS_FRACTION = 0.02
# A value of weights × input values × passes that takes negligible time.
NEGLIGIBLE_WORK = 3e11


class LandscapeSize(NamedTuple):
    """A `grid_size` of 4k + 1 puts points at the clean input and at the edge of the threat."""

    plane_count: int
    grid_size: int
    trajectory_count: int

    @property
    def pass_count(self) -> int:
        return self.plane_count * self.grid_size**2 + self.trajectory_count * 2 * (STEPS + 2)


SIZES = (LandscapeSize(3, 17, 12), LandscapeSize(2, 13, 6), LandscapeSize(1, 9, 2))


def measure_loss_landscape(
    analysis: ModelAnalysis, results: ExampleResults, audit_pass_count: int
) -> LossLandscape | None:
    """Measure around a few `results`; None if misleading, or costly beside `audit_pass_count`."""
    model, examples = analysis.model, analysis.examples
    # A random model has no fixed loss surface, and with detectors an error is not a success.
    has_surface = not (model.is_stochastic or model.detector_score_count)
    if examples.input_shape is None or not has_surface or not results.correct.any():
        return None
    pass_limit = _compute_pass_limit(model, examples, audit_pass_count)
    size = next((size for size in SIZES if size.pass_count <= pass_limit), None)
    if size is None:
        return None
    indices = _select_examples(results, examples.targets)[: size.trajectory_count]
    batch = analysis.load_batch(torch.tensor(indices))
    for member, plan in zip(analysis.threat.members, analysis.plans, strict=True):
        region = member.around(batch)
        surrogate = next((s for s in plan.surrogates if not s.surrogate.is_proxy), None)
        if isinstance(region, ContinuousRegion) and surrogate and plan.has_agreeing_output:
            seed = derive_seed(analysis.config.seed, "landscape")
            goal, random = Misclassify(batch.targets), Randomness(seed, model.device)
            problem = Problem(surrogate.replace(passes=PassCounter()), region, goal, random)
            with fork_global_rng(seed, model.device):
                return _build_landscape(problem, str(member), indices, size)
    return None


def _build_landscape(
    problem: Problem, threat_name: str, indices: list[int], size: LandscapeSize
) -> LossLandscape | None:
    ascents = _measure_trajectories(problem, indices)
    shown = indices[: size.plane_count] if isinstance(problem.region, SEARCHABLE_REGIONS) else []
    planes = (
        _measure_planes(problem.select(slice(len(shown))), shown, size.grid_size) if shown else []
    )
    return LossLandscape(threat_name, planes, ascents) if ascents else None


def _compute_pass_limit(model: Classifier, examples: Examples, audit_pass_count: int) -> float:
    """Return the maximum number of passes. It is not timed, so that the seed fixes the report."""
    pass_limit = MAX_PASS_FRACTION * audit_pass_count
    if list_stages(model.deployed):  # The weight count does not bound a stage's cost.
        return pass_limit
    weights = sum(parameter.numel() for parameter in model.deployed.parameters())
    return max(pass_limit, NEGLIGIBLE_WORK / max(weights, 1) / examples.spread(1).x.numel())


def _select_examples(results: ExampleResults, labels: Tensor) -> list[int]:
    """Alternate broken and robust examples, starting with those that the page shows."""
    masks = results.correct & ~results.robust, results.robust
    pairs = zip_longest(*(list_varied_indices(mask, labels) for mask in masks))
    return [index for index in chain.from_iterable(pairs) if index is not None]


class _LossRecorder(Best):
    """Records the loss at every point passed to `offer`."""

    def __init__(self, problem: Problem) -> None:
        self.goal = problem.goal
        self.losses: list[Tensor] = []

    def offer(self, point: Tensor, outputs: Tensor, rows: Tensor | None = None) -> None:
        self.losses.append(self.goal.loss(outputs))


def _measure_trajectories(problem: Problem, indices: list[int]) -> list[LossTrajectory]:
    region, recorder = problem.region, _LossRecorder(problem)
    last = Pgd(steps=STEPS).run_ascent(problem, region.sample(problem.random), recorder)
    # The clean input replaces the random start.
    clean_loss, last_loss = problem.evaluate_stacked([region.origin, last]).loss
    losses = [clean_loss, *recorder.losses[1:], last_loss]
    pairs = zip(indices, torch.stack(losses, 1).cpu(), strict=True)
    return [LossTrajectory(i, _convert_to_cross_entropy(x)) for i, x in pairs if x.isfinite().all()]


def _measure_planes(
    problem: Problem, example_indices: list[int], grid_size: int
) -> list[LossPlane]:
    """Measure each example that has a gradient, a positive radius and a finite loss."""
    ball, cell_count = problem.region_as(Ball), grid_size**2
    directions = problem.slope(ball.origin, exact=True).gradient, problem.random.normal(ball.origin)
    steepest, random = (ball.extreme(direction) - ball.origin for direction in directions)
    half = grid_size // 2
    ticks = ((torch.arange(grid_size) - half) * (PLANE_EXTENT / half)).to(ball.origin)
    coordinates = torch.cartesian_prod(ticks, ticks).repeat(len(problem), 1)
    up, across = (spread(values, ball.origin) for values in coordinates.unbind(1))
    rows = torch.arange(len(coordinates), device=coordinates.device) // cell_count

    def measure_cells(cells: slice) -> list[Tensor]:
        copies = problem.select(rows[cells])
        offsets = across[cells] * steepest[rows[cells]] + up[cells] * random[rows[cells]]
        points = copies.region_as(Ball).clip(copies.region.origin + offsets)
        goal, (loss, logits) = copies.require_goal(Misclassify), copies.value(points)
        predicted = goal.rank_wrong_classes(logits, 1)[:, 0].where(
            goal.reached(logits), goal.classes
        )
        return [loss, predicted, copies.region.contains(points)]

    grids = (
        x.view(-1, grid_size, grid_size) for x in problem.model.map_chunks(len(rows), measure_cells)
    )
    columns = copy_to_host(flatten_examples(steepest).any(1), *grids)
    return [
        LossPlane(
            index,
            PLANE_EXTENT,
            [*map(_convert_to_cross_entropy, loss)],
            predicted.tolist(),
            allowed.tolist(),
        )
        for index, has_direction, loss, predicted, allowed in zip(
            example_indices, *columns, strict=True
        )
        if has_direction and loss.isfinite().all()
    ]


def _convert_to_cross_entropy(log_odds: Tensor) -> list[float]:
    """Convert `log_odds`, rounding to four significant digits."""
    return [float(f"{value:.4g}") for value in softplus(log_odds.double()).tolist()]
