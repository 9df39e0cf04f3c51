"""`AdversarialLoss`: one step of a training method, up to the loss, on the caller's module."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from casemate.attacks.problem import UnsupportedProblemError
from casemate.data.batch import Batch, Inputs
from casemate.data.examples import Examples, InMemory
from casemate.data.labels import are_labels, check_labels
from casemate.data.reading import read_splits
from casemate.data.standardisation import Standardisation, convert_to_input_units
from casemate.engine import Losses, Recipe, Session
from casemate.engine.method import build_threat_error
from casemate.errors import CasemateError, require_number, require_seed
from casemate.methods import Method
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import get_weight_dtype
from casemate.models.execution.state import reset_autograd_modes, restore_buffers_on_exit
from casemate.models.interface.outputs import Selector
from casemate.models.interface.wrapped_models import resolve_model_io
from casemate.models.stages import use_stage_gradient
from casemate.registry import build_component
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import Threat, as_threat
from casemate.workflows.adversarial_loss.compatibility import (
    RestrictedSession,
    require_loss_only,
    require_stateless_prepare,
    warn_unsupported_features,
)


class AdversarialLoss:
    """A training method as a criterion: `loss = criterion(model, x, y)`.

    Args:
        method: An id such as trades, a class or a configured method. One that needs more than an
            adversary and an objective raises an error, here or at the first call.
        threat: What the attacker may do, such as linf:8/255.
        data: The training data, for a threat that takes its columns or ranges from it.
        mean, std: The standardisation that the model expects of its inputs. A model from `harden`
            or `load` carries its own.
        select: The key or index of the scores, if the model returns several outputs.
        class_weights: A weight for each class, by which its examples' losses are multiplied.
        seed: The seed of the attack and of dropout; by default `torch.initial_seed()`.

    Attributes:
        terms: The named terms of the last loss, detached.
        step: The number of calls with gradients enabled. With `seed`, it determines the random
            numbers of the next call; restore it to resume exactly.
    """

    def __init__(
        self,
        method: str | Method | type[Method],
        threat: Threat | str,
        *,
        data: Any = None,
        mean: Sequence[float] | float | None = None,
        std: Sequence[float] | float | None = None,
        select: Selector | None = None,
        class_weights: Sequence[float] | Tensor | None = None,
        seed: int | None = None,
    ) -> None:
        self.method: Method = build_component("method", method)
        require_loss_only(self.method)
        self.threat, self._is_threat_resolved = as_threat(threat), data is not None
        if data is not None:
            self.threat = self.threat.resolve_for_data(read_splits(data).train)
        if seed is not None:
            require_seed(seed)
        self.standardisation = Standardisation.from_optional(mean, std)
        self.select, self.seed = select, seed
        self.class_weights = None if class_weights is None else _parse_class_weights(class_weights)
        self.terms: Losses = {}
        self.step = 0
        self._setup: _LossSetup | None = None
        warn_unsupported_features(self.method)

    def __call__(
        self,
        model: nn.Module,
        x: Tensor | Sequence[str],
        y: Tensor,
        lengths: Tensor | None = None,
        *,
        strength: float = 1.0,
    ) -> Tensor:
        """Attack a batch and return the method's loss. Only the first batch's range is checked.

        Args:
            model: The module being trained. It may be compiled or in DistributedDataParallel.
            x, y: The inputs and their class numbers.
            lengths: For padded sequences, the unpadded length of each.
            strength: The fraction of the threat's budget to use, so that a loop can ramp it up.
        """
        if not isinstance(model, nn.Module):
            raise CasemateError(f"model must be the nn.Module being trained, got {model!r:.60}.")
        require_number("strength", strength, most=1)
        wrapper: Any = getattr(model, "_orig_mod", model)  # Unwrap torch.compile.
        is_ddp = isinstance(wrapper, DistributedDataParallel)
        module: nn.Module = wrapper.module if is_ddp else model
        compute = partial(self._compute_loss, module, _build_batch(x, y, lengths), strength)
        return _run_as_ddp_forward(wrapper, compute, y) if is_ddp else compute()

    def __getstate__(self) -> dict[str, Any]:
        # The cached setup refers to the original module, not to a copy of it.
        return vars(self) | {"_setup": None}

    def _compute_loss(self, module: nn.Module, batch: Batch, strength: float) -> Tensor:
        device, is_training = batch.device, torch.is_grad_enabled()
        precision = _CallerAutocast.from_device(device)
        seed = torch.initial_seed() % 2**63 if self.seed is None else self.seed
        with (
            reset_autograd_modes(device),
            fork_global_rng(0, device),
            use_stage_gradient(module, 0),
        ):
            setup = self._prepare_setup(module, batch)
            if setup.unstandardise:
                batch = batch.with_inputs(setup.unstandardise(batch.x))
            step = self._begin_step(setup.session, seed, strength, is_training)
            classifier = setup.classifier.replace(is_training=module.training, fast_path=precision)
            try:
                batch = step.method.feed(step, batch)
                step.can_augment = False
                # Do not attack in float16, where the gradients of a confident model underflow.
                is_bf16 = precision.dtype == torch.bfloat16
                step.model = classifier.replace(fast_path=replace(precision, bf16=is_bf16))
                adversarial = step.method.perturb(step, batch)
                step.model = classifier
                terms = step.method.loss(step, batch, adversarial)
            except UnsupportedProblemError as reason:
                raise build_threat_error(step.method, reason) from reason
            total = torch.stack(list(terms.values())).sum()
        self.terms = {name: term.detach() for name, term in terms.items()}
        self.step += is_training
        return total if is_training else total.detach()

    def _begin_step(
        self, session: Session, seed: int, strength: float, is_training: bool
    ) -> RestrictedSession:
        """Return a session with the random streams of the engine's step `self.step`."""
        if seed != session.recipe.seed:
            session.recipe = replace(session.recipe, seed=seed)
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        session.reseed("step" if is_training else "validation", self.step, rank)
        session.step = self.step
        step = RestrictedSession(session)
        if strength < 1:
            step.threat = self.threat.scaled(strength) or self.threat
        return step

    def _prepare_setup(self, module: nn.Module, batch: Batch) -> "_LossSetup":
        key = module, batch.device, get_weight_dtype(module), id(self.threat), id(self.method)
        if self._setup and self._setup.key == key:
            return self._setup
        raw = InMemory(batch.inputs, batch.targets.cpu(), lengths=batch.lengths)
        if not self._is_threat_resolved:
            _require_resolved_threat(self.threat, raw)
        probe = raw.spread(min(2, len(batch))).to(batch.device)
        model_io = resolve_model_io(module, probe, self.standardisation, self.select)
        standardisation, bounds = model_io.standardisation, self.threat.input_bounds
        examples, is_standardised = convert_to_input_units(raw, bounds, standardisation)
        with restore_buffers_on_exit(module):
            sample = examples.spread(min(8, len(batch))).to(batch.device)
            prepare, select = model_io.prepare, model_io.select
            classifier = _ModeAwareClassifier(module, sample, prepare=prepare, select=select)
        check_labels(examples, classifier.class_count)
        weights, count = self.class_weights, classifier.class_count
        if weights and len(weights) != count:
            raise CasemateError(f"class_weights must have {count} numbers, got {len(weights)}.")
        # The optimiser is never stepped, and SGD is the cheapest to build.
        recipe = Recipe(method=Method(), epochs=1, optimiser="sgd", class_weights=weights)
        session = Session(classifier, examples, examples, self.threat, recipe)
        require_stateless_prepare(session, self.method)
        session.method = copy.copy(self.method)
        session.hooks = [session.method]
        session.method.prepare(session)
        invert = standardisation.invert if standardisation and is_standardised else None
        self._setup = _LossSetup(key, classifier, session, invert)
        return self._setup


