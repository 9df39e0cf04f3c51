"""The two residual networks on which most adversarial training is published."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from casemate.errors import CasemateError, require_choice, require_count
from casemate.models.architectures.common import Centre, require_image_shape
from casemate.registry import register

Activation = Literal["relu", "silu"]

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}
BLOCKS_BY_DEPTH = {10: (1, 1, 1, 1), 18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}


class _Block(nn.Module):
    """A pre-activation residual block of two convolutions."""

    def __init__(self, channels: int, filters: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.enter = _build_norm_activation(channels, activation)
        self.residual = nn.Sequential(
            nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False),
            _build_norm_activation(filters, activation),
            nn.Conv2d(filters, filters, 3, padding=1, bias=False),
        )
        self.projection = None
        if stride != 1 or channels != filters:
            self.projection = nn.Conv2d(channels, filters, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.enter(x)
        return self.residual(hidden) + (x if self.projection is None else self.projection(hidden))


class _ResNet(nn.Module):
    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: int,
        stages: Sequence[tuple[int, int]],
        activation: Activation,
    ) -> None:
        """`channels` is the stem's width; each of `stages` is a block count and a filter count."""
        super().__init__()
        require_choice("activation", activation, tuple(ACTIVATIONS))
        stem = nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)
        self.stem = nn.Sequential(Centre(), stem)
        self.stages = nn.Sequential()
        for index, (count, filters) in enumerate(stages):
            first = _Block(channels, filters, 2 if index else 1, activation)
            rest = (_Block(filters, filters, 1, activation) for _ in range(count - 1))
            self.stages.append(nn.Sequential(first, *rest))
            channels = filters
        self.leave = _build_norm_activation(channels, activation)
        self.head = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.leave(self.stages(self.stem(x))).mean((2, 3)))


@register(
    "model",
    "preact-resnet",
    paper="He et al. 2016, arXiv:1603.05027",
    modalities=("image",),
    cost="0.56 G multiply-adds at 32 px",
)
class PreActResNet(_ResNet):
    """A pre-activation ResNet for small images; ResNet-18 by default.

    Args:
        depth: Layers: 10, 18 or 34.
        width: Channels of the first stage; each later stage doubles them.
        activation: The non-linearity.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        *,
        depth: int = 18,
        width: int = 64,
        activation: Activation = "relu",
    ) -> None:
        require_image_shape("preact-resnet", input_shape)
        require_choice("depth", depth, tuple(BLOCKS_BY_DEPTH))
        require_count("width", width, 1, 256)
        stages = [(count, width * 2**n) for n, count in enumerate(BLOCKS_BY_DEPTH[depth])]
        super().__init__(input_shape[0], classes, width, stages, activation)


@register(
    "model",
    "wide-resnet",
    paper="Zagoruyko and Komodakis 2016, arXiv:1605.07146",
    modalities=("image",),
    cost="5.2 G multiply-adds at 32 px",
)
class WideResNet(_ResNet):
    """A wide residual network for small images; WRN-28-10 by default.

    Args:
        depth: Layers: 6n + 4, such as 16, 28, 34 or 70.
        width: The widening factor.
        activation: The non-linearity.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        classes: int,
        *,
        depth: int = 28,
        width: int = 10,
        activation: Activation = "relu",
    ) -> None:
        require_image_shape("wide-resnet", input_shape)
        require_count("depth", depth, 10, 106)
        require_count("width", width, 1, 20)
        count, remainder = divmod(depth - 4, 6)
        if remainder:
            raise CasemateError(f"depth must be 6n + 4, such as 16, 28, 34 or 70, got {depth}.")
        stages = [(count, filters * width) for filters in (16, 32, 64)]
        super().__init__(input_shape[0], classes, 16, stages, activation)


def _build_norm_activation(channels: int, activation: Activation) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), ACTIVATIONS[activation]())
