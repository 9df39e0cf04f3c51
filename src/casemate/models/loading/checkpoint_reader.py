"""Reading the state dicts in a safetensors or `torch.save` file.

`torch.load(weights_only=True)` rejects files from before torch 1.6, and any file with an object
that it does not know. This reader resolves no global that a pickle names: each becomes an inert
record of its arguments, and tensors are built from those records afterwards.
"""

import mmap
import pickle
import pickletools
import re
import sys
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from casemate.errors import CasemateError, summarise_error

StateDict = dict[str, Any]
StorageReader = Callable[[str], bytes]

MAX_DEPTH = 5
MAX_MODULE_COUNT = 10**5
# torch never compresses, so an archive that unpacks to much more than its size is not from torch.
MAX_COMPRESSION_RATIO = 20
# The entries of a state dict that need not be tensors.
NON_TENSOR_KEY = re.compile(r"(^|\.)(_extra_state|_packed_params(\.\w+)?)$")
# Each takes the tensor as its first argument.
TENSOR_WRAPPERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.nn.parameter.Parameter",
)
INTEGER_DTYPES = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


class CheckpointFormatError(Exception):
    """A specific reason why a file cannot be read, which the error message quotes."""


class PickledObject:
    """An inert record of the arguments and state that a pickle gives to `qualified_name`."""

    qualified_name: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        instance = super().__new__(cls)
        instance.arguments, instance.entries = arguments, {}
        return instance

    def __call__(self, *arguments: Any) -> "PickledObject":
        return PickledObject(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value

    add = append


@dataclass(frozen=True, slots=True)
class _StorageReference:
    key: str
    dtype: torch.dtype
    offset: int


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes) -> None:
        # NumPy values from Python 2 hold their bytes as strings, which only Latin-1 decodes.
        super().__init__(BytesIO(content), encoding="latin-1")
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # Protocol 2 names a nested class this way.
            return lambda *_: self.find_class("", "")
        return type("PickledObject", (PickledObject,), {"qualified_name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # Before torch 1.6, a class came with its source code.
            return identifier[1]
        _, storage_class, key, _, _, *views = identifier
        name = storage_class.qualified_name.rpartition(".")[2]
        is_untyped = name == "UntypedStorage"
        dtype = torch.uint8 if is_untyped else torch.serialization.StorageType(name).dtype
        self.storage_dtypes.setdefault(key, dtype)
        return _StorageReference(key, dtype, views[0][1] if views and views[0] else 0)


def read_state_dicts(path: Path) -> dict[str, StateDict]:
    """Read each mapping of named tensors in `path`, keyed by its dotted location in the file."""
    try:
        with path.open("rb") as file:
            header = file.read(9)
            # safetensors begins with the length of its JSON header, in eight bytes.
            if header[8:] == b"{":
                return {"": safetensors.torch.load_file(path)}
            if header.startswith(b"PK\x03\x04"):
                with zipfile.ZipFile(file) as archive:
                    return _collect_state_dicts(*_open_archive(archive, path.stat().st_size))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
                return _collect_state_dicts(*_open_legacy_file(stream))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = "it is damaged, truncated or another kind of file"
        if isinstance(error, CheckpointFormatError):
            cause = str(error)
        elif isinstance(error, OSError):
            cause = summarise_error(error)[:80]
        raise CasemateError(
            f"Cannot read weights from {path} ({cause}); "
            "save them with torch.save(model.state_dict(), path) or as safetensors."
        ) from error


def _open_archive(archive: zipfile.ZipFile, file_size: int) -> tuple[Any, StorageReader]:
    members = archive.infolist()
    if (unpacked_size := sum(m.file_size for m in members)) > MAX_COMPRESSION_RATIO * file_size:
        raise CheckpointFormatError(f"it would unpack to {unpacked_size:,} bytes")
    by_name = {member.filename.partition("/")[2]: member for member in members}
    if "constants.pkl" in by_name:
        raise CheckpointFormatError("it is a TorchScript program")
    for member in members:
        if not member.CRC:  # torch can be told to write no checksums.
            del member.CRC
    if "byteorder" in by_name and archive.read(by_name["byteorder"]) != sys.byteorder.encode():
        raise CheckpointFormatError(f"its byte order is not {sys.byteorder}-endian")
    root, _ = _read_pickle(BytesIO(archive.read(by_name["data.pkl"])))
    return root, lambda key: archive.read(by_name[f"data/{key}"])


def _open_legacy_file(stream: mmap.mmap) -> tuple[Any, StorageReader]:
    """Parse the format before torch 1.6: five pickles, then each storage after its length."""
    if _read_pickle(stream)[0] != torch.serialization.MAGIC_NUMBER:
        raise CheckpointFormatError("it is a pickle that torch.save did not write")
    _version, _system, (root, dtypes), (keys, _) = (_read_pickle(stream) for _ in range(4))
    byte_ranges = {}
    for key in keys:
        size = int.from_bytes(stream.read(8), "little") * dtypes[key].itemsize
        byte_ranges[key] = slice(stream.tell(), stream.tell() + size)
        stream.seek(byte_ranges[key].stop)
    return root, lambda key: stream[byte_ranges[key]]


def _read_pickle(stream: Any) -> tuple[Any, dict[str, torch.dtype]]:
    """Return the next pickle in `stream`, and the dtype of each storage that it refers to."""
    start = stream.tell()
    # The unpickler allocates for any length or memo index that a damaged file states.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        memo_index = argument if opcode.name.endswith("PUT") and argument else 0
        if opcode.name.startswith("EXT") or memo_index > count + 1:
            raise pickle.UnpicklingError(opcode.name)
    size = stream.tell() - start
    stream.seek(start)
    unpickler = _InertUnpickler(stream.read(size))
    return unpickler.load(), unpickler.storage_dtypes


def _collect_state_dicts(root: Any, read_storage: StorageReader) -> dict[str, StateDict]:
    decoder = ValueDecoder(read_storage)
    state_dicts: dict[str, StateDict] = {}
    queue: deque[tuple[tuple[str, ...], Any]] = deque([((), root)])
    visited = {id(root)}
    while queue:
        location, container = queue.popleft()
        state = {}
        for key, value in _get_entries(container).items():
            if not isinstance(key, str | int):
                key = "?"
            if (tensor := decoder.build_tensor(value)) is not None:
                if isinstance(key, str):
                    state[key] = tensor
            elif isinstance(key, str) and NON_TENSOR_KEY.search(key):
                state[key] = decoder.build_value(value)
            elif len(location) < MAX_DEPTH and id(value) not in visited:
                visited.add(id(value))
                queue.append(((*location, str(key)), value))
        if state:
            name = ".".join(location)
            state_dicts[f"{name}#{len(state_dicts)}" if name in state_dicts else name] = state
    return state_dicts


def _get_entries(value: Any) -> Mapping[Any, Any]:
    """Return a container's items, a module's state dict, or an object's attributes."""
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not isinstance(value, PickledObject):
        return {}
    if value.qualified_name == "collections.OrderedDict":
        # Python 2 passes the items to the constructor.
        return dict(*value.arguments) | value.entries
    if _is_module(value):
        return dict(_iterate_module_state(value))
    return value.entries or _get_entries(value.state or value.arguments)


def _is_module(value: Any) -> bool:
    state = value.state if isinstance(value, PickledObject) else None
    return isinstance(state, dict) and state.keys() >= {"_parameters", "_buffers", "_modules"}


def _iterate_module_state(root: PickledObject) -> Iterator[tuple[str, Any]]:
    queue = deque([("", root)])
    for _ in range(MAX_MODULE_COUNT):
        if not queue:
            return
        prefix, module = queue.popleft()
        excluded = module.state.get("_non_persistent_buffers_set", ())
        if isinstance(excluded, PickledObject):
            (excluded,) = excluded.arguments
        for group in ("_parameters", "_buffers", "_modules"):
            for name, value in _get_entries(module.state[group]).items():
                if _is_module(value):
                    queue.append((prefix + name + ".", value))
                elif name not in excluded:
                    yield prefix + name, value
        if len(queue) > MAX_MODULE_COUNT or len(prefix) > 2**10:
            break
    raise CheckpointFormatError("it has a module that contains itself")


class ValueDecoder:
    """Builds tensors and plain values from `PickledObject`s."""

    def __init__(self, read_storage: StorageReader) -> None:
        self._read_bytes = cache(
            lambda key: torch.from_numpy(np.frombuffer(bytearray(read_storage(key)), np.uint8))
        )
        self._values: dict[int, Any] = {}

    def build_tensor(self, value: Any) -> Tensor | None:
        """Build the tensor that `value` describes; None if it is no tensor."""
        if not isinstance(value, PickledObject):
            return None
        if value.qualified_name in TENSOR_WRAPPERS:
            return self.build_tensor(value.arguments[0])
        match value.qualified_name.rpartition(".")[2], value.arguments:
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (function, _, arguments, _):
                return self.build_tensor(function(*arguments))
            # Further arguments would mark a lazily negated or conjugated view.
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, *view) if not any(view[5:]):
                return self._build_storage_view(storage, storage.dtype, *view[:3])
            case "_rebuild_tensor_v3", (storage, *view) if not any(view[6:]):
                return self._build_storage_view(storage, self.build_value(view[5]), *view[:3])
            case "_rebuild_qtensor", (storage, *view) if storage.dtype in INTEGER_DTYPES:
                dtype = INTEGER_DTYPES[storage.dtype]
                integers = self._build_storage_view(storage, dtype, *view[:3])
                parameters = self.build_value(view[3][1:])
                if len(parameters) == 2:
                    return torch._make_per_tensor_quantized_tensor(integers, *parameters)
                return torch._make_per_channel_quantized_tensor(integers, *parameters)
            case "_rebuild_sparse_tensor", (layout, parts):
                layout, parts = self.build_value(layout), self.build_value(parts)
                if layout == torch.sparse_coo:
                    return torch.sparse_coo_tensor(*parts[:3], check_invariants=True)
                return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=True)
            case "_rebuild_meta_tensor_no_storage", _:
                return torch.empty(0, device="meta")
        return None

    def build_value(self, value: Any) -> Any:
        """Build `value` from tensors, dtypes and built-in values and containers."""
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if id(value) not in self._values:
            # Keep `value` alive, so that its id is not reused.
            self._values[id(value)] = value, self._build_compound_value(value)
        return self._values[id(value)][1]

    def _build_compound_value(self, value: Any) -> Any:
        name = getattr(value, "qualified_name", type(value).__name__)
        if isinstance(value, list | tuple | set):
            return type(value)(map(self.build_value, value))
        if name in ("dict", "collections.OrderedDict"):
            return dict(map(self.build_value, _get_entries(value).items()))
        if name == "torch.Size":
            return torch.Size(*value.arguments)
        if name == "torch.serialization._get_layout":
            (name,) = value.arguments
        if isinstance(constant := vars(torch).get(name[6:]), torch.dtype | torch.layout):
            return constant
        if (tensor := self.build_tensor(value)) is None:
            raise CheckpointFormatError(f"its state dict holds a pickled object, {name:.80}")
        return tensor

    def _build_storage_view(
        self, storage: _StorageReference, dtype: torch.dtype, offset: int, shape: Any, stride: Any
    ) -> Tensor:
        content, shape = self._read_bytes(storage.key), self.build_value(shape)
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        # as_strided checks the bounds.
        return content.view(dtype).as_strided(shape, stride, storage.offset + offset)
