"""Splitting rows into model calls that fit in memory, and padding them to a few sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.errors import CasemateError
from casemate.runtime.device import is_out_of_memory

# The padded sizes are the chunk size divided by these. Probes add the sizes 1, 2 and 8.
PADDED_SIZE_DIVISORS = (64, 16, 8, 4, 1)
UNPADDED_SIZES = (1, 2, 8)


@dataclass
class Chunker:
    """Runs a function on chunks of rows. Running out of memory lowers `size` for later calls too.

    Attributes:
        size: The maximum number of rows per call; None for no limit.
        has_static_shapes: Whether `map_padded` uses only a few sizes, as an accelerator plans its
            kernels anew for each size.
    """

    size: int | None = None
    has_static_shapes: bool = False

    def is_minimal(self, row_count: int) -> bool:
        """Return whether a call with fewer than `row_count` rows would be no faster."""
        return self.has_static_shapes and row_count * PADDED_SIZE_DIVISORS[0] <= (self.size or 0)

    def map_slices(
        self, row_count: int, function: Callable[[slice], Sequence[Tensor]]
    ) -> list[Tensor]:
        """Concatenate the results of `function` on slices of `row_count` rows."""
        chunks: list[Sequence[Tensor]] = []
        start = 0
        while start < row_count or not chunks:
            size = self._choose_size(row_count - start)
            try:
                chunks.append(function(slice(start, start + size)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size <= 1:
                    raise CasemateError(
                        "One example does not fit in memory; use smaller inputs or another device."
                    ) from error
                self.size = size // 2
        if len(chunks) == 1:
            return list(chunks[0])
        return [torch.cat(column) for column in zip(*chunks, strict=True)]

    def map_padded(
        self,
        row_count: int,
        function: Callable[[Tensor | slice], Sequence[Tensor]],
        device: torch.device,
    ) -> list[Tensor]:
        """Run `map_slices`, passing indices on `device` that repeat rows where a chunk is short."""

        def run_padded(rows: slice) -> Sequence[Tensor]:
            count = rows.stop - rows.start
            if (size := self._get_padded_size(count)) == count:
                return function(rows)
            indices = torch.arange(size, device=device) % count + rows.start
            return [values[:count] for values in function(indices)]

        return self.map_slices(row_count, run_padded)

    def _choose_size(self, remaining: int) -> int:
        if not self.size:
            return remaining
        # Several calls of the second largest size waste less than one padded to the largest.
        if self.has_static_shapes and 2 * remaining < self.size:
            return min(remaining, max(1, self.size // PADDED_SIZE_DIVISORS[-2]))
        return min(remaining, self.size)

    def _get_padded_size(self, count: int) -> int:
        if not (self.has_static_shapes and self.size and count):
            return count
        sizes = *UNPADDED_SIZES, *(self.size // divisor for divisor in PADDED_SIZE_DIVISORS)
        return min(size for size in sizes if size >= count)
