"""Removal of finished examples from the batch of a search."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from casemate.attacks.base import Best
from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.runtime.rows import PerExample, find_true_indices

# Each new batch size costs a kernel compilation on a CPU, and each count a GPU synchronisation.
MIN_DROP_FRACTION = 1 / 8
COMPACTION_INTERVAL = 2


class ActiveSet:
    """The examples that a search still works on. `keep_examples` indexes subclass tensors too.

    Attributes:
        problem, point: The problem and the current result, for the active examples.
        indices: The index of each active example in the full problem.
    """

    def __init__(self, problem: Problem, start: Tensor) -> None:
        self.problem, self.point = problem, start
        self.indices = torch.arange(len(start), device=start.device)
        self._all_points = start.clone()

    def __len__(self) -> int:
        return len(self.indices)

    def iterate_steps(self, stop: int, stride: int = 1) -> Iterator[int]:
        """Yield `range(0, stop, stride)` while any example is active."""
        for step in range(0, stop, stride):
            if not self:
                return
            yield step

    def keep_examples[*State](
        self, keep_indices: Tensor, *state: *State, dim: int = 0
    ) -> tuple[*State]:
        """Keep the examples at `keep_indices`, and return `state` indexed likewise along `dim`."""
        self._all_points[self.indices] = self.point
        for name in vars(self).keys() - {"_all_points"}:
            setattr(self, name, _select_examples(getattr(self, name), keep_indices, 0))
        return cast(Any, tuple(_select_examples(value, keep_indices, dim) for value in state))

    def collect_points(self) -> Tensor:
        """Return the point of every example of the full problem."""
        return self._all_points.index_copy(0, self.indices, self.point)


def _select_examples(value: Any, indices: Tensor, dim: int) -> Any:
    if isinstance(value, Tensor):
        return value[(slice(None),) * dim + (indices,)]
    return value.select(indices) if isinstance(value, PerExample) else value


class MarginSearch(ActiveSet, Best):
    """An active set that keeps the point of highest margin and drops successful examples.

    Nothing is dropped on a stochastic model, where a success may be due to noise.

    Attributes:
        clean_outputs: The full-precision outputs on the clean inputs of the active examples.
    """

    def __init__(self, problem: Problem, *, stop_early: bool = True) -> None:
        origin = problem.region.origin
        ActiveSet.__init__(self, problem, origin)
        Best.__init__(self, problem.goal, origin)
        self.clean_outputs = problem.value(origin).outputs
        self._can_drop = stop_early and problem.model.eot_samples == 1
        self._is_successful = torch.zeros_like(self.indices, dtype=torch.bool)
        self._update_count = 0
        self.update_best(origin, self.clean_outputs)
        if self._can_drop and not problem.model.chunker.is_minimal(len(self)):
            self.keep_examples(find_true_indices(~self._is_successful))

    def update_best(self, point: Tensor, outputs: Tensor) -> None:
        """Record one allowed `point` for each active example, with the model's `outputs`."""
        self.offer(point, outputs)
        self._is_successful |= self.goal.reached(outputs)
        self._update_count += 1

    def record_best_query(self, point: Tensor, outputs: Tensor, margin: Tensor) -> None:
        """Record each example's row of highest `margin` in a batch from `iterate_query_batches`."""
        count = len(self)
        best = margin.view(-1, count).argmax(0) * count + torch.arange(count, device=margin.device)
        self.update_best(point[best], outputs[best])

    def drop_successful[*State](
        self, *state: *State, force: bool = False, dim: int = 0
    ) -> tuple[*State]:
        """Drop successful examples if worthwhile or `force` is set; return `state` compacted."""
        is_due = force or self._update_count % COMPACTION_INTERVAL == 0
        if not (self._can_drop and is_due) or self.problem.model.chunker.is_minimal(len(self)):
            return state
        indices = find_true_indices(self._is_successful)
        if not len(indices) or (not force and len(indices) < MIN_DROP_FRACTION * len(self)):
            return state
        if self.problem.model.fast_path.bf16:  # Confirm the successes in full precision.
            subset = self.problem.select(indices)
            outputs = subset.value(self.point[indices]).outputs
            self._is_successful[indices] = subset.goal.reached(outputs)
            self.margin[indices] = subset.goal.margin(outputs).float().nan_to_num(torch.inf)
        return self.keep_examples(find_true_indices(~self._is_successful), *state, dim=dim)


def run_targeted_restarts(
    problem: Problem, restart_count: int, run_restart: Callable[[Problem, MarginSearch], None]
) -> Tensor:
    """Call `run_restart` untargeted, then for each wrong class by rank; return the best points."""
    search = MarginSearch(problem)
    for restart in range(restart_count):
        search.drop_successful(force=True)
        if not search:
            break
        problem, goal = search.problem, search.goal
        rank = restart % max(search.clean_outputs.shape[-1], 1)
        if rank and isinstance(goal, Misclassify) and goal.target_classes is None:
            targets = goal.rank_wrong_classes(search.clean_outputs, rank)
            problem = problem.replace_target(targets[:, -1])
        run_restart(problem, search)
    return search.collect_points()
