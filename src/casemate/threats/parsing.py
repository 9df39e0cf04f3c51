"""Parsing of threat strings: `linf:8/255`, or `linf:8/255,l2:0.5` for a union.

A threat with a `from_text` reads options of its own, as in `add-only:10:benign=B`. Any threat
takes its arguments from a YAML or JSON file, as in `columns:@rules.yaml`.
"""

import re
from collections.abc import Callable
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from casemate.errors import CasemateError, summarise_error
from casemate.registry import build_component, get_entry, list_entries
from casemate.runtime.yaml_files import UniqueKeyLoader, build_yaml_error, describe_yaml_error
from casemate.threats.base import Threat
from casemate.threats.lp import NormThreat

MAX_YAML_DEPTH = 8
MAX_FILE_BYTES = 2**21


def as_threat(threat: Threat | str) -> Threat:
    """Return `threat` as a `Threat`.

    Args:
        threat: A `Threat`, or a string such as "linf:8/255".
    """
    if isinstance(threat, Threat):
        return threat
    if not isinstance(threat, str):
        raise CasemateError(f"threat must be like cm.Linf(8 / 255), got {threat!r:.60}.")
    return reduce(or_, map(_parse_threat, re.split("[,|]", threat)))


def _parse_threat(text: str) -> Threat:
    name, _, budget = (part.strip() for part in text.partition(":"))
    name = name.lower()
    if budget.startswith("@"):
        return _load_threat(name, Path(budget[1:]))
    parsers = {e.id: getattr(e.factory, "from_text", None) for e in list_entries("threat")}
    threat: Threat
    try:
        if from_text := parsers.get(name):
            first, *options = budget.split(":")
            threat = from_text(first, options)
            return threat
        sizes = tuple(map(_parse_number, re.split("[xX×]", budget)))
    except (ValueError, ArithmeticError) as error:
        example = f"then any options as {name}:1:KEY=VALUE" if from_text else "such as linf:8/255"
        raise CasemateError(
            f"Cannot read the threat {text!r:.200}; write a name and a budget, {example}."
        ) from error
    factory = get_entry("threat", name).factory
    if len(sizes) > 1 and isinstance(factory, type) and issubclass(factory, NormThreat):
        raise CasemateError(f"The budget of {name} must be a finite number, got {budget!r:.60}.")
    threat = factory(sizes if len(sizes) > 1 else sizes[0])
    return threat


def _load_threat(name: str, file: Path) -> Threat:
    remedy = "give a YAML or JSON file, with each argument as 'name: value'"
    options = parse_threat_file(file, _parse_yaml_options, "the threat", remedy, MAX_FILE_BYTES)
    return build_component("threat", name, **options)


def parse_threat_file[Parsed](
    path: Path, parse: Callable[[bytes], Parsed], description: str, remedy: str, max_bytes: int
) -> Parsed:
    """Apply `parse` to at most `max_bytes` of `path`. Errors name `description` and `remedy`."""
    location = f"{str(path)!r:.200}"
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ValueError(f"it is larger than {max_bytes >> 20} MB")
        return parse(content)
    except yaml.YAMLError as error:
        line, cause = describe_yaml_error(error, content)
        message = f"Cannot read {description} from line {line} of {location} ({cause}); {remedy}."
        raise CasemateError(message) from error
    except Exception as error:  # Parsers fail on damaged files in many ways.
        message = f"Cannot read {description} from {location} ({summarise_error(error)}); {remedy}."
        raise CasemateError(message) from error


def _parse_yaml_options(content: bytes) -> dict[str, Any]:
    depth = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        # Deep nesting takes minutes to read, and aliases of aliases can fill any memory.
        if depth > MAX_YAML_DEPTH or isinstance(event, yaml.AliasEvent):
            raise build_yaml_error("it has an alias, or nests too deeply", event.start_mark)
    options = yaml.load(content, UniqueKeyLoader)
    if not isinstance(options, dict):
        raise ValueError("it names no arguments")
    return {str(key): value for key, value in options.items()}


def _parse_number(text: str) -> float:
    # Parsed as floats, since an exact fraction of 1e999999999 would take hours to build.
    numerator, slash, denominator = text.partition("/")
    size = float(numerator) / float(denominator) if slash else float(numerator)
    return int(size) if size.is_integer() else size
