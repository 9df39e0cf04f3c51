"""`casemate audit` and `casemate attack` for a speech recogniser."""

from collections.abc import Sequence
from pathlib import Path

from casemate.cli.commands import choices
from casemate.cli.commands.exit_status import report_result
from casemate.cli.parser.options import Option, Settings
from casemate.errors import CasemateError
from casemate.runtime.ranks import Ranks
from casemate.workflows.audit.speech import audit_speech, is_speech_job

SUPPORTED_OPTIONS = ("model", "data", "threat", "target", "limit", "device", "bf16", "seed", "out")


def is_speech_command(settings: Settings) -> bool:
    """Return whether `settings` name a recogniser, or data with transcripts."""
    return is_speech_job(settings["model"], settings["data"])


def run_speech_audit(
    settings: Settings,
    options: Sequence[Option],
    threshold: float | None = None,
    ranks: Ranks | None = None,
) -> int:
    """Run `audit_speech` with `settings`, and return the exit status.

    Args:
        options: The command's options. Those that speech does not support must be unset.
        threshold: The value of --fail-under.
        ranks: The processes that run the command; by default only this one.
    """
    attack = choices.pop_component(settings, "attack")
    detect = choices.pop_components(settings, "detect", "detector")
    if settings["model"] is None or settings["data"] is None:
        raise CasemateError("Speech recognition needs both --model and --data; give them.")
    for option in options:
        is_set = settings.get(option.name, option.default) != option.default
        if is_set and option.name not in SUPPORTED_OPTIONS:
            raise CasemateError(f"{option.flag} does not apply to a recogniser; leave it out.")
    arguments = {
        name: settings[name] for name in SUPPORTED_OPTIONS if settings.get(name) is not None
    }
    report = audit_speech(**arguments, attack=attack, detect=detect, shard=ranks is not None)
    directory = Path(settings["out"]).expanduser() if settings["out"] else None
    return report_result(report, directory, threshold, ranks or Ranks())
