"""Basin hopping, for the few examples that the search has left just short of breaking."""

import math

import torch
from torch import Tensor

from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.evaluation.search.pairs import PairRun, TargetPairs

STAGE = "basin hopping"
# Basin hopping takes an example if less than this fraction of its clean margin remains.
MAX_HOP_MARGIN = 0.1
MAX_HOP_FRACTION = 0.02
# For each copy of a best point: the fraction of its coordinates that is resampled, and a factor of
# the smoothing. Much smoothing finds other basins, and little finds the top of this one.
COPY_SETTINGS = ((0.1, 0.1), (0.1, 0.25), (0.3, 0.15), (0.5, 0.25))
FIRST_STEP = 0.5
# After its first hop, this fraction of the candidates gets more sets of copies, nearest first.
FAVOURED_FRACTION = 0.25
EXTRA_SET_COUNT = 1

# An example gets another hop if this multiple of its gain or its copies' spread closes its gap.
SPREAD_MULTIPLIER = 2.0
# With pruning, the hops after the first few need a smaller gap. With static shapes, rows are
# cheaper than calls, so more copies replace those late hops.
EARLY_HOP_COUNT = 4
LATE_SPREAD_MULTIPLIER = 0.5
STATIC_EXTRA_SET_COUNT = 7


class BasinHopping:
    """Plans up to `hop_count` runs from perturbed copies of the nearest examples' best points.

    An example is dropped when the spread between its copies cannot close its gap, which is after
    one hop on a smooth model.

    Args:
        pgd: The settings that the hops vary.
        min_count: The number of candidates in a small group.
    """

    def __init__(
        self, table: TargetPairs, pgd: AnnealedPgd, hop_count: int, min_count: int, *, prunes: bool
    ) -> None:
        state, self._table = table.state, table
        self._settings = [
            (AnnealedPgd(pgd.steps, factor * pgd.smoothing, FIRST_STEP, exact=True), fraction)
            for fraction, factor in COPY_SETTINGS
        ]
        self._max_count = max(min_count, math.ceil(MAX_HOP_FRACTION * state.robust_count))
        self._hop_index, self._hop_count, self._extra_set_count = 0, hop_count, EXTRA_SET_COUNT
        self._early_count = EARLY_HOP_COUNT if prunes else hop_count
        if prunes and table.problem.model.chunker.has_static_shapes:
            self._hop_count = min(hop_count, EARLY_HOP_COUNT)
            self._extra_set_count = STATIC_EXTRA_SET_COUNT
        # The change in each example's last hop; NaN before its first.
        self._changes = torch.full_like(state.best_margin, torch.nan)
        self._pairs, self._initial_margins = state.active_indices[:0], table.margins[:0]

    @property
    def broken_count(self) -> int:
        stats = self._table.state.stages.get(STAGE)
        return stats.broken if stats else 0

    def plan_runs(self, ranked: Tensor) -> list[PairRun]:
        """Return the runs of the next hop, if any of the `ranked` pairs is a candidate."""
        table, is_early = self._table, self._hop_index < self._early_count
        pairs = table.keep_best_per_example(ranked)[: self._max_count]
        indices = table.example_indices[pairs]
        is_near = table.state.best_margin[indices] > MAX_HOP_MARGIN * table.clean_margins[indices]
        reach = (SPREAD_MULTIPLIER if is_early else LATE_SPREAD_MULTIPLIER) * self._changes[indices]
        is_reachable = -table.margins[pairs] < reach
        is_selected = is_near & (is_reachable | (reach.isnan() & is_early))
        if self._hop_index >= self._hop_count or not is_selected.any():
            return []
        self._hop_index += 1
        self._pairs, self._initial_margins = pairs[is_selected], table.margins[pairs[is_selected]]
        favoured = pairs[is_near & is_reachable][: math.ceil(FAVOURED_FRACTION * self._max_count)]
        rows = torch.cat([self._pairs, favoured.repeat(self._extra_set_count)])
        return [PairRun(STAGE, rows, *setting) for setting in self._settings]

    def record_hop(self, margins: list[Tensor]) -> None:
        """Record the `margins` of the planned runs."""
        table, pairs = self._table, self._pairs
        lowest, highest = torch.stack(margins)[:, : len(pairs)].aminmax(dim=0)
        change = torch.maximum(highest - lowest, table.margins[pairs] - self._initial_margins)
        self._changes[table.example_indices[pairs]] = change
