"""Losses, gradients and predictions from the deployed model's raw outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from casemate.attacks.active_set import ActiveSet
from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import LossAndGradient, Problem
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.runtime.device import is_out_of_memory
from casemate.runtime.rows import find_true_indices, select_per_example

Attempt = Callable[[Problem], tuple[Tensor, Tensor]]
"""One run of an attack. Returns a point for each example, and a mask of the successes."""


@dataclass(frozen=True, eq=False)
class RawMisclassify(Misclassify):
    """Misclassification on raw outputs, which are treated as logits even if they are not."""

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return model.score_with_gradient(batch)

    def loss(self, outputs: Tensor) -> Tensor:
        if self.loss_name == "ce":
            return torch.nn.functional.cross_entropy(outputs, self.classes, reduction="none")
        return super().loss(outputs)

    def reached(self, outputs: Tensor) -> Tensor:
        # Unlike `verify_candidates`, the reference resolves a tie to the lowest class index.
        return outputs.argmax(1) != self.classes


def build_raw_problem(problem: Problem) -> Problem:
    """Return `problem` on the raw outputs of single samples of the deployed model."""
    goal = RawMisclassify(problem.require_goal(Misclassify).classes)
    return replace(problem, model=problem.model.replace_eot_samples(1), goal=goal)


def select_target(problem: Problem, rank: int) -> Problem:
    """Return `problem` targeted at the class of `rank` in descending order of clean score."""
    # An ascending sort orders tied scores as the reference does; `topk` does not.
    order = problem.value(problem.region.origin).outputs.argsort(1)
    return problem.replace_target(order[:, -1 - rank])


def compute_eot_gradient(problem: Problem, point: Tensor, eot_samples: int = 1) -> LossAndGradient:
    """Return the mean gradient over `eot_samples`, with the last sample's loss and outputs."""
    total = torch.zeros_like(point)
    for _ in range(eot_samples):
        try:
            loss, outputs, gradient = problem.slope(point, exact=True)
            total += gradient
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # An operation without a derivative raises in the backward pass. An error in the
            # forward pass is raised again here.
            loss, outputs = problem.value(point)
    return LossAndGradient(loss.to(point.dtype), outputs, total / eot_samples)


def run_attempts(problem: Problem, attempts: Sequence[Attempt]) -> Tensor:
    """Run each attempt on the examples that are still classified correctly.

    Returns the first successful point of each example, or its clean input.
    """
    active = ActiveSet(problem, problem.region.origin)
    active.keep_examples(find_true_indices(~problem.is_successful(active.point)))
    for index in active.iterate_steps(len(attempts)):
        point, is_successful = attempts[index](active.problem)
        active.point = select_per_example(is_successful, point, active.point)
        active.keep_examples(find_true_indices(~is_successful))
    return active.collect_points()
