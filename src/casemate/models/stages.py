"""The base class of inference-time defences, and the gradients that they declare to attacks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.models.observation import Observation
from casemate.models.surrogate.bpda import call_atomically
from casemate.runtime.constraints import Validated

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Fitting:
    """The data and functions that `Stage.fit` may use.

    Args:
        batches: Yields up to the given number of training examples, from all classes, as they
            reach the stage.
        rest: Maps the stage's output to scores, through the later stages and the classifier.
        classes: The number of classes in the training data.
        observe: Builds the `Observation` of the given inputs and lengths.
        attacked: Attacks a batch without knowledge of the stage, with ten steps of PGD or with
            the attack given as a second argument.
        threat: The threat of those attacks, or None.
    """

    batches: Callable[[int], Iterator[Batch]]
    rest: Transform
    classes: int
    observe: Callable[[Tensor, Tensor | None], Observation]
    attacked: Callable[..., Batch]
    threat: Any


class Stage(Validated, nn.Module):
    """One step of a defence. Subclass it as a `@dataclass(eq=False, kw_only=True)` of options.

    Sample from torch's global generator, independently for each example. Store fitted state in
    buffers, which take their saved shape on loading.

    Attributes:
        gradient: How reliable the autograd gradient of `purify` is.
        acts_on_inputs: False if `around` applies `purify` elsewhere, such as to activations.
        is_classifier: Whether the stage computes the scores itself, and so must come last.
        needs_fitting: Whether `fit` must be called before use.
        supports_bf16: Whether attacks and training may run `purify` in reduced precision.
        bounds: The expected range of the inputs.
        gradient_index: The index in `list_gradients` of the gradient to use; None for autograd's.
    """

    gradient: ClassVar[Literal["exact", "unreliable", "none"]] = "exact"
    acts_on_inputs: ClassVar[bool] = True
    is_classifier: ClassVar[bool] = False
    needs_fitting: ClassVar[bool] = False
    supports_bf16: ClassVar[bool] = False
    bounds: ClassVar[tuple[float, float]] = (0.0, 1.0)
    gradient_index: int | None = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # The __init__ that a dataclass generates does not call nn.Module.__init__.
        stage = super().__new__(cls)
        nn.Module.__init__(stage)
        return stage

    @property
    def stochastic(self) -> bool:
        return False

    def purify(self, x: Tensor) -> Tensor:
        """Transform the inputs `x` exactly as in deployment."""
        return x

    def stand_ins(self) -> Sequence[Transform]:
        """Return smooth BPDA approximations of `purify`, best first."""
        return () if self.gradient == "exact" else (lambda x: x,)

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        """Compute the scores of `x`. Override it to act inside `rest`, or to combine calls.

        Args:
            x: The inputs of this stage.
            rest: Maps its output to scores, through the later stages and the classifier.
        """
        return rest(self(x))

    def fan_out(self, x: Tensor) -> int:
        """Return the rows that `around` makes per row of `x`, so that callers can send fewer."""
        return 1

    def find_abstentions(self, scores: Tensor) -> Tensor:
        """Return a mask of the rows of `scores`, from `around`, on which the stage abstains."""
        return torch.zeros(len(scores), dtype=torch.bool, device=scores.device)

    def fit(self, fitting: Fitting) -> None:
        """Learn from the training data in `fitting`. Options that are set here are saved."""

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the output shape for one input of `shape`, to build a matching classifier."""
        return shape

    def as_smoothing(self) -> list["Stage"]:
        """Return equivalent stages, starting with any noise that can be certified."""
        return [self]

    def list_gradients(self) -> list[Transform | None]:
        """List the functions to differentiate instead of `purify`, best first; None is itself."""
        autograd: list[Transform | None] = [] if self.gradient == "none" else [None]
        return [*self.stand_ins(), *autograd] or [None]

    def _register_empty_buffers(self, *names: str, dtype: torch.dtype | None = None) -> None:
        """Register a placeholder for each of `names`, which `fit` or loading replaces."""
        for name in names:
            self.register_buffer(name, torch.empty(0, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        is_declared = self.gradient_index is not None and self.gradient != "exact"
        return call_atomically(self._run_purifier, x) if is_declared else self._run_purifier(x)

    def _run_purifier(self, x: Tensor) -> Tensor:
        approximation = None
        if self.gradient_index is not None and x.requires_grad and torch.is_grad_enabled():
            choices = self.list_gradients()
            approximation = choices[min(self.gradient_index, len(choices) - 1)]
        # bf16 would move pixels by half an 8-bit level, which changes rounding decisions.
        with nullcontext() if self.supports_bf16 else torch.autocast(x.device.type, enabled=False):
            if approximation is None:
                return self.purify(x)
            smooth = approximation(x)
            return attach_surrogate_gradient(self.purify(x.detach()), smooth)

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in saved:
                setattr(self, name, buffer.new_empty(saved[prefix + name].shape))
        super()._load_from_state_dict(saved, prefix, *rest)


def attach_surrogate_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value` with the gradient of `surrogate`."""
    return call_atomically(_substitute_gradient, value, surrogate)


def _substitute_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach())


def infer_output_shape(stages: Sequence[Stage], shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return the shape of one input of `shape` after `stages`; empty for text."""
    return reduce(lambda sides, stage: stage.shape_after(sides), stages, shape or ())


def list_stages(module: nn.Module) -> list[Stage]:
    """List the stages inside `module`."""
    return [layer for layer in module.modules() if isinstance(layer, Stage)]


def get_fitted_buffer_keys(module: nn.Module) -> set[str]:
    """Return the `state_dict` keys of `module` whose shapes depend on a stage's training data."""
    stages = [(path, layer) for path, layer in module.named_modules() if isinstance(layer, Stage)]
    return {key for path, stage in stages for key, _ in stage.named_buffers(path, recurse=False)}


def list_gradient_indices(module: nn.Module) -> range:
    """Return the values of `gradient_index` that some stage of `module` declares."""
    return range(max((len(stage.list_gradients()) for stage in list_stages(module)), default=1))


@contextmanager
def use_stage_gradient(module: nn.Module, gradient_index: int | None) -> Iterator[None]:
    """Set `gradient_index` on each stage of `module` for the duration of the block."""
    saved = [(stage, stage.gradient_index) for stage in list_stages(module)]
    try:
        for stage, _ in saved:
            stage.gradient_index = gradient_index
        yield
    finally:
        for stage, previous in saved:
            stage.gradient_index = previous
