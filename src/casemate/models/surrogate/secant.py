"""A gradient for any elementwise function, from its values alone.

Consecutive elementwise operations on one tensor, the root, form a scalar function, however it is
spelled. Each operation is also applied to two shifted copies of the root. Where another kind of
operation reads the result, the secant between those copies becomes the function's derivative.
That smooths kinks, saturation, thresholds, rounding and lookup tables alike.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from casemate.models.surrogate import calls
from casemate.models.surrogate.aliasing import TensorMap
from casemate.models.surrogate.bpda import BpdaMode, attach_gradient
from casemate.models.surrogate.calls import TorchCall, is_differentiable, list_tensors
from casemate.models.surrogate.smoothing import SmoothingSites

# With this half-width, the secant of a ReLU is close to the sigmoid of `ReluSmoothing`.
HALF_WIDTH = 2.5
# Below this fraction of the root's magnitude, float32 rounding dominates the secant.
MIN_RELATIVE_WIDTH = 1e-5
INPUT_MARKER = "input"
_INDEX_TYPES = (torch.int64, torch.int32)


@dataclass(frozen=True, eq=False)
class _Root:
    """`span` is the distance between the shifted copies; None if no gradient is needed."""

    graph: Tensor
    span: Tensor | None


@dataclass(frozen=True, eq=False)
class _PointwiseFunction:
    """A tensor as an elementwise function of `root`.

    Attributes:
        value: Differentiable in everything but the root.
        shifted: The function at the lower and the upper copy of the root.
        operations: The names of the nonlinear operations so far.
    """

    root: _Root
    value: Tensor
    shifted: tuple[Tensor, ...]
    operations: tuple[str, ...] = ()


class SecantMode(BpdaMode):
    """A `BpdaMode` that differentiates every elementwise function by its secant."""

    def __init__(self, sites: SmoothingSites, *settings: Any) -> None:
        self._sites = sites
        self._functions = TensorMap[_PointwiseFunction]()
        self._masked_reads = TensorMap[Sequence[Tensor]]()
        super().__init__(*settings)

    def _apply_call(self, call: TorchCall, tracked: list[Tensor]) -> Any:
        if call.name == "setitem" and (selected := self._as_selection(call)) is not None:
            self._write_in_place(call.args[0], self._functions[selected])
            return None
        primary = self._select_primary_operand(call, tracked)
        if primary is not None:
            return self._apply_pointwise(call, primary)
        if not is_differentiable(tracked[0]) and not any(map(is_differentiable, call.operands)):
            return self._apply_discrete(call)
        result = super()._apply_call(call, tracked)
        if call.name == "getitem" and _is_mask_of(call.args[1], call.args[0]):
            self._masked_reads[result] = call.args
        elif call.name in ("max", "amax", "min", "amin"):
            self._smooth_extremum(call, list_tensors(result)[0])
        elif call.name == "softmax" and not self.trace.is_class_shaped(result):
            self._smooth_softmax(call, result)
        return result

    def _smooth_softmax(self, call: TorchCall, probabilities: Tensor) -> None:
        """Raise the temperature of a gate to the movement of its logits, if that is larger."""
        graph, dim = self._get_graph(call.operands[0]), _get_dim(call)
        self.trace.nonlinearities.add((call.name,))
        if dim is not None and (width := self._sites.get_width(graph)) is not None:
            temperature = width.expand_as(graph).amax(dim, True).clamp_min(1)
            tempered = (graph / temperature).softmax(dim)
            self._track_tensor(probabilities, attach_gradient(probabilities.data, tempered))

    def _smooth_extremum(self, call: TorchCall, extremum: Tensor) -> None:
        """Share the gradient of a maximum along a dimension with the entries that are near it."""
        if (dim := _get_dim(call)) is None or not extremum.is_floating_point():
            return
        graph = self._get_graph(call.operands[0])
        self.trace.nonlinearities.add((call.name,))
        if (width := self._sites.get_width(graph)) is not None:
            scale = (1 if "max" in call.name else -1) / width.expand_as(graph).amax(dim, True)
            weights = (graph.detach() * scale).softmax(dim).nan_to_num(0.0)
            mean = (weights * graph).sum(dim).reshape(extremum.shape)
            self._track_tensor(extremum, attach_gradient(extremum.data, mean))

    def _select_primary_operand(self, call: TorchCall, tracked: list[Tensor]) -> Tensor | None:
        """Return the operand whose root `call` continues; None if it is no scalar function."""
        if _get_table_size(call, tracked) is not None:
            return tracked[0]
        if not call.is_pointwise or any(t.is_complex() for t in call.operands):
            return None
        if call.name in calls.CASTS:
            return tracked[0] if tracked[0] is call.operands[0] else None
        if self._skips_preprocessing and tracked[0].shape == self._source.shape:
            return None
        # Smaller operands, such as a mean or a threshold, keep their own gradient.
        size = max(t.numel() for t in tracked)
        largest = [t for t in tracked if t.numel() == size]
        if discrete := [t for t in largest if not is_differentiable(t)]:
            return discrete[0]
        roots = [self._functions[t].root if t in self._functions else id(t) for t in largest]
        if len(set(roots)) > 1 and call.name in ("add", "sub", "mul", "div"):
            return None
        return largest[roots.index(max(roots, key=roots.count))]

    def _apply_pointwise(self, call: TorchCall, primary: Tensor) -> Any:
        function = self._get_function(primary)
        root, target = function.root, call.args[0] if call.is_in_place else None
        dependent = {
            id(t): self._functions[t]
            for t in call.operands
            if t in self._functions and self._functions[t].root is root
        }
        table_size = _get_table_size(call, [primary])

        def evaluate_call(side: int | None) -> Any:
            def substitute_operand(operand: Tensor) -> Tensor:
                if id(operand) not in dependent:
                    value = self._substitute_operand(operand) if side is None else operand.detach()
                elif side is None:
                    value = dependent[id(operand)].value
                else:
                    value = dependent[id(operand)].shifted[side]
                    value = value if table_size is None else value.clamp(0, table_size - 1)
                return value.clone() if operand is target else value

            return call.run(substitute_operand)

        value = evaluate_call(None)
        if not isinstance(value, Tensor):
            return value
        shifted = tuple(evaluate_call(side) for side in range(len(function.shifted)))
        if table_size is not None and value.ndim > primary.ndim:
            root = _append_dimension(root, primary.shape)
        operations = max((f.operations for f in dependent.values()), key=len)
        is_product = call.name in ("mul", "div") and len(dependent) == len(call.operands) == 2
        if call.name not in calls.AFFINE or is_product or call.is_floor_division:
            operations = (*operations, call.name)
        result = _PointwiseFunction(root, value, shifted, operations)
        if target is not None:
            self._write_in_place(target, result)
            return target
        tensor = value.data
        self._functions[tensor] = result
        self._record_shape(tensor)
        return tensor

    def _as_selection(self, call: TorchCall) -> Tensor | None:
        """Compute `target[mask] = constant` or `= other[mask]` as the equivalent `where`."""
        target, mask, value = call.args
        if not (_is_mask_of(mask, target) and self._is_tracked(mask)):
            return None
        if isinstance(value, Tensor) and value.ndim:
            if value not in self._masked_reads or not mask.equal(self._masked_reads[value][1]):
                return None
            value = self._masked_reads[value][0]
        selection = TorchCall(torch.where, (mask, value, target), {})
        return self._apply_pointwise(selection, mask)

    def _apply_discrete(self, call: TorchCall) -> Any:
        """Follow masks and integers through an operation that is also defined for floats."""
        result = call.run()
        if isinstance(result, Tensor) and not call.is_in_place:
            with suppress(RuntimeError, TypeError, IndexError):
                graph = call.run(lambda t: self._get_graph(t) if self._is_tracked(t) else t)
                if graph.shape == result.shape and graph.is_floating_point():
                    self._graphs[result] = graph
        return result

    def _write_in_place(self, target: Tensor, function: _PointwiseFunction) -> None:
        target.data.copy_(function.value.detach())
        value = target.data
        if is_differentiable(target):
            value = attach_gradient(value, function.value)
        self._functions[target] = replace(function, value=value)
        self._graphs.discard(target)

    def _get_function(self, tensor: Tensor) -> _PointwiseFunction:
        """Return `tensor` as a function of its root, making it a new root if it has none."""
        if tensor not in self._functions:
            graph = self._graphs[tensor]
            width = self._sites.get_width(graph)
            shifted = () if width is None else _shift_both_ways(tensor.data, HALF_WIDTH * width)
            span = _subtract_as_float(*reversed(shifted)) if shifted else None
            marker = (INPUT_MARKER,) if graph is self._source else ()
            root = _Root(graph, span)
            self._functions[tensor] = _PointwiseFunction(root, tensor.data, shifted, marker)
        return self._functions[tensor]

    def _track_tensor(self, tensor: Tensor, graph: Tensor) -> None:
        self._functions.discard(tensor)
        super()._track_tensor(tensor, graph)

    def _is_tracked(self, tensor: Tensor) -> bool:
        return tensor in self._graphs or tensor in self._functions

    def _get_graph(self, tensor: Tensor) -> Tensor:
        if tensor not in self._graphs:
            function = self._functions[tensor]
            self.trace.nonlinearities.add(function.operations)
            root, value = function.root, function.value
            graph = value if is_differentiable(value) else value.float()
            if root.span is not None:
                slope = _compute_secant(function, root.span)
                self.memory.add_tensor(slope)
                graph = attach_gradient(graph, root.graph, slope)
            self._graphs[tensor] = graph
        return self._graphs[tensor]


class UnrollingMode(SecantMode):
    """Gives a second derivative to each gradient that a model computes at test time.

    The other modes treat those gradients as constants, and so miss how a purifier reacts.
    """

    def __init__(self, *args: Any) -> None:
        self._variables: dict[int, Tensor] = {}
        # A `.grad` keeps its identity only while Python refers to it.
        self._stored_gradients: list[Tensor] = []
        super().__init__(*args)

    def _dispatch_call(self, call: TorchCall) -> Any:
        if self._is_suspended or not self._needs_gradient:
            return super()._dispatch_call(call)
        if call.name not in ("grad", "backward"):
            if torch.is_grad_enabled():
                self._register_variables(call.operands)
            return super()._dispatch_call(call)
        result = call.run()
        if call.name == "grad":
            variables, gradients = list_tensors(call.args[1]), list(result)
        else:
            variables = list(self._variables.values())
            gradients = [variable.grad for variable in variables]
            self._stored_gradients += filter(torch.is_tensor, gradients)
        losses = [loss for loss in list_tensors(call.args[0]) if self._is_tracked(loss)]
        with self._build_graph():
            self._track_gradients(losses, variables, gradients)
        return result

    def _register_variables(self, operands: list[Tensor]) -> None:
        """Give each variable of the model's optimisation a node of its own in the graph."""
        for operand in operands:
            if operand.requires_grad and operand.is_leaf and id(operand) not in self._variables:
                self._variables[id(operand)] = operand
                with self._build_graph():
                    is_tracked = self._is_tracked(operand)
                    source = self._get_graph(operand) if is_tracked else operand.data.clone()
                    graph = attach_gradient(operand.data, source.requires_grad_())
                    self._track_tensor(operand, graph)

    def _track_gradients(
        self, losses: list[Tensor], variables: list[Tensor], gradients: list[Tensor | None]
    ) -> None:
        pairs = [
            (self._get_graph(variable), gradient)
            for variable, gradient in zip(variables, gradients, strict=True)
            if gradient is not None and self._is_tracked(variable)
        ]
        if not (losses and pairs):
            return
        total = torch.stack([self._get_graph(loss).sum() for loss in losses]).sum()
        nodes = [node for node, _ in pairs]
        graphs = torch.autograd.grad(total, nodes, create_graph=True, allow_unused=True)
        for (_, gradient), graph in zip(pairs, graphs, strict=True):
            if graph is not None:
                self._track_tensor(gradient, attach_gradient(gradient.data, graph))

    def _apply_in_model_graph(self, call: TorchCall, tracked: list[Tensor]) -> Any:
        # A secant is a constant, which would lose the curvature of the model's loss.
        return BpdaMode._apply_call(self, call, tracked)


