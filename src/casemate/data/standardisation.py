"""Conversion of inputs to the units of a threat's radius and bounds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from casemate.data.batch import Inputs
from casemate.data.examples import DerivedExamples, Examples
from casemate.data.image.decoding import UINT16_MAX
from casemate.errors import CasemateError
from casemate.runtime.rows import flatten_examples

Bounds = tuple[Tensor | float, Tensor | float]
Conversion = Callable[[Tensor], Tensor]

# A value may exceed its bounds by this fraction of the range and still count as rounding.
BOUNDS_TOLERANCE = 1e-5
# Standardised data may have been stored in half precision.
DESTANDARDISED_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Standardisation:
    """(x − mean) / std, with one value for all or one for each channel (dimension 1)."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, _to_finite_floats(name, getattr(self, name)))
        if min(self.std) <= 0:
            raise CasemateError(f"std must be above 0, got {self.std}.")

    @classmethod
    def from_optional(cls, mean: Any, std: Any) -> Self | None:
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise CasemateError("Only one of mean and std is given; give both.")
        return cls(mean, std)

    def apply(self, x: Tensor) -> Tensor:
        return (x - _broadcast("mean", self.mean, x)) / _broadcast("std", self.std, x)

    def invert(self, x: Tensor) -> Tensor:
        return x * _broadcast("std", self.std, x) + _broadcast("mean", self.mean, x)


def _to_finite_floats(name: str, value: Any) -> tuple[float, ...]:
    try:
        numbers = tuple(torch.as_tensor(value, dtype=torch.float64, device="cpu").ravel().tolist())
    except (TypeError, ValueError, RuntimeError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise CasemateError(f"{name} must be a finite number, or one per channel, got {value!r}.")
    return numbers


def _broadcast(name: str, values: tuple[float, ...], x: Tensor) -> Tensor | float:
    if len(values) == 1:
        return values[0]
    if x.ndim < 2 or x.shape[1] != len(values):
        raise CasemateError(
            f"{name} has {len(values)} values but each input has shape {tuple(x.shape[1:])}; "
            "give one value, or one for each channel with channels first."
        )
    return _build_tensor(values, x.dtype, x.device).view(-1, *[1] * (x.ndim - 2))


@lru_cache(maxsize=32)
def _build_tensor(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # Cached, because a copy to a GPU synchronises. Autograd rejects inference-mode tensors.
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


class ConvertedExamples(DerivedExamples):
    """A view of `source` that applies `convert` to its inputs."""

    def __init__(self, source: Examples, convert: Conversion) -> None:
        super().__init__(source)
        self.convert, self.table, self.max_workers = convert, source.table, source.max_workers

    def load_inputs(self, indices: Tensor) -> Inputs:
        return self.convert(self.source.take(indices).x)

    def read_raw(self, indices: Tensor) -> Inputs:
        return self.source.read_raw(indices)

    def decode_raw(self, raw: Inputs) -> Inputs:
        return self.convert(torch.as_tensor(self.source.decode_raw(raw)))

    def subset(self, rows: Tensor) -> Examples:
        return ConvertedExamples(self.source.subset(rows), self.convert)

    def cache_on_device(self, device: torch.device) -> Examples:
        return ConvertedExamples(self.source.cache_on_device(device), self.convert)

    def redraw_transforms(self, seed: int) -> Examples:
        redrawn = self.source.redraw_transforms(seed)
        return self if redrawn is self.source else ConvertedExamples(redrawn, self.convert)

    def compute_duplicate_keys(self) -> Tensor:
        return self.source.compute_duplicate_keys()


class _InputBounds:
    """Bounds as tensors, cached for each device and dtype."""

    def __init__(self, bounds: Bounds) -> None:
        low, high = (torch.as_tensor(b, dtype=torch.float64, device="cpu") for b in bounds)
        self.low, self.high = torch.broadcast_tensors(low, high)
        self.minimum, self.maximum = float(low.min()), float(high.max())
        self.is_scalar = bool(low.max() == self.minimum and high.min() == self.maximum)
        self._device_cache: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]] = {}

    def clamp(self, x: Tensor) -> Tensor:
        if self.is_scalar:
            return x.clamp(self.minimum, self.maximum)
        if (x.device, x.dtype) not in self._device_cache:
            self._device_cache[x.device, x.dtype] = self.low.to(x), self.high.to(x)
        return x.clamp(*self._device_cache[x.device, x.dtype])

    def compute_excess(self, x: Tensor) -> Tensor:
        """Return how far each example of `x` exceeds the bounds, as a fraction of the range."""
        sizes = zip(reversed(self.low.shape), reversed(x.shape[1:]), strict=False)
        if not self.is_scalar and any(bound not in (1, size) for bound, size in sizes):
            raise CasemateError(
                f"The bounds have shape {tuple(self.low.shape)} but each input has shape "
                f"{tuple(x.shape[1:])}; give bounds that broadcast to one input."
            )
        width = (self.high - self.low).nan_to_num(posinf=1.0)
        width = width.where(width > 0, 1.0).to(x)
        return flatten_examples((x - self.clamp(x)).abs_() / width).amax(1)

    def __str__(self) -> str:
        outline = f"{self.minimum:g} to {self.maximum:g}"
        return outline if self.is_scalar else f"(set for each feature, within {outline})"


