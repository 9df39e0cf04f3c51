"""Trainable blocks that smooth feature maps inside the classifier."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from casemate.defenses.checks import require_instance
from casemate.defenses.purifiers.in_model.interception import (
    ACTIVATIONS,
    LayerCall,
    intercept_layers,
)
from casemate.defenses.registration import register_image_purifier
from casemate.errors import CasemateError, require_count
from casemate.models.stages import Fitting, Stage, Transform
from casemate.runtime.constraints import PositiveInt

DenoisingForm = Literal["gaussian", "dot-product", "mean", "median"]

WINDOW_SIZE = 3


@register_image_purifier(
    "feature-denoise",
    paper="Xie et al. 2019",
    cost="attention over a few feature maps",
    standing="overstated",
)
@dataclass(eq=False, kw_only=True)
class FeatureDenoise(Stage):
    """Add denoising blocks inside the classifier; they do nothing until trained with it.

    `fit` puts a block after the last activation at each resolution, and sets `positions` and
    `channels`. Fitting again keeps what the blocks have learned.

    Args:
        form: gaussian or dot-product, which are non-local means; or a 3 × 3 mean or median.
        blocks: The number of resolutions that get a block, counting back from the last.
        positions: The indices, in call order, of the activations to denoise. Overrides `blocks`.
        channels: The number of channels at each of `positions`.
    """

    acts_on_inputs: ClassVar[bool] = False
    needs_fitting: ClassVar[bool] = True

    form: DenoisingForm = "gaussian"
    blocks: PositiveInt = 4
    positions: tuple[int, ...] = ()
    channels: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, minimum in (("positions", 0), ("channels", 1)):
            values = getattr(self, name)
            require_instance(name, values, tuple | list, "a list of integers")
            for value in values:
                require_count(f"Each of {name}", value, minimum)
            setattr(self, name, tuple(values))
        if len(set(self.positions)) < len(self.positions):
            raise CasemateError(f"positions must have no duplicates, got {self.positions}.")
        if self.channels and len(self.channels) != len(self.positions):
            raise CasemateError("channels must be empty or have one count for each of positions.")
        self._build_blocks()

    def fit(self, fitting: Fitting) -> None:
        maps: dict[int, Tensor] = {}

        def record_feature_map(call: LayerCall) -> None:
            if call.output.ndim == 4 and call.output.shape[2:].numel() > 1:
                maps[call.index] = call.output

        with torch.no_grad():
            x = next(fitting.batches(1)).x
            intercept_layers(self, ACTIVATIONS, record_feature_map, fitting.rest, x)
        last_by_size = {output.shape[2:]: position for position, output in maps.items()}
        positions = self.positions or tuple(sorted(last_by_size.values())[-self.blocks :])
        if not maps:
            raise CasemateError(
                "feature-denoise found no feature maps; give a convolutional model."
            )
        if not maps.keys() >= set(positions):
            raise CasemateError(f"positions must be among {tuple(maps)}, got {positions}.")
        channels = tuple(maps[position].shape[1] for position in positions)
        if channels != self.channels:
            self.positions, self.channels = positions, channels
            self._build_blocks()
        self.to(torch.promote_types(maps[positions[0]].dtype, torch.float32))

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        pending = set(self.positions)

        def denoise_output(call: LayerCall) -> Tensor | None:
            if call.index not in self.positions:
                return None
            block = self.positions.index(call.index)
            if call.output.ndim != 4 or call.output.shape[1] != self.channels[block]:
                return None
            pending.discard(call.index)
            return self.denoisers[block](call.output)

        scores = intercept_layers(self, ACTIVATIONS, denoise_output, rest, x)
        if pending:
            raise CasemateError(
                f"feature-denoise expects maps of {self.channels} channels at the activations "
                f"{self.positions}; give the model that it was fitted to, or fit a new stage."
            )
        return scores

    def _build_blocks(self) -> None:
        blocks = nn.ModuleList(DenoisingBlock(count, self.form) for count in self.channels)
        self.denoisers = blocks.train(self.training)


class DenoisingBlock(nn.Module):
    """The residual block u + BN(conv(smoothed u)). The batch norm's scale starts at zero."""

    def __init__(self, channels: int, form: DenoisingForm) -> None:
        super().__init__()
        self.form = form
        if form == "gaussian":
            self.queries = nn.Conv2d(channels, max(1, channels // 2), 1)
            self.keys = nn.Conv2d(channels, max(1, channels // 2), 1, bias=False)
        self.mix = nn.Conv2d(channels, channels, 1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, u: Tensor) -> Tensor:
        smoothed = self.smooth_features(u.to(self.mix.weight.dtype))
        return u + self.norm(self.mix(smoothed)).to(u.dtype)

    def smooth_features(self, u: Tensor) -> Tensor:
        if self.form in ("mean", "median"):
            padded = functional.pad(u, [WINDOW_SIZE // 2] * 4, mode="replicate")
            if self.form == "mean":
                return functional.avg_pool2d(padded, WINDOW_SIZE, stride=1)
            windows = padded.unfold(2, WINDOW_SIZE, 1).unfold(3, WINDOW_SIZE, 1)
            return windows.flatten(4).median(4).values
        values = u.flatten(2)
        if self.form == "dot-product":
            # This order of products avoids a positions × positions matrix.
            return (values @ values.mT / values.shape[2] @ values).reshape(u.shape)
        queries, keys = self.queries(u).flatten(2), self.keys(u).flatten(2)
        # The fused attention kernels have no second derivative, which some methods train on.
        weights = (queries.mT @ (keys * keys.shape[1] ** -0.5)).softmax(2)
        return (values @ weights.mT).reshape(u.shape)
