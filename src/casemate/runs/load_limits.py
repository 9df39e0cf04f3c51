"""Limits on the resources that loading an untrusted run directory can use."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from casemate.errors import CasemateError, require_number

# Constructors also make constants and scratch values, which are not among the stored weights.
MAX_ALLOCATION_RATIO, EXTRA_VALUE_COUNT = 4, 2**27
# Each tensor counts as at least this many values, which also bounds the number of tiny layers.
MIN_TENSOR_COST = 2**13
MAX_LAYERS = 1024
LAYER_COUNT_PATTERN = re.compile(r"layers|depths?$|blocks|repeats|num_(stages|decoder|encoder)")

_SIZED_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)


def require_self_contained(directory: Path) -> None:
    """Reject links that lead outside `directory`, and pipes and devices, which could block."""
    root = os.path.realpath(directory)
    for path in directory.rglob("*"):
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
            cause = "is a link that leads outside its run"
        elif path.is_fifo() or path.is_char_device() or path.is_block_device():
            cause = "is a pipe or a device"
        else:
            continue
        raise CasemateError(f"{str(path)!r} {cause}; remove it, or replace it with a regular file.")


def check_layer_counts(config: Any, key: str = "") -> None:
    """Bound the layer counts in a model's `config`, found under the name `key`.

    `AllocationLimit` misses them: libraries list layers first, and layers may share weights.
    """
    if isinstance(config, Mapping):
        for name, value in config.items():
            check_layer_counts(value, name)
    elif isinstance(config, list):
        for value in config:
            check_layer_counts(value, key)
    elif isinstance(config, int) and LAYER_COUNT_PATTERN.search(key):
        require_number(f"The model's {key}", config, -MAX_LAYERS, MAX_LAYERS)


class AllocationLimit(TorchFunctionMode):
    """Within the block, new tensors may hold only a few times as many values as `stored` does."""

    def __init__(self, stored: Sequence[Tensor]) -> None:
        super().__init__()
        stored_count = sum(tensor.numel() for tensor in stored)
        self._remaining_count: float = MAX_ALLOCATION_RATIO * stored_count + EXTRA_VALUE_COUNT

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (count := _count_allocated_values(func, args, kwargs or {})) is not None:
            self._remaining_count -= max(count, MIN_TENSOR_COST)
        if self._remaining_count < 0:
            raise CasemateError(
                "The recorded model is far larger than its stored weights; restore the record, "
                "or give the architecture itself, as in cm.load(folder, model=Net())."
            )
        return func(*args, **(kwargs or {}))


def _count_allocated_values(func: Any, args: Sequence[Any], kwargs: Any) -> float | None:
    """Return the number of values that a tensor factory allocates; None for any other `func`."""
    if func in _SIZED_FACTORIES:
        shape = kwargs.get("size", args[0] if args else ())
        return math.prod(shape if isinstance(shape, Sequence) else args)
    if func is torch.arange and args:
        start, end, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
        return abs(float((end - start) / step))
    if func in (torch.linspace, torch.logspace):
        return kwargs["steps"] if "steps" in kwargs else args[2]
    return args[0] * args[-1] if func is torch.eye and args else None
