"""Saving and loading weights, without running any code that a file names."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from casemate.errors import CasemateError
from casemate.models.loading.checkpoint_reader import StateDict, read_state_dicts
from casemate.models.stages import get_fitted_buffer_keys
from casemate.runtime.files import write_atomically

# Added to keys by DataParallel, torch.compile, FSDP, Lightning and Casemate's preprocessing.
WRAPPER_PATTERN = re.compile(
    r"^((module|model|backbone|_orig_mod|_\w+_wrapped_module)\.)+"
    r"|(?<=\.)(module|_orig_mod|_\w+_wrapped_module)\."
)
# Words in the name of a submodule or buffer that has no part in a prediction.
TRAINING_STATE_PATTERN = re.compile(
    r"(^|[._])(loss(es)?|crit(erion|ic)?|ce|bce|(class|label|pos)_weights?|metrics?|acc(uracy)?|f1"
    r"|aur?o?c|confusion|ema|swa|n_averaged|decay|teacher|discriminator|aux(logits)?|queue"
    r"|optimi[sz]er|scheduler|lr|epochs?|step|best|rng)\d*($|[._])",
    re.IGNORECASE,
)
# The thop profiler leaves these on every layer.
PROFILER_BUFFERS = ("total_ops", "total_params")
NORMALISATION_PATTERN = re.compile(r"(^|[._])(?<!running_)(?P<statistic>mean|mu|std|sigma)$")
MAX_STATISTIC_SIZE = 2**20
MAX_PREFIX_DEPTH = 8


class WeightMismatchError(CasemateError):
    """The file has no weights for this architecture."""


@dataclass(frozen=True)
class WeightSet:
    """The entries of one state dict, under one key prefix, that correspond to the model's.

    Attributes:
        location: The dotted keys that lead to `stored` in the file.
        stored_keys: The key in `stored` for each of the model's keys.
        state: The values by the model's keys.
    """

    location: str
    prefix: str
    stored: StateDict
    stored_keys: dict[str, str]
    state: StateDict

    @property
    def name(self) -> str:
        return f"{self.location}.{self.prefix}".strip(".")


WeightSets = list[WeightSet]


def save_weights(module: nn.Module, path: str | Path) -> None:
    """Write the state of `module` atomically to the safetensors file `path`."""
    state = module.state_dict()
    if keys := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise CasemateError(f"The model's state {keys[0]!r} is not a tensor; make it a buffer.")
    # safetensors takes neither tensors that share memory nor channels-last ones.
    copies = {
        key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(copies))


def load_weights(module: nn.Module, path: str | Path, *, is_normalised: bool = False) -> None:
    """Load a safetensors or torch file into `module`, or leave it untouched on a mismatch.

    Args:
        path: The file. If it holds several sets of weights, `file.pt:ema` selects one.
        is_normalised: Whether the caller's `mean` and `std` replace any that the file holds.
    """
    file, selector = _split_selector(path)
    state_dicts, expected = read_state_dicts(file), module.state_dict()
    if not any(state_dicts.values()):
        raise CasemateError(f"{file} holds no weights; save the model's state_dict().")
    candidates = [c for item in state_dicts.items() for c in _list_candidates(*item, expected)]
    copies = [candidate for candidate in candidates if len(candidate.state) == len(expected)]
    selected = _select_candidates(candidates, selector, file)
    matches = _find_matches(module, expected, selected, copies, file)
    if not all(_are_equal(matches[0].state, other.state) for other in matches[1:]):
        raise CasemateError(
            f"{file} holds several sets of weights ({_format_names(matches)}); "
            f"choose one, as in {file}:{next(match.name for match in matches if match.name)}."
        )
    if not any(match.prefix and selector in (match.name, match.prefix[:-1]) for match in matches):
        _require_complete_model(matches[0], copies, file, is_normalised)
    state: Any = OrderedDict(matches[0].state)
    for key, _ in module.named_parameters():
        if key in state and state[key].isnan().any():
            raise CasemateError(f"{key!r} in {file} has NaN; give an earlier checkpoint.")
    # The keys are the model's own, so no layer must convert them from an older version.
    state._metadata = getattr(expected, "_metadata", None)
    resize_buffers(module, state)
    module.load_state_dict(state)


def resize_buffers(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Resize the buffers of `module` to `state`: a user's layer may cache a batch in one."""
    for path, layer in module.named_modules():
        if not type(layer).__module__.startswith(("torch.", "casemate.")):
            for key, buffer in list(layer.named_buffers(path, recurse=False)):
                is_sized = key in state and not nn.parameter.is_lazy(buffer)
                if is_sized and state[key].shape != buffer.shape:
                    setattr(layer, key.rpartition(".")[2], buffer.new_empty(state[key].shape))


