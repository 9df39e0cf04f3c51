"""Examples from a Dataset or DataLoader, read once, and again for each random transform."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from casemate.data import spool
from casemate.data.arrays import as_inputs, as_targets
from casemate.data.batch import Inputs
from casemate.data.class_names import ClassNames
from casemate.data.examples import MAX_WORKERS, Examples, InMemory, RawExamples, hash_bytes
from casemate.data.image.decoding import convert_image, get_pixel_type
from casemate.data.image.geometry import ImageGeometry, PixelType, SizePolicy
from casemate.data.image.lazy_images import LazyImages
from casemate.data.image.resizing import resize_image
from casemate.data.labels import convert_label
from casemate.data.loaders import SampleReader, fork_all_rngs
from casemate.errors import CasemateError
from casemate.runtime.device import CPU
from casemate.runtime.progress import show_progress
from casemate.runtime.randomness import derive_seed

RawCollator = Callable[[list[Any]], Inputs]
"""A function that collates the inputs of some samples into a raw batch."""


def read_dataset(data: Any, policy: SizePolicy, classes: ClassNames | None) -> Examples:
    """Read every sample of `data`: a Dataset, a DataLoader or an iterable of pairs."""
    samples = SampleReader(data)
    inputs, labels = _InputCollector(samples, policy.version), []
    with inputs.spool.file:
        with fork_all_rngs(0), show_progress("Reading data", len(samples.keys or ())) as advance:
            for x, y in samples:
                inputs.add_input(x)
                labels.append(convert_label(y))
                advance(1)
        content = inputs.content = inputs.spool.to_array() if inputs.is_complete else None
    targets, classes = as_targets(labels, len(labels), classes, _get_dataset_classes(samples))
    examples: Examples
    collate: RawCollator = _stack_arrays
    if inputs.texts or not labels:
        examples, collate = InMemory(inputs.texts, targets, classes), list
    elif inputs.kind == "an image":
        shapes = {(math.prod(shape[2:]), shape[0], shape[1]) for shape in inputs.shapes}
        geometry = policy.select_geometry(shapes)
        examples = inputs.build_images(geometry, targets, classes)
        collate = partial(_collate_images, geometry, inputs.pixel_types)
    elif content is None:
        examples = LazyDataset(samples, inputs.hashes, targets, classes)
    else:
        array = content.view(inputs.dtypes[0]).reshape(len(labels), *inputs.shapes[0])
        examples = InMemory(as_inputs(array), targets, classes)
        examples.max_workers = MAX_WORKERS if isinstance(content, np.memmap) else None
    if labels and len(samples.keys or ()) == len(labels):
        examples.sampler = samples.sampler
        examples.random_source = partial(_redraw_if_random, examples, samples, labels, collate)
    elif labels and samples.sampler:
        raise CasemateError(
            f"The loader's sampler weights {len(samples.keys)} samples, but its collate_fn gives "
            f"{len(labels)} examples; make it give one example for each sample."
        )
    return examples


def _redraw_if_random(
    first_draw: Examples, samples: SampleReader, labels: list[Any], collate: RawCollator, seed: int
) -> Examples:
    is_random = samples.has_random_transform
    return AugmentedDataset(first_draw, samples, labels, collate, seed) if is_random else first_draw


@dataclass(eq=False, repr=False)
class AugmentedDataset(RawExamples):
    """A dataset whose random transform is drawn from `seed`, fetched again for each batch."""

    first_draw: Examples
    samples: SampleReader
    labels: list[Any]
    collate: RawCollator
    seed: int

    def __post_init__(self) -> None:
        self.targets, self.classes = self.first_draw.targets, self.first_draw.classes
        is_text = self.first_draw.input_shape is None
        self.max_workers = None if is_text else self.samples.worker_count

    def read_raw(self, indices: Tensor) -> Inputs:
        # The seed depends on the batch, so neither workers nor resuming change the result.
        keys = indices.tolist()
        drawn = self.samples.draw_samples(keys, derive_seed(self.seed, keys) % 2**32)
        for index, (_, label) in zip(keys, drawn, strict=True):
            if not np.array_equal(convert_label(label), self.labels[index]):
                problem = f"Example {index} had the label {self.labels[index]} and now has {label}"
                raise CasemateError(f"{problem}; a random transform may change only the inputs.")
        return self.collate([x for x, _ in drawn])


def _stack_arrays(inputs: list[Any]) -> Tensor:
    return torch.as_tensor(as_inputs(np.stack([_as_array(x) for x in inputs])))


def _collate_images(geometry: ImageGeometry, types: set[PixelType], images: list[Any]) -> Tensor:
    def load_image(index: int) -> np.ndarray:
        return resize_image(convert_image(images[index], "An image", geometry.version), geometry)

    indices = torch.arange(len(images))
    return LazyImages(load_image, geometry, indices, None, types).read_raw(indices)


class LazyDataset(RawExamples):
    """A dataset too large to cache, whose samples are fetched on each access."""

    def __init__(
        self, samples: SampleReader, hashes: list[int], targets: Tensor, classes: ClassNames | None
    ) -> None:
        self.samples, self.targets, self.classes = samples, targets, classes
        self.duplicate_keys = torch.tensor(hashes)
        self.max_workers = samples.worker_count
        first = InMemory(self.read_raw(torch.arange(1)), targets[:1])
        self.is_uint8, self.geometry = first.is_uint8, first.geometry

    def read_raw(self, indices: Tensor) -> Tensor:
        inputs = [self.samples.fetch_sample(index)[0] for index in indices.tolist() or [0]]
        return _stack_arrays(inputs)[: len(indices)]


class _InputCollector:
    """Collects inputs, which must be all text, all images or all arrays of one shape."""

    def __init__(self, samples: SampleReader, decoding_version: int) -> None:
        self.samples, self.decoding_version = samples, decoding_version
        self.content: np.ndarray | None = None
        self.spool, self.is_complete, self.kind = spool.Spool(), True, ""
        self.texts: list[str] = []
        self.shapes: list[tuple[int, ...]] = []
        self.hashes: list[int] = []
        self.dtypes: list[np.dtype] = []
        self.pixel_types: set[PixelType] = set()

    def add_input(self, x: Any) -> None:
        if isinstance(x, str):
            self._require_kind("text")
            self.texts.append(x)
            return
        if isinstance(x, Image.Image):
            self._require_kind("an image")
            self.pixel_types.add(get_pixel_type(x, self.decoding_version))
            name = f"Example {len(self.shapes)}"
            array = np.asarray(convert_image(x, name, self.decoding_version))
        else:
            array = _as_array(x)
            self._require_kind(f"{array.dtype.name} of shape {array.shape}")
        self.dtypes.append(array.dtype)
        content = array.tobytes()
        self.shapes.append(array.shape)
        self.hashes.append(hash_bytes(content))
        if self.samples.can_refetch and self.spool.size + array.nbytes > spool.IN_MEMORY_BYTES:
            self.is_complete = False
        if self.is_complete:
            self.spool.append(content)

    def build_images(
        self, geometry: ImageGeometry, targets: Tensor, classes: ClassNames | None
    ) -> Examples:
        """Return the collected images at `geometry`. They are refetched if they were not kept."""
        samples, content, shapes, dtypes = self.samples, self.content, self.shapes, self.dtypes
        sizes = (math.prod(s) * dtype.itemsize for s, dtype in zip(shapes, dtypes, strict=True))
        starts = [0, *accumulate(sizes)]

        def load_image(index: int) -> np.ndarray:
            if content is None:
                image, name = samples.fetch_sample(index)[0], f"Example {index}"
                return resize_image(convert_image(image, name, geometry.version), geometry)
            start, end = starts[index : index + 2]
            pixels = content[start:end].view(dtypes[index]).reshape(shapes[index])
            is_uint8 = pixels.dtype == np.uint8
            return resize_image(Image.fromarray(pixels) if is_uint8 else pixels, geometry)

        images = LazyImages(load_image, geometry, targets, classes, self.pixel_types)
        images.duplicate_keys = torch.tensor(self.hashes)
        images.max_workers = samples.worker_count if content is None else MAX_WORKERS
        return images if content is None else images.cache_on_device(CPU)

    def _require_kind(self, kind: str) -> None:
        self.kind = self.kind or kind
        if kind != self.kind:
            raise CasemateError(
                f"Example {len(self.shapes) + len(self.texts)} is {kind} but the first is "
                f"{self.kind}; bring all inputs to one type and shape."
            )


def _as_array(x: Any) -> np.ndarray:
    if isinstance(x, Tensor):
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    array = np.asarray(x)
    if array.dtype.kind not in "biuf":
        expected = "tensors, arrays, PIL images or strings"
        raise CasemateError(f"An input is a {type(x).__name__}; give {expected}.")
    return array if isinstance(x, np.ndarray) else array.astype(np.float32)


def _get_dataset_classes(samples: SampleReader) -> ClassNames | None:
    """Return the `classes` of a dataset such as ImageFolder, unless its labels are transformed."""
    dataset = samples.dataset
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if samples.has_custom_collate or getattr(dataset, "target_transform", None):
        return None
    are_names = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(names) if are_names and names else None
