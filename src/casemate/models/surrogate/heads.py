"""Logits from a model's inner tensors, which bypass votes, ranks and other postprocessing."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from casemate.models.interface.outputs import OutputAdapter, compute_log_mean_probabilities
from casemate.models.surrogate.trace import ForwardTrace

# Among more members than this, no single one matters enough for a surrogate of its own.
MAX_EXCLUDED_MEMBERS = 16
SOFT_TEMPERATURE = 3.0
# The margin, relative to the spread of the logits, by which an aligned decision leads.
ALIGNMENT_MARGIN = 1e-3


class SurrogateHead(ABC):
    """Computes logits from the trace of a forward pass, instead of from the model's output."""

    @abstractmethod
    def compute_logits(self, trace: ForwardTrace) -> Tensor | None:
        """Return the logits, or None if `trace` lacks the tensors that this head reads."""


@dataclass(frozen=True)
class InnerLogits(SurrogateHead):
    """The mean of some of `ForwardTrace.inner_logits`.

    Attributes:
        is_soft_vote: Average tempered probabilities instead. That wastes no gradient on a member
            that is already wrong, and unlike the true mean it keeps one for a confident member.
    """

    indices: tuple[int, ...]
    is_soft_vote: bool = False

    def compute_logits(self, trace: ForwardTrace) -> Tensor | None:
        inner_logits = trace.inner_logits
        if not inner_logits or max(self.indices) >= len(inner_logits):
            return None
        members = torch.stack([pad_binary_logits(inner_logits[i]) for i in self.indices], 1)
        if self.is_soft_vote:
            return compute_log_mean_probabilities(members / SOFT_TEMPERATURE)
        return members.mean(1)

    def __str__(self) -> str:
        if len(self.indices) == 1:
            return "inner logits"
        return f"{'soft vote' if self.is_soft_vote else 'mean'} of inner logits"


@dataclass(frozen=True, eq=False)
class DistilledHead(SurrogateHead):
    """A small network from `ForwardTrace.features` to logits, fitted to the model's decisions."""

    network: nn.Module
    feature_count: int

    def compute_logits(self, trace: ForwardTrace) -> Tensor | None:
        if trace.features is None or trace.features.shape[1] != self.feature_count:
            return None
        return self.network(trace.features.float())

    def __str__(self) -> str:
        return "distilled head"


def list_member_heads(indices: tuple[int, ...]) -> list[InnerLogits]:
    """List the combinations of the inner logits `indices`, other than their mean."""
    if len(indices) < 2:
        return []
    heads = [InnerLogits(indices, is_soft_vote=True), InnerLogits((-1,))]
    if 2 < len(indices) <= MAX_EXCLUDED_MEMBERS:
        # Opposing gradients cancel in a mean, although fooling a majority would suffice.
        subsets = (indices[:i] + indices[i + 1 :] for i in range(len(indices)))
        return heads + [InnerLogits(subset, is_soft_vote=True) for subset in subsets]
    return [*heads, InnerLogits(indices[:1])]


def pad_binary_logits(logits: Tensor) -> Tensor:
    """Return `logits` in at least float32, with a single logit padded to two columns."""
    return OutputAdapter("logits").to_logits(logits)


def align_with_decision(logits: Tensor, scores: Tensor) -> Tensor:
    """Raise `logits` where needed so that the top class of `scores` wins. Keep the gradient."""
    values, scores = logits.detach(), scores.detach().nan_to_num(torch.inf)
    is_top = scores == scores.amax(1, keepdim=True)
    margin = ALIGNMENT_MARGIN * values.std(1, keepdim=True) + 1e-6 * values.abs().amax(1, True)
    # Tied classes all get one value, so that a tie stays a tie.
    top = (values + margin * ~is_top).amax(1, keepdim=True)
    return top.where(is_top, values) + (logits - values)
