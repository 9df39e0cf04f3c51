"""Formats the timings as Markdown tables."""

from typing import Any

from benchmarks.common.markdown import format_row, format_table
from benchmarks.timing.workloads import SIZES

CellsBySize = dict[str, dict[str, Any]]

MAX_OVERHEAD = 0.2
TITLES = {
    "attack": "Attacks",
    "method": "Methods",
    "addon": "Add-ons",
    "purifier": "Purifiers",
    "detector": "Detectors",
}
COLUMNS = (
    "Id",
    "Seconds",
    "By command",
    "Outside the networks, %",
    "Speed against peers",
    "Reason",
)
MISSING_VALUE = "–"


def compute_speedup(cell: dict[str, Any]) -> float | None:
    return min(cell["peers"].values()) / cell["seconds"] if cell.get("peers") else None


def needs_reason(row: CellsBySize) -> bool:
    return any(
        (compute_speedup(cell) or 1) < 1 or cell.get("outside", 0) > MAX_OVERHEAD
        for cell in row.values()
    )


def list_reasons(row: CellsBySize) -> list[str]:
    reasons = [cell["unsuited"] for cell in row.values() if "unsuited" in cell]
    if needs_reason(row):
        reasons += [
            cell["reason"] or "**None given.**" for cell in row.values() if "reason" in cell
        ]
    return list(dict.fromkeys(reasons))


def format_line(name: str, row: CellsBySize, reasons: str) -> str:
    """Format the table row of entry `name`. Each cell has one value for each size, in order."""
    cells = [row.get(size.name, {}) for size in SIZES]

    def join_values(values: list[float | None], format_spec: str) -> str:
        formatted = [
            MISSING_VALUE if value is None else format(value, format_spec) for value in values
        ]
        return " / ".join(formatted) if set(formatted) != {MISSING_VALUE} else ""

    fastest = [min(cell["peers"], key=cell["peers"].get) for cell in cells if cell.get("peers")]
    commands = [c.get("command") for c, size in zip(cells, SIZES, strict=True) if size.includes_cli]
    speedups = join_values(list(map(compute_speedup, cells)), ".2f")
    texts = (
        f"`{name}`",
        join_values([cell.get("seconds") for cell in cells], ".2f"),
        join_values(commands, ".2f"),
        join_values(
            [100 * cell["outside"] if "outside" in cell else None for cell in cells], ".0f"
        ),
        f"{speedups} {', '.join(dict.fromkeys(fastest))}".strip(),
        reasons,
    )
    return format_row(*texts)


def format_section(title: str, rows: dict[str, CellsBySize]) -> str:
    """Format one table, followed by a numbered list of the reasons that its rows share."""
    numbers: dict[str, int] = {}
    lines = [f"## {title}", "", format_table(COLUMNS)]
    for name, row in sorted(rows.items()):
        references = (numbers.setdefault(reason, len(numbers) + 1) for reason in list_reasons(row))
        lines.append(format_line(name, row, ", ".join(map(str, references))))
    lines += ["", *(f"{number}. {reason}" for reason, number in numbers.items())]
    return "\n".join(lines).rstrip() + "\n"


def format_page(rows: dict[str, dict[str, CellsBySize]]) -> str:
    return "\n".join(
        format_section(title, rows[kind]) for kind, title in TITLES.items() if kind in rows
    )
