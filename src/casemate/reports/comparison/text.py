"""The prose of a comparison: its terminal summary, and the sentences that its page shares."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from casemate.evaluation.result import Finding
from casemate.reports.comparison import statistics
from casemate.reports.comparison.record import CLEAN, TRAINED_ON, UNION, ComparisonRecord, Row
from casemate.reports.comparison.statistics import Difference
from casemate.reports.findings import sort_by_severity
from casemate.reports.rendering import formatting, terminal
from casemate.reports.rendering.formatting import format_count, format_percent

MISSING = "–"
MAX_LISTED_MODELS = 3
LEGEND = "* No other model is really better.  ! Unreliable.  Inference is for one example."


def format_heading(column: str) -> str:
    """Return the table heading of `column`."""
    return column.capitalize() if column in (CLEAN, UNION) else column


def format_headline(record: ComparisonRecord, pairs: Sequence[Difference]) -> str:
    """Name the best model in the last column of `record`, and whether `pairs` confirm its lead."""
    column = record.columns[-1]
    threat = "the union of the threats" if column == UNION else column
    ranked = [row for row in statistics.rank_rows(record, column) if row.is_reliable(column)]
    if not ranked:
        return f"No model has a reliable figure under {threat}."
    best, *others = ranked
    accuracy = record.compute_accuracy(best, column)
    assert accuracy is not None
    figure = f"{format_percent(accuracy.value)} of {format_count(accuracy.total, 'example')}"
    figure += f" ({best.note})" if best.note else ""
    if not others:
        return f"Under {threat}, only {best.name} has a reliable figure: {figure}."
    opening = f"Under {threat}, {best.name} is right most often, on {figure}"
    leads = [d for d in pairs if (d.first, d.column) == (best.name, column) and d.reliable]
    tied = [d.second for d in leads if not (d.real and d.value > 0)]
    if not tied:
        return f"{opening}, and its lead is real."
    names = " or ".join(tied) if len(tied) <= MAX_LISTED_MODELS else f"{len(tied)} others"
    return f"{opening}, but its lead over {names} could be chance."


def list_flags(row: Row) -> list[str]:
    """List the warnings to show beside `row`."""
    findings = row.list_findings(UNION)
    flags = {
        "unreliable": not row.is_reliable(),
        "trained-on examples": any(finding.id == TRAINED_ON for finding in findings),
        "see the findings": row.is_reliable() and any(f.severity == "warning" for f in findings),
    }
    return [flag for flag, applies in flags.items() if applies]


def merge_findings(row: Row) -> list[Finding]:
    """List the distinct findings of `row` by severity, naming their threats unless all apply."""
    threats = defaultdict(list)
    for threat, findings in row.findings.items():
        for finding in findings:
            if finding.severity != "info" or finding.id == TRAINED_ON:
                threats[finding].append(threat)
    return sort_by_severity(
        finding
        if len(names) == len(row.robust)
        else replace(finding, message=f"Under {', '.join(names)}: {finding.message}")
        for finding, names in threats.items()
    )


def format_times(row: Row) -> list[str]:
    """Format the training time and the inference time of `row`."""
    training, inference = row.training_seconds, row.inference_seconds
    return [
        MISSING if training is None else formatting.format_duration(training),
        MISSING if inference is None else _format_latency(inference),
    ]


def _format_latency(seconds: float) -> str:
    units = (("µs", 1e6), ("ms", 1e3))
    unit, scale = next(((u, scale) for u, scale in units if seconds * scale < 999.5), ("s", 1))
    return f"{seconds * scale:.3g} {unit}"


def format_percentage_points(fraction: float) -> str:
    """Format `fraction` as signed percentage points."""
    return f"{100 * fraction:+.1f}".replace("-", "−") if fraction else "0.0"


def format_difference_interval(difference: Difference) -> str:
    """Format the interval of `difference` in percentage points."""
    return " to ".join(map(format_percentage_points, difference.interval))


def describe_significance(difference: Difference) -> str:
    """Say whether `difference` is significant, insignificant or unreliable."""
    return "real" if difference.real else "could be chance" if difference.reliable else "unreliable"


def describe_method(pairs: Sequence[Difference]) -> str:
    """Explain how the intervals of `pairs` were computed."""
    return (
        "Differences are in percentage points, paired on the examples that both models were "
        f"measured on. The intervals of all {format_count(len(pairs), 'comparison')} hold "
        "together with 95% confidence. They allow for the choice of examples, and not for the "
        "seed of training or for a stronger attack."
    )


def build_table(record: ComparisonRecord, pairs: Sequence[Difference]) -> list[list[str]]:
    """Return the headings and the rows of `record`, marked from `pairs` as `LEGEND` explains."""
    dominated = statistics.find_dominated(pairs)

    def format_cell(row: Row, column: str) -> str:
        if (accuracy := record.compute_accuracy(row, column)) is None:
            return MISSING
        count = f" of {accuracy.total:,}" if accuracy.total < record.example_count else ""
        mark = (
            "!" if not row.is_reliable(column) else " " if (row.name, column) in dominated else "*"
        )
        return f"{format_percent(accuracy.value)}{count}{mark}"

    lines = [["", *map(format_heading, record.columns), "Training", "Inference", ""]]
    for row in record.rows:
        remarks = "; ".join(filter(None, [*list_flags(row), row.note]))
        cells = [format_cell(row, column) for column in record.columns]
        lines.append([row.name, *cells, *format_times(row), remarks])
    return [[formatting.escape_unprintable(text) for text in line] for line in lines]


def format_summary(record: ComparisonRecord) -> str:
    """Format `record` as plain text for a terminal."""
    pairs = statistics.compute_differences(record)
    return terminal.join_blocks(
        terminal.wrap_paragraph(record.title),
        terminal.wrap_paragraph(format_headline(record, pairs)),
        f"{terminal.format_table(build_table(record, pairs))}\n{LEGEND}",
        _format_top_differences(record, pairs),
        terminal.format_labelled(record.facts.items()),
        terminal.format_findings(
            replace(finding, message=f"{row.name}: {finding.message}")
            for row in record.rows
            for finding in merge_findings(row)
        ),
    )


def _format_top_differences(record: ComparisonRecord, differences: Sequence[Difference]) -> str:
    """Compare the best row of the headline column with each other row. The page has all pairs."""
    column = record.columns[-1]
    pairs = [pair for pair in differences if pair.column == column]
    if not pairs:
        return ""
    lines = [[format_heading(column), "Difference", "Interval", ""]]
    for pair in (pair for pair in pairs if pair.first == pairs[0].first):
        cells = [format_percentage_points(pair.value), format_difference_interval(pair)]
        lines.append([f"{pair.first} − {pair.second}", *cells, describe_significance(pair)])
    method = terminal.wrap_paragraph(describe_method(differences))
    return f"{terminal.format_table(lines)}\n{method}"
