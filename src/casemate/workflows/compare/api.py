"""`compare`: several models against several threats, on the same examples."""

import hashlib
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from casemate.attacks import Attack
from casemate.data.examples import Examples
from casemate.data.sampling import sample_stratified
from casemate.defenses import Pipeline
from casemate.errors import CasemateError, require_count, require_seed
from casemate.evaluation.config import AuditConfig
from casemate.evaluation.effort import EffortName
from casemate.models.estimators.adapter import is_estimator
from casemate.models.inspection.identity import identify_model
from casemate.models.stages import list_stages
from casemate.registry import build_component, get_registered_id
from casemate.reports.audit.record import AuditRecord
from casemate.reports.audit.text import describe_input_size
from casemate.reports.comparison import Comparison
from casemate.reports.comparison.record import Row, validate_names
from casemate.reports.display_names import format_title, get_display_name
from casemate.reports.rendering.formatting import describe_duplicates, format_count
from casemate.runs.run import Run
from casemate.runtime import output_directory as output
from casemate.runtime.device import select_device
from casemate.runtime.hashing import hash_value
from casemate.runtime.ranks import Ranks
from casemate.runtime.rows import find_true_indices
from casemate.threats import Threat, as_threat
from casemate.workflows.audit.api import select_attackable
from casemate.workflows.audit.target import AuditTarget
from casemate.workflows.compare.candidates import (
    Candidate,
    CandidateSet,
    ComparisonData,
    TrainedCandidate,
    annotate_errors,
    build_audit_target,
)
from casemate.workflows.harden_and_audit import EXPENSIVE_AUDIT_LIMIT, is_expensive_to_audit
from casemate.workflows.inputs.attack_context import AttackContext, open_attack_context
from casemate.workflows.inputs.job_identity import hash_examples

ThreatChoices = Threat | str | Sequence[Threat | str] | Mapping[str, Threat | str]

TIMING_BATCH_SIZE = 64
TIMING_SECONDS = 1.0
MAX_TIMING_PASSES = 50


def compare(
    models: Mapping[str, Candidate],
    data: Any = None,
    threats: ThreatChoices | None = None,
    *,
    label: str | None = None,
    text: str | None = None,
    sample_rate: int | None = None,
    model: nn.Module | str | None = None,
    training: Mapping[str, Any] | None = None,
    attack: str | Attack | type[Attack] | None = None,
    effort: EffortName = "standard",
    limit: int | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    bf16: bool = True,
    seed: int = 0,
    title: str = "",
    out: str | PathLike[str] | None = None,
    announce: Callable[[str], None] = lambda step: None,
) -> Comparison:
    """Audit several models against several threats on the same examples, and time them.

    Args:
        models: By name: a model, a Run or its directory, a trained model's name such as
            timm:resnet18, or a recipe to train: a method's id or a dict of options of `harden`.
        data: A pair (x, y), a Dataset, a DataLoader, a path or a name; by default that of the
            first run. Of splits, the test one. With recipes, missing splits are made.
        threats: A list of threats, or a dict of them by name; by default those of the runs.
        label: The column of labels, in a file of texts or a table.
        text: The column of texts, where that is ambiguous; none to read a table.
        sample_rate: The rate in Hz that the models take recordings at.
        model: What recipes start from, by default to suit the data; and the class of any run
            of your own class.
        training: Options of `harden` that all recipes share. Unless told otherwise, they train
            against the first threat.
        attack: Use this attack alone, such as autoattack, in place of Casemate's search.
        effort: How much to spend on each audit: quick, standard or thorough.
        limit: Use at most this many examples, drawn across the classes. By default all, or
            200 where a model has a random purifier to attack on a CPU.
        device: Where to run; by default the fastest device present.
        batch_size: The maximum number of examples in one pass of an audit.
        bf16: Train and search in bf16 where that is fast.
        seed: Decides the splits, the examples, the attacks and, by default, the training.
        title: A heading for the page; by default the name of the data.
        out: A directory for the comparison, its runs and its audits. All resume from it. One that
            holds a comparison is rejected, unless this call repeats it or adds to it.
        announce: Called with a description of each step as it begins.
    """
    require_seed(seed)
    if Ranks.from_environment().size > 1:
        raise CasemateError("A comparison runs in one process; train with torchrun beforehand.")
    # Validate every option before any training.
    component = None if attack is None else build_component("attack", attack)
    component = AuditConfig(component, effort).attack
    if batch_size is not None:
        require_count("batch_size", batch_size)
    shared = {"device": str(select_device(device)), "bf16": bf16, "seed": seed}
    candidates = CandidateSet.from_models(models, model, shared | dict(training or {}))
    named_threats = _parse_threats(candidates.threats if threats is None else threats)
    validate_names(candidates.names, [name for name, _ in named_threats])
    columns, first = dict(named_threats), named_threats[0][1]
    source = candidates.read_data(data, seed, sample_rate, label=label, text=text)
    examples = _select_examples(source.test, list(columns.values()), limit, seed)
    output_directory = None if out is None else Path(out).expanduser()
    options = {**shared, "attack": component, "effort": effort, "batch_size": batch_size}

    for name, candidate in candidates.trained.items():
        with annotate_errors(name):
            build_audit_target(candidate, examples, first)
    job = _ComparisonJob(candidates, source, examples, columns, limit, options, announce)
    origin = next(iter(candidates.runs.values())).data if data is None else data
    data_name = get_display_name(origin) if isinstance(origin, str | PathLike) else ""
    if output_directory is None:
        return job.run_comparison(None, title, data_name)
    with output.open_output_directory(output_directory, Comparison.get_output_kind()) as directory:
        identity = job.compute_identity()
        _require_extension(directory, identity)
        comparison = job.run_comparison(output_directory, title, data_name)
        # Runs and audits store their own identities, so this one is written only at the end.
        directory.write_identity(identity)
        comparison.write_job_files(output_directory)
    return comparison


