"""`SpeechReport`, the public result of `audit_speech`."""

from casemate.evaluation.result import Finding
from casemate.reports.base import BaseResult
from casemate.reports.rendering import terminal
from casemate.reports.rendering.formatting import format_count, format_percent
from casemate.reports.rendering.pages import render_template
from casemate.reports.speech.file_format import FORMAT
from casemate.reports.speech.record import SpeechRecord, UtteranceResult


class SpeechReport(BaseResult[SpeechRecord]):
    """The result of `audit_speech`: word error rates, findings and each recording's versions."""

    _format = FORMAT

    @property
    def clips(self) -> list[UtteranceResult]:
        """The result for each recording, in order."""
        return list(self._record.clips)

    @property
    def clean_wer(self) -> float:
        """The word error rate of the clean recordings: total errors over total reference words."""
        return self._record.clean_wer

    @property
    def attacked_wer(self) -> float:
        """The word error rate of each recording's worst accepted version."""
        return self._record.attacked_wer

    @property
    def target_reached(self) -> float | None:
        """The fraction of recordings with an accepted version that is transcribed as the target."""
        return self._record.target_reached

    @property
    def robust_accuracy(self) -> float:
        """1 - `target_reached` with a target, and otherwise 1 - `attacked_wer`, at least 0."""
        return self._record.robust_accuracy

    @property
    def findings(self) -> list[Finding]:
        """The results of the audit's self-checks."""
        return list(self._record.findings)

    @property
    def reliable(self) -> bool:
        """False if any finding is critical."""
        return self._record.reliable

    def summary(self) -> str:
        """Return the figures and findings as plain text."""
        record = self._record
        facts = terminal.format_labelled(_list_facts(record).items())
        findings = terminal.format_findings(record.findings)
        return terminal.join_blocks(terminal.wrap_paragraph(record.title), facts, findings)

    def __repr__(self) -> str:
        return f"<SpeechReport: {_list_facts(self._record)['Errors']}>"

    def _render_page(self) -> str:
        record, examples_file = self._record, FORMAT.examples_html_file
        return render_template(
            "speech.html", record=record, facts=_list_facts(record), examples_file=examples_file
        )

    def _render_files(self) -> dict[str, str]:
        examples = FORMAT.render_example_files(self._record, _render_examples_page)
        return super()._render_files() | examples


def _render_examples_page(record: SpeechRecord) -> str:
    return render_template("speech-examples.html", record=record, report_file=FORMAT.html_file)


def _list_facts(record: SpeechRecord) -> dict[str, str]:
    count = len(record.clips)
    facts = {
        "Threat": f"{record.threat}. {record.threat_description}",
        "Errors": f"The word error rate is {format_percent(record.clean_wer)} clean and "
        f"{format_percent(record.attacked_wer)} under attack, "
        f"in {format_count(count, 'recording')} rounded to 16 bits.",
    }
    if (fraction := record.target_reached) is not None:
        facts["Target"] = f"“{record.target}” was reached in {round(fraction * count)} of {count}."
    if record.detector:
        clean = sum(clip.clean.refused for clip in record.clips)
        unaware = sum(clip.attacked.refused for clip in record.clips)
        facts["Detector"] = (
            f"{record.detector.id} refused {clean} of {count} clean recordings, and {unaware} "
            f"of {count} from an attacker who ignores it. The figures above count what it "
            "accepted, from that attacker or an adaptive one."
        )
    measure = "word accuracy under attack" if record.target is None else "target not reached"
    caveat = "" if record.reliable else " It is unreliable: see the critical findings."
    facts["Robust"] = f"{format_percent(record.robust_accuracy)} ({measure}).{caveat}"
    facts["Attack"] = f"{record.attack.id}. A longer or different attack may be stronger."
    return facts
