"""`casemate predict`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from casemate.cli.commands import choices
from casemate.cli.output import print_table
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import STRING_LIST, Option, extract_options
from casemate.errors import CasemateError
from casemate.workflows.predict import predict

SKIPPED_OPTIONS = [option.name for option in choices.DEFENSE_OPTIONS]
RUN_OPTION, FILES_OPTION, *OTHER_OPTIONS = extract_options(predict, skip=SKIPPED_OPTIONS)
OPTIONS = [
    replace(RUN_OPTION, positional=True),
    replace(FILES_OPTION, hint=STRING_LIST, default=[], positional=True),
    *OTHER_OPTIONS,
    *choices.DEFENSE_OPTIONS,
    Option("json", bool, False, "Print JSON."),
]


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate predict` with `arguments` and return the exit status."""
    settings = parse_arguments("predict", arguments, OPTIONS, choices.DEFENSE_CHOICES)
    as_json = settings.pop("json")
    if not settings["files"] or not settings["run"]:
        raise CasemateError("Give a run and then files: casemate predict runs/a photo.jpg")
    defenses = choices.pop_defenses(settings)
    predictions = predict(**settings, **defenses)
    if as_json:
        print(json.dumps([asdict(prediction) for prediction in predictions], indent=2))
        return 0
    rows = [(p.file, p.label, f"{p.confidence:.3f}", ", ".join(p.refused_by)) for p in predictions]
    column_count = 4 if any(prediction.refused_by for prediction in predictions) else 3
    headings = ("file", "label", "confidence", "refused by")
    print_table(headings[:column_count], [row[:column_count] for row in rows])
    return 0
