"""The text of `casemate COMMAND --help`."""

import shutil
import textwrap
from collections.abc import Sequence
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from casemate.cli.parser.options import Duration, Option
from casemate.cli.usage import COMMANDS
from casemate.errors import describe_bounds
from casemate.runtime.constraints import get_union_members

INDENT, MAX_WIDTH = 26, 100
METAVARS = {int: "N", float: "X", Duration: "TIME"}
COMMON_OPTIONS = {
    "--config FILE": "Read options from YAML. Flags override it.",
    "--print-config": "Print every option's value as YAML, and stop.",
    "--help": "After a choice such as --model NAME, this also lists that choice's options.",
}


def format_help(command: str, options: Sequence[Option]) -> str:
    """Return the usage line, the example and the `options` of `command`."""
    positionals = "".join(f" [{_format_label(option)}]" for option in options if option.positional)
    summary, example = COMMANDS[command]
    entries = {_format_label(option): _format_description(option) for option in options}
    lines = "\n".join(_format_entry(*entry) for entry in (entries | COMMON_OPTIONS).items())
    return (
        f"usage: casemate {command}{positionals} [options]\n\n{summary}\n\n"
        f"  casemate {command} {example}\n\n{lines}"
    )


def _format_label(option: Option) -> str:
    ellipsis = " ..." if option.takes_list else ""
    if option.positional:
        return option.name.upper() + ellipsis
    if option.is_switch:
        label = f"{option.flag} [X ...]" if option.takes_list else option.flag
        return f"{label}, --no-{option.flag[2:]}" if option.default is not False else label
    return f"{option.flag} {_format_metavar(option.name, option.hint)}{ellipsis}"


def _format_metavar(name: str, hint: Any) -> str:
    kinds = [kind for kind in get_union_members(hint) if kind is not NoneType]
    kind = str if str in kinds else kinds[0]
    if get_origin(kind) is list:
        return _format_metavar(name, get_args(kind)[0])
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    return METAVARS.get(kind, name.rpartition(".")[2].upper())


def _format_description(option: Option) -> str:
    default = option.default
    notes = [describe_bounds(*option.bounds)] if option.bounds else []
    if default not in (None, "", []) and default is not False:
        text = " ".join(map(str, default)) if isinstance(default, list) else default
        notes.append(f"default: {'on' if default is True else text}")
    return f"{option.help} ({'; '.join(notes)})".strip() if notes else option.help


def _format_entry(label: str, text: str) -> str:
    width = max(2 * INDENT, min(shutil.get_terminal_size().columns, MAX_WIDTH))
    margin = " " * INDENT
    body = textwrap.fill(
        text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False
    )
    head = f"  {label}"
    return (head + body[len(head) :] if len(head) < INDENT - 1 else f"{head}\n{body}").rstrip()
