"""A classifier's audit: analyse the model, attack each group, and build the result."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.errors import CasemateError
from casemate.evaluation.attack_state import AuditTimeoutError, ProgressCallback
from casemate.evaluation.config import AuditConfig
from casemate.evaluation.diagnostics.clean_accuracy import (
    CleanPredictions,
    check_class_recall,
    check_excluded_accuracy,
    predict_clean,
)
from casemate.evaluation.diagnostics.findings import (
    compute_untested_mask,
    list_detection_findings,
    list_general_findings,
    list_untested_findings,
)
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.group import audit_group, compute_merge_count, partition_examples
from casemate.evaluation.measurements.curve import CurveOption, measure_accuracy_curve
from casemate.evaluation.measurements.landscape import measure_loss_landscape
from casemate.evaluation.measurements.roc import measure_adaptive_roc, summarise_detection
from casemate.evaluation.model_analysis import ModelAnalysis, analyse_model
from casemate.evaluation.rejecting_classifier import RejectingClassifier
from casemate.evaluation.result import (
    AuditResult,
    CurvePoint,
    DetectionResult,
    ExampleResults,
    Finding,
    RocResult,
)
from casemate.evaluation.result_store import AuditCost, GroupResult
from casemate.evaluation.runner import AuditRunner, combine_parallel_costs
from casemate.evaluation.scoring import SCORING_SAMPLES
from casemate.evaluation.sharding import measure_sharded_curve
from casemate.models.classifier import Classifier
from casemate.runtime.output_directory import OutputDirectory
from casemate.runtime.ranks import Ranks
from casemate.threats.balls import Ball
from casemate.threats.base import Threat

CURVE_TIMEOUT_FINDING = Finding(
    "curve-cut-short",
    "warning",
    "The time budget ran out after the audit, so `curve` was not measured.",
    "Audit again with a larger `budget`.",
)


@dataclass(frozen=True)
class AuditJob:
    """The inputs of `run_audit`.

    Attributes:
        sample: A few of `examples`, on the model's device.
        excluded: The examples that the threat does not apply to.
        unaudited: Extra examples for measuring each class's clean recall. They are not attacked.
        curve: The other budgets to measure accuracy at, from `parse_curve`.
        time_budget: In seconds.
        directory, ranks: As in `AuditRunner`.
        check_setup: Returns additional findings, given the clean predictions.
        to_given_units: As in `AuditResult`.
    """

    model: Classifier
    examples: Examples
    sample: Batch
    threat: Threat
    config: AuditConfig
    excluded: Examples | None = None
    unaudited: Examples | None = None
    curve: CurveOption = False
    time_budget: float | None = None
    directory: OutputDirectory | None = None
    ranks: Ranks = field(default_factory=Ranks)
    check_setup: Callable[[Tensor], list[Finding]] = lambda predicted: []
    to_given_units: Callable[[Tensor], Tensor] | None = None


def run_audit(job: AuditJob) -> AuditResult:
    """Analyse the model of `job`, attack its examples, and run the side measurements."""
    start_time = time.perf_counter()
    with analyse_model(job.model, job.examples, job.sample, job.threat, job.config) as analysis:
        if job.config.distances:
            _validate_distances(analysis.model, job.sample, job.threat)
        audit = _ClassifierAudit(job, analysis, start_time)
        return audit.build_result(audit.attack_groups())


class _ClassifierAudit:
    def __init__(self, job: AuditJob, analysis: ModelAnalysis, start_time: float) -> None:
        self.job, self.analysis, self.model = job, analysis, analysis.model
        self.start_time = start_time
        groups = partition_examples(len(job.examples), job.sample)
        deadline = math.inf if job.time_budget is None else start_time + job.time_budget
        parse_columns = ExampleResults.from_columns
        # A time budget should end with some groups finished, and not with all of them begun.
        can_merge = self.model.chunker.has_static_shapes and job.time_budget is None
        merge_count = job.ranks.broadcast_object(
            0, compute_merge_count(job.sample) if can_merge else 1
        )
        self.runner = AuditRunner(
            groups, parse_columns, job.ranks, job.directory, deadline, merge_count
        )

    def attack_groups(self) -> ExampleResults:
        job, model, runner = self.job, self.model, self.runner
        gradient_count = job.config.effort.estimate_gradient_count()
        example_cost = gradient_count * model.eot_samples * len(job.threat.members)
        title = f"Auditing (about {example_cost * len(job.examples):,} passes)"
        runner.store.allocate_inputs(job.sample)
        return runner.run(self._attack_group, title, lambda: model.passes.forward / example_cost)

    def _attack_group(
        self, indices: Tensor, diagnostics: Diagnostics, on_progress: ProgressCallback
    ) -> GroupResult:
        job, batch = self.job, self.analysis.load_batch(indices)
        return audit_group(self.analysis, batch, job.threat, job.config, diagnostics, on_progress)

    def build_result(self, results: ExampleResults) -> AuditResult:
        job, model, ranks, store = self.job, self.model, self.job.ranks, self.runner.store
        untested = compute_untested_mask(job.examples, job.threat, results.robust)
        curve = self._measure_curve(results, untested) if store.is_complete and job.curve else []
        detection = self._measure_detection(results)
        local_cost = AuditCost.from_counters(model.passes) - AuditCost(self.start_time)
        cost = combine_parallel_costs(ranks.gather(local_cost)) + self.runner.resumed_cost
        excluded = ranks.run_on_main(
            lambda: predict_clean(model, job.excluded) if job.excluded else None
        )
        findings = ranks.run_on_main(partial(self._list_findings, results, detection, excluded))
        findings += list_untested_findings(untested, job.threat)
        if curve is None:
            findings.append(CURVE_TIMEOUT_FINDING)
        landscape = None
        if store.is_complete and job.config.knowledge == "white-box":
            arguments = self.analysis, results, cost.forward + cost.backward
            landscape = ranks.run_on_main(partial(measure_loss_landscape, *arguments))
        device, precision = ranks.broadcast_object(0, (str(model.device), str(model.fast_path)))
        return AuditResult(
            threat=job.threat,
            labels=job.examples.targets,
            predicted=results.predicted,
            correct=results.correct,
            attacked_prediction=results.attacked_prediction,
            robust=results.robust,
            adversarial=store.columns["adversarial"],
            classes=model.class_count,
            attack=job.config.attack.name if job.config.attack else "search",
            effort=job.config.effort_name,
            knowledge=job.config.knowledge,
            seed=job.config.seed,
            device=device,
            precision=precision,
            seconds=cost.seconds,
            forward_passes=cost.forward,
            backward_passes=cost.backward,
            findings=findings,
            stages=list(store.stages.values()),
            curve=curve or [],
            distances=results.distances,
            naive=results.naive,
            draws=SCORING_SAMPLES if model.is_stochastic else None,
            clean_hits=results.clean_hits,
            attacked_hits=results.attacked_hits,
            detection=detection,
            landscape=landscape,
            left_out=len(excluded.correct) if excluded else 0,
            left_out_correct=int(excluded.correct.sum()) if excluded else 0,
            untested=untested if untested.any() else None,
            to_given_units=job.to_given_units,
        )

    def _measure_curve(self, results: ExampleResults, untested: Tensor) -> list[CurvePoint] | None:
        """Return accuracy against epsilon, or None if the time budget runs out."""
        job, runner = self.job, self.runner
        arguments = self.analysis, job.curve, results, runner.check_deadline
        groups = runner.groups if isinstance(job.curve, tuple) else runner.groups[:1]
        groups = [indices[~untested[indices]] for indices in groups]
        with runner.show_progress("Accuracy against the budget"):
            measure = partial(measure_accuracy_curve, *arguments)
            return measure_sharded_curve(job.ranks, groups, measure)

    def _measure_detection(self, results: ExampleResults) -> DetectionResult | None:
        if not isinstance(self.model, RejectingClassifier):
            return None
        job, runner = self.job, self.runner
        detection = summarise_detection(self.model, results)

        def measure_roc() -> RocResult | None:
            arguments = self.analysis, runner.groups[0], results, runner.check_deadline
            with runner.show_progress("Attacking at other thresholds"), suppress(AuditTimeoutError):
                return measure_adaptive_roc(*arguments)
            return None

        if detection.unaware and runner.store.is_complete:
            return replace(detection, adaptive=job.ranks.run_on_main(measure_roc))
        return detection

    def _list_findings(
        self,
        results: ExampleResults,
        detection: DetectionResult | None,
        excluded: CleanPredictions | None,
    ) -> list[Finding]:
        job = self.job
        audited = CleanPredictions(job.examples.targets, results.predicted, results.correct)
        unaudited = predict_clean(self.model, job.unaudited) if job.unaudited else None
        predictions = list(filter(None, (audited, excluded, unaudited)))
        return [
            *list_general_findings(self.analysis, self.runner.store),
            *check_class_recall(predictions, self.model.class_count, job.examples.classes),
            *(check_excluded_accuracy(excluded) if excluded else ()),
            *(list_detection_findings(detection) if detection else ()),
            *job.check_setup(results.predicted),
        ]


def _validate_distances(model: Classifier, sample: Batch, threat: Threat) -> None:
    if len(threat.members) > 1 or not isinstance(threat.around(sample), Ball):
        raise CasemateError(f"`distances` needs a threat of one norm, got {threat}; leave it out.")
    if model.is_stochastic:
        raise CasemateError("A random model has no minimal distances; leave out `distances`.")