def _split_selector(path: str | Path) -> tuple[Path, str | None]:
    full_path = Path(path).expanduser()
    if full_path.is_file():
        return full_path, None
    file, _, selector = str(full_path).rpartition(":")
    if Path(file).is_file():
        return Path(file), selector
    raise CasemateError(f"There is no file {path}; give a .safetensors, .pt or .pth file.")


def _list_candidates(location: str, stored: StateDict, expected: StateDict) -> Iterator[WeightSet]:
    """Yield a `WeightSet` for each prefix after which `stored` has any of the `expected` keys."""
    unwrapped = {WRAPPER_PATTERN.sub("", key): key for key in expected}
    if len(unwrapped) < len(expected):
        unwrapped = {}
    groups: dict[str, dict[str, str]] = defaultdict(dict, {"": {}})
    for key in stored:
        for depth in range(min(key.count("."), MAX_PREFIX_DEPTH) + 1):
            suffix = key.split(".", depth)[-1]
            prefix = key.removesuffix(suffix)
            if suffix in expected:
                groups[prefix][suffix] = key
            elif model_key := unwrapped.get(WRAPPER_PATTERN.sub("", suffix)):
                groups[prefix].setdefault(model_key, key)
    # `module.` and the empty prefix may give the same entries. The longer one delimits them.
    prefixes = {frozenset(groups[p].items()): p for p in sorted(groups, key=len)}
    addresses = {key: _get_address(value) for key, value in expected.items()}
    for prefix in prefixes.values():
        state = {key: stored[stored_key] for key, stored_key in groups[prefix].items()}
        # Older checkpoints lack batch norm's counter, and safetensors stores a tied weight once.
        by_address = {addresses[key]: value for key, value in state.items()}
        for key in expected.keys() - state.keys() if state else ():
            if key.endswith("num_batches_tracked"):
                state[key] = expected[key]
            elif addresses[key] in by_address:
                state[key] = by_address[addresses[key]]
        yield WeightSet(location, prefix, stored, groups[prefix], state)


def _get_address(value: Any) -> object:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return object()
    return (value.data_ptr(), value.shape) if value.layout == torch.strided else object()


def _select_candidates(candidates: WeightSets, selector: str | None, file: Path) -> WeightSets:
    if selector is None:
        return candidates
    selected = [c for c in candidates if c.name == selector and c.state]
    selected = selected or [c for c in candidates if f".{selector}." in f".{c.name}."]
    if not selected:
        names = _format_names([c for c in candidates if c.state] or candidates)
        raise CasemateError(f"{file} has no weights {selector!r}; it has {names}.")
    return selected


def _find_matches(
    module: nn.Module, expected: StateDict, candidates: WeightSets, copies: WeightSets, file: Path
) -> WeightSets:
    """Return the candidates that have the model's entries, and no others under their prefix."""
    buffers = dict(module.named_buffers())
    # An empty buffer is a placeholder, such as for a cached activation.
    resizable_keys = get_fitted_buffer_keys(module) | {
        key for key, value in buffers.items() if nn.parameter.is_lazy(value) or not value.numel()
    }
    entry_count = max((len(candidate.state) for candidate in candidates), default=0)
    nearest = [candidate for candidate in candidates if len(candidate.state) == entry_count]
    matches, mismatches = [], []
    for candidate in nearest:
        prefix, stored = candidate.prefix, candidate.stored
        unexpected_keys = [
            key
            for key in _list_unused_keys(candidate, copies)
            if key.startswith(prefix)
            # Another release of the model's code may have saved a buffer that it now computes.
            and not _are_equal(buffers.get(key.removeprefix(prefix)), stored[key])
        ]
        if mismatch := _describe_mismatch(candidate, expected, unexpected_keys, resizable_keys):
            mismatches.append(mismatch)
        else:
            matches.append(candidate)
    if not matches:
        raise WeightMismatchError(
            f"The weights in {file} do not fit the model: {mismatches[0]}; "
            "give the architecture and options that they were saved from."
        )
    return matches


