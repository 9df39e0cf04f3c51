"""Checks that a method is only a loss. They are automatic, so custom methods declare nothing."""

import inspect
import warnings
from dataclasses import replace
from typing import Any

from torch import nn

from casemate.data.batch import Batch
from casemate.defenses.learner import Learner
from casemate.engine import Method, Session
from casemate.engine.method import TRAINER_ONLY_HOOKS
from casemate.engine.networks import MODEL_NAME
from casemate.engine.state_serialisation import hash_state
from casemate.errors import CasemateError, summarise_error
from casemate.models.execution.copying import copy_module
from casemate.registry import get_registered_id

# An allowlist, so that any attribute added to `Session` is blocked until it is listed here.
ALLOWED_ATTRIBUTES = frozenset(
    {"model", "device", "threat", "full_threat", "method", "addons", "hooks", "ranks", "pool"}
    | {"step_cache", "random", "step", "batch_slice", "micro_batch"}
)


def _build_error(method: object, cause: str) -> CasemateError:
    return CasemateError(
        f"The method {get_registered_id(method)} needs the training engine, as it {cause}; "
        "train with cm.harden, or choose a method that is only a loss, such as pgd-at or trades."
    )


def require_loss_only(method: Any) -> None:
    """Raise if `method` declares a need for the engine, in a hook or an attribute."""
    if isinstance(method, Learner):
        raise _build_error(method, "trains a stage, and not the classifier")
    for name in TRAINER_ONLY_HOOKS:
        if inspect.getattr_static(method, name) is not getattr(Method, name):
            raise _build_error(method, f"has its own `{name}`")
    if method.assembly or method.purifiers:
        raise _build_error(method, "builds a network or stages around the model")
    if method.pool_use == "needed":
        raise _build_error(method, "trains on unlabelled data")


def warn_unsupported_features(method: Method) -> None:
    """Warn of the features of `method` that only `harden` provides."""
    if method.rescue:
        warnings.warn(
            f"{method.name} can overfit catastrophically. cm.harden detects that and rolls back, "
            "but a loss cannot; validate against a multi-step attack.",
            stacklevel=3,
        )
    if method.detectors:
        warnings.warn(
            f"A model trained by {method.name} relies on detectors; after training, fit "
            f"cm.Pipeline(model, detect={list(method.detectors)}).",
            stacklevel=3,
        )


def require_stateless_prepare(session: Session, method: Method) -> None:
    """Run `method.prepare` on a copy of `session`'s model, and raise if it changes any state."""
    if type(method).prepare is Method.prepare:
        return
    try:
        module = copy_module(session.model.module)
    except Exception as error:  # Copying the model's attributes may raise any exception.
        cause = f"prepares a model that cannot be copied ({summarise_error(error)})"
        raise _build_error(method, cause) from error
    before, recipe = _summarise_module(module), replace(session.recipe, method=method)
    classifier, examples = session.view_of(module), session.train
    trial = Session(classifier, examples, examples, session.threat, recipe)
    if others := [name for name in trial.networks if name != MODEL_NAME]:
        raise _build_error(method, f"has another network ({others[0]})")
    if trial.state:
        raise _build_error(method, f"keeps state between steps ({next(iter(trial.state))})")
    if trial.model.module is not module or _summarise_module(module) != before:
        raise _build_error(method, "changes the model before training")
    if vars(trial.method).keys() != vars(method).keys():
        raise _build_error(method, "sets its own attributes before training")


def _summarise_module(module: nn.Module) -> list[Any]:
    layers = [(type(m), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in module.modules()]
    return [layers, [p.requires_grad for p in module.parameters()], hash_state(module.state_dict())]


class RestrictedSession(Session):
    """A view of `parent` that raises on access to attributes that only `Trainer` maintains.

    Attributes:
        can_augment: True until `augmented` has returned the caller's batch as the only view.
    """

    def __init__(self, parent: Session) -> None:
        self._blocked_names = {n for n in vars(parent) if n[0] != "_"} - ALLOWED_ATTRIBUTES
        vars(self).update({n: v for n, v in vars(parent).items() if n not in self._blocked_names})
        self.step_cache, self.can_augment, self._parent = {}, True, parent

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_blocked_names", ()):
            raise _build_error(self.method, f"uses `session.{name}`")
        raise AttributeError(name)

    def derive_step_seed(self, *purpose: object) -> int:
        return self._parent.derive_step_seed(*purpose)

    def augmented(self, batch: Batch) -> Batch:
        if not self.can_augment:
            raise _build_error(self.method, "makes its own augmented views")
        self.can_augment = False
        return batch
