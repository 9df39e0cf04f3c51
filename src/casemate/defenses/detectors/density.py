"""Detectors that compare an input's features with those of its predicted class."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.batching import collect_labelled_features
from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import compute_safe_log, drop_top_class
from casemate.defenses.detectors.uncertainty import compute_uncertainty
from casemate.defenses.registration import register_detector
from casemate.defenses.tensor_ops import compute_pairwise_distances
from casemate.errors import CasemateError
from casemate.models.observation import Observation
from casemate.models.stages import Fitting, attach_surrogate_gradient

# Squared bandwidths to try, as powers of 2 times the squared distance to a nearest neighbour.
BANDWIDTH_EXPONENTS = range(-12, 5)
HELD_OUT_COUNT = 500
# The resolution of an entropy in float32.
MIN_ENTROPY_GAP = 1e-6


@register_detector("kde", paper="Feinman et al. 2017", cost="a distance to each stored example")
@dataclass(eq=False, kw_only=True)
class Kde(Detector):
    """Score the last hidden layer under a kernel density estimate of the predicted class.

    Args:
        bandwidth: The σ of the kernel exp(−distance² / σ²). By default, it maximises the
            likelihood of held-out training examples.
        examples: The maximum number of training examples to store and save with the pipeline.
    """

    needs_fitting = True
    bandwidth: Annotated[float, Interval(ge=1e-9)] | None = None
    examples: Annotated[int, Interval(ge=2)] = 5000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_empty_buffers("centre", "references", "sigma")
        self._register_empty_buffers("labels", dtype=torch.long)

    def fit(self, fitting: Fitting) -> None:
        batches, observe = fitting.batches(self.examples), fitting.observe
        features, labels = collect_labelled_features(
            self, batches, lambda b: observe(b.x, b.lengths).features
        )
        # Distances use a matrix product, which loses precision far from the origin.
        self.centre: Tensor = features.mean(0)
        self.references: Tensor = features - self.centre
        self.labels: Tensor = labels.long()
        self.sigma: Tensor = features.new_tensor(self.bandwidth or self._select_bandwidth())

    def score(self, seen: Observation) -> Tensor:
        require_fitted_shape(self, seen.features, self.centre.shape)
        centred = seen.features.to(self.centre.dtype) - self.centre
        is_member = self.labels == seen.logits.argmax(1)[:, None]
        # A class with no stored example is compared with all examples.
        is_member |= ~is_member.any(1, keepdim=True)
        squares = compute_pairwise_distances(centred, self.references).square()
        return _compute_kernel_nll(squares / self.sigma**2, is_member)

    def _select_bandwidth(self) -> float:
        """Return the bandwidth with the highest leave-one-out likelihood."""
        indices = torch.arange(len(self.labels), device=self.labels.device)
        held_out = indices[:: math.ceil(len(indices) / HELD_OUT_COUNT)]
        squares = compute_pairwise_distances(self.references[held_out], self.references).square()
        is_member = (self.labels == self.labels[held_out, None]) & (indices != held_out[:, None])
        # A duplicate would drive the bandwidth to zero.
        is_member &= squares > 1e-6 * squares.mean()
        squares, is_member = squares[is_member.any(1)], is_member[is_member.any(1)]
        if not len(squares):
            return 1.0
        # Keep only same-class distances, which are few if there are many classes.
        same_class = squares.masked_fill(~is_member, torch.inf)
        squares = same_class.topk(int(is_member.sum(1).max()), largest=False, sorted=False).values
        nearest, is_member = float(squares.amin(1).mean()), squares.isfinite()
        dimensions = int((self.references != self.references[0]).any(0).sum())

        def compute_nll(squared_bandwidth: float) -> float:
            normaliser = dimensions / 2 * math.log(squared_bandwidth)
            nll = float(_compute_kernel_nll(squares / squared_bandwidth, is_member).mean())
            return nll + normaliser

        candidates = (nearest * 2.0**exponent for exponent in BANDWIDTH_EXPONENTS)
        return min(candidates, key=compute_nll) ** 0.5


@register_detector("rce", paper="Pang et al. 2018", cost="a distance to each stored example")
@dataclass(eq=False, kw_only=True)
class RceTest(Kde):
    """For a model trained with rce: flag low density, low non-maximal entropy or low confidence.

    Density alone misses an attack that zeroes every feature, which rce makes easy.

    Args:
        bandwidth: The σ of the density's kernel; by default the maximum-likelihood value.
        examples: The maximum number of training examples to store and save with the pipeline.
        measure: density of the features, entropy of the non-maximal classes, confidence, or all as
            three scores. The entropy needs at least three classes.
    """

    measure: Literal["all", "density", "entropy", "confidence"] = "all"

    def __post_init__(self) -> None:
        self.expect_scores(3 if self.measure == "all" else 1)
        super().__post_init__()

    def fit(self, fitting: Fitting) -> None:
        if self._uses_measure("density"):
            super().fit(fitting)
        elif self.measure == "entropy" and fitting.classes < 3:
            raise CasemateError("The entropy needs at least 3 classes; give rce another measure.")

    def score(self, seen: Observation) -> Tensor:
        columns = [super().score(seen)] if self._uses_measure("density") else []
        if self._uses_measure("entropy") and seen.logits.shape[1] > 2:
            columns.append(_compute_entropy_gap(seen.logits))
        if self._uses_measure("confidence"):
            columns.append(compute_uncertainty(seen.logits))
        return torch.stack(columns, 1)

    def _uses_measure(self, measure: str) -> bool:
        return self.measure in ("all", measure)


def _compute_kernel_nll(scaled_squares: Tensor, class_mask: Tensor) -> Tensor:
    """Return the negative log of the mean kernel value over each row's `class_mask`."""
    total = (-scaled_squares).masked_fill(~class_mask, -torch.inf).logsumexp(1)
    return class_mask.sum(1).to(total.dtype).log() - total


def _compute_entropy_gap(logits: Tensor) -> Tensor:
    """Return the log of the gap between the non-maximal classes' entropy and its maximum."""
    others = drop_top_class(logits, logits.argmax(1))
    log_p = others.log_softmax(1)
    gap = (log_p.exp() * (log_p + math.log(others.shape[1]))).sum(1)
    # Half the variance approximates a small gap, and keeps a gradient when one class dominates.
    surrogate = compute_safe_log(others.var(1, correction=0) / 2, MIN_ENTROPY_GAP)
    return attach_surrogate_gradient(compute_safe_log(gap, MIN_ENTROPY_GAP), surrogate)
