"""`casemate list`."""

import json
from collections.abc import Sequence
from importlib import import_module

from casemate.cli.output import print_diagnostic, print_table
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import Option
from casemate.errors import require_choice
from casemate.registry import KINDS, EntryKind, RegistryEntry, list_entries

REGISTRY_PACKAGES = ("attacks", "defenses", "methods", "models", "threats")
OPTIONS = [
    Option("kind", str | None, help=f"One of {', '.join(KINDS)}.", positional=True),
    Option("json", bool, False, "Print JSON."),
]


def load_catalogue(kind: EntryKind | None) -> list[RegistryEntry]:
    """Import the packages that register entries, and list the entries of `kind` (None: all)."""
    for package in REGISTRY_PACKAGES:
        import_module(f"casemate.{package}")
    return list_entries(kind)


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate list` with `arguments` and return the exit status."""
    settings = parse_arguments("list", arguments, OPTIONS, {})
    kind = settings["kind"] and settings["kind"].removesuffix("s").replace("-", "")
    if kind is not None:
        require_choice("The kind", kind, KINDS)
    entries = load_catalogue(kind)
    if settings["json"]:
        traits = [{k: v for k, v in vars(entry).items() if k != "factory"} for entry in entries]
        print(json.dumps(traits, indent=2))
        return 0
    rows = [(e.kind, e.id, e.summary, e.standing or "", e.paper) for e in entries]
    print_table(("kind", "id", "summary", "standing", "paper"), rows)
    if kind == "model":
        print_diagnostic("Other models: timm:NAME, torchvision:NAME, hf:NAME or file.py:Class.")
    return 0
