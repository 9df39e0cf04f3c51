"""Validation metrics, and the tests for catastrophic overfitting and checkpoint selection."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from casemate.attacks.verification import run_attack
from casemate.data.batch import Batch
from casemate.engine.default_attacks import ONE_STEP_ATTACK, build_multi_step_attack
from casemate.engine.session import Session
from casemate.models.classifier import Classifier
from casemate.runtime.rows import find_true_indices

VALIDATION_ATTACK_STEPS = 7
# The cost of validating one example, in forward and backward passes.
PASSES_PER_EXAMPLE = 2 * VALIDATION_ATTACK_STEPS + 6
MIN_ACCURACY_DROP = 0.15
SIGNIFICANCE_LEVEL = 0.05


class ExampleMean(float):
    """A validation metric that keeps the per-example `terms` whose sum it is, for a paired test.

    It is a float, so it passes unchanged through a method's `validate`.
    """

    terms: Tensor

    @classmethod
    def from_terms(cls, value: float, terms: Tensor) -> Self:
        mean = cls(value)
        mean.terms = terms
        return mean


def compute_accuracies(session: Session, model: Classifier) -> dict[str, float]:
    """Return the `clean`, `one_step` and `robust` (multi-step) validation accuracy of `model`."""
    columns = []
    attack_model = session.attack_model if model is session.model else model
    attacks = ONE_STEP_ATTACK, build_multi_step_attack(VALIDATION_ATTACK_STEPS)
    threat, random = session.full_threat, session.random
    with model.freeze_module():
        for batch in session.validation_batches():
            goal = session.method.goal(session, batch)
            active = find_true_indices(~goal.reached(model.scores(batch)))
            is_correct = torch.zeros(3, len(batch), device=model.device)
            is_correct[0, active] = 1
            for stage, attack in enumerate(attacks, start=1):
                if len(active):
                    subset, subgoal = batch.select(active), goal.select(active)
                    result = run_attack(attack, attack_model, subset, threat, subgoal, random)
                    active = active[~result.is_successful]
                is_correct[stage, active] = 1
            columns.append(torch.stack([get_validation_weights(session, batch), *is_correct]))
    return compute_weighted_means(session, ("clean", "one_step", "robust"), columns)


def compute_weighted_means(
    session: Session, names: Sequence[str], batches: list[Tensor]
) -> dict[str, float]:
    """Average over all processes. Each of `batches` has a row of weights, then one per name."""
    empty = torch.zeros(1 + len(names), 0, device="cpu")
    local = torch.cat([empty, *(batch.detach().cpu() for batch in batches)], 1)
    weights, *values = torch.cat(session.ranks.gather(local), 1).double()
    total = float(weights.sum()) or 1
    return {
        name: ExampleMean.from_terms(float((weights * row).sum()) / total, weights * row / total)
        for name, row in zip(names, values, strict=True)
    }


def get_validation_weights(session: Session, batch: Batch) -> Tensor:
    """Return the weight in validation metrics of each example in `batch`."""
    if (class_weights := session.recipe.validation_weights) is None:
        return torch.ones(len(batch), device=batch.device)
    return torch.tensor(class_weights, device=batch.device)[batch.targets]


def compute_effective_size(session: Session) -> float:
    """Return the effective sample size of the weighted validation examples (Kish 1965)."""
    if (class_weights := session.recipe.validation_weights) is None:
        return len(session.validation)
    weights = torch.tensor(class_weights, device="cpu")[session.validation.targets]
    return max(1.0, float((weights.sum() ** 2 / weights.square().sum()).nan_to_num()))


def detect_catastrophic_overfitting(
    metrics: dict[str, float], previous_metrics: dict[str, float], effective_size: float
) -> bool:
    """Return whether the multi-step accuracy in `metrics` is far below its expected value.

    That is the larger of the one-step accuracy, and the multi-step accuracy in `previous_metrics`
    minus the drop in clean accuracy since. `effective_size` sets the sampling noise to allow for.
    """
    if not {"clean", "one_step", "robust"} <= metrics.keys():
        return False
    expected = metrics["one_step"]
    if previous_metrics:
        clean_drop = max(0, previous_metrics["clean"] - metrics["clean"])
        expected = max(expected, previous_metrics["robust"] - clean_drop)
    significant_drop = max(MIN_ACCURACY_DROP, 1.5 / math.sqrt(effective_size))
    return expected - metrics["robust"] > max(expected / 2, significant_drop)


def get_example_terms(metric: float) -> Tensor | None:
    """Return the per-example terms of `metric`, or None if it is a plain float."""
    return metric.terms if isinstance(metric, ExampleMean) else None


def is_significantly_better(
    best: float, last: float, *, comparison_count: int, effective_size: float
) -> bool:
    """Test one-sidedly whether `best` exceeds `last`, Bonferroni-corrected for `comparison_count`.

    For two `ExampleMean` accuracies this is McNemar's test. Other fractions get the unpaired test
    for `effective_size` examples. A metric outside [0, 1] has no known variance; the higher wins.
    """
    best_terms, last_terms = get_example_terms(best), get_example_terms(last)
    if best_terms is not None and last_terms is not None and len(best_terms) == len(last_terms):
        standard_error = float((best_terms - last_terms).norm())
    elif 0 <= last <= best <= 1:
        pooled = (best + last) / 2
        standard_error = math.sqrt(2 * pooled * (1 - pooled) / effective_size)
    else:
        return not last >= best
    threshold = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / max(1, comparison_count))
    return best - last > threshold * standard_error
