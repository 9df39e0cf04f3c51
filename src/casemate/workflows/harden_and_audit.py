"""`harden_and_audit`: harden a model, audit it and a baseline, and write one report."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from casemate.data.duplicates import DuplicateDataWarning
from casemate.data.sampling import sample_stratified
from casemate.defenses import Learner, Pipeline
from casemate.defenses.pipeline.base_model import BaseModelWrapper
from casemate.engine.defaults import PROBE_SAMPLE_SIZE, compute_majority_accuracy
from casemate.errors import CasemateError, require_count, require_number
from casemate.evaluation.measurements.curve import parse_curve
from casemate.models.inspection.provenance import set_training_fingerprints
from casemate.models.loading.factory import build_model
from casemate.models.model_io import set_model_io
from casemate.models.stages import list_stages
from casemate.reports.audit.result import Report
from casemate.runs.directory import BASELINE_DIRECTORY, find_run_record
from casemate.runs.run import Run
from casemate.runtime.device import CPU, select_device
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.ranks import Ranks
from casemate.threats import Threat, as_threat
from casemate.workflows.audit.target import AuditTarget
from casemate.workflows.harden.api import harden
from casemate.workflows.harden.trainable_model import is_trained
from casemate.workflows.inputs.attack_context import open_attack_context
from casemate.workflows.inputs.resolution import open_model_source

STARTING_MODEL_NAME, STANDARD_MODEL_NAME = "Starting model", "Ordinary training"
EXPENSIVE_AUDIT_LIMIT = 200
# Options of `harden` that are passed to `audit` too.
SHARED_OPTIONS = ("device", "bf16", "seed")


def harden_and_audit(
    model: str,
    data: Any,
    threat: Threat | str,
    *,
    out: str | PathLike[str],
    baseline: bool = True,
    audit_options: Mapping[str, Any] | None = None,
    announce: Callable[[str], None] = lambda step: None,
    **options: Any,
) -> Report:
    """Harden a model, audit it and a baseline on the test split, and return the report.

    The same call resumes or reuses every step. Under torchrun, every process gets the report.

    Args:
        model: A model's name, such as cnn or timm:resnet18, or the directory of a run.
        data: The data, in any form that `harden` accepts.
        threat: What the attacker may do, such as linf:8/255.
        out: The directory for the run and its report.
        baseline: Also train the model with the standard method, for comparison. A starting model
            that is already trained for these classes is the baseline instead.
        audit_options: Options of `audit`, for both audits.
        announce: A callback that receives a description of each step as it begins.
        options: Options of `harden`.
    """
    directory, ranks = Path(out).expanduser(), Ranks.from_environment()
    announce = announce if ranks.is_main else lambda step: None
    settings = {name: options[name] for name in SHARED_OPTIONS if name in options}
    settings |= {"curve": True, **(audit_options or {})}
    _check_audit_options(settings, threat)
    with ranks.propagate_errors():
        ranks.run_on_main(lambda: _announce_stored_run(directory, announce))
        source: Any = open_model_source(model)
        run = harden(source, data, threat, out=directory, **options)
        after, before = AuditTarget.from_source(run), {}
        if (start := _find_starting_model(source, after, run, options.get("weights"))) is not None:
            before[STARTING_MODEL_NAME] = replace(after, model=start, run=None)
        elif baseline and (run.history.method != "standard" or run.pipeline):
            announce("Training the same model in the ordinary way, to compare with.")
            standard = _train_baseline(source, run, threat, directory / BASELINE_DIRECTORY, options)
            before[STANDARD_MODEL_NAME] = replace(after, model=standard.model)
        is_slow = ranks.run_on_main(lambda: is_expensive_to_audit(after, settings.get("device")))
        if settings.get("limit") is None and is_slow:
            limit = settings["limit"] = EXPENSIVE_AUDIT_LIMIT
            announce(f"A stochastic model is slow on a CPU, so {limit} examples are audited.")

        def run_audit(target: AuditTarget, label: str) -> Report:
            audit_directory = target.get_audit_directory(directory, label, settings)
            return target.run_audit(out=audit_directory, **settings)

        announce("Auditing on the test split.")
        report = run_audit(after, "after")
        settings |= {"curve": False, "distances": False}
        baselines = {name: run_audit(target, "before") for name, target in before.items()}
        report = report.including(baselines=baselines, history=run.history)
        ranks.run_on_main(lambda: report.save(directory, overwrite=not _has_other_audit(directory)))
    return report


def _has_other_audit(directory: Path) -> bool:
    """Return whether `directory` has a readable report without a training history."""
    with suppress(CasemateError):
        return Report.load(directory)._record.training is None
    return False


def _announce_stored_run(directory: Path, announce: Callable[[str], None]) -> None:
    if stored := find_run_record(directory):
        epoch = len(stored.history.epochs) + 1
        state = "has finished training" if stored.finished else f"stopped in epoch {epoch}"
        announce(f"The directory holds a run that {state}; the same options resume it.")


def is_expensive_to_audit(target: AuditTarget, device: Any) -> bool:
    """Return whether `target` has a stochastic learned stage and many examples, on a CPU."""
    is_stochastic = any(isinstance(s, Learner) and s.stochastic for s in list_stages(target.model))
    is_large = len(target.examples) > EXPENSIVE_AUDIT_LIMIT
    return is_stochastic and is_large and select_device(device) == CPU


def _train_baseline(
    model: str, run: Run, threat: Threat | str, directory: Path, options: Mapping[str, Any]
) -> Run:
    overrides: dict[str, Any] = {**options, "method": "standard", "addons": ()}
    overrides |= {"purify": (), "detect": (), "unlabeled": None, "budget": None}
    overrides["epochs"] = options.get("epochs") or len(run.history.epochs)
    # Prefix the warnings, which would otherwise seem to be about the hardened model.
    with warnings.catch_warnings(record=True) as caught:
        baseline = harden(model, run.data or run.read_splits(), threat, out=directory, **overrides)
    for warning in caught:
        if warning.category is not DuplicateDataWarning:
            message = f"{STANDARD_MODEL_NAME}: {warning.message}"
            warnings.warn(message, warning.category, stacklevel=3)
    return baseline


def _check_audit_options(settings: Mapping[str, Any], threat: Threat | str) -> None:
    parse_curve(settings["curve"], as_threat(threat))
    for name in ("limit", "batch_size"):
        if settings.get(name) is not None:
            require_count(f"The audit's {name}", settings[name])
    if settings.get("budget") is not None:
        require_number("The audit's budget", settings["budget"])


def _find_starting_model(
    source: Run | str, after: AuditTarget, run: Run, weights: str | PathLike[str] | None
) -> nn.Module | None:
    """Return the model that `run` started from, if it was already trained for these classes."""
    if isinstance(source, Run):
        return source.model
    record = run.architecture
    if isinstance(run.model, Pipeline) and run.recipe.get("purifier_only"):
        return run.model.bare
    if record is None or not is_trained(record):
        return None
    with fork_global_rng(run.seed, CPU):
        start, _ = build_model(
            record.name,
            input_shape=record.input_shape,
            classes=record.classes,
            weights=None if weights is None else Path(weights),
            options=record.options,
            is_normalised=run.model_io.external_standardisation is not None,
        )
    if run.assembly:
        start = BaseModelWrapper(start, None, run.assembly.select)
    if not run.pipeline:
        set_model_io(start, run.model_io)
    else:
        if record.input_shape != run.input_shape:
            return None
        start = Pipeline.from_config(start, replace(run.pipeline, purify=[], detect=[]))
    if weights is not None:
        if "earlier" in run.fingerprints:
            set_training_fingerprints(start, run.fingerprints["earlier"])
        return start
    # A published head may have the same number of different classes, and a user's factory may load
    # its own weights, so measure the accuracy.
    validation = run.read_splits().validation
    probe = validation.subset(sample_stratified(validation, PROBE_SAMPLE_SIZE, run.seed))
    with open_attack_context(start, probe, after.threat, seed=run.seed) as context:
        batch = context.examples.take(torch.arange(len(probe)))
        accuracy = (context.model.scores(batch).argmax(-1) == batch.targets).float().mean()
    return start if accuracy > (1 + compute_majority_accuracy(probe)) / 2 else None