def _shift_both_ways(value: Tensor, half_width: Tensor) -> tuple[Tensor, Tensor]:
    """Return copies below and above `value`, inside the range that it appears confined to."""
    if value.dtype == torch.bool:
        return torch.zeros_like(value), torch.ones_like(value)
    wide = value if value.is_floating_point() else value.float()
    minimum, maximum = wide.aminmax() if wide.numel() else wide.new_zeros(2)
    half_width = torch.maximum(half_width, MIN_RELATIVE_WIDTH * torch.maximum(-minimum, maximum))
    half_width = half_width.nan_to_num(1.0, 1.0)
    if not value.is_floating_point():
        half_width = half_width.ceil()
    # Pixels, probabilities and rectified units have bounds beyond which code misbehaves.
    lower_bound = torch.where(minimum >= 0, 0.0, -torch.inf)
    is_byte = (minimum >= 0) & (maximum == 255)
    is_fraction = (minimum >= 0) & (maximum <= 1)
    upper_bound = torch.where(is_fraction, 1.0, torch.where(is_byte, 255.0, torch.inf))
    lower, upper = (wide - half_width).clamp_min_(lower_bound), wide + half_width
    return lower.to(value.dtype), upper.clamp_max_(upper_bound).to(value.dtype)


def _subtract_as_float(upper: Tensor, lower: Tensor) -> Tensor:
    return upper - lower if upper.is_floating_point() else upper.float() - lower.float()


