"""The trace of one forward pass under BPDA: the model's structure, inner logits and features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from casemate.models.surrogate import calls
from casemate.models.surrogate.aliasing import TensorMap
from casemate.models.surrogate.calls import TorchCall, is_differentiable, list_tensors

ROUND_TRIP = "a round trip outside torch"
MAX_FEATURE_COUNT = 4096
# A sort does not show how many items the model goes on to use.
SORTED_SELECTION_SIZE = 5
_RANKING_PARAMETERS = {
    "topk": ("k", "dim", "largest"),
    **dict.fromkeys(("sort", "argsort"), ("dim", "descending")),
    **dict.fromkeys(("max", "min", "argmax", "argmin"), ("dim",)),
}
_OUTPUT_ACTIVATIONS = frozenset({"softmax", "log_softmax", "sigmoid", "special_expit"})
_BENIGN_AFTER_LOGITS = calls.AFFINE | calls.RESHAPES | _OUTPUT_ACTIVATIONS

Snapshot = Callable[[Tensor], Tensor]
"""Copies a tensor with its graph, before the model can overwrite it."""


class ForwardTrace:
    """Observes the operations that depend on the input.

    Attributes:
        graph_cuts: Descriptions of the steps that hide part of the function from autograd.
        discontinuities: Descriptions of the steps at which the function may jump.
        nonlinearities: For each elementwise function, the names of its nonlinear operations.
        has_preprocessing: Whether the model samples noise, or maps the input to its own shape.
        has_postprocessing: Whether more than a scale or a softmax follows the last inner logits.
        has_inner_optimisation: Whether the model computes gradients of its own.
        open_export_sizes: The element counts of the tensors, other than logits, that left torch or
                became integers, and that have not been reconnected to the graph.
        selections: For each ranking of stored items, their scores and how many are selected.
        features: The last feature vectors before the model selects among them or leaves torch.
    """

    def __init__(self, source: Tensor, class_count: int) -> None:
        self._input_shape, self._class_count = source.shape, class_count
        self._logit_widths = (1, 2) if class_count == 2 else (class_count,)
        self.graph_cuts: set[str] = set()
        self.discontinuities: set[str] = set()
        self.nonlinearities: set[tuple[str, ...]] = set()
        self.has_preprocessing = self.has_postprocessing = self.has_inner_optimisation = False
        self.open_export_sizes: set[int] = set()
        self.selections: list[tuple[Tensor, int]] = []
        self.features: Tensor | None = None
        self._discrete_origins = TensorMap[str]()
        # For each set of logits, its slices of the batch: one, unless the model splits the batch.
        self._logit_slices: list[list[Tensor]] = []
        self._slices_by_layer: dict[tuple[int, ...], list[Tensor]] = {}
        self._last_logits: Tensor | None = None
        self._last_slices: list[list[Tensor]] = []
        self._has_selected = self._is_split = False

    @property
    def inner_logits(self) -> list[Tensor]:
        """Each (examples, classes) tensor that a layer gave, in order."""
        complete = filter(self._is_full_batch, self._logit_slices)
        return [slices[0] if len(slices) == 1 else torch.cat(slices) for slices in complete]

    def record_call(self, call: TorchCall, tracked: list[Tensor], has_grad_mode: bool) -> None:
        """Record `call`, whose operands `tracked` depend on the input."""
        self.has_preprocessing |= call.is_random
        for operand in call.operands:
            if not is_differentiable(operand) and operand in self._discrete_origins:
                self.discontinuities.add(self._discrete_origins[operand])
        if not tracked:
            return
        if not has_grad_mode:
            self.graph_cuts.add("no_grad or a custom backward function")
        if call.name in calls.ALIASES:
            self.graph_cuts.add("detach")
        elif call.name in calls.EXPORTS:
            self.discontinuities.add(ROUND_TRIP)
        elif call.name in calls.SCALAR_READS:
            self.discontinuities.add("a branch on the input")
        elif call.name in calls.STEP_FUNCTIONS or call.is_floor_division:
            self.discontinuities.add("rounding")
        is_benign = call.name in _BENIGN_AFTER_LOGITS
        self.has_postprocessing |= not (is_benign or self._is_slice_concatenation(call))

    def record_features(self, call: TorchCall, tracked: list[Tensor], snapshot: Snapshot) -> None:
        """Consider the first operand of `call` as the features that a head reads."""
        first = tracked[0]
        self._has_selected &= call.name not in calls.MATRIX_PRODUCTS
        is_vector = first.ndim == 2 and len(first) == self._input_shape[0]
        is_selection = call.name in calls.SELECTIONS or call.name in calls.EXPORTS
        if is_vector and (ranking := parse_selection(call)):
            sign, count = ranking
            self.selections.append((sign * snapshot(first), count))
        if is_vector and not (self._has_selected or call.is_pointwise):
            is_feature = is_selection or first.shape[1] != self._class_count
            is_usable = first.is_floating_point() and first.shape[1] <= MAX_FEATURE_COUNT
            if is_feature and is_usable and first.shape != self._input_shape:
                self.features = snapshot(first)
        self._has_selected |= is_selection

    def record_result(
        self, call: TorchCall, tracked: list[Tensor], result: Any, snapshot: Snapshot
    ) -> None:
        """Record the `result` of `call` if it is discrete, preprocessed input or logits."""
        for tensor in list_tensors(result):
            if not is_differentiable(tensor):
                self._discrete_origins[tensor] = _describe_discrete(call)
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return
        is_layer = not call.is_pointwise and call.name not in calls.RESHAPES
        self.has_preprocessing |= is_layer and result.shape == self._input_shape
        is_bias = call.name == "add" and len(tracked) == 1 and len(call.operands) == 2
        if is_bias and tracked[0] is self._last_logits and tracked[0].shape == result.shape:
            logits = snapshot(result)
            members = self._split_members(logits) or [torch.atleast_2d(logits)]
            for slices, member in zip(self._last_slices, members, strict=True):
                slices[-1] = member
        elif self.is_class_shaped(result):
            is_concatenation = self._is_slice_concatenation(call)
            if call.is_pointwise or call.name in calls.SELECTIONS or is_concatenation:
                return
            if call.name in calls.MATRIX_PRODUCTS or not any(map(self.is_class_shaped, tracked)):
                self._last_slices = [[member] for member in self._split_members(snapshot(result))]
                self._logit_slices += self._last_slices
                self._last_logits, self.has_postprocessing, self._is_split = result, False, False
        elif call.name in calls.MATRIX_PRODUCTS and self._is_logit_slice(result):
            self._record_logit_slice(call, tracked, snapshot(result))
            self._last_logits = result

    def is_class_shaped(self, tensor: Tensor) -> bool:
        return bool(self._split_members(tensor))

    def _record_logit_slice(self, call: TorchCall, tracked: list[Tensor], logits: Tensor) -> None:
        """Group slices by layer, which is identified by the addresses of its weights."""
        constants = (x for x in call.operands if not any(x is t for t in tracked))
        key = tuple(x.data_ptr() for x in constants if x.layout == torch.strided)
        if key not in self._slices_by_layer:
            self._logit_slices.append(self._slices_by_layer.setdefault(key, []))
        slices = self._slices_by_layer[key]
        slices.append(torch.atleast_2d(logits))
        self._last_slices = [slices]
        if self._is_full_batch(slices):
            del self._slices_by_layer[key]
            self.has_postprocessing, self._is_split = False, True

    def _is_full_batch(self, slices: list[Tensor]) -> bool:
        return sum(map(len, slices)) == self._input_shape[0]

    def _is_slice_concatenation(self, call: TorchCall) -> bool:
        return self._is_split and call.name in calls.CONCATENATIONS

    def _is_logit_slice(self, tensor: Tensor) -> bool:
        is_short = tensor.ndim == 1 or (tensor.ndim == 2 and len(tensor) < self._input_shape[0])
        return is_short and tensor.shape[-1] in self._logit_widths

    def _split_members(self, tensor: Tensor) -> list[Tensor]:
        """Return the (examples, classes) slices of `tensor`; a stacked ensemble has several."""
        example_count = self._input_shape[0]
        if tensor.ndim > 2 and tensor.shape[2:].numel() == 1:
            tensor = tensor.flatten(1)
        if tensor.ndim not in (2, 3) or tensor.shape[-1] not in self._logit_widths:
            return []
        if tensor.ndim == 2:
            return [tensor] if len(tensor) == example_count else []
        if example_count not in tensor.shape[:2]:
            return []
        return list(tensor.unbind(1 if len(tensor) == example_count else 0))


def parse_selection(call: TorchCall) -> tuple[int, int] | None:
    """If `call` ranks within rows, return its direction (1 for highest first) and its count."""
    if call.name not in _RANKING_PARAMETERS or len(call.operands) != 1 or not call.args:
        return None
    options = dict(zip(_RANKING_PARAMETERS[call.name], call.args[1:], strict=False)) | call.kwargs
    default_dim = None if call.name.endswith(("max", "min")) else -1
    if options.get("dim", default_dim) not in (1, -1) or not call.operands[0].is_floating_point():
        return None
    if call.name == "topk":
        return (1 if options.get("largest", True) else -1), options["k"]
    if call.name.endswith("sort"):
        return (1 if options.get("descending") else -1), SORTED_SELECTION_SIZE
    return (1 if call.name.endswith("max") else -1), 1


def _describe_discrete(call: TorchCall) -> str:
    if call.is_cast:
        return "a cast to integers"
    return "a threshold" if call.is_pointwise else "a selection by rank"
