"""Converts an audit's analysis and results to findings."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from casemate.attacks.base import Knowledge
from casemate.data.examples import Examples
from casemate.evaluation.diagnostics.rules import SEARCH_REMEDY
from casemate.evaluation.model_analysis import ModelAnalysis
from casemate.evaluation.result import DetectionResult, ExampleResults, Finding, Severity
from casemate.evaluation.result_store import ResultStore
from casemate.evaluation.scoring import SCORING_SAMPLES
from casemate.models.stages import list_stages
from casemate.registry import get_registered_id
from casemate.threats.base import Threat
from casemate.threats.tabular.columns import ByColumn
from casemate.threats.text.word_swap import WordSwap

# Plain PGD misses a few breaks on any model.
MIN_SATURATION_EFFECT = 0.1
# The one-sided p-value below which a false-positive rate is reported.
TAIL_PROBABILITY = 0.005
MIN_STOPPED_COUNT = 5

_MASKING_REMEDY = "Do not count gradient masking as a defence: it only hinders naive attacks."
_TIMEOUT_FINDING = Finding(
    "cut-short",
    "critical",
    "The time budget ran out. Some examples were not fully attacked, and any that were not "
    "attacked at all count as broken.",
    "Audit again with a larger `budget`; with the same `out` directory it resumes.",
)
_ACCESS_DESCRIPTIONS = {
    "scores": "could query the model's scores, but had no gradients",
    "labels": "could query the model's decisions only",
    "transfer": "had access to surrogate models only",
}

MIN_WARNING_FRACTION = 0.05


def downgrade_if_all_broken(findings: list[Finding], is_all_broken: bool) -> list[Finding]:
    """Make `findings` informative if `is_all_broken`, as no stronger attack could break more."""
    return [replace(each, severity="info") if is_all_broken else each for each in findings]


def check_knowledge(knowledge: Knowledge) -> Iterator[Finding]:
    """Yield a warning if the attacker's `knowledge` is less than white-box."""
    if access := _ACCESS_DESCRIPTIONS.get(knowledge):
        message = f"The attacker {access}. A white-box attacker may be stronger."
        remedy = "Audit with white-box knowledge for the worst case."
        yield Finding("limited-attacker", "warning", message, remedy)


def list_general_findings(
    analysis: ModelAnalysis, store: ResultStore[ExampleResults]
) -> list[Finding]:
    """Return the findings of a classifier's audit, from its `analysis` and `store`."""
    config, results = analysis.config, store.collect_results()
    failures = store.diagnostics.list_findings()
    if config.uses_own_gradient and any(plan.is_own_weak for plan in analysis.plans):
        message = describe_masking(analysis)
        failures.append(Finding("masked-gradient", "critical", message, SEARCH_REMEDY))
    findings = downgrade_if_all_broken(failures, store.is_complete and not results.robust.any())
    if not store.is_complete:
        findings.append(_TIMEOUT_FINDING)
    if names := ", ".join(analysis.hidden_detectors):
        message = (
            f"The model runs a Pipeline with detectors ({names}) inside other code. The audit "
            "could neither count their rejections nor attack them."
        )
        remedy = "Audit the Pipeline itself, with any other steps as its stages or in its model."
        findings.append(Finding("hidden-detectors", "critical", message, remedy))
    if not config.uses_own_gradient:
        findings += _describe_surrogates(analysis)
    return [*findings, *_describe_outputs(analysis, results), *check_knowledge(config.knowledge)]


def list_detection_findings(detection: DetectionResult) -> Iterator[Finding]:
    """Yield findings about the false-positive rate and the strength of the `detection`."""
    from scipy.stats import betabinom

    count, rejected = len(detection.refused), float(detection.refused.sum())
    rates = f"{rejected / count:.1%} of clean inputs, with a target rate of {detection.chosen:.1%}."
    # The threshold was calibrated on a sample, so its true rate follows a beta distribution.
    ranks = detection.calibrated_on + 1
    above = max(1, math.floor(detection.chosen * ranks + 1e-9))
    expected = betabinom(count, above, max(1, ranks - above))
    recalibrate = "Fit the pipeline again, with `calibration` data like its deployment data."
    if detection.has_excess_rejections:
        message = f"The detectors reject {rates} Their metrics and ROC curves are omitted."
        yield Finding("refuses-most", "warning", message, recalibrate)
    elif expected.sf(round(rejected) - 1) < TAIL_PROBABILITY:
        message = f"The detectors reject {rates} That is more than sampling error explains."
        yield Finding("false-alarms", "warning", message, recalibrate)
    elif expected.cdf(round(rejected)) < TAIL_PROBABILITY:
        message = f"The detectors reject {rates} That is less than sampling error explains."
        yield Finding("false-alarms", "info", message, f"Scores may be tied. If not: {recalibrate}")
    stopped = float((1 - detection.evaded)[detection.fooled].sum())
    fooled = int(detection.fooled.sum())
    if stopped >= max(MIN_STOPPED_COUNT, fooled / 2) and not detection.has_excess_rejections:
        yield Finding(
            "detector-holds",
            "warning",
            f"The detectors stopped the attack on {stopped:.0f} of {fooled} examples where the "
            "classifier can be fooled. Detection within a budget implies a robust classifier at "
            "half of it (Tramèr 2022), and most published detectors fell to adaptive attacks.",
            "Compare with the best classifier at half the budget, and audit with more effort.",
        )


