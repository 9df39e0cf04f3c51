"""Verification of attack results against the threat and the deployed model."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.data.batch import Batch, Inputs
from casemate.models.classifier import Classifier
from casemate.registry import get_registered_id
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import PerExample, select_per_example
from casemate.threats.base import ContinuousRegion, Threat

CPU_CHUNK_ELEMENTS, ACCELERATOR_CHUNK_ELEMENTS = 2**21, 2**27


@dataclass(frozen=True, eq=False)
class AttackResult(PerExample):
    """Allowed inputs, with the deployed model's scores, success mask and margin on them."""

    inputs: Inputs
    scores: Tensor
    is_successful: Tensor
    margin: Tensor

    def is_stronger_than(self, other: "AttackResult") -> Tensor:
        is_tie = self.is_successful == other.is_successful
        return torch.where(is_tie, self.margin > other.margin, self.is_successful)

    def merge_worst_case(self, other: "AttackResult") -> "AttackResult":
        """Return the stronger of this result and `other` for each example."""
        is_selected = other.is_stronger_than(self)
        return AttackResult(
            select_inputs(is_selected, other.inputs, self.inputs),
            select_per_example(is_selected, other.scores, self.scores),
            self.is_successful | other.is_successful,
            select_per_example(is_selected, other.margin, self.margin),
        )


def verify_candidates(problem: Problem, point: Tensor) -> AttackResult:
    """Score `point` on the deployed model. A row outside the region is replaced by its input."""
    goal, batch = problem.goal, _render_if_allowed(problem, point)
    scores = problem.model.scores(batch)
    return AttackResult(batch.inputs, scores, goal.reached(scores), goal.margin(scores))


def _render_if_allowed(problem: Problem, point: Tensor) -> Batch:
    region, point = problem.region, point.detach()
    return region.render(select_per_example(region.contains(point), point, region.origin))


def generate_candidates(attack: Attack, problem: Problem) -> Tensor:
    """Run `attack` on `problem`, projecting a minimum-norm result onto the region."""
    try:
        point = attack.run(problem)
    except UnsupportedProblemError as reason:
        raise UnsupportedProblemError(
            f"The attack {get_registered_id(attack)} cannot be used here, as {reason}; "
            "choose another."
        ) from reason
    if attack.minimises_distance:
        region = problem.region_as(ContinuousRegion)
        return select_per_example(region.contains(point), point, region.project(point))
    return point


def run_attack(
    attack: Attack, model: Classifier, batch: Batch, threat: Threat, goal: Goal, random: Randomness
) -> AttackResult:
    """Run `attack` under each member of `threat`, and return the verified worst case."""
    problems = (Problem(model, member.around(batch), goal, random) for member in threat.members)
    results = (verify_candidates(p, generate_candidates(attack, p)) for p in problems)
    return reduce(AttackResult.merge_worst_case, results)


def generate_adversarial_inputs(
    attack: Attack, model: Classifier, batch: Batch, threat: Threat, goal: Goal, random: Randomness
) -> Inputs:
    """Return the inputs of `run_attack`, scoring them only to choose among a union's members."""
    size = _compute_chunk_size(attack, model, batch)
    if size < len(batch):
        inputs = torch.empty_like(batch.x)
        for indices in (slice(start, start + size) for start in range(0, len(batch), size)):
            chunk = attack, model, batch.select(indices), threat, goal.select(indices), random
            inputs[indices] = torch.as_tensor(generate_adversarial_inputs(*chunk))
        return inputs
    if len(threat.members) > 1:
        return run_attack(attack, model, batch, threat, goal, random).inputs
    problem = Problem(model, threat.around(batch), goal, random)
    return _render_if_allowed(problem, generate_candidates(attack, problem)).inputs


def _compute_chunk_size(attack: Attack, model: Classifier, batch: Batch) -> int:
    """Bound the chunk size: a region holds several copies of its inputs, slow to allocate."""
    if not (attack.supports_chunking and isinstance(batch.inputs, Tensor) and model.chunk_size):
        return len(batch)
    limit = CPU_CHUNK_ELEMENTS if batch.device.type == "cpu" else ACCELERATOR_CHUNK_ELEMENTS
    return model.chunk_size * max(1, limit // (model.chunk_size * batch.x[0].numel()))


def select_inputs(mask: Tensor, if_true: Inputs, if_false: Inputs) -> Inputs:
    """Select tensor rows or texts from `if_true` where `mask` is set, and else from `if_false`."""
    if isinstance(if_true, Tensor) and isinstance(if_false, Tensor):
        return select_per_example(mask, if_true, if_false)
    return [str(a if is_set else b) for is_set, a, b in zip(mask, if_true, if_false, strict=True)]
