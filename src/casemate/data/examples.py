"""Datasets with random access, independent of their source."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from casemate.data.batch import Batch, Inputs
from casemate.data.image.geometry import ImageGeometry, PixelType
from casemate.data.schema import Schema
from casemate.data.tabular.encoded_table import EncodedTable
from casemate.runtime.device import CPU
from casemate.runtime.progress import show_progress
from casemate.runtime.randomness import Randomness
from casemate.runtime.workers import count_idle_cores, map_parallel, prefetch_map

# A smaller epoch could not fill a batch in every process.
MIN_DRAW_COUNT = 16
CHUNK_VALUES = 2**21
# With more workers, the process that receives their batches is the bottleneck.
MAX_WORKERS = 16
MAX_CACHE_BYTES = 2**31
MAX_GPU_CACHE_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class WeightedSampler:
    """Draws an epoch as `WeightedRandomSampler` does, from any subset of its examples.

    Attributes:
        weights: A positive float64 for each example.
        draws_per_example: The epoch length divided by the number of examples.
    """

    weights: Tensor
    draws_per_example: float
    replacement: bool

    def select(self, indices: Tensor) -> Self:
        return replace(self, weights=self.weights[indices])

    def draw_indices(self, random: Randomness) -> Tensor:
        example_count = len(self.weights)
        count = round(self.draws_per_example * example_count)
        count = max(count, min(MIN_DRAW_COUNT, example_count))
        count = count if self.replacement else min(count, example_count)
        return torch.multinomial(self.weights, count, self.replacement, generator=random.generator)


class Examples(ABC):
    """A dataset. Only the targets need to be in memory.

    Attributes:
        targets: One row for each example, on the CPU.
        classes: The name of each class index, if known.
        lengths: The unpadded lengths of padded sequences.
        table: For tabular data, the table that the inputs encode.
        geometry: For images, their size.
        schema: For audio, text and tables, how the inputs are read.
        is_uint8: Whether the inputs were stored as 8-bit values, and so lie in 0 to 1.
        pixel_type: The dtype of the image files. Integers of over 8 bits have been divided
            by 65,535, and floats are unchanged.
        sampler: The sampling weights of the DataLoader that the examples came from.
        random_source: For a re-readable dataset, a function from a seed to redrawn examples.
        max_workers: The default limit on reader processes; None if inputs are in memory.
        duplicate_keys: The result of `compute_duplicate_keys`, if it was computed while reading.
    """

    targets: Tensor
    classes: tuple[str, ...] | None = None
    lengths: Tensor | None = None
    table: EncodedTable | None = None
    geometry: ImageGeometry | None = None
    schema: Schema | None = None
    is_uint8: bool = False
    max_workers: int | None = None
    pixel_type: PixelType | None = None
    sampler: WeightedSampler | None = None
    random_source: Callable[[int], "Examples"] | None = None
    duplicate_keys: Tensor | None = None

    @abstractmethod
    def load_inputs(self, indices: Tensor) -> Inputs:
        """Return the inputs at `indices`: strings, or float32 (float64 if stored so)."""

    def read_raw(self, indices: Tensor) -> Inputs:
        """Return the inputs at `indices` in their most compact form, such as uint8 for images."""
        return self.load_inputs(indices)

    def decode_raw(self, raw: Inputs) -> Inputs:
        return raw

    def __len__(self) -> int:
        return len(self.targets)

    def describe_example(self, index: int) -> str:
        """Return the name of example `index` for messages: its file, if it has one."""
        return f"example {index}"

    def locate_source(self, indices: Tensor) -> tuple["Examples", Tensor]:
        """Return the dataset that this is a view of, and `indices` converted to its indices."""
        return self, indices

    def take(self, rows: Tensor) -> Batch:
        """Return the batch of the examples at the indices `rows`."""
        return self._build_batch(rows, self.load_inputs(rows))

    def stream_batches(
        self,
        index_batches: Sequence[Tensor],
        workers: int | None = None,
        device: torch.device = CPU,
    ) -> Iterator[Batch]:
        """Yield a batch for each of `index_batches`, prefetched by `workers` processes."""
        if self.max_workers is None:
            yield from map(self.take, index_batches)
            return
        count = min(self.max_workers, count_idle_cores(device)) if workers is None else workers
        raw_batches = self._read_raw_batches(partial(prefetch_map, workers=count), index_batches)
        for indices, x in zip(index_batches, raw_batches, strict=True):
            # Transfer uint8, and convert to float on the device.
            x = x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x
            yield self._build_batch(indices, self.decode_raw(x))

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of one input; None for text."""
        first = self.load_inputs(torch.arange(1))
        return tuple(first.shape[1:]) if isinstance(first, Tensor) else None

    @property
    def class_count(self) -> int:
        return len(self.classes or ()) or int(self.targets.max()) + 1

    def spread(self, count: int = 8) -> Batch:
        """Return `count` evenly spaced examples, so that sorted data gives several classes."""
        return self.take(compute_spaced_indices(len(self), count))

    def iterate_batches(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, len(self), batch_size):
            yield self.take(torch.arange(start, min(start + batch_size, len(self))))

    def iterate_chunks(self) -> Iterator[Tensor]:
        """Yield all indices, in chunks of about `CHUNK_VALUES` input values."""
        if len(self):
            value_count = max(math.prod(self.input_shape or ()), 1)
            yield from torch.arange(len(self)).split(max(16, CHUNK_VALUES // value_count))

    def subset(self, rows: Tensor) -> "Examples":
        """Return a view of the examples at the indices `rows`."""
        return Subset(self, rows)

    def cache_on_device(self, device: torch.device) -> "Examples":
        """Return these examples decoded and cached on `device`, or `self` if they do not fit."""
        return self

    def redraw_transforms(self, seed: int) -> "Examples":
        """Return these examples with any random transform drawn from `seed`, or else `self`."""
        return self.random_source(seed) if self.random_source else self

    def compute_fingerprints(self) -> Tensor:
        """Return a 64-bit hash of each input, which identifies it across datasets and runs."""

        def hash_chunk(indices: np.ndarray) -> np.ndarray:
            inputs = self.load_inputs(torch.from_numpy(indices))
            return hash_byte_strings(_to_byte_strings(inputs, torch.float32)).numpy()

        tasks = [indices.numpy() for indices in self.iterate_chunks()]
        parts = map_parallel(hash_chunk, tasks, self.max_workers or 0)
        return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *parts]))

    def compute_duplicate_keys(self) -> Tensor:
        """Return an integer for each input, equal for duplicates. Subclasses may be faster."""
        return self.compute_fingerprints() if self.duplicate_keys is None else self.duplicate_keys

    def _build_batch(self, indices: Tensor, inputs: Inputs) -> Batch:
        lengths = None if self.lengths is None else self.lengths[indices]
        source_indices = self.locate_source(indices)[1]
        return Batch(inputs, self.targets[indices], indices, lengths, source_indices, self.table)

    def _read_raw_batches(
        self, map_tasks: Callable[..., Iterator[Any]], index_batches: Iterable[Tensor]
    ) -> Iterator[Tensor]:
        """Call `read_raw` on each of `index_batches`, with a map function of `runtime.workers`."""
        tasks = [indices.numpy() for indices in index_batches]
        arrays = map_tasks(lambda task: np.asarray(self.read_raw(torch.from_numpy(task))), tasks)
        return map(torch.from_numpy, arrays)


