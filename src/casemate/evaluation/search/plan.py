"""Selects the surrogates to attack under one member of a threat."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from casemate.attacks.goals import Goal
from casemate.attacks.surrogate.gradient_coverage import measure_unexplained_gradient
from casemate.attacks.surrogate.ranking import SurrogateRanking, rank_surrogates
from casemate.data.batch import Batch
from casemate.evaluation.rejecting_classifier import RejectingClassifier
from casemate.models.classifier import Classifier
from casemate.models.stages import list_stages
from casemate.models.surrogate.build import SurrogateSet, build_autograd_surrogate
from casemate.models.surrogate.fast_copy import take_probe_batch
from casemate.models.surrogate.heads import InnerLogits
from casemate.models.surrogate.trace import ROUND_TRIP
from casemate.runtime.randomness import fork_global_rng
from casemate.threats.balls import Ball
from casemate.threats.base import Region

MAX_DETECTOR_SURROGATES = 4
MAX_UNEXPLAINED_PREPROCESSING = 0.5
MAX_UNEXPLAINED_SLOPE = 0.25


@dataclass(frozen=True)
class SearchPlan:
    """The surrogates that passed their trials, and what the trials show about the model.

    Attributes:
        surrogates: Best first.
        attack_model: The model for a chosen attack: the best surrogate, or the original.
        query_model: The model that score-based attacks query.
        is_suspect: Whether there is evidence that the model masks or distorts its gradient.
        is_own_weak: Whether its own gradient was useless, or clearly worse than a surrogate's.
        strong_count, has_agreeing_gradient, has_agreeing_output: As in `SurrogateRanking`.
        has_external_ops: Whether the model computes part of its output outside torch.
        is_gradient_partial: Whether that part has a gradient that no surrogate captures.
        base: For a pipeline with detectors, the plan for the classifier behind them.
    """

    surrogates: tuple[Classifier, ...]
    attack_model: Classifier
    query_model: Classifier
    is_suspect: bool = False
    is_own_weak: bool = False
    strong_count: int = 1
    has_agreeing_gradient: bool = True
    has_agreeing_output: bool = True
    has_external_ops: bool = False
    is_gradient_partial: bool = False
    base: "SearchPlan | None" = None

    @classmethod
    def from_model(cls, model: Classifier) -> Self:
        """Return the plan that attacks `model` directly."""
        base = cls.from_model(model.base) if isinstance(model, RejectingClassifier) else None
        return cls((model,), model, model, base=base)

    @property
    def best(self) -> Classifier:
        return self.surrogates[0]

    @property
    def has_complete_gradient(self) -> bool:
        return self.has_agreeing_gradient and not self.is_gradient_partial

    def map_models(self, transform: Callable[[Classifier], Classifier]) -> Self:
        return replace(
            self,
            surrogates=tuple(map(transform, self.surrogates)),
            attack_model=transform(self.attack_model),
            query_model=transform(self.query_model),
        )


class TrialOptions(NamedTuple):
    """Trial settings. With `uses_own`, `attack_model` keeps the model's own gradient."""

    uses_own: bool
    is_brief: bool
    seed: int


def limit_eot_samples(model: Classifier, maximum: int) -> Classifier:
    """Return `model` with at most `maximum` EOT samples."""
    return model.replace_eot_samples(min(model.eot_samples, maximum))


def plan_search(candidates: SurrogateSet, region: Region, options: TrialOptions) -> SearchPlan:
    """Run the trials of `candidates` on the examples of `region`."""
    surrogates = candidates.surrogates
    first = own = surrogates[0]
    has_bpda_stages = any(stage.gradient != "exact" for stage in list_stages(first.deployed))
    if options.uses_own and has_bpda_stages:
        own = build_autograd_surrogate(first, region.batch)
        surrogates = own, *surrogates
    if len(surrogates) == 1 and candidates.is_standard:
        return SearchPlan.from_model(first)
    ranking = rank_surrogates(surrogates, region, is_brief=options.is_brief, seed=options.seed)
    # Smoothing helps against many standard networks, which mask nothing.
    is_own_weak = ranking.is_first_weak and not (candidates.is_standard and ranking.first_score)
    # Inner logits are as informative as scores can be, whatever the output does to them.
    has_inner_logits = isinstance(ranking.best.surrogate.head, InnerLogits)
    leaves_torch = ROUND_TRIP in candidates.masking_causes
    is_partial = leaves_torch and _has_partial_gradient(candidates, ranking, region, options.seed)
    return SearchPlan(
        ranking.surrogates,
        attack_model=own if options.uses_own else ranking.best,
        query_model=ranking.best if has_inner_logits else first,
        is_suspect=bool(candidates.masking_causes) or has_bpda_stages or is_own_weak,
        is_own_weak=is_own_weak,
        strong_count=ranking.strong_count,
        has_agreeing_gradient=ranking.has_agreeing_gradient,
        has_agreeing_output=ranking.has_agreeing_output,
        has_external_ops=leaves_torch,
        is_gradient_partial=is_partial,
    )


