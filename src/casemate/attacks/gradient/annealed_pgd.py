"""Gradient ascent whose step size and gradient smoothing both decay to zero."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from casemate.attacks.base import Best
from casemate.attacks.problem import Problem
from casemate.attacks.schedules import anneal_cosine
from casemate.runtime.device import move_to_device
from casemate.runtime.rows import PerExample, find_true_indices, normalise_examples, spread
from casemate.threats.balls import Ball, L2Ball, LinfBall
from casemate.threats.base import ContinuousRegion

# A run that starts in a wider ball is back in the true one after this fraction of its steps.
SHRINKING_FRACTION = 0.6
PILOT_STEPS = 4
PILOT_SMOOTHINGS = (0.5, 1.5, 4.0)


@dataclass(frozen=True, eq=False)
class AnnealedPgd(PerExample):
    """The PGD run that the audit's searches and surrogate trials share.

    A setting may be a CPU tensor with a value for each row, so that several runs share model calls.

    Attributes:
        smoothing: The initial `Surrogate.smoothing`.
        first_step: Initial step size as a fraction of the radius.
        initial_radius_factor: The initial radius of a ball, as a multiple of the true one.
        momentum: The weight of earlier gradients, which averages out their noise.
        exact: Whether to turn bf16 off.
        tries_vertex: Whether to evaluate the extreme point along the last gradient too. Where the
            model is linear that is the optimum, which small steps only approach. A single step
            evaluates only that point.
    """

    steps: int
    smoothing: float | Tensor
    first_step: float | Tensor = 2.0
    initial_radius_factor: float | Tensor = 1.0
    momentum: float = 0.0
    exact: bool = False
    tries_vertex: bool = False

    @classmethod
    def stack(cls, runs: Sequence["AnnealedPgd"], row_counts: Sequence[int]) -> "AnnealedPgd":
        """Return one run with `row_counts` rows of each of `runs`, which have the same `steps`."""

        def stack_setting(name: str) -> float | Tensor:
            values: list[float] = [getattr(run, name) for run in runs]
            if len(set(values)) == 1:
                return values[0]
            counts = torch.tensor(row_counts, device="cpu")
            return torch.tensor(values, device="cpu").repeat_interleave(counts)

        return replace(
            runs[0],
            smoothing=stack_setting("smoothing"),
            first_step=stack_setting("first_step"),
            initial_radius_factor=stack_setting("initial_radius_factor"),
            exact=any(run.exact for run in runs),
            tries_vertex=any(run.tries_vertex for run in runs),
        )

    def run(self, problem: Problem, point: Tensor) -> tuple[Best, Tensor]:
        """Ascend from `point`; return the best allowed points and the highest loss among them.

        On a stochastic model, the best of noisy values is biased, so only the last point counts.
        """
        region, is_stochastic = problem.region_as(ContinuousRegion), problem.model.is_stochastic
        smoothing, first_step, radius_factor = (
            move_to_device(value, point.device) if isinstance(value, Tensor) else value
            for value in (self.smoothing, self.first_step, self.initial_radius_factor)
        )
        is_widened = torch.as_tensor(self.initial_radius_factor, device="cpu") > 1
        narrow_rows = find_true_indices(~is_widened.expand(len(point)))
        narrow_rows, has_wide_rows = move_to_device(narrow_rows, point.device), is_widened.any()
        best, direction, is_outside = _BestWithLoss(problem, point), None, False
        for step in range(self.steps):
            progress = step / self.steps
            smoothed = problem.model.replace_smoothing(smoothing * (1 - progress))
            slope = problem.replace_model(smoothed).slope(point, exact=self.exact)
            if not is_stochastic:
                best.record(point, slope.outputs, slope.loss, narrow_rows if is_outside else None)
            gradient = normalise_examples(slope.gradient, 2) if self.momentum else slope.gradient
            if self.momentum and direction is not None:
                gradient = gradient.add_(direction, alpha=self.momentum)
            direction, current = gradient, region
            if is_outside := bool(has_wide_rows) and progress < SHRINKING_FRACTION:
                ball = problem.region_as(Ball)
                excess = (radius_factor - 1) * (1 - progress / SHRINKING_FRACTION)
                current = ball.replace_radius(ball.radius * (1 + excess))
            point = _ascend(current, point, direction, first_step * anneal_cosine(progress))
        finals = [point]
        if self.tries_vertex and direction is not None:
            finals = [point] * (self.steps > 1) + [region.extreme(direction)]
        values = problem.evaluate_stacked(finals, exact=self.exact)
        for final, outputs, loss in zip(finals, values.outputs, values.loss, strict=True):
            best.record(final, outputs, loss)
        return best, best.loss


class _BestWithLoss(Best):
    """Also tracks the highest loss, which differs from the margin in a targeted run."""

    def __init__(self, problem: Problem, start: Tensor) -> None:
        super().__init__(problem.goal, start)
        self.loss = self.margin.clone()

    def record(
        self, point: Tensor, outputs: Tensor, loss: Tensor, rows: Tensor | None = None
    ) -> None:
        """Record the candidates of `rows`, by default of all rows."""
        if rows is None:
            self.offer(point, outputs)
            self.loss = torch.maximum(self.loss, loss.float())
        elif len(rows):
            self.offer(point[rows], outputs[rows], rows)
            self.loss[rows] = torch.maximum(self.loss, loss.float())[rows]


def _ascend(
    region: ContinuousRegion, point: Tensor, gradient: Tensor, step: float | Tensor
) -> Tensor:
    if not isinstance(step, Tensor):
        return region.ascend(point, gradient, step)
    return region.project(point.addcmul(region.direction(point, gradient), spread(step, point)))


class PilotResult(NamedTuple):
    """A problem with a calibrated model, the best PGD settings on it, and their final point."""

    problem: Problem
    smoothing: float
    first_step: float
    point: Tensor


def run_pilot(
    problem: Problem,
    start: Tensor,
    *,
    calibrate: bool = True,
    is_brief: bool = False,
    is_stacked: bool = False,
) -> PilotResult:
    """Calibrate smoothing widths with one step from `start`, then select the best smoothing.

    With `is_brief`, only the first smoothing is tried unless secants depend on it. With
    `is_stacked`, the smoothings share model calls.
    """
    region, model = problem.region_as(ContinuousRegion), problem.model
    first_step = 2.0 if isinstance(region, LinfBall | L2Ball) else 1.0
    smoothings = PILOT_SMOOTHINGS[: 1 if is_brief and not model.surrogate.uses_secants else None]
    if calibrate:
        moved = region.ascend(start, problem.slope(start).gradient, first_step)
        model = model.calibrate_smoothing(region.batch, region.render(moved))
        problem = problem.replace_model(model)
    runs = [AnnealedPgd(PILOT_STEPS, smoothing, first_step) for smoothing in smoothings]
    results = ((float(b.margin.mean()), b.point) for b, _ in (r.run(problem, start) for r in runs))
    if is_stacked:
        stacked = AnnealedPgd.stack(runs, [len(start)] * len(runs))
        best, _ = stacked.run(problem.repeat(len(runs)), torch.cat([start] * len(runs)))
        margins = best.margin.view(len(runs), -1).mean(1).tolist()
        results = (pair for pair in zip(margins, best.point.chunk(len(runs)), strict=True))
    pilot, best_margin = None, -math.inf
    for smoothing, (margin, point) in zip(smoothings, results, strict=True):
        if pilot is not None and not margin > best_margin:
            break
        pilot, best_margin = PilotResult(problem, smoothing, first_step, point), margin
    assert pilot is not None
    return pilot
