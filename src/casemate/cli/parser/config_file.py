"""The YAML file given as `--config`."""

from collections.abc import Iterator
from pathlib import Path

import yaml  # type: ignore[import-untyped, unused-ignore]

from casemate.errors import CasemateError, summarise_error
from casemate.runtime.yaml_files import describe_yaml_error

REMEDY = "give YAML as --print-config writes it."
MAX_CONFIG_BYTES = 2**20


def read_config(path: Path) -> dict[str, yaml.Node]:
    """Read the entries of `path` by option name, with nested keys flattened to `method.beta`."""
    if path.name == "run.json":
        raise CasemateError(f"{path} is a run's record; write a --config with --print-config.")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        root = yaml.compose(content, yaml.SafeLoader) if len(content) <= MAX_CONFIG_BYTES else None
    except yaml.YAMLError as error:
        line, cause = describe_yaml_error(error, content)
        raise CasemateError(f"Cannot read line {line} of {path} ({cause}); {REMEDY}") from error
    except (OSError, ValueError, RecursionError) as error:
        raise CasemateError(f"Cannot read {path} ({summarise_error(error)}); {REMEDY}") from error
    if not isinstance(root, yaml.MappingNode):
        raise CasemateError(f"{path} holds no options; {REMEDY}")
    entries: dict[str, yaml.Node] = {}
    for name, node in _iterate_entries(root):
        if name in entries:
            raise CasemateError(f"{format_location(name, node, path)} is given twice; keep one.")
        entries[name] = node
    return entries


def format_location(name: str, node: yaml.Node, path: Path) -> str:
    """Describe where the option `name` (at `node`) is in the file `path`, for an error."""
    return f"{name}, on line {node.start_mark.line + 1} of {path},"


def _iterate_entries(root: yaml.MappingNode) -> Iterator[tuple[str, yaml.Node]]:
    for key, node in root.value:
        name = _normalise_key(key)
        if not isinstance(node, yaml.MappingNode) or "." in name:
            yield name, node
            continue
        for inner_key, value in node.value:
            yield name if inner_key.value == "id" else f"{name}.{_normalise_key(inner_key)}", value


def _normalise_key(key: yaml.Node) -> str:
    return key.value.replace("-", "_") if isinstance(key, yaml.ScalarNode) else "?"
