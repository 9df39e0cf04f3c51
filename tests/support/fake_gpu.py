"""A fake CUDA or MPS device, which detects device mismatches and host synchronisations.

Tensors stay on the CPU. Those moved to the device have their storage marked, report that device,
and follow its rules for mixing devices. Kernels, precision and speed are not simulated.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

CPU = torch.device("cpu")
SYNC_OPERATIONS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "unique_consecutive", "masked_select", "bincount"),
}
# These accept tensors on different devices, or read only the shape of the second.
CROSS_DEVICE_OPERATIONS = {
    *("copy_", "view_as", "expand_as", "reshape_as", "__set__", "__deepcopy__", "backward", "grad"),
    *("_has_compatible_shallow_copy_type", "_pack_padded_sequence", "_pad_packed_sequence"),
    *("lstm", "gru", "ctc_loss", "tensor_split", "_fused_adamw_", "_fused_adam_", "_fused_sgd_"),
}
# The cross-device operations whose result is on the device if an argument is.
DEVICE_RESULT_OPERATIONS = {
    *("view_as", "expand_as", "reshape_as"),
    *("__deepcopy__", "grad", "lstm", "gru"),
}


def collect_tensors(value):
    if isinstance(value, Tensor):
        return [] if value.is_sparse else [value]
    if isinstance(value, tuple | list):
        return [
            t for item in value if not isinstance(item, int | float) for t in collect_tensors(item)
        ]
    return []


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_fake_device")


def mark_on_device(result):
    for tensor in collect_tensors(result):
        tensor.untyped_storage().is_on_fake_device = True
    return result


class FakeDeviceGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.is_on_fake_device = torch.device(device).type != "cpu"


class FakeGpuMode(TorchFunctionMode):
    """`sync_count` counts the calls that would synchronise the host with the device."""

    sync_count = 0

    def __init__(self, device_type):
        super().__init__()
        self.device = torch.device(device_type, 0)
        self.getters = {"device": self.device, f"is_{device_type}": True, "is_cpu": False}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = self._dispatch_call(function, args, kwargs)
        if self.device.type == "mps":
            outputs = [tensor for tensor in collect_tensors(result) if is_on_device(tensor)]
            if any(tensor.dtype == torch.float64 for tensor in outputs):
                raise TypeError("MPS does not support float64")
            if outputs and function is torch.special.ndtri:
                raise NotImplementedError("ndtri is not implemented for MPS")
        return result

    def _dispatch_call(self, function, args, kwargs):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in ("shape", "ndim", "dtype"):
            return function(*args)
        tensors = collect_tensors([*args, *kwargs.values()])
        uses_device = any(map(is_on_device, tensors))
        if name == "__get__" and uses_device and function.__self__.__name__ in self.getters:
            return self.getters[function.__self__.__name__]
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move_tensor(name, *args, **kwargs)
        if name == "register_hook" and uses_device:
            return function(args[0], partial(self._run_backward_hook, args[1]))
        if name == "pin_memory":
            return args[0].clone()
        if name in ("numpy", "__array__") and uses_device and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if kwargs.get("device") is not None and name != "_parse_to":
            uses_device = torch.device(kwargs["device"]).type == self.device.type
            kwargs["device"] = CPU if uses_device else kwargs["device"]
            if (
                name in ("as_tensor", "asarray")
                and tensors
                and is_on_device(tensors[0]) != uses_device
            ):
                args = (args[0].clone(), *args[1:])
        elif uses_device and name not in CROSS_DEVICE_OPERATIONS:
            self._require_same_device(name, tensors)
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "is_on_fake_device", False) != uses_device:
            raise RuntimeError(f"{name} got a generator of another device")
        # A mask on the device must be counted before the result can be allocated.
        is_masked = name == "__getitem__" and any(
            index.dtype == torch.bool and is_on_device(index) for index in tensors[1:]
        )
        self.sync_count += is_masked or (uses_device and name in SYNC_OPERATIONS)
        result = function(*args, **kwargs)
        return (
            mark_on_device(result)
            if uses_device and name not in CROSS_DEVICE_OPERATIONS - DEVICE_RESULT_OPERATIONS
            else result
        )

    def _run_backward_hook(self, hook, gradient):
        with self:
            return hook(mark_on_device(gradient))

    def _require_same_device(self, name, tensors):
        if name in ("__getitem__", "__setitem__") and is_on_device(tensors[0]):
            return  # Index tensors may be on the host.
        if any(tensor.ndim and not is_on_device(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} expected all tensors on one device, but got cuda:0 and cpu")

    def _move_tensor(self, name, tensor, *args, **kwargs):
        copy, is_from_device = kwargs.pop("copy", False), is_on_device(tensor)
        if name in ("cpu", "cuda"):
            is_to_device, dtype, memory_format = name == "cuda", None, None
        elif args and isinstance(args[0], Tensor):
            is_to_device, dtype, memory_format = is_on_device(args[0]), args[0].dtype, None
        else:
            device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
            is_to_device = is_from_device if device is None else device.type == self.device.type
        self.sync_count += is_from_device and not is_to_device
        memory_format = memory_format or torch.preserve_format
        result = tensor.to(
            dtype=dtype, copy=copy or is_to_device != is_from_device, memory_format=memory_format
        )
        return mark_on_device(result) if is_to_device else result


@contextmanager
def use_fake_gpu(device_type="cuda"):
    stubs = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda **_: False,
        "mem_get_info": lambda *_: (2**33, 2**33),
        "current_device": lambda: 0,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda *_: None,
        "set_rng_state": lambda *_: None,
        "manual_seed": lambda _: None,
        "manual_seed_all": lambda _: None,
        "synchronize": lambda *_: None,
    }
    with ExitStack() as stack:
        for name, function in stubs.items():
            module = getattr(torch, device_type)
            stack.enter_context(mock.patch.object(module, name, function, create=True))
        stack.enter_context(mock.patch.object(torch.accelerator, "is_available", lambda: False))
        stack.enter_context(mock.patch("torch.backends.cudnn.is_acceptable", lambda _: False))
        stack.enter_context(mock.patch.object(torch, "Generator", FakeDeviceGenerator))
        # A checkpoint is recomputed outside `FakeGpuMode`, where every tensor is on the CPU.
        checks = checkpoint._allowed_determinism_checks_to_fns
        stack.enter_context(mock.patch.dict(checks, default=lambda x: (x.shape, x.dtype)))
        yield stack.enter_context(FakeGpuMode(device_type))
