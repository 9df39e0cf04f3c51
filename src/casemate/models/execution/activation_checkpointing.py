"""Activation checkpointing in the mode that supports every gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction, checkpoint


@contextmanager
def disable_reentrant_checkpoints() -> Iterator[None]:
    """Run `checkpoint(use_reentrant=True)` in its other mode, which computes the same function.

    The reentrant mode rejects `autograd.grad`, and gives its weights no gradient unless an input
    requires one.
    """
    if "apply" in vars(CheckpointFunction):
        yield
        return
    CheckpointFunction.apply = _apply_checkpoint
    try:
        yield
    finally:
        del CheckpointFunction.apply


def _apply_checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
