"""The result of `compare`."""

from casemate.reports.comparison.record import Row
from casemate.reports.comparison.result import FORMAT, Comparison

__all__ = ["HTML_FILE", "Comparison", "Row"]

HTML_FILE = FORMAT.html_file