def _has_partial_gradient(
    candidates: SurrogateSet, ranking: SurrogateRanking, region: Region, seed: int
) -> bool:
    """Return whether code outside torch has a linear response that no surrogate captures."""
    if candidates.unexplained_preprocessing > MAX_UNEXPLAINED_PREPROCESSING:
        return True
    best = next((s for s in ranking.surrogates if not s.surrogate.is_undefended), None)
    if not (best and ranking.has_agreeing_gradient and isinstance(region, Ball)):
        return False
    with torch.no_grad():
        _, bridge = best.run_traced(take_probe_batch(region.batch))
    # Rounding responds only near its thresholds, so a BPDA step would not pass this test.
    if not bridge.trace.open_export_sizes:
        return False
    return measure_unexplained_gradient(best, region, seed) > MAX_UNEXPLAINED_SLOPE


@dataclass(frozen=True, eq=False)
class _MaximiseDetectorLevels(Goal):
    """The goal for trials of detector gradients. Clean levels are easier to raise than lower."""

    class_count: int

    def loss(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.class_count :].sum(1)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.loss(outputs) > 0


def plan_evasion(
    model: RejectingClassifier,
    base: SearchPlan,
    candidates: SurrogateSet,
    region: Region,
    options: TrialOptions,
) -> SearchPlan:
    """Pair the surrogates of `base` with those of `candidates` that best move the detectors."""
    missing = {
        joint: _find_missing_gradients(joint, region.batch, model.class_count)
        for joint in candidates.surrogates
        if not joint.surrogate.is_proxy
    }
    min_count = min(map(sum, missing.values()))
    usable = [
        joint for joint, lacks_gradient in missing.items() if sum(lacks_gradient) == min_count
    ]
    goal, is_brief = _MaximiseDetectorLevels(model.class_count), options.is_brief
    ranking = rank_surrogates(usable, region, goal=goal, is_brief=is_brief, seed=options.seed)
    model = model.replace(lacks_gradient=missing[usable[0]])
    bases, joints = base.surrogates, ranking.surrogates
    count = min(max(len(bases), len(joints)), MAX_DETECTOR_SURROGATES)
    pairs = tuple(
        model.replace_models(bases[index % len(bases)], joints[index % len(joints)])
        for index in range(count)
    )
    attack_model = pairs[0]
    if options.uses_own:
        own_joint = build_autograd_surrogate(model.joint, region.batch)
        attack_model = model.replace_models(base.attack_model, own_joint)
    is_own_weak = ranking.is_first_weak or usable[0] is not candidates.surrogates[0]
    return SearchPlan(
        pairs,
        attack_model,
        pairs[0],
        is_suspect=base.is_suspect or is_own_weak or bool(candidates.masking_causes),
        is_own_weak=base.is_own_weak or is_own_weak,
        has_agreeing_gradient=base.has_agreeing_gradient and not min_count,
        is_gradient_partial=base.is_gradient_partial,
        base=base,
    )


def _find_missing_gradients(joint: Classifier, sample: Batch, class_count: int) -> tuple[bool, ...]:
    x = sample.x.detach().requires_grad_()
    with fork_global_rng(0, joint.device):
        levels = joint.logits(sample.with_inputs(x))[:, class_count:]

    def is_gradient_missing(level: Tensor) -> bool:
        (gradient,) = torch.autograd.grad(level.sum(), x, retain_graph=True, allow_unused=True)
        return gradient is None or not gradient.nan_to_num().any()

    return tuple(not levels.requires_grad or is_gradient_missing(level) for level in levels.T)
