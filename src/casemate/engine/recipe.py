"""`Recipe`: the training options other than the model, the data and the threat."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import mul
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from casemate.data.image.augmentation import AugmentFunction
from casemate.engine.optimisers import OPTIMISERS, OptimiserFactory
from casemate.engine.schedules import SCHEDULES, Interval, SchedulerFactory
from casemate.errors import CasemateError, require_choice, require_seed
from casemate.runtime.constraints import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    UnitFloat,
    Validated,
)


@dataclass(frozen=True, kw_only=True)
class Recipe(Validated):
    """The training options of `harden`, which documents them, with every default resolved.

    Attributes:
        method, addons: A `Method` and `Addon`s. Those import `Session`, which imports this class.
        class_sampling: For each class, the expected number of times an epoch draws an example.
            Empty if the classes are imbalanced but `class_weights="none"` disabled resampling.
    """

    method: Any
    addons: tuple[Any, ...] = ()
    epochs: PositiveInt | None = None
    budget: NonNegativeFloat | None = None
    batch_size: PositiveInt = 128
    accumulate: PositiveInt = 1
    workers: NonNegativeInt | None = None
    optimiser: str | OptimiserFactory = "muon"
    learning_rate: NonNegativeFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    scheduler: str | SchedulerFactory = "linear"
    scheduler_interval: Interval | None = None
    ramp: UnitFloat = 0.0
    augment: AugmentFunction | Callable[[Tensor], Tensor] | None = None
    class_weights: tuple[float, ...] | None = None
    class_sampling: tuple[float, ...] | None = None
    validation_size: PositiveInt = 1000
    seed: int = 0

    @property
    def validation_weights(self) -> tuple[float, ...] | None:
        """The weight of each class in validation, which matches its weight in training."""
        if self.class_weights and self.class_sampling:
            return tuple(map(mul, self.class_weights, self.class_sampling))
        return self.class_weights or self.class_sampling or None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.epochs is None) == (self.budget is None):
            raise CasemateError("Give either epochs or budget, not both.")
        if self.budget == 0:
            raise CasemateError("budget must be a number of seconds > 0, got 0.")
        require_seed(self.seed)
        if isinstance(self.optimiser, Optimizer) or isinstance(self.scheduler, LRScheduler):
            raise CasemateError(
                "A copy of the model is trained, so give functions that build the optimiser and "
                "scheduler, such as optimiser=lambda parameters: SGD(parameters, lr=0.1)."
            )
        if not callable(self.optimiser):
            require_choice("optimiser", self.optimiser, tuple(OPTIMISERS))
        if not callable(self.scheduler):
            require_choice("scheduler", self.scheduler, tuple(SCHEDULES))
