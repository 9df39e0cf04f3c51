"""The threat that changes a few pixels or values, by any amount."""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import flatten_examples, normalise_examples
from casemate.threats.balls import Ball
from casemate.threats.lp import NormThreat

# In units of a value's range. A cell is selected only if it outscores one that has already moved
# a full range, so even a small fraction of a step must be that long.
STEP_MULTIPLIER = 32

ROUNDING_MARGIN = 1e-9


@dataclass(frozen=True, eq=False)
class L0Ball(Ball):
    """At most `radius` cells differ. A cell is a pixel of an image, or else a single value."""

    p: ClassVar[float] = 0
    dual: ClassVar[float] = torch.inf

    @staticmethod
    def to_cells(values: Tensor) -> Tensor:
        """Reshape `values` from the inputs' shape to (examples, channels, cells)."""
        return values.flatten(2) if values.ndim == 4 else flatten_examples(values)[:, None]

    @property
    def is_editable(self) -> Tensor:
        """For each cell, whether the box lets it change."""
        return self.to_cells(self.high > self.low).any(1)

    @property
    def max_cells(self) -> int:
        """The maximum number of cells that any example may change."""
        return int(min(max(self.radius.tolist(), default=0), self.to_cells(self.origin).shape[2]))

    def compute_distance(self, point: Tensor) -> Tensor:
        return self.mark_changed(point).sum(1).to(self.radius.dtype)

    def contains(self, point: Tensor) -> Tensor:
        return (self.compute_distance(point) <= self.radius) & self.is_in_box(point)

    def sample(self, random: Randomness) -> Tensor:
        values = self.clip(torch.lerp(self.low, self.high, random.uniform(self.origin)))
        return self._select_top_cells(values, random.uniform(self.to_cells(values)[:, 0]))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        span = self.high - self.low
        return normalise_examples(gradient * span, torch.inf).mul_(span).mul_(STEP_MULTIPLIER)

    def project(self, point: Tensor) -> Tensor:
        """Return the allowed point nearest to `point`, measuring each value in its own range."""
        values = self.clip(point)
        span = (self.high - self.low).clamp_min_(torch.finfo(point.dtype).tiny)
        moved = (values - self.origin) / span
        saving = moved * ((point - self.origin) + (point - values)) / span
        return self._select_top_cells(values, self.to_cells(saving).sum(1))

    def extreme(self, gradient: Tensor) -> Tensor:
        values = self.origin.where(gradient == 0, self.high.where(gradient > 0, self.low))
        gains = self.to_cells(gradient * (values - self.origin)).sum(1)
        return self._select_top_cells(values, gains)

    def set_cells(self, indices: Tensor, fractions: Tensor) -> Tensor:
        """Return the clean input with the cells at `indices` set to `fractions` of their range.

        The shapes are (examples, k) and (examples, channels, k). Cells past the radius stay clean.
        """
        index = indices[:, None].expand_as(fractions)
        low, high, clean = (
            self.to_cells(values).gather(2, index) for values in (self.low, self.high, self.origin)
        )
        values = torch.lerp(low, high, fractions).clamp_(low, high)
        values = values.where(self._mark_within_budget(indices.shape[1])[:, None], clean)
        return self.to_cells(self.origin).scatter(2, index, values).reshape(self.origin.shape)

    def mark_changed(self, point: Tensor) -> Tensor:
        """Return whether each cell of `point` differs from the clean input."""
        return self.to_cells((point - self.origin).abs_()).sum(1) != 0

    def _mark_within_budget(self, count: int) -> Tensor:
        return torch.arange(1, count + 1, device=self.radius.device) <= self.radius[:, None]

    def _select_top_cells(self, values: Tensor, scores: Tensor) -> Tensor:
        """Keep `values` on the changed cells of highest `scores`, and the clean input elsewhere."""
        new, clean = self.to_cells(values), self.to_cells(self.origin)
        scores = scores.where(self.mark_changed(values), -torch.inf)
        # A full sort is slow on a CPU; on other devices `max_cells` costs a synchronisation.
        order = scores.topk(self.max_cells if scores.is_cpu else scores.shape[1]).indices
        is_kept = torch.zeros_like(scores, dtype=torch.bool)
        is_kept.scatter_(1, order, self._mark_within_budget(order.shape[1]))
        return new.where(is_kept[:, None], clean).reshape(values.shape)


@register("threat", "l0")
@dataclass(frozen=True)
class L0(NormThreat):
    """At most eps pixels (all their channels), or eps values of other inputs, may change."""

    ball_class: ClassVar[type[Ball]] = L0Ball

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = torch.as_tensor(self.eps * 1.0, dtype=torch.float64).flatten()
        if len(fractions := counts[counts.frac() != 0]):
            raise CasemateError(
                f"The eps of l0 must be an integer number of pixels or values, such as l0:10, "
                f"got {fractions[0]:g}."
            )
        self._require_finite_bounds()

    def scaled(self, factor: float) -> Self:
        eps = self.eps * factor
        if isinstance(eps, Tensor):
            return self._replace_unchecked(eps=(eps + ROUNDING_MARGIN).floor())
        return self._replace_unchecked(eps=round_budget_down(eps))

    def _describe_budget(self) -> str:
        return (
            f"The attacker may change up to {self._format_eps('{} to {}')} of an image's pixels "
            "(or of another input's values), by any amount."
        )


def round_budget_down(budget: float) -> int:
    """Round `budget` down, tolerating a floating-point error just below an integer."""
    return math.floor(budget + ROUNDING_MARGIN)
