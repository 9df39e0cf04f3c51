"""Backward pass differentiable approximation (BPDA) for a model whose source is unknown.

The model never sees the attack's autograd graph. It computes on plain tensors, as it does when
deployed, and `BpdaMode` keeps a differentiable counterpart of each. So `no_grad`, `detach`,
backward hooks, checkpointing and the `backward` of a custom function have nothing to act on.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from casemate.models.surrogate import calls
from casemate.models.surrogate.aliasing import TensorMap, WriteLog, merge_writes
from casemate.models.surrogate.calls import TorchCall, is_differentiable, list_tensors, map_tensors
from casemate.models.surrogate.trace import ForwardTrace

# An iterative purifier would otherwise keep the graph of every iteration.
MAX_GRAPH_BYTES_PER_EXAMPLE = 2**29

_thread_state = threading.local()


class GraphTooLargeError(Exception):
    """The BPDA graph of one example exceeds `MAX_GRAPH_BYTES_PER_EXAMPLE`."""


class GraphMemory:
    """Counts the bytes saved for backward. The graph refers to it, so it must not refer back."""

    def __init__(self, example_count: int) -> None:
        self.byte_count, self._limit = 0, MAX_GRAPH_BYTES_PER_EXAMPLE * example_count

    def add_tensor(self, tensor: Tensor) -> None:
        self.byte_count += tensor.nbytes
        if self.byte_count > self._limit:
            raise GraphTooLargeError

    def save_tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self.add_tensor(tensor)
        # The model may overwrite the storage later, through an alias that autograd cannot see.
        return tensor.detach().clone()


class _AttachGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor, slope: Tensor | None) -> Tensor:
        ctx.slope = slope
        return value.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, gradient if ctx.slope is None else gradient * ctx.slope, None


def attach_gradient(value: Tensor, source: Tensor, slope: Tensor | None = None) -> Tensor:
    """Return an alias of `value` whose derivative by `source` is `slope`, or else 1."""
    return _AttachGradient.apply(value, source, slope)


class BpdaMode(TorchFunctionMode):
    """Records one forward pass on `inputs`, whose results `resolve_tensor` makes differentiable.

    Rounding gets the identity gradient. So does a round trip through integers, NumPy or a codec
    that returns in a shape that the model had already computed. See `Surrogate` for
    `skips_preprocessing` and `input_filter`.

    Attributes:
        inputs: The alias of `source` to call the model with.
        trace: The structure and the inner logits that the pass revealed.
        memory: The size of the tensors saved for the backward pass.
    """

    def __init__(
        self,
        source: Tensor,
        trace: ForwardTrace,
        skips_preprocessing: bool = False,
        input_filter: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._filtered = source if input_filter is None else _apply_filter(source, input_filter)
        self.trace, self.memory = trace, GraphMemory(len(source))
        self._source, self._skips_preprocessing = source, skips_preprocessing
        self._needs_gradient = torch.is_grad_enabled()
        self._graphs, self._writes = TensorMap[Tensor](), WriteLog()
        self._latest_by_shape: dict[torch.Size, Tensor] = {}
        self._exported_slices = defaultdict[torch.Size, deque[Tensor]](deque)
        self._is_suspended = False
        self.inputs = self._detach_and_track(source)
        self._exported_by_shape = dict(self._latest_by_shape) if skips_preprocessing else {}

    def __enter__(self) -> Self:
        self._outer_mode = getattr(_thread_state, "mode", None)
        _thread_state.mode = self
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        _thread_state.mode = self._outer_mode
        super().__exit__(*exception)

    def resolve_tensor(self, tensor: Tensor, is_copy: bool = False) -> Tensor:
        """Return the counterpart of the model's `tensor` that is differentiable in the source."""
        with self._build_graph():
            self._refresh_graph(tensor)
            if not self._is_tracked(tensor):
                return tensor.detach()
            return self._copy_graph(tensor) if is_copy else self._get_graph(tensor)

    def get_preprocessed(self) -> Tensor:
        """Return the last tensor of the input's shape that the model computed from the input."""
        return self._latest_by_shape[self._source.shape]

    def call_atomically(self, function: Callable[..., Any], *args: Any) -> Any:
        """Treat `function` as one operation, whose gradient is the one that autograd gives it."""
        return self._dispatch_call(TorchCall(function, args, {}))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_suspended:
            return func(*args, **(kwargs or {}))
        return self._dispatch_call(TorchCall(func, args, kwargs or {}))

    def _dispatch_call(self, call: TorchCall) -> Any:
        if self._is_suspended or call.name in calls.UNTRACED:
            self.trace.has_inner_optimisation |= call.name in ("grad", "backward")
            return call.run()
        has_grad_mode = torch.is_grad_enabled()
        with self._build_graph():
            if not call.is_factory:
                for operand in call.operands:
                    self._refresh_graph(operand)
            tracked = [] if call.is_factory else [*filter(self._is_tracked, call.operands)]
            self.trace.record_call(call, tracked, has_grad_mode or not self._needs_gradient)
            if tracked:
                self.trace.record_features(call, tracked, self._copy_graph)
            if tracked and call.name in calls.EXPORTS:
                self._mark_export(tracked[0])
            # The model builds a graph of its own, as a defence that optimises at test time does.
            has_own_graph = has_grad_mode and any(t.requires_grad for t in call.operands)
            is_read = call.name in calls.EXPORTS or call.name in calls.SCALAR_READS
            if not tracked or is_read or (has_own_graph and call.name == "set_data"):
                with torch.set_grad_enabled(has_grad_mode):
                    return call.run()
            if has_own_graph and call.is_in_place and call.name not in calls.ALIASES:
                result = self._repeat_in_place_on_model_graph(call)
            elif has_own_graph and call.name not in calls.ALIASES:
                result = self._apply_in_model_graph(call, tracked)
                result = self._repeat_on_model_graph(call, result)
            else:
                result = self._apply_call(call, tracked)
            if call.is_in_place and call.name not in (*calls.ALIASES, "set_data"):
                self._writes.record_write(call.operands[0])
            for tensor in list_tensors(result):
                self._writes.mark_current(tensor)
            self.trace.record_result(call, tracked, result, self._copy_graph)
            return result

    @contextmanager
    def _build_graph(self) -> Iterator[None]:
        """Suspend the model's grad mode and checkpointing, and this mode itself."""
        was_suspended, self._is_suspended = self._is_suspended, True
        try:
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self._needs_gradient),
                torch.autograd.graph.saved_tensors_hooks(self.memory.save_tensor, lambda t: t),
            ):
                yield
        finally:
            self._is_suspended = was_suspended

    def _apply_call(self, call: TorchCall, tracked: list[Tensor]) -> Any:
        """Run `call` on the counterparts of its operands, and return tensors with no graph."""
        first = call.operands[0]
        if call.name == "set_data":
            self._track_tensor(first, self._get_graph(tracked[-1]))
            return call.run()
        if call.name in calls.ALIASES:
            return first if call.is_in_place else self._detach_and_track(self._get_graph(first))
        if first is tracked[0] and (call.name in calls.STEP_FUNCTIONS or call.is_floor_division):
            graph = self._get_graph(first)
            graph = graph / call.args[1] if call.is_floor_division else graph
            result = call.run(Tensor.detach)
            result = first if call.is_in_place else result
            self._track_tensor(result, attach_gradient(result.data, graph))
            return result
        if call.is_in_place:
            return self._apply_in_place(call, first)
        result = call.run(self._substitute_operand)
        if call.is_cast and not all(map(is_differentiable, list_tensors(result))):
            self._mark_export(tracked[0])
        if first is not tracked[0] and call.name in calls.CASTS:
            return result  # Such as `weights.to(x)`, which reads only the dtype of `x`.
        return map_tensors(self._detach_and_track, result)

    def _apply_in_place(self, call: TorchCall, target: Tensor) -> Tensor | None:
        # A new alias, so that the graphs that already use the old value stay as they are.
        alias = target.data
        if self._is_tracked(target) and is_differentiable(target):
            alias = attach_gradient(alias, self._get_graph(target))
        result = call.run(lambda t: alias if t is target else self._substitute_operand(t))
        if is_differentiable(target):
            self._track_tensor(target, alias)
        return None if result is None else target

    def _apply_in_model_graph(self, call: TorchCall, tracked: list[Tensor]) -> Any:
        return self._apply_call(call, tracked)

    def _repeat_on_model_graph(self, call: TorchCall, result: Any) -> Any:
        with torch.enable_grad():
            repeated = call.run()
        for plain, in_graph in zip(list_tensors(result), list_tensors(repeated), strict=True):
            if self._is_tracked(plain) and is_differentiable(plain):
                self._track_tensor(in_graph, attach_gradient(in_graph.data, self._get_graph(plain)))
        return repeated

    def _repeat_in_place_on_model_graph(self, call: TorchCall) -> Any:
        target = call.operands[0]
        graph = self._substitute_operand(target).clone()
        call.run(lambda t: graph if t is target else self._substitute_operand(t))
        with torch.enable_grad():
            result = call.run()
        if is_differentiable(target):
            self._track_tensor(target, attach_gradient(target.data, graph))
        return result

    def _substitute_operand(self, operand: Tensor) -> Tensor:
        if self._is_tracked(operand) and is_differentiable(operand):
            return self._get_graph(operand)
        return operand.detach() if operand.requires_grad else operand

    def _detach_and_track(self, graph: Tensor) -> Tensor:
        """Return the tensor that the model sees for `graph`: the same storage, with no graph."""
        if not is_differentiable(graph):
            return graph
        tensor = graph.data
        self._track_tensor(tensor, graph)
        return tensor

    def _track_tensor(self, tensor: Tensor, graph: Tensor) -> None:
        if self._skips_preprocessing and tensor.shape == self._source.shape:
            graph = attach_gradient(graph.data, self._filtered)
        self._graphs[tensor] = graph
        self._record_shape(tensor)

    def _record_shape(self, tensor: Tensor) -> None:
        if tensor.shape[:1] == self._source.shape[:1] and tensor.is_floating_point():
            self._latest_by_shape[tensor.shape] = tensor

    def _is_tracked(self, tensor: Tensor) -> bool:
        return tensor in self._graphs

    def _get_graph(self, tensor: Tensor) -> Tensor:
        return self._graphs[tensor]

    def _copy_graph(self, tensor: Tensor) -> Tensor:
        return self._get_graph(tensor).clone()

    def _mark_export(self, exported: Tensor) -> None:
        self._exported_by_shape = dict(self._latest_by_shape)
        if not self.trace.is_class_shaped(exported):
            self.trace.open_export_sizes.add(exported.numel())
        if exported.is_floating_point() and exported.shape not in self._exported_by_shape:
            self._exported_slices[exported.shape].append(exported)

    def _refresh_graph(self, tensor: Tensor) -> None:
        """Give `tensor` the graph of values written through another view, or from outside."""
        if targets := self._writes.pop_unseen_writes(tensor):
            graph = merge_writes(tensor, targets, self._substitute_operand)
            self._track_tensor(tensor, attach_gradient(tensor.data, graph))
        self._connect_to_export(tensor)

    def _connect_to_export(self, tensor: Tensor) -> None:
        """Connect a tensor from outside the graph to the last one of its shape before an export.

        Slices of the batch, from a loop over examples, return in the order in which they left.
        """
        if not self._exported_by_shape or self._is_tracked(tensor):
            return
        if isinstance(tensor, torch.nn.Parameter) or not tensor.is_floating_point():
            return
        slices = self._exported_slices.get(tensor.shape)
        exported = slices.popleft() if slices else self._exported_by_shape.get(tensor.shape)
        if exported is not None:
            self.trace.open_export_sizes.discard(tensor.numel())
            self._track_tensor(tensor, attach_gradient(tensor.data, self._get_graph(exported)))


def as_images(x: Tensor) -> Tensor:
    """Return `x` in four dimensions. Signals become images of height 1."""
    return x if x.ndim == 4 else x.reshape(len(x), -1, 1, x.shape[-1])


def _apply_filter(x: Tensor, kernel: Tensor) -> Tensor:
    return torch.nn.functional.conv2d(as_images(x), kernel.to(x), padding="same").view_as(x)


def call_atomically[Result](function: Callable[..., Result], *args: Any) -> Result:
    """Call `function(*args)`, keeping its hand-written gradient under an active `BpdaMode`."""
    bpda: BpdaMode | None = getattr(_thread_state, "mode", None)
    return function(*args) if bpda is None else bpda.call_atomically(function, *args)


def resolve_gradient(tensor: Tensor) -> Tensor:
    """Return a forward hook's `tensor` with the gradient that an active `BpdaMode` gives it."""
    bpda: BpdaMode | None = getattr(_thread_state, "mode", None)
    return bpda.resolve_tensor(tensor, is_copy=True) if bpda and not bpda._is_suspended else tensor
