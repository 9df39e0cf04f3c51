"""`casemate certify`."""

from collections.abc import Sequence
from pathlib import Path

from casemate.cli.commands import choices
from casemate.cli.commands.exit_status import EXIT_CHECK_FAILED, FAIL_UNDER, pop_threshold
from casemate.cli.output import print_diagnostic, print_result
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import extract_options, override_help
from casemate.errors import CasemateError
from casemate.reports.certificate import HTML_FILE
from casemate.reports.display_names import get_display_name
from casemate.runtime.device import select_device
from casemate.workflows.certify import ZERO_THREAT, certify

OPTIONS = override_help(
    [
        *(option for option in choices.TARGET_OPTIONS if option.name != "threat"),
        *extract_options(certify, skip=choices.TARGET_NAMES),
        FAIL_UNDER,
    ],
    run="A run directory. Its test split and sigma are used unless others are given.",
    fail_under="Exit with status 1 if the accuracy certified at --radius is below this fraction "
    "(0 to 1), or is unreliable.",
)
CHOICES = {"model": choices.list_model_options}


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate certify` with `arguments` and return the exit status."""
    settings = parse_arguments("certify", arguments, OPTIONS, CHOICES)
    threshold = pop_threshold(settings)
    if threshold is not None and settings["radius"] is None:
        raise CasemateError("--fail-under applies to one radius; give --radius too.")
    source, label = settings["run"] or settings["model"], f"certificate-{settings['checkpoint']}"
    settings["threat"] = ZERO_THREAT
    target, out = choices.pop_audit_target(settings), settings.pop("out")
    settings["title"] = settings["title"] or get_display_name(source)
    settings["device"] = str(select_device(settings["device"]))
    if out is None and target.run and target.run.folder:
        out = target.get_audit_directory(target.run.folder, label, settings)
    certificate = certify(target.run or target.model, target.examples, out=out, **settings)
    print(certificate.summary())
    if out is not None:
        print_result("")
        print_result(f"Certificate: {Path(out).expanduser() / HTML_FILE}")
    if threshold is None:
        return 0
    accuracy = certificate.certified_accuracy()
    if certificate.reliable and accuracy >= threshold:
        return 0
    reason = f"certified accuracy {accuracy:g} is below {threshold:g}"
    reason = reason if certificate.reliable else "the result is unreliable"
    print_diagnostic(f"casemate: failed: {reason}.")
    return EXIT_CHECK_FAILED
