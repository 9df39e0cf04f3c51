"""Adversarial training against rectangular patches with arbitrary content."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from casemate.attacks.gradient.patch import Roa, find_worst_position
from casemate.attacks.gradient.pgd import resolve_step_size
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.errors import CasemateError
from casemate.methods.registration import register_other_threat_method
from casemate.methods.shared.session_utils import (
    measure_accuracy,
    take_sample_batch,
    transform_first_inputs,
)
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt, UnitFloat
from casemate.threats.base import Threat, Union
from casemate.threats.patch import Patch, PatchRegion

# 5 px in an image of 28 or 32.
DEFAULT_SIDE_FRACTION = 1 / 6
VALIDATION_ATTACK = Roa(steps=10, candidates=10)


@dataclass(frozen=True, kw_only=True)
class PatchMethod(Method, ABC):
    """Trains against a patch, and selects checkpoints by accuracy under one.

    That metric, `patched`, uses a short attack, so an audit reports much less.

    Args:
        size: The patch's side in pixels. By default the run's threat decides if that is a patch,
            and otherwise it is a sixth of the image's shorter side.
    """

    judged_by: ClassVar[str] = "patched"

    size: PositiveInt | None = None

    @abstractmethod
    def run_attack(self, problem: Problem) -> Tensor:
        """Return each example of `problem` with an adversarial patch."""

    def prepare(self, session: Session) -> None:
        if len(session.train.input_shape or ()) != 3:
            raise CasemateError(
                f"The method {self.name} needs images of shape (channels, height, width); "
                "reshape the inputs, or use pgd-at."
            )

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return self._build_patch_session(session, batch).attack(batch, self.run_attack)

    def validate(self, session: Session) -> dict[str, float]:
        patch_session = self._build_patch_session(session, take_sample_batch(session))
        patched = measure_accuracy(patch_session, VALIDATION_ATTACK)
        return super().validate(session) | {"patched": patched}

    def _build_patch_session(self, session: Session, batch: Batch) -> Session:
        """Copy `session` with the patch as its threat, so that other metrics keep the run's."""
        patch_session, ramp = copy.copy(session), session.recipe.ramp
        threat = self._resolve_threat(session.full_threat.members, batch)
        patch_session.threat = patch_session.full_threat = threat
        if session.progress < ramp:
            patch_session.threat = threat.scaled(session.progress / ramp) or threat
        return patch_session

    def _resolve_threat(self, members: tuple[Threat, ...], batch: Batch) -> Threat:
        patches = tuple(member for member in members if isinstance(member, Patch))
        if patches and self.size is None:
            return Union(patches)
        default_size = max(1, round(DEFAULT_SIDE_FRACTION * min(batch.x.shape[2:])))
        reference = (patches or members)[0]
        bounds, mask = getattr(reference, "bounds", (0.0, 1.0)), getattr(reference, "mask", None)
        return Patch(self.size or default_size, bounds=bounds, mask=mask)


@register_other_threat_method(
    "doa",
    paper="Wu et al. 2020",
    modalities=("image",),
    cost="steps + 2 passes, and candidates + 1 forward",
    standing="holds up",
    departs="The rectangle is optimised in 5 decaying steps with momentum, where the paper takes "
    "30 of 0.05. It trains any model; the paper fine-tunes a trained one.",
)
@dataclass(frozen=True, kw_only=True)
class Doa(PatchMethod):
    """Train on a rectangle placed at the worst position and then optimised; for patches only.

    Under any other threat it uses a default patch, and gives little robustness to that threat.

    Args:
        steps: Steps inside the rectangle.
        stride: Pixels between the positions tried.
        candidates: Number of positions to try, ranked by gradient magnitude. None tries all.
    """

    steps: PositiveInt = 5
    stride: PositiveInt = 2
    candidates: PositiveInt | None = 8

    def run_attack(self, problem: Problem) -> Tensor:
        attack = Roa(steps=self.steps, stride=self.stride, candidates=self.candidates)
        return attack.occlude_all(problem)


@register_other_threat_method(
    "patch-at",
    paper="Rao et al. 2020",
    modalities=("image",),
    cost="share × steps × (1 pass and 2 forward), and 1 pass",
    standing="holds up",
    departs="It takes 7 steps of 0.36 and the last patch, where the paper takes the best of 25 "
    "steps of 0.1, and the patch may cover the image's centre. A move is compared with staying "
    "after the step, not before it.",
)
@dataclass(frozen=True, kw_only=True)
class PatchAt(PatchMethod):
    """Train on a patch whose content and position are optimised in turn; for patches only.

    Under any other threat it uses a default patch, and gives little robustness to that threat.

    Args:
        steps: Number of attack steps. Each updates the patch, then tries to move it.
        step_size: Step size, as a fraction of the input range; by default 2.5 / steps.
        stride: Pixels in a move.
        all_directions: Try all four moves at each step, and not one at random.
        share: Fraction of each batch that is patched.
    """

    steps: PositiveInt = 7
    step_size: NonNegativeFloat | None = None
    stride: PositiveInt = 2
    all_directions: bool = False
    share: UnitFloat = 0.5

    def perturb(self, session: Session, batch: Batch) -> Batch:
        count, patch = math.ceil(self.share * len(batch)), super().perturb
        if not count:
            return batch
        return transform_first_inputs(batch, count, lambda part: patch(session, part).x)

    def run_attack(self, problem: Problem) -> Tensor:
        region, random = problem.region_as(PatchRegion), problem.random
        step = resolve_step_size(self.steps, self.step_size)
        position = region.sample_position(random)
        pattern = random.uniform(region.build_grey_pattern())
        for _ in range(self.steps):
            gradient = problem.slope(region.paste_patch(position, pattern)).gradient
            window = region.crop_window(region.get_image(gradient), position)
            pattern = pattern.add(window.sign(), alpha=step).clamp_(0, 1)
            candidates = self._propose_positions(problem, position)
            position = find_worst_position(problem, candidates, pattern)
        return region.paste_patch(position, pattern)

    def _propose_positions(self, problem: Problem, position: Tensor) -> Tensor:
        """Return `position` first, so that it wins ties, and then each candidate move."""
        axes = self.stride * torch.eye(2, dtype=position.dtype, device=position.device)
        moves = torch.cat([axes, -axes])
        if not self.all_directions:
            moves = moves[problem.random.integers(len(moves), (1, len(position)))]
        region = problem.region_as(PatchRegion)
        return torch.stack([position, *(region.clamp_position(position + move) for move in moves)])
