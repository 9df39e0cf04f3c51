"""`file.py:Class`: a model from the user's own code."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from casemate.errors import CasemateError, summarise_error


def is_file_spec(name: str) -> bool:
    """Return whether the model `name` refers to a Python file."""
    return name.endswith(".py") or name.rpartition(":")[0].endswith(".py")


def find_factory(name: str) -> Callable[..., Any]:
    """Import the file in `name`, and return the class or function that follows the colon."""
    if name.endswith(".py"):
        raise CasemateError(f"The model {name!r} names no class; write it as {name}:Net.")
    file, _, attribute = name.rpartition(":")
    module = _import_file(Path(file).expanduser())
    factory = getattr(module, attribute, None)
    if not callable(factory):
        defined = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise CasemateError(
            f"{file} has no class or function {attribute!r}; "
            f"it defines {', '.join(defined) or 'none'}."
        )
    return factory


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CasemateError(f"There is no file {path}; check the path of the model.")
    path = path.resolve()
    # Under its plain name, a file called torch.py or models.py could displace a real module.
    root = f"casemate_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:16]}"
    name = f"{_register_parent_packages(path, root)}.{path.stem.replace('.', '_')}"
    if name in sys.modules:
        return sys.modules[name]
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    # Search the file's directory first, as for a script. After the import, search it last.
    directories = [str(path.parent), str(Path.cwd())]
    sys.path[:0] = directories
    # A training script that parses arguments as it is imported must not see ours.
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise CasemateError(
            f"Importing {path.name} failed ({summarise_error(error)}); make it importable alone."
        ) from error
    finally:
        sys.argv = arguments
        for directory in directories:
            with suppress(ValueError):
                sys.path.remove(directory)
            if directory not in sys.path:
                sys.path.append(directory)
    return module


def _register_parent_packages(path: Path, name: str) -> str:
    """Register a package for each directory above `path`, so that relative imports work."""
    for directory in reversed(path.parents):
        name = f"{name}.{directory.name.replace('.', '_')}" if directory.name else name
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(directory)]
    return name
