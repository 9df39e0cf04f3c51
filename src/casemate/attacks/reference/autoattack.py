"""AutoAttack, for results that must be comparable with published ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.goals import MAX_TARGET_CLASSES
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.attacks.reference.apgd import run_apgd, run_targeted_apgd
from casemate.attacks.reference.fab import run_targeted_fab
from casemate.attacks.reference.objective import build_raw_problem, run_attempts
from casemate.attacks.reference.square import run_square
from casemate.models.stages import use_stage_gradient
from casemate.registry import register
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import select_per_example
from casemate.threats.balls import Ball

Version = Literal["standard", "rand"]
Component = Callable[[Problem], Tensor]

PAPER = "Croce and Hein 2020"
L1_RESTARTS = 5
L1_TARGET_COUNT = 5
EOT_SAMPLES = 20


@register(
    "attack",
    "autoattack",
    paper=PAPER,
    cost="1,900 gradients and 5,900 queries for each robust example",
)
@dataclass(frozen=True, kw_only=True)
class AutoAttack(Attack):
    """The reference AutoAttack: APGD-CE, APGD-T, targeted FAB and Square on the unmodified model.

    It uses the deployed model's raw outputs and own gradient, so gradient masking affects it as
    it affects the reference. Where it fails, it returns the clean input.

    Args:
        steps: Number of steps in each gradient-based run. Published results use the default.
        queries: Number of Square queries. Published results use the default.
        version: standard, or rand for APGD-CE and APGD-DLR with EOT over 20 samples.
    """

    uses_own_gradient: ClassVar[bool] = True
    is_exact = True

    steps: PositiveInt = 100
    queries: Annotated[int, Interval(ge=2)] = 5000
    version: Version = "standard"

    @property
    def name(self) -> str:
        return "autoattack-rand" if self.version == "rand" else super().name

    def run(self, problem: Problem) -> Tensor:
        ball = problem.region_as(Ball)
        if ball.p not in (1, 2, torch.inf):
            raise UnsupportedProblemError(f"it does not search a {type(ball).__name__}")
        components = self._list_components(ball.p == 1, problem.model.class_count)
        attempts = [partial(_run_component, component) for component in components]
        with use_stage_gradient(problem.model.deployed, None):
            return run_attempts(build_raw_problem(problem), attempts)

    def _list_components(self, is_l1: bool, class_count: int) -> list[Component]:
        apgd = partial(run_apgd, steps=self.steps)
        if self.version == "rand":
            return [partial(apgd, loss=loss, eot_samples=EOT_SAMPLES) for loss in ("ce", "dlr")]
        fab_targets = min(MAX_TARGET_CLASSES, class_count - 1)
        apgd_targets = min(L1_TARGET_COUNT, fab_targets) if is_l1 else fab_targets
        return [
            partial(apgd, loss="ce", restart_count=L1_RESTARTS if is_l1 else 1, multi_radius=is_l1),
            partial(
                run_targeted_apgd, steps=self.steps, target_count=apgd_targets, multi_radius=is_l1
            ),
            partial(run_targeted_fab, steps=self.steps, target_count=fab_targets),
            partial(run_square, queries=self.queries),
        ]


@register("attack", "autoattack-rand", paper=PAPER, cost="4,000 gradients for each robust example")
@dataclass(frozen=True, kw_only=True)
class AutoAttackRand(Attack):
    """The reference AutoAttack for randomised models: APGD-CE and APGD-DLR with 20 EOT samples.

    Args:
        steps: Number of steps in each run. Published results use the default.
    """

    uses_own_gradient: ClassVar[bool] = True
    is_exact = True

    steps: PositiveInt = 100

    def run(self, problem: Problem) -> Tensor:
        return AutoAttack(steps=self.steps, version="rand").run(problem)


def _run_component(component: Component, problem: Problem) -> tuple[Tensor, Tensor]:
    # The reference reseeds before each component, so equal seeds give equal random numbers.
    random = Randomness(problem.random.generator.initial_seed(), problem.random.device)
    ball, point = problem.region_as(Ball), component(replace(problem, random=random))
    # `verify_candidates` discards a point whose rounding error exceeds its tolerance.
    point = select_per_example(ball.contains(point), point, ball.project(point))
    return point, problem.is_successful(point)
