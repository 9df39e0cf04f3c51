"""The words and number formats that all pages and summaries share."""

import re

from casemate.reports.proportion import Proportion
from casemate.threats.lp import format_budget

# Control codes, bidirectional marks, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_unprintable(text: str) -> str:
    """Escape the characters of `text` that would otherwise control a terminal or a page."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length`, keeping both ends, as either may distinguish two names."""
    half = max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[1 - half :]}"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, never rounding to 0% or 100%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    text = f"{fraction:.1%}"
    return text if fraction > 1 else {"0.0%": "<0.1%", "100.0%": ">99.9%"}.get(text, text)


def format_interval(proportion: Proportion) -> str:
    """Format the 95% interval of `proportion` as percentages."""
    return " to ".join(map(format_percent, proportion.interval))


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, in the plural where needed."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def describe_duplicates(proportion: Proportion) -> str:
    """State the effective sample size of `proportion`; empty if it has no duplicates."""
    if proportion.redundancy == 1:
        return ""
    count = format_count(round(proportion.total / proportion.redundancy), "independent one")
    return f"Many examples are duplicates, so the intervals are those of {count}."


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours."""
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds >= 0.1 else "under 0.1 s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def is_pixel_budget(eps: float | None) -> bool:
    """Return whether `eps` is written as a fraction of 255."""
    return eps is not None and "/" in format_budget(eps)


def format_distance(size: float, eps: float | None) -> str:
    """Format the perturbation `size` in the units that the threat's `eps` is written in."""
    return f"{size * 255:.3g}/255" if size and is_pixel_budget(eps) else f"{size:.4g}"