class RawExamples(Examples):
    """Examples of one shape that `read_raw` loads in a compact form, such as uint8 for images."""

    @abstractmethod
    def read_raw(self, indices: Tensor) -> Inputs: ...

    def load_inputs(self, indices: Tensor) -> Inputs:
        return self.decode_raw(self.read_raw(indices))

    def decode_raw(self, raw: Inputs) -> Inputs:
        if not isinstance(raw, Tensor) or raw.dtype == torch.float64:
            return raw
        if raw.dtype == torch.uint8:
            # CUDA divides by a Python number through its reciprocal, which rounds differently.
            return raw.float().div_(torch.full((), 255.0, device=raw.device))
        return raw.float()

    def is_on_device(self, device: torch.device) -> bool:
        return False

    def cache_on_device(self, device: torch.device) -> Examples:
        return self.cache_subset(self, torch.arange(len(self)), device)

    def cache_subset(self, view: Examples, indices: Tensor, device: torch.device) -> Examples:
        """Cache `view`, the subset at `indices`, on `device`. Return it uncached if too large."""
        if self.is_on_device(device) or not len(indices):
            return view
        first = self.read_raw(indices[:1])
        if not isinstance(first, Tensor) or not _fits_on_device(first, len(indices), device):
            return view
        stored = torch.empty(len(indices), *first.shape[1:], dtype=first.dtype, device=device)
        chunks = list(view.iterate_chunks())
        index_batches = [indices[chunk] for chunk in chunks]
        parts: Iterator[Inputs] = map(self.read_raw, index_batches)
        if self.max_workers:
            map_tasks = partial(map_parallel, max_workers=self.max_workers)
            parts = self._read_raw_batches(map_tasks, index_batches)
        with show_progress("Loading data", len(indices)) as advance:
            for chunk, part in zip(chunks, parts, strict=True):
                stored[int(chunk[0]) : int(chunk[-1]) + 1] = torch.as_tensor(part)
                advance(len(chunk))
        return CachedExamples(view, stored)


class InMemory(RawExamples):
    """Examples held in memory.

    Args:
        stored: The inputs, as one tensor or a list of strings. uint8 is scaled to 0 to 1.
        targets, classes, lengths: As in `Examples`.
    """

    def __init__(
        self,
        stored: Inputs,
        targets: Tensor,
        classes: tuple[str, ...] | None = None,
        lengths: Tensor | None = None,
    ) -> None:
        self.stored, self.targets, self.classes, self.lengths = stored, targets, classes, lengths
        if isinstance(stored, Tensor):
            self.is_uint8 = stored.dtype == torch.uint8
            if stored.ndim == 4 and stored.shape[1] in (1, 3):
                self.geometry = ImageGeometry(stored.shape[1], stored.shape[2], stored.shape[3])

    def read_raw(self, indices: Tensor) -> Inputs:
        if not isinstance(self.stored, Tensor):
            return [self.stored[index] for index in indices.tolist()]
        device = self.stored.device
        return self.stored.index_select(0, indices.to(device, non_blocking=device.type == "cuda"))

    def is_on_device(self, device: torch.device) -> bool:
        return isinstance(self.stored, Tensor) and self.stored.device == device

    def compute_duplicate_keys(self) -> Tensor:
        chunks = map(self.read_raw, self.iterate_chunks())
        return hash_byte_strings(content for x in chunks for content in _to_byte_strings(x))


