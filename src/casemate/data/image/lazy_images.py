"""Data sets of images, decoded on demand to one size."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from casemate.data.class_names import ClassNames
from casemate.data.examples import MAX_WORKERS, RawExamples, hash_byte_strings
from casemate.data.image.decoding import ImageHeader, decode_image, read_header
from casemate.data.image.geometry import ImageGeometry, PixelType, SizePolicy
from casemate.data.image.resizing import resize_image
from casemate.errors import CasemateError
from casemate.runtime.progress import show_progress
from casemate.runtime.workers import map_parallel

# Below this size decoding is mostly Python, which threads only slow down.
MIN_PIXELS_FOR_THREADS = 64 * 64
HEADER_CHUNK_SIZE = 512


class LazyImages(RawExamples):
    """Images that `load_image` decodes to `geometry` on access.

    Raw batches are uint8 if all have 8 bits, and as float32 otherwise.
    """

    geometry: ImageGeometry

    def __init__(
        self,
        load_image: Callable[[int], np.ndarray],
        geometry: ImageGeometry,
        targets: Tensor,
        classes: ClassNames | None,
        pixel_types: Collection[PixelType],
    ) -> None:
        self.load_image, self.geometry, self.thread_count = load_image, geometry, 1
        self.targets, self.classes = targets, classes
        # A mixture has only the range 0 to 1 in common, which is how 16-bit images are treated.
        self._is_mixed = len(pixel_types) > 1
        self.pixel_type = "uint16" if self._is_mixed else next(iter(pixel_types))
        self.is_uint8 = self.pixel_type == "uint8"

    def read_raw(self, indices: Tensor) -> Tensor:
        dtype = np.uint8 if self.is_uint8 else np.float32
        batch = np.empty((len(indices), *self.geometry.shape), dtype)
        threads = min(self.thread_count, torch.get_num_threads())
        load_image = self._load_in_unit_range if self._is_mixed else self.load_image
        with ThreadPoolExecutor(threads) as pool:
            map_images = pool.map if threads > 1 else map
            for index, pixels in enumerate(map_images(load_image, indices.tolist())):
                batch[index] = pixels
        return torch.from_numpy(batch)

    def _load_in_unit_range(self, index: int) -> np.ndarray:
        pixels = self.load_image(index)
        if pixels.dtype == np.uint8:
            return pixels / np.float32(255)
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise CasemateError(
                f"{self.describe_example(index)} has values outside 0 to 1 (0 to 65,535 for "
                "integers), and other images have another pixel type; save all with one type."
            )
        return pixels


class ImageFiles(LazyImages):
    """Image files. Headers are validated on construction, and pixels are read on access."""

    max_workers = MAX_WORKERS

    def __init__(
        self, paths: list[Path], targets: Tensor, classes: ClassNames | None, policy: SizePolicy
    ) -> None:
        self.paths = paths
        headers = _read_headers(paths, policy.version)
        shapes = {header.shape for header in headers}
        pixel_types = {header.pixel_type for header in headers}
        geometry = policy.select_geometry(shapes)
        super().__init__(self._decode_file, geometry, targets, classes, pixel_types)
        if max(height * width for _, height, width in shapes) > MIN_PIXELS_FOR_THREADS:
            self.thread_count = MAX_WORKERS

    def describe_example(self, index: int) -> str:
        return str(self.paths[index])

    def compute_duplicate_keys(self) -> Tensor:
        # Only files of equal size can be duplicates, so most photographs are never read.
        sizes = [path.stat().st_size for path in self.paths]
        counts = Counter(sizes)
        return hash_byte_strings(
            path.read_bytes() if counts[size] > 1 else b"%d" % size
            for path, size in zip(self.paths, sizes, strict=True)
        )

    def _decode_file(self, index: int) -> np.ndarray:
        return resize_image(decode_image(self.paths[index], self.geometry), self.geometry)


def _read_headers(paths: Sequence[Path], version: int) -> set[ImageHeader]:
    def read_chunk(start: int) -> set[ImageHeader]:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return {read_header(path, version) for path in paths[start : start + HEADER_CHUNK_SIZE]}

    headers, starts = set(), range(0, len(paths), HEADER_CHUNK_SIZE)
    with show_progress("Checking images", len(starts)) as advance:
        for chunk in map_parallel(read_chunk, starts, MAX_WORKERS):
            headers |= chunk
            advance(1)
    return headers
