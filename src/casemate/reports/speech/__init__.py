"""The result of `audit_speech`."""

from casemate.reports.speech.file_format import FORMAT
from casemate.reports.speech.result import SpeechReport

__all__ = ["HTML_FILE", "SpeechReport"]

HTML_FILE = FORMAT.html_file
