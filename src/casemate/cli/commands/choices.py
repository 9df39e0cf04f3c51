"""Options that select a model or a component by name, whose own options then become flags."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from casemate.cli.parser.options import STRING_LIST, Option, Settings, extract_options
from casemate.data.standardisation import Standardisation
from casemate.defenses.detectors.base import DEFAULT_FALSE_POSITIVE_RATE
from casemate.errors import CasemateError, require_count, require_number, require_seed
from casemate.models.loading.factory import DATA_PARAMETERS, get_options_source
from casemate.models.loading.user_file import is_file_spec
from casemate.registry import EntryKind, build_component, get_entry
from casemate.runtime.device import select_device
from casemate.workflows.audit.target import AuditTarget, load_audit_target

_SIGNATURE_OPTIONS = extract_options(load_audit_target)
TARGET_OPTIONS = [replace(option, positional=option.name == "run") for option in _SIGNATURE_OPTIONS]
TARGET_NAMES = [option.name for option in TARGET_OPTIONS]
DEFENSE_OPTIONS = [
    Option("purify", STRING_LIST, [], "Purifiers to apply in order, such as jpeg."),
    Option("detect", STRING_LIST, [], "Detectors that may reject an input, such as kde."),
    Option("false_alarms", float, DEFAULT_FALSE_POSITIVE_RATE, "Detectors' false-positive rate."),
    Option("fit_data", str | None, help="Data to fit defences on; by default the training split."),
]


def list_model_options(name: str) -> list[Option]:
    """List the options of the model `name`. Those that the data fills in default to None."""
    skipped = () if is_file_spec(name) else DATA_PARAMETERS
    return [
        replace(option, hint=option.hint | None if option.hint is not Any else Any, default=None)
        if option.name in DATA_PARAMETERS
        else option
        for option in extract_options(get_options_source(name), skip=skipped)
    ]


def build_option_lookup(kind: EntryKind) -> Callable[[str], list[Option]]:
    """Return a function that lists the options of a registered entry of this `kind`."""
    return lambda name: extract_options(get_entry(kind, name).factory)


DEFENSE_CHOICES = {"purify": build_option_lookup("purifier")}
DEFENSE_CHOICES["detect"] = build_option_lookup("detector")
TARGET_CHOICES = {"model": list_model_options, **DEFENSE_CHOICES}


def pop_component(settings: Settings, kind: EntryKind) -> Any:
    """Remove the `kind` choice from `settings`; return it built, or its name if unconfigured."""
    name, options = settings.pop(kind), settings.pop(f"{kind}_options", {})
    return build_component(kind, name, **options) if options else name


def pop_components(settings: Settings, option: str, kind: EntryKind) -> list[Any]:
    """Remove the list `option` from `settings`, and build each entry of `kind` that it names."""
    names = settings.pop(option)
    keys = {name: f"{name.replace('-', '_')}_options" for name in names}
    options = {name: settings.pop(key, {}) for name, key in keys.items()}
    return [build_component(kind, name, **options[name]) for name in names]


def pop_defenses(settings: Settings) -> Settings:
    """Remove `DEFENSE_OPTIONS` from `settings`, and return them with their stages built."""
    defenses = {
        "purify": pop_components(settings, "purify", "purifier"),
        "detect": pop_components(settings, "detect", "detector"),
        "fit_data": settings.pop("fit_data"),
        "false_alarms": settings.pop("false_alarms"),
    }
    require_number("false_alarms", defenses["false_alarms"], most=0.5)
    if defenses["fit_data"] is not None and not (defenses["purify"] or defenses["detect"]):
        raise CasemateError("--fit-data is for defences; give --purify or --detect too.")
    return defenses


def pop_defended_target(settings: Settings) -> AuditTarget:
    """Call `pop_audit_target`, and add the purifiers and detectors that `settings` requests."""
    defenses, target = pop_defenses(settings), pop_audit_target(settings)
    if not defenses["purify"] and not defenses["detect"]:
        return target
    if "device" in settings:  # Defences are fitted on the model's device.
        target.model.to(select_device(settings["device"]))
    overrides = {name: settings.pop(name) for name in ("mean", "std", "select")}
    return target.add_defenses(**defenses, **overrides)


def pop_audit_target(settings: Settings) -> AuditTarget:
    """Remove the model, data and threat options from `settings`, and load what they name."""
    validate_settings(settings)
    options = {name: settings.pop(name) for name in TARGET_NAMES}
    settings["select"] = options["select"]
    mean, std = settings.get("mean"), settings.get("std")
    options["standardisation"] = Standardisation.from_optional(mean, std)
    return load_audit_target(model_options=settings.pop("model_options", None), **options)


def validate_settings(settings: Settings) -> None:
    """Check common `settings` early: the workflows do so only after reading and fitting."""
    for name in ("limit", "batch_size", "epochs"):
        if settings.get(name) is not None:
            require_count(name, settings[name])
    require_seed(settings.get("seed", 0))
    select_device(settings.get("device"))
    if settings.get("out") is not None:
        out = Path(settings["out"]).expanduser().absolute()
        nearest = next(path for path in (out, *out.parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise CasemateError(f"Cannot write to {out}; give a writable directory as --out.")
