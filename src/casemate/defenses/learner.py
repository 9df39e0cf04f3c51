"""Stages with their own networks, which the engine trains while the classifier is frozen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from casemate.attacks.base import Attack
from casemate.data.batch import Batch
from casemate.engine.method import Losses, Objective
from casemate.engine.networks import MODEL_NAME
from casemate.engine.presets import Preset
from casemate.engine.session import Session
from casemate.errors import CasemateError, require_count
from casemate.models.classifier import Classifier
from casemate.models.observation import Observation
from casemate.models.stages import Stage
from casemate.registry import get_registered_id, register_base
from casemate.runtime.constraints import NonNegativeInt


@dataclass(frozen=True)
class Lesson:
    """The training context that is passed to a `Learner`.

    Attributes:
        session: The training session. Its `model` combines the learner and the classifier.
        classifier: The frozen, differentiable classifier: undefended for a purifier, and with its
            purifiers for a detector.
        observe: Maps inputs and their lengths to the `Observation` that a detector scores.
    """

    session: Session
    classifier: Classifier
    observe: Callable[[Tensor, Tensor | None], Observation]

    def update_weights(self, objective: Objective, optimiser: str = MODEL_NAME) -> None:
        """Take one optimiser step.

        Args:
            objective: Computes the named losses.
            optimiser: The name of the optimiser; by default that of the learner.
        """
        self.session.update(lambda: self.compute_with_autocast(objective), optimiser=optimiser)

    def compute_with_autocast(self, objective: Objective) -> Losses:
        """Evaluate `objective` in the session's precision, and return float32 losses."""
        with self.session.model.fast_path.use_autocast(self.session.device):
            return {name: loss.float() for name, loss in objective().items()}

    def run_validation(self, compute_losses: Callable[[Batch], Losses]) -> dict[str, float]:
        """Return `fit`: the negated mean of `compute_losses` over the validation batches."""
        totals = torch.zeros(2, device=self.session.device)
        for batch in self.session.validation_batches():
            losses = self.compute_with_autocast(partial(compute_losses, batch))
            totals[0] -= len(batch) * sum(loss.detach() for loss in losses.values())
            totals[1] += len(batch)
        self.session.ranks.average([totals])
        return {"fit": float(totals[0] / totals[1])}

    def attack_classifier(self, batch: Batch, attack: Attack) -> Batch:
        """Run `attack` on `batch` against the classifier, ignoring the learner."""
        return self.session.attack(batch, attack, victim=self.classifier)


@register_base("method")
@dataclass(eq=False, kw_only=True)
class Learner(Stage):
    """A trainable stage. Training it again starts from its current weights.

    Args:
        epochs: Passes over the training data; the default depends on the stage.
        shape: The shape of one input, set by training.
        classes: The number of classes, set by training.
    """

    needs_fitting: ClassVar[bool] = True
    needs_threat: ClassVar[bool] = False
    supports_bf16: ClassVar[bool] = True
    preset: ClassVar[Preset] = Preset(ramp=0)
    judged_by: ClassVar[str] = "fit"

    epochs: NonNegativeInt | None = None
    shape: tuple[int, ...] | None = None
    classes: int | None = None

    def __post_init__(self) -> None:
        """Build the networks if the shape is known. Subclasses run their checks before this."""
        super().__post_init__()
        if self.shape is not None and self.classes is not None:
            self.shape = tuple(self.shape)
            for count in (*self.shape, self.classes):
                require_count("Each of shape and classes", count)
            self.build(self.shape, self.classes)
            self.requires_grad_(False).eval()

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        """Create the networks from the options alone, so that saved weights can be loaded.

        Args:
            shape: The shape of one input.
            classes: The number of classes.
        """

    def resolve_options(self, shape: tuple[int, ...], sample: Observation) -> None:
        """Set options that depend on the input `shape` or on `sample`, before `build`."""

    def prepare(self, lesson: Lesson) -> None:
        """Add training-only networks, such as a critic, to `lesson.session.networks`.

        Args:
            lesson: The training context.
        """

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        """Return the named scalar losses, whose sum training minimises.

        Args:
            lesson: The training context.
            batch: Clean training examples.
        """
        raise CasemateError(f"The stage {get_registered_id(self)} has no loss; define `losses`.")

    def step(self, lesson: Lesson, batch: Batch) -> None:
        """Run one training step. Override it to update a critic as well.

        Args:
            lesson: The training context.
            batch: Clean training examples.
        """
        lesson.update_weights(lambda: self.losses(lesson, batch))

    def validate(self, lesson: Lesson) -> dict[str, float]:
        """Return the validation metrics. By default, `fit` is the negated loss.

        Args:
            lesson: The training context.
        """
        return lesson.run_validation(lambda batch: self.losses(lesson, batch))

    def list_warnings(self, metrics: dict[str, float]) -> list[str]:
        """Return warnings for the user, given the validation `metrics` of the selected epoch."""
        return []

    def build_from_sample(self, sample: Observation, classes: int) -> None:
        """Build the networks for the inputs of `sample` and `classes`, unless they exist."""
        shape = tuple(sample.x.shape[1:])
        if self.shape is None or self.classes is None:
            self.resolve_options(shape, sample)
            self.shape, self.classes = shape, classes
            self.__post_init__()
            self.to(sample.x.device, sample.x.dtype)
        elif (self.shape, self.classes) != (shape, classes):
            raise CasemateError(
                f"The stage {get_registered_id(self)} was built for {self.classes} classes of "
                f"shape {self.shape}, got {classes} of shape {shape}; create a new stage."
            )

    @classmethod
    def drop_external_options(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Return `stored` without the options that make training import or download anything."""
        return stored

    def continued(self, **options: Any) -> Self:
        """Return a copy with the same weights, for further training.

        Args:
            options: The options to change.
        """
        other = replace(self, **options)
        other.load_state_dict(self.state_dict())
        return other

    def list_trainable_modules(self) -> list[nn.Module]:
        """Return the modules whose weights training may change."""
        return [self]

    def train(self, mode: bool = True) -> Self:
        # A frozen stage stays in evaluation mode, so that a classifier trains on it as deployed.
        return super().train(mode and any(weight.requires_grad for weight in self.parameters()))
