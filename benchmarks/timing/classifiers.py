"""The timed networks. The CLI loads this file by path, so it must not import sibling modules."""

import zlib

import torch
from torch import Tensor, nn

WORD_BUCKETS = 4096


class TimedResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.body = nn.Sequential(
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.skip = (
            nn.Identity() if stride == 1 else nn.Conv2d(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


class TimedNet(nn.Module):
    """A feature extractor with a linear head."""

    def __init__(self, layers: list[nn.Module], features: int, classes: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(features, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x))


class TimedImageNet(TimedNet):
    """A ResNet-8: 9 million multiplications at 28 px, and twice as wide with 160 million at 224."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        channels, side, _ = input_shape
        width, kernel, stride = (16, 3, 1) if side <= 64 else (32, 7, 4)
        layers = [
            nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            TimedResidualBlock(width, width),
            TimedResidualBlock(width, 2 * width),
            TimedResidualBlock(2 * width, 4 * width),
            nn.AvgPool2d(max(1, side // stride // 12)),
            nn.Flatten(),
        ]
        with torch.no_grad():
            features = nn.Sequential(*layers).eval()(torch.zeros(1, *input_shape)).shape[1]
        super().__init__(layers, features, classes)


class TimedAudioNet(TimedNet):
    def __init__(self, classes: int) -> None:
        layers: list[nn.Module] = [nn.Unflatten(1, (1, -1))]
        for in_channels, out_channels, kernel, stride in (
            (1, 64, 128, 64),
            (64, 64, 5, 2),
            (64, 128, 5, 2),
        ):
            layers += [
                nn.Conv1d(in_channels, out_channels, kernel, stride),
                nn.BatchNorm1d(out_channels),
                nn.ReLU(),
            ]
        super().__init__([*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten()], 128, classes)


class TimedTableNet(TimedNet):
    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__(build_dense_layers(input_shape[0]), 512, classes)


class TimedTextNet(TimedNet):
    def __init__(self, classes: int) -> None:
        super().__init__([HashedWordBag(), *build_dense_layers(256)], 512, classes)


class HashedWordBag(nn.Module):
    """The mean embedding of a text's hashed words."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(WORD_BUCKETS, 256)

    def forward(self, texts: list[str]) -> Tensor:
        rows = [[zlib.crc32(word) % WORD_BUCKETS for word in t.encode().split()] for t in texts]
        offsets = torch.tensor([0, *map(len, rows[:-1])]).cumsum(0)
        return self.words(torch.tensor([word for row in rows for word in row]), offsets)


def build_dense_layers(in_features: int) -> list[nn.Module]:
    return [nn.Linear(in_features, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU()]
