"""Tracking tensors by identity, and in-place writes across the views of one storage."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class TensorMap[Value]:
    """A weak map keyed by tensor identity, several times as fast as `WeakIdKeyDictionary`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Value]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._entries

    def __getitem__(self, tensor: Tensor) -> Value:
        return self._entries[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, value: Value) -> None:
        key, owner = id(tensor), weakref.ref(self)

        def remove_entry(_: Any) -> None:
            if (tensor_map := owner()) is not None:
                tensor_map._entries.pop(key, None)

        self._entries[key] = weakref.ref(tensor, remove_entry), value

    def discard(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)


class WriteLog:
    """Finds the views whose graph, kept separately by `BpdaMode`, a write has made stale."""

    def __init__(self) -> None:
        self._write_count = 0
        # By storage and then by target. The targets keep their storage's address from reuse.
        self._writes: dict[int, dict[int, tuple[int, Tensor]]] = {}
        self._seen_counts = TensorMap[int]()

    def record_write(self, target: Tensor) -> None:
        if target.layout == torch.strided and target.numel():
            self._write_count += 1
            writes = self._writes.setdefault(target.untyped_storage().data_ptr(), {})
            writes.pop(id(target), None)
            writes[id(target)] = self._write_count, target
            self.mark_current(target)

    def mark_current(self, tensor: Tensor) -> None:
        if self._get_writes(tensor):
            self._seen_counts[tensor] = self._write_count

    def pop_unseen_writes(self, tensor: Tensor) -> list[Tensor]:
        """Return the views that were written since `tensor` was last current, oldest first."""
        if not (writes := self._get_writes(tensor)):
            return []
        seen_count = self._seen_counts[tensor] if tensor in self._seen_counts else 0
        self._seen_counts[tensor] = self._write_count
        return [t for count, t in writes.values() if count > seen_count and t.dtype == tensor.dtype]

    def _get_writes(self, tensor: Tensor) -> dict[int, tuple[int, Tensor]] | None:
        if not self._writes or tensor.layout != torch.strided or not tensor.is_floating_point():
            return None
        return self._writes.get(tensor.untyped_storage().data_ptr())


def merge_writes(
    tensor: Tensor, targets: list[Tensor], get_graph: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return the graph of `tensor`, with the elements that `targets` cover taken from theirs."""
    storage = tensor.new_zeros(tensor.untyped_storage().nbytes() // tensor.itemsize)
    is_written = torch.zeros_like(storage, dtype=torch.bool)
    for target in targets:
        storage.as_strided(*_get_layout(target)).copy_(get_graph(target))
        is_written.as_strided(*_get_layout(target)).fill_(True)
    layout = _get_layout(tensor)
    return storage.as_strided(*layout).where(is_written.as_strided(*layout), get_graph(tensor))


def _get_layout(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], int]:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())
