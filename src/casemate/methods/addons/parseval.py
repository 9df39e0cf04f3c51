"""Parseval networks: hidden layers stay near tight frames, so none amplifies a perturbation."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, get_args

import torch
from annotated_types import Interval
from torch import Tensor, nn

from casemate.engine import Addon, Session
from casemate.engine.optimisers import list_hidden_weights
from casemate.errors import CasemateError
from casemate.registry import Modality, register


@register(
    "addon",
    "parseval",
    paper="Cisse et al. 2017",
    modalities=get_args(Modality),
    cost="two matrix products for each layer",
    standing="overstated",
    departs="`beta` is 0.1, as a smaller one cannot keep up with Muon; no convex aggregation or "
    "row sampling.",
)
@dataclass(frozen=True, kw_only=True)
class Parseval(Addon):
    """After each update, pull the singular values of every hidden layer towards 1.

    The retraction is W ← (1 + β) W − β W Wᵀ W. A convolution is scaled by its window overlap, so
    that it is at most 1-Lipschitz at convergence. The last layer, normalisation layers and residual
    sums are unconstrained, so there is no certificate; the paper's convex combinations would change
    the architecture.

    Args:
        beta: Retraction strength. The paper's 0.0003 assumes hundreds of epochs of SGD. It is
            reduced for a layer whose weights are so large that the step would overshoot.
    """

    beta: Annotated[float, Interval(ge=0, le=0.5)] = 0.1

    def prepare(self, session: Session) -> None:
        if not _list_hidden_layers(session.model.module):
            raise CasemateError(
                "parseval constrains hidden linear and convolutional layers, and the model has no "
                "trainable ones; use a deeper model, or remove the add-on."
            )

    def after_update(self, session: Session) -> None:
        with torch.no_grad():
            for layer in _list_hidden_layers(session.model.module):
                weight, scale = layer.weight, math.sqrt(_count_window_overlap(layer))
                frames = scale * weight.flatten(1).unflatten(0, (getattr(layer, "groups", 1), -1))
                weight.copy_((_apply_retraction(frames, self.beta) / scale).reshape(weight.shape))


def _apply_retraction(frames: Tensor, beta: float) -> Tensor:
    if frames.shape[1] > frames.shape[2]:
        return _apply_retraction(frames.mT, beta).mT
    gram = frames @ frames.mT
    # A row sum bounds σ², and while β σ² ≤ 1 no singular value can cross zero and diverge.
    rate = gram.abs().sum(2, keepdim=True).amax(1, keepdim=True).reciprocal().clamp_max(beta)
    return frames + rate * (frames - gram @ frames)


def _count_window_overlap(layer: Any) -> int:
    """Return the maximum number of `layer`'s windows that contain one input value."""
    if isinstance(layer, nn.Linear):
        return 1
    axes = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    return math.prod(math.ceil(size * math.gcd(step, gap) / step) for size, step, gap in axes)


def _list_hidden_layers(module: nn.Module) -> list[Any]:
    """List one layer of `module` per hidden weight, even if the weight is tied."""
    owners = {p: layer for layer in module.modules() for p in layer.parameters(recurse=False)}
    types = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = ((owners[weight], weight) for weight in list_hidden_weights([module]))
    return [layer for layer, w in layers if isinstance(layer, types) and layer.weight is w]
