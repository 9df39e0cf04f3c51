"""A batch of examples."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from casemate.data.tabular.encoded_table import EncodedTable
from casemate.errors import CasemateError
from casemate.runtime.device import move_to_device
from casemate.runtime.rows import PerExample

Inputs = Tensor | list[str]


@dataclass(frozen=True, eq=False)
class Batch(PerExample):
    """Inputs with their targets.

    Args:
        inputs: A floating-point tensor of any rank, or strings.
        targets: Class indices, or other targets that the goal and the loss accept.
        index: Each example's index in the `Examples` that it was taken from.
        lengths: For padded sequences, the unpadded length of the last dimension.
        source_index: Each example's index in the data as it was read, before any subset or split.
        table: For tabular data, the table whose rows at `source_index` the inputs encode.
    """

    inputs: Inputs
    targets: Tensor
    index: Tensor
    lengths: Tensor | None = None
    source_index: Tensor | None = None
    table: EncodedTable | None = None

    @classmethod
    def of(cls, inputs: Inputs, targets: Tensor, lengths: Tensor | None = None) -> Self:
        """Build a batch of `inputs`, `targets` and optional `lengths`, indexed from 0."""
        return cls(inputs, targets, torch.arange(len(inputs), device=targets.device), lengths)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def x(self) -> Tensor:
        """The inputs as a tensor. Raises `CasemateError` for text."""
        if not isinstance(self.inputs, Tensor):
            raise CasemateError("These inputs are text; choose a threat and an attack for text.")
        return self.inputs

    @property
    def device(self) -> torch.device:
        return self.targets.device

    def with_inputs(self, inputs: Inputs) -> Self:
        """Return a copy with other `inputs`."""
        return replace(self, inputs=inputs)

    def find_missing_values(self) -> Tensor | None:
        """Return the mask of inputs that encode a missing table cell, or None if none can."""
        if self.table is None or self.source_index is None:
            return None
        return self.table.find_missing_values(self.source_index)

    def restore_missing_values(self, x: Tensor) -> Tensor:
        """Return `x` with NaN for each missing number, unless the model imputes them."""
        if self.table is None or self.source_index is None:
            return x
        return self.table.restore_missing_values(self.source_index, x)

    def to(self, device: torch.device) -> Self:
        """Return a copy with every tensor on `device`."""
        tensors = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        moved: dict[str, Any] = {k: move_to_device(v, device) for k, v in tensors.items()}
        return replace(self, **moved)