@dataclass
class _RangeSummary:
    minimum: float = math.inf
    maximum: float = -math.inf
    excess: float = 0.0
    worst_index: int = 0

    def __str__(self) -> str:
        return f"from {self.minimum:.6g} to {self.maximum:.6g}"


def convert_to_input_units(
    examples: Examples, bounds: Bounds, standardisation: Standardisation | None
) -> tuple[Examples, bool]:
    """Return `examples`, checked to be finite and in `bounds`, and whether they were standardised.

    8-bit and 16-bit images are scaled to the bounds. Floats outside the bounds are assumed to be
    standardised if `standardisation` is given, which is inverted. Only rounding error is clipped.
    """
    if not len(examples):
        raise CasemateError("There are no examples; give at least one.")
    box = _InputBounds(bounds)
    if examples.pixel_type == "int32":
        return _convert_int32_images(examples, box), False
    has_unit_range = examples.is_uint8 or examples.pixel_type == "uint16"
    if has_unit_range and box.is_scalar:
        return _scale_to_bounds(examples, box), False
    if has_unit_range and (box.minimum < 0 or box.maximum > 1):
        raise CasemateError(
            "Bytes and 16-bit images cannot be scaled onto bounds that differ by feature; "
            "give the inputs as floats in the units of the bounds."
        )
    if examples.input_shape is None:
        return examples, False

    extent = _measure_range(examples, box)
    if extent.excess <= BOUNDS_TOLERANCE:
        return ConvertedExamples(examples, box.clamp) if extent.excess else examples, False
    problem = f"Inputs run {extent}, outside the bounds {box}"
    if standardisation is None:
        remedy = "declare the mean and std that they were standardised with"
        if extent.minimum >= 0 and box.maximum == 1 and 2 < extent.maximum <= 255:
            remedy = "divide them by 255"
        name = examples.describe_example(extent.worst_index)
        raise CasemateError(f"{problem} (furthest: {name}); {remedy}, or set the threat's bounds.")
    restored = ConvertedExamples(examples, standardisation.invert)
    after = _measure_range(restored, box)
    if after.excess > DESTANDARDISED_TOLERANCE:
        remedy = "correct mean and std, or set the threat's bounds"
        raise CasemateError(f"{problem}, and {after} with mean and std inverted; {remedy}.")
    return ConvertedExamples(restored, box.clamp), True


def _scale_to_bounds(examples: Examples, box: _InputBounds) -> Examples:
    low, width = box.minimum, box.maximum - box.minimum
    if (low, width) == (0, 1) or (math.isinf(width) and low <= 0 and box.maximum >= 1):
        return examples
    if math.isinf(width):
        raise CasemateError(f"Bytes cannot be scaled onto the bounds {box}; give finite bounds.")
    # Rounding to integer levels keeps uint8 values exact on bounds of 0 to 255.
    levels = 255 if examples.is_uint8 else UINT16_MAX
    step = width / levels
    return ConvertedExamples(examples, lambda x: box.clamp((x * levels).round_() * step + low))


def _convert_int32_images(examples: Examples, box: _InputBounds) -> Examples:
    """Scale as 16-bit for bounds of 0 to 1, or else keep the values; int32 has no white level."""
    is_unit_range = (box.minimum, box.maximum) == (0, 1)
    unscaled = ConvertedExamples(examples, lambda x: (x * UINT16_MAX).round_())
    extent = _measure_range(unscaled, _InputBounds((0, UINT16_MAX)) if is_unit_range else box)
    if extent.excess:
        limit = f"0 to {UINT16_MAX:,}" if is_unit_range else f"the bounds {box}"
        raise CasemateError(
            f"The images hold integers {extent}, outside {limit} (furthest: "
            f"{examples.describe_example(extent.worst_index)}); "
            "set the threat's bounds and radius in their units."
        )
    return examples if is_unit_range else unscaled


def _measure_range(examples: Examples, box: _InputBounds) -> _RangeSummary:
    extent = _RangeSummary()
    for indices in examples.iterate_chunks():
        x = examples.take(indices).x
        lowest, highest = map(float, x.aminmax())
        if not math.isfinite(lowest) or not math.isfinite(highest):
            is_finite = flatten_examples(x).isfinite().all(1)
            name = examples.describe_example(int(indices[int(is_finite.int().argmin())]))
            raise CasemateError(f"There is a NaN or infinite value in {name}; repair or remove it.")
        extent.minimum, extent.maximum = min(extent.minimum, lowest), max(extent.maximum, highest)
        if box.is_scalar and box.minimum <= lowest and highest <= box.maximum:
            continue
        excess, worst = box.compute_excess(x).max(0)
        if excess > extent.excess:
            extent.excess, extent.worst_index = float(excess), int(indices[int(worst)])
    return extent
