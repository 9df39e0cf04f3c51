"""Tracing of a module into a graph with a dynamic batch size."""

import builtins
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from casemate.errors import CasemateError

# A graph has no loops, and past this size converting it takes many minutes.
MAX_OPERATIONS = 10_000


def trace_module(module: nn.Module, arguments: Sequence[Tensor]) -> ExportedProgram:
    """Export `module`, called with tensors like `arguments`, for any batch size."""
    # Run an eager pass first, or the caches of constants would fill with fake tensors.
    with _OperationCounter():
        module(*arguments)
    # The file stores its example inputs, so they must not be real data.
    zeros = tuple(item.new_zeros(3, *item.shape[1:]) for item in arguments)
    shapes = [{0: Dim("batch")}] * len(zeros)
    with _use_symbolic_len(module):
        program = torch.export.export(module, zeros, dynamic_shapes=shapes, strict=False)
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            # Exported files are shared, so local paths and source lines are omitted.
            node.meta.pop("stack_trace", None)
    return program


@contextmanager
def suppress_output() -> Iterator[None]:
    """Silence the exporters' logs, warnings and graph dumps within the block."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        sink, quiet = StringIO(), warnings.catch_warnings(action="ignore")
        with quiet, redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(level)


class _OperationCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += isinstance(result, Tensor)
        if self.count > MAX_OPERATIONS:
            raise CasemateError(f"its loops unroll into over {MAX_OPERATIONS:,} operations")
        return result


@contextmanager
def _use_symbolic_len(module: nn.Module) -> Iterator[None]:
    """Make `len(x)` mean `x.shape[0]` in Casemate and in the modules that define the layers.

    The builtin returns a plain int, which would fix the batch size of the graph.
    """
    layers = {type(item) for item in module.modules()}
    module_names = {kind.__module__ for layer in layers for kind in layer.__mro__}
    module_names |= {name for name in list(sys.modules) if name.startswith("casemate.")}
    namespaces = [vars(sys.modules[name]) for name in module_names if name in sys.modules]
    namespaces += [getattr(layer.forward, "__globals__", {}) for layer in layers]
    patched = []
    for scope in namespaces:
        if "len" not in scope and str(scope.get("__name__")).partition(".")[0] != "torch":
            scope["len"] = _get_symbolic_len
            patched.append(scope)
    try:
        yield
    finally:
        for scope in patched:
            del scope["len"]


def _get_symbolic_len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtins.len(value)
