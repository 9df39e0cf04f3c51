"""Total-variation minimisation from a random subset of the pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from casemate.defenses.checks import RepeatCount
from casemate.defenses.purifiers.image.base import GUO_2018, ImageStage
from casemate.defenses.purifiers.image.filters import GaussianBlur
from casemate.defenses.registration import register_image_purifier
from casemate.defenses.tensor_ops import apply_in_chunks
from casemate.models.stages import Transform

# The primal step times the weight. Any value converges; this one is fastest on photographs.
PRIMAL_STEP = 0.015

_blur_images = GaussianBlur(sigma=0.7).purify


@register_image_purifier("tv-min", paper=GUO_2018, cost="11 operations for each value and step")
@dataclass(eq=False, kw_only=True)
class TvMin(ImageStage):
    """Drop pixels at random, and find the image of least total variation that fits the rest.

    It minimises ‖kept · (u − x)‖² + weight · TV(u), where TV adds up the absolute differences
    between neighbours in each channel.

    Args:
        keep: The probability of keeping each pixel.
        weight: The weight of the total variation.
        steps: The number of solver steps. It is fixed, so that images in a batch are independent.
    """

    gradient = "none"
    keep: Annotated[float, Interval(ge=0.01, le=1)] = 0.5
    weight: Annotated[float, Interval(ge=1e-6)] = 0.03
    steps: RepeatCount = 30

    @property
    def stochastic(self) -> bool:
        return self.keep < 1

    def purify(self, x: Tensor) -> Tensor:
        self.require_image_size(x)
        return apply_in_chunks(self._drop_and_reconstruct, x.detach(), 2**16)

    def stand_ins(self) -> Sequence[Transform]:
        # In expectation, a pixel's value spreads to the dropped pixels around it.
        return (_blur_images, *super().stand_ins())

    def _drop_and_reconstruct(self, x: Tensor) -> Tensor:
        keep_mask = torch.rand(len(x), 1, *x.shape[2:], device=x.device) < self.keep
        return minimise_total_variation(x, keep_mask.to(x.dtype), self.weight, self.steps)


def minimise_total_variation(x: Tensor, keep_mask: Tensor, weight: float, steps: int) -> Tensor:
    """Minimise the `TvMin` objective for `x` with `weight`, in `steps` parallel updates.

    The solver is linearised split Bregman (Chambolle and Pock 2011). Pixels where `keep_mask` is 0
    have no effect.
    """
    guess, tau = _fill_missing_pixels(x, keep_mask), PRIMAL_STEP / weight
    gain = 2 * tau * keep_mask / (1 + 2 * tau * keep_mask)
    # With images innermost, a shift along either axis is a few long runs of memory.
    inputs = (t.expand_as(x).permute(2, 3, 0, 1).flatten(2) for t in (guess, gain * x, 1 - gain))
    u, target, slack = (t.clone(memory_format=torch.contiguous_format) for t in inputs)
    u_bar = u.clone()
    # The dual variables times tau, with a zero past each border.
    down = functional.pad(torch.zeros_like(u), [0, 0, 0, 0, 0, 1])
    across = functional.pad(torch.zeros_like(u), [0, 0, 0, 1])
    edges = (down[1:-1], u_bar[1:], u_bar[:-1]), (across[:, 1:-1], u_bar[:, 1:], u_bar[:, :-1])
    below, above, right, left = down[1:], down[:-1], across[:, 1:], across[:, :-1]
    updated = torch.empty_like(u)
    for _ in range(steps):
        for dual, later, earlier in edges:
            # The product of the two step sizes may be at most 1/8, the gradient's squared norm.
            dual.add_(later, alpha=1 / 8).sub_(earlier, alpha=1 / 8)
            dual.clamp_(-PRIMAL_STEP, PRIMAL_STEP)
        torch.add(u, below, out=updated).sub_(above).add_(right).sub_(left)
        torch.addcmul(target, updated, slack, out=updated)
        torch.lerp(u, updated, 2, out=u_bar)
        u, updated = updated, u
    u = u.unflatten(2, x.shape[:2]).permute(2, 3, 0, 1).contiguous()
    # An unfinished solve may overshoot the range that the optimum lies in.
    return u.clamp_(guess.amin((2, 3), keepdim=True), guess.amax((2, 3), keepdim=True))


def _fill_missing_pixels(x: Tensor, keep_mask: Tensor) -> Tensor:
    """Interpolate dropped pixels from nearby kept ones, or else from the mean of all kept."""
    known, epsilon = x * keep_mask, 1e-4
    mean = known.sum((2, 3), keepdim=True) / keep_mask.sum((2, 3), keepdim=True).clamp_min(1)
    filled = (_blur_images(known) + epsilon * mean) / (_blur_images(keep_mask) + epsilon)
    return filled.lerp(x, keep_mask)
