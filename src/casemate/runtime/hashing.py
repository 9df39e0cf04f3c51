"""Hashes of values and of the code that they run, stable across processes."""

import hashlib
import re
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cached_property, partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from casemate.runtime.user_code import is_user_class, is_user_file, is_user_module, summarise_code

HASH_LENGTH = 16
# A dict up to this size gets an entry for each key, so that one counter does not hide the others.
MAX_ITEMISED_KEYS = 64

_SCALARS = (str, bytes, int, float, complex, type(None))
# Modes, timings and machine settings, which do not change what is computed.
_IGNORED_ATTRIBUTES = frozenset(
    {"training", "verbose", "cv_results_", "refit_time_", "_stop_words_id"}
    | {"n_jobs", "n_threads", "max_n_threads", "nthread", "num_threads", "thread_count"}
)
_MODULE_CONTAINERS = ("_modules", "_parameters", "_buffers")
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_ENTRY_POINTS = ("forward", "backward", "__call__", "__getitem__", "__iter__", "predict")
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")


def hash_value(value: Any) -> str:
    """Hash every field of `value` (options or data), and the user code that it references."""
    return _hash_tokens(sorted(_Traversal(value, is_exhaustive=True).hash_entries().items()))


def hash_reachable(value: Any, *, ignored: Iterable[Tensor] = ()) -> dict[str, str]:
    """Return a hash for each function, variable and attribute that calling `value` can read.

    Only attributes named in reachable code are followed, so an unused timestamp or trainer is
    excluded. So are state that this code assigns, and the `ignored` tensors.
    """
    return _Traversal(value, is_exhaustive=False, ignored=ignored).hash_entries()


def hash_user_code(value: Any) -> dict[str, str]:
    """Return a hash for each user-defined function and method that `value` references or calls."""
    return _Traversal(value, is_exhaustive=True).hash_entries(prefix="code of ")


