"""Tensor operations that stages share. Most take a separate path during export."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

ACCELERATOR_THREADS = 128


def is_traced(x: Tensor) -> bool:
    """Return whether the batch size of `x` is symbolic, so that no size or value may be read."""
    return isinstance(x.shape[0], torch.SymInt)


def sort_ascending(values: Tensor) -> Tensor:
    """Sort `values` along the last dimension, with NumPy if possible, which is much faster."""
    if values.requires_grad or values.device.type != "cpu" or is_traced(values):
        return values.sort().values
    return torch.from_numpy(np.sort(values.contiguous().numpy()))


def compute_pairwise_distances(rows: Tensor, references: Tensor) -> Tensor:
    """Return `torch.cdist(rows, references)`, which itself cannot trace a symbolic batch size."""
    if not is_traced(rows):
        return torch.cdist(rows, references)
    norms = rows.square().sum(1, keepdim=True) + references.square().sum(1)
    return (norms - 2 * rows @ references.T).clamp_min(0).sqrt()


def get_cached_tensor(like: Tensor, factory: Callable[..., np.ndarray], *arguments: Any) -> Tensor:
    """Return `factory(*arguments)`, cached as a tensor with the device and dtype of `like`."""
    return _build_cached_tensor(like.device, like.dtype, factory, *arguments)


@lru_cache(maxsize=64)
def _build_cached_tensor(
    device: torch.device, dtype: torch.dtype, factory: Callable[..., np.ndarray], *arguments: Any
) -> Tensor:
    # A tensor created in inference mode could not be used with autograd later.
    with torch.inference_mode(False):
        return torch.tensor(factory(*arguments), device=device, dtype=dtype)


def apply_in_chunks(
    function: Callable[[Tensor], Tensor], x: Tensor, values_per_thread: int
) -> Tensor:
    """Return `function(x)`, in chunks of about `values_per_thread` that fit in the CPU cache."""
    if is_traced(x):
        return function(x)
    if not len(x):
        return x
    threads = torch.get_num_threads() if x.device.type == "cpu" else ACCELERATOR_THREADS
    chunk_size = max(1, values_per_thread * threads // x[0].numel())
    return torch.cat([function(chunk) for chunk in x.split(chunk_size)])