def _describe_surrogates(analysis: ModelAnalysis) -> Iterator[Finding]:
    """Yield findings about what masked the model's gradient, and the surrogates used."""
    plans = analysis.classifier_plans
    stages = list_stages(analysis.model.deployed)
    declared = ", ".join(get_registered_id(stage) for stage in stages if stage.gradient != "exact")
    weak_plan = next((plan for plan in plans if plan.is_own_weak), None)
    if declared:
        yield Finding(
            "stand-in-gradients",
            "warning",
            f"The gradient of {declared} is missing or misleading. The attack tried each smooth "
            "approximation (BPDA), and gradient-free searches.",
            _MASKING_REMEDY,
        )
    best = weak_plan.best.surrogate if weak_plan and weak_plan.has_agreeing_gradient else None
    if best and (best.uses_bpda or best.is_proxy):
        causes = ", ".join(analysis.obstacles) or "saturation or postprocessing"
        yield Finding(
            "bridged-gradients",
            "warning",
            f"The model's own gradient is hidden or distorted by {causes}. The attack followed "
            f"surrogate gradients (BPDA), of which the best was: {best}.",
            _MASKING_REMEDY,
        )


def describe_masking(analysis: ModelAnalysis) -> str:
    """Explain from `analysis` why an attack on the model's own gradient is too weak."""
    causes = f" ({', '.join(analysis.obstacles)})" if analysis.obstacles else ""
    has_surrogate = any(plan.has_complete_gradient for plan in analysis.plans)
    evidence = "a surrogate gradient does far better" if has_surrogate else "no surrogate has one"
    return (
        f"The attack follows a gradient that is missing or misleading in this model{causes}, and "
        f"{evidence}. Its result overstates the model's robustness."
    )


def _describe_outputs(analysis: ModelAnalysis, results: ExampleResults) -> Iterator[Finding]:
    model = analysis.model
    if model.is_stochastic:
        stages = list_stages(model.deployed)
        cause = ", ".join(get_registered_id(s) for s in stages if s.stochastic) or "The model"
        yield Finding(
            "random-model",
            "warning",
            f"{cause} is random. The attack averaged up to {model.eot_samples} draws per step "
            f"(EOT). Accuracy is that of one draw, measured on {SCORING_SAMPLES} fresh draws.",
            "An attacker who can resubmit an input does better: see the figure for ten tries.",
        )
    elif (
        analysis.is_saturated
        and results.naive is not None
        and not (model.detector_score_count or analysis.obstacles)
    ):
        missed_count = int((results.naive & ~results.robust).sum())
        if missed_count >= max(2, MIN_SATURATION_EFFECT * int(results.correct.sum())):
            yield Finding(
                "saturated-output",
                "warning",
                "The model has a saturated softmax with no gradient, which hid "
                f"{missed_count} breaks from plain PGD. The attack used differences of logits "
                "instead.",
                "Do not count large logits or distillation as a defence.",
            )


def compute_untested_mask(examples: Examples, threat: Threat, robust: Tensor) -> Tensor:
    """Return which of the `robust` `examples` no member of `threat` can change."""
    untested = robust.clone()
    for member in threat.members:
        untested &= _compute_unchangeable_mask(examples, member)
    return untested


def _compute_unchangeable_mask(examples: Examples, threat: Threat) -> Tensor:
    if isinstance(threat, WordSwap):
        texts = examples.load_inputs(torch.arange(len(examples)))
        return torch.tensor(threat.mark_unattackable(texts))
    # A budget of 0 is a deliberate measurement of clean accuracy.
    if isinstance(threat, ByColumn) and threat.factor and any(r.can_change for r in threat.rules):
        regions = (threat.around(examples.take(indices)) for indices in examples.iterate_chunks())
        return torch.cat([(region.high <= region.low).all(1).cpu() for region in regions])
    return torch.zeros(len(examples), dtype=torch.bool)


def list_untested_findings(untested: Tensor, threat: Threat) -> Iterator[Finding]:
    """Yield a finding if `threat` left any examples `untested`."""
    if not (count := int(untested.sum())):
        return
    severity: Severity = "warning" if count > MIN_WARNING_FRACTION * len(untested) else "info"
    if isinstance(threat.members[0], WordSwap):
        noun = "texts"
        cause = "no word that the attacker may replace, or are mostly words that WordNet lacks"
        remedy = "Give the threat a table of substitutes that covers them."
    else:
        noun = "rows"
        cause = "no cell that the threat can change, as each is missing or at its bounds"
        remedy = "Set the budget of columns with missing values to `any`, or widen the threat."
    yield Finding(
        "out-of-reach",
        "critical" if untested.all() else severity,
        f"{count} of the {len(untested)} {noun} are classified correctly, but have {cause}. Any "
        "model seems robust on those, so they are left out of the accuracy under attack.",
        remedy,
    )
