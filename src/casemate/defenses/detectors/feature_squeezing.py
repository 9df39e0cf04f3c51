"""Feature squeezing: detecting predictions that change when fine detail is removed."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import compute_safe_log, is_grey_image
from casemate.defenses.purifiers.image.base import require_images
from casemate.defenses.purifiers.image.filters import MAX_WINDOW_SIZE, Median
from casemate.defenses.purifiers.image.quantisation import BitDepth
from casemate.defenses.registration import register_image_detector
from casemate.defenses.tensor_ops import apply_in_chunks
from casemate.models.observation import Observation
from casemate.models.stages import attach_surrogate_gradient

GREY_BITS, COLOUR_BITS = 1, 5
COLOUR_STRENGTH = 2.0
SEARCH_WINDOW = 13
# Smaller weights are negligible, and subnormal numbers are slow on a CPU.
MIN_LOG_WEIGHT = -30


@register_image_detector(
    "feature-squeeze", paper="Xu et al. 2018", cost="a filter and a pass for each squeezer"
)
@dataclass(eq=False, kw_only=True)
class FeatureSqueeze(Detector):
    """Score the largest change in the probabilities when the image is quantised or smoothed.

    The score is the log-odds of half the L1 distance. It ranks inputs as that distance does, but
    keeps a gradient where the model is confident.

    Args:
        bits: The bit depth; by default 1 for grey images and 5 for colour.
        median: The side of the median filter.
        strength: The strength of non-local means, in grey levels; by default 2 for colour images
            and 0 (disabled) for grey images.
    """

    bits: Annotated[int, Interval(ge=1, le=16)] | None = None
    median: Annotated[int, Interval(ge=1, le=MAX_WINDOW_SIZE)] = 2
    strength: Annotated[float, Interval(ge=0, le=255)] | None = None

    def apply_squeezers(self, x: Tensor) -> list[Tensor]:
        """Return each squeezer's output for `x`. Near-identity squeezers get BPDA gradients."""
        require_images(self, x.shape[1:])
        is_grey = is_grey_image(x.shape[1:])
        rounding = BitDepth(bits=self.bits or (GREY_BITS if is_grey else COLOUR_BITS))
        versions = [attach_surrogate_gradient(rounding.purify(x), x)]
        versions.append(Median(size=self.median).purify(x))
        default_strength = 0 if is_grey else COLOUR_STRENGTH
        if strength := default_strength if self.strength is None else self.strength:
            smooth = partial(apply_non_local_means, strength=strength / 255)
            smoothed = apply_in_chunks(smooth, x.detach(), 2**14)
            versions.append(attach_surrogate_gradient(smoothed, x))
        return versions

    def score(self, seen: Observation) -> Tensor:
        log_p = seen.logits.log_softmax(1)
        squeezed = torch.stack([seen.of(x).logits for x in self.apply_squeezers(seen.x)])
        log_q = squeezed.log_softmax(2)
        distance = (log_p.exp() - log_q.exp()).abs().sum(2) / 2
        return (compute_safe_log(distance) - log_p.minimum(log_q).logsumexp(2)).amax(0)


def apply_non_local_means(x: Tensor, strength: float) -> Tensor:
    """Average nearby pixels of `x`, weighted by 3 × 3 patch similarity at scale `strength`."""
    height, width = x.shape[2:]
    padded = functional.pad(x, [SEARCH_WINDOW // 2 + 1] * 4, mode="replicate")
    centre = functional.pad(x, [1] * 4, mode="replicate")
    # All horizontal shifts, stacked in a new first dimension.
    shifts = padded.unfold(3, width + 2, 1).movedim(3, 0).contiguous()
    total = torch.zeros_like(shifts[..., :height, :width])
    weight = torch.zeros_like(total[:, :, :1])
    for top in range(SEARCH_WINDOW):
        shifted = shifts[..., top : top + height + 2, :]
        gaps = reduce(torch.add, (shifted - centre).square_().split(1, 2))
        gaps = (gaps[..., :-2, :] + gaps[..., 1:-1, :]).add_(gaps[..., 2:, :])
        gaps = (gaps[..., :-2] + gaps[..., 1:-1]).add_(gaps[..., 2:])
        similarity = gaps.div_(-9 * x.shape[1] * strength**2).clamp_min_(MIN_LOG_WEIGHT).exp_()
        total.addcmul_(similarity, shifted[..., 1:-1, 1:-1])
        weight += similarity
    return total.sum(0) / weight.sum(0)
