"""Synthetic data at each size and a classifier fitted to it, in memory and as files."""

import csv
import json
import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count as counting
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.timing import classifiers
from benchmarks.timing.job import UnsupportedSizeError
from casemate.registry import Modality

SAMPLE_RATE = 16_000
# Each class's mean is estimated from this many examples.
EXAMPLES_PER_CLASS = 2
VOCABULARY_SIZE, SUBSTITUTE_COUNT = 2000, 4
MARGIN = 5.0


@dataclass(frozen=True)
class WorkloadSize:
    """One column of the table.

    Attributes:
        is_large: 224 px in colour, not 28 px in grey. Other inputs are about eight times as long.
        example_factor: The multiplier of a job's base example count.
        includes_cli: Whether the command line is timed too.
    """

    name: str
    is_large: bool = False
    class_count: int = 10
    example_factor: float = 1
    includes_cli: bool = False


SIZES = (
    WorkloadSize("small", includes_cli=True),
    WorkloadSize("large", is_large=True, example_factor=1 / 8, includes_cli=True),
    WorkloadSize("classes", class_count=1000),
    WorkloadSize("tenfold", example_factor=10),
)


class Workload:
    """The data and model for jobs of one modality and size. Their creation is not timed."""

    def __init__(
        self, modality: Modality, size: WorkloadSize, directory: Path, scale: float = 1
    ) -> None:
        self.modality, self.size, self.scale = modality, size, scale
        self.directory = directory / f"{modality}-{size.name}"
        self.directory.mkdir()
        self._output_counter = counting()
        self.get_data, self.get_data_file = cache(self._generate_data), cache(self._write_data_file)

    def scale_count(self, base_count: int, minimum: int = 2) -> int:
        """Scale `base_count`, the example count at the small size, to this size."""
        return max(minimum, round(base_count * self.size.example_factor * self.scale))

    def create_output_path(self) -> str:
        """Return a unique output path for a command."""
        return str(self.directory / f"out-{next(self._output_counter)}")

    @cached_property
    def binary(self) -> "Workload":
        """This workload with two classes, as `add-only` requires."""
        if self.size.class_count != SIZES[0].class_count:
            raise UnsupportedSizeError("It takes two classes only.")
        return Workload(
            self.modality, replace(self.size, class_count=2), self.directory, self.scale
        )

    @cached_property
    def model(self) -> nn.Module:
        """A nearest-mean classifier on random features, correct on most of `get_data`."""
        classes = self.size.class_count
        x, y = self._generate_data(max(EXAMPLES_PER_CLASS * classes, 40), seed=-1)
        torch.manual_seed(0)
        model_class = getattr(classifiers, f"Timed{self.modality.title()}Net")
        takes_shape = self.modality in ("image", "table")
        model = model_class(tuple(x.shape[1:]), classes) if takes_shape else model_class(classes)
        for layer in model.modules():
            layer.momentum = None  # So that one pass sets each batch norm's statistics.
        with torch.no_grad():
            model.layers(x[:64])
            features = model.eval().layers(x)
            centre = features.mean(0)
            means = nn.functional.one_hot(y).float().T @ (features - centre)
            model.head.weight.copy_(nn.functional.normalize(means))
            model.head.bias.copy_(-model.head.weight @ centre)
            top_logits = model.head(features).topk(2).values
            for parameter in model.head.parameters():
                parameter *= MARGIN / (top_logits[:, 0] - top_logits[:, 1]).median()
        # Restore the default momentum, which the CLI's instance of the class has.
        reloaded = model_class(tuple(x.shape[1:]), classes) if takes_shape else model_class(classes)
        reloaded.load_state_dict(model.state_dict())
        return reloaded.eval()

    @cached_property
    def model_flags(self) -> list[str]:
        """The CLI flags that load `model`."""
        weights = self.directory / "weights.pt"
        torch.save(self.model.state_dict(), weights)
        name = f"{classifiers.__file__}:Timed{self.modality.title()}Net"
        return ["--model", name, "--weights", str(weights)]

    @cached_property
    def swaps_file(self) -> Path:
        """Substitutes for every word of the texts."""
        path = self.directory / "swaps.json"
        steps = range(1, SUBSTITUTE_COUNT + 1)
        table = {
            format_word(i): [format_word(i + 7 * step) for step in steps]
            for i in range(VOCABULARY_SIZE)
        }
        path.write_text(json.dumps(table))
        return path

    def _generate_data(self, count: int, seed: int = 0) -> tuple[Any, Tensor]:
        """Generate inputs and labels. `seed` changes the examples, but not the classes."""
        y = (torch.arange(count) * 7) % self.size.class_count
        class_rng = torch.Generator().manual_seed(1)
        example_rng = torch.Generator().manual_seed(100 + seed)
        return INPUT_GENERATORS[self.modality](y, self.size, class_rng, example_rng), y

    def _write_data_file(self, count: int, seed: int = 0) -> str:
        """Write `get_data` as an .npz file, a directory of recordings or a CSV file."""
        x, y = self.get_data(count, seed)
        path = self.directory / f"data-{count}-{seed}"
        if self.modality == "image":
            path = path.with_suffix(".npz")
            np.savez(path, x=(255 * x).round().byte().numpy(), y=y.numpy())
        elif self.modality == "audio":
            import soundfile

            for index, (clip, label) in enumerate(zip(x, y, strict=True)):
                (path / f"{label:04}").mkdir(parents=True, exist_ok=True)
                soundfile.write(path / f"{label:04}" / f"{index}.wav", clip.numpy(), SAMPLE_RATE)
        else:
            path = path.with_suffix(".csv")
            rows = [[text] for text in x] if self.modality == "text" else x.int().tolist()
            names = ["text"] if self.modality == "text" else map(format_word, range(len(rows[0])))
            with path.open("w", newline="") as file:
                labelled = ([*row, label] for row, label in zip(rows, y.tolist(), strict=True))
                csv.writer(file).writerows([[*names, "label"], *labelled])
        return str(path)


