"""Attack goals: a loss to maximise and a success test for each example."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.runtime.rows import PerExample

Loss = Literal["ce", "margin", "dlr"]

MAX_TARGET_CLASSES = 9


@dataclass(frozen=True, eq=False)
class Goal(PerExample, ABC):
    """The objective of an attack. Tensor fields have one row for each example."""

    @abstractmethod
    def loss(self, outputs: Tensor) -> Tensor:
        """Return the loss that the attack maximises for each row of `outputs`."""

    @abstractmethod
    def reached(self, outputs: Tensor) -> Tensor:
        """Return whether each row of `outputs` is a success."""

    def margin(self, outputs: Tensor) -> Tensor:
        """Return the score that ranks candidates by `outputs`; higher is nearer to success."""
        return self.loss(outputs)

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        """Return the outputs of `model` on `batch`, in full precision if `exact` is set."""
        return model.logits(batch, exact=exact)

    def replace_loss(self, loss: Loss) -> Self:
        """Return this goal with `loss` as its loss, if it supports several."""
        return self


@dataclass(frozen=True, eq=False)
class ClassGoal(Goal):
    """A goal on the predicted class. The margin is in logits, and crosses zero at success.

    `ce` is the log-odds form of cross-entropy. It orders points as cross-entropy does and its
    gradient has the same direction, but it cannot underflow on a confident model.
    """

    classes: Tensor
    loss_name: Loss = "ce"

    def replace_loss(self, loss: Loss) -> Self:
        return replace(self, loss_name=loss)

    def _compute_logit_gap(self, logits: Tensor, is_soft: bool) -> Tensor:
        """Return the maximum (or logsumexp) of the other logits minus the logit of `classes`."""
        others = logits.scatter(1, self.classes[:, None], -torch.inf)
        top = others.logsumexp(1) if is_soft else others.max(1).values
        return top - gather_class_logits(logits, self.classes)

    def _scale_loss(self, margin: Tensor, logits: Tensor, is_targeted: bool) -> Tensor:
        """Divide `margin` by the spread of the top logits for DLR, if there are enough classes."""
        top_count = 4 if is_targeted else 3
        if self.loss_name != "dlr" or logits.shape[1] < top_count:
            return margin
        top = logits.topk(top_count).values
        return margin / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


@dataclass(frozen=True, eq=False)
class Misclassify(ClassGoal):
    """Predict any class but the true one. A tie counts as a misclassification.

    Args:
        classes: The true classes.
        loss_name: ce, margin or dlr.
        target_classes: Classes that the loss targets. Any wrong class is still a success.
    """

    target_classes: Tensor | None = None

    def replace_target(self, target_classes: Tensor) -> Self:
        return replace(self, target_classes=target_classes)

    def rank_wrong_classes(self, logits: Tensor, count: int) -> Tensor:
        """Return up to `count` wrong classes for each example, by descending `logits`."""
        others = logits.nan_to_num().scatter(1, self.classes[:, None], -torch.inf)
        return others.topk(min(count, logits.shape[1] - 1)).indices

    def margin(self, outputs: Tensor) -> Tensor:
        return self._compute_logit_gap(outputs, is_soft=False)

    def reached(self, outputs: Tensor) -> Tensor:
        # The negated comparison counts NaN outputs as a failure of the model.
        return ~(self.margin(outputs) < 0)

    def loss(self, outputs: Tensor) -> Tensor:
        if self.target_classes is None:
            margin = self._compute_logit_gap(outputs, is_soft=self.loss_name == "ce")
        else:
            target_logits = gather_class_logits(outputs, self.target_classes)
            margin = target_logits - gather_class_logits(outputs, self.classes)
        return self._scale_loss(margin, outputs, self.target_classes is not None)


@dataclass(frozen=True, eq=False)
class Target(ClassGoal):
    """Predict exactly the target class.

    Args:
        classes: The target classes.
        loss_name: ce, margin or dlr.
    """

    def margin(self, outputs: Tensor) -> Tensor:
        return -self._compute_logit_gap(outputs, is_soft=False)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.margin(outputs) > 0

    def loss(self, outputs: Tensor) -> Tensor:
        margin = -self._compute_logit_gap(outputs, is_soft=self.loss_name == "ce")
        return self._scale_loss(margin, outputs, is_targeted=True)


@dataclass(frozen=True, eq=False)
class Diverge(Goal):
    """Move the prediction away from a reference, regardless of the label.

    Args:
        reference: The logits to diverge from.
    """

    reference: Tensor

    def loss(self, outputs: Tensor) -> Tensor:
        return compute_kl_divergence(self.reference, outputs)

    def reached(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1) != self.reference.argmax(1)


def gather_class_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the entry of each row of `logits` at `classes`."""
    return logits.gather(1, classes[:, None]).squeeze(1)


def compute_kl_divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    """Return KL(`logits` ‖ `other_logits`) for each example, finite in value and gradient."""
    log_p = logits.log_softmax(-1)
    return (log_p.exp() * (log_p - other_logits.log_softmax(-1))).sum(-1)


def select_target_classes(goal: Goal, outputs: Tensor, count: int) -> Tensor | None:
    """Return up to `count` wrong classes by `outputs`, or None unless `goal` is `Misclassify`."""
    if not isinstance(goal, Misclassify):
        return None
    targets = goal.target_classes
    return goal.rank_wrong_classes(outputs, count) if targets is None else targets[:, None]
