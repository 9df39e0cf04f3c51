"""State of a random search, which accepts a candidate only if the exact loss does not drop."""

from collections.abc import Iterator

import torch
from torch import Tensor

from casemate.attacks.active_set import ActiveSet
from casemate.attacks.goals import Target
from casemate.attacks.problem import Problem
from casemate.runtime.rows import find_true_indices, select_per_example

# Each new batch size costs a kernel compilation, and each check a device synchronisation.
COMPACTION_INTERVAL = 8
COMPACTION_FRACTION = 0.85
# A batch that is too small to gain from compaction is checked only for having finished.
EXIT_CHECK_INTERVAL = 64


class RandomSearchState(ActiveSet):
    """An active set with the best point and loss of each example. A success beats any loss."""

    def __init__(self, problem: Problem, start: Tensor) -> None:
        super().__init__(problem, start.detach().clone(memory_format=torch.contiguous_format))
        self.loss, outputs = problem.value(self.point)
        self.is_successful = self._is_final_success(outputs)

    def iterate_rounds(self, count: int) -> Iterator[int]:
        """Yield up to `count` round numbers, dropping successful examples periodically."""
        for number in range(count):
            # Most successes occur in the first few rounds.
            is_due = number < COMPACTION_INTERVAL or number % COMPACTION_INTERVAL == 0
            if self.problem.model.chunker.is_minimal(len(self)):
                is_due = (number + 1) % EXIT_CHECK_INTERVAL == 0
            if is_due:
                active_indices = find_true_indices(~self.is_successful)
                if not len(active_indices):
                    return
                if len(active_indices) <= COMPACTION_FRACTION * len(self):
                    self.keep_examples(active_indices)
            yield number

    def update_loss(self, loss: Tensor, outputs: Tensor) -> Tensor:
        """Record `loss`, and return the acceptance mask. Ties are accepted, to cross plateaus."""
        reached = self._is_final_success(outputs)
        is_better = (reached | (loss >= self.loss)) & ~self.is_successful
        self.loss = torch.where(is_better, loss, self.loss)
        self.is_successful = self.is_successful | reached
        return is_better

    def try_point(self, point: Tensor) -> Tensor:
        """Evaluate `point`, and return the mask of examples that accepted it."""
        is_better = self.update_loss(*self.problem.value(point))
        self.point = select_per_example(is_better, point, self.point)
        return is_better

    def reset_loss(self) -> None:
        """Make the unsuccessful examples accept the next candidate, even a worse one."""
        self.loss = self.loss.where(self.is_successful, -torch.inf)

    def try_values(self, indices: Tensor, values: Tensor) -> None:
        """Evaluate the best point with `values` at flat `indices`, without copying the point."""
        cells = self.point.view(len(self.point), -1)
        before = cells.gather(1, indices)
        cells.scatter_(1, indices, values)
        is_better = self.update_loss(*self.problem.value(self.point))
        cells.scatter_(1, indices, select_per_example(is_better, values, before))

    def _is_final_success(self, outputs: Tensor) -> Tensor:
        """Test for success, except on a stochastic model, where it may be due to noise."""
        reached = self.problem.goal.reached(outputs)
        return reached if self.problem.model.eot_samples == 1 else torch.zeros_like(reached)


def select_search_loss(problem: Problem) -> Problem:
    """Return `problem` with the margin loss, or with cross-entropy if it has a target class."""
    return problem.replace_loss("ce" if isinstance(problem.goal, Target) else "margin")
