"""`casemate compare`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from casemate.cli.commands import choices, harden_command
from casemate.cli.output import print_result
from casemate.cli.parser.arguments import parse_arguments
from casemate.cli.parser.config_file import read_config
from casemate.cli.parser.options import STRING_LIST, Option, Settings, extract_options
from casemate.data.reading import DEFAULT_DATA, detect_schema
from casemate.errors import CasemateError
from casemate.reports.comparison import HTML_FILE, Comparison
from casemate.runtime.output_directory import run_in_free_directory
from casemate.workflows.compare.api import compare
from casemate.workflows.compare.candidates import RECIPE_OPTIONS, is_method
from casemate.workflows.inputs.defaults import get_default_threat

RECIPE_SUFFIXES = (".yaml", ".yml")
DEFAULT_OUTPUT = harden_command.RUNS_DIRECTORY / "comparison"
DATA_OPTIONS = ("data", "label", "text")

COMMAND_OPTIONS = [
    Option(
        "models",
        STRING_LIST,
        [],
        "Run directories, method ids, or `casemate harden --config` files. NAME=SOURCE names one.",
        positional=True,
    ),
    Option("data", str | None, help="A path or a name; by default that of the first run."),
    Option(
        "threat",
        str | None,
        help="Comma-separated threats, such as linf:8/255,l2:0.5; by default those of the runs. "
        "Recipes without a threat train against the first.",
    ),
    Option(
        "out",
        str | None,
        help="A directory for the comparison, its runs and its audits. All resume from it. By "
        f"default {DEFAULT_OUTPUT}, or with -2, -3 and so on where that holds another comparison.",
    ),
]
TRAINING_OPTIONS = [o for o in harden_command.OPTIONS if o.name in ("epochs", "budget")]
SKIPPED_OPTIONS = ["threats", *(option.name for option in COMMAND_OPTIONS)]
OPTIONS = [*COMMAND_OPTIONS, *extract_options(compare, skip=SKIPPED_OPTIONS), *TRAINING_OPTIONS]
CHOICES = {"attack": choices.build_option_lookup("attack")}


def run_command(arguments: Sequence[str]) -> int:
    """Run `casemate compare` with `arguments` and return the exit status."""
    settings = parse_arguments("compare", arguments, OPTIONS, CHOICES)
    choices.validate_settings(settings)
    settings["attack"] = choices.pop_component(settings, "attack")
    settings["training"] = {option.name: settings.pop(option.name) for option in TRAINING_OPTIONS}
    sources = _parse_model_specs(settings.pop("models"))
    models = {name: _read_recipe(s) if _is_recipe_file(s) else s for name, s in sources.items()}
    recipes = [model for model in models.values() if isinstance(model, dict)]
    for name in DATA_OPTIONS:
        values = {settings[name], *(recipe.pop(name, None) for recipe in recipes)} - {None}
        if len(values) > 1:
            raise CasemateError(f"{name} is given as {' and '.join(sorted(values))}; keep one.")
        settings[name] = next(iter(values), None)
    data, threat = settings.pop("data"), settings.pop("threat")
    if all(_is_recipe_file(source) or is_method(source) for source in sources.values()):
        data = data or DEFAULT_DATA
        if threat is None and not any("threat" in recipe for recipe in recipes):
            schema = detect_schema(data, settings["label"], settings["text"])
            is_demo = data == DEFAULT_DATA
            threat = harden_command.DEMO_THREAT if is_demo else get_default_threat(schema)
            print_result(f"No --threat was given, so {threat} is assumed.")
    out = settings.pop("out")

    def run_comparison(directory: Path) -> Comparison:
        return compare(models, data, threat, announce=print_result, out=directory, **settings)

    if out is None:
        comparison, directory = run_in_free_directory(DEFAULT_OUTPUT, run_comparison)
    else:
        comparison = run_comparison(directory := Path(out).expanduser())
    print(f"\n{comparison.summary()}\n")
    print_result(f"Comparison: {directory / HTML_FILE}")
    return 0


def _parse_model_specs(specs: Sequence[str]) -> dict[str, str]:
    """Map names to sources. An unnamed path uses its basename, or the full path on a clash."""
    if not specs:
        raise CasemateError("There is nothing to compare; give runs, methods or YAML files.")
    pairs = [_split_model_spec(text) for text in specs]
    name_counts = Counter(name for name, _ in pairs)
    named = {
        text if name_counts[name] > 1 and text == source else name: source
        for text, (name, source) in zip(specs, pairs, strict=True)
    }
    if len(named) < len(specs):
        raise CasemateError("Two models have the same name; name each as NAME=SOURCE.")
    return named


def _split_model_spec(text: str) -> tuple[str, str]:
    path = Path(text).expanduser()
    name, equals, source = text.partition("=")
    if equals and not path.exists():
        return name, source
    if ":" in text and not path.exists():
        raise CasemateError(
            f"{text!r} is not a run or a method; join threats with commas, and give an "
            "architecture as --model."
        )
    return path.stem if _is_recipe_file(text) else path.resolve().name, text


def _is_recipe_file(source: str) -> bool:
    return Path(source).suffix.lower() in RECIPE_SUFFIXES and not Path(source).is_dir()


def _read_recipe(file: str) -> Settings:
    """Return the training options that `file` sets. The comparison supplies the others."""
    options = harden_command.OPTIONS
    keys = {name.partition(".")[0] for name in read_config(Path(file).expanduser())}
    settings = parse_arguments("harden", ["--config", file], options, harden_command.CHOICES)
    harden_command.build_components(settings)
    if "model" in keys:
        keys.add("model_options")
    recipe_keys = keys & {*RECIPE_OPTIONS, *DATA_OPTIONS}
    return {name: value for name in recipe_keys if (value := settings.get(name)) is not None}
