"""The codec from parsed JSON to typed records, for reports, run.json and pipeline.json."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

# Integers must fit a tensor, and arithmetic on floats must not overflow.
MAX_MAGNITUDE = {int: 2**63 - 1, float: 1e100}
_TYPE_DESCRIPTIONS = {
    str: "a string",
    int: "a 64-bit integer",
    float: "a finite number of magnitude <= 1e100",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def read_json(path: Path, max_bytes: int) -> Any:
    """Parse the JSON file `path`, or raise ValueError if it is larger than `max_bytes`."""
    if path.stat().st_size > max_bytes:
        raise ValueError(f"it has over {max_bytes:,} bytes")
    return json.loads(path.read_bytes())


def decode_record[R](record_type: type[R], value: Any, location: str, /, **decoded: Any) -> R:
    """Build a dataclass from a JSON object, or raise ValueError if a field has the wrong type.

    Args:
        record_type: The dataclass. Keys that it lacks are ignored, as a later release may add some.
        value: The parsed JSON.
        location: The path of `value` in its file, for error messages.
        decoded: Fields that the caller has decoded already.
    """
    stored = decode_value(dict, value, location)
    for field in fields(record_type):  # type: ignore[arg-type]
        if (name := field.name) in decoded:
            continue
        if name in stored:
            decoded[name] = decode_value(field.type, stored[name], f"{location}.{name}")
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{location}.{name} is missing")
    return record_type(**decoded)


def decode_value(hint: Any, value: Any, location: str) -> Any:
    """Convert the JSON `value` to the type `hint`, or raise a ValueError that names `location`."""
    if hint is Any or (type(value) is hint and hint not in MAX_MAGNITUDE):
        return value
    if is_number(hint, value):
        return hint(value)
    if isinstance(hint, type) and is_dataclass(hint):
        return decode_record(hint, value, location)
    origin, args = get_origin(hint), get_args(hint)
    if origin is None:
        expected = _TYPE_DESCRIPTIONS[hint]
    elif origin is Literal:
        if value in args:
            return value
        expected = f"one of {', '.join(args)}"
    elif origin is dict:
        pairs = decode_value(dict, value, location).items()
        return {key: decode_value(args[1], item, f"{location}[{key!r}]") for key, item in pairs}
    elif origin in (list, tuple, Sequence):
        stored = enumerate(decode_value(list, value, location))
        items = [decode_value(args[0], item, f"{location}[{i}]") for i, item in stored]
        return tuple(items) if origin is tuple else items
    elif value is None and NoneType in args:
        return None
    else:  # A union, or a type whose constraint the record checks itself.
        members = args[:1] if origin is Annotated else args
        is_exact = value is not None and type(value) in members
        return decode_value(type(value) if is_exact else members[0], value, location)
    raise ValueError(f"{location} must be {expected}, got {reprlib.repr(value)}")


def is_number(hint: Any, value: Any) -> bool:
    """Return whether `hint` is int or float, and `value` is a valid JSON number for it."""
    is_numeric = hint in (int, float) and type(value) in (int, hint)
    return is_numeric and abs(value) <= MAX_MAGNITUDE[hint]


def replace_non_finite(values: Mapping[str, float]) -> dict[str, float | None]:
    """Return `values` with None for NaN, infinity and whatever else `decode_value` rejects."""
    return {k: float(v) if abs(v) <= MAX_MAGNITUDE[float] else None for k, v in values.items()}
