"""Detectors that reject inputs on which the classifier is uncertain."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from casemate.attacks.goals import Target
from casemate.defenses.checks import MAX_REPEATS
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import (
    compute_class_margins,
    compute_safe_log,
    sample_logits,
)
from casemate.defenses.registration import register_detector
from casemate.models.observation import Observation
from casemate.models.stages import Fitting, attach_surrogate_gradient

DROPOUTS = {
    nn.Dropout: functional.dropout,
    nn.Dropout1d: functional.dropout1d,
    nn.Dropout2d: functional.dropout2d,
    nn.Dropout3d: functional.dropout3d,
}
DEFAULT_DROPOUT_RATE = 0.5


@register_detector(
    "confidence",
    paper="Hendrycks and Gimpel 2017; Stutz et al. 2020",
    cost="nothing",
    standing="baseline",
)
@dataclass(eq=False, kw_only=True)
class Confidence(Detector):
    """The log-odds against the predicted class. It is the rejection rule of the method ccat."""

    def score(self, seen: Observation) -> Tensor:
        return compute_uncertainty(seen.logits)


@register_detector(
    "dropout-uncertainty",
    paper="Feinman et al. 2017",
    cost="draws passes, or of the last layer alone",
)
@dataclass(eq=False, kw_only=True)
class DropoutUncertainty(Detector):
    """The log of the variance of the probabilities under dropout.

    It uses the model's dropout modules or, if there are none, drops the last layer's inputs.

    Args:
        draws: The number of dropout masks per input.
        rate: The dropout probability; by default that of each module, or else 0.5.
    """

    stochastic = True
    needs_fitting = True
    draws: Annotated[int, Interval(ge=2, le=MAX_REPEATS)] = 50
    rate: Annotated[float, Interval(ge=0.001, le=0.99)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_empty_buffers("head")

    def fit(self, fitting: Fitting) -> None:
        """Cache the last layer's weights if dropout affects only that layer."""
        batch = next(fitting.batches(16))
        observation = fitting.observe(batch.x, batch.lengths)
        self.head: Tensor = batch.x.new_empty(0)
        if _find_dropouts(observation.classifier):
            return
        features, last = observation.features, _find_last_layer(observation.classifier)
        expected = observation.logits.log_softmax(1)
        if last.weight.shape == (expected.shape[1], features.shape[1]):
            logits = last(features.to(last.weight.dtype)).to(features.dtype)
            if torch.allclose(logits.log_softmax(1), expected, 1e-3, 1e-3):
                self.head = last.weight.detach().clone()

    def score(self, seen: Observation) -> Tensor:
        logits, top = self._sample_logits(seen), seen.logits.argmax(1)
        probs = logits.softmax(2)
        variance = (probs - probs.mean(1, keepdim=True)).square().mean(1).sum(1)
        if not logits.requires_grad:
            return compute_safe_log(variance)
        # The sum of squared odds of the other classes tracks a small variance and never saturates.
        is_top = functional.one_hot(top, logits.shape[2]).bool()[:, None]
        log_odds = (2 * compute_class_margins(logits, top)).masked_fill(is_top, -torch.inf)
        return attach_surrogate_gradient(compute_safe_log(variance), log_odds.logsumexp((1, 2)))

    def _sample_logits(self, observation: Observation) -> Tensor:
        drop = partial(functional.dropout, p=self.rate or DEFAULT_DROPOUT_RATE)
        if len(self.head):
            features = observation.features.to(self.head.dtype)[:, None].expand(-1, self.draws, -1)
            return observation.logits[:, None] + (drop(features) - features) @ self.head.T
        with ExitStack() as hooks:
            dropouts = _find_dropouts(observation.classifier)
            sites = {m: partial(function, p=self.rate or m.p) for m, function in dropouts.items()}
            for module, mask in (sites or {_find_last_layer(observation.classifier): drop}).items():
                hook = module.register_forward_pre_hook(lambda _, x, mask=mask: mask(x[0]))
                hooks.enter_context(hook)
            return sample_logits(observation, self.draws, lambda x: x)


def compute_uncertainty(logits: Tensor) -> Tensor:
    """Return log((1 − p) / p) for the top probability p of `logits`. It cannot saturate."""
    return -Target(logits.argmax(1)).loss(logits)


def _find_dropouts(classifier: nn.Module) -> dict:
    return {
        module: function
        for module in classifier.modules()
        for kind, function in DROPOUTS.items()
        if isinstance(module, kind) and module.p
    }


def _find_last_layer(classifier: nn.Module) -> nn.Linear | _ConvNd:
    return [m for m in classifier.modules() if isinstance(m, nn.Linear | _ConvNd)][-1]
