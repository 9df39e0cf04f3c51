"""The base classes of training methods and add-ons.

Subclass one as a frozen dataclass whose fields are its options. Keep mutable state in the
session, which is checkpointed.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal, Misclassify
from casemate.attacks.problem import UnsupportedProblemError
from casemate.data.batch import Batch
from casemate.engine.session import Losses, Objective, Session
from casemate.engine.validation import compute_accuracies
from casemate.errors import CasemateError
from casemate.registry import get_registered_id, register_base
from casemate.runtime.constraints import Validated

PoolUse = Literal["none", "optional", "needed"]

# Only `Trainer` calls these, so `AdversarialLoss` rejects a method that overrides any of them.
TRAINER_ONLY_HOOKS = (
    "after_epoch",
    "after_update",
    "around_update",
    "before_epoch",
    "evaluating",
    "rows",
    "step",
)


def mark_traceable[Function: Callable[..., Losses]](loss: Function) -> Function:
    """Declare that a method's `loss` reads no Python value that changes between steps."""
    vars(loss)["is_traceable"] = True
    return loss


def can_compile_whole(method: "Method", addons: Sequence["Addon"]) -> bool:
    """Return whether each step is one attack, then one backward pass of a traceable loss."""
    has_one_update = type(method).step is Method.step and all(
        type(hooks).around_update is TrainingHooks.around_update for hooks in (method, *addons)
    )
    has_one_loss = all(type(addon).loss is Addon.loss for addon in addons)
    return has_one_update and has_one_loss and hasattr(method.loss, "is_traceable")


class TrainingHooks(Validated):
    """The hooks that methods and add-ons share. The method's hook runs before the add-ons'.

    Attributes:
        pool_use: Whether `session.pool`, the unlabelled examples, is unused, optional or needed.
    """

    pool_use: ClassVar[PoolUse] = "none"

    def prepare(self, session: Session) -> None:
        """Add networks and state to `session`. On resuming, the checkpoint is loaded after this."""

    def before_epoch(self, session: Session) -> None:
        """Run before each epoch, for example to switch phase or to make a pass over the data."""

    def feed(self, session: Session, batch: Batch) -> Batch:
        """Return the batch to train on instead of `batch`."""
        return batch

    def around_update(
        self, session: Session, objective: Objective, descend: Callable[[], None]
    ) -> None:
        """Wrap `descend`, which differentiates `objective` and steps the model's optimiser."""
        descend()

    def after_update(self, session: Session) -> None:
        """Run after each model update, once every `around_update` has returned."""

    def evaluating(self, session: Session) -> AbstractContextManager[object]:
        """Return a context manager that swaps in the weights to validate and save."""
        return nullcontext()

    def after_epoch(self, session: Session, metrics: dict[str, float]) -> None:
        """Run after validation. `metrics` is the same in every process."""


@register_base("addon")
class Addon(TrainingHooks):
    """An extension that combines with any training method, such as weight averaging."""

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        """Return extra loss terms for the clean `batch` and its `adversarial` version."""
        return {}


@register_base("method")
class Method(TrainingHooks):
    """A training method: an adversary (`perturb`) and an objective (`loss`), or a whole `step`.

    Attributes:
        judged_by: The validation metric that checkpoint selection maximises.
        rescue: The attack that replaces the method's adversary after catastrophic overfitting.
        keeps_pool_labels: Whether labels that come with the unlabelled pool are kept.
        detectors: The ids of detectors to fit to the trained model.
    """

    judged_by: ClassVar[str] = "robust"
    rescue: ClassVar[Attack | None] = None
    keeps_pool_labels: ClassVar[bool] = False
    detectors: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        return get_registered_id(self)

    @property
    def updates_per_batch(self) -> int:
        """The number of model updates per batch, which divides the default number of epochs."""
        return 1

    @property
    def accumulates(self) -> bool:
        """Whether gradients can be accumulated. A method that overrides `step` may set it."""
        return type(self).step is Method.step

    @property
    def assembly(self) -> Any:
        """A `cm.defenses.Assembly` to train and deploy instead of the model, or None."""
        return None

    @property
    def purifiers(self) -> tuple[Any, ...]:
        """Stages that precede the model, both in training and in the result."""
        return ()

    def rows(self, session: Session) -> Tensor:
        """Return the indices of this epoch's training examples, as a function of `session` only."""
        return torch.arange(len(session.train))

    def feed(self, session: Session, batch: Batch) -> Batch:
        return session.augmented(batch)

    def goal(self, session: Session, batch: Batch) -> Goal:
        """Return the attack goal for `batch`, used in validation and by `session.attack`."""
        return Misclassify(batch.targets)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        """Return the adversarial version of `batch`."""
        return batch

    @mark_traceable
    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        """Return the loss terms for the clean `batch` and its `adversarial` version."""
        return {"adversarial": session.cross_entropy(session.model.logits(adversarial), batch)}

    def step(self, session: Session, batch: Batch) -> None:
        """Train on `batch`. Override it to make several updates."""
        session.learn(batch, self.perturb(session, batch))

    def validate(self, session: Session) -> dict[str, float]:
        """Return the metrics over all processes. Every network is in evaluation mode."""
        return compute_accuracies(session, session.model)


def build_threat_error(method: Method, reason: UnsupportedProblemError) -> CasemateError:
    """Return the error for a `method` whose attack rejected the threat with `reason`."""
    return CasemateError(
        f"The method {method.name} cannot train against this threat, as {reason}; "
        "`casemate list method` shows the others."
    )
