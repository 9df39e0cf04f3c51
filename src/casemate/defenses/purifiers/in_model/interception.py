"""Intercepts a classifier's layer calls, whether it uses modules or functions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from casemate.defenses.pipeline.base_model import BaseModelWrapper
from casemate.errors import CasemateError
from casemate.models.stages import Stage, Transform
from casemate.registry import get_registered_id


@dataclass(frozen=True)
class LayerKind:
    """A kind of layer, by the names of the torch functions that compute it."""

    name: str
    functions: Collection[str]


_RECTIFIERS = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "rrelu", "elu", "celu", "selu"}
# Not the sigmoid, which gives gates and probabilities far more often than features.
ACTIVATIONS = LayerKind(
    "activation", _RECTIFIERS | {"gelu", "silu", "mish", "hardswish", "softplus", "tanh"}
)
CONVOLUTIONS = LayerKind("convolution", {"conv1d", "conv2d", "conv3d"})
LINEAR = LayerKind("linear layer", {"linear"})


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer. `index` counts the calls of its kind in the forward pass, from 0."""

    index: int
    input: Tensor
    output: Tensor


LayerHook = Callable[[LayerCall], Tensor | None]


def intercept_layers(
    stage: object, layer_kind: LayerKind, hook: LayerHook, rest: Transform, x: Tensor
) -> Tensor:
    """Return `rest(x)`, replacing the output of each `layer_kind` call with any result of `hook`.

    Layers inside later stages are not intercepted. `stage` is named in the error message.
    """
    mode = _InterceptionMode(layer_kind, hook)
    with (
        register_module_forward_pre_hook(mode.enter_module),
        register_module_forward_hook(mode.exit_module, always_call=True),
        mode,
    ):
        scores = rest(x)
    if not mode.call_count:
        raise CasemateError(
            f"{get_registered_id(stage)} found no {layer_kind.name} in the model; give a PyTorch "
            "model that has one, or change the stage's options."
        )
    return scores


class _InterceptionMode(TorchFunctionMode):
    def __init__(self, layer_kind: LayerKind, hook: LayerHook) -> None:
        super().__init__()
        self.layer_kind, self.hook = layer_kind, hook
        self.call_count = self.stage_depth = 0
        # A mode is thread-local, but global module hooks fire in every thread.
        self.thread_id = get_ident()

    def enter_module(self, module: nn.Module, *_: Any) -> None:
        if get_ident() == self.thread_id:
            self.stage_depth += isinstance(module, Stage)
            # A later stage may call the classifier several times.
            if isinstance(module, BaseModelWrapper) and not self.stage_depth:
                self.call_count = 0

    def exit_module(self, module: nn.Module, *_: Any) -> None:
        if get_ident() == self.thread_id:
            self.stage_depth -= isinstance(module, Stage)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self.stage_depth or name.removesuffix("_") not in self.layer_kind.functions:
            return func(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        if x.ndim < 2 or isinstance(x, nn.Parameter):
            return func(*args, **kwargs)
        is_in_place = name.endswith("_") or kwargs.get("inplace", False)
        # Autograd saves an activation's result, so the replacement must not overwrite it.
        other_kwargs = {key: value for key, value in kwargs.items() if key != "input"}
        output = func(x.clone() if is_in_place else x, *args[1:], **other_kwargs)
        replacement = self.hook(LayerCall(self.call_count, x, output))
        self.call_count += 1
        output = output if replacement is None else replacement
        return x.copy_(output) if is_in_place else output