def _compute_secant(function: _PointwiseFunction, span: Tensor) -> Tensor:
    """Compute the slope of `function`, one-sided where a shifted copy has left its domain."""
    lower, upper = function.shifted
    if lower.is_floating_point() and not calls.PARTIAL_FUNCTIONS.isdisjoint(function.operations):
        value = function.value.detach()
        lower, upper = (side.where(side.isfinite(), value) for side in (lower, upper))
    return _subtract_as_float(upper, lower).div_(span).nan_to_num_(0.0, 0.0, 0.0)


def _get_table_size(call: TorchCall, tracked: list[Tensor]) -> int | None:
    """Return the row count if `call` looks up input-dependent indices in a constant table."""
    index = tracked[0]
    if call.name not in calls.LOOKUPS or len(tracked) > 1 or index.dtype not in _INDEX_TYPES:
        return None
    if call.name == "one_hot":
        size = call.kwargs.get("num_classes", call.args[-1])
        return size if isinstance(size, int) and size > 0 else None
    table, lookup_index = call.args[:2][:: -1 if call.args[0] is index else 1]
    is_lookup = lookup_index is index and isinstance(table, Tensor) and table.ndim in (1, 2)
    if not is_lookup or (call.name == "getitem" and call.args[0] is index):
        return None
    return table.numel() if call.name == "take" else len(table)


def _append_dimension(root: _Root, shape: torch.Size) -> _Root:
    span = None if root.span is None else root.span.expand(shape)[..., None]
    return _Root(root.graph.expand(shape)[..., None], span)


def _get_dim(call: TorchCall) -> int | None:
    dim = call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else None)
    return dim if isinstance(dim, int) else None


def _is_mask_of(index: Any, tensor: Tensor) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == tensor.shape
