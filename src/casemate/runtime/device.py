"""Device selection, precision settings and per-device optimisations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from casemate.errors import CasemateError, summarise_error

CPU = torch.device("cpu")


def select_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device called `name`, or the fastest available device if it is None."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # The meta device creates tensors, but stores no values.
        return probe.device
    except (RuntimeError, AssertionError) as error:
        message = f"The device {name!r} cannot be used ({summarise_error(error)}); try 'cpu'."
        raise CasemateError(message) from error


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has hardware bf16. Emulated bf16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move `tensor` to `device`, converting float64 to float32 on MPS, which lacks float64."""
    if device.type == "mps" and tensor.dtype == torch.float64:
        tensor = tensor.float()
    # A non-blocking copy is safe only towards CUDA.
    return tensor.to(device, non_blocking=device.type == "cuda")


def copy_to_host(*tensors: Tensor) -> list[Tensor]:
    """Return `tensors`, which share a device, on the CPU after a single wait for that device."""
    if tensors[0].is_cpu:
        return list(tensors)
    # Descending item sizes keep each tensor aligned in the shared buffer.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].itemsize)
    parts = [tensors[index].detach().flatten().contiguous().view(torch.uint8) for index in order]
    copies = dict(zip(order, torch.cat(parts).cpu().split([*map(len, parts)]), strict=True))
    return [copies[i].view(x.dtype).view(x.shape).clone() for i, x in enumerate(tensors)]


@contextmanager
def use_exact_arithmetic() -> Iterator[None]:
    """Disable TF32 and bf16 for float32 operations, and use deterministic cuDNN algorithms."""
    backends: Any = torch.backends  # Its flags are properties that have no type stubs.
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operators = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul
    precisions = [operator.fp32_precision for operator in operators]
    algorithm_flags = cudnn.deterministic, cudnn.benchmark
    # torch has two sets of flags, and reading the older raises if they disagree. Set both,
    # because a model may read either.
    allows_tf32, matmul_precision = True, "highest"
    with suppress(RuntimeError):
        allows_tf32 = cudnn.allow_tf32
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = False, True, False
        torch.set_float32_matmul_precision("highest")
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield
    finally:
        cudnn.allow_tf32, (cudnn.deterministic, cudnn.benchmark) = allows_tf32, algorithm_flags
        torch.set_float32_matmul_precision(matmul_precision)
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. Only CUDA has a dedicated exception."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    )


@dataclass(frozen=True)
class FastPath:
    """The optimisations in use for one model on one device."""

    bf16: bool = False
    channels_last: bool = False

    def use_autocast(self, device: torch.device) -> AbstractContextManager[object]:
        # The cache would hide weight changes made inside the block.
        return torch.autocast(device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def apply_memory_format(self, x: Tensor) -> Tensor:
        if self.channels_last and x.ndim == 4:
            return x.to(memory_format=torch.channels_last)
        return x.contiguous()

    def __str__(self) -> str:
        precision = "bf16" if self.bf16 else "full precision"
        return f"{precision}, channels-last" if self.channels_last else precision
