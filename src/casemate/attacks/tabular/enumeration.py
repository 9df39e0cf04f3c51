"""Enumeration of all rows that a threat allows, if there are few."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.base import Best
from casemate.attacks.problem import LossAndOutputs, Problem
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import find_group_argmax, find_true_indices
from casemate.threats.base import Region
from casemate.threats.tabular.region import CandidateEdits, ColumnLayout, TabularRegion

MAX_BLOCK_ELEMENTS = 2**22


@dataclass(frozen=True, eq=False)
class _UnconstrainedRegion(Region):
    """A region for evaluating valid rows without the cost of rounding or projection."""

    def contains(self, point: Tensor) -> Tensor:
        return point.isfinite().all(1)

    def sample(self, random: Randomness) -> Tensor:
        return self.origin


def evaluate_rows(problem: Problem, example_indices: Tensor, rows: Tensor) -> LossAndOutputs:
    """Evaluate the valid `rows`, which belong to the examples at `example_indices`."""
    problem = problem.replace_region(_UnconstrainedRegion(problem.region.batch))
    return problem.select(example_indices).value(rows)


def apply_edits(
    layout: ColumnLayout, edits: CandidateEdits, rows: Tensor, examples: Tensor, options: Tensor
) -> Tensor:
    """Apply the edits at indices `options` to `rows`, which belong to `examples`."""
    cleared = rows.masked_fill(layout.column_index == edits.column[options, None], 0)
    values = edits.value[examples, options, None]
    return cleared.scatter_(1, edits.feature_index[options, None], values)


def search_exhaustively(problem: Problem, best: Best, levels: int, max_rows: int) -> Tensor:
    """Offer `best` all rows of examples with at most `max_rows`; return the mask of solved ones."""
    region = problem.region_as(TabularRegion)
    edits = region.list_edits(levels, problem.random)
    sizes = _count_allowed_rows(region, edits, max_rows + 1)
    small = find_true_indices(sizes <= max_rows)
    widest = max(region.origin.shape[1], len(edits.column))
    elements = int(sizes[small].max()) * widest if len(small) else 1
    depth = region.layout.column_count if region.max_changed is None else region.max_changed
    for examples in small.split(max(1, MAX_BLOCK_ELEMENTS // elements)):
        rows, last = region.origin[examples], torch.full_like(examples, -1)
        for _ in range(depth):
            # Edits are applied in column order, so that each combination occurs once.
            is_allowed = edits.is_allowed[examples] & (edits.column > last[:, None])
            is_allowed &= best.margin[examples, None] <= 0
            parents, edit_indices = is_allowed.nonzero().unbind(1)
            if not len(parents):
                break
            examples, last = examples[parents], edits.column[edit_indices]
            rows = apply_edits(region.layout, edits, rows[parents], examples, edit_indices)
            outputs = evaluate_rows(problem, examples, rows).outputs
            margins = problem.goal.select(examples).margin(outputs).nan_to_num(torch.inf)
            top = find_group_argmax(examples, margins)
            best.offer(rows[top], outputs[top], examples[top])
    return (sizes <= max_rows) & edits.is_exhaustive


def _count_allowed_rows(region: TabularRegion, edits: CandidateEdits, cap: int) -> Tensor:
    """Count the rows that `edits` can produce for each example, saturating at `cap`."""
    counts = edits.column.new_zeros(len(region.origin), region.layout.column_count)
    counts.index_add_(1, edits.column, edits.is_allowed.long())
    # With this many changes, the combinations of fewer already exceed the cap.
    depth = cap.bit_length()
    depth = depth if region.max_changed is None else min(region.max_changed, depth)
    totals = counts.new_zeros(len(counts), depth + 1)
    totals[:, 0] = 1
    for column in edits.column.unique().tolist():
        totals[:, 1:] = (totals[:, 1:] + totals[:, :-1] * counts[:, column, None]).clamp_max_(cap)
    return totals.sum(1)
