"""Constraints on dataclass fields, declared in annotations and checked in one place."""

import math
from collections.abc import Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from annotated_types import Interval

from casemate.errors import require_choice, require_count, require_number

PositiveInt = Annotated[int, Interval(ge=1)]
NonNegativeInt = Annotated[int, Interval(ge=0)]
NonNegativeFloat = Annotated[float, Interval(ge=0)]
UnitFloat = Annotated[float, Interval(ge=0, le=1)]


class Validated:
    """Base class of dataclasses that check their fields against their annotations.

    A field is checked if it is a `bool`, a `Literal`, or an `int` or `float` annotated with an
    `Interval(ge=..., le=...)`. A union with None also allows None. A subclass that redeclares a
    field without a constraint inherits that of its base.
    """

    def __post_init__(self) -> None:
        for name, hint, is_optional in _list_constraints(type(self)):  # type: ignore[arg-type]
            value = getattr(self, name)
            if value is not None or not is_optional:
                _check_value(name, value, hint)


def get_union_members(hint: Any) -> tuple[Any, ...]:
    """Return the members of the union `hint`, or `hint` alone if it is not a union."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def get_bounds(hint: Any) -> tuple[float, float] | None:
    """Return the inclusive minimum and maximum of the `Interval` in `hint`, if it has one."""
    for member in get_union_members(hint):
        for interval in getattr(member, "__metadata__", ()):
            if isinstance(interval, Interval):
                minimum: Any = -math.inf if interval.ge is None else interval.ge
                maximum: Any = math.inf if interval.le is None else interval.le
                return minimum, maximum
    return None


@cache
def _list_constraints(cls: Any) -> Sequence[tuple[str, Any, bool]]:
    hints = {}
    for base in reversed(cls.__mro__):
        for name, field in vars(base).get("__dataclass_fields__", {}).items():
            hint, *others = [m for m in get_union_members(field.type) if m is not NoneType]
            if not others and (hint is bool or get_origin(hint) is Literal or get_bounds(hint)):
                hints[name] = hint
    fields = cls.__dataclass_fields__
    return [
        (name, hint, fields[name].default is None or NoneType in get_args(fields[name].type))
        for name, hint in hints.items()
    ]


def _check_value(name: str, value: object, hint: Any) -> None:
    if bounds := get_bounds(hint):
        require = require_count if get_args(hint)[0] is int else require_number
        require(name, value, *bounds)
    else:
        require_choice(name, value, get_args(hint) or (True, False))
