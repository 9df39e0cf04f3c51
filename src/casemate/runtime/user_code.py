"""Detection of user code, and analysis of what a function's bytecode reads and assigns."""

import dis
import hashlib
import sys
import sysconfig
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType, ModuleType

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MUTATORS = frozenset({"append", "appendleft", "extend", "setdefault", "update", "pop", "clear"})


@dataclass
class CodeSummary:
    """The hash and names of a code object and nested ones, ignoring line numbers and locals."""

    hash: str = ""
    names: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    global_names: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)


@lru_cache(maxsize=4096)
def summarise_code(code: CodeType) -> CodeSummary:
    """Return the hash of `code`, and the names that it reads, assigns and imports."""
    summary, tokens = CodeSummary(names=set(code.co_names)), []
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        operation, operand = instruction.opname, instruction.argval
        if isinstance(operand, CodeType):
            nested = summarise_code(operand)
            operand = nested.hash
            for name in ("names", "assigned", "global_names", "imports"):
                getattr(summary, name).update(getattr(nested, name))
        elif isinstance(operand, frozenset):
            operand = sorted(map(repr, operand))
        elif instruction.opcode in dis.haslocal:
            operand = instruction.arg
        elif operation in ("STORE_ATTR", "STORE_GLOBAL"):
            summary.assigned.add(operand)
        elif operation == "LOAD_GLOBAL":
            summary.global_names.add(operand)
        elif operation == "IMPORT_NAME":
            summary.imports.add(operand)
        elif operation == "LOAD_CONST" and isinstance(operand, str) and operand.isidentifier():
            summary.names.add(operand)  # For getattr.
        tokens.append((operation, operand))
    for owner, method in pairwise(instructions):
        is_shared = owner.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")
        if is_shared and method.opname == "LOAD_ATTR" and method.argval in _MUTATORS:
            summary.assigned.add(owner.argval)
    if not is_user_file(code.co_filename):
        # Libraries assign common names, such as `weight`, to objects of their own.
        summary.assigned = {name for name in summary.assigned if name.startswith("_")}
    summary.hash = hashlib.sha256(ascii(tokens).encode()).hexdigest()
    return summary


def is_user_class(cls: type) -> bool:
    """Return whether `cls` is defined in user code."""
    module = sys.modules.get(cls.__module__)
    # A script or a notebook may have no file, and a file may be run without being registered.
    return module is None or cls.__module__ == "__main__" or is_user_module(module)


def is_user_module(module: ModuleType) -> bool:
    """Return whether `module` is loaded from user code."""
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return isinstance(file, str) and is_user_file(file)


@cache
def is_user_file(file: str) -> bool:
    """Return whether `file` is outside Casemate, the standard library and installed packages."""
    path = Path(file)
    libraries = _PACKAGE_DIRECTORY, Path(sysconfig.get_path("stdlib"))
    return not (
        file.startswith(("<frozen ", "<eval_with_key>", "_ops.py", "_classes.py"))
        or {"site-packages", "dist-packages"} & set(path.parts)
        or any(map(path.is_relative_to, libraries))
    )