class _Traversal:
    """Collects tokens under keys such as `attribute Dropout.p`, over all instances of a class."""

    def __init__(self, root: Any, *, is_exhaustive: bool, ignored: Iterable[Tensor] = ()) -> None:
        self.root, self.is_exhaustive = root, is_exhaustive
        self.ignored = {id(tensor): tensor for tensor in ignored}
        self.names: set[str] = set(_ENTRY_POINTS)
        self.assigned: set[str] = set()

    def hash_entries(self, prefix: str = "") -> dict[str, str]:
        # Repeat to a fixed point: newly found code may read attributes of visited objects.
        previous_size = None
        while previous_size != (size := len(self.names) + len(self.assigned)):
            previous_size = size
            self._traverse_root()
        return {k: _hash_tokens(v) for k, v in self.entries.items() if k.startswith(prefix)}

    def _traverse_root(self) -> None:
        self.entries: dict[str, list[Any]] = defaultdict(list)
        # The values keep temporary objects alive, so that no id is used twice.
        self.visited: dict[int, Any] = {}
        self.pending: deque[tuple[Any, bool]] = deque()
        self._visit_value("structure", self.root, self.is_exhaustive)
        while self.pending:
            self._expand_value(*self.pending.popleft())

    def _visit_value(self, key: str, value: Any, is_exhaustive: bool) -> None:
        tokens = self.entries[key]
        if isinstance(value, Enum | PurePath | re.Pattern | torch.dtype | np.dtype | slice | range):
            tokens.append(repr(value))
        elif isinstance(value, np.generic) and not isinstance(value, np.void):
            tokens.append(_normalise_scalar(value.item()))
        elif isinstance(value, _SCALARS):
            tokens.append(_normalise_scalar(value))
        elif isinstance(value, Tensor):
            tokens.append("ignored" if id(value) in self.ignored else value)
        elif isinstance(value, bytearray | np.ndarray):
            self._visit_array(key, np.asarray(value), is_exhaustive)
        elif isinstance(value, BuiltinFunctionType | np.ufunc):
            tokens.append(value.__name__)
        elif isinstance(value, tuple):
            self._visit_items(key, value, is_exhaustive)
        elif isinstance(value, partial):
            self._visit_items(key, (value.func, value.args, value.keywords), is_exhaustive)
        elif isinstance(value, MethodType):
            self._visit_items(key, (value.__func__, value.__self__), is_exhaustive)
        elif isinstance(value, list | deque | Set | Mapping) and not isinstance(value, nn.Module):
            self._visit_container(key, value, is_exhaustive)
        elif not isinstance(value, torch.device):
            tokens.append(_get_type_name(value))
            self._push_value(value, is_exhaustive)

    def _push_value(self, value: Any, is_exhaustive: bool) -> None:
        if id(value) not in self.visited:
            self.visited[id(value)] = value
            self.pending.append((value, is_exhaustive))

    def _visit_items(self, key: str, items: Collection[Any], is_exhaustive: bool) -> None:
        self.entries[key].append(len(items))
        for item in items:
            self._visit_value(key, item, is_exhaustive)

    def _visit_container(self, key: str, container: Any, is_exhaustive: bool) -> None:
        if id(container) in self.visited:  # It contains itself.
            return
        self.visited[id(container)] = container
        if isinstance(container, Set):
            self._visit_items(key, sorted(container, key=_get_sort_key), is_exhaustive)
        elif not isinstance(container, Mapping):
            self._visit_items(key, container, is_exhaustive)
        else:
            keys = sorted(container, key=_get_sort_key)
            self._visit_items(key, keys, is_exhaustive)
            for name in keys:
                is_itemised = isinstance(name, str) and len(keys) <= MAX_ITEMISED_KEYS
                item_key = f"{key}[{name!r}]" if is_itemised else key
                self._visit_value(item_key, container[name], is_exhaustive)
        del self.visited[id(container)]

    def _visit_array(self, key: str, array: np.ndarray, is_exhaustive: bool) -> None:
        if array.dtype.names:  # The padding between fields is not initialised.
            self._visit_items(key, [array[name] for name in array.dtype.names], is_exhaustive)
        elif array.dtype.hasobject:
            self._visit_items(key, array.ravel().tolist(), is_exhaustive)
        else:
            self.entries[key].append(array)

    def _expand_value(self, value: Any, is_exhaustive: bool) -> None:
        if isinstance(value, FunctionType):
            self._expand_function(value)
        elif isinstance(value, ModuleType):
            if is_user_module(value):
                self._visit_attributes(f"variable {_get_type_name(value)}", vars(value), False)
        elif isinstance(value, type):
            if is_user_class(value):
                self._expand_class(value, is_exhaustive=False)
        elif isinstance(value, nn.Module):
            self._expand_module(value)
        else:
            self._expand_object(value, is_exhaustive)

    def _expand_function(self, function: FunctionType) -> None:
        summary, name = summarise_code(function.__code__), function.__code__.co_qualname
        self.names |= summary.names
        self.assigned |= summary.assigned
        variables = {}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for variable, cell in cells:
            with suppress(ValueError):  # The cell is empty.
                variables[variable] = cell.cell_contents
        if not is_user_file(function.__code__.co_filename):
            # A library's decorator holds the function that it wraps.
            for wrapped in filter(callable, variables.values()):
                self._push_value(wrapped, False)
            return
        # Bytecode differs between versions of Python, so each version has keys of its own.
        self.entries[f"code of {name} ({sys.implementation.cache_tag})"].append(summary.hash)
        if function.__defaults__ or function.__kwdefaults__:
            defaults = function.__defaults__, function.__kwdefaults__
            self._visit_value(f"defaults of {name}", defaults, False)
        for global_name in sorted(summary.global_names & function.__globals__.keys()):
            variables[global_name] = function.__globals__[global_name]
        for variable, value in variables.items():
            if variable not in self.assigned and not variable.startswith("__"):
                self._visit_value(f"variable {variable} of {name}", value, False)
        for module_name in sorted(summary.imports & sys.modules.keys()):
            self._push_value(sys.modules[module_name], False)

    def _expand_module(self, module: nn.Module) -> None:
        prefix, attributes = f"attribute {type(module).__name__}", dict(vars(module))
        for container in _MODULE_CONTAINERS:
            members = [(k, v) for k, v in attributes.pop(container).items() if v is not None]
            if container != "_modules":
                members = [(name, tensor) for name, tensor in members if name not in self.assigned]
            self._visit_items(f"{prefix}.{container}", members, False)
        for hooks in _MODULE_HOOKS:  # Their keys come from a counter of the process.
            self._visit_items(f"{prefix}.{hooks}", list(attributes.pop(hooks, {}).values()), False)
        self._visit_attributes(prefix, attributes, False, type(module))
        self._visit_class(type(module), False)

    def _expand_object(self, value: Any, is_exhaustive: bool) -> None:
        cls, prefix = type(value), f"attribute {type(value).__name__}"
        if cls.__module__.partition(".")[0] == "pandas" and hasattr(value, "to_numpy"):
            hashes = sys.modules["pandas"].util.hash_pandas_object
            with suppress(TypeError):  # Scalars, and cells that cannot be hashed.
                self._visit_value(prefix, hashes(value, index=False).to_numpy(), False)
            return
        is_library = not is_user_class(cls) and not cls.__module__.startswith("casemate.")
        # An estimator reads its hyperparameters and fitted state in library code that is not
        # followed, so all of its state counts.
        is_exhaustive |= hasattr(cls, "get_params") and hasattr(cls, "fit") and is_library
        attributes = getattr(value, "__dict__", {})
        if is_dataclass(value):
            attributes = {f.name: getattr(value, f.name, None) for f in fields(value)}
        elif is_library and is_exhaustive:
            with suppress(Exception):  # Locks, files and sessions have no state to save.
                _, arguments, *state = value.__reduce_ex__(4)
                self._visit_value(prefix, arguments, True)
                if state and isinstance(state[0], dict):
                    attributes = state[0]
                elif state:
                    self._visit_value(prefix, state[0], True)
        self._visit_attributes(prefix, attributes, is_exhaustive, cls)
        if not is_library:
            self._visit_class(cls, is_exhaustive)
        elif callable(value) and isinstance(cls.__call__, FunctionType):
            self._push_value(cls.__call__, False)
            self._push_value(attributes.get("__wrapped__", cls.__call__), False)
        elif "__wrapped__" in attributes:
            self._push_value(attributes["__wrapped__"], False)

    def _visit_attributes(
        self, prefix: str, attributes: Mapping[str, Any], is_exhaustive: bool, cls: type = object
    ) -> None:
        names = set(attributes)
        if not is_exhaustive:
            names = (names & self.names) - self.assigned
            names = {name for name in names if name in _ENTRY_POINTS or not name.startswith("__")}
        for name in sorted(names - _IGNORED_ATTRIBUTES, key=str):
            if not isinstance(getattr(cls, str(name), None), cached_property):
                self._visit_value(f"{prefix}.{name}", attributes[name], is_exhaustive)

    def _visit_class(self, cls: type, is_exhaustive: bool) -> None:
        if id(cls) not in self.visited:
            self.visited[id(cls)] = cls
            # Any method of a user's attack or threat may be called; built-in ones are versioned.
            if is_user_class(cls) or not is_exhaustive:
                self._expand_class(cls, is_exhaustive)

    def _expand_class(self, cls: type, is_exhaustive: bool) -> None:
        for base in cls.__mro__:
            is_user = is_user_class(base)
            if base in (nn.Module, object) or (is_exhaustive and not is_user):
                continue
            members = vars(base)
            for name in sorted(members.keys() if is_exhaustive else members.keys() & self.names):
                if name.startswith("__") and name not in _ENTRY_POINTS:
                    continue
                member = _unwrap_descriptor(members[name])
                if isinstance(member, FunctionType):
                    self._push_value(member, False)
                elif is_user and name not in self.assigned:
                    self._visit_value(f"class attribute {base.__name__}.{name}", member, False)


