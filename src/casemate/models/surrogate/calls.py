"""One intercepted call of a torch function, and the categories of such functions."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from casemate.models.execution.modules import get_operation_name


def _split_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Queries of metadata, and the autograd calls of a model that optimises at test time.
UNTRACED = _split_names(
    """get set size dim len numel stride data_ptr element_size is_floating_point is_complex
    is_contiguous is_inference get_device untyped_storage repr format hash requires_grad
    register_hook retain_grad backward grad set_grad_enabled"""
)
EXPORTS = _split_names("numpy array dlpack tolist")
SCALAR_READS = _split_names("item bool_scalar float_scalar int_scalar index_scalar")
ALIASES = _split_names("detach data")
CASTS = _split_names("to type type_as float double half bfloat16 byte char short int long bool")
STEP_FUNCTIONS = _split_names("round floor ceil trunc fix sign sgn heaviside")
FLOOR_DIVISIONS = _split_names("floordiv floor_divide")
LOOKUPS = _split_names("getitem take one_hot embedding")
SELECTIONS = _split_names("topk sort argsort argmax argmin max min kthvalue median mode")
RESHAPES = _split_names("view view_as reshape flatten squeeze unsqueeze")
CONCATENATIONS = _split_names("cat concat concatenate stack vstack")
MATRIX_PRODUCTS = _split_names(
    "linear matmul rmatmul addmm mm bmm einsum cdist conv1d conv2d conv3d convolution"
)
PARTIAL_FUNCTIONS = _split_names(
    "log log2 log10 log1p logit xlogy sqrt rsqrt pow div rdiv reciprocal asin acos atanh exp"
)
AFFINE = ALIASES | CASTS | _split_names("add sub rsub mul div neg clone contiguous cpu")

# Elementwise functions that torch does not tag as pointwise, or tags under another name.
_UNTAGGED_POINTWISE = (AFFINE | STEP_FUNCTIONS | FLOOR_DIVISIONS) | _split_names(
    """relu6 hardtanh threshold leaky_relu elu celu selu gelu silu mish hardswish hardsigmoid
    softplus softsign softshrink hardshrink tanhshrink log_sigmoid logsigmoid where masked_fill
    rdiv rtruediv truediv rpow rfloordiv mod rmod and or xor invert lshift rshift greater less
    greater_equal less_equal not_equal multiply divide subtract negative absolute clip square
    bucketize searchsorted special_expit fake_quantize_per_tensor_affine"""
)
_TENSOR_ATTRIBUTES = _split_names("data T mT H mH real imag")
_SCALAR_CONVERSIONS = _split_names("__bool__ __float__ __int__ __index__")
_IN_PLACE_OPERATORS = _split_names(
    "__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __ipow__ __imod__ __iand__ "
    "__ior__ __ixor__ __ilshift__ __irshift__"
)


class TorchCall:
    """A function with its arguments.

    Attributes:
        name: The operation without underscores, the same for each spelling of it.
        is_in_place: Whether it writes to its first argument.
        operands: Every tensor among the arguments.
    """

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name, is_in_place = _parse_name(function)
        self.is_in_place = bool(args) and (is_in_place or bool(kwargs.get("inplace")))
        self.operands = list_tensors([args, list(kwargs.values())] if kwargs else args)

    def run(self, substitute: Callable[[Tensor], Tensor] | None = None) -> Any:
        """Call the function, with `substitute(tensor)` in place of each operand."""
        if substitute is None:
            return self.function(*self.args, **self.kwargs)
        kwargs = {key: map_tensors(substitute, value) for key, value in self.kwargs.items()}
        return self.function(*map_tensors(substitute, self.args), **kwargs)

    @property
    def is_factory(self) -> bool:
        """Whether it reads only the shape and dtype of its operands."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    @property
    def is_cast(self) -> bool:
        is_dtype_view = self.name == "view" and isinstance(self.args[-1], torch.dtype)
        return self.name in CASTS or is_dtype_view

    @property
    def is_random(self) -> bool:
        return self.name.startswith(("rand", "normal", "uniform", "bernoulli", "multinomial"))

    @property
    def is_floor_division(self) -> bool:
        return self.name in FLOOR_DIVISIONS or bool(self.kwargs.get("rounding_mode"))

    @property
    def is_pointwise(self) -> bool:
        """Whether each output element depends on one element of each broadcast operand."""
        if "out" in self.kwargs:
            return False
        if self.name in ("max", "min"):
            return len(self.operands) == 2
        if self.name == "where":
            return len(self.args) + len(self.kwargs) == 3
        return _is_pointwise(self.name)


def _parse_name(function: Any) -> tuple[str, bool]:
    name = get_operation_name(function)
    if name in ("__get__", "__set__") and function.__self__.__name__ in _TENSOR_ATTRIBUTES:
        return (function.__self__.__name__, False) if name == "__get__" else ("set_data", True)
    if name in _SCALAR_CONVERSIONS:
        return f"{name.strip('_')}_scalar", False
    if name in _IN_PLACE_OPERATORS:
        return name.strip("_")[1:], True
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return name.strip("_"), is_in_place


@cache
def _is_pointwise(name: str) -> bool:
    if name in _UNTAGGED_POINTWISE:
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, key) for key in getattr(packet, "overloads", list)()]
    tags = {tag for overload in overloads for tag in overload.tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def list_tensors(value: Any) -> list[Tensor]:
    """List the tensors in `value`, searching nested tuples and lists."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in list_tensors(item)]
    return []


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in `value`, keeping its nested tuples and lists."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [map_tensors(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def is_differentiable(tensor: Tensor) -> bool:
    """Return whether the dtype of `tensor` supports gradients."""
    return tensor.is_floating_point() or tensor.is_complex()


def accepts_custom_backward(tensor: Tensor) -> bool:
    """Return False if `tensor` is quantised, or wrapped by `vmap` or `torch.func.grad`."""
    return tensor.is_floating_point() and not torch._C._are_functorch_transforms_active()
