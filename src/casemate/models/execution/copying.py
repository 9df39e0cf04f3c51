"""Copying a module that `copy.deepcopy` would reject, or would leave tied to the original."""

import copy
import gc
from collections import ChainMap, deque
from types import CellType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

ATOMIC_TYPES = (str, bytes, int, float, type(None), type, np.ndarray)
CONTAINER_TYPES = (dict, list, tuple, set, deque, nn.Module)


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a deep copy of `module`.

    Cached activations are detached. Locks, open files and other objects that cannot be copied are
    shared. A hook or lambda that refers to a part of `module` refers to that part of the copy.
    """
    memo: dict[int, Any] = {}
    functions = []
    stack: list[Any] = [module]
    visited = {id(module)}
    while stack:
        value, referents = stack.pop(), []
        if isinstance(value, Tensor):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        elif isinstance(value, FunctionType):
            functions.append(value)
            referents = [v for v in _list_bound_values(value) if type(v) is FunctionType]
        elif isinstance(value, CONTAINER_TYPES) or _can_be_copied(value):
            referents = gc.get_referents(value)
        else:
            memo[id(value)] = value
        for referent in referents:
            if not isinstance(referent, ATOMIC_TYPES) and id(referent) not in visited:
                visited.add(id(referent))
                stack.append(referent)
    duplicate = copy.deepcopy(module, memo)
    # deepcopy shares every function, and keeps the originals alive under the memo's own id.
    copies = {key: value for key, value in memo.items() if key not in (id(value), id(memo))}
    _bind_functions_to_copies(functions, copies)
    return duplicate


def _can_be_copied(value: Any) -> bool:
    try:
        return hasattr(type(value), "__deepcopy__") or bool(value.__reduce_ex__(4))
    except Exception:  # Each type raises its own exception.
        return False


def _list_bound_values(function: FunctionType) -> list[Any]:
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*gc.get_referents(*function.__closure__ or ()), *defaults]


def _copy_function(function: FunctionType) -> FunctionType:
    """Copy `function` with the same closure values in new cells, and without its defaults."""
    cells = tuple(CellType(*gc.get_referents(cell)) for cell in function.__closure__ or ())
    duplicate = FunctionType(function.__code__, function.__globals__, closure=cells)
    vars(duplicate).update(vars(function))
    return duplicate


def _bind_functions_to_copies(functions: list[FunctionType], copies: dict[int, Any]) -> None:
    """Rebind the `functions` that `copies` hold to those copies, keyed by the original's id."""
    replacements: dict[int, Any] = {}
    # A closure is listed before the functions that it holds.
    for function in reversed(functions):
        if any(id(v) in copies or id(v) in replacements for v in _list_bound_values(function)):
            duplicate = replacements[id(function)] = _copy_function(function)
            by_id = ChainMap(replacements, copies)
            duplicate.__defaults__ = tuple(by_id.get(id(v), v) for v in function.__defaults__ or ())
            keywords = function.__kwdefaults__ or {}
            duplicate.__kwdefaults__ = {key: by_id.get(id(v), v) for key, v in keywords.items()}
            for cell in duplicate.__closure__ or ():
                for value in gc.get_referents(cell):  # An unassigned variable has none.
                    cell.cell_contents = by_id.get(id(value), value)
    for value in copies.values() if replacements else ():
        container = value if isinstance(value, dict | list) else getattr(value, "__dict__", {})
        entries = enumerate(container) if isinstance(container, list) else container.items()
        for key, entry in list(entries):
            if id(entry) in replacements:
                container[key] = replacements[id(entry)]