class DerivedExamples(Examples):
    """Examples that correspond one to one to those of `source`, and share their metadata."""

    def __init__(self, source: Examples) -> None:
        self.source, self.targets, self.classes = source, source.targets, source.classes
        self.lengths, self.geometry, self.schema = source.lengths, source.geometry, source.schema
        self.sampler = source.sampler

    def describe_example(self, index: int) -> str:
        return self.source.describe_example(index)

    def locate_source(self, indices: Tensor) -> tuple[Examples, Tensor]:
        return self.source.locate_source(indices)


class CachedExamples(DerivedExamples, InMemory):
    """A copy of `source` whose raw inputs are held in the tensor `stored`."""

    def __init__(self, source: Examples, stored: Tensor) -> None:
        InMemory.__init__(self, stored, source.targets)
        DerivedExamples.__init__(self, source)
        self.pixel_type = source.pixel_type

    def redraw_transforms(self, seed: int) -> Examples:
        redrawn = self.source.redraw_transforms(seed)
        return super().redraw_transforms(seed) if redrawn is self.source else redrawn


class Subset(Examples):
    """A view of the examples of `parent` at `indices`."""

    def __init__(self, parent: Examples, indices: Tensor) -> None:
        self.parent, self.parent_indices, self.table = parent, indices, parent.table
        self.targets, self.classes = parent.targets[indices], parent.classes
        self.lengths = None if parent.lengths is None else parent.lengths[indices]
        self.geometry, self.schema, self.is_uint8 = parent.geometry, parent.schema, parent.is_uint8
        self.max_workers, self.pixel_type = parent.max_workers, parent.pixel_type
        self.sampler = parent.sampler and parent.sampler.select(indices)

    def load_inputs(self, indices: Tensor) -> Inputs:
        return self.parent.load_inputs(self.parent_indices[indices])

    def read_raw(self, indices: Tensor) -> Inputs:
        return self.parent.read_raw(self.parent_indices[indices])

    def decode_raw(self, raw: Inputs) -> Inputs:
        return self.parent.decode_raw(raw)

    def describe_example(self, index: int) -> str:
        return self.parent.describe_example(int(self.parent_indices[index]))

    def locate_source(self, indices: Tensor) -> tuple[Examples, Tensor]:
        return self.parent.locate_source(self.parent_indices[indices])

    def subset(self, rows: Tensor) -> Examples:
        return self.parent.subset(self.parent_indices[rows])

    def cache_on_device(self, device: torch.device) -> Examples:
        if isinstance(self.parent, RawExamples):
            return self.parent.cache_subset(self, self.parent_indices, device)
        return Subset(self.parent.cache_on_device(device), self.parent_indices)

    def redraw_transforms(self, seed: int) -> Examples:
        redrawn = self.parent.redraw_transforms(seed)
        return self if redrawn is self.parent else Subset(redrawn, self.parent_indices)

    def compute_duplicate_keys(self) -> Tensor:
        return self.parent.compute_duplicate_keys()[self.parent_indices]


@dataclass(frozen=True)
class Splits:
    """The splits of a dataset.

    Args:
        train, validation, test: The examples to train on, select checkpoints on and report on.
    """

    train: Examples
    validation: Examples
    test: Examples


def compute_spaced_indices(total: int, count: int) -> Tensor:
    """Return `count` evenly spaced indices from 0 to `total` − 1, repeated if necessary."""
    # Past 2**24, float32 may round the last one up.
    return torch.linspace(0, total - 1, count).long().clamp(max=total - 1)


def hash_bytes(content: bytes) -> int:
    """Return a signed 64-bit hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def hash_byte_strings(contents: Iterable[bytes]) -> Tensor:
    """Return the `hash_bytes` of each of `contents` as a tensor."""
    return torch.tensor(list(map(hash_bytes, contents)), dtype=torch.int64)


def _to_byte_strings(inputs: Inputs, dtype: torch.dtype | None = None) -> list[bytes]:
    if not isinstance(inputs, Tensor):
        return [text.encode(errors="surrogatepass") for text in inputs]
    values = inputs.detach().to("cpu", dtype).flatten().contiguous()
    return [row.tobytes() for row in values.view(torch.uint8).reshape(len(inputs), -1).numpy()]


def _fits_on_device(first: Tensor, count: int, device: torch.device) -> bool:
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return first.nbytes * count <= free * MAX_GPU_CACHE_FRACTION
    if device.type == "mps" and first.dtype == torch.float64:
        return False
    return first.nbytes * count <= MAX_CACHE_BYTES
