"""Conversion of text to option values. Arguments become YAML nodes, so files share the rules."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import yaml  # type: ignore[import-untyped, unused-ignore]

from casemate.cli.parser.options import STRING_LIST, Duration, Option
from casemate.errors import CasemateError
from casemate.runtime.constraints import get_union_members

NULL_TAG = "tag:yaml.org,2002:null"
BOOLEAN_VALUES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
DURATION_PATTERN = r"(\d+(?:\.\d+)?) *(min|[smhd]) *"
MAX_INTEGER = 2**63 - 1
TYPE_DESCRIPTIONS = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    Duration: "a time such as 90s, 10m or 1h30m",
    str: "a name",
}


def parse_option_value(option: Option, node: yaml.Node, location: str) -> Any:
    """Parse `node` by the type of `option`, or raise an error that names `location`.

    YAML's own typing is not used, as it would make `2024-01-02` a date and the class `no` False.
    """
    if node.tag == NULL_TAG:
        is_optional = option.hint is Any or NoneType in get_union_members(option.hint)
        if is_optional or option.default is None:
            return None
        if option.hint == STRING_LIST:
            return []
    if node.value == option.default == "":
        return ""
    if option.hint == STRING_LIST and isinstance(node, yaml.ScalarNode):
        node = yaml.SequenceNode("", [node])
    try:
        return _parse_union(option.hint, node)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        actual = f"{_format_node(node)!r:.60}" if node.value else "an empty value"
        message = f"{location} must be {describe_hint(option.hint)}, got {actual}."
        raise CasemateError(message) from error


def to_yaml_node(option: Option, tokens: Sequence[str]) -> yaml.Node:
    """Wrap the `tokens` of `option`. A list is `a b`, `a,b` or `[a, b]`; for files, only `a b`."""
    if option.takes_list and not option.positional and not _has_spaced_names(option, tokens):
        joined = " ".join(tokens)
        if len(tokens) != 1 or option.hint == STRING_LIST or re.search(r"[\[, ]", joined):
            tokens = re.sub(r"^[\[(](.*)[\])]$", r"\1", joined).replace(",", " ").split()
            return yaml.SequenceNode("", [yaml.ScalarNode("", token) for token in tokens])
    elif option.hint == STRING_LIST:
        return yaml.SequenceNode("", [yaml.ScalarNode("", token) for token in tokens])
    return yaml.ScalarNode(NULL_TAG if tokens[0] == "null" else "", tokens[0])


def describe_hint(hint: Any) -> str:
    """Describe the values that the type `hint` accepts, for an error message."""
    members = (member for member in get_union_members(hint) if member is not NoneType)
    return ", or ".join(map(_describe_type, members))


def _describe_type(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(map(str, get_args(kind)))}"
    if get_origin(kind) is list:
        return f"a list, each {describe_hint(get_args(kind)[0])}"
    return TYPE_DESCRIPTIONS.get(kind, "a plain value")


def _has_spaced_names(option: Option, tokens: Sequence[str]) -> bool:
    """Return whether not to split `tokens`, as for the class `tench, Tinca tinca` or a path."""
    return option.hint == STRING_LIST and (len(tokens) != 1 or " " in tokens[0] or "/" in tokens[0])


def _format_node(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return " ".join(item.value if isinstance(item, yaml.ScalarNode) else "…" for item in node.value)


def _parse_union(hint: Any, node: yaml.Node) -> Any:
    # Anything can be read as text, and one value as a list of one, so those are tried last.
    for kind in sorted(get_union_members(hint), key=lambda k: (k is str, get_origin(k) is list)):
        with suppress(ValueError):
            return _parse_as_type(kind, node)
    raise ValueError


def _parse_as_type(kind: Any, node: yaml.Node) -> Any:
    if kind is Any:
        return _parse_untyped(node)
    if get_origin(kind) is list and isinstance(node, yaml.SequenceNode):
        return [_parse_union(get_args(kind)[0], item) for item in node.value]
    if kind is NoneType and node.tag == NULL_TAG:
        return None
    if not isinstance(node, yaml.ScalarNode) or not node.value or "\0" in node.value:
        raise ValueError
    text = str(node.value)
    if get_origin(kind) is list and get_args(kind) != (str,):
        return [_parse_union(get_args(kind)[0], node)]
    if get_origin(kind) is Literal:
        return get_args(kind)[[*map(str, get_args(kind))].index(text)]
    if kind is bool and text.lower() in BOOLEAN_VALUES:
        return BOOLEAN_VALUES[text.lower()]
    if kind is int and abs(int(text)) <= MAX_INTEGER:
        return int(text)
    if kind is float:
        return _parse_number(text)
    if kind is Duration:
        return _parse_duration(text)
    if kind is str and node.tag != NULL_TAG:
        return text
    raise ValueError


def _parse_number(text: str) -> float:
    """Parse a decimal, or a fraction such as 8/255."""
    numerator, slash, denominator = text.partition("/")
    divisor = float(denominator) if slash else 1.0
    if not divisor or not math.isfinite(number := float(numerator) / divisor):
        raise ValueError
    return number


def _parse_duration(text: str) -> float:
    if re.fullmatch(f"(?:{DURATION_PATTERN})+", text):
        terms = re.findall(DURATION_PATTERN, text)
        text = str(sum(float(count) * SECONDS_PER_UNIT[unit] for count, unit in terms))
    if (seconds := _parse_number(text)) < 0:
        raise ValueError
    return seconds


def _parse_untyped(node: yaml.Node) -> Any:
    """Infer the type from the text, for an unannotated parameter of a custom model."""
    if not isinstance(node, yaml.ScalarNode):
        return yaml.SafeLoader("").construct_object(node, deep=True)
    if node.style or not node.value.startswith(("[", "{")):
        return node.value if node.style else _parse_union(int | float | bool | str, node)
    return yaml.safe_load(node.value)
