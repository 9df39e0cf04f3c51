"""Helpers for the findings that every kind of result stores."""

from collections.abc import Iterable

from casemate.evaluation.result import Finding

_SEVERITY_ORDER = ("critical", "warning", "info")


def has_no_critical_finding(findings: Iterable[Finding]) -> bool:
    """Return whether none of `findings` is critical, so that the result is reliable."""
    return all(finding.severity != "critical" for finding in findings)


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    """Return `findings` with the most severe first."""
    return sorted(findings, key=lambda finding: _SEVERITY_ORDER.index(finding.severity))
