"""The region of table rows: a range for each number, and a choice for each category."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.runtime.randomness import Randomness
from casemate.threats.base import ContinuousRegion

# A quarter of a step must move a category past 0.5, where it changes.
STEP_MULTIPLIER = 2.5


@dataclass(frozen=True, eq=False)
class ColumnLayout:
    """How an input divides into columns. It is the same for every example.

    Attributes:
        column_index: The column of each value.
        is_integer: Whether each value moves in integer steps.
        one_hot_blocks: The one-hot columns that may change.
        codes: The index and the sorted codes of each numerically coded categorical value.
    """

    column_count: int
    column_index: Tensor
    is_integer: Tensor
    one_hot_blocks: tuple[slice, ...] = ()
    codes: tuple[tuple[int, Tensor], ...] = ()

    @property
    def is_flat(self) -> bool:
        """Whether every column is one value."""
        return self.column_count == len(self.column_index)

    def sum_by_column(self, values: Tensor) -> Tensor:
        """Sum `values` over each column."""
        if self.is_flat:
            return values
        totals = values.new_zeros(len(values), self.column_count)
        return totals.index_add_(1, self.column_index, values)

    def select_by_column(self, mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        """Select `if_true` in the columns of `mask`, and `if_false` in the others."""
        return if_true.where(mask if self.is_flat else mask[:, self.column_index], if_false)


class CandidateEdits(NamedTuple):
    """Single-column edits: each clears `column`, and writes `value` at `feature_index`.

    Attributes:
        value, is_allowed: A row for each example, with an entry for each edit.
        is_exhaustive: Whether the region allows no other changes.
    """

    column: Tensor
    feature_index: Tensor
    value: Tensor
    is_allowed: Tensor
    is_exhaustive: bool


@dataclass(frozen=True, eq=False)
class TabularRegion(ContinuousRegion):
    """Rows within a box, of which at most `max_changed` columns change.

    A point may lie between integers or categories, so that small steps accumulate. It is rendered
    as the nearest valid row, with a straight-through gradient.
    """

    low: Tensor
    high: Tensor
    layout: ColumnLayout
    max_changed: int | None = None

    def render(self, point: Tensor) -> Batch:
        return self.batch.with_inputs(self.decode_row(point.detach()) + (point - point.detach()))

    def decode_row(self, point: Tensor) -> Tensor:
        """Round `point` to an allowed row. An allowed row is unchanged."""
        row = self._round_point(self.project(point))
        if self.max_changed is None:
            return row
        scale = self._max_offset.clamp_min(torch.finfo(row.dtype).tiny)
        moved = (point - self.origin).abs() / scale
        return self.limit_changes(row, self.layout.sum_by_column(moved))

    def contains(self, point: Tensor) -> Tensor:
        return (self.project(point) == point).all(1)

    def project(self, point: Tensor) -> Tensor:
        return point.clamp(self.low, self.high)

    def sample(self, random: Randomness) -> Tensor:
        """Sample a row. Half of the numbers lie on a bound, where most attacks converge."""
        fraction = random.uniform(self.origin, -0.5, 1.5)
        point = self.project(torch.lerp(self.low, self.high, fraction))
        for block in self.layout.one_hot_blocks:
            point[:, block] = self._select_category(block, fraction[:, block])
        scores = random.uniform(self.layout.sum_by_column(point))
        return self.limit_changes(self._round_point(point), scores)

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        if self.max_changed is not None:
            return (self.extreme(gradient) - point).mul_(STEP_MULTIPLIER)
        direction = gradient.sign().mul_(self._max_offset)
        for block in self.layout.one_hot_blocks:
            best = self._select_category(block, gradient[:, block])
            direction[:, block] = STEP_MULTIPLIER * (best - point[:, block])
        return direction

    def extreme(self, gradient: Tensor) -> Tensor:
        row = self.origin.where(gradient == 0, self.high.where(gradient > 0, self.low))
        for block in self.layout.one_hot_blocks:
            row[:, block] = self._select_category(block, gradient[:, block])
        gains = self.layout.sum_by_column(gradient * (row - self.origin))
        return self.limit_changes(self.layout.select_by_column(gains > 0, row, self.origin), gains)

    def mark_changed(self, row: Tensor, reference: Tensor | None = None) -> Tensor:
        """Return whether each column of `row` differs from `reference` or the clean row."""
        differs = row != (self.origin if reference is None else reference)
        return differs if self.layout.is_flat else self.layout.sum_by_column(differs.float()) > 0

    def limit_changes(self, row: Tensor, scores: Tensor) -> Tensor:
        """Keep only the `max_changed` changed columns of `row` that have the highest `scores`."""
        if self.max_changed is None or self.max_changed >= self.layout.column_count:
            return row
        best = scores.where(self.mark_changed(row), -torch.inf).topk(self.max_changed).indices
        is_kept = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, True)
        return self.layout.select_by_column(is_kept, row, self.origin)

    def list_edits(self, levels: int, random: Randomness) -> CandidateEdits:
        """List every category, and for a number every value or else `levels` across its range."""
        layout, span = self.layout, (self.high - self.low).amax(0)
        is_listed = layout.is_integer & (span < levels)
        counts = torch.where(is_listed, span.round() + 1, levels).long()
        for block in layout.one_hot_blocks:
            counts[block], is_listed[block] = 1, True
        for index, codes in layout.codes:
            counts[index], is_listed[index] = len(codes), True
        counts *= span > 0
        feature = torch.repeat_interleave(counts)
        starts = counts.cumsum(0) - counts
        rank = torch.arange(len(feature), device=feature.device) - starts[feature]
        clean, low, high = self.origin[:, feature], self.low[:, feature], self.high[:, feature]
        # The two bounds, and a random value from each equal interval between them.
        weights = (rank - random.uniform(clean)) / max(levels - 2, 1)
        spaced = torch.lerp(low, high, weights.clamp_(0, 1))
        spaced = (clean + (spaced - clean).round()).where(layout.is_integer[feature], spaced)
        value = (low + rank).where(is_listed[feature], spaced.clamp_(low, high))
        for block in layout.one_hot_blocks:
            value[:, (block.start <= feature) & (feature < block.stop)] = 1
        for index, codes in layout.codes:
            value[:, feature == index] = codes[: int(counts[index])]
        is_allowed = (value != clean) & (low <= value) & (value <= high)
        is_used = is_allowed.any(0)
        feature, is_exhaustive = feature[is_used], bool(is_listed[span > 0].all())
        value, is_allowed = value[:, is_used], is_allowed[:, is_used]
        return CandidateEdits(
            layout.column_index[feature], feature, value, is_allowed, is_exhaustive
        )

    @property
    def _max_offset(self) -> Tensor:
        return torch.maximum(self.origin - self.low, self.high - self.origin)

    def _select_category(self, block: slice, scores: Tensor) -> Tensor:
        """Return the one-hot encoding of the highest of `scores`, where `block` may change."""
        one_hot = torch.zeros_like(scores).scatter_(1, scores.argmax(1, keepdim=True), 1)
        return one_hot.clamp_(self.low[:, block], self.high[:, block])

    def _round_point(self, point: Tensor) -> Tensor:
        clean = self.origin
        row = self.project((clean + (point - clean).round()).where(self.layout.is_integer, point))
        for block in self.layout.one_hot_blocks:
            weights, original = point[:, block], clean[:, block]
            # A row with an unknown category is all zeros, and may stay so.
            is_unchanged = weights.amax(1) <= (weights * original).sum(1)
            category = self._select_category(block, weights)
            row[:, block] = original.where(is_unchanged[:, None], category)
        for index, codes in self.layout.codes:
            allowed = codes.clamp(self.low[:, index, None], self.high[:, index, None])
            options = torch.cat([clean[:, index, None], allowed], 1)
            nearest = (options - point[:, index, None]).abs().argmin(1, keepdim=True)
            row[:, index] = options.gather(1, nearest)[:, 0]
        return row
