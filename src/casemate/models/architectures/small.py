"""Networks that train in seconds on a CPU."""

import math
from collections.abc import Sequence

from torch import nn

from casemate.errors import require_count
from casemate.models.architectures.common import Centre, require_image_shape
from casemate.registry import register

MAX_FEATURE_MAP_SIZE = 8


@register("model", "cnn", modalities=("image",), cost="0.6 M multiply-adds at 28 px")
class Cnn(nn.Sequential):
    """A small, fast network of stride-2 convolutions and two linear layers.

    Images of up to 32 px pass two convolutions, and each doubling of the size adds one.

    Args:
        width: Channels of the first convolution.
        hidden: Units of the hidden linear layer.
    """

    def __init__(
        self, input_shape: Sequence[int], classes: int, *, width: int = 16, hidden: int = 100
    ) -> None:
        require_image_shape("cnn", input_shape)
        require_count("width", width, 1, 512)
        require_count("hidden", hidden, 1, 8192)
        channels, *sides = input_shape
        layers: list[nn.Module] = [Centre()]
        stage = 0
        while stage < 2 or max(sides) > MAX_FEATURE_MAP_SIZE:
            filters = width * 2 ** min(stage, 3)
            # A side that is down to one pixel cannot be halved again.
            rows, columns = (4 if side > 1 else 3 for side in sides)
            layers += [nn.Conv2d(channels, filters, (rows, columns), 2, padding=1), nn.ReLU()]
            channels, sides, stage = filters, [max(side // 2, 1) for side in sides], stage + 1
        features = channels * math.prod(sides)
        layers += [nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes)]
        super().__init__(*layers)


@register("model", "mlp", cost="0.3 M multiply-adds at 28 px")
class Mlp(nn.Sequential):
    """A fully connected network for inputs of any shape.

    Args:
        depth: Hidden layers; 0 gives a linear model.
        width: Units in each hidden layer.
    """

    def __init__(
        self, input_shape: Sequence[int], classes: int, *, depth: int = 2, width: int = 256
    ) -> None:
        require_count("depth", depth, 0, 32)
        require_count("width", width, 1, 8192)
        features = math.prod(input_shape)
        layers: list[nn.Module] = [Centre(), nn.Flatten()]
        for _ in range(depth):
            layers += [nn.Linear(features, width), nn.ReLU()]
            features = width
        super().__init__(*layers, nn.Linear(features, classes))
