"""The input of an attack: a model, the allowed inputs and a goal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from casemate.attacks.goals import Goal, Loss, Misclassify
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import ExampleSelector, PerExample
from casemate.threats.base import Region


class LossAndOutputs(NamedTuple):
    """The loss and the goal's outputs for each example."""

    loss: Tensor
    outputs: Tensor


class LossAndGradient(NamedTuple):
    """The loss, the goal's outputs and the loss's gradient for each example."""

    loss: Tensor
    outputs: Tensor
    gradient: Tensor


class UnsupportedProblemError(CasemateError):
    """The attack does not work on this kind of threat, goal or input."""


@dataclass(frozen=True, eq=False)
class Problem(PerExample):
    """Everything that an attack may use. `select` takes or repeats examples.

    Args:
        model: The classifier. It runs in chunks that fit in memory, for any number of examples.
        region: The allowed inputs.
        goal: The loss and the success test.
        random: The source of all random numbers.
    """

    model: Classifier
    region: Region
    goal: Goal
    random: Randomness

    def __post_init__(self) -> None:
        object.__setattr__(self, "region", self.region.bind_model(self.model))

    def __len__(self) -> int:
        return len(self.region.batch)

    def repeat(self, count: int) -> Self:
        """Return the problem of `count` copies of the examples, one whole copy after another."""
        return self.select(torch.arange(len(self), device=self.region.batch.device).repeat(count))

    def replace_goal(self, goal: Goal) -> Self:
        return replace(self, goal=goal)

    def replace_loss(self, loss: Loss) -> Self:
        return self.replace_goal(self.goal.replace_loss(loss))

    def replace_target(self, target_classes: Tensor) -> Self:
        return self.replace_goal(self.require_goal(Misclassify).replace_target(target_classes))

    def replace_model(self, model: Classifier) -> Self:
        return replace(self, model=model)

    def replace_region(self, region: Region) -> Self:
        return replace(self, region=region)

    def region_as[AnyRegion: Region](self, kind: type[AnyRegion]) -> AnyRegion:
        """Return the region, or raise `UnsupportedProblemError` if it is not a `kind`."""
        if not isinstance(self.region, kind):
            raise UnsupportedProblemError(f"it does not search a {type(self.region).__name__}")
        return self.region

    def require_goal[AnyGoal: Goal](self, kind: type[AnyGoal]) -> AnyGoal:
        if not isinstance(self.goal, kind):
            raise UnsupportedProblemError(
                f"it does not support the goal {type(self.goal).__name__}"
            )
        return self.goal

    def is_successful(self, point: Tensor) -> Tensor:
        """Return whether each row of `point` reaches the goal in full precision."""
        return self.goal.reached(self.value(point).outputs)

    def value(self, point: Tensor, *, exact: bool = True) -> LossAndOutputs:
        """Return the loss and the outputs at `point`, without a gradient.

        Args:
            point: One point for each example.
            exact: Use full precision, since bf16 hides small differences.
        """
        with torch.no_grad():
            compute = partial(self._compute_outputs, point, exact)
            (outputs,) = self.model.map_rows(self.region.batch, compute)
            return LossAndOutputs(self.goal.loss(outputs), outputs)

    def evaluate_stacked(self, points: Sequence[Tensor], *, exact: bool = True) -> LossAndOutputs:
        """Return `value` at each of `points` along a new first dimension, in shared model calls."""
        if len(points) == 1:
            value = self.value(points[0], exact=exact)
        else:
            value = self.repeat(len(points)).value(torch.cat(list(points)), exact=exact)
        return LossAndOutputs(*(x.unflatten(0, (len(points), len(self))) for x in value))

    def slope(self, point: Tensor, *, exact: bool = False) -> LossAndGradient:
        """Return the loss, the outputs and the gradient (zero if the model has none) at `point`.

        Args:
            point: One point for each example.
            exact: Use full precision instead of bf16.
        """
        compute = partial(self._compute_mean_gradient, point, exact)
        return LossAndGradient(*self.model.map_rows(self.region.batch, compute))

    def _select_chunk(self, rows: ExampleSelector) -> tuple[Region, Goal]:
        if isinstance(rows, slice) and rows.stop - rows.start == len(self):
            return self.region, self.goal
        return self.region.select(rows), self.goal.select(rows)

    def _compute_outputs(self, point: Tensor, exact: bool, rows: ExampleSelector) -> list[Tensor]:
        region, goal = self._select_chunk(rows)
        batch = region.render(point[rows])
        samples = [goal.observe(self.model, batch, exact) for _ in range(self.model.eot_samples)]
        return [_average_samples(samples)]

    def _compute_mean_gradient(
        self, point: Tensor, exact: bool, rows: ExampleSelector
    ) -> list[Tensor]:
        model, (region, goal) = self.model, self._select_chunk(rows)
        if (row_smoothing := model.surrogate.row_smoothing) is not None:
            model = model.replace_surrogate(row_smoothing=row_smoothing[rows])
        sample_gradient = partial(_sample_gradient, model, region, goal, point[rows], exact)
        samples = [sample_gradient() for _ in range(self.model.eot_samples)]
        return [_average_samples(list(column)) for column in zip(*samples, strict=True)]


def _sample_gradient(
    model: Classifier, region: Region, goal: Goal, point: Tensor, exact: bool
) -> LossAndGradient:
    point = point.detach().requires_grad_()
    with torch.enable_grad():
        arguments = goal, model, region.render(point), exact
        compiled = (
            None if exact else model.run_compiled(_observe_loss, *arguments, row_count=len(point))
        )
        loss, outputs = compiled or _observe_loss(*arguments)
        model.passes.backward += len(point) * loss.requires_grad
        gradient = compute_finite_gradient(loss, point)
        return LossAndGradient(loss.detach(), outputs, gradient)


def _observe_loss(
    goal: Goal, model: Classifier, batch: Batch, exact: bool
) -> tuple[Tensor, Tensor]:
    outputs = goal.observe(model, batch, exact)
    return goal.loss(outputs), outputs.detach()


def compute_finite_gradient(losses: Tensor, point: Tensor, *, retain_graph: bool = False) -> Tensor:
    """Return the gradient of `losses` at `point`, with zeros where it is missing or NaN."""
    if not losses.requires_grad:
        return torch.zeros_like(point)
    (gradient,) = torch.autograd.grad(
        losses.sum(), point, retain_graph=retain_graph, materialize_grads=True
    )
    return gradient.detach().contiguous().nan_to_num(0.0, 1e18, -1e18)


def _average_samples(samples: list[Tensor]) -> Tensor:
    return samples[0] if len(samples) == 1 else torch.stack(samples).mean(0)
