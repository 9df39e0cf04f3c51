"""Expectation over transformation (EOT): ascent on the mean of many draws of a random model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.attacks.problem import Problem
from casemate.evaluation.attack_state import StochasticAttackState
from casemate.evaluation.effort import Effort
from casemate.evaluation.search.black_box import TARGET_COUNT
from casemate.runtime.rows import find_true_indices, flatten_examples

MOMENTUM = 0.75
NOISE_PROBE_SAMPLE_SIZE = 8
# A step averages enough draws for this ratio of signal to noise in the gradient's energy.
SIGNAL_TO_NOISE = 8.0
MIN_EOT_SAMPLES = 2
# An example stays in the search while this multiple of its deviation and last gain would break it.
GAIN_MULTIPLIER = 3.0


@dataclass(frozen=True, eq=False)
class _MisclassifyAllSamples(Misclassify):
    """A loss that saturates once a draw is misclassified, to focus on the other draws."""

    scale: Tensor | None = None

    def loss(self, outputs: Tensor) -> Tensor:
        assert self.scale is not None
        return torch.nn.functional.logsigmoid(self.margin(outputs) / self.scale)


@dataclass(frozen=True)
class EotSearch:
    """Continues a `BudgetedSearch`, whose few EOT samples are too noisy for some models.

    Attributes:
        problem: That of `state`, with a calibrated model.
        smoothing: The initial smoothing of each run.
    """

    state: StochasticAttackState
    problem: Problem
    smoothing: float
    effort: Effort

    def run(self) -> None:
        state, steps = self.state, self.effort.eot_steps
        if not state.is_active.any():
            return
        eot_samples, initial_margin = self._estimate_eot_samples(), state.best_margin.clone()
        self._run_ascent("averaged draws", state.active_indices, steps // 3, eot_samples // 2)
        gain = (state.best_margin - initial_margin).clamp_min(0)

        def find_reachable() -> Tensor:
            is_near = state.best_margin + GAIN_MULTIPLIER * (state.margin_std + gain) >= 0
            return find_true_indices(state.is_active & (is_near | (state.error_rate > 0)))

        for rank in range(min(TARGET_COUNT, self.problem.model.class_count - 1)):
            indices = find_reachable()
            self._run_ascent("each wrong class", indices, steps // 5, eot_samples // 4, rank)
        if len(indices := find_reachable()):
            problem = self._build_problem(indices, eot_samples)
            scale = state.margin_std[indices].clamp_min(1e-6).to(problem.model.device)
            goal = _MisclassifyAllSamples(problem.require_goal(Misclassify).classes, scale=scale)
            pgd = AnnealedPgd(steps, self.smoothing / 5, first_step=0.5, momentum=MOMENTUM)
            best, _ = pgd.run(problem.replace_goal(goal), state.best_point[indices])
            state.submit_candidates("every draw", indices, best.point)

    def _estimate_eot_samples(self) -> int:
        """Estimate from the cosine between two draws' gradients, which is the signal fraction."""
        indices = self.state.active_indices[:NOISE_PROBE_SAMPLE_SIZE]
        model, points = self.problem.model.replace_eot_samples(1), self.state.best_point[indices]
        problem = self.problem.select(indices).replace_model(model)
        first, second = (flatten_examples(problem.slope(points).gradient) for _ in range(2))
        signal = max(float(torch.cosine_similarity(first, second, eps=1e-30).mean()), 1e-3)
        required = math.ceil(SIGNAL_TO_NOISE * (1 / signal - 1))
        return min(self.state.problem.model.eot_samples, required)

    def _build_problem(self, indices: Tensor, eot_samples: int) -> Problem:
        model = self.problem.model.replace_eot_samples(max(MIN_EOT_SAMPLES, eot_samples))
        return self.problem.select(indices).replace_model(model)

    def _run_ascent(
        self, stage: str, indices: Tensor, steps: int, eot_samples: int, rank: int | None = None
    ) -> None:
        if not len(indices):
            return
        problem = self._build_problem(indices, eot_samples)
        goal, region = problem.require_goal(Misclassify), problem.region
        if rank is not None:
            targets = goal.rank_wrong_classes(problem.value(region.origin).outputs, TARGET_COUNT)
            problem = problem.replace_goal(goal.replace_target(targets[:, rank]))
        pgd = AnnealedPgd(steps, self.smoothing, first_step=1.0, momentum=MOMENTUM)
        best, _ = pgd.run(problem, region.sample(problem.random))
        self.state.submit_candidates(stage, indices, best.point)
