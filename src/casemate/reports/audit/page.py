"""A report and its examples, each as one self-contained HTML file."""

from difflib import SequenceMatcher

from casemate.reports.audit import analysis, charts, landscape_charts, text
from casemate.reports.audit.file_format import FORMAT
from casemate.reports.audit.previews import MAX_TEXT_LENGTH
from casemate.reports.audit.record import AuditRecord
from casemate.reports.findings import sort_by_severity
from casemate.reports.rendering.formatting import truncate_middle
from casemate.reports.rendering.pages import render_template

MAX_CLASSES_SHOWN = 20


def render_page(record: AuditRecord) -> str:
    """Render report.html for `record`."""
    budget_chart, landscape = charts.build_budget_chart(record), record.landscape
    planes = landscape.planes if landscape else []
    return render_template(
        "report.html",
        record=record,
        text=text,
        all_findings=sort_by_severity(record.findings),
        examples_file=FORMAT.examples_html_file,
        max_classes=MAX_CLASSES_SHOWN,
        metric_names={name: label for name, (label, _) in charts.METRIC_STYLES.items()},
        classes=analysis.rank_classes(record),
        median=analysis.compute_median_distance(record),
        budget_chart=budget_chart,
        budget_rows=charts.build_budget_rows(record, budget_chart) if budget_chart else [],
        roc_chart=record.detection and charts.build_roc_chart(record.detection),
        alternatives=list(analysis.compute_alternative_accuracies(record).values()),
        training_charts=charts.build_training_charts(record.training) if record.training else [],
        ascent_chart=landscape and landscape_charts.build_ascent_chart(record, landscape),
        maps=[landscape_charts.build_plane_maps(record, plane) for plane in planes],
    )


def render_examples_page(record: AuditRecord) -> str:
    """Render report-examples.html for `record`."""
    values = {"report_file": FORMAT.html_file, "marked_words": _mark_changed_words}
    return render_template("report-examples.html", record=record, **values)


def _mark_changed_words(text: str, other: str) -> list[tuple[str, bool]]:
    """Split `text` into runs of words, each with whether `other` lacks it."""
    # Matching is quadratic, and an edited file may hold texts of any length.
    words, others = (truncate_middle(item, 2 * MAX_TEXT_LENGTH).split() for item in (text, other))
    edits = SequenceMatcher(None, words, others, autojunk=False).get_opcodes()
    return [(" ".join(words[i:j]), edit != "equal") for edit, i, j, _, _ in edits if i < j]
