"""Prints an audit's report, and applies --fail-under."""

from pathlib import Path

from casemate.cli.output import print_diagnostic, print_result
from casemate.cli.parser.options import Option, Settings
from casemate.errors import require_number
from casemate.evaluation.result import MAX_REJECTED_FRACTION
from casemate.reports import speech
from casemate.reports.audit.result import HTML_FILE, Report
from casemate.reports.speech import SpeechReport
from casemate.runtime.ranks import Ranks

EXIT_CHECK_FAILED = 1
FAIL_UNDER = Option(
    "fail_under",
    float | None,
    help="Exit with status 1 if robust accuracy is below this fraction (0 to 1), or is unreliable.",
)


def pop_threshold(settings: Settings) -> float | None:
    """Remove --fail-under from `settings`, and return its validated value."""
    threshold: float | None = settings.pop(FAIL_UNDER.name)
    if threshold is not None:
        require_number(FAIL_UNDER.flag, threshold, most=1)
    return threshold


def report_result(
    report: Report | SpeechReport,
    output_directory: Path | None,
    threshold: float | None,
    ranks: Ranks | None = None,
) -> int:
    """Print `report` and its path in `output_directory`; return the exit status for `threshold`."""

    def print_and_check() -> int:
        print(report.summary(), flush=True)
        if output_directory:
            html_file = HTML_FILE if isinstance(report, Report) else speech.HTML_FILE
            print_result("")
            print_result(f"Report: {output_directory / html_file}")
        if threshold is None or not (reason := _explain_failure(report, threshold)):
            return 0
        print_diagnostic(f"casemate: failed: {reason}.")
        return EXIT_CHECK_FAILED

    # torchrun stops every process once one has failed, so the others wait until all is printed.
    return (ranks or Ranks.from_environment()).run_on_main(print_and_check)


def _explain_failure(report: Report | SpeechReport, threshold: float) -> str | None:
    if not report.reliable:
        return "the result is unreliable; see its critical findings"
    detection = report.detection if isinstance(report, Report) else None
    if detection and detection.false_alarms.value > MAX_REJECTED_FRACTION:
        return "the detectors reject most clean inputs"
    if report.robust_accuracy < threshold:
        return f"robust accuracy {report.robust_accuracy:g} is below {threshold:g}"
    return None