@dataclass(frozen=True)
class _LossSetup:
    """The state cached for one model. `unstandardise` is set if inputs arrive standardised."""

    key: tuple[Any, ...]
    classifier: "_ModeAwareClassifier"
    session: Session
    unstandardise: Callable[[Tensor], Tensor] | None


@dataclass(frozen=True, eq=False, init=False, repr=False)
class _ModeAwareClassifier(Classifier):
    """A classifier that ignores `batch_statistics` while the caller is validating."""

    is_training: bool = True

    def freeze_module(self, *, batch_statistics: bool = False) -> AbstractContextManager[None]:
        return super().freeze_module(batch_statistics=batch_statistics and self.is_training)


@dataclass(frozen=True)
class _CallerAutocast(FastPath):
    """The caller's autocast, applied only to the model's passes."""

    dtype: torch.dtype | None = None

    @classmethod
    def from_device(cls, device: torch.device) -> "_CallerAutocast":
        if not torch.is_autocast_enabled(device.type):
            return cls()
        return cls(bf16=True, dtype=torch.get_autocast_dtype(device.type))

    def use_autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, self.dtype, self.bf16, cache_enabled=False)


def _run_as_ddp_forward(
    wrapper: Any, compute_loss: Callable[[], Tensor], dummy_input: Tensor
) -> Tensor:
    """Run `compute_loss` as one forward pass, as DDP expects one for each backward pass."""
    module = wrapper.module
    instance_forward = vars(module).get("forward")

    def restore_forward() -> None:
        vars(module).pop("forward", None)
        if instance_forward:
            module.forward = instance_forward

    def forward(_: Tensor) -> Tensor:
        restore_forward()
        return compute_loss()

    module.forward = forward
    try:
        return wrapper(dummy_input)
    finally:
        restore_forward()


def _build_batch(x: Tensor | Sequence[str], y: Tensor, lengths: Tensor | None) -> Batch:
    if not isinstance(y, Tensor) or not are_labels(y) or len(y) != len(x) or not len(y):
        raise CasemateError("y must be a vector of class numbers, with one for each input.")
    if isinstance(x, Tensor) and not x.is_floating_point():
        raise CasemateError(f"x has dtype {x.dtype}; give floats, such as bytes divided by 255.")
    if isinstance(x, Tensor) and x.grad_fn is not None:
        raise CasemateError(
            "x was computed by a network, which would get no gradient; make that network part of "
            "the model, or detach x."
        )
    # Copies made here can join a graph even if the originals come from inference mode.
    with torch.inference_mode(False):
        inputs: Inputs
        if isinstance(x, Tensor):
            inputs = x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True)
            y = y.to(x.device)
        else:
            inputs = list(x)
        lengths = None if lengths is None else lengths.to(y.device, copy=True)
        return Batch.of(inputs, y.to(torch.long, copy=True), lengths)


def _require_resolved_threat(threat: Threat, batch: Examples) -> None:
    resolved = threat.resolve_for_data(batch)
    if resolved.is_per_example:
        raise CasemateError(
            "The threat has a row for each example, and AdversarialLoss is not told which examples "
            "a batch holds; give one eps and mask for all examples, or use harden."
        )
    if any(new is not old for new, old in zip(resolved.members, threat.members, strict=True)):
        raise CasemateError(
            f"The threat {threat} takes its columns and ranges from the data, and one batch is too "
            "small; give the training data as `data`."
        )


def _parse_class_weights(class_weights: Sequence[float] | Tensor) -> tuple[float, ...]:
    weights = class_weights.tolist() if isinstance(class_weights, Tensor) else list(class_weights)
    for weight in weights:
        require_number("A class weight", weight)
    return tuple(map(float, weights))
