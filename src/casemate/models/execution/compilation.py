"""Training and attack steps through `torch.compile`."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from casemate.errors import CasemateError, summarise_error

# Phrases of torch's errors for a compiled graph that is differentiated or backpropagated twice.
GRAPH_REUSE_MESSAGES = ("double backward", "donated buffer")


class CompiledSteps:
    """The compiled forms of `module`, and of whole steps that call it.

    A whole step is one graph, and on CUDA it is replayed as a CUDA graph. A step that cannot be
    traced whole runs eagerly around a compiled `module`, which may have graph breaks.

    Attributes:
        is_enabled: Whether to use compiled code. Turn it off for shapes that will not recur.
        allows_whole_steps: Whether each backward pass ends before the next step begins, as a CUDA
            graph overwrites the results of the last.
        failures: The reason for each kind of step that could not be compiled whole.
    """

    def __init__(self, module: nn.Module, backend: Any = "inductor") -> None:
        self._module, self._submodules, self._backend = module, list(module.modules()), backend
        self._forward = torch.compile(module, backend=backend)
        self._steps: dict[object, Callable[..., Any]] = {}
        self._is_cuda = any(weight.is_cuda for weight in module.parameters())
        self.is_enabled, self.allows_whole_steps = True, False
        self.failures: dict[object, str] = {}

    def call_module(self, module: nn.Module, *inputs: Any) -> Any:
        """Call `module` through its compiled form wherever that gives the same result."""
        # A batch of one would need its own graph.
        is_batch = isinstance(inputs[0], Tensor) and len(inputs[0]) > 1
        can_compile = self._can_compile(module) and is_batch and torch.is_grad_enabled()
        return (self._forward if can_compile else module)(*inputs)

    def run_whole(
        self, module: nn.Module, step: Any, *arguments: Any, state: Iterable[Tensor] = ()
    ) -> Any:
        """Return `step(*arguments)` from a single graph, or None if the caller must run it.

        Args:
            module: The module that `step` calls.
            step: A plain function. It is compiled once for each type of its first argument.
            state: The tensors besides buffers that `step` may change in place.
        """
        from torch._dynamo import exc, mark_static_address  # Importing it takes a second.

        key = step, type(arguments[0])
        if not (self.allows_whole_steps and self._can_compile(module)) or key in self.failures:
            return None
        if key not in self._steps:
            self._steps[key] = self._compile_step(step)
        if self._is_cuda:
            torch.compiler.cudagraph_mark_step_begin()
            for tensor in state:
                mark_static_address(tensor, guard=False)
        try:
            result = self._steps[key](*arguments)
        except (exc.Unsupported, exc.UserError, exc.FailOnRecompileLimitHit) as error:
            self.failures[key] = summarise_error(error)
            return None
        return tree_map_only(Tensor, torch.clone, result) if self._is_cuda else result

    def _can_compile(self, module: nn.Module) -> bool:
        # A compiled graph ignores hooks added later.
        has_hooks = any(m._forward_hooks or m._forward_pre_hooks for m in self._submodules)
        return self.is_enabled and module is self._module and not has_hooks

    def _compile_step(self, step: FunctionType) -> Callable[..., Any]:
        # torch limits the graphs of each code object, so every run gets a copy of the code.
        copy = FunctionType(step.__code__.replace(), step.__globals__, closure=step.__closure__)
        mode = "reduce-overhead" if self._is_cuda and self._backend == "inductor" else None
        return torch.compile(copy, backend=self._backend, mode=mode, fullgraph=True, dynamic=False)


@contextmanager
def open_compiled_steps(module: nn.Module, backend: Any = "inductor") -> Iterator[CompiledSteps]:
    """Yield the `CompiledSteps` of `module`, and translate the compiler's errors in the block."""
    from torch._dynamo.exc import TorchDynamoException

    try:
        yield CompiledSteps(module, backend)
    except RuntimeError as error:
        is_graph_reuse = any(phrase in str(error) for phrase in GRAPH_REUSE_MESSAGES)
        if not (is_graph_reuse or isinstance(error, TorchDynamoException)):
            raise
        cause = summarise_error(error)[:100]
        raise CasemateError(
            f"This model and method cannot be compiled ({cause}); leave out compile."
        ) from error
