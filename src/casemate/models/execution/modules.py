"""Wrapping any model as an `nn.Module`, and inspecting its signature, weights and operations."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from casemate.errors import CasemateError
from casemate.models.estimators.adapter import EstimatorModule, is_estimator

Model = nn.Module | Callable[..., Any]


class CallableModule(nn.Module):
    """Wraps `function`, and registers the modules that it refers to so that they can be frozen."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(p for p in _list_referents(function) if isinstance(p, nn.Module))

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def _list_referents(function: Callable[..., Any]) -> list[Any]:
    if isinstance(function, partial):
        arguments = [function.func, *function.args, *function.keywords.values()]
        return arguments + _list_referents(function.func)
    if inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        return [*variables.nonlocals.values(), *variables.globals.values()]
    owner = getattr(function, "__self__", function)
    return [owner, *getattr(owner, "__dict__", {}).values()]


def as_module(model: Model) -> nn.Module:
    """Return `model` as a module, wrapping an estimator or a function."""
    if isinstance(model, nn.Module):
        return model
    if is_estimator(model):
        return EstimatorModule(model)
    if isinstance(model, type) or not callable(model):
        raise CasemateError(f"model is {model!r:.60}; give an nn.Module or a score function.")
    return CallableModule(model)


def takes_lengths(module: nn.Module) -> bool:
    """Return whether the second parameter of `module` is required, or is named for lengths."""
    module = getattr(module, "_orig_mod", module)
    try:
        call = module.function if isinstance(module, CallableModule) else module.forward
        second = list(inspect.signature(call).parameters.values())[1]
    except (IndexError, ValueError):  # Built-ins may show no signature.
        return False
    is_needed = second.default is second.empty and second.kind != second.VAR_KEYWORD
    return second.kind != second.KEYWORD_ONLY and (is_needed or "len" in second.name)


def get_weight_dtype(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of the first floating-point parameter of `module`, if any."""
    return next((p.dtype for p in module.parameters() if p.is_floating_point()), None)


def has_half_weights(module: nn.Module) -> bool:
    """Return whether the weights of `module` are float16 or bfloat16."""
    return get_weight_dtype(module) in (torch.float16, torch.bfloat16)


def get_weight_device(module: nn.Module) -> torch.device | None:
    """Return the device of the first parameter or buffer of `module`, if any."""
    return next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)


def get_operation_name(function: Any) -> str:
    """Return the name of `function`: `relu` for `torch.relu` and `aten.relu.default` alike."""
    return getattr(function, "__name__", "").partition(".")[0]
