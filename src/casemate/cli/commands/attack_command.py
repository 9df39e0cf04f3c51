"""`casemate attack`."""

from collections.abc import Sequence

from casemate.cli.commands import choices, speech
from casemate.cli.output import print_result
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import Option, extract_options
from casemate.data.class_names import ClassNames, encode_class_names
from casemate.errors import CasemateError
from casemate.workflows.attack import save_examples

OPTIONS = [
    *choices.TARGET_OPTIONS,
    *choices.DEFENSE_OPTIONS,
    *extract_options(save_examples, skip=["target", "device", *choices.TARGET_NAMES]),
    Option("device", str | None, help="Where to run; by default the fastest device present."),
    Option("target", str | None, help="The target class's name or index; for speech, the phrase."),
]
CHOICES = {**choices.TARGET_CHOICES, "attack": choices.build_option_lookup("attack")}


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate attack` with `arguments` and return the exit status."""
    settings = parse_arguments("attack", arguments, OPTIONS, CHOICES)
    if not settings["out"]:
        raise CasemateError("--out is missing; give a new or empty directory for the examples.")
    if speech.is_speech_command(settings):
        return speech.run_speech_audit(settings, OPTIONS)
    settings["attack"] = choices.pop_component(settings, "attack")
    target = choices.pop_defended_target(settings)
    if settings["target"] is not None:
        settings["target"] = _parse_class_index(settings["target"], target.examples.classes)
    print_result(target.save_examples(**settings).summary())
    return 0


def _parse_class_index(text: str, classes: ClassNames | None) -> int:
    try:
        return int(encode_class_names([text], classes)[0]) if classes else int(text)
    except (CasemateError, ValueError) as error:
        names = f" or a name such as {', '.join(map(repr, classes[:5]))}" if classes else ""
        raise CasemateError(f"--target must be a class index{names}, got {text!r}.") from error
