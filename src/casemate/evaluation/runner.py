"""The audit loop of every task: shard the groups, resume or attack each, and merge the results."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import batched, chain

import torch
from torch import Tensor

from casemate.evaluation.attack_state import AuditTimeoutError, ProgressCallback
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.result_store import AuditCost, Columns, GroupResult, ResultStore
from casemate.evaluation.sharding import Shard, plan_shards
from casemate.runtime.output_directory import OutputDirectory
from casemate.runtime.progress import show_progress
from casemate.runtime.ranks import Ranks

GroupAttack = Callable[[Tensor, Diagnostics, ProgressCallback], GroupResult]
"""Attacks the examples at the given indices, and records its checks in the diagnostics."""


class AuditRunner[Results]:
    """Runs an attack on groups of examples. Every process ends with all results in `store`.

    Args:
        groups: The example indices of each group, which is the unit of resuming and sharding.
        parse_columns: As in `ResultStore`.
        directory: The output directory, claimed for this job. Only the main process accesses it.
        deadline: The value of `time.perf_counter` at which the time budget runs out.
        merge_count: How many groups a process attacks together, so that they share model calls.
    """

    def __init__(
        self,
        groups: list[Tensor],
        parse_columns: Callable[[Columns], Results],
        ranks: Ranks,
        directory: OutputDirectory | None,
        deadline: float = math.inf,
        merge_count: int = 1,
    ) -> None:
        self.groups, self.ranks, self.deadline = groups, ranks, deadline
        self.merge_count = merge_count
        directory = directory if ranks.is_main else None
        self.store = ResultStore(sum(map(len, groups)), parse_columns, directory)
        self.resumed_cost = AuditCost()

    def run(
        self, attack: GroupAttack, title: str, estimate_finished: Callable[[], float] = lambda: 0
    ) -> Results:
        """Run `attack` on each unfinished group, and return the results of all groups.

        Args:
            title: The text of the progress bar.
            estimate_finished: Returns this process's work so far, in units of examples.
        """
        with self.show_progress(title, self.store.example_count) as advance:
            for rounds in batched(plan_shards(self.groups, self.ranks.size), self.merge_count):
                shards = list(chain.from_iterable(rounds))
                meter = _ProgressMeter(shards, self.ranks.size, estimate_finished, advance)
                self._run_round(shards, attack, meter)
                meter.show_fraction(1.0)
        return self.store.collect_results()

    def _run_round(self, shards: list[Shard], attack: GroupAttack, meter: "_ProgressMeter") -> None:
        ranks, store = self.ranks, self.store

        def report_progress() -> None:
            meter.update()
            self.check_deadline()

        loaders = [partial(store.load_group, shard.name, len(shard.indices)) for shard in shards]
        is_saved = ranks.run_on_main(lambda: [load() is not None for load in loaders])
        local = [i for i in range(ranks.rank, len(shards), ranks.size) if not is_saved[i]]
        local_results: dict[int, GroupResult] = {}
        if local:
            diagnostics = Diagnostics(includes_model_checks=not store.diagnostics.has_model_checks)
            groups = [shards[index].indices for index in local]
            merged = attack(torch.cat(groups), diagnostics, report_progress)
            local_results = dict(zip(local, merged.split([*map(len, groups)]), strict=True))
        costs = [AuditCost()] * ranks.size
        # One shard at a time, so that memory does not grow with the number of processes.
        for index, shard in enumerate(shards):
            if is_saved[index]:
                result = ranks.run_on_main(loaders[index])
                assert result is not None
                costs[index % ranks.size] += result.cost
            else:
                result = ranks.broadcast_object(index % ranks.size, local_results.get(index))
                store.save_group(shard.name, result)
            store.add_group(shard.indices, result)
        self.resumed_cost += combine_parallel_costs(costs)

    def show_progress(
        self, title: str, total: int | None = None
    ) -> AbstractContextManager[Callable[[float], None]]:
        return show_progress(title, total) if self.ranks.is_main else nullcontext(lambda _: None)

    def check_deadline(self) -> None:
        if time.perf_counter() > self.deadline:
            raise AuditTimeoutError


def combine_parallel_costs(costs: list[AuditCost]) -> AuditCost:
    """Sum the passes of concurrent `costs`, and take the longest time."""
    return replace(sum(costs, AuditCost()), seconds=max(cost.seconds for cost in costs))


class _ProgressMeter:
    """Advances the progress bar through one round of concurrent shards."""

    def __init__(
        self,
        shards: list[Shard],
        process_count: int,
        estimate: Callable[[], float],
        advance: Callable[[float], None],
    ) -> None:
        self._sizes = [len(shard.indices) for shard in shards]
        self._local_size = sum(self._sizes[::process_count])
        self._estimate, self._initial_estimate = estimate, estimate()
        self._advance, self._shown_fraction = advance, 0.0

    def update(self) -> None:
        # The estimate may be low, so tanh keeps the bar from passing its end.
        self.show_fraction(
            math.tanh((self._estimate() - self._initial_estimate) / self._local_size)
        )

    def show_fraction(self, fraction: float) -> None:
        self._advance((fraction - self._shown_fraction) * sum(self._sizes))
        self._shown_fraction = fraction
