"""The base class of attacks, and tracking of the best candidate."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import torch
from torch import Tensor

from casemate.attacks.goals import Goal
from casemate.attacks.problem import Problem
from casemate.registry import get_registered_id, register_base
from casemate.runtime.constraints import Validated
from casemate.runtime.rows import select_per_example

Knowledge = Literal["white-box", "scores", "labels", "transfer"]


@register_base("attack")
class Attack(Validated, ABC):
    """A search for inputs that reach a goal. `verify_candidates` decides whether they do.

    Subclass it as a frozen dataclass whose fields are the attack's options.

    Attributes:
        knowledge: The access to the model that the attack needs.
        minimises_distance: Whether it returns the nearest success, even one past the budget.
        supports_chunking: Whether examples are independent and cost the same, so that a batch
            can be split into chunks.
        uses_own_gradient: Whether it is a fixed protocol that must not use a surrogate gradient.
    """

    knowledge: ClassVar[Knowledge] = "white-box"
    minimises_distance: ClassVar[bool] = False
    supports_chunking: ClassVar[bool] = False
    uses_own_gradient: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name of the attack in reports."""
        return get_registered_id(self)

    @property
    def is_exact(self) -> bool:
        """Whether the attack runs the model only in full precision, so bf16 need not be tested."""
        return self.knowledge != "white-box"

    @abstractmethod
    def run(self, problem: Problem) -> Tensor:
        """Return the best point for each example: a success, or else the nearest to one.

        Args:
            problem: The model, region and goal to search.
        """


class Best:
    """The point of highest margin for each example, tracked without device synchronisation.

    Args:
        goal: The goal that defines the margin.
        start: The points to keep until the first call of `offer`.
    """

    def __init__(self, goal: Goal, start: Tensor) -> None:
        self.goal = goal
        self.point = start.clone()
        self.margin = torch.full((len(start),), -torch.inf, device=start.device)

    def offer(self, point: Tensor, outputs: Tensor, rows: Tensor | None = None) -> None:
        """Keep each candidate whose margin is at least the best so far.

        Args:
            point, outputs: The candidates, and the model's outputs on them.
            rows: The distinct indices of their examples; by default all examples.
        """
        goal = self.goal if rows is None else self.goal.select(rows)
        margin = goal.margin(outputs).float().nan_to_num(torch.inf)
        if rows is None:
            self.point = select_per_example(margin >= self.margin, point, self.point)
            self.margin = torch.maximum(margin, self.margin)
        else:
            is_better = margin >= self.margin[rows]
            self.point[rows] = select_per_example(is_better, point, self.point[rows])
            self.margin[rows] = torch.maximum(margin, self.margin[rows])
