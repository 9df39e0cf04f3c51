"""`casemate export`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from casemate.cli.commands import choices
from casemate.cli.output import print_result
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import extract_options, override_help
from casemate.errors import CasemateError
from casemate.threats import L2
from casemate.workflows.export import export

EXPORT_DIRECTORY = "export"
OPTIONS = override_help(
    [
        *choices.TARGET_OPTIONS,
        *choices.DEFENSE_OPTIONS,
        *extract_options(export, skip=choices.TARGET_NAMES),
    ],
    run="A run directory. The files are checked on its test split unless other data is given.",
    threat="Sets the range of the inputs. Added stages are fitted against it.",
    out=f"A new or empty directory; by default `{EXPORT_DIRECTORY}` in the run's.",
)


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate export` with `arguments` and return the exit status."""
    settings = parse_arguments("export", arguments, OPTIONS, choices.TARGET_CHOICES)
    if not settings["out"] and settings["run"]:
        settings["out"] = Path(settings["run"]) / EXPORT_DIRECTORY
    if not settings["out"]:
        raise CasemateError("--out is missing; give a new or empty directory for the files.")
    # Stages may be fitted against the threat. Otherwise only its range matters, if it has one.
    is_threat_unused = not (settings["threat"] or settings["purify"] or settings["detect"])
    if is_threat_unused:
        settings["threat"] = L2(0)
    target = choices.pop_defended_target(settings)
    model = target.run or target.model
    if target.run and target.model is not target.run.model:
        model = replace(target.run, model=target.model)
    threat = None if is_threat_unused else target.threat
    result = export(model, data=target.examples, threat=threat, **settings)
    for line in result.summary().splitlines():
        print_result(line)
    return 0
