"""Searches an Lp ball: a few steps for all examples, then more for the highest margins."""

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from casemate.attacks.gradient.annealed_pgd import PILOT_STEPS, AnnealedPgd, run_pilot
from casemate.evaluation.attack_state import AttackState
from casemate.evaluation.effort import Effort, SearchRound
from casemate.evaluation.search.basin_hopping import BasinHopping
from casemate.evaluation.search.pairs import (
    PairRun,
    TargetPairs,
    compute_block_size,
    compute_steepness,
)
from casemate.evaluation.search.plan import limit_eot_samples
from casemate.runtime.rows import find_group_argmax, find_true_indices
from casemate.threats.balls import Ball

SAMPLE_SIZE = 8
# With pruning, a sample has one row for this many active examples, within these limits.
EXAMPLES_PER_SAMPLE_ROW, MIN_SAMPLE_SIZE = 6, 2
RANKING_STEPS = 3
RANKING_STAGE = "each wrong class"
REFINING_STEPS = 15
EOT_SAMPLES = 2

# Successive runs vary around the smoothing and the step size that the pilot chose.
SMOOTHING_FACTORS = (1.0, 0.5, 1.0, 0.3, 0.6, 1.6, 0.0)
STEP_FACTORS = (1.0, 0.4)
INITIAL_RADIUS_FACTORS = {math.inf: (1.0, 1.0, 1.3), 2: (1.0, 2.0), 1: (3.0, 1.0, 6.0)}

# A pair is attacked if this multiple of a large recent gain would close its gap.
GAIN_MULTIPLIER = 3.0
LARGE_GAIN_QUANTILE = 0.98
# That gap shrinks by at most this factor a round. Under L1, the restarts differ more.
LIKELY_GAIN_DECAYS = {math.inf: 0.5, 2: 0.5, 1: 0.8}

# With pruning, one step screens the pairs until all are covered whose gap is under the first
# multiple of the largest gain. Each extension goes up to the second, so that few are needed.
SCREENING_GAIN_MULTIPLIERS = (2.0, 2.5)
# After screening, this many pairs per example get the ranking steps, and then each pair whose gap
# is under this multiple of their largest gain.
RANKED_PAIRS_PER_EXAMPLE = 1.0
RANKING_GAIN_MULTIPLIER = 1.25
STEEP_CLASS_QUANTILE = 0.85
# Screening also takes each pair whose clean gap is under this multiple of the opening's gain.
OPENING_GAIN_MULTIPLIER = 1.25
FULLY_SCREENED_FRACTION, MAX_FULLY_SCREENED = 0.3, 128
# After each round, the largest gap still attacked is this multiple of the round's largest gain,
# and at least this fraction of its previous value.
ROUND_GAIN_MULTIPLIER = 4.0
MAX_GAP_DECAY = 0.4

# The last round is repeated if it broke more than this fraction of the active examples.
MAX_CONVERGED_FRACTION = 0.001


