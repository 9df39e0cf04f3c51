"""Adversarial Training on Purification: corrupt an image at random, and restore it."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.checks import RepeatCount
from casemate.defenses.critic import CRITIC, add_critic
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.atop.restorers import (
    BlockGrid,
    Inpainter,
    MaskedAutoencoder,
)
from casemate.defenses.purifiers.learned.base import ImageLearner, register_learned_purifier
from casemate.defenses.purifiers.smoothing import DEFAULT_SIGMA, MAX_SAMPLES, Smooth
from casemate.engine.default_attacks import ONE_STEP_ATTACK, build_multi_step_attack
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.engine.validation import compute_accuracies
from casemate.errors import CasemateError, require_number
from casemate.models.observation import Observation
from casemate.models.stages import Stage, Transform
from casemate.runtime.constraints import NonNegativeFloat, UnitFloat

CorruptionKind = Literal["rt1", "rt2", "rt3"]

BLOCKS_PER_SIDE = 8


@register_learned_purifier(
    "atop", paper="Lin et al. 2024", cost="1 purifier pass; 4 for rt3", standing="overstated"
)
@dataclass(eq=False, kw_only=True)
class Atop(ImageLearner):
    """Add noise, mask blocks, and restore the image with a network tuned against attacks.

    Args:
        transform: rt1 masks blocks; rt2 adds noise first; rt3 adds noise, and restores every
            block from the others, in 1 / mask passes.
        restorer: gan, an inpainting network with a critic; or mae, a masked auto-encoder.
        sigma: The noise's standard deviation, in input units, at the data's own resolution.
        mask: The fraction of the blocks that is masked.
        block: The side of a block in pixels; by default an eighth of the image side.
        width: Channels of the restorer's first layer.
        pretrain: The fraction of training that uses no classification loss. 1 never fine-tunes.
        against: The model attacked for fine-tuning examples: the whole pipeline, the undefended
            classifier, or none for clean examples.
        steps: The number of steps of that attack.
        weight: The weight of the classification loss in fine-tuning.
        realism: The weight of the adversarial loss of a gan. 0 trains without a critic.
        votes: The number of random samples that vote on the prediction.
    """

    preset: ClassVar[Preset] = Preset(epochs=10, batch_size=64, learning_rate=0.01, ramp=0)
    judged_by: ClassVar[str] = "progress"

    transform: CorruptionKind = "rt2"
    restorer: Literal["gan", "mae"] = "gan"
    sigma: NonNegativeFloat = DEFAULT_SIGMA
    mask: float = 0.25
    block: Annotated[int, Interval(ge=1, le=1024)] | None = None
    width: Annotated[int, Interval(ge=1, le=512)] = 32
    pretrain: UnitFloat = 0.3
    against: Literal["pipeline", "classifier", "none"] = "pipeline"
    steps: RepeatCount = 1
    weight: NonNegativeFloat = 1.0
    realism: NonNegativeFloat = 0.01
    votes: Annotated[int, Interval(ge=1, le=MAX_SAMPLES)] = 1

    def __post_init__(self) -> None:
        require_number("mask", self.mask, 0.05 if self.transform == "rt3" else 0, 0.9)
        super().__post_init__()
        if self.votes > 1 and not self._noise_std:
            raise CasemateError(f"votes={self.votes} needs noise; use rt2 or rt3, and sigma > 0.")

    @property
    def stochastic(self) -> bool:
        return bool(self._noise_std or self.mask)

    @property
    def needs_threat(self) -> bool:  # type: ignore[override]
        return self.against != "none" and self.pretrain < 1

    def resolve_options(self, shape: tuple[int, ...], sample: Observation) -> None:
        super().resolve_options(shape, sample)
        self.block = self.block or max(1, round(min(shape[1:]) / BLOCKS_PER_SIDE))

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.grid = BlockGrid(shape[1], shape[2], self.block or 1)
        if self.grid.block_count < 2 * self._pass_count:
            raise CasemateError(f"block={self.block} leaves too few blocks to mask; lower it.")
        factory = Inpainter if self.restorer == "gan" else MaskedAutoencoder
        self.network = factory(shape[0], self.grid, self.width)

    def restore_images(self, x: Tensor) -> Tensor:
        return self._mask_and_restore(self._add_noise(x)).clamp(0, 1)

    def fan_out(self, x: Tensor) -> int:
        return self.votes

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        if self.votes == 1 or self.training:
            return rest(self(x))
        smoothing = self._build_smoothing()
        return smoothing.around(x, lambda noisy: rest(self._mask_and_restore(noisy).clamp(0, 1)))

    def find_abstentions(self, scores: Tensor) -> Tensor:
        if self.votes == 1:
            return super().find_abstentions(scores)
        return self._build_smoothing().find_abstentions(scores)

    def as_smoothing(self) -> list[Stage]:
        if not self._noise_std:
            return [self]
        weight = next(self.parameters())
        restorer = self.continued(sigma=0.0, votes=1).to(weight.device, weight.dtype)
        return [self._build_smoothing(), restorer]

    def prepare(self, lesson: Lesson) -> None:
        if self._has_critic and self.shape:
            add_critic(lesson.session, self, self.shape[0], self.width)

    def step(self, lesson: Lesson, batch: Batch) -> None:
        session = lesson.session
        is_fine_tuning, inputs = session.progress >= self.pretrain, batch
        if is_fine_tuning and self.against != "none":
            multi_step = build_multi_step_attack(self.steps, 1.5 / self.steps)
            attack = multi_step if self.steps > 1 else ONE_STEP_ATTACK
            run_attack = session.attack if self.against == "pipeline" else lesson.attack_classifier
            inputs = run_attack(batch, attack)
        real, fakes = 2 * batch.x - 1, []

        def compute_losses() -> Losses:
            restored = self._mask_and_restore(self._add_noise(inputs.x))
            fakes.append(2 * restored.detach() - 1)
            error = restored - batch.x
            losses = {"restoration": (error.abs() if self.restorer == "gan" else error**2).mean()}
            if self._has_critic:
                critic_scores = session.networks[CRITIC](2 * restored - 1)
                losses["realism"] = -self.realism * critic_scores.mean()
            if is_fine_tuning:
                logits = lesson.classifier.logits(batch.with_inputs(restored.clamp(0, 1)))
                losses["classification"] = self.weight * session.cross_entropy(logits, batch)
            return losses

        def compute_critic_loss() -> Losses:
            images = torch.cat([real, fakes[-1]])
            real_scores, fake_scores = session.networks[CRITIC](images).chunk(2)
            return {CRITIC: ((1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()) / 2}

        lesson.update_weights(compute_losses)
        if self._has_critic:
            lesson.update_weights(compute_critic_loss, CRITIC)

    def validate(self, lesson: Lesson) -> dict[str, float]:
        """Select the last epoch, as accuracy from one sample is too noisy to compare."""
        session = lesson.session
        votes, self.votes = self.votes, 1
        try:
            return compute_accuracies(session, session.model) | {"progress": session.progress}
        finally:
            self.votes = votes

    @property
    def _noise_std(self) -> float:
        return 0.0 if self.transform == "rt1" else self.sigma

    @property
    def _pass_count(self) -> int:
        return max(2, round(1 / self.mask)) if self.transform == "rt3" else 1

    @property
    def _has_critic(self) -> bool:
        return self.restorer == "gan" and self.realism > 0

    def _build_smoothing(self) -> Smooth:
        return Smooth(sigma=self._noise_std, draws=self.votes).eval()

    def _add_noise(self, x: Tensor) -> Tensor:
        return x + self._noise_std * torch.randn(x.shape, dtype=x.dtype, device=x.device)

    def _mask_and_restore(self, noisy: Tensor) -> Tensor:
        image, grid = 2 * noisy.clamp(0, 1) - 1, self.grid
        order = grid.sample_permutations(noisy)
        if self.transform != "rt3":
            count = min(round(self.mask * grid.block_count), grid.block_count - 1)
            return (self.network(image, order < count, count) + 1) / 2
        output = torch.zeros_like(image)
        for index in range(self._pass_count):
            is_masked = order % self._pass_count == index
            count = len(range(index, grid.block_count, self._pass_count))
            restored = self.network(image, is_masked, count)
            output = output + grid.expand_to_pixels(is_masked) * restored
        return (output + 1) / 2
