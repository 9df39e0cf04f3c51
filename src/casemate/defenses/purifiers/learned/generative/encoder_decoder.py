"""Small convolutional networks between images and vectors."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

DOWNSAMPLING_FACTOR = 4
NEGATIVE_SLOPE = 0.2


class ConvEncoder(nn.Sequential):
    """Two stride-2 convolutions and a linear layer, from images of `shape` to `outputs` values."""

    def __init__(self, shape: tuple[int, ...], outputs: int, width: int) -> None:
        super().__init__(
            nn.Conv2d(shape[0], width, 4, 2, 1),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            nn.Conv2d(width, 2 * width, 4, 2, 1),
            nn.LeakyReLU(NEGATIVE_SLOPE),
            nn.Flatten(),
            nn.Linear(2 * width * math.prod(_compute_feature_size(shape)), outputs),
        )

    def forward(self, x: Tensor) -> Tensor:
        padding = 0, -x.shape[3] % DOWNSAMPLING_FACTOR, 0, -x.shape[2] % DOWNSAMPLING_FACTOR
        padded = functional.pad(x, padding)
        return super().forward(2 * padded.contiguous(memory_format=torch.channels_last) - 1)


class ConvDecoder(nn.Module):
    """Maps codes of `inputs` values to pixel logits of `shape`; smooth, so codes can be fitted."""

    def __init__(self, inputs: int, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.image_size, self.feature_size = shape[1:], _compute_feature_size(shape)
        self.mix = nn.Linear(inputs, 8 * width)
        self.spread = nn.Linear(8 * width, width * math.prod(self.feature_size))
        self.refine = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.paint = nn.Conv2d(2 * width, DOWNSAMPLING_FACTOR**2 * shape[0], 3, padding=1)

    def initialise_for_gan(self) -> None:
        """Reinitialise for GAN training. At torch's default scale, all outputs are alike."""
        for layer in (self.mix, self.spread, self.refine, self.paint):
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, codes: Tensor) -> Tensor:
        hidden = functional.silu(self.spread(functional.silu(self.mix(codes))))
        hidden = hidden.unflatten(1, (*self.feature_size, -1)).permute(0, 3, 1, 2)
        blocks = self.paint(functional.silu(self.refine(hidden))).contiguous()
        height, width = self.image_size
        logits = functional.pixel_shuffle(blocks, DOWNSAMPLING_FACTOR)
        return logits[:, :, :height, :width].to(codes.dtype)


def _compute_feature_size(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(side / DOWNSAMPLING_FACTOR) for side in shape[1:])
