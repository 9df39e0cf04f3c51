"""Block masks, and networks that restore masked images with values in [−1, 1]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from casemate.defenses.purifiers.learned.unet import UNet

HEAD_COUNT = 2
ENCODER_LAYERS, DECODER_LAYERS = 2, 1


@dataclass(frozen=True)
class BlockGrid:
    """A `height` × `width` image divided into squares of `block_size`, cut off at the edges."""

    height: int
    width: int
    block_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return math.ceil(self.height / self.block_size), math.ceil(self.width / self.block_size)

    @property
    def block_count(self) -> int:
        return math.prod(self.shape)

    def sample_permutations(self, x: Tensor) -> Tensor:
        """Return a random permutation of the block indices for each image in `x`."""
        return torch.rand(len(x), self.block_count, device=x.device).argsort(1)

    def expand_to_pixels(self, blocks: Tensor) -> Tensor:
        """Expand `blocks`, one value per block, to single-channel images."""
        image = blocks.view(-1, 1, self.shape[0], 1, self.shape[1], 1)
        image = image.expand(-1, 1, -1, self.block_size, -1, self.block_size)
        return image.flatten(4).flatten(2, 3)[:, :, : self.height, : self.width]


class Inpainter(nn.Module):
    """The GAN generator. It receives the image with masked blocks in mid-grey, and the mask."""

    def __init__(self, channels: int, grid: BlockGrid, width: int) -> None:
        super().__init__()
        self.grid = grid
        self.network = UNet(channels + 1, channels, min(grid.height, grid.width), width)

    def forward(self, image: Tensor, is_masked: Tensor, masked_count: int) -> Tensor:
        mask = self.grid.expand_to_pixels(is_masked.to(image.dtype))
        return self.network(torch.cat([image * (1 - mask), mask], 1))


class MaskedAutoencoder(nn.Module):
    """A transformer that encodes only the visible blocks, with a lighter decoder for all."""

    def __init__(self, channels: int, grid: BlockGrid, width: int) -> None:
        super().__init__()
        self.grid, size, values = grid, 2 * width, channels * grid.block_size**2
        self.embed, self.paint = nn.Linear(values, size), nn.Linear(size, values)
        self.places = nn.Parameter(torch.empty(grid.block_count, size))
        self.places.data.normal_().mul_(0.2)
        self.blank = nn.Parameter(torch.zeros(size))
        self.encoder = nn.Sequential(*(_TransformerLayer(size) for _ in range(ENCODER_LAYERS)))
        self.decoder = nn.Sequential(*(_TransformerLayer(size) for _ in range(DECODER_LAYERS)))

    def forward(self, image: Tensor, is_masked: Tensor, masked_count: int) -> Tensor:
        """Restore `image`, in which `is_masked` marks `masked_count` blocks per example."""
        grid = self.grid
        margins = (0, -grid.width % grid.block_size, 0, -grid.height % grid.block_size)
        blocks = functional.pixel_unshuffle(functional.pad(image, margins), grid.block_size)
        tokens = self.embed(blocks.flatten(2).mT) + self.places
        order = is_masked.byte().argsort(dim=1, stable=True)
        visible = order[:, : grid.block_count - masked_count, None]
        encoded = self.encoder(tokens.take_along_dim(visible, 1))
        tokens = self.blank.expand_as(tokens).scatter(1, visible.expand_as(encoded), encoded)
        blocks = self.paint(self.decoder(tokens + self.places)).mT.reshape(blocks.shape)
        restored = functional.pixel_shuffle(blocks, grid.block_size)
        return restored[:, :, : grid.height, : grid.width].to(image.dtype)


class _TransformerLayer(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 3 * size))
        self.merge = nn.Linear(size, size)
        self.mix = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.GELU(), nn.Linear(2 * size, size)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.project(tokens).unflatten(2, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2])
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mix(tokens)
