"""Plain-text layout. Names come from users' files, so control codes are escaped."""

import textwrap
import unicodedata
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from casemate.evaluation.result import Finding
from casemate.reports.findings import sort_by_severity
from casemate.reports.rendering.formatting import escape_unprintable, truncate_middle

LINE_WIDTH = 80
MAX_CELL_LENGTH = 60
MAX_PARAGRAPH_LENGTH = 4000
LEFT_TO_RIGHT = "\u200e"


def join_blocks(*texts: str) -> str:
    """Join the non-empty `texts` with blank lines."""
    return "\n\n".join(filter(None, texts))


def wrap_paragraph(text: str, label: str = "") -> str:
    """Escape and wrap `text`, with a hanging indent after `label`."""
    wrapper = textwrap.TextWrapper(LINE_WIDTH, label, " " * len(label))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(escape_unprintable(truncate_middle(text, MAX_PARAGRAPH_LENGTH)))


def format_labelled(texts: Iterable[tuple[str, str]]) -> str:
    """Format each (label, paragraph) pair of `texts`."""
    return "\n".join(wrap_paragraph(text, f"{_sanitise_cell(label):9} ") for label, text in texts)


def format_findings(findings: Iterable[Finding]) -> str:
    """Format `findings` with their remedies, most severe first."""
    ranked = sort_by_severity(findings)
    return format_labelled((f.severity.capitalize(), f"{f.message} {f.cure}") for f in ranked)


def format_table(lines: Sequence[Sequence[str]]) -> str:
    """Align `lines`: the first column left, the others right, and the last (a remark) unpadded."""
    rows = [[*map(_sanitise_cell, line[:-1])] for line in lines]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad_cell(index: int, text: str) -> str:
        gap = " " * (widths[index] - cell_len(text))
        return gap + text if index else text + gap

    remarks = (escape_unprintable(truncate_middle(x[-1], MAX_PARAGRAPH_LENGTH)) for x in lines)
    return "\n".join(
        "  ".join([*map(pad_cell, range(len(row)), row), remark]).rstrip()
        for row, remark in zip(rows, remarks, strict=True)
    )


def _sanitise_cell(text: str) -> str:
    text = truncate_middle(escape_unprintable(text), MAX_CELL_LENGTH)
    # After Arabic or Hebrew, a terminal would draw the figures that follow in reverse order.
    is_rtl = any(unicodedata.bidirectional(letter) in ("R", "AL", "AN") for letter in text)
    return text + LEFT_TO_RIGHT * is_rtl
