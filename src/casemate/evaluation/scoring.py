"""Scores an audit with the deployed model, on draws that no attack has seen."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.evaluation.result import ExampleResults
from casemate.models.classifier import Classifier, require_no_nan_scores
from casemate.runtime.device import copy_to_host
from casemate.runtime.randomness import fork_global_rng
from casemate.tasks.base import Task
from casemate.tasks.classification import Classification

SCORING_SAMPLES = 51


@dataclass(frozen=True)
class SampledDecisions:
    """The deployed model's decisions on a batch. Each CPU tensor has one row per draw.

    Attributes:
        levels: A column for each detector score, which rejects the input above zero.
    """

    predictions: Tensor
    is_misclassified: Tensor
    levels: Tensor

    @property
    def is_rejected(self) -> Tensor:
        return (self.levels > 0).any(2)

    @property
    def is_correct(self) -> Tensor:
        return ~self.is_misclassified & ~self.is_rejected

    @property
    def is_evasive(self) -> Tensor:
        """Whether each input is misclassified and accepted."""
        return self.is_misclassified & ~self.is_rejected

    def compute_vote(self) -> Tensor:
        return self.predictions.mode(0).values

    def is_plurality_correct(self) -> Tensor:
        """Return whether the correct draws outnumber those of every wrong class."""
        is_same = self.predictions[:, None] == self.predictions[None]
        is_same_error = is_same & self.is_misclassified[:, None] & self.is_misclassified[None]
        return self.is_correct.sum(0) > is_same_error.sum(0).amax(0)


def sample_decisions(
    model: Classifier, task: Task[Tensor], batch: Batch, seed: int, is_clean: bool = False
) -> SampledDecisions:
    """Sample `model` on `batch`. The same `seed` pairs the draws of clean and attacked inputs."""
    draws = []
    with fork_global_rng(seed, model.device):
        for _ in range(SCORING_SAMPLES if model.is_stochastic else 1):
            scores, levels = model.run_deployed_detectors(batch)
            is_misclassified = task.compute_error_rates(scores, batch) > 0
            draws.append((task.decode_outputs(scores), is_misclassified, levels, scores.amax(-1)))
    *decisions, top_scores = copy_to_host(*map(torch.stack, zip(*draws, strict=True)))
    if is_clean:
        require_no_nan_scores(top_scores.T, batch)
    return SampledDecisions(*decisions)


def predict_batch(model: Classifier, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return one draw of the classes of `batch`, and whether each is correct and accepted."""
    task, (scores, levels) = Classification(), model.run_deployed_detectors(batch)
    is_correct = (task.compute_error_rates(scores, batch) == 0) & (levels <= 0).all(1)
    return task.decode_outputs(scores), is_correct


def compute_correct_mask(model: Classifier, batch: Batch) -> Tensor:
    """Return whether `model` accepts and correctly classifies each example of `batch`."""
    return predict_batch(model, batch)[1]


def score_classifier(
    clean: SampledDecisions, attacked: SampledDecisions, is_conceded: Tensor
) -> ExampleResults:
    """Score the `clean` and `attacked` decisions. Examples in `is_conceded` count as broken."""
    is_correct = clean.is_plurality_correct()
    is_robust = is_correct & attacked.is_plurality_correct() & ~is_conceded
    results = ExampleResults(clean.compute_vote(), is_correct, attacked.compute_vote(), is_robust)
    return _add_correct_counts(results, clean.is_correct, attacked.is_correct & ~is_conceded)


def score_pipeline(
    clean: SampledDecisions,
    attacked: SampledDecisions,
    unaware: SampledDecisions,
    is_conceded: Tensor,
) -> ExampleResults:
    """Score as `score_classifier`, with detectors, which the `unaware` attack ignores."""
    is_evaded = attacked.is_evasive | clean.is_evasive | is_conceded
    is_robust = clean.is_correct & ~is_evaded
    results = ExampleResults(
        clean.compute_vote(),
        _is_majority(clean.is_correct),
        attacked.compute_vote(),
        _is_majority(is_robust),
        naive=_is_majority(clean.is_correct & ~unaware.is_evasive),
        evaded=is_evaded.float().mean(0),
        refused=clean.is_rejected.float().mean(0),
        attacked_refused=_is_majority(attacked.is_rejected),
        fooled=~clean.is_misclassified[0] & unaware.is_misclassified[0],
        clean_levels=clean.levels[0],
        unaware_levels=unaware.levels[0],
        worst_levels=attacked.levels[0].where(attacked.is_misclassified[0, :, None], torch.inf),
    )
    return _add_correct_counts(results, clean.is_correct, is_robust)


def _add_correct_counts(
    results: ExampleResults, is_correct: Tensor, is_robust: Tensor
) -> ExampleResults:
    if len(is_correct) == 1:
        return results
    return replace(results, clean_hits=is_correct.sum(0), attacked_hits=is_robust.sum(0))


def _is_majority(is_true: Tensor) -> Tensor:
    return 2 * is_true.sum(0) > len(is_true)
