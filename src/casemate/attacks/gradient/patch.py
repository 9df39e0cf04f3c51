"""Gradient attacks that optimise the position and the pattern of a rectangular patch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack
from casemate.attacks.goals import MAX_TARGET_CLASSES, Misclassify
from casemate.attacks.problem import Problem
from casemate.attacks.query_batching import iterate_query_batches
from casemate.attacks.schedules import anneal_cosine
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import select_per_example
from casemate.threats.patch import PatchRegion

PAPER = "Wu et al. 2020"
INITIAL_STEP_SIZE = 0.5
MOMENTUM = 0.5
REDUCTION_FACTOR = 4
STEP_GROWTH = 3
MIN_SAMPLING_WEIGHT = 0.02


class PatchCandidates(NamedTuple):
    """Candidate patches. Each field has the shape (candidates, examples, ...)."""

    position: Tensor
    pattern: Tensor
    target_classes: Tensor | None = None

    def select_top(self, scores: Tensor, count: int) -> "PatchCandidates":
        """Keep the `count` candidates of highest `scores` for each example."""
        examples = torch.arange(scores.shape[1], device=scores.device)
        index = scores.topk(count, dim=0).indices, examples
        targets = None if self.target_classes is None else self.target_classes[index]
        return PatchCandidates(self.position[index], self.pattern[index], targets)


@register(
    "attack",
    "roa",
    paper=PAPER,
    modalities=("image",),
    cost="a pass for each position, then steps gradients",
)
@dataclass(frozen=True, kw_only=True)
class Roa(Attack):
    """Place a grey rectangle where the loss is highest, then optimise it by signed steps.

    Args:
        steps: Number of steps on the pattern.
        stride: Distance in pixels between the candidate positions.
        candidates: Number of positions to try, those with the largest gradient; by default all.
    """

    steps: PositiveInt = 30
    stride: PositiveInt = 2
    candidates: PositiveInt | None = None

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(PatchRegion)
        search = MarginSearch(problem)
        if search:
            position, grey = self._initialise_patch(search.problem)
            _optimise_candidates(search, PatchCandidates(position[None], grey[None]), self.steps)
        return search.collect_points()

    def occlude_all(self, problem: Problem) -> Tensor:
        """Patch every example of `problem` without checking for success, for use in training."""
        position, grey = self._initialise_patch(problem)
        pattern, _, _ = _optimise_pattern(problem, position, grey, self.steps)
        return problem.region_as(PatchRegion).paste_patch(position, pattern)

    def _initialise_patch(self, problem: Problem) -> tuple[Tensor, Tensor]:
        grey = problem.region_as(PatchRegion).build_grey_pattern()
        return find_worst_position(problem, self._list_positions(problem), grey), grey

    def _list_positions(self, problem: Problem) -> Tensor:
        region = problem.region_as(PatchRegion)
        tops, lefts = region.position_counts
        indices = torch.arange(tops * lefts, device=region.batch.device).view(tops, lefts)
        indices = indices[:: self.stride, :: self.stride].flatten()
        if self.candidates is None:
            return region.decode_positions(indices[:, None].expand(-1, len(problem)))
        gradient = region.get_image(problem.slope(region.origin).gradient)
        energy = region.compute_window_means(gradient**2)
        top = energy[:, indices].topk(min(self.candidates, len(indices))).indices
        return region.decode_positions(indices[top.T])


@register(
    "attack", "patch-search", modalities=("image",), cost="about 3 × starts × steps gradients"
)
@dataclass(frozen=True, kw_only=True)
class PatchSearch(Attack):
    """Successive halving over pairs of a patch position and a wrong class.

    Args:
        starts: Number of pairs in the first round. Each round keeps a quarter and triples steps.
        steps: Number of steps in the first round.
    """

    starts: PositiveInt = 128
    steps: PositiveInt = 4

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(PatchRegion)
        search = MarginSearch(problem)
        if not search:
            return search.collect_points()
        candidates, steps = self._sample_candidates(search), self.steps
        while search:
            candidates, margins = _optimise_candidates(search, candidates, steps)
            if len(margins) < REDUCTION_FACTOR:
                break
            candidates = candidates.select_top(margins, len(margins) // REDUCTION_FACTOR)
            steps *= STEP_GROWTH
            candidates = PatchCandidates(*search.drop_successful(*candidates, force=True, dim=1))
        return search.collect_points()

    def _sample_candidates(self, search: MarginSearch) -> PatchCandidates:
        """Sample candidates, favouring likely classes and positions with a large gradient."""
        problem, goal = search.problem, search.problem.goal
        region, random = problem.region_as(PatchRegion), problem.random
        gains = region.compute_position_gains(problem.slope(region.origin).gradient)
        weights = (gains / gains.amax(1, keepdim=True).clamp_min(1e-30)) ** 2 + MIN_SAMPLING_WEIGHT
        indices = torch.multinomial(weights, self.starts, True, generator=random.generator)
        grey, targets = region.build_grey_pattern(), None
        if isinstance(goal, Misclassify) and goal.target_classes is None:
            classes = goal.rank_wrong_classes(search.clean_outputs, MAX_TARGET_CLASSES)
            ranks = random.uniform(gains[:, :1].expand_as(indices)) ** 2 * classes.shape[1]
            targets = classes.gather(1, ranks.long()).T
        pattern = random.uniform(grey.expand(self.starts, *grey.shape))
        # Interpolate between noise and a uniform colour.
        colour = (random.uniform(pattern[..., :1, :1]) < 0.5).to(pattern)
        pattern = pattern.lerp(colour, random.uniform(pattern[..., :1, :1, :1]))
        return PatchCandidates(region.decode_positions(indices.T), pattern, targets)


def find_worst_position(problem: Problem, positions: Tensor, pattern: Tensor) -> Tensor:
    """Return the first of `positions` (count, examples, 2) where `pattern` maximises the loss."""
    losses = []
    for chunk, repeated in iterate_query_batches(problem, len(positions)):
        candidates = positions[chunk]
        contents = pattern.repeat(len(candidates), 1, 1, 1)
        point = repeated.region_as(PatchRegion).paste_patch(candidates.flatten(0, 1), contents)
        losses.append(repeated.value(point, exact=False).loss.view(-1, len(problem)))
    return positions[torch.cat(losses).argmax(0), torch.arange(len(problem), device=pattern.device)]


def _optimise_candidates(
    search: MarginSearch, candidates: PatchCandidates, steps: int
) -> tuple[PatchCandidates, Tensor]:
    """Optimise all `candidates`; return them with their best patterns, and their margins."""
    count, pattern, margins = len(search), [], []
    for chunk, problem in iterate_query_batches(search.problem, len(candidates.position)):
        position = candidates.position[chunk].flatten(0, 1)
        if candidates.target_classes is not None:
            problem = problem.replace_target(candidates.target_classes[chunk].flatten())
        initial = candidates.pattern[chunk].flatten(0, 1)
        best, margin, outputs = _optimise_pattern(problem, position, initial, steps)
        point = problem.region_as(PatchRegion).paste_patch(position, best)
        search.record_best_query(point, outputs, margin)
        pattern.append(best.unflatten(0, (-1, count)))
        margins.append(margin.view(-1, count))
    return candidates._replace(pattern=torch.cat(pattern)), torch.cat(margins)


def _optimise_pattern(
    problem: Problem, position: Tensor, pattern: Tensor, steps: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Take signed steps on `pattern`; return the best pattern, its margin and its outputs."""
    region = problem.region_as(PatchRegion)
    slope = problem.slope(region.paste_patch(position, pattern))
    best, outputs, momentum = pattern, slope.outputs, torch.zeros_like(pattern)
    for step in range(steps):
        gradient = region.crop_window(region.get_image(slope.gradient), position)
        momentum = momentum.lerp(gradient, 1 - MOMENTUM)
        step_size = INITIAL_STEP_SIZE * anneal_cosine(step / steps)
        pattern = pattern.add(momentum.sign(), alpha=step_size).clamp_(0, 1)
        point = region.paste_patch(position, pattern)
        if step < steps - 1:
            slope = problem.slope(point)
        latest = slope.outputs if step < steps - 1 else problem.value(point, exact=False).outputs
        is_better = ~(problem.goal.margin(latest) < problem.goal.margin(outputs))
        best = select_per_example(is_better, pattern, best)
        outputs = select_per_example(is_better, latest, outputs)
    return best, problem.goal.margin(outputs).nan_to_num(torch.inf), outputs
