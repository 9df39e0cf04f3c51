"""Examples from tensors and arrays."""

import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from casemate.data.batch import Inputs
from casemate.data.class_names import ClassNames, encode_class_names, remap_labels
from casemate.data.examples import Examples, InMemory
from casemate.data.image.geometry import ImageGeometry, SizePolicy
from casemate.data.image.lazy_images import LazyImages
from casemate.data.image.resizing import resize_image
from casemate.data.labels import as_label_array, as_labels, build_null_targets, require_label_count
from casemate.errors import CasemateError, summarise_error

CHANNEL_COUNTS = (1, 3, 4)


def read_pair(x: Any, y: Any, classes: ClassNames | None) -> InMemory:
    """Wrap the inputs `x`, uncopied and in their own layout, with labels `y` in `classes`."""
    inputs = as_inputs(x)
    return InMemory(inputs, *as_targets(y, len(inputs), classes))


def as_targets(
    y: Any, count: int, classes: ClassNames | None, source_classes: ClassNames | None = None
) -> tuple[Tensor, ClassNames | None]:
    """Return `count` indices and the class names, from names or `source_classes` indices `y`."""
    labels = as_label_array(y)
    if labels.dtype.kind in "US" and labels.size == len(labels):
        require_label_count(labels, count)
        return encode_class_names(to_strings(labels), classes or source_classes)
    return remap_labels(as_labels(labels, count), source_classes, classes)


def to_strings(array: np.ndarray) -> list[str]:
    """Return the elements of `array` as a flat list of strings."""
    items = array.ravel().tolist()
    return [s.decode(errors="replace") if isinstance(s, bytes) else str(s) for s in items]


def as_inputs(x: Any) -> Inputs:
    """Convert `x` to a tensor of real numbers, without a copy if possible, or to strings."""
    try:
        if isinstance(x, list | tuple) and x and all(isinstance(item, str) for item in x):
            return list(x)
        if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor):
            x = torch.stack(list(x))
        if not isinstance(x, Tensor):
            array = np.asarray(x)
            if array.ndim == 1 and len(array) and all(isinstance(s, str | bytes) for s in array):
                return to_strings(array)
            x = _as_shared_tensor(array)
    except (ValueError, TypeError, RuntimeError) as error:
        reason, remedy = summarise_error(error), "give numbers of one shape, or text"
        raise CasemateError(f"The inputs cannot be read ({reason}); {remedy}.") from error
    if x.ndim == 0 or x.is_complex() or (len(x) and not x.numel()):
        problem = f"The inputs are {x.dtype} of shape {tuple(x.shape)}"
        raise CasemateError(f"{problem}; give a row of real numbers for each example.")
    # torch supports few operations on wider unsigned types.
    return x.float() if x.dtype in (torch.uint16, torch.uint32, torch.uint64) else x.detach()


def _as_shared_tensor(array: np.ndarray) -> Tensor:
    if not array.dtype.isnative or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        # Inputs are only ever read, so a read-only memory map is safe.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def from_stored_array(
    x: Any, targets: Tensor, classes: ClassNames | None, policy: SizePolicy
) -> Examples:
    """Build examples from an array `x` read from a file. Images may be NHW, NHWC or NCHW."""
    inputs = as_inputs(x)
    if isinstance(inputs, Tensor):
        inputs = _to_channels_first(inputs)
        if not isinstance(x, np.memmap):
            inputs = inputs.contiguous()
    examples = InMemory(inputs, targets, classes)
    native, forced = examples.geometry, policy.forced
    if examples.is_uint8 and native and forced and native.shape != forced.shape:
        return ResizedImages(examples, forced)
    return examples


def from_unlabelled_array(x: Any, policy: SizePolicy) -> Examples:
    """Build unlabelled examples from an array `x` read from a file."""
    return from_stored_array(x, build_null_targets(len(x)), None, policy)


class ResizedImages(LazyImages):
    """An array of 8-bit images, resized to `geometry` on access."""

    def __init__(self, original: InMemory, geometry: ImageGeometry) -> None:
        super().__init__(self._resize, geometry, original.targets, original.classes, {"uint8"})
        self.original = original

    def compute_duplicate_keys(self) -> Tensor:
        return self.original.compute_duplicate_keys()

    def _resize(self, index: int) -> np.ndarray:
        pixels = np.asarray(self.original.stored[index])
        image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
        return resize_image(image, self.geometry)


def _to_channels_first(x: Tensor) -> Tensor:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim != 4 or x.shape[3] not in CHANNEL_COUNTS:
        return x
    if x.shape[1] not in CHANNEL_COUNTS or (x.shape[1] == 4 and x.shape[3] != 4):
        return x.permute(0, 3, 1, 2)
    if x.shape[3] == 4:
        return x
    problem = f"Images of shape {tuple(x.shape[1:])} could have their channels first or last"
    raise CasemateError(f"{problem}; load them yourself and pass (x, y) with channels first.")
