"""Markdown table formatting for benchmark results."""

from collections.abc import Iterable, Sequence


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> str:
    return "\n".join(format_row(*cells) for cells in (headings, ["---"] * len(headings), *rows))


def print_headings(*headings: str) -> None:
    print(format_table(headings), flush=True)


def print_row(*cells: object) -> None:
    print(format_row(*cells), flush=True)