def _hash_tokens(tokens: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for token in tokens:
        if isinstance(token, Tensor):
            digest.update(repr(token.dtype).encode())
            token = _read_tensor(token)
        if isinstance(token, np.ndarray):
            digest.update(f"{token.dtype} {token.shape}".encode())
            digest.update(token.tobytes())
        else:
            digest.update(f"{token!a}\n".encode())
    return digest.hexdigest()[:HASH_LENGTH]


def _read_tensor(tensor: Tensor) -> np.ndarray | None:
    """Return the bytes of the values of `tensor`, independent of its device and layout."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    content = values.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return content.reshape(*tensor.shape, values.itemsize)


def _normalise_scalar(value: Any) -> Any:
    if isinstance(value, str) and _DEVICE_NAME.fullmatch(value):
        return "device"
    # 1 and 1.0 must hash equally.
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _get_sort_key(value: Any) -> str:
    return repr(value) if isinstance(value, (*_SCALARS, tuple, Enum)) else _get_type_name(value)


def _get_type_name(value: Any) -> str:
    """Omit the package, because a user's file is imported under a name that hashes its text."""
    if isinstance(value, ModuleType):
        return value.__name__.rpartition(".")[2]
    return value.__qualname__ if isinstance(value, type | FunctionType) else type(value).__name__


def _unwrap_descriptor(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member
