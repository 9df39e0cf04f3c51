"""Purification by greedy decoding with a PixelCNN."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from casemate.data.batch import Batch
from casemate.defenses.learner import Lesson
from casemate.defenses.purifiers.learned.base import ImageLearner, register_learned_purifier
from casemate.defenses.purifiers.learned.generative.pixel_cnn import LEVELS, PixelCnn
from casemate.engine.method import Losses
from casemate.engine.presets import Preset

# The softmax over the levels costs more than the rest of the network, so few pixels are scored.
SCORED_FRACTION = 0.25


@register_learned_purifier(
    "pixel-defend",
    paper="Song et al. 2018",
    cost="1 pass of a PixelCNN, in width + 2 × height steps",
    standing="broken",
)
@dataclass(eq=False, kw_only=True)
class PixelDefend(ImageLearner):
    """In raster order, move each sub-pixel to the nearby level that a PixelCNN finds likeliest.

    Args:
        radius: The maximum change of a sub-pixel, in 8-bit levels.
        depth: The number of masked layers after the first.
    """

    gradient = "none"
    supports_bf16 = False
    preset = Preset(epochs=2, batch_size=32, learning_rate=0.06, ramp=0)

    radius: Annotated[int, Interval(ge=0, le=LEVELS - 1)] = 16
    depth: Annotated[int, Interval(ge=0, le=64)] = 2

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.network = PixelCnn(shape[0], self.width, self.depth)

    def restore_images(self, x: Tensor) -> Tensor:
        offsets = torch.arange(-self.radius, self.radius + 1, device=x.device)

        def select_likeliest_level(logits: Tensor, levels: Tensor) -> Tensor:
            allowed = (levels[..., None] + offsets).clamp_(0, LEVELS - 1)
            return allowed.gather(2, logits.gather(2, allowed).argmax(2, keepdim=True))[..., 0]

        levels = self.network.rewrite_pixels(_to_levels(x), select_likeliest_level)
        return levels.permute(0, 3, 1, 2).contiguous().to(x.dtype) / (LEVELS - 1)

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        image = _to_levels(batch.x)
        order = lesson.session.random.permutation(image.shape[1] * image.shape[2])
        indices = order[: max(1, int(SCORED_FRACTION * len(order)))]
        logits, levels = self.network(image, indices), image.flatten(1, 2)[:, indices]
        return {"surprise": functional.cross_entropy(logits.flatten(0, 2), levels.flatten())}


def _to_levels(x: Tensor) -> Tensor:
    scaled = x.detach().nan_to_num().clamp(0, 1) * (LEVELS - 1)
    return scaled.round().long().permute(0, 2, 3, 1).contiguous()
