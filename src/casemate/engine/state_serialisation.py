"""Nested training state as tensors plus JSON, so that nothing is ever pickled to disk."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from casemate.errors import CasemateError

StateTree = dict[str, Any]

# A run's record includes class names. Renamed classes keep the name of release 0.1 there.
_STORED_CLASS_NAMES = {
    "BaseModelWrapper": "Bare",
    "CallableModule": "Function",
    "ConvDecoder": "Decoder",
    "ConvEncoder": "Encoder",
    "DenoisingBlock": "Denoiser",
    "DiffusersNoisePredictor": "DiffusersModel",
    "EnsembleModel": "Ensemble",
    "StageTrainingMethod": "Teaching",
    "TwoHeadModel": "TwoHeads",
    "UNetNoisePredictor": "SmallModel",
    "_TransformerLayer": "_Layer",
    "_UNetBlock": "_Block",
}


def get_stored_class_name(value: object) -> str:
    """Return the name under which the class of `value` is recorded or hashed in a run."""
    name, is_builtin = type(value).__name__, type(value).__module__.startswith("casemate.")
    return _STORED_CLASS_NAMES.get(name, name) if is_builtin else name


def pack_state(state: StateTree, *, copy: bool = True) -> tuple[str, dict[str, Tensor]]:
    """Return the structure of `state` as JSON, and the tensors that it refers to, on the CPU."""
    tensors: dict[str, Tensor] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, Tensor):
            key = str(len(tensors))
            tensors[key] = value.detach().to("cpu", copy=copy).contiguous()
            # Kernels round differently in different layouts, so the layout is part of the state.
            is_strided = value.ndim == 4 and not value.is_contiguous()
            return {"channels_last" if is_strided else "tensor": key}
        if isinstance(value, Mapping):
            pairs = [[encode_value(key), encode_value(item)] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, tuple):
            return {"tuple": [encode_value(item) for item in value]}
        if isinstance(value, list):
            return [encode_value(item) for item in value]
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise CasemateError(
            f"The training state holds a {type(value).__name__}, which cannot be checkpointed; "
            "keep only tensors, numbers and strings in a model, optimiser or scheduler's state."
        )

    return json.dumps(encode_value(state)), tensors


def unpack_state(structure: str, tensors: Mapping[str, Tensor]) -> StateTree:
    """Rebuild the state from the `structure` and `tensors` that `pack_state` returned."""
    decoders: dict[str, Any] = {
        "tensor": lambda key: tensors[key],
        "channels_last": lambda key: tensors[key].to(memory_format=torch.channels_last),
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "tuple": tuple,
    }

    def decode_value(tagged: dict[str, Any]) -> Any:
        ((tag, content),) = tagged.items()
        return decoders[tag](content)

    return json.loads(structure, object_hook=decode_value)


def clone_state(state: StateTree) -> StateTree:
    """Return a deep copy of `state` on the CPU."""
    return unpack_state(*pack_state(state))


def hash_state(state: StateTree) -> str:
    """Hash the values in `state`, independently of their device and memory layout."""
    structure, tensors = pack_state(state, copy=False)
    digest = hashlib.sha256(structure.replace('{"channels_last":', '{"tensor":').encode())
    for tensor in tensors.values():
        digest.update(repr(tuple(tensor.shape)).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
