"""A slice of a batch, and random numbers that do not depend on how the batch is split."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import torch
from torch import Tensor

from casemate.runtime.randomness import Randomness, derive_seed

# Above this size, drawing values for the whole batch in every slice is too expensive.
MAX_SHARED_RANDOM_VALUES = 2**22


@dataclass(frozen=True)
class BatchSlice:
    """`count` examples from index `start`, in a batch of `batch_size`."""

    start: int
    count: int
    batch_size: int

    def split(self, slice_count: int) -> list["BatchSlice"]:
        """Split into `slice_count` slices with the sizes that `tensor_split` gives."""
        size, remainder = divmod(self.count, slice_count)
        edges = [self.start + i * size + min(i, remainder) for i in range(slice_count + 1)]
        return [BatchSlice(first, last - first, self.batch_size) for first, last in pairwise(edges)]


class SliceRandomness(Randomness):
    """Gives each example of `batch_slice` the random numbers that it gets in the unsplit batch.

    This holds for tensors with one row per example. Other tensors use a stream local to the slice.
    """

    def __init__(self, seed: int, device: torch.device | str, batch_slice: BatchSlice) -> None:
        super().__init__(derive_seed(seed, batch_slice.start), device)
        self._shared, self._slice = Randomness(seed, device), batch_slice

    def uniform(self, like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        if shape := self._expand_shape(like.shape, 0):
            return self._take_slice(self._shared.uniform(like[:1].expand(shape), low, high), 0)
        return super().uniform(like, low, high)

    def normal(self, like: Tensor) -> Tensor:
        if shape := self._expand_shape(like.shape, 0):
            return self._take_slice(self._shared.normal(like[:1].expand(shape)), 0)
        return super().normal(like)

    def integers(self, high: int, shape: Sequence[int]) -> Tensor:
        for axis in (-1, 0):
            if full_shape := self._expand_shape(shape, axis):
                return self._take_slice(self._shared.integers(high, full_shape), axis)
        return super().integers(high, shape)

    def _expand_shape(self, shape: Sequence[int], axis: int) -> list[int] | None:
        if not shape or shape[axis] != self._slice.count:
            return None
        full_shape = list(shape)
        full_shape[axis] = self._slice.batch_size
        return full_shape if prod(full_shape) <= MAX_SHARED_RANDOM_VALUES else None

    def _take_slice(self, values: Tensor, axis: int) -> Tensor:
        values = values.narrow(axis, self._slice.start, self._slice.count)
        return values.clone(memory_format=torch.contiguous_format)