def generate_images(
    y: Tensor, size: WorkloadSize, class_rng: torch.Generator, example_rng: torch.Generator
) -> Tensor:
    channels, side = (3, 224) if size.is_large else (1, 28)
    patterns = torch.randn(size.class_count, channels, 7, 7, generator=class_rng)
    coarse = patterns[y] + 0.3 * torch.randn(len(y), channels, 7, 7, generator=example_rng)
    smooth = nn.functional.interpolate(coarse, size=side, mode="bilinear")
    noise = torch.randn(smooth.shape, generator=example_rng)
    return (255 * (0.5 + 0.2 * smooth + 0.01 * noise).clamp(0, 1)).round() / 255


def generate_audio(
    y: Tensor, size: WorkloadSize, class_rng: torch.Generator, example_rng: torch.Generator
) -> Tensor:
    seconds = torch.arange(4 * SAMPLE_RATE if size.is_large else SAMPLE_RATE // 2) / SAMPLE_RATE
    frequencies = 100 + 3000 * torch.rand(size.class_count, 3, 1, generator=class_rng)
    phases = torch.rand(len(y), 3, 1, generator=example_rng)
    chord = (2 * math.pi * (frequencies[y] * seconds + phases)).sin().mean(1)
    return 0.5 * chord + 0.02 * torch.randn(chord.shape, generator=example_rng)


def generate_table(
    y: Tensor, size: WorkloadSize, class_rng: torch.Generator, example_rng: torch.Generator
) -> Tensor:
    width = 1600 if size.is_large else 200
    patterns = torch.rand(size.class_count, width, generator=class_rng) < 0.2
    return (patterns[y] ^ (torch.rand(len(y), width, generator=example_rng) < 0.05)).float()


def generate_texts(
    y: Tensor, size: WorkloadSize, class_rng: torch.Generator, example_rng: torch.Generator
) -> list[str]:
    length = 96 if size.is_large else 12
    class_words = torch.randint(VOCABULARY_SIZE, (size.class_count, length), generator=class_rng)[y]
    random_words = torch.randint(VOCABULARY_SIZE, class_words.shape, generator=example_rng)
    words = class_words.where(
        torch.rand(class_words.shape, generator=example_rng) < 0.5, random_words
    )
    return [" ".join(map(format_word, row)) for row in words.tolist()]


def format_word(index: int) -> str:
    return "w" + "".join("aeioklmnst"[int(digit)] for digit in f"{index % VOCABULARY_SIZE:04}")


INPUT_GENERATORS = {
    "image": generate_images,
    "audio": generate_audio,
    "table": generate_table,
    "text": generate_texts,
}
