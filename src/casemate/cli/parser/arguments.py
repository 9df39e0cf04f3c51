"""Parsing of command-line arguments and a YAML file into settings.

argparse is not used: the set of flags depends on the values of other flags, and argparse cannot
parse a list of files that a flag interrupts.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped, unused-ignore]

from casemate.cli.parser import values
from casemate.cli.parser.config_file import format_location, read_config
from casemate.cli.parser.help import format_help
from casemate.cli.parser.options import STRING_LIST, Option, Settings, as_flag
from casemate.errors import CasemateError

# For each option that selects a component by name, a function that lists the component's options.
OptionLookups = Mapping[str, Callable[[str], list[Option]]]

CONFIG, PRINT_CONFIG = Option("config", str), Option("print_config", bool, False)
NUMBERS_PATTERN = re.compile(r"[-+.\d][-+.\d,/e]*[\])]?")
NUMBER_LIST_PATTERN = re.compile(r"[\[(]?[-+]?\.?\d[-+.\d,/e ]*[\])]?")


class EarlyExit(Exception):
    """Raised after --help or --print-config has printed, as there is nothing to run."""


def parse_arguments(
    command: str,
    arguments: Sequence[str],
    options: Sequence[Option],
    choices: OptionLookups,
    resolve_defaults: Callable[[Settings], Settings] | None = None,
) -> Settings:
    """Return every option's value, and under `NAME_options` each component's changed options.

    `arguments` override the `--config` file, which overrides the defaults. `resolve_defaults` maps
    the provided settings to the defaults that depend on them.
    """
    groups = _ArgumentGroups(arguments)
    common = groups.pop_values([CONFIG, PRINT_CONFIG])
    file = Path(common.get("config") or "").expanduser()
    entries = read_config(file) if "config" in common else {}

    def pop_config_values(requested: Sequence[Option]) -> Settings:
        nodes = ((o, entries.pop(o.name)) for o in requested if o.name in entries)
        parse = values.parse_option_value
        return {o.name: parse(o, node, format_location(o.name, node, file)) for o, node in nodes}

    in_file, in_flags = pop_config_values(options), groups.pop_values(options)
    defaults = {option.name: option.default for option in options}
    if resolve_defaults:
        defaults |= resolve_defaults(defaults | in_file | in_flags)
    file_settings, settings = defaults | in_file, defaults | in_file | in_flags
    by_prefix: dict[str, list[Option]] = {}
    for name, list_options in choices.items():
        selected = _map_choice_prefixes(name, settings[name])
        # Drop the file's options for a component that a flag has replaced.
        for prefix, _ in _map_choice_prefixes(name, file_settings[name]).items() - selected.items():
            entries = {k: node for k, node in entries.items() if not k.startswith(f"{prefix}.")}
        for prefix, choice in selected.items():
            members = list_options(choice)
            by_prefix[prefix] = [replace(o, name=f"{prefix}.{o.name}") for o in members]
    nested_options = [option for members in by_prefix.values() for option in members]
    if groups.has_help_flag:
        resolved = [replace(option, default=defaults[option.name]) for option in options]
        print(format_help(command, [*resolved, *nested_options]))
        raise EarlyExit
    nested = {option.name: option.default for option in nested_options}
    nested |= pop_config_values(nested_options) | groups.pop_values(nested_options)
    if unknown := [*groups.list_unknown_flags(), *entries]:
        valid = [*options, *nested_options, CONFIG, PRINT_CONFIG]
        raise _build_unknown_option_error(command, unknown[0], valid)
    settings |= groups.parse_positionals(command, options)
    if common.get("print_config"):
        print(yaml.safe_dump(settings | nested, sort_keys=False), end="")
        raise EarlyExit
    for prefix, members in by_prefix.items():
        changed = (option.name for option in members if nested[option.name] != option.default)
        settings[f"{prefix}_options"] = {name.partition(".")[2]: nested[name] for name in changed}
    return settings


class _ArgumentGroups:
    """Each flag with the tokens after it. Tokens that no flag consumes are positional."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.groups: list[tuple[str | None, list[str]]] = [(None, [])]
        self.has_help_flag = False
        rest = iter(arguments)
        for argument in rest:
            if argument in ("-h", "--help"):
                self.has_help_flag = True
            elif argument == "--":
                self.groups.append((None, list(rest)))
            elif argument.startswith("--"):
                flag, equals, token = argument[2:].partition("=")
                self.groups.append((flag.replace("-", "_"), [token] if equals else []))
                if equals:
                    self.groups.append((None, []))
            else:
                self.groups[-1][1].append(argument)

    def pop_values(self, options: Sequence[Option]) -> Settings:
        """Consume the flags of `options` and return their values. The last occurrence wins."""
        known = {option.name: option for option in options if not option.positional}
        parsed: Settings = {}
        for index, (name, tokens) in enumerate(self.groups):
            negated = known.get(re.sub(r"^no_|(?<=\.)no_", "", name or "", count=1))
            if name in known:
                option = known[name]
                used = _select_option_tokens(option, tokens)
                node = values.to_yaml_node(option, used or (["true"] if option.is_switch else []))
                parsed[option.name] = values.parse_option_value(option, node, option.flag)
                self.groups[index] = None, tokens[len(used) :]
            elif negated and negated.is_switch:
                parsed[negated.name] = False
                self.groups[index] = None, tokens
        return parsed

    def list_unknown_flags(self) -> list[str]:
        return [name for name, _ in self.groups if name is not None]

    def parse_positionals(self, command: str, options: Sequence[Option]) -> Settings:
        tokens = [token for _, group in self.groups for token in group]
        parsed: Settings = {}
        for option in options:
            if option.positional and tokens:
                count = len(tokens) if option.takes_list else 1
                node = values.to_yaml_node(option, tokens[:count])
                parsed[option.name] = values.parse_option_value(option, node, option.name.upper())
                tokens = tokens[count:]
        if tokens:
            raise CasemateError(f"{tokens[0]!r} is unexpected; see `casemate {command} --help`.")
        return parsed


