"""Randomised smoothing at inference: a majority vote over noisy copies of the input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, get_args

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.registration import register_purifier
from casemate.defenses.tensor_ops import get_cached_tensor, is_traced
from casemate.errors import CasemateError, require_choice, require_number
from casemate.models.classifier import EXTREME_SCALES
from casemate.models.interface.outputs import OutputAdapter, compute_log_mean_probabilities
from casemate.models.stages import Stage, Transform
from casemate.runtime.constraints import UnitFloat

NoiseKind = Literal["gaussian", "laplace"]

DEFAULT_SIGMA = 0.25
CHUNK_VALUES = 2**20
# Mean probabilities count for less than one vote, so they only break ties.
TIE_BREAK = 0.5
# Beyond this, float32 scores cannot distinguish adjacent vote counts.
MAX_SAMPLES = 100_000


@dataclass(frozen=True)
class SmoothingNoise:
    """I.i.d. noise of distribution `kind` and standard deviation `sigma`, never clipped."""

    sigma: float
    kind: NoiseKind = "gaussian"

    def __post_init__(self) -> None:
        require_number("sigma", self.sigma)
        require_choice("noise", self.kind, get_args(NoiseKind))
        if not self.sigma:
            raise CasemateError("sigma must be above 0, got 0.")

    @property
    def laplace_scale(self) -> float:
        return self.sigma / math.sqrt(2)

    def sample_like(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        allocate = partial(torch.empty, x.shape, dtype=x.dtype, device=x.device)
        if self.kind == "gaussian":
            return allocate().normal_(0, self.sigma, generator=generator)
        rate = 1 / self.laplace_scale
        positive, negative = (allocate().exponential_(rate, generator=generator) for _ in range(2))
        return positive.sub_(negative)


def compute_one_hot_votes(scores: Tensor) -> Tensor:
    """Return a one-hot mask of the top class of `scores`. A tie or a NaN votes for no class."""
    is_top = scores == scores.amax(-1, keepdim=True)
    return is_top & (is_top.sum(-1, keepdim=True) == 1)


def expand_copies(x: Tensor, count: int) -> Tensor:
    """Repeat each example in `x` `count` times along a new second dimension."""
    return x[:, None].expand(-1, count, *x.shape[1:])


@register_purifier("smooth", paper="Cohen et al. 2019", cost="draws passes", standing="holds up")
@dataclass(eq=False, kw_only=True)
class Smooth(Stage):
    """Classify by a vote over noisy copies of the input; `certify` gives its robust radius.

    The scores are the logarithms of the vote fractions, with the gradient of the mean
    probabilities. Training mode uses one sample.

    Args:
        sigma: The noise's standard deviation, in input units.
        draws: The number of noisy copies that vote.
        noise: gaussian or laplace.
        alpha: The significance level of the test that decides whether to abstain.
    """

    stochastic = True
    sigma: float = DEFAULT_SIGMA
    draws: Annotated[int, Interval(ge=1, le=MAX_SAMPLES)] = 100
    noise: NoiseKind = "gaussian"
    alpha: UnitFloat = 0.001

    def __post_init__(self) -> None:
        super().__post_init__()
        SmoothingNoise(self.sigma, self.noise)  # Validates sigma.

    def purify(self, x: Tensor) -> Tensor:
        return x + SmoothingNoise(self.sigma, self.noise).sample_like(x)

    def fan_out(self, x: Tensor) -> int:
        return self.draws

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        if self.training:
            return rest(self(x))
        adapter, chunks = detect_output_form(rest, x), []
        chunk_size = self.draws if is_traced(x) else max(1, CHUNK_VALUES // max(1, x.numel()))
        for start in range(0, self.draws, chunk_size):
            count = min(chunk_size, self.draws - start)
            noisy = self(expand_copies(x, count).flatten(0, 1))
            logits = adapter.compute_logits(partial(rest, noisy), len(noisy))
            chunks.append(logits.unflatten(0, (-1, count)))
        logits = torch.cat(chunks, 1)
        votes = compute_one_hot_votes(logits).sum(1).to(logits.dtype)
        log_means = compute_log_mean_probabilities(logits.nan_to_num())
        return _StraightThroughVote.apply(log_means, votes).log_softmax(1)

    def find_abstentions(self, scores: Tensor) -> Tensor:
        """Return which rows of `scores` have a top class whose margin is not significant."""
        weights = scores.detach().cpu().double().exp() * (self.draws + TIE_BREAK)
        first, second = (weights + TIE_BREAK / 2).nan_to_num().long().topk(2).values.unbind(1)
        allowed = get_cached_tensor(second, _compute_runner_up_limits, self.draws, self.alpha)
        return (second > allowed[(first + second).clamp(0, self.draws)]).to(scores.device)


def _compute_runner_up_limits(sample_count: int, alpha: float) -> np.ndarray:
    """For each top-two vote total, return the largest runner-up count significant at `alpha`."""
    from scipy.special import bdtr

    totals = np.arange(sample_count + 1)
    low, high = np.full_like(totals, -1), totals + 1
    for _ in range(int(sample_count).bit_length() + 2):
        middle = (low + high + 1) // 2
        is_significant = (middle < high) & (2 * bdtr(middle.clip(0, totals), totals, 0.5) <= alpha)
        low, high = np.where(is_significant, middle, low), np.where(is_significant, high, middle)
    return low


class _StraightThroughVote(torch.autograd.Function):
    """The log of the vote counts, with the gradient of the log mean probabilities."""

    @staticmethod
    def forward(_: object, log_means: Tensor, votes: Tensor) -> Tensor:
        return torch.logaddexp(votes.log(), log_means + math.log(TIE_BREAK))

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Sequence[Tensor | None]:
        return gradient, None


def detect_output_form(rest: Transform, x: Tensor) -> OutputAdapter:
    """Probe `rest` with inputs like `x` to detect whether it returns logits or probabilities."""
    if is_traced(x):
        return OutputAdapter()  # If that is wrong, the export fails its check against the original.
    first = x[:1].detach().nan_to_num(0, 0, 0)
    probes = [first, *((first - 0.5) * scale for scale in EXTREME_SCALES)]
    with torch.no_grad():
        return OutputAdapter.from_calls([partial(rest, p) for p in probes], len(first), None)
