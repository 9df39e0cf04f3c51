"""Contexts that change a module's or autograd's state temporarily."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from casemate.runtime.device import use_exact_arithmetic


@contextmanager
def freeze_module(module: nn.Module, *, batch_statistics: bool = False) -> Iterator[None]:
    """Put `module` in evaluation mode with no weight gradients, for the duration of the block.

    With `batch_statistics`, batch norm uses each batch's statistics and still records nothing.
    """
    saved: list[tuple[Any, str, Any]] = []

    def override_attribute(target: Any, name: str, value: Any) -> None:
        saved.append((target, name, getattr(target, name)))
        setattr(target, name, value)

    modes = [(layer, getattr(layer, "training", False)) for layer in module.modules()]
    try:
        for layer, _ in modes:
            if isinstance(layer, torch.fx.GraphModule) and "train" in vars(layer):
                # A module from torch.export raises on a mode change, as it has only one mode.
                override_attribute(layer, "train", partial(nn.Module.train, layer))
                override_attribute(layer, "eval", partial(nn.Module.eval, layer))
        module.eval()
        for layer, _ in modes:
            if batch_statistics and isinstance(layer, _BatchNorm):
                layer.training = True
                override_attribute(layer, "track_running_stats", False)
            elif isinstance(layer, nn.RNNBase):
                # cuDNN gives no gradients in evaluation mode.
                layer.training = True
                override_attribute(layer, "dropout", 0.0)
        for parameter in module.parameters():
            if parameter.requires_grad and not parameter.is_inference():
                override_attribute(parameter, "requires_grad", False)
        yield
    finally:
        for target, name, value in saved:
            setattr(target, name, value)
        for layer, training in modes:
            if getattr(layer, "training", False) != training:
                layer.training = training


@contextmanager
def restore_buffers_on_exit(module: nn.Module) -> Iterator[None]:
    """Undo whatever the block's forward passes write to the module's buffers."""
    saved = [
        (submodule, name, buffer, buffer.clone())
        for submodule in module.modules()
        for name, buffer in submodule.named_buffers(recurse=False)
        if not buffer.is_inference()
    ]
    try:
        yield
    finally:
        for submodule, name, buffer, values in saved:
            # Through .data, so that a graph the caller has yet to back-propagate stays valid.
            buffer.data.copy_(values)
            if buffer.grad_fn and not values.grad_fn:
                buffer.detach_()
            setattr(submodule, name, buffer)


@contextmanager
def hook_layers(
    layers: Iterable[nn.Module], hook: Callable[..., Any], *, before: bool = False
) -> Iterator[None]:
    """Register `hook` on `layers` during the block: a forward hook, or a pre-hook if `before`."""
    with ExitStack() as stack:
        for layer in layers:
            register = layer.register_forward_pre_hook if before else layer.register_forward_hook
            stack.enter_context(register(hook))
        yield


@contextmanager
def reset_autograd_modes(device: torch.device) -> Iterator[None]:
    """Suspend the caller's `no_grad`, `inference_mode`, TF32 and autocast on `device`."""
    with torch.inference_mode(False), torch.enable_grad():  # noqa: SIM117
        with torch.autocast(device.type, enabled=False), use_exact_arithmetic():
            yield
