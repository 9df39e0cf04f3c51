"""Faster kernels for the same gradients, for two cases that torch is slow at on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from casemate.models.surrogate.bpda import call_atomically
from casemate.models.surrogate.calls import accepts_custom_backward

STRIDE = 2
# With more input channels, torch's own kernel fills the vector registers and is as fast.
# An odd kernel has to be padded, so its speed-up ends at fewer channels.
MAX_CHANNELS = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
MAX_CHANNELS_IF_ODD = 4
# The largest block whose release raises glibc's dynamic mmap threshold.
MMAP_THRESHOLD_BYTES = 31 * 2**20


@contextmanager
def use_fast_cpu_backward(module: nn.Module) -> Iterator[None]:
    """Speed up the backward pass of a channels-last `module` for the duration of the block."""
    # Once it has seen a large block freed, the allocator stops handing each step's memory back
    # to the system, only to fault it in again.
    torch.empty(MMAP_THRESHOLD_BYTES, dtype=torch.uint8)
    with ExitStack() as stack:
        for layer in module.modules():
            kernel = _choose_kernel(layer)
            if kernel and "forward" not in vars(layer):
                # `BpdaMode` would hide the graph that these kernels act on.
                vars(layer)["forward"] = partial(call_atomically, kernel, layer)
                stack.callback(vars(layer).pop, "forward")
        yield


def _choose_kernel(layer: nn.Module) -> Callable[..., Tensor] | None:
    """Return a kernel for `layer`. `ForwardTrace` recognises each by its torch function's name."""
    if type(layer) is nn.Flatten:
        return flatten
    return conv2d if _is_narrow_strided_conv(layer) else None


def flatten(layer: nn.Flatten, x: Tensor) -> Tensor:
    """Run `layer` on `x` with a channels-last gradient, as kernels are slow on mixed layouts."""
    if x.ndim == 4 and x.requires_grad and not x.is_contiguous():
        x.register_hook(_make_channels_last)
    return nn.Flatten.forward(layer, x)


def _make_channels_last(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous(memory_format=torch.channels_last)


def _is_narrow_strided_conv(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d:
        return False
    is_odd = any(side % STRIDE for side in layer.kernel_size)
    return (
        layer.in_channels <= (MAX_CHANNELS_IF_ODD if is_odd else MAX_CHANNELS)
        and min(layer.kernel_size) > STRIDE
        and (layer.stride, layer.dilation, layer.groups) == ((STRIDE, STRIDE), (1, 1), 1)
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


def conv2d(layer: Any, x: Tensor) -> Tensor:
    """Run the narrow strided convolution `layer` on `x`, with a faster input gradient."""
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    if x.ndim != 4 or not (needs_gradient and accepts_custom_backward(x)):
        return nn.Conv2d.forward(layer, x)
    operands = [x, layer.weight, layer.bias]
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        operands = [t if t is None else t.to(dtype) for t in operands]
    return _StridedConvolution.apply(*operands, layer.padding)


class _StridedConvolution(torch.autograd.Function):
    """Its backward pass is made of differentiable operations, so second derivatives hold too."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, int]
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return functional.conv2d(x, weight, bias, STRIDE, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        weight_grad = bias_grad = None
        output_mask = [False, *ctx.needs_input_grad[1:3]]
        if any(output_mask):
            geometry = [STRIDE] * 2, ctx.padding, [1, 1], False, [0, 0], 1
            _, weight_grad, bias_grad = torch.ops.aten.convolution_backward(
                gradient, x, weight, [len(weight)], *geometry, output_mask
            )
        input_grad = _compute_input_gradient(gradient, weight, x.shape, ctx.padding)
        return input_grad, weight_grad, bias_grad, None


def _compute_input_gradient(
    gradient: Tensor, weight: Tensor, shape: torch.Size, padding: tuple[int, int]
) -> Tensor:
    """Compute the transposed convolution as a plain one that outputs 2 × 2 blocks of pixels."""
    count, channels, height, width = shape
    filters, _, rows, columns = weight.shape
    if rows % STRIDE or columns % STRIDE:
        weight = functional.pad(weight, (0, columns % STRIDE, 0, rows % STRIDE))
    rows, columns = weight.shape[2] // STRIDE, weight.shape[3] // STRIDE
    taps = weight.reshape(filters, channels, rows, STRIDE, columns, STRIDE).flip(2, 4)
    kernel = taps.permute(3, 5, 1, 2, 4, 0).reshape(-1, rows, columns, filters).permute(0, 3, 1, 2)
    blocks = functional.conv2d(gradient, kernel, padding=(rows - 1, columns - 1))
    _, _, down, across = blocks.shape
    lines = blocks.permute(0, 2, 3, 1).reshape(count, down, across, STRIDE, -1).transpose(2, 3)
    padded = lines.reshape(count, down * STRIDE, across * STRIDE, channels).permute(0, 3, 1, 2)
    top, left = padding
    # Negative margins crop; a positive one is an edge that no window reached.
    margins = (-left, width + left - across * STRIDE, -top, height + top - down * STRIDE)
    return functional.pad(padded, margins)
