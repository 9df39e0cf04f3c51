"""Measures a job's total time, and its time in the networks' forward and backward passes."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from casemate.models.stages import Stage, list_stages

Clock = Callable[[], float]


@dataclass(frozen=True)
class JobTiming:
    seconds: float
    network_seconds: float

    @property
    def overhead_fraction(self) -> float:
        return 1 - self.network_seconds / self.seconds


def profile_call(function: Callable[[], Any], clock: Clock) -> JobTiming:
    """Time one call of `function`. A network is a module with parameters and no defence stage.

    A backward pass counts entirely as network time, including that of the loss.
    """
    network_seconds, is_counting = 0.0, False

    @cache
    def is_network(module: nn.Module) -> bool:
        return next(module.parameters(), None) is not None and not list_stages(module)

    def should_toggle(module: nn.Module) -> bool:
        """Start the timer at a network, and pause it at a stage nested in a network."""
        return isinstance(module, Stage) if is_counting else is_network(module)

    def toggle_timer() -> None:
        nonlocal network_seconds, is_counting
        network_seconds, is_counting = (
            network_seconds + (clock() if is_counting else -clock()),
            not is_counting,
        )

    def wrap_with_timer(
        call: Callable[..., Any], predicate: Callable[[Any], bool]
    ) -> Callable[..., Any]:
        def run_timed(*arguments: Any, **options: Any) -> Any:
            if not predicate(arguments):
                return call(*arguments, **options)
            toggle_timer()
            try:
                return call(*arguments, **options)
            finally:
                toggle_timer()

        return run_timed

    forward = wrap_with_timer(nn.Module.__call__, lambda arguments: should_toggle(arguments[0]))
    with ExitStack() as stack:
        stack.enter_context(patch.object(nn.Module, "__call__", forward))
        for name in ("grad", "backward"):
            backward = wrap_with_timer(getattr(torch.autograd, name), lambda _: not is_counting)
            stack.enter_context(patch.object(torch.autograd, name, backward))
        start = clock()
        function()
        return JobTiming(clock() - start, network_seconds)
