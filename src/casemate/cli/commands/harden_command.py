"""`casemate harden`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from casemate.cli.commands import choices
from casemate.cli.commands.exit_status import FAIL_UNDER, pop_threshold, report_result
from casemate.cli.output import print_result
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.options import Option, Settings, allow_time_units, extract_options
from casemate.data.reading import DEFAULT_DATA, detect_schema
from casemate.errors import CasemateError
from casemate.models.loading.factory import DEFAULT_MODEL
from casemate.runs.record import RunRecord
from casemate.runtime.ranks import Ranks
from casemate.threats import Threat, as_threat
from casemate.workflows.audit.api import audit
from casemate.workflows.harden.api import harden
from casemate.workflows.harden_and_audit import harden_and_audit
from casemate.workflows.inputs.defaults import (
    DEFAULT_IMAGE_THREAT,
    DEFAULT_METHOD,
    get_default_method,
    get_default_model,
    get_default_threat,
)
from casemate.workflows.inputs.resolution import is_run_path

DEMO_THREAT, DEMO_DIRECTORY = "linf:0.1", "demo"
RUNS_DIRECTORY = Path("runs")

MODEL_HELP = "A name such as cnn, timm:resnet18 or net.py:Net, or a run to start from."
THREAT_HELP = (
    f"What the attacker may do: {DEMO_THREAT} on the built-in data, and {DEFAULT_IMAGE_THREAT} on "
    "other images. Audio and text have defaults too."
)
COMMAND_OPTIONS = [
    Option("model", str, DEFAULT_MODEL, f"{MODEL_HELP} The default suits the data."),
    Option("data", str, None, "A path or a name, or else the run's data. Missing splits are made."),
    Option("threat", str | None, help=THREAT_HELP),
    Option("method", str, DEFAULT_METHOD, "Training method. The default suits data and threat."),
    Option("optimiser", str | None, help="muon by default, adamw for fine-tuning, or sgd."),
    Option("scheduler", str | None, help="linear (default), cosine, steps or constant."),
    Option("augment", str | None, help="none, crop, flip or crop-flip."),
    Option("out", str | None, help="The run directory: runs/demo, or runs/ and the data's name."),
    Option("unlabeled", str | None, help="A directory or file of extra inputs, as rst needs."),
]
AUDIT_OPTIONS = [
    replace(option, name=f"audit.{option.name}", default=option.name == "curve" or option.default)
    for option in map(allow_time_units, extract_options(audit))
    if option.name in ("effort", "limit", "budget", "curve", "distances", "batch_size")
]
# Only a custom scheduler, which the command line cannot express, has an interval.
SKIPPED_OPTIONS = ["scheduler_interval", *(option.name for option in COMMAND_OPTIONS)]
OPTIONS = [
    *COMMAND_OPTIONS,
    *map(allow_time_units, extract_options(harden, harden_and_audit, skip=SKIPPED_OPTIONS)),
    *AUDIT_OPTIONS,
    FAIL_UNDER,
]
CHOICES = {
    "model": lambda name: [] if is_run_path(name) else choices.list_model_options(name),
    "method": choices.build_option_lookup("method"),
    "addons": choices.build_option_lookup("addon"),
    **choices.DEFENSE_CHOICES,
}


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate harden` with `arguments` and return the exit status."""
    threats: list[Threat] = []

    def resolve_defaults(provided: Settings) -> Settings:
        model, data, label, threat = map(provided.__getitem__, ("model", "data", "label", "threat"))
        if is_run_path(model):
            record = RunRecord.read(Path(model).expanduser())
            threat = threat or record.threat
            if data is None and record.data is None:
                raise CasemateError(f"{model} was trained on data held in memory; give --data.")
            data, label = (record.data, label or record.label) if data is None else (data, label)
        data = DEFAULT_DATA if data is None else data
        schema = detect_schema(data, label, provided["text"])
        if threat is None:
            threat = DEMO_THREAT if data == DEFAULT_DATA else get_default_threat(schema)
        threats.append(as_threat(threat))
        method = get_default_method(threats[0], schema)
        return {"data": data, "label": label, "model": get_default_model(schema), "method": method}

    settings = parse_arguments("harden", arguments, OPTIONS, CHOICES, resolve_defaults)
    threshold, is_demo = pop_threshold(settings), settings["data"] == DEFAULT_DATA
    audit_options = {o.name.removeprefix("audit."): settings.pop(o.name) for o in AUDIT_OPTIONS}
    build_components(settings)
    model, data, threat_spec = settings["model"], settings["data"], settings.pop("threat")
    threat = threats[0] if threat_spec is None else as_threat(threat_spec)
    name = DEMO_DIRECTORY if is_demo else Path(Path(data).resolve().name.removesuffix(".gz")).stem
    output_directory = Path(settings.pop("out") or RUNS_DIRECTORY / name).expanduser()
    if Ranks.from_environment().is_main:
        print_result(f"Hardening {model} on {data} against {threat}, in {output_directory}.")
        if threat_spec is None and not (is_demo or is_run_path(model)):
            print_result(f"No --threat was given, so {threat} is assumed. {threat.describe()}")
    settings |= {"threat": threat, "out": output_directory, "audit_options": audit_options}
    report = harden_and_audit(announce=print_result, **settings)
    print_result("")
    return report_result(report, output_directory, threshold)


def build_components(settings: Settings) -> None:
    """Replace the names and options of components in `settings` with the built objects."""
    settings["method"] = choices.pop_component(settings, "method")
    settings["addons"] = list(dict.fromkeys(settings["addons"]))
    settings["addons"] = choices.pop_components(settings, "addons", "addon")
    settings["purify"] = choices.pop_components(settings, "purify", "purifier")
    settings["detect"] = choices.pop_components(settings, "detect", "detector")
