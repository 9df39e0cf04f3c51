"""Forward passes that read or modify hidden activations without leaving hooks in the model."""

from dataclasses import dataclass, field
from functools import partial
from itertools import count
from traceback import walk_stack

from torch import Tensor
from torch.utils import checkpoint

from casemate.data.batch import Batch
from casemate.defenses.purifiers.in_model.interception import (
    ACTIVATIONS,
    LayerCall,
    LayerHook,
    intercept_layers,
)
from casemate.engine import Session
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier


def compute_hooked_logits(session: Session, batch: Batch, hook: LayerHook) -> Tensor:
    """Compute logits for `batch`, replacing each activation's output by `hook`'s, unless None."""
    # A compiled graph would bypass the hook.
    model = session.model.replace(compiled=None)

    def call_hook(call: LayerCall) -> Tensor | None:
        # The backward pass would recompute a checkpointed layer without the hook.
        if any(frame.f_globals is vars(checkpoint) for frame, _ in walk_stack(None)):
            raise CasemateError(
                f"The method {session.method.name} modifies hidden layers, which gradient "
                "checkpointing would recompute unmodified; disable it, or use n-fgsm."
            )
        return hook(call)

    return intercept_layers(
        session.method, ACTIVATIONS, call_hook, lambda _: model.logits(batch), batch.x
    )


class _StopForward(Exception):
    """Aborts a forward pass at a layer, with that layer's output as its argument."""


def compute_layer_output(
    model: Classifier, layer: str, batch: Batch, *, exact: bool = False, min_rows: int = 0
) -> Tensor:
    """Run `model` on `batch` until `layer` outputs at least `min_rows` rows, and return them."""

    def stop_forward(output: Tensor) -> None:
        if len(output) >= min_rows:
            raise _StopForward(output)

    try:
        with model.tapped(layer, stop_forward):
            model.logits(batch, exact=exact)
    except _StopForward as stop:
        return stop.args[0]
    raise CasemateError(
        f"The layer {layer!r} did not run on a batch; use a model that always calls it."
    )


@dataclass
class HiddenOffsets:
    """Additive offsets for hidden activations, numbered from 1 in execution order.

    Only activations with a row for each example are numbered.

    Attributes:
        layers: Numbers of the activations to modify.
        gradients: Loss gradient at each of `layers`, from the last backward pass.
    """

    layers: range
    offsets: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)

    def compute_logits(self, session: Session, batch: Batch) -> Tensor:
        numbers = count(1)

        def add_offset(call: LayerCall) -> Tensor | None:
            if len(call.output) != len(batch) or (layer := next(numbers)) not in self.layers:
                return None
            output = call.output
            if output.requires_grad:
                output.register_hook(partial(self._store_gradient, layer, batch))
            return output + self.offsets[layer].to(output) if layer in self.offsets else None

        return compute_hooked_logits(session, batch, add_offset)

    def _store_gradient(self, layer: int, batch: Batch, gradient: Tensor) -> None:
        # Use the input dtype, because norms accumulated in bf16 are too imprecise.
        self.gradients[layer] = gradient.to(batch.x.dtype, copy=True)
