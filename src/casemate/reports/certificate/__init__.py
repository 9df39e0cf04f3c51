"""The result of `certify`."""

from casemate.reports.certificate.file_format import FORMAT
from casemate.reports.certificate.result import Certificate

__all__ = ["HTML_FILE", "Certificate"]

HTML_FILE = FORMAT.html_file