@dataclass
class _ComparisonJob:
    """One call of `compare`. `options` go to every audit, and `columns` has the threats by name."""

    candidates: CandidateSet
    data: ComparisonData
    examples: Examples
    columns: dict[str, Threat]
    limit: int | None
    options: dict[str, Any]
    announce: Callable[[str], None]

    @property
    def first_threat(self) -> Threat:
        return next(iter(self.columns.values()))

    def compute_identity(self) -> output.Identity:
        options = [self.limit, *(self.options[name] for name in ("attack", "effort", "seed"))]
        identity: output.Identity = {
            "data": hash_examples(self.data.test),
            "options": hash_value(options),
            **{f"threat {name!r}": hash_value(threat) for name, threat in self.columns.items()},
        }
        for name, recipe in self.candidates.recipes.items():
            identity[f"model {name!r}"] = hash_value(recipe | {"device": None, "workers": None})
        for name, candidate in self.candidates.trained.items():
            with annotate_errors(name):
                target = self._build_target(candidate)
                with _open_context(target, self.options["device"]) as context:
                    model = identify_model(context.model, context.sample)
            identity[f"model {name!r}"] = model.pop("model")
            identity |= {f"{key}, of {name!r}": value for key, value in model.items()}
        return identity

    def run_comparison(self, out: Path | None, title: str, data_name: str) -> Comparison:
        names = self.candidates.names
        directories = {name: out and out / "models" / _make_directory_name(name) for name in names}
        for name in self.candidates.recipes:
            self.announce(f"Training {name}.")
            run_directory = (parent := directories[name]) and parent / "run"
            with annotate_errors(name):
                self.candidates.train_recipe(name, self.data, self.first_threat, run_directory)
        self._limit_expensive_audits()
        audits = {name: self._audit_model(name, directories[name]) for name in names}
        # Timed last and together, so that a resumed comparison has all its times from one machine.
        self.announce("Timing inference.")
        rows = [self._build_row(name, audits[name]) for name in names]
        threats = {name: threat.describe() for name, threat in self.columns.items()}
        facts = self._list_facts(next(iter(audits[names[0]].values())), data_name)
        return Comparison.of(rows, title=title or data_name, threats=threats, facts=facts)

    def _build_target(self, candidate: TrainedCandidate) -> AuditTarget:
        return build_audit_target(candidate, self.examples, self.first_threat)

    def _limit_expensive_audits(self) -> None:
        networks = (model for model in self.candidates.trained.values() if not is_estimator(model))
        targets, device = map(self._build_target, networks), self.options["device"]
        if self.limit is None and any(is_expensive_to_audit(t, device) for t in targets):
            limit, threats = EXPENSIVE_AUDIT_LIMIT, list(self.columns.values())
            self.announce(f"A stochastic model is slow on a CPU, so {limit} examples are audited.")
            self.examples = _select_examples(self.data.test, threats, limit, self.options["seed"])

    def _audit_model(self, name: str, directory: Path | None) -> dict[str, AuditRecord]:
        records, settings = {}, self.options | {"batch_size": None}
        for column, threat in self.columns.items():
            self.announce(f"Auditing {name} against {column}.")
            with annotate_errors(name):
                target = build_audit_target(self.candidates.trained[name], self.examples, threat)
                label = _make_directory_name(column)
                out = directory and target.get_audit_directory(directory, label, settings)
                records[column] = target.run_audit(out=out, **self.options)._record
        return records

    def _build_row(self, name: str, audits: Mapping[str, AuditRecord]) -> Row:
        candidate = self.candidates.trained[name]
        seconds = measure_inference_seconds(self._build_target(candidate), self.options["device"])
        training = _describe_training(candidate) if isinstance(candidate, Run) else {}
        return Row.from_audits(name, audits, inference_seconds=seconds, **training)

    def _list_facts(self, audit: AuditRecord, data_name: str) -> dict[str, str]:
        attack, effort, seed, device = map(self.options.get, ("attack", "effort", "seed", "device"))
        attack_id = None if attack is None else get_registered_id(attack)
        search = f"The {attack_id} attack alone" if attack_id else "Casemate's search"
        total = format_count(len(self.data.test), "test example")
        return {
            "Data": f"{audit.clean.total:,} of the {total}{data_name and ' in '}{data_name}, the "
            f"same for every model. {describe_duplicates(audit.clean)}",
            "Inputs": describe_input_size(audit),
            "Audits": f"{search}, white-box, at {effort} effort, with seed {seed}.",
            "Times": "Inference is the fastest pass over "
            f"{min(TIMING_BATCH_SIZE, len(self.examples))} examples on {device}, after a warm-up. "
            "Training is as each run recorded it.",
        }


