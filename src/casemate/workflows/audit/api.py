"""`audit`: measures a classifier's accuracy under attack."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from casemate.attacks import Attack, Transfer
from casemate.attacks.base import Knowledge
from casemate.data.examples import Examples
from casemate.data.imbalance import sample_unaudited
from casemate.data.sampling import sample_stratified
from casemate.data.standardisation import convert_to_input_units
from casemate.errors import CasemateError, require_count, require_number
from casemate.evaluation.audit import AuditJob, run_audit
from casemate.evaluation.config import AuditConfig, GradientChoice
from casemate.evaluation.diagnostics.immovable_columns import check_immovable_columns
from casemate.evaluation.effort import EffortName
from casemate.evaluation.measurements.curve import parse_curve
from casemate.evaluation.result import Finding, Severity
from casemate.models.estimators.adapter import is_estimator
from casemate.models.execution.modules import Model, as_module
from casemate.models.inspection.provenance import get_training_fingerprints
from casemate.models.interface.outputs import Selector
from casemate.registry import build_component
from casemate.reports.audit.result import Report
from casemate.runtime.ranks import Ranks
from casemate.runtime.rows import find_true_indices
from casemate.threats import Threat
from casemate.workflows.audit.job_directory import open_audit_directory
from casemate.workflows.audit.preprocessing_checks import check_class_order, check_normalisation
from casemate.workflows.audit.speech import is_speech_job
from casemate.workflows.inputs.attack_context import AttackContext, open_attack_context
from casemate.workflows.inputs.data_reading import SizeOption
from casemate.workflows.inputs.job_identity import identify_job
from casemate.workflows.inputs.resolution import (
    ModelSource,
    ResolvedModel,
    resolve_model,
    resolve_surrogates,
)

AUDIT_OUTPUT = Report.get_output_kind()


def audit(
    model: ModelSource,
    data: Any = None,
    threat: Threat | str | None = None,
    *,
    attack: str | Attack | type[Attack] | None = None,
    gradient: GradientChoice = "auto",
    effort: EffortName = "standard",
    knowledge: Knowledge = "white-box",
    surrogates: Sequence[ModelSource] = (),
    distances: bool = False,
    curve: bool | Sequence[float] = False,
    limit: int | None = None,
    budget: float | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    classes: Sequence[str] = (),
    size: SizeOption | None = None,
    crop: float = 1.0,
    sample_rate: int | None = None,
    label: str | None = None,
    text: str | None = None,
    select: Selector | None = None,
    weights: str | PathLike[str] | None = None,
    model_options: Mapping[str, Any] | None = None,
    trained_on: Tensor | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    bf16: bool = True,
    seed: int = 0,
    title: str = "",
    out: str | PathLike[str] | None = None,
    shard: bool = True,
) -> Report:
    """Measure how many examples stay correct under the worst input that the threat allows.

    Args:
        model: An nn.Module, a function that gives scores, a fitted scikit-learn classifier, a Run
            or its directory, or a name such as timm:resnet18. It is not modified. Against a
            Pipeline with detectors, the attacker wins only with an input that they accept.
        data: A pair (x, y), a Dataset, a DataLoader, a path or a name. Of several splits, the
            test split is used. By default a run's own.
        threat: The threat model, such as linf:8/255; by default a run's own.
        attack: Use this attack alone, such as autoattack, in place of the default search.
        gradient: For `attack`: auto (the best surrogate gradient) or own (the model's).
            autoattack always uses the model's.
        effort: The search effort: quick, standard or thorough.
        knowledge: The attacker's access: white-box, scores, labels or transfer.
        surrogates: The source models of a transfer attack.
        distances: Also find the smallest perturbation that fools the model on each example.
        curve: Also measure accuracy at other threat sizes: true for 0.25 to 3 times this one,
            or a list of sizes, such as epsilons.
        limit: Audit at most this many examples, drawn across the classes.
        budget: Stop after this many seconds. An audit that times out is not reliable.
        mean: With std, the standardisation that the model expects its inputs to have had.
            A model from `harden` or `load` carries its own.
        std: The standard deviation that goes with mean: one, or one for each channel.
        classes: The model's class names in order, where the data lacks some or sorts otherwise.
        size: The model's input size for image files: one side, or height and width.
        crop: The fraction of an image that is kept: 0.875 for Resize(256) and CenterCrop(224).
        sample_rate: The model's sample rate in Hz.
        label: The column of labels, in a file of texts or a table.
        text: The column of texts, where that is ambiguous; none to read a table.
        select: The key or index of the scores, if the model has several outputs.
        weights: The file of weights for a model given by name.
        model_options: The options of a model given by name.
        trained_on: Fingerprints of the model's training examples, to detect leakage.
            A model from `harden` or `load` brings its own.
        device: Where to run; by default the fastest device, unless the model is on a GPU already.
        batch_size: The maximum number of examples per pass. From 1,024 up, a CPU uses the static
            shapes of a GPU. It changes the result no more than another `seed` would.
        bf16: Search in bf16 where that is fast. Verdicts are always in the model's own precision.
        seed: The same seed gives the same result.
        title: A heading for the summary and the page.
        out: The output directory. An interrupted audit resumes from it.
        shard: Among several processes, divide the examples. All must then make this call, and get
            the same report. Turn it off to audit in one of them alone.
    """
    ranks = Ranks.from_environment() if shard else Ranks()
    with ranks.propagate_errors():
        if is_speech_job(model, data):
            raise CasemateError("`audit` takes a classifier; for speech use cm.audit_speech.")
        resolved = resolve_model(
            model,
            data,
            threat,
            mean=mean,
            std=std,
            select=select,
            classes=classes,
            size=size,
            crop=crop,
            sample_rate=sample_rate,
            label=label,
            text=text,
            weights=weights,
            model_options=model_options,
        )
        threat = resolved.require_threat().resolve_for_data(resolved.examples)
        if is_estimator(resolved.model) and knowledge == "white-box":
            knowledge = "scores"
        attack = _resolve_attack(attack, knowledge, resolve_surrogates(surrogates, resolved))
        config = AuditConfig(attack, effort, knowledge, distances, seed, gradient)
        curve = parse_curve(curve, threat)
        if budget is not None:
            require_number("budget", budget)
        examples = limit_examples(select_attackable(resolved.examples, threat), limit, seed)
        with (
            open_attack_context(
                resolved.model,
                examples,
                threat,
                seed=seed,
                model_io=resolved.model_io,
                device=device,
                batch_size=batch_size,
                bf16=bf16,
                has_explicit_attack=attack is not None,
                use_rejection=True,
                allow_move=True,
                allow_padding=True,
            ) as context,
            open_audit_directory(
                out, AUDIT_OUTPUT, ranks, partial(identify_job, context, config), curve=curve
            ) as directory,
        ):
            job = _build_job(resolved, context, config, limit, trained_on)
            job = replace(job, curve=curve, time_budget=budget, directory=directory, ranks=ranks)
            result = run_audit(job)
            report = Report.from_result(result, context.examples, title=title or resolved.title)
            if directory:
                report.write_job_files(directory.path, ranks)
    return report


def _build_job(
    resolved: ResolvedModel,
    context: AttackContext,
    config: AuditConfig,
    limit: int | None,
    trained_on: Tensor | None,
) -> AuditJob:
    """Build the job for `context`, with the examples and checks that need no attack."""
    examples, threat = resolved.examples, context.threat

    def convert_units(subset: Examples) -> Examples:
        standardisation = resolved.model_io.standardisation
        return convert_to_input_units(subset, threat.input_bounds, standardisation)[0]

    excluded = find_true_indices(~threat.mark_attackable(examples.targets))
    unaudited = sample_unaudited(select_attackable(examples, threat), limit, config.seed)
    if trained_on is None:
        trained_on = get_training_fingerprints(as_module(resolved.model))
    return AuditJob(
        context.model,
        context.examples,
        context.sample,
        threat,
        config,
        excluded=convert_units(examples.subset(excluded)) if len(excluded) else None,
        unaudited=None if unaudited is None else convert_units(unaudited),
        check_setup=partial(_check_setup, context, trained_on, config.seed),
        to_given_units=context.to_given_units,
    )


def _check_setup(
    context: AttackContext, trained_on: Tensor | None, seed: int, predicted: Tensor
) -> list[Finding]:
    """Return findings about data or preprocessing that makes the result misleading."""
    return [
        *check_class_order(context.examples, predicted, context.model.class_count),
        *check_normalisation(context, predicted, seed),
        *check_immovable_columns(context.model, context.examples, context.threat),
        *([] if trained_on is None else check_leakage(context.examples, trained_on)),
    ]


def select_attackable(examples: Examples, threat: Threat) -> Examples:
    """Return the `examples` that `threat` applies to."""
    is_attackable = threat.mark_attackable(examples.targets)
    if not is_attackable.any():
        raise CasemateError(
            f"{threat} applies to none of the {len(examples):,} examples; give data with examples "
            "of the class that it attacks."
        )
    return examples if is_attackable.all() else examples.subset(find_true_indices(is_attackable))


def limit_examples(examples: Examples, limit: int | None, seed: int) -> Examples:
    """Return a stratified sample of at most `limit` of `examples`, drawn with `seed`."""
    if limit is None:
        return examples
    require_count("limit", limit)
    if limit >= len(examples):
        return examples
    return examples.subset(sample_stratified(examples, limit, seed))


def _resolve_attack(
    attack: str | Attack | type[Attack] | None, knowledge: Knowledge, surrogates: Sequence[Model]
) -> Attack | None:
    if attack == "transfer" or (attack is None and knowledge == "transfer"):
        if not surrogates:
            raise CasemateError("A transfer attack needs surrogate models; give `surrogates`.")
        return Transfer(surrogates=surrogates)
    if surrogates:
        raise CasemateError("Surrogates are for a transfer attack; set knowledge to 'transfer'.")
    return None if attack is None else build_component("attack", attack)


def check_leakage(examples: Examples, trained_on: Tensor) -> list[Finding]:
    """Return a finding if any of `examples` has its fingerprint in `trained_on`."""
    leaked_count = int(torch.isin(examples.compute_fingerprints(), trained_on).sum())
    if not leaked_count:
        return []
    # Public test sets contain a few duplicates of training examples.
    severity: Severity = "critical" if leaked_count > len(examples) / 100 else "info"
    message = (
        f"{leaked_count} of the {len(examples)} examples were used to train the model or to choose "
        "its checkpoint, and models are more robust on those than on new ones."
    )
    return [Finding("trained-on", severity, message, "Audit on held-out examples.")]
