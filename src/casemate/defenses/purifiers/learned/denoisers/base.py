"""Denoisers trained on pairs of adversarial and clean images."""

from dataclasses import dataclass

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.data.batch import Batch
from casemate.defenses.checks import RepeatCount
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import ImageLearner
from casemate.defenses.purifiers.learned.unet import UNet
from casemate.engine.default_attacks import ONE_STEP_ATTACK, build_multi_step_attack
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.runtime.constraints import UnitFloat
from casemate.runtime.rows import select_per_example


@dataclass(eq=False, kw_only=True)
class AdversarialDenoiser(ImageLearner):
    """A denoiser trained on attacks against the undefended classifier, never against itself.

    Args:
        steps: The number of steps of the training attack.
        clean_share: The fraction of the training images that is left clean.
    """

    needs_threat = True

    steps: RepeatCount = 3
    clean_share: UnitFloat = 0.25

    def build_attack(self, lesson: Lesson) -> Attack:
        return build_multi_step_attack(self.steps) if self.steps > 1 else ONE_STEP_ATTACK

    def corrupt_batch(self, lesson: Lesson, batch: Batch) -> Tensor:
        with torch.autocast(batch.device.type, enabled=False):
            attacked = lesson.attack_classifier(batch, self.build_attack(lesson)).x
        uniform = lesson.session.random.uniform(batch.x.new_empty(len(batch)))
        return select_per_example(uniform < self.clean_share, batch.x, attacked)

    def compute_restoration_losses(self, lesson: Lesson, restored: Tensor, batch: Batch) -> Losses:
        """Return the losses between the `restored` images and the clean `batch`."""
        return {"pixels": (restored - batch.x).square().mean()}

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        restored = self.restore_unclipped(self.corrupt_batch(lesson, batch))
        return self.compute_restoration_losses(lesson, restored, batch)

    def restore_unclipped(self, x: Tensor) -> Tensor:
        """Restore `x` without clipping, which would block the gradient of a pixel loss."""
        return self.restore_images(x)


@dataclass(eq=False, kw_only=True)
class ResidualDenoiser(AdversarialDenoiser):
    """A denoiser that subtracts the perturbation predicted by a U-Net."""

    preset = Preset(epochs=3, batch_size=64, learning_rate=0.02, ramp=0)

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.network = UNet(shape[0], shape[0], min(shape[1:]), self.width)

    def restore_unclipped(self, x: Tensor) -> Tensor:
        return x - self.network(2 * x - 1)

    def restore_images(self, x: Tensor) -> Tensor:
        return self.restore_unclipped(x).clamp(0, 1)
