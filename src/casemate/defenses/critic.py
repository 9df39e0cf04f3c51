"""The discriminator of the purifiers that are trained as GANs."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from casemate.engine.session import Session

CRITIC = "critic"


class Critic(nn.Sequential):
    """A PatchGAN discriminator, which scores each image patch as real or generated.

    Args:
        channels: The number of image channels.
        width: The number of channels in the first layer.
    """

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(
            spectral_norm(nn.Conv2d(channels, width, 4, 2, 2)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(width, 2 * width, 4, 2, 2)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(2 * width, 1, 3, padding=1)),
        )


def add_critic(session: Session, purifier: nn.Module, channels: int, width: int) -> None:
    """Add a critic of `channels` and half the `width` of `purifier` to `session`, with Adam."""
    critic = Critic(channels, max(4, width // 2)).to(next(purifier.parameters()).dtype)
    adam = partial(torch.optim.Adam, lr=1e-3, betas=(0.5, 0.999))
    session.networks.add(CRITIC, critic, trained_by=CRITIC, optimiser=adam)
