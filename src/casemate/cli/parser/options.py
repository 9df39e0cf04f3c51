"""Options, read from typed signatures so that each is declared once."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from os import PathLike
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NewType, Union, get_args, get_origin

import docstring_parser

from casemate.runtime.constraints import get_bounds, get_union_members

Settings = dict[str, Any]
STRING_LIST = list[str]
Duration = NewType("Duration", float)
DURATION_OPTIONS = ("budget", "checkpoint_every")


@dataclass(frozen=True)
class Option:
    """One setting. Those of a chosen method, attack or model have names like `method.beta`."""

    name: str
    hint: Any
    default: Any = None
    help: str = ""
    positional: bool = False
    bounds: tuple[float, float] | None = None

    @property
    def flag(self) -> str:
        return as_flag(self.name)

    @property
    def takes_list(self) -> bool:
        return any(get_origin(member) is list for member in get_union_members(self.hint))

    @property
    def is_switch(self) -> bool:
        """Whether the flag may stand alone. It may also take a list of numbers."""
        kinds = set(get_args(self.hint) or [self.hint]) - {NoneType}
        return get_origin(self.hint) is not list and kinds in ({bool}, {bool, list[float]})


def as_flag(name: str) -> str:
    """Return the command-line flag of the option `name`."""
    return "--" + name.replace("_", "-")


def extract_options(*sources: Callable[..., Any], skip: Collection[str] = ()) -> list[Option]:
    """List the parsable parameters of `sources`, except `skip`. The first declaration wins."""
    options: dict[str, Option] = {}
    for source in sources:
        descriptions = _parse_descriptions(source)
        for name, parameter in inspect.signature(source).parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            hint = _reduce_hint(parameter.annotation)
            if variadic or name in skip or hint is None:
                continue
            default = _serialise_default(parameter.default)
            hint = hint | None if default is None and hint is not Any else hint
            option = Option(name, hint, default, descriptions.get(name, ""))
            options.setdefault(name, replace(option, bounds=get_bounds(parameter.annotation)))
    return list(options.values())


def override_help(options: Sequence[Option], **help_texts: str) -> list[Option]:
    """Return `options` with the help of those named in `help_texts` replaced."""
    return [replace(option, help=help_texts.get(option.name, option.help)) for option in options]


def allow_time_units(option: Option) -> Option:
    """Return `option`, made to accept time units if it is a duration in seconds."""
    if option.name not in DURATION_OPTIONS:
        return option
    hint = Duration if option.default else Duration | None
    return replace(option, hint=hint, help=f"{option.help} Units may be given: 90s, 10m, 1h30m.")


def _parse_descriptions(source: Callable[..., Any]) -> dict[str, str]:
    owners = reversed(source.__mro__) if isinstance(source, type) else [source]
    return {
        entry.arg_name.strip("*"): " ".join((entry.description or "").split())
        for owner in owners
        for entry in docstring_parser.parse(inspect.getdoc(owner) or "").params
    }


def _serialise_default(default: Any) -> Any:
    """Convert a default to a YAML value; None if it is missing or an arbitrary object."""
    if isinstance(default, tuple | list):
        return [_serialise_default(item) for item in default]
    return default if isinstance(default, str | int | float) else None


def _reduce_hint(hint: Any) -> Any:
    """Return the members of `hint` that text can express (no classes or functions), or None."""
    if hint in (inspect.Parameter.empty, Any) or isinstance(hint, str):
        return Any
    members = list(dict.fromkeys(_iterate_parsable_types(hint)))
    return reduce(or_, members) if members and members != [NoneType] else None


def _iterate_parsable_types(hint: Any) -> Iterator[Any]:
    origin = get_origin(hint) or hint
    if origin in (Union, UnionType):
        for member in get_args(hint):
            yield from _iterate_parsable_types(member)
    elif origin is Annotated:
        yield get_args(hint)[0]
    elif origin in (str, int, float, bool, NoneType, Literal):
        yield hint
    elif origin in (Sequence, list, tuple):
        if member := _reduce_hint(next(iter(get_args(hint)), Any)):
            yield list[member]  # type: ignore[valid-type]
    elif isinstance(origin, type) and issubclass(origin, PathLike):
        yield str
