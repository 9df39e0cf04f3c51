"""`casemate audit`."""

from collections.abc import Sequence
from pathlib import Path

from casemate.cli.commands import choices, speech
from casemate.cli.commands.exit_status import FAIL_UNDER, pop_threshold, report_result
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import (
    STRING_LIST,
    Option,
    Settings,
    allow_time_units,
    extract_options,
)
from casemate.defenses import Pipeline
from casemate.engine.state_serialisation import clone_state
from casemate.errors import CasemateError
from casemate.runs.run import Run
from casemate.runtime.ranks import Ranks
from casemate.workflows.audit.api import audit
from casemate.workflows.inputs.resolution import ModelSource, open_model_source

SKIPPED_OPTIONS = ["curve", "shard", *(option.name for option in choices.TARGET_OPTIONS)]
OPTIONS = [
    *choices.TARGET_OPTIONS,
    *choices.DEFENSE_OPTIONS,
    *map(allow_time_units, extract_options(audit, skip=SKIPPED_OPTIONS)),
    Option(
        "curve",
        bool | list[float] | None,
        help="Also measure accuracy at other budgets: 0.25 to 3 times the threat's, or those "
        "listed. By default this is done for a run, unless --attack or --budget is given.",
    ),
    Option("surrogates", STRING_LIST, [], "The runs or model names for a transfer attack."),
    Option("target", str | None, help="For a speech recogniser, the phrase to force."),
    FAIL_UNDER,
]
CHOICES = {**choices.TARGET_CHOICES, "attack": choices.build_option_lookup("attack")}


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate audit` with the command-line `arguments`, and return the exit status."""
    settings = parse_arguments("audit", arguments, OPTIONS, CHOICES)
    threshold, ranks = pop_threshold(settings), Ranks.from_environment()
    with ranks.propagate_errors():
        if speech.is_speech_command(settings):
            return speech.run_speech_audit(settings, OPTIONS, threshold, ranks)
        return _run_audit(settings, threshold, ranks)


def _open_surrogate(source: str) -> ModelSource:
    """Open a run as a module, so that its weights identify it and its path does not."""
    opened = open_model_source(source)
    return opened.model if isinstance(opened, Run) else opened


def _run_audit(settings: Settings, threshold: float | None, ranks: Ranks) -> int:
    if settings.pop("target") is not None:
        raise CasemateError("--target applies only to a speech recogniser; use `casemate attack`.")
    checkpoint = settings["checkpoint"]
    settings["attack"] = choices.pop_component(settings, "attack")
    settings["surrogates"] = [_open_surrogate(source) for source in settings["surrogates"]]
    target = choices.pop_defended_target(settings)
    out, budget = settings.pop("out"), settings.pop("budget")
    if ranks.size > 1 and isinstance(target.model, Pipeline):
        # On an accelerator, fitting a stage is not deterministic across processes.
        fitted = ranks.run_on_main(lambda: clone_state(target.model.state_dict()))
        target.model.load_state_dict(fitted)
    if settings["curve"] is None:
        # The curve repeats a chosen attack at every epsilon, and would exhaust a time budget.
        settings["curve"] = bool(target.run) and settings["attack"] is None and budget is None
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory is None and target.run and target.run.folder:
        output_directory = target.get_audit_directory(target.run.folder, checkpoint, settings)
    report = target.run_audit(out=output_directory, budget=budget, **settings)
    return report_result(report, output_directory, threshold, ranks)
