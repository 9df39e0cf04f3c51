"""The model's penultimate features, and the auxiliary heads and attack goals that use them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from casemate.attacks.goals import Goal
from casemate.data.batch import Batch
from casemate.engine import Session
from casemate.engine.networks import MODEL_NAME
from casemate.errors import CasemateError
from casemate.methods.shared.session_utils import take_sample_batch
from casemate.models.classifier import Classifier
from casemate.runtime.rows import flatten_examples


def extract_features(model: Classifier, batch: Batch, *, exact: bool = False) -> Tensor:
    """Return the flattened inputs of `model`'s last linear layer for `batch`."""
    return flatten_examples(model.features(batch, exact=exact)[1])


def extract_frozen_features(
    session: Session, batch: Batch, *, batch_statistics: bool = False
) -> Tensor:
    """Return the features of `batch` with the model frozen and gradients disabled."""
    with session.model.freeze_module(batch_statistics=batch_statistics), torch.no_grad():
        return extract_features(session.model, batch)


def count_features(session: Session) -> int:
    """Return the feature dimension of `session.model`."""
    return extract_frozen_features(session, take_sample_batch(session)).shape[1]


def get_last_linear(model: Classifier) -> nn.Linear:
    """Return the last registered `nn.Linear` of `model`."""
    return [layer for layer in model.module.modules() if isinstance(layer, nn.Linear)][-1]


def require_linear_head(session: Session, *, bias: bool = False) -> None:
    """Raise unless the last linear layer outputs the logits, and has a bias if `bias` is set."""
    with session.model.freeze_module(), torch.no_grad():
        logits, features = session.model.features(take_sample_batch(session), exact=True)
        head = get_last_linear(session.model)
        is_head = (head.in_features, head.out_features) == (features.shape[-1], logits.shape[-1])
        is_head = is_head and torch.allclose(head(features), logits, rtol=1e-3, atol=1e-5)
    if not is_head or (bias and head.bias is None):
        raise CasemateError(
            f"The method {session.method.name} needs a model whose last nn.Linear "
            f"{'has a bias and ' if bias else ''}outputs the logits, one for each class; "
            "change the head, or use pgd-at."
        )


def add_head(session: Session, name: str, head: nn.Module) -> None:
    """Register `head` as `name` and train it with the model. It is checkpointed, not deployed."""
    session.networks.add(name, head.to(take_sample_batch(session).x.dtype), trained_by=MODEL_NAME)


@dataclass(frozen=True, eq=False)
class LossOnlyGoal(Goal):
    """A goal that is never reached, so an attack maximises its loss for every step."""

    def reached(self, outputs: Tensor) -> Tensor:
        return outputs.new_zeros(len(outputs), dtype=torch.bool)


@dataclass(frozen=True, eq=False)
class HeadGoal(Goal):
    """The goal `inner`, evaluated on the outputs of `head` instead of the logits."""

    inner: Goal
    head: Callable[[Tensor], Tensor]

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return self.head(extract_features(model, batch, exact=exact))

    def loss(self, outputs: Tensor) -> Tensor:
        return self.inner.loss(outputs)

    def reached(self, outputs: Tensor) -> Tensor:
        return self.inner.reached(outputs)


@dataclass(frozen=True, eq=False)
class MaximiseCosineSimilarity(LossOnlyGoal):
    """Maximise the cosine similarity between the features and `reference`."""

    reference: Tensor

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return extract_features(model, batch, exact=exact)

    def loss(self, outputs: Tensor) -> Tensor:
        return cosine_similarity(outputs, self.reference)