def _select_option_tokens(option: Option, tokens: list[str]) -> list[str]:
    has_numbers = option.takes_list and tokens and NUMBER_LIST_PATTERN.fullmatch(tokens[0])
    if option.is_switch and not has_numbers:
        return [token for token in tokens[:1] if token.lower() in (*values.BOOLEAN_VALUES, "null")]
    if option.hint == STRING_LIST:
        return tokens
    if not tokens:
        expected = values.describe_hint(option.hint)
        raise CasemateError(f"{option.flag} has no value; give {expected}.")
    following = tokens[1:] if option.takes_list else []
    return [tokens[0], *takewhile(NUMBERS_PATTERN.fullmatch, following)]


def _map_choice_prefixes(name: str, value: Any) -> dict[str, str]:
    """Map option prefixes to names: `method.beta` for a single choice, `awp.gamma` in a list."""
    if isinstance(value, list):
        return {choice.replace("-", "_"): choice for choice in value}
    return {} if value is None else {name: value}


def _build_unknown_option_error(command: str, name: str, options: list[Option]) -> CasemateError:
    flag, flags = as_flag(name), sorted(option.flag for option in options if not option.positional)
    prefix, dot, _ = flag.partition(".")
    if dot and (siblings := [known for known in flags if known.startswith(f"{prefix}.")]):
        remedy = f"this choice has {', '.join(siblings)}."
    elif dot and prefix in flags:
        remedy = f"choose a {prefix} that has it."
    elif matches := get_close_matches(flag, flags, n=1, cutoff=0.7):
        remedy = f"did you mean {matches[0]}?"
    else:
        remedy = f"see `casemate {command} --help`."
    return CasemateError(f"There is no option {flag}; {remedy}")