def _list_unused_keys(candidate: WeightSet, copies: WeightSets) -> list[str]:
    """List the keys that belong neither to a copy of the model nor to the training state."""
    copies = [copy for copy in (candidate, *copies) if copy.stored is candidate.stored]
    used_keys = {key for copy in copies for key in copy.stored_keys.values()}
    model_keys = candidate.stored_keys.values()
    model_names = {key.removeprefix(candidate.prefix).partition(".")[0] for key in model_keys}

    def is_training_state(key: str) -> bool:
        if key.endswith(PROFILER_BUFFERS):
            return True
        parts, prefix_parts = key.split("."), candidate.prefix.split(".")[:-1]
        while prefix_parts and parts[:1] == prefix_parts[:1] and len(parts) > 1:
            del parts[0], prefix_parts[0]
        # Deeper names, such as `layer1.ema`, may be layers that the architecture lacks.
        is_model_layer = not prefix_parts and parts[0] in model_names
        return bool(TRAINING_STATE_PATTERN.search(parts[0])) and not is_model_layer

    return [k for k in candidate.stored if k not in used_keys and not is_training_state(k)]


def _require_complete_model(
    match: WeightSet, copies: WeightSets, file: Path, is_normalised: bool
) -> None:
    """Raise if a tensor outside the model, such as a head or a mean, may affect predictions."""
    unused = {
        key: value
        for key in _list_unused_keys(match, copies)
        if isinstance(value := match.stored[key], Tensor) and not key.startswith(match.prefix)
    }
    # The value at which each normalisation statistic has no effect.
    identities = {
        key: int(hit["statistic"] in ("std", "sigma"))
        for key, value in unused.items()
        if (hit := NORMALISATION_PATTERN.search(key)) and 0 < value.numel() <= MAX_STATISTIC_SIZE
    }
    is_identity = set(identities.values()) == {0, 1} and all(
        _are_equal(torch.full_like(unused[key], value), unused[key])
        for key, value in identities.items()
    )
    for key, value in unused.items():
        if key in identities and (is_normalised or is_identity):
            continue
        remedy = "add it to the architecture"
        if key in identities and not value.is_meta:
            numbers = " ".join(f"{n:.6g}" for n in value.to_dense().flatten()[:4].tolist())
            remedy = f"give it ({numbers}) in `mean` and `std`"
        raise CasemateError(
            f"{key!r} in {file} is missing from the model, and may change its predictions; "
            f"{remedy}, or load the model alone as {file}:{match.name}."
        )


def _describe_mismatch(
    candidate: WeightSet, expected: StateDict, unexpected_keys: list[str], resizable_keys: set[str]
) -> str:
    """Return why `candidate` cannot be loaded; empty if it can."""
    missing_keys = [key for key in expected if key not in candidate.state]
    groups = {"missing": missing_keys, "unexpected": unexpected_keys}
    if problems := [f"{len(v)} {label}, such as {v[0]!r}" for label, v in groups.items() if v]:
        return " and ".join(problems)
    for key, tensor in expected.items():
        value = candidate.state[key]
        if not isinstance(tensor, Tensor):
            continue
        if (
            not isinstance(value, Tensor)
            or value.is_meta
            or value.layout != tensor.layout
            or value.is_complex() > tensor.is_complex()
            or value.is_quantized != tensor.is_quantized
        ):
            return f"{key!r} is not a plain tensor of real numbers"
        is_resizable = key in resizable_keys or nn.parameter.is_lazy(tensor)
        if not is_resizable and value.shape != tensor.shape:
            return f"{key!r} has shape {tuple(value.shape)}, not {tuple(tensor.shape)}"
    return ""


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not second.is_meta and first.cpu().to_dense().equal(second.to_dense())
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_equal(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return type(first) is type(second) and bool(first == second)


def _format_names(weight_sets: WeightSets) -> str:
    return ", ".join(weight_set.name or "the top level" for weight_set in weight_sets[:10])
