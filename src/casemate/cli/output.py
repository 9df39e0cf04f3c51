"""Output to a terminal or a pipe. Names come from users' files, so control codes are escaped."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from casemate.reports.rendering.formatting import escape_unprintable
from casemate.runtime.ranks import is_non_main_process

FORMULA_PREFIXES = ("=", "+", "-", "@", '"')


def print_result(message: str) -> None:
    """Print one line, `message`, to stdout, in the main process only."""
    if not is_non_main_process():
        print(escape_unprintable(message), flush=True)


def print_diagnostic(message: str) -> None:
    """Print one line, `message`, to stderr."""
    print(escape_unprintable(message), file=sys.stderr)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print `headings` and `rows` aligned on a terminal, and tab-separated anywhere else."""
    if not sys.stdout.isatty():
        for row in (headings, *rows):
            print("\t".join(map(_escape_formula, row)))
        return
    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
    Console().print(table)


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    cell = escape_unprintable(cell)
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) else cell
