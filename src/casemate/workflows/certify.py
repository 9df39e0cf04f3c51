"""`certify`: certified radii for a classifier smoothed with noise."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from casemate.data.duplicates import compute_design_effect
from casemate.data.examples import Examples
from casemate.data.imbalance import sample_unaudited
from casemate.data.labels import are_labels
from casemate.data.standardisation import convert_to_input_units
from casemate.defenses.pipeline.core import Pipeline
from casemate.defenses.purifiers.smoothing import DEFAULT_SIGMA, NoiseKind, Smooth, SmoothingNoise
from casemate.errors import CasemateError
from casemate.methods import Gaussian
from casemate.models.execution.modules import as_module
from casemate.models.inspection.provenance import get_training_fingerprints
from casemate.models.interface.outputs import Selector
from casemate.registry import list_entries
from casemate.reports.certificate import Certificate
from casemate.reports.certificate import record as stored
from casemate.reports.serialisation import get_timestamp, get_versions
from casemate.runs.run import Run
from casemate.runtime.hashing import hash_value
from casemate.runtime.output_directory import open_job_directory
from casemate.runtime.randomness import Randomness, derive_seed
from casemate.threats import L2
from casemate.verification.smoothing import checks
from casemate.verification.smoothing.bounds import Bound
from casemate.verification.smoothing.procedure import SequentialTest
from casemate.verification.smoothing.sampling import predict_by_vote, sample_votes
from casemate.verification.smoothing.vote_checkpoint import VoteCheckpoint
from casemate.workflows.audit.api import check_leakage, limit_examples
from casemate.workflows.inputs.attack_context import open_attack_context
from casemate.workflows.inputs.job_identity import identify_job
from casemate.workflows.inputs.resolution import ModelSource, resolve_model

# An attack context needs a threat. Certification uses only its range of valid inputs.
ZERO_THREAT = L2(0)


def certify(
    model: ModelSource,
    data: Any = None,
    sigma: float | None = None,
    *,
    radius: float | None = None,
    draws: int = 10_000,
    selection: int = 100,
    alpha: float = 0.001,
    bound: Bound = "smooth",
    noise: NoiseKind | None = None,
    limit: int | None = None,
    bounds: Sequence[float] | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    select: Selector | None = None,
    sample_rate: int | None = None,
    trained_on: Tensor | None = None,
    device: str | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    title: str = "",
    out: str | PathLike[str] | None = None,
) -> Certificate:
    """Certify the smoothed classifier: the model's likeliest answer under noise, not the model.

    Args:
        model: An nn.Module, a function that gives scores, a run or its directory, a trained
            model's name, or a Pipeline that begins with smooth or atop. It is left as it was.
        data: A pair (x, y), a Dataset, a DataLoader, a path or a name. A run has its test split.
        sigma: The noise's standard deviation, in input units. By default that of the stage smooth,
            or the one that the run trained with, or else 0.25.
        radius: Ask only about this radius. Examples then stop as soon as it is certified or out
            of reach, which is far quicker.
        draws: The maximum number of draws for one example's bound. More certify larger radii.
        selection: The number of earlier draws that select each example's class.
        alpha: The maximum probability of a false certificate, for each example.
        bound: smooth, which is the tightest; pixel-dp; or renyi-bound.
        noise: gaussian (the default), or laplace for L1 radii by pixel-dp.
        limit: Certify at most this many examples, drawn across the classes.
        bounds: The lowest and highest valid input value; by default the run's, or else 0 and 1.
        mean: With std, the standardisation that the model expects. It follows the noise.
        std: See mean.
        select: The key or position of the scores, if the model returns several things.
        sample_rate: The rate in Hz that the model takes recordings at.
        trained_on: Fingerprints of the model's training examples, to notice any in the data.
        device: Where to run; by default the fastest device, unless the model is on a GPU already.
        batch_size: The maximum number of noisy copies in one pass.
        seed: The same seed and batch size give the same result.
        title: A heading for the summary and the page.
        out: A directory for the certificate. The same call resumes from it; another is rejected.
    """
    started = time.perf_counter()
    io: dict[str, Any] = {"mean": mean, "std": std, "select": select, "sample_rate": sample_rate}
    resolved = resolve_model(model, data, **io)
    module = as_module(resolved.model)
    trained_on = get_training_fingerprints(module) if trained_on is None else trained_on
    base, stage = _split_smoothing(module)
    distribution = _resolve_noise(sigma, noise, stage, _get_training_sigma(resolved.run))
    model_io = resolved.model_io
    model_bounds = resolved.threat.input_bounds if resolved.threat else model_io.pixel_range
    threat = replace(ZERO_THREAT, bounds=model_bounds or ZERO_THREAT.input_bounds)
    if bounds is not None:
        threat = replace(threat, bounds=bounds)  # type: ignore[arg-type]
    examples = limit_examples(_require_labelled_tensors(resolved.examples), limit, seed)
    options: dict[str, Any] = {"device": device, "batch_size": batch_size, "bf16": False}
    options |= {"seed": seed, "model_io": model_io, "allow_move": True}
    with ExitStack() as stack:
        context = stack.enter_context(open_attack_context(base, examples, threat, **options))
        classifier, examples, sample = context.model, context.examples, context.sample
        class_count = classifier.class_count
        test = SequentialTest(distribution, bound, class_count, alpha, selection, draws, radius)
        smoothing = _record_smoothing(test, seed)
        identity, directory = identify_job(context, smoothing), None
        if out is not None:
            path, kind = Path(out).expanduser(), Certificate.get_output_kind()
            directory = stack.enter_context(open_job_directory(path, kind, identity))
        random = Randomness(derive_seed(seed, "noise"), classifier.device)
        classifier, findings = checks.ensure_independent_samples(
            classifier, sample, distribution, random
        )
        checkpoint = VoteCheckpoint(directory.checkpoints if directory else None, random)
        votes = sample_votes(classifier, examples, test, checkpoint)
        checkpoint.save()
        labels, selected = examples.targets, votes.selected
        if (rest := sample_unaudited(resolved.examples, limit, seed)) is not None:
            rest, _ = convert_to_input_units(rest, threat.input_bounds, model_io.standardisation)
            random = Randomness(derive_seed(seed, "unaudited noise"), classifier.device)
            labels = torch.cat([labels, rest.targets])
            selected = torch.cat([selected, predict_by_vote(classifier, rest, test, random)])
        leaks = [] if trained_on is None else check_leakage(examples, trained_on)
        findings = [
            *(replace(leak, cure="Certify on examples that it has never seen.") for leak in leaks),
            *findings,
            *checks.check_smoothed_recall(labels, selected, class_count, examples.classes),
            *checks.check_noise_accuracy(votes, examples.targets, distribution.sigma),
        ]
        columns = votes.selected, votes.draws, votes.hits, votes.chance, votes.radius
        record = stored.CertificateRecord(
            title=str(title),
            created=get_timestamp(),
            versions=get_versions(),
            identity=hash_value([identity[key] for key in ("model", "data", "options")]),
            smoothing=smoothing,
            input_shape=list(sample.x.shape[1:]),
            device=str(classifier.device),
            seconds=checkpoint.resumed_seconds + time.perf_counter() - started,
            findings=findings,
            examples=stored.CertifiedExamples(*(c.tolist() for c in (examples.targets, *columns))),
            redundancy=compute_design_effect(examples.compute_fingerprints()),
        )
        certificate = Certificate(record)
        if directory:
            certificate.write_job_files(directory.path)
    return certificate


def _require_labelled_tensors(examples: Examples) -> Examples:
    inputs = examples.load_inputs(torch.arange(1))
    if not isinstance(inputs, Tensor) or not are_labels(examples.targets):
        raise CasemateError("Smoothing adds noise to numbers; give tensors with class labels.")
    return examples


def _get_training_sigma(run: Run | None) -> float | None:
    """Return the sigma of the Gaussian noise that `run` was trained with, or None."""
    method = run.recipe.get("method") if run else None
    for entry in list_entries("method"):
        is_gaussian = isinstance(entry.factory, type) and issubclass(entry.factory, Gaussian)
        if is_gaussian and isinstance(method, dict) and method.get("id") == entry.id:
            return method.get("sigma")
    return None


def _split_smoothing(module: nn.Module) -> tuple[nn.Module, Smooth | None]:
    """Return `module` without its `Smooth` stage, and that stage or None."""
    if isinstance(module, Pipeline) and module.detectors:
        raise CasemateError("A certificate does not cover rejections; certify without detectors.")
    if isinstance(module, Pipeline) and module.purifiers and module.is_ready:
        first, *later = module.purifiers
        module = module.replace_purifiers([*first.as_smoothing(), *later])
    stages = [child for child in module.modules() if isinstance(child, Smooth)]
    if not stages:
        return module, None
    if not isinstance(module, Pipeline) or stages != module.purifiers[:1]:
        raise CasemateError(
            "Whatever comes before the noise changes what a radius means; give a Pipeline that has "
            "smooth once, as its first stage."
        )
    return module.replace_purifiers(module.purifiers[1:]), stages[0]


def _resolve_noise(
    sigma: float | None, kind: NoiseKind | None, stage: Smooth | None, trained_sigma: float | None
) -> SmoothingNoise:
    default = SmoothingNoise(stage.sigma, stage.noise) if stage else None
    default = default or SmoothingNoise(trained_sigma or DEFAULT_SIGMA)
    noise = SmoothingNoise(default.sigma if sigma is None else sigma, kind or default.kind)
    if stage and noise != default:
        raise CasemateError(
            f"The pipeline votes under {default.kind} noise of sigma {default.sigma:g}, and a "
            "certificate for other noise would not apply to it; leave sigma and noise out."
        )
    return noise


def _record_smoothing(procedure: SequentialTest, seed: int) -> stored.SmoothingRecord:
    return stored.SmoothingRecord(
        noise=procedure.noise.kind,
        sigma=float(procedure.noise.sigma),
        bound=procedure.bound,
        alpha=float(procedure.alpha),
        selection=int(procedure.selection),
        draws=int(procedure.draws),
        radius=None if procedure.radius is None else float(procedure.radius),
        ceiling=procedure.max_radius,
        seed=int(seed),
    )
