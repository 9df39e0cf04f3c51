"""`attack` and `save_examples`: adversarial inputs as tensors or as files."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor

from casemate.attacks import Attack, Goal, Misclassify, Target
from casemate.attacks.base import Knowledge
from casemate.attacks.verification import generate_adversarial_inputs
from casemate.data.batch import Batch, Inputs
from casemate.data.examples import InMemory
from casemate.data.labels import as_labels, check_labels
from casemate.errors import CasemateError
from casemate.evaluation.config import AuditConfig, GradientChoice
from casemate.evaluation.diagnostics.findings import describe_masking
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.group import audit_group, partition_examples
from casemate.evaluation.model_analysis import ModelAnalysis, analyse_model
from casemate.evaluation.result_store import GroupResult
from casemate.evaluation.runner import AuditRunner
from casemate.evaluation.scoring import compute_correct_mask
from casemate.evaluation.search.query_fallback import add_query_fallback
from casemate.models.classifier import Classifier
from casemate.models.estimators.adapter import is_estimator
from casemate.models.interface.outputs import Selector
from casemate.registry import build_component
from casemate.reports.example_files import (
    build_adversarial_frame,
    convert_adversarial_rows,
    encode_examples,
)
from casemate.runtime.files import write_text
from casemate.runtime.output_directory import OutputKind, open_job_directory
from casemate.runtime.randomness import Randomness, derive_seed, fork_global_rng
from casemate.runtime.ranks import Ranks
from casemate.runtime.rows import find_true_indices
from casemate.threats import Threat
from casemate.workflows.audit.api import limit_examples, select_attackable
from casemate.workflows.inputs.attack_context import AttackContext, open_attack_context
from casemate.workflows.inputs.defaults import get_default_attack
from casemate.workflows.inputs.job_identity import identify_job
from casemate.workflows.inputs.resolution import ModelSource, resolve_model, resolve_surrogates

INDEX_FILE = "examples.json"
ATTACK_OUTPUT = OutputKind(
    "attack",
    "attacked examples",
    (INDEX_FILE, *(f"{'[0-9]' * 6}*.{suffix}" for suffix in ("png", "wav", "npy"))),
    is_exclusive=True,
)


def attack(
    model: ModelSource,
    x: Any,
    y: Any,
    threat: Threat | str | None = None,
    *,
    attack: str | Attack | type[Attack] | None = None,
    gradient: GradientChoice = "auto",
    target: Any = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    select: Selector | None = None,
    batch_size: int | None = None,
    bf16: bool = True,
    seed: int = 0,
    **options: Any,
) -> Inputs | DataFrame:
    """Return an adversarial version of each input, or the best candidate if none is found.

    The result is in at least float32, in the units of `x` (bytes become 0 to 1). For a DataFrame
    it is a DataFrame in which only the attacked cells differ. Against a Pipeline, an input is
    adversarial only if the detectors accept it.

    Args:
        model, threat, mean, std, select, batch_size, bf16, seed: As for `audit`.
        x, y: The inputs and their labels.
        attack: An id, a class or a configured attack. `options` go to its constructor. The
            default is pgd, or for texts and tables pwws, add-only or column-search.
        gradient: "auto" for the best surrogate gradient in a short trial, or "own" for the model's.
            A RuntimeWarning reports gradient masking. With no gradient, score-based attacks run.
        target: A class, or one for each input, that the model must predict.
    """
    if len(x) == 0:
        if isinstance(x, DataFrame):
            return x.copy()
        return [] if isinstance(x, list) else torch.as_tensor(x).float()
    resolved = resolve_model(model, (x, y), threat, mean=mean, std=std, select=select)
    threat = resolved.require_threat()
    if "surrogates" in options:
        options["surrogates"] = resolve_surrogates(options["surrogates"], resolved)
    attack = get_default_attack(threat) if attack is None else attack
    search = build_component("attack", attack, **options)
    with open_attack_context(
        resolved.model,
        resolved.examples,
        threat,
        seed=seed,
        model_io=resolved.model_io,
        batch_size=batch_size,
        bf16=bf16 and not search.is_exact,
        has_explicit_attack=True,
        use_rejection=True,
    ) as context:
        classifier = context.model
        batch = context.examples.take(torch.arange(len(context.examples))).to(classifier.device)
        goal = _build_goal(classifier, batch, target)
        if classifier.detector_score_count and isinstance(goal, Target):
            # A rejection counts as predicting the label, so the label must not be the target.
            other = (batch.targets + 1) % classifier.class_count
            labels = other.where(batch.targets == goal.classes, batch.targets)
            batch = replace(batch, targets=labels)
        config = AuditConfig(search, seed=seed, gradient=gradient)
        with _open_analysis(context, config) as analysis:
            inputs = _run_attack(context, analysis, config, batch, goal)
        if not isinstance(inputs, Tensor):
            return inputs
        if batch.table is not None:
            return convert_adversarial_rows(batch, inputs)
        inputs = context.to_given_units(inputs) if context.to_given_units else inputs
        return inputs.to(x.device) if isinstance(x, Tensor) else inputs.cpu()


@dataclass(frozen=True)
class SavedExamples:
    """The number of correct examples `attacked`, and of adversarial ones saved in each format.

    Attributes:
        floats: Saved as arrays, because they are not adversarial as a PNG or WAV file.
        listed: Texts and table rows, which are stored in the index file.
        rows: For a table, the adversarial rows, with the data's dtypes.
    """

    folder: Path
    attacked: int
    images: int
    clips: int
    floats: int
    listed: int
    rows: DataFrame | None = field(default=None, compare=False, repr=False)

    def summary(self) -> str:
        forms = {
            "as PNG images": self.images,
            "as WAV files": self.clips,
            "as .npy floats, which are not adversarial once rounded": self.floats,
            f"in {INDEX_FILE}": self.listed,
        }
        saved = ", and ".join(f"{count} {form}" for form, count in forms.items() if count)
        return (
            f"Fooled the model on {sum(forms.values())} of the {self.attacked} examples that it "
            f"gets right. Saved in {self.folder}: {saved or 'nothing'}."
        )


def save_examples(
    model: ModelSource,
    data: Any,
    threat: Threat | str | None,
    out: str | PathLike[str],
    *,
    attack: str | Attack | type[Attack] | None = None,
    gradient: GradientChoice = "auto",
    target: int | None = None,
    limit: int | None = 100,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    select: Selector | None = None,
    sample_rate: int | None = None,
    device: str | None = None,
    seed: int = 0,
) -> SavedExamples:
    """Attack a data set, and save each input that fools the model.

    Args:
        model: As for `audit`: a model, a run or its directory, or a trained model's name.
        data: As for `audit`; None for a run's test split.
        threat: What the attacker may do, such as linf:8/255; None for that of a run.
        out: A new or empty directory. The same call resumes from it.
        attack: By default the audit's search, or that of `attack` if there is a target.
        gradient: The gradient of a named attack: auto (the best surrogate) or own (the model's).
        target: The number of the class that the model must predict.
        limit: Attack at most this many examples, stratified by class.
        mean: With std, the standardisation that the model expects of its inputs.
        std: See mean.
        select: The key or index of the scores, if the model returns several outputs.
        sample_rate: The sample rate in Hz that the model expects.
        device: Where to run; by default the model's device.
        seed: The same seed gives the same result.
    """
    resolved = resolve_model(
        model, data, threat, mean=mean, std=std, select=select, sample_rate=sample_rate
    )
    examples, out = resolved.examples, Path(out).expanduser()
    threat = resolved.require_threat().resolve_for_data(examples)
    attack = attack or (None if target is None else get_default_attack(threat))
    search: Attack | None = None if attack is None else build_component("attack", attack)
    has_only_scores = is_estimator(resolved.model) and search is None
    knowledge: Knowledge = "scores" if has_only_scores else "white-box"
    config = AuditConfig(search, knowledge=knowledge, seed=seed, gradient=gradient)
    examples = limit_examples(select_attackable(examples, threat), limit, seed)
    with (
        open_attack_context(
            resolved.model,
            examples,
            threat,
            seed=seed,
            model_io=resolved.model_io,
            device=device,
            bf16=search is None or not search.is_exact,
            has_explicit_attack=search is not None,
            use_rejection=True,
        ) as context,
        open_job_directory(out, ATTACK_OUTPUT, identify_job(context, [config, target])) as job,
        _open_analysis(context, config) as analysis,
    ):
        if analysis.model.is_stochastic:
            raise CasemateError("No saved input is sure to fool a random model; use `audit`.")

        def attack_group(indices: Tensor, *_: object) -> GroupResult:
            name = f"group-{int(indices[0])}"  # A group's first index is also its number.
            with fork_global_rng(derive_seed(seed, name), context.model.device):
                return _attack_group(context, analysis, config, indices, target)

        groups = partition_examples(len(context.examples), context.sample)
        runner = AuditRunner(groups, itemgetter("is_attacked", "entry"), Ranks(), job)
        is_attacked, rows = runner.run(attack_group, "Attacking")
        entries = [entry for entry in rows if entry]
        index = {"threat": str(threat), "examples": entries}
        write_text(out / INDEX_FILE, json.dumps(index, indent=1))
    forms = Counter(Path(entry.get("file", "")).suffix for entry in entries)
    images, clips, floats, listed = (forms[form] for form in (".png", ".wav", ".npy", ""))
    frame = build_adversarial_frame(context.examples, entries)
    return SavedExamples(out, int(is_attacked.sum()), images, clips, floats, listed, frame)


def _attack_group(
    context: AttackContext,
    analysis: ModelAnalysis,
    config: AuditConfig,
    indices: Tensor,
    target: int | None,
) -> GroupResult:
    """Attack the correct examples at `indices`. The index entry of an unbroken one is None."""
    classifier, threat = context.model, context.threat
    batch = context.examples.take(indices).to(classifier.device)
    is_correct = compute_correct_mask(classifier, batch)
    is_attacked = is_correct if target is None else is_correct & (batch.targets != target)
    batch = batch.select(find_true_indices(is_attacked))
    entries: dict[int, dict[str, Any]] = {}
    files: dict[str, bytes] = {}
    if len(batch):
        goal = _build_goal(classifier, batch, target)
        if config.attack:
            inputs = _run_attack(context, analysis, config, batch, goal)
        else:
            inputs = audit_group(analysis, batch, threat, config, Diagnostics()).adversarial
        entries, files = encode_examples(classifier, context.examples, batch, inputs, threat, goal)
    columns = {"is_attacked": is_attacked.cpu(), "entry": list(map(entries.get, indices.tolist()))}
    return GroupResult(columns, Diagnostics(), files=files)


def _run_attack(
    context: AttackContext, analysis: ModelAnalysis, config: AuditConfig, batch: Batch, goal: Goal
) -> Inputs:
    surrogate, search = analysis.plans[0].attack_model, add_query_fallback(config, analysis.plans)
    random = Randomness(config.seed, context.model.device)
    return generate_adversarial_inputs(search, surrogate, batch, context.threat, goal, random)


@contextmanager
def _open_analysis(context: AttackContext, config: AuditConfig) -> Iterator[ModelAnalysis]:
    """Analyse the model's gradients, and warn if they are masked."""
    arguments = context.model, context.examples, context.sample, context.threat, config
    with analyse_model(*arguments, is_audit=config.attack is None) as analysis:
        if analysis.hidden_detectors:
            raise CasemateError(
                "The model runs a Pipeline with detectors inside other code, which hides their "
                "rejections; give the Pipeline itself, or its `bare` classifier to ignore them."
            )
        is_own_weak = config.uses_own_gradient and any(plan.is_own_weak for plan in analysis.plans)
        if is_own_weak or not all(p.has_complete_gradient for p in analysis.plans):
            warnings.warn(describe_masking(analysis), RuntimeWarning, stacklevel=4)
        yield analysis


def _build_goal(model: Classifier, batch: Batch, target: Any) -> Goal:
    if target is None:
        return Misclassify(batch.targets)
    is_scalar = getattr(target, "ndim", 0) == 0 and not isinstance(target, list | tuple)
    classes = as_labels([int(target)] * len(batch) if is_scalar else target, len(batch))
    check_labels(InMemory(batch.inputs, classes), model.class_count)
    return Target(classes.to(model.device))
