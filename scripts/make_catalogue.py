"""Write docs/catalogue.md from the registry: `python scripts/make_catalogue.py`."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from itertools import groupby
from pathlib import Path

from casemate.cli.commands.list_command import load_catalogue
from casemate.registry import EntryKind, RegistryEntry

PAGE_PATH = Path(__file__).parents[1] / "docs" / "catalogue.md"
HEADINGS: dict[EntryKind, str] = {
    "method": "Methods",
    "addon": "Add-ons",
    "attack": "Attacks",
    "purifier": "Purifiers",
    "detector": "Detectors",
    "threat": "Threats",
    "model": "Models",
}
INTRODUCTION = """# Catalogue

Everything that has an id. `casemate list` prints the same entries, and `help()` on a class
describes its options. `scripts/make_catalogue.py` writes this page from the registry.

- **Standing** is an entry's record in the literature, and says nothing of your run. *Overstated*
  means that stronger attacks found much less robustness than the paper claimed, and *broken* almost
  none. The [leaderboard](leaderboard.md) has Casemate's own measurements.
- **After** marks an entry that rests on a description of the paper and not on the authors' code, or
  that departs from that code in its algorithm.
- **Cost** is at the default options. A pass is one forward and one backward pass of a batch.
"""


def render_page() -> str:
    parts = [INTRODUCTION]
    for kind, heading in HEADINGS.items():
        parts.append(f"## {heading}\n")
        for family, members in groupby(
            sorted(_list_builtin_entries(kind), key=_get_family), _get_family
        ):
            parts += [f"### {family}\n"] * bool(family) + [_format_table(members)]
    return "\n".join(parts)


def _list_builtin_entries(kind: EntryKind) -> list[RegistryEntry]:
    """Return the built-in entries of `kind`. Learned purifiers are omitted from the methods."""
    purifiers = {entry.factory for entry in load_catalogue("purifier") if kind == "method"}
    builtin = (
        entry for entry in load_catalogue(kind) if entry.factory.__module__.startswith("casemate.")
    )
    return [entry for entry in builtin if entry.factory not in purifiers]


def _get_family(entry: RegistryEntry) -> str:
    return entry.family


def _format_table(entries: Iterable[RegistryEntry]) -> str:
    rows = [_format_cells(entry) for entry in entries]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [
        headings,
        ["---"] * len(headings),
        *([row[heading] for heading in headings] for row in rows),
    ]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def _format_cells(entry: RegistryEntry) -> dict[str, str]:
    options = fields(entry.factory) if is_dataclass(entry.factory) else ()
    return {
        "Id": f"`{entry.id}`",
        "What it does": entry.summary,
        "Paper": entry.paper,
        "Standing": entry.standing or "",
        "Data": ", ".join(entry.modalities),
        "Cost": entry.cost,
        "Options": ", ".join(f"`{option.name}`" for option in options),
        "Differs from the paper": entry.departs,
    }


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")