def _require_extension(directory: output.OutputDirectory, identity: output.Identity) -> None:
    """Raise unless `identity` repeats the one in `directory`, or adds models or threats to it."""
    stored = directory.read_identity() or {}
    shared = {key: value for key, value in identity.items() if key in stored}
    if differences := output.list_differences(stored, shared):
        raise directory.build_conflict_error(differences[0])
    for key in stored:
        if key not in identity and not key.startswith(output.FUNCTION_PREFIX):
            raise output.OutputConflictError(
                f"{directory.path} holds a comparison with the {key}, which this one lacks; add "
                "it, or choose another output directory."
            )


def _open_context(
    target: AuditTarget, device: Any, **options: Any
) -> AbstractContextManager[AttackContext]:
    options |= {"device": device, "bf16": False}
    return open_attack_context(target.model, target.examples, target.threat, seed=0, **options)


def measure_inference_seconds(target: AuditTarget, device: Any = None) -> float:
    """Time `target` per example on `device`, as deployed: in its precision, with any detectors.

    The fastest pass is used, as other load on the machine can only slow a pass down.
    """
    count = min(TIMING_BATCH_SIZE, len(target.examples))
    with _open_context(target, device, batch_size=count) as context:
        classifier, batch = context.model, context.examples.spread(count).to(context.model.device)
        deployed = classifier.deployed

        def time_pass() -> float:
            start = time.perf_counter()
            if isinstance(deployed, Pipeline) and deployed.detectors:
                outputs = deployed.predict(batch.inputs, batch.lengths).labels
            else:
                outputs = classifier.scores(batch)
            outputs.cpu()  # Waits for the device.
            return time.perf_counter() - start

        time_pass()
        durations = [time_pass()]
        while sum(durations) < TIMING_SECONDS and len(durations) < MAX_TIMING_PASSES:
            durations.append(time_pass())
    return min(durations) / count


def _select_examples(
    test: Examples, threats: Sequence[Threat], limit: int | None, seed: int
) -> Examples:
    """Select the examples that every threat attacks, so columns are paired, or that none does."""
    resolved = [threat.resolve_for_data(test) for threat in threats]
    for threat in resolved:
        select_attackable(test, threat)
    is_attackable = torch.stack([threat.mark_attackable(test.targets) for threat in resolved])
    indices = find_true_indices(is_attackable.all(0))
    if limit is not None:
        require_count("limit", limit)
        indices = indices[sample_stratified(test.subset(indices), limit, seed)]
    return test.subset(torch.cat([indices, find_true_indices(~is_attackable.any(0))]))


def _describe_training(run: Run) -> dict[str, Any]:
    """Return the `recipe` and `training_seconds` fields of the row for `run`."""
    history = run.history
    model = format_title(run.architecture.name, None) if run.architecture else "A model"
    stages = ", ".join(map(get_registered_id, list_stages(run.model)))
    against = f" against {run.threat}" if run.threat and history.method != "standard" else ""
    recipe = (
        f"{model}{stages and ' with '}{stages}, trained by "
        f"{' + '.join([history.method, *history.addons])} for "
        f"{format_count(len(history.epochs), 'epoch')} on "
        f"{format_count(history.examples, 'example')}{against}."
    )
    return {"recipe": recipe, "training_seconds": sum(e.seconds for e in history.epochs)}


def _parse_threats(threats: ThreatChoices) -> list[tuple[str, Threat]]:
    """Name each threat. A lone union becomes a column per member; in a list it is one column."""
    if isinstance(threats, Mapping):
        return [(str(name), as_threat(threat)) for name, threat in threats.items()]
    listed = threats if isinstance(threats, list | tuple) else as_threat(threats).members  # type: ignore[arg-type]
    return [(str(threat), threat) for threat in map(as_threat, listed)]


def _make_directory_name(name: str) -> str:
    """Return a directory name that is valid on any file system and unique to `name`."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:6]
    return "-".join([*re.findall("[a-z0-9]+", name[:40].lower()), digest])
