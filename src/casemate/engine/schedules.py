"""Learning rate schedules: a function of the run's progress, or any torch scheduler."""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from casemate.errors import CasemateError, summarise_error

SchedulerFactory = Callable[[Optimizer], LRScheduler]
Interval = Literal["step", "epoch"]

WARM_UP_FRACTION = 0.1
# Pang et al. 2021 cut the rate tenfold after epochs 100 and 105 of 110.
DECAY_MILESTONES = (100 / 110, 105 / 110)


def _add_warm_up(decay: Callable[[float], float]) -> Callable[[float], float]:
    end = WARM_UP_FRACTION
    return lambda t: t / end if t < end else decay((t - end) / (1 - end))


SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": _add_warm_up(lambda t: 1 - t),
    "cosine": _add_warm_up(lambda t: (1 + math.cos(math.pi * t)) / 2),
    "steps": lambda t: 0.1 ** sum(t >= cut for cut in DECAY_MILESTONES),
    "constant": lambda t: 1.0,
}


class LearningRateSchedule:
    """Sets the rates of `optimiser`. A named `spec` needs no step count, so it suits a budget."""

    def __init__(
        self, optimiser: Optimizer, spec: str | SchedulerFactory, interval: Interval | None
    ) -> None:
        self.optimiser = optimiser
        self.peak_rates = [float(group["lr"]) for group in optimiser.param_groups]
        self.rate_factor = SCHEDULES[spec] if isinstance(spec, str) else None
        self.scheduler = None if isinstance(spec, str) else _build_custom_scheduler(spec, optimiser)
        is_cyclic = isinstance(self.scheduler, OneCycleLR | CyclicLR)
        self.interval = interval or ("step" if is_cyclic else "epoch")

    def set_progress(self, progress: float) -> None:
        if self.rate_factor:
            for group, peak in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
                group["lr"] = peak * self.rate_factor(progress)

    def finish_step(self) -> None:
        if self.interval == "step":
            self._step_scheduler()

    def finish_epoch(self, score: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(score if self.scheduler.mode == "max" else 1 - score)
        elif self.interval == "epoch":
            self._step_scheduler()

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict() if self.scheduler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scheduler:
            self.scheduler.load_state_dict(state)

    def _step_scheduler(self) -> None:
        scheduler = self.scheduler
        if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
            return
        # A cycle that ends before the run does stays at its last rate.
        if scheduler.last_epoch + 1 < getattr(scheduler, "total_steps", math.inf):
            scheduler.step()


def _build_custom_scheduler(factory: SchedulerFactory, optimiser: Optimizer) -> LRScheduler:
    remedy = "give a function such as lambda optimiser: StepLR(optimiser, 10)."
    try:
        scheduler = factory(optimiser)
    except (TypeError, ValueError) as error:
        cause = summarise_error(error)
        raise CasemateError(f"The scheduler cannot be built ({cause}); {remedy}") from error
    if getattr(scheduler, "optimizer", None) is not optimiser:
        raise CasemateError(f"The scheduler must use the optimiser passed to it; {remedy}")
    return scheduler