class BudgetedSearch:
    """Attacks (example, target class) pairs through the surrogate of `state`.

    Args:
        is_ordinary: Whether the model is deterministic and shows no sign of gradient masking. Then
            the gains of short runs predict those of long ones, and runs share model calls.

    Attributes:
        prunes: Whether to skip pairs whose gap is several times the largest gain of any pair.
        smoothing: The initial smoothing that the pilot chose, which the other runs vary.
        has_converged: False if examples were still breaking when the effort ran out.
    """

    def __init__(
        self,
        state: AttackState,
        effort: Effort,
        momentum: float = 0.0,
        *,
        is_ordinary: bool = False,
    ) -> None:
        self.state, self.effort, self.is_ordinary = state, effort, is_ordinary
        self.prunes = is_ordinary and effort.allows_pruning
        model = limit_eot_samples(state.problem.model, EOT_SAMPLES)
        self.problem = state.problem.replace_model(model)
        self.smoothing, self._first_step, self._momentum = 0.0, 2.0, momentum
        self.has_converged = True
        p = self.problem.region_as(Ball).p
        self._radius_factors, self._gain_decay = INITIAL_RADIUS_FACTORS[p], LIKELY_GAIN_DECAYS[p]
        self._run_count, self._likely_gain, self._max_gap = 0, 0.0, math.inf
        self._table: TargetPairs | None = None

    @property
    def sample_size(self) -> int:
        """The number of rows for a run that only measures, so that its cost follows the job's."""
        size = math.ceil(self.state.robust_count / EXAMPLES_PER_SAMPLE_ROW)
        return min(max(size, MIN_SAMPLE_SIZE), SAMPLE_SIZE) if self.prunes else SAMPLE_SIZE

    def run(self) -> None:
        state, effort = self.state, self.effort
        if state.is_active.any():
            self._calibrate_smoothing()
            self._run_untargeted_steps()
        if not state.is_active.any():
            return
        table = TargetPairs(state, self.problem, effort.target_count, can_stack=self.is_ordinary)
        self._table = table
        self._rank_target_classes(table)
        for search_round in effort.rounds[:-1]:
            self._run_round(table, search_round)
        self._run_last_rounds(table)

    def extend_search(self, indices: Tensor) -> int:
        """Run the first and last rounds on the examples at `indices`. Return the number broken."""
        if (table := self._table) is None:
            return 0
        robust_count, pairs = self.state.robust_count, table.rank_by_margin()
        pairs = pairs[torch.isin(table.example_indices[pairs], indices)]
        table.attack(self._plan_restarts(self.effort.rounds[0], pairs[: 9 * len(indices)], 0))
        table.attack(
            self._plan_restarts(self.effort.rounds[-1], table.keep_best_per_example(pairs), 0)
        )
        return robust_count - self.state.robust_count

    def refine_points(self, stage: str, indices: Tensor, points: Tensor) -> int:
        """Take small steps from the `points` that another search found for `indices`."""
        active = find_true_indices(self.state.is_active[indices])
        if not len(active):
            return 0
        problem = self.problem.select(indices[active]).replace_loss("margin")
        best, _ = self._build_refining_pgd(REFINING_STEPS).run(problem, points[active])
        return self.state.record_candidates(stage, indices[active], best.point, best.margin)

    def _build_pgd(self, steps: int) -> AnnealedPgd:
        return AnnealedPgd(steps, self.smoothing, self._first_step, momentum=self._momentum)

    def _build_refining_pgd(self, steps: int) -> AnnealedPgd:
        return AnnealedPgd(steps, self.smoothing / 10, 0.5, exact=True, tries_vertex=True)

    def _calibrate_smoothing(self) -> None:
        indices = self.state.active_indices
        sample = self.problem.select(
            indices[:: max(1, len(indices) // self.sample_size)][: self.sample_size]
        )
        start = sample.region.sample(sample.random)
        pilot = run_pilot(sample, start, is_stacked=self.is_ordinary)
        self.problem = self.problem.replace_model(pilot.problem.model)
        self.smoothing, self._first_step = pilot.smoothing, pilot.first_step

    def _run_untargeted_steps(self) -> None:
        """Most examples that break at all do so within a few steps."""
        for indices in self.state.active_indices.split(compute_block_size(self.problem)):
            problem = self.problem.select(indices)
            best, _ = self._build_pgd(PILOT_STEPS).run(problem, problem.region.origin)
            self.state.record_candidates("opening steps", indices, best.point, best.margin)

    def _rank_target_classes(self, table: TargetPairs) -> None:
        """Take a few steps on each pair, or with pruning on those that screening finds nearest."""
        initial_margins, pgd = table.margins.clone(), self._build_pgd(RANKING_STEPS)
        if self.prunes and initial_margins.isfinite().all():
            self._screen_pairs(table)
            self._rank_screened_pairs(table, pgd, table.margins - initial_margins)
        else:
            table.attack([PairRun(RANKING_STAGE, table.rank_by_margin(), pgd)])
        if self.is_ordinary:
            table.scale_steep_pairs(initial_margins)

    def _rank_screened_pairs(self, table: TargetPairs, pgd: AnnealedPgd, gains: Tensor) -> None:
        """Attack the nearest pairs, then all whose gap the largest further gain could close."""
        ranked, screened_margins = table.rank_by_margin(), table.margins.clone()
        count = math.ceil(RANKED_PAIRS_PER_EXAMPLE * self.state.robust_count)
        # One step may miss the steep region of a class that other examples have reached.
        steep_classes = table.target_classes[compute_steepness(gains, STEEP_CLASS_QUANTILE) > 1]
        is_due = torch.isin(table.target_classes, steep_classes)
        is_due[self._list_reachable(table)[: max(count, 2 * self.sample_size)]] = True
        pairs = attacked = ranked[is_due[ranked]]
        while len(pairs):
            table.attack([PairRun(RANKING_STAGE, pairs, pgd)])
            ranked = ranked[~is_due[ranked]]
            max_gap = RANKING_GAIN_MULTIPLIER * _find_max_gain(table.margins - screened_margins)
            is_due = screened_margins >= -max_gap
            pairs = ranked[is_due[ranked]]
        self._update_limits(table.margins - screened_margins, attacked)

    def _screen_pairs(self, table: TargetPairs) -> None:
        """Take one step on the nearest pairs, then on all whose gap such gains could close."""
        ranked, initial_margins = table.rank_by_margin(), table.margins.clone()
        # A distant class with steep logits can gain far more than the near ones, so each class's
        # most sensitive pair is screened too.
        probes = find_group_argmax(table.target_classes, table.movement)
        probes = probes[table.movement[probes].argsort(descending=True, stable=True)]
        is_due = torch.zeros_like(initial_margins, dtype=torch.bool)
        is_due[ranked[: max(2 * self.sample_size, self.state.robust_count // 2)]] = True
        is_due[probes[: 2 * self.sample_size]] = True
        # A class may be steep only beyond a threshold, so some examples have every pair screened.
        indices = self.state.active_indices
        count = min(MAX_FULLY_SCREENED, int(FULLY_SCREENED_FRACTION * len(indices)))
        sample = indices[self.problem.random.permute_on_host(len(indices))[:count]]
        is_due |= torch.isin(table.example_indices, sample)
        # The opening steps have already moved the nearest pairs, which then gain too little here.
        opening_gain = _find_max_gain(initial_margins - table.clean_pair_margins)
        is_due |= table.clean_pair_margins >= -OPENING_GAIN_MULTIPLIER * opening_gain
        pgd, gaps = (
            replace(self._build_pgd(1), tries_vertex=True),
            -initial_margins - table.rounding_error,
        )
        while True:
            table.attack([PairRun(RANKING_STAGE, ranked[is_due[ranked]], pgd)])
            ranked = ranked[~is_due[ranked]]
            self._max_gap = _find_max_gain(table.margins - initial_margins)
            is_required, is_due = (gaps <= m * self._max_gap for m in SCREENING_GAIN_MULTIPLIERS)
            if not is_required[ranked].any():
                return

    def _list_reachable(self, table: TargetPairs) -> Tensor:
        """Return the pairs that are not pruned, highest margin first."""
        ranked = table.rank_by_margin()
        is_pruned = table.margins[ranked] < -self._max_gap - table.rounding_error
        # The first round always runs, to measure what more steps gain.
        is_pruned[: MIN_SAMPLE_SIZE * (not self._run_count)] = False
        return ranked[~is_pruned]

    def _run_round(
        self, table: TargetPairs, search_round: SearchRound, extra_runs: tuple[PairRun, ...] = ()
    ) -> list[Tensor]:
        """Attack the nearest pairs, and the others whose gap the observed gains could close.

        `extra_runs` share the model calls. Return their margins.
        """
        example_count, initial_margins = int(self.state.is_active.sum()), table.margins.clone()
        minimum, maximum = (
            max(self.sample_size, math.ceil(per_example * example_count))
            for per_example in (search_round.min_pairs, search_round.max_pairs)
        )
        minimum = min(minimum, len(self._list_reachable(table)))
        ranked = table.rank_by_margin()[:maximum]
        # The first round is over three times as long as the ranking, and may gain as much.
        prior_gain = self._likely_gain * (self._gain_decay if self._run_count else 1)

        def count_likely(gain: float) -> int:
            return max(minimum, int((initial_margins[ranked] > -gain - table.rounding_error).sum()))

        count = count_likely(prior_gain) if minimum else 0
        restarts = self._plan_restarts(search_round, ranked[:count], self._run_count)
        extra_margins = table.attack([*restarts, *extra_runs])[len(restarts) :]
        if not count:
            return extra_margins
        # With pruning, the others wait for the next round, which saves a run's model calls.
        if not self.prunes:
            gain = self._estimate_gain((table.margins - initial_margins)[ranked[:count]])
            others = ranked[count : count_likely(gain)]
            table.attack(self._plan_restarts(search_round, others, self._run_count))
            count += len(others)
        self._run_count += search_round.restarts
        self._update_limits(table.margins - initial_margins, ranked[:count])
        return extra_margins

    def _estimate_gain(self, gains: Tensor) -> float:
        """Return the gap that a next run may close, given the `gains` of the last."""
        large_gain = float(gains.nan_to_num().quantile(LARGE_GAIN_QUANTILE)) if len(gains) else 0.0
        return max(GAIN_MULTIPLIER * large_gain, self._gain_decay * self._likely_gain)

    def _update_limits(self, gains: Tensor, attacked_pairs: Tensor) -> None:
        self._likely_gain = self._estimate_gain(gains[attacked_pairs])
        if self._max_gap < math.inf:
            max_gap = ROUND_GAIN_MULTIPLIER * _find_max_gain(gains)
            self._max_gap = max(MAX_GAP_DECAY * self._max_gap, max_gap)

    def _run_last_rounds(self, table: TargetPairs) -> None:
        """Run the last round beside refinement and basin hopping, while any of them may succeed."""
        state, effort, last_round = self.state, self.effort, self.effort.rounds[-1]
        hop_count = 0 if self.problem.model.is_stochastic else effort.hop_count
        pgd, min_count = self._build_pgd(last_round.steps), self.sample_size // 2
        hopping = BasinHopping(table, pgd, hop_count, min_count, prunes=self.prunes)
        is_breaking = True
        for index in itertools.count():
            hops = hopping.plan_runs(self._list_reachable(table))
            robust_count, hopped_count = state.robust_count, hopping.broken_count
            if is_breaking and index <= effort.extension_count:
                refinement = self._plan_refinement(table, last_round.steps)
                margins = self._run_round(table, last_round, (refinement, *hops))[1:]
                # Hops have a limit of their own, so their successes do not extend the round.
                broken_count = (
                    robust_count - state.robust_count - (hopping.broken_count - hopped_count)
                )
                is_breaking = broken_count > MAX_CONVERGED_FRACTION * robust_count
            elif hops:
                margins = table.attack(hops)
            else:
                break
            if hops:
                hopping.record_hop(margins)
        self.has_converged = not is_breaking or not effort.extension_count

    def _plan_restarts(
        self, search_round: SearchRound, pairs: Tensor, first_run: int
    ) -> list[PairRun]:
        pgds = (
            replace(
                self._build_pgd(search_round.steps),
                smoothing=self.smoothing * SMOOTHING_FACTORS[run % len(SMOOTHING_FACTORS)],
                first_step=self._first_step * STEP_FACTORS[run % len(STEP_FACTORS)],
                initial_radius_factor=self._radius_factors[run % len(self._radius_factors)],
                exact=search_round.exact,
            )
            for run in range(first_run, first_run + search_round.restarts)
        )
        return [PairRun("nearest pairs", pairs, pgd) for pgd in pgds]

    def _plan_refinement(self, table: TargetPairs, steps: int) -> PairRun:
        """Plan small float32 steps from the nearest points, and from all that rounding may hide."""
        ranked = self._list_reachable(table)
        count = max(self.sample_size, int((table.margins[ranked] > -table.rounding_error).sum()))
        return PairRun("exact steps", ranked[:count], self._build_refining_pgd(steps), 0.0)


def _find_max_gain(gains: Tensor) -> float:
    return float(gains.nan_to_num(torch.inf).max())
