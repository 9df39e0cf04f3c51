"""Collective operations between the processes of one job, as started by `torchrun`."""

import atexit
import os
import pickle
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from casemate.errors import CasemateError, summarise_error

# One process may be fitting detectors or auditing a slow model while the others wait for it.
COLLECTIVE_TIMEOUT = timedelta(hours=6)

_HOST_GROUPS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def is_non_main_process() -> bool:
    """Return whether this process has a nonzero rank, without any communication."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() > 0
    return _was_launched() and int(os.environ["RANK"]) > 0


@dataclass
class Ranks:
    """The process group and this process's rank. With one process, collectives are no-ops.

    Every collective begins with a host barrier at which a process reports a failure or a
    mismatched call. All processes then raise, instead of deadlocking.

    Attributes:
        host_group: The CPU group for control messages, which never waits for an accelerator.
        weight: This process's fraction of the current batch, times `size`.
        collective_error: If set, `average`, `joined`, `reduce_max` and `gather` raise this message.
    """

    rank: int = 0
    size: int = 1
    host_group: Any = None
    weight: float = 1.0
    collective_error: str | None = None
    _clock: float = 0.0

    @classmethod
    def from_environment(cls) -> Self:
        """Join the running process group or the one that `torchrun` describes, if any."""
        if not dist.is_available() or not (dist.is_initialized() or _was_launched()):
            return cls()
        with _translate_connection_errors():
            if not dist.is_initialized():
                _start_group()
            if (world := dist.group.WORLD) not in _HOST_GROUPS:
                _HOST_GROUPS[world] = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        return cls(dist.get_rank(), dist.get_world_size(), _HOST_GROUPS[world])

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise in every process an error that any process raises in the block."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not _is_propagated(error):
                with suppress(CasemateError):
                    self._synchronise("failure", failure=self._format_error(error))
                _mark_propagated(error)
            raise
        self._synchronise("end")

    def read_clock(self, *, synchronise: bool = True) -> float:
        """Return the shared time in seconds, as of the last collective unless `synchronise`."""
        if self.size == 1:
            return time.monotonic()
        if synchronise:
            self._synchronise("clock")
        return self._clock

    def share(self, rows: Tensor) -> Tensor:
        """Return this process's shard of the indices `rows`, which every process has."""
        return rows if self.size == 1 else rows[rows % self.size == self.rank]

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each of `tensors` with its mean over the processes, in one all-reduce."""
        self._check_collectives_allowed()
        if self.size > 1 and tensors:
            flat = _flatten_and_scale(tensors, 1 / self.size)
            self._synchronise(("average", len(flat), flat.dtype))
            _unflatten_into(tensors, self._reduce_sum(flat))

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Set each `.grad` to the global batch's gradient, or leave None if no rank has one."""
        if self.size == 1:
            return
        has_grad = [parameter.grad is not None for parameter in parameters]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat = _flatten_and_scale(gradients, self.weight / self.size) if gradients else None
        checksums = self._synchronise(("gradients", len(parameters)), zlib.crc32(bytes(has_grad)))
        if len(set(checksums)) > 1:
            for parameter, *flags in zip(parameters, *self.gather(has_grad), strict=True):
                if parameter.grad is None and any(flags):
                    parameter.grad = torch.zeros_like(parameter)
            self.average_gradients(parameters)
        elif flat is not None:
            _unflatten_into(gradients, self._reduce_sum(flat))

    def joined(self, rows: Tensor) -> Tensor:
        """All-gather `rows` in rank order, for a loss that couples the examples of a batch.

        It is differentiable: if every process computes the same loss from the result, the update
        is that of one process with the whole batch. Never call it in an attack's step.
        """
        self._check_collectives_allowed()
        return rows if self.size == 1 else _AllGatherWithGradient.apply(rows, self)

    def reduce_max(self, number: float) -> float:
        self._check_collectives_allowed()
        return max(self._synchronise("largest", number))

    def gather[Value](self, value: Value) -> list[Value]:
        """Return every process's `value` in rank order. Tensors in it must be on the CPU."""
        self._check_collectives_allowed()
        if self.size == 1:
            return [value]
        packed = pickle.dumps(value)
        self._synchronise("gather")
        return [pickle.loads(item) for item in self._gather_objects(packed)]

    def broadcast_object(self, rank: int, value: Any) -> Any:
        """Return the `value` of process `rank`. Tensors in it must be on the CPU."""
        if self.size == 1:
            return value
        packed = [pickle.dumps(value) if rank == self.rank else b""]
        self._synchronise(("send", rank))
        with _translate_connection_errors():
            dist.broadcast_object_list(packed, rank, self.host_group)
        return value if rank == self.rank else pickle.loads(packed[0])

    def run_on_main[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and return its result or raise its error on every rank."""
        with self.propagate_errors():
            return self.broadcast_object(0, function() if self.is_main else None)

    def require_equal_values(self, values: dict[str, Any]) -> None:
        """Raise `CasemateError` unless `values` is equal in every process."""
        first, *others = self.gather(values)
        for rank, other in enumerate(others, start=1):
            if names := [name for name in first | other if first.get(name) != other.get(name)]:
                message = f"Processes 0 and {rank} differ in their {names[0]}; make them equal."
                raise _mark_propagated(CasemateError(message))

    def _synchronise(self, operation: object, number: float = 0, failure: str = "") -> list[float]:
        """Wait until all processes reach `operation`, and return each one's `number`."""
        if self.size == 1:
            return [number]
        row = [bool(failure), zlib.crc32(repr(operation).encode()), time.monotonic(), number]
        table = torch.zeros(self.size, len(row), dtype=torch.float64, device="cpu")
        table[self.rank] = table.new_tensor(row)
        failed, operations, clocks, numbers = self._reduce_sum(table).T.tolist()
        self._clock = max(clocks)
        if any(failed):
            raise _mark_propagated(CasemateError(next(filter(None, self._gather_objects(failure)))))
        if len(set(operations)) > 1:
            message = (
                "The processes are out of step; make the same calls in all of them, and let no "
                "collective or update depend on the examples that a process holds."
            )
            raise _mark_propagated(CasemateError(message))
        return numbers

    def _reduce_sum(self, tensor: Tensor) -> Tensor:
        # NCCL does not support CPU tensors.
        with _translate_connection_errors():
            dist.all_reduce(tensor, group=self.host_group if tensor.is_cpu else None)
        return tensor

    def _gather_objects[Value](self, value: Value) -> list[Value]:
        values = [value] * self.size
        with _translate_connection_errors():
            dist.all_gather_object(values, value, self.host_group)
        return values

    def _format_error(self, error: Exception) -> str:
        if not isinstance(error, CasemateError):
            return f"Process {self.rank} failed ({summarise_error(error)}); see its traceback."
        return str(error) if self.is_main else f"In process {self.rank}: {error}"

    def _check_collectives_allowed(self) -> None:
        if self.collective_error:
            raise CasemateError(self.collective_error)


class _AllGatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, ranks: Ranks) -> Tensor:
        counts = [*map(int, ranks._synchronise(("join", rows.shape[1:], rows.dtype), len(rows)))]
        start = sum(counts[: ranks.rank])
        context.ranks, context.local_rows = ranks, slice(start, start + len(rows))
        gathered = rows.new_zeros(sum(counts), *rows.shape[1:])
        gathered[context.local_rows] = rows
        return ranks._reduce_sum(gathered)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Each loss counts by its process's weight, which `average_gradients` applies later.
        ranks = context.ranks
        weighted = (gradient * ranks.weight).contiguous()
        ranks._synchronise(("part", gradient.shape))
        return ranks._reduce_sum(weighted)[context.local_rows] / ranks.weight, None


def _was_launched() -> bool:
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _start_group() -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        local_rank, gpu_count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpu_count:
            raise CasemateError(
                f"This machine has {gpu_count} GPUs for more processes; lower --nproc-per-node, "
                "or set CUDA_VISIBLE_DEVICES to an empty string to use the CPU."
            )
        torch.cuda.set_device(local_rank)
        backend = "nccl" if dist.is_nccl_available() else backend
    dist.init_process_group(backend)
    atexit.register(_close_group)


def _close_group() -> None:
    _HOST_GROUPS.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        message = (
            f"Lost the connection to another process ({summarise_error(error):.160}); restart "
            "the job, and it resumes from its output directory."
        )
        raise _mark_propagated(CasemateError(message)) from error


def _mark_propagated(error: Exception) -> Exception:
    """Mark `error` as known to all processes. Propagating it again would deadlock."""
    vars(error)["is_propagated"] = True
    return error


def _is_propagated(error: BaseException | None) -> bool:
    return error is not None and ("is_propagated" in vars(error) or _is_propagated(error.__cause__))


def _flatten_and_scale(tensors: Sequence[Tensor], scale: float) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).mul_(scale)


def _unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
