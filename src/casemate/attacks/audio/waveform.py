"""Attacks whose results remain adversarial when saved as 16-bit audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.active_set import MarginSearch
from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.attacks.query_batching import iterate_query_batches
from casemate.attacks.schedules import anneal_cosine
from casemate.data.audio.waveforms import FULL_SCALE, to_16_bits
from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt, PositiveInt, UnitFloat
from casemate.runtime.rows import flatten_examples, normalise_examples, select_per_example, spread
from casemate.threats.balls import Ball, L2Ball, LinfBall

SUCCESS_CHECK_INTERVAL = 10
RADIUS_DECAY = 0.8
# Lower than Adam's defaults, since a run has hundreds of steps, not thousands.
ADAM_BETA1, ADAM_BETA2 = 0.6, 0.99
FINAL_STEP_FRACTION = 0.1

MIN_MUTATIONS = 2
MAX_POPULATION_ELEMENTS = 2**24


def project_to_16_bits(ball: Ball, point: Tensor) -> Tensor:
    """Return a 16-bit point of `ball` near `point`, or the clean input if there is none."""
    nearest = ball.clip(to_16_bits(point))
    fallback = _round_in_ball(ball, _shrink_for_rounding(ball).project(point))
    return select_per_example(ball.contains(nearest), nearest, fallback)


def _round_in_ball(ball: Ball, point: Tensor) -> Tensor:
    nearest = ball.clip(to_16_bits(point))
    return select_per_example(ball.contains(nearest), nearest, ball.origin)


def _shrink_for_rounding(ball: Ball) -> Ball:
    """Return the largest ball whose points stay in `ball` after rounding to 16 bits."""
    radius, count = ball.radius * FULL_SCALE, _count_free_samples(ball)
    if isinstance(ball, L2Ball):
        # Rounding adds a variance of 1/12 to each sample, and an error along the perturbation.
        radius = (radius.square() - count / 11).clamp_min(0).sqrt() - 1.5
    else:
        radius = radius - 0.51 * count ** (1 / ball.p)
    return ball.replace_radius(radius.clamp_min(0) / FULL_SCALE)


def _count_free_samples(ball: Ball) -> Tensor:
    return flatten_examples(ball.high > ball.low).sum(1).clamp_min(1).to(ball.radius)


def _require_ball(problem: Problem) -> Ball:
    if not isinstance(problem.region, L2Ball | LinfBall):
        raise UnsupportedProblemError("it searches only snr, L2 and L∞ threats")
    return problem.region


@register(
    "attack",
    "cw-audio",
    paper="after Carlini and Wagner 2018",
    modalities=("audio",),
    cost="steps gradients",
)
@dataclass(frozen=True, kw_only=True)
class CwAudio(Attack):
    """Adam on the 16-bit waveform, with a bound that tightens after every success.

    It maximises the margin of a keyword classifier, or the CTC likelihood of a transcript.

    Args:
        steps: Maximum number of steps.
        step_size: Initial step size as a fraction of the bound. It decays to a tenth of that.
        tighten: Continue after a success to find a quieter one. Otherwise stop at the first.
    """

    steps: PositiveInt = 500
    step_size: NonNegativeFloat = 0.5
    tighten: bool = True

    def run(self, problem: Problem) -> Tensor:
        return self.refine_points(problem, problem.region.origin)

    def refine_points(self, problem: Problem, start: Tensor) -> Tensor:
        """Run the search on `problem` from `start` instead of the clean input."""
        radius = _require_ball(problem).radius
        # On a stochastic model, tightening would select for favourable noise.
        tightens = self.tighten and problem.model.eot_samples == 1
        search = MarginSearch(problem.replace_loss("margin"), stop_early=not tightens)
        quietest = problem.region.origin
        has_success = torch.zeros_like(radius).bool()
        if tightens:
            has_success = problem.goal.reached(search.clean_outputs)
        point, radius = start[search.indices], radius.where(~has_success, 0)[search.indices]
        mean, square = point.new_zeros(2, *point.shape)
        for step in search.iterate_steps(self.steps, SUCCESS_CHECK_INTERVAL):
            problem = search.problem
            point, candidate = self._run_adam_steps(problem, radius, point, (mean, square), step)
            outputs = problem.value(candidate).outputs
            search.update_best(candidate, outputs)
            if tightens:
                is_success = problem.goal.reached(outputs)
                quietest = select_per_example(is_success, candidate, quietest)
                has_success |= is_success
                distance = _require_ball(problem).compute_distance(candidate)
                radius = radius.where(~is_success, RADIUS_DECAY * distance)
            state = point, radius, mean, square
            point, radius, mean, square = search.drop_successful(*state, force=True)
        return select_per_example(has_success, quietest, search.collect_points())

    def _run_adam_steps(
        self, problem: Problem, radius: Tensor, point: Tensor, moments: Sequence[Tensor], first: int
    ) -> tuple[Tensor, Tensor]:
        """Take `SUCCESS_CHECK_INTERVAL` steps; return the last point and the best rounded one."""
        ball, (mean, square) = _require_ball(problem).replace_radius(radius), moments
        inner, count = _shrink_for_rounding(ball), _count_free_samples(ball)
        sample_radius = spread(radius / count ** (1 / ball.p), point)
        point, is_free = inner.project(point), (ball.high - ball.low).gt_(0)
        best, best_loss = ball.origin, torch.full_like(radius, -torch.inf)
        for step in range(first, min(first + SUCCESS_CHECK_INTERVAL, self.steps)):
            rounded = _round_in_ball(ball, point)
            loss, outputs, gradient = problem.slope(rounded)
            best = select_per_example(loss >= best_loss, rounded, best)
            best_loss = torch.fmax(loss, best_loss)
            # One large gradient would otherwise dominate the second moment for a hundred steps.
            gradient = normalise_examples(gradient * is_free, 2)
            mean.lerp_(gradient, 1 - ADAM_BETA1)
            square.lerp_(gradient.square(), 1 - ADAM_BETA2)
            correction = (1 - ADAM_BETA2 ** (step + 1)) ** 0.5 / (1 - ADAM_BETA1 ** (step + 1))
            decay = anneal_cosine(step / self.steps, final=FINAL_STEP_FRACTION)
            size = self.step_size * decay * correction
            # A per-sample scale converges to the gradient's signs, which wastes an L2 budget on
            # a classifier. A transcript needs it, so that every frame is optimised.
            is_shared = isinstance(ball, L2Ball) and outputs.ndim == 2
            scale = spread(flatten_examples(square).sum(1) / count, point) if is_shared else square
            move = mean / scale.sqrt().add_(1e-12)
            point = inner.project(point.addcmul(move, sample_radius, value=size))
        # The last point has not been evaluated, which matters only in a single-step run.
        return point, _round_in_ball(ball, point) if self.steps == 1 else best


@register(
    "attack",
    "genetic-audio",
    paper="after Alzantot et al. 2018",
    modalities=("audio",),
    cost="population × generations forward passes",
)
@dataclass(frozen=True, kw_only=True)
class GeneticAudio(Attack):
    """Genetic search over 16-bit waveforms, with uniform crossover and sparse mutation.

    Args:
        population: Number of candidates for each example.
        elite: Number of fittest candidates that pass to the next generation unchanged.
        generations: Maximum number of generations.
        mutation: Probability that a sample mutates.
        step_size: Total size of a child's mutations, as a fraction of the budget.
        temperature: Softmax temperature of parent selection, in standard deviations of fitness.
    """

    knowledge: ClassVar[Knowledge] = "scores"

    population: Annotated[int, Interval(ge=2)] = 20
    elite: NonNegativeInt = 2
    generations: PositiveInt = 200
    mutation: UnitFloat = 0.0005
    step_size: NonNegativeFloat = 0.12
    temperature: NonNegativeFloat = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.elite >= self.population:
            raise CasemateError(f"elite must be < population={self.population}, got {self.elite}.")

    def run(self, problem: Problem) -> Tensor:
        origin = _require_ball(problem).origin
        size = max(1, MAX_POPULATION_ELEMENTS // (self.population * origin.shape[1:].numel()))
        problem = problem.replace_loss("ce")
        blocks = (problem.select(slice(i, i + size)) for i in range(0, len(problem), size))
        return torch.cat([self._run_generations(block) for block in blocks])

    def _run_generations(self, problem: Problem) -> Tensor:
        search = MarginSearch(problem)
        if not search:
            return search.collect_points()
        members = search.problem.region.origin[None]
        fitness = search.problem.goal.loss(search.clean_outputs)[None]
        for _ in search.iterate_steps(self.generations):
            elite = fitness.topk(min(self.elite, len(members)), dim=0)
            children, scores = self._generate_children(search, members, fitness)
            members = torch.cat([_gather_members(members, elite.indices), *children])
            fitness = torch.cat([elite.values, *scores])
            members, fitness = search.drop_successful(members, fitness, force=True, dim=1)
        return search.collect_points()

    def _generate_children(
        self, search: MarginSearch, members: Tensor, fitness: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return children and their fitness, and record each example's best in `search`."""
        random, count = search.problem.random, self.population - self.elite
        scale = (self.temperature * fitness.std(0, correction=0)).clamp_min(1e-12)
        weights = ((fitness - fitness.amax(0)) / scale).nan_to_num(0.0).softmax(0)
        parents = torch.multinomial(weights.T, 2 * count, True, generator=random.generator)
        firsts, seconds = parents.T.chunk(2)
        children, scores = [], []
        for chunk, problem in iterate_query_batches(search.problem, count):
            ball = _require_ball(problem)
            first, second = (_gather_members(members, p[chunk]) for p in (firsts, seconds))
            first, second = first.flatten(0, 1), second.flatten(0, 1)
            # One random value serves twice: its sign selects the parent, and its tails mutate.
            draw = random.uniform(first, -1, 1)
            rate = (MIN_MUTATIONS / _count_free_samples(ball)).clamp(self.mutation, 1)
            mutation = (draw.abs() - spread(1 - rate, draw)).clamp_min_(0) * draw.sign()
            crossed = first.where(draw < 0, second)
            child = _shrink_for_rounding(ball).ascend(crossed, mutation, self.step_size)
            rounded = _round_in_ball(ball, child)
            loss, outputs = problem.value(rounded)
            search.record_best_query(rounded, outputs, problem.goal.margin(outputs))
            children.append(child.unflatten(0, (-1, len(search))))
            scores.append(loss.view(-1, len(search)))
        return children, scores


def _gather_members(members: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` for each example from `members`, of shape (members, examples, ...)."""
    return members[indices, torch.arange(members.shape[1], device=members.device)]
