"""The attack on one group of a classifier's examples, which share one search budget."""

from dataclasses import replace

import torch
from torch import Tensor

from casemate.attacks.problem import Problem
from casemate.attacks.verification import select_inputs
from casemate.data.batch import Batch
from casemate.evaluation.attack_state import (
    AttackState,
    AuditTimeoutError,
    ProgressCallback,
    create_state,
)
from casemate.evaluation.config import AuditConfig
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.measurements.distances import measure_minimal_distances
from casemate.evaluation.model_analysis import ModelAnalysis
from casemate.evaluation.result import MAX_REJECTED_FRACTION, AttackStageStats
from casemate.evaluation.result_store import AuditCost, Columns, GroupResult
from casemate.evaluation.scoring import sample_decisions, score_classifier, score_pipeline
from casemate.evaluation.search.detector_evasion import run_adaptive_attacks
from casemate.evaluation.search.naive_baseline import needs_naive_baseline, run_naive_baseline
from casemate.models.inspection.consistency import count_batch_dependent
from casemate.runtime.device import move_to_device
from casemate.runtime.randomness import Randomness, derive_seed, fork_global_rng
from casemate.threats.base import Threat

BATCH_DEPENDENCE_SAMPLE_SIZE = 8
MAX_GROUP_SIZE = 1000
MAX_GROUP_VALUES = 2**24
MAX_MERGED_GROUPS = 10
MAX_MERGED_VALUES = 2**25


class _WorstCase:
    """Each example's worst input over the members of a union.

    A random model's inputs are compared on the selection draws, so that the score stays unbiased.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.error_rate = torch.zeros(len(batch), device="cpu")
        self._margin = torch.full_like(self.error_rate, -torch.inf)

    def merge(self, state: AttackState) -> None:
        is_tied = state.error_rate == self.error_rate
        is_worse = torch.where(
            is_tied, state.best_margin > self._margin, state.error_rate > self.error_rate
        )
        inputs = state.problem.region.render(state.best_point).inputs
        mask = move_to_device(is_worse, self.batch.device)
        self.batch = self.batch.with_inputs(select_inputs(mask, inputs, self.batch.inputs))
        self.error_rate = state.error_rate.where(is_worse, self.error_rate)
        self._margin = state.best_margin.where(is_worse, self._margin)


def partition_examples(example_count: int, sample: Batch) -> list[Tensor]:
    """Return groups of every k-th index, which are representative even if the data is sorted.

    They depend only on `example_count` and the shape of `sample`, not on batch size or device.
    """
    size = _compute_group_size(sample)
    stride = -(-example_count // size)
    return [torch.arange(first, example_count, stride) for first in range(stride)]


def compute_merge_count(sample: Batch) -> int:
    """Return how many groups of examples like `sample` fit in one search on an accelerator."""
    if not isinstance(sample.inputs, Tensor):
        return 1
    group_values = _compute_group_size(sample) * sample.x[0].numel()
    return max(1, min(MAX_MERGED_GROUPS, MAX_MERGED_VALUES // group_values))


def _compute_group_size(sample: Batch) -> int:
    value_count = sample.x[0].numel() if isinstance(sample.inputs, Tensor) else 1
    return max(1, min(MAX_GROUP_SIZE, MAX_GROUP_VALUES // value_count))


def audit_group(
    analysis: ModelAnalysis,
    batch: Batch,
    threat: Threat,
    config: AuditConfig,
    diagnostics: Diagnostics | None = None,
    on_progress: ProgressCallback = lambda: None,
) -> GroupResult:
    """Attack `batch` under each member of `threat`, and score the worst inputs found.

    Without `diagnostics`, this is a side measurement, with no checks and no naive baseline.
    """
    model, task = analysis.model, config.task
    initial_cost = AuditCost.from_counters(model.passes)
    seed = derive_seed(config.seed, "cohort", int(batch.index[0]))
    goal, random = task.build_goal(batch), Randomness(seed, model.device)
    scoring_seed = derive_seed(seed, "scoring")
    clean = sample_decisions(model, task, batch, scoring_seed, is_clean=True)
    if diagnostics and diagnostics.includes_model_checks and not model.is_stochastic:
        sample = batch.select(slice(0, BATCH_DEPENDENCE_SAMPLE_SIZE))
        dependent_count = count_batch_dependent(analysis.classifier_plans[0].best, sample)
        diagnostics.record_count("batch-dependence", dependent_count, len(sample))
    # The scoring draws of a stochastic model must not decide what is attacked.
    is_included = ~clean.is_evasive[0] | model.is_stochastic
    is_conceded = torch.zeros_like(is_included)
    is_rejected = clean.is_rejected[0] & (not model.is_stochastic)
    if diagnostics and is_rejected.float().mean() > MAX_REJECTED_FRACTION:
        # These count as broken anyway, and the detection figures are omitted in this case.
        is_conceded = is_rejected

    worst, unaware = _WorstCase(batch), _WorstCase(batch)
    stages: list[AttackStageStats] = []
    is_complete, distances, naive = True, None, None
    with fork_global_rng(seed, model.device):
        for member, plan in zip(threat.members, analysis.plans, strict=True):
            problem = Problem(plan.attack_model, member.around(batch), goal, random)
            state = create_state(problem, is_included & ~is_conceded, on_progress)
            try:
                on_progress()
                unaware.merge(run_adaptive_attacks(state, plan, config, diagnostics))
                if config.distances:
                    distances = measure_minimal_distances(state, plan, clean.is_correct[0], config)
                if diagnostics and needs_naive_baseline(analysis, batch):
                    survived = run_naive_baseline(state, model, is_included)
                    naive = survived if naive is None else naive & survived
            except AuditTimeoutError:
                # Examples that were not attacked count as broken. With detectors all examples do,
                # as the first stages ignore the detectors.
                is_complete = False
                is_conceded = is_conceded | (state.is_included & ~state.is_attacked)
                is_conceded |= state.is_included & bool(model.detector_score_count)
            worst.merge(state)
            stages += state.stages.values()
            if not model.is_stochastic:
                is_conceded = is_conceded | (state.error_rate == 1)

    attacked = sample_decisions(model, task, worst.batch, scoring_seed)
    if model.detector_score_count:
        unaware_decisions = sample_decisions(model, task, unaware.batch, scoring_seed)
        results = score_pipeline(clean, attacked, unaware_decisions, is_conceded)
        assert results.naive is not None
        naive = results.naive & is_complete
    else:
        results = score_classifier(clean, attacked, is_conceded)
        naive = naive & results.correct if naive is not None and is_complete else None
    inputs = worst.batch.inputs
    columns: Columns = {**replace(results, distances=distances, naive=naive).list_columns()}
    columns["adversarial"] = inputs.detach().cpu() if isinstance(inputs, Tensor) else inputs
    cost = AuditCost.from_counters(model.passes) - initial_cost
    return GroupResult(columns, diagnostics or Diagnostics(), stages, is_complete, cost)


def reattack_group(
    analysis: ModelAnalysis,
    batch: Batch,
    threat: Threat,
    config: AuditConfig,
    on_progress: ProgressCallback,
) -> Columns:
    """Run `audit_group` as a side measurement; raise `AuditTimeoutError` if it is incomplete."""
    result = audit_group(analysis, batch, threat, config, on_progress=on_progress)
    if not result.is_complete:
        raise AuditTimeoutError
    return result.columns
