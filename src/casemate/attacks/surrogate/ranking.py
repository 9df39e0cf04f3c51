"""Ranking of a model's surrogates by the effect of a short attack on the deployed model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from casemate.attacks.goals import Goal, Misclassify
from casemate.attacks.gradient.annealed_pgd import PilotResult, run_pilot
from casemate.attacks.problem import Problem
from casemate.models.classifier import Classifier
from casemate.models.surrogate.build import build_surrogates
from casemate.models.surrogate.heads import InnerLogits
from casemate.models.surrogate.smoothing import CONSTANT_SMOOTHING_FRACTION
from casemate.runtime.device import is_out_of_memory
from casemate.runtime.randomness import Randomness, fork_global_rng
from casemate.threats.balls import Ball
from casemate.threats.base import ContinuousRegion, Region

TRIAL_EOT_SAMPLES = 4
BRIEF_TRIAL_EOT_SAMPLES = 2
RANDOM_VERTEX_COUNT = 4
# A gradient agrees with its function if it beats random vertices on this fraction of the examples.
MIN_AGREEMENT = 0.6
# Scores are fractions of the best gain, and those this close are tied.
TIE_SCORE = 0.03
WEAK_SCORE = 0.8
MIN_COMPETITIVE_SCORE = 0.5


@dataclass(frozen=True)
class SurrogateRanking:
    """The outcome of the trials under one threat.

    Attributes:
        surrogates: The surrogates worth attacking, best first.
        strong_count: How many of them get a full search.
        first_score: The gain of the first candidate as a fraction of the best; 0 if it is useless.
        has_agreeing_gradient: Whether any gradient raised its logits more than chance does.
        has_agreeing_output: The same, among the surrogates whose logits are the model's output.
    """

    surrogates: tuple[Classifier, ...]
    strong_count: int = 1
    first_score: float = 1.0
    has_agreeing_gradient: bool = True
    has_agreeing_output: bool = True

    @property
    def best(self) -> Classifier:
        return self.surrogates[0]

    @property
    def is_first_weak(self) -> bool:
        return self.first_score < WEAK_SCORE


def rank_surrogates(
    candidates: Sequence[Classifier],
    region: Region,
    *,
    goal: Goal | None = None,
    calibrate: bool = True,
    is_brief: bool = False,
    seed: int = 0,
) -> SurrogateRanking:
    """Attack the examples of `region` through each candidate, and compare the gains.

    Args:
        goal: The goal of the trials; by default any change of the model's own prediction.
        calibrate: Measure smoothing widths on the examples, valid until the weights change.
        is_brief: Use fewer trials and EOT samples, for a single attack.
    """
    first, sample = candidates[0], region.batch
    if not isinstance(region, ContinuousRegion):
        return SurrogateRanking((first,))
    with fork_global_rng(seed, first.device), torch.enable_grad():
        goal = goal or Misclassify(first.scores(sample).nan_to_num().argmax(1))
        problem = Problem(first, region, goal, Randomness(seed, first.device))
        start = problem.region.sample(problem.random)
        samples = min(first.eot_samples, BRIEF_TRIAL_EOT_SAMPLES if is_brief else TRIAL_EOT_SAMPLES)
        problems = [problem.replace_model(c.replace_eot_samples(samples)) for c in candidates]
        run_trial = partial(run_pilot, start=start, calibrate=calibrate, is_brief=is_brief)
        pilots = [run_trial(problems[0])]
        for trial in problems[1:]:
            try:
                pilots.append(run_trial(trial))
            except Exception as error:  # The model may take another path on attacked inputs.
                # `map_chunks` chains the out-of-memory error that it cannot recover from.
                if is_out_of_memory(error) or is_out_of_memory(error.__cause__ or error):
                    raise
        candidates = [pilot.problem.model for pilot in pilots]
        scores, agreements, has_faithful_head = _score_pilots(pilots, start)
    # The output can be flat or misleading, so a gradient that fails on its own logits comes last.
    bonuses = _list_tie_bonuses(candidates, has_faithful_head)
    keys = [(a, score + bonus) for a, score, bonus in zip(agreements, scores, bonuses, strict=True)]
    order = sorted(range(len(pilots)), key=keys.__getitem__, reverse=True)
    best_score = scores[order[0]]

    distinct, close, marginal, known_kinds = list[int](), list[int](), list[int](), set()
    for index in order:
        surrogate, fraction = candidates[index].surrogate, scores[index] / (best_score or 1)
        is_unrolled = surrogate.backward == "unrolled"
        kind = surrogate.head, surrogate.is_undefended, is_unrolled
        # These may break other examples than those of the trial, or gain only in longer runs.
        is_new = (surrogate.is_proxy or is_unrolled) and kind not in known_kinds
        known_kinds.add(kind)
        if not distinct or (is_new and agreements[index]):
            distinct.insert(1 if is_unrolled else len(distinct), index)
        elif fraction >= MIN_COMPETITIVE_SCORE:
            (close if fraction >= WEAK_SCORE else marginal).append(index)
    strong = distinct + close
    return SurrogateRanking(
        tuple(_finalise_surrogate(pilots[index], first.eot_samples) for index in strong + marginal),
        strong_count=len(strong),
        first_score=agreements[0] * (scores[0] / best_score if best_score else 1.0),
        has_agreeing_gradient=any(agreements),
        has_agreeing_output=any(
            agrees and not candidate.surrogate.is_proxy
            for agrees, candidate in zip(agreements, candidates, strict=True)
        ),
    )


def select_surrogate(classifier: Classifier, region: Region) -> Classifier:
    """Return the best surrogate for one attack in `region`; a standard network is unchanged."""
    if not isinstance(region, ContinuousRegion):
        return classifier
    candidates = build_surrogates(classifier, region.batch)
    if candidates.is_standard:
        return classifier
    return rank_surrogates(candidates.surrogates, region, is_brief=True).best


def _list_tie_bonuses(candidates: Sequence[Classifier], has_faithful_head: bool) -> list[float]:
    """Break ties for the fastest surrogate, or for inner logits, which generalise better."""
    if not has_faithful_head:
        return [TIE_SCORE] + [0.0] * (len(candidates) - 1)
    surrogates = [candidate.surrogate for candidate in candidates]
    head = next(s.head for s in surrogates if isinstance(s.head, InnerLogits))
    return [TIE_SCORE * (s.head == head) * (1 + s.uses_secants) for s in surrogates]


def _finalise_surrogate(pilot: PilotResult, eot_samples: int) -> Classifier:
    classifier = pilot.problem.model
    smoothing = pilot.smoothing * classifier.surrogate.uses_bpda
    classifier = classifier.replace_smoothing(CONSTANT_SMOOTHING_FRACTION * smoothing)
    return classifier.replace_eot_samples(eot_samples)


def _score_pilots(pilots: list[PilotResult], start: Tensor) -> tuple[list[float], list[bool], bool]:
    """Compare the pilots by the deployed decision, the model's output and its inner logits.

    Returns each pilot's mean gain as a fraction of the best, whether its gradient agrees with its
    logits, and whether the inner logits gave the deployed decision throughout.
    """
    problems = [pilot.problem for pilot in pilots]
    output_problem, origin = problems[0], problems[0].region.origin
    inner = [p for p in problems if isinstance(p.model.surrogate.head, InnerLogits)]
    points = [origin, *(pilot.point for pilot in pilots)]
    output_margins = _compute_margins(output_problem, points)
    margins, is_faithful = [output_margins], False
    if inner:
        inner_margins = _compute_margins(_remove_alignment(inner[0]), points)
        # An output that merely follows the inner logits adds nothing but its distortion.
        is_faithful = bool(((inner_margins >= 0) == (output_margins >= 0)).all())
        margins = [inner_margins] if is_faithful else [output_margins, inner_margins]
    is_broken = (output_margins[1:] >= 0).float()
    gains = torch.stack([is_broken, *(margin[1:] - margin[0] for margin in margins)])
    # A measure whose logits do not change on an example is excluded from its mean.
    best_gains = gains.amax(1, keepdim=True)
    fractions = (gains / best_gains).clamp_min(0).where(best_gains > 0, torch.nan)
    scores = fractions.nanmean((0, 2)).nan_to_num()

    region, random = output_problem.region_as(ContinuousRegion), output_problem.random
    # Outside a ball, the start decides part of the outcome, such as the position of a patch.
    centre = origin if isinstance(region, Ball) else start
    vertices = [region.ascend(centre, random.normal(centre), 1) for _ in range(RANDOM_VERTEX_COUNT)]
    baselines: dict[object, Tensor] = {}
    agreements = []
    for pilot in pilots:
        surrogate = pilot.problem.model.surrogate
        key = surrogate.head, surrogate.is_undefended
        unaligned = _remove_alignment(pilot.problem)
        if key not in baselines:
            baselines[key] = _compute_margins(unaligned, [centre, *vertices])
        initial, baseline = baselines[key][0], baselines[key].amax(0)
        (attacked,) = _compute_margins(unaligned, [pilot.point])
        # In few dimensions a random vertex is the optimum, so a tie with it is no failure.
        is_better = (attacked > initial) & (attacked >= baseline - 1e-3 * (baseline - initial))
        is_sensitive = (attacked != initial) | (baseline != initial)
        agreements.append(bool(is_better.sum() >= max(1, MIN_AGREEMENT * int(is_sensitive.sum()))))
    return scores.tolist(), agreements, is_faithful


def _remove_alignment(problem: Problem) -> Problem:
    return problem.replace_model(problem.model.replace_surrogate(is_aligned=False))


def _compute_margins(problem: Problem, points: list[Tensor]) -> Tensor:
    """Return a row of margins for each of `points`, with the same model noise for all."""
    margins = []
    for point in points:
        with fork_global_rng(0, point.device):
            margins.append(problem.goal.margin(problem.value(point).outputs).float())
    return torch.stack(margins).nan_to_num(1e18, 1e18, -1e18)
