"""Networks that the training benchmarks share."""

from torch import nn

CLASS_COUNT = 10


def build_two_conv_net(channels: int, side: int) -> nn.Sequential:
    """Build two stride-2 convolutions and two linear layers for square images of `side` pixels."""
    first, second, hidden = 16, 32, 100
    downsampling = {"kernel_size": 4, "stride": 2, "padding": 1}
    return nn.Sequential(
        nn.Conv2d(channels, first, **downsampling),
        nn.ReLU(),
        nn.Conv2d(first, second, **downsampling),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(second * (side // 4) ** 2, hidden),
        nn.ReLU(),
        nn.Linear(hidden, CLASS_COUNT),
    )
