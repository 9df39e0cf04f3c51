"""Base classes of threats and regions: the allowed inputs around each example."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.runtime.constraints import Validated
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import PerExample


@dataclass(frozen=True, eq=False)
class Region(PerExample, ABC):
    """The inputs that a threat allows around the examples of one batch.

    Attacks optimise *points*: tensors with a row for each example. By default a point is the input
    itself; a region of flow fields or word swaps overrides `origin` and `render`.

    Args:
        batch: The clean examples.
    """

    batch: Batch

    @property
    def origin(self) -> Tensor:
        """The point that leaves the inputs unchanged."""
        return self.batch.x

    def render(self, point: Tensor) -> Batch:
        """Return the batch of model inputs that `point` represents."""
        return self.batch.with_inputs(point)

    @abstractmethod
    def contains(self, point: Tensor) -> Tensor:
        """Return whether each row of `point` is allowed."""

    @abstractmethod
    def sample(self, random: Randomness) -> Tensor:
        """Return an allowed point for each example, sampled with `random`."""

    def bind_model(self, model: Classifier) -> Self:
        """Return the region for `model`, if the allowed inputs depend on the model."""
        return self


@dataclass(frozen=True, eq=False)
class ContinuousRegion(Region):
    """A region that gradients can search."""

    @abstractmethod
    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Return the steepest ascent step for `gradient` at `point`, as long as the radius."""

    @abstractmethod
    def project(self, point: Tensor) -> Tensor:
        """Return an allowed point near `point`."""

    def ascend(self, point: Tensor, gradient: Tensor, step: float) -> Tensor:
        """Step from `point` along `gradient` by the fraction `step` of the radius, and project."""
        return self.project(point.add(self.direction(point, gradient), alpha=step))

    def extreme(self, gradient: Tensor) -> Tensor:
        """Return the allowed point that maximises the inner product with `gradient`."""
        return self.ascend(self.origin, gradient, 1.0)


@dataclass(frozen=True, eq=False)
class DiscreteRegion(Region):
    """A region that lists its legal moves."""

    @abstractmethod
    def moves(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return the example indices and the allowed points that are one move from `point`."""


class Threat(Validated, ABC):
    """A threat model: the changes that an attacker may make. `a | b` allows either."""

    @abstractmethod
    def around(self, batch: Batch) -> Region:
        """Return the allowed inputs around the examples of `batch`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a one-sentence description for non-specialists."""

    def scaled(self, factor: float) -> Self | None:
        """Return this threat with `factor` times the budget, or None if it cannot be scaled."""
        return None

    def resolve_for_data(self, examples: Examples) -> "Threat":
        """Return this threat with column names, ranges and classes resolved from `examples`."""
        return self

    def mark_attackable(self, targets: Tensor) -> Tensor:
        """Return which `targets` an attacker would attack. An audit covers only those examples."""
        return targets.new_ones(len(targets), dtype=torch.bool)

    @property
    def members(self) -> tuple["Threat", ...]:
        """The plain threats that this one is the union of."""
        return (self,)

    @property
    def input_bounds(self) -> tuple[Tensor | float, Tensor | float]:
        """The range of valid input values."""
        return 0.0, 1.0

    @property
    def is_per_example(self) -> bool:
        """Whether `resolve_for_data` has found options with a row for each example of the data."""
        return False

    def __or__(self, other: "Threat") -> "Union":
        return Union(self.members + other.members)

    def _replace_unchecked(self, **changes: Any) -> Self:
        """Copy without validation, which is slow and meant for budgets that users type."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed


@dataclass(frozen=True)
class Union(Threat):
    """Any one of several threats. Attacks try each member and keep the worst case.

    Args:
        threats: The members.
    """

    threats: tuple[Threat, ...]

    @property
    def members(self) -> tuple[Threat, ...]:
        return self.threats

    @property
    def input_bounds(self) -> tuple[Tensor | float, Tensor | float]:
        return self.threats[0].input_bounds

    @property
    def is_per_example(self) -> bool:
        return any(threat.is_per_example for threat in self.threats)

    def resolve_for_data(self, examples: Examples) -> Threat:
        return Union(tuple(threat.resolve_for_data(examples) for threat in self.threats))

    def mark_attackable(self, targets: Tensor) -> Tensor:
        return torch.stack([threat.mark_attackable(targets) for threat in self.threats]).any(0)

    def around(self, batch: Batch) -> Region:
        raise CasemateError(f"Expected a single threat, got the union {self}; choose a member.")

    def describe(self) -> str:
        return "Any one of these. " + " ".join(threat.describe() for threat in self.threats)

    def scaled(self, factor: float) -> Self | None:
        scaled = [threat.scaled(factor) for threat in self.threats]
        return None if None in scaled else type(self)(tuple(filter(None, scaled)))

    def __str__(self) -> str:
        return ",".join(map(str, self.threats))
