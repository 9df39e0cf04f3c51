"""Local image filters. Borders are padded by reflection, with the edge pixel repeated."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn import functional

from casemate.defenses.purifiers.image.base import ImageStage, apply_separable
from casemate.defenses.registration import register_image_purifier
from casemate.defenses.tensor_ops import apply_in_chunks, get_cached_tensor
from casemate.models.stages import Transform

MAX_WINDOW_SIZE = 31
FULL_BLUR_SIDE = 64
MAX_PAIRWISE_VALUES = 25
GAUSSIAN_TRUNCATION = 4.0
BAND_SIZE = 32

_register_filter = partial(
    register_image_purifier, paper="Osadchy et al. 2017", standing="baseline"
)


@dataclass(eq=False, kw_only=True)
class _WindowFilter(ImageStage):
    size: Annotated[int, Interval(ge=1, le=MAX_WINDOW_SIZE)] = 3

    def _apply_mean(self, x: Tensor) -> Tensor:
        sides = self.require_image_size(x)
        matrices = (get_cached_tensor(x, _build_box_matrix, side, self.size) for side in sides)
        return _apply_banded_filter(x, self.size // 2, *matrices)


@_register_filter("mean", cost="2 matrix products")
@dataclass(eq=False, kw_only=True)
class Mean(_WindowFilter):
    """Replace each pixel with the mean of the square around it.

    Args:
        size: The square's side, in pixels.
    """

    def purify(self, x: Tensor) -> Tensor:
        return self._apply_mean(x)


@_register_filter("median", cost="1 selection for each value")
@dataclass(eq=False, kw_only=True)
class Median(_WindowFilter):
    """Replace each pixel with the median of the square around it.

    Args:
        size: The square's side, in pixels. If it is even, the higher middle value is taken.
    """

    gradient = "unreliable"

    def purify(self, x: Tensor) -> Tensor:
        sides = self.require_image_size(x)
        if self.size == 3:
            return apply_in_chunks(_apply_median_3x3, x, 2**16)
        like = x.new_empty(0, dtype=torch.long)
        for axis, side in enumerate(sides, 2):
            indices = get_cached_tensor(like, _build_reflected_indices, side, self.size)
            x = x.index_select(axis, indices)
        return apply_in_chunks(self._select_window_median, x, 2**16)

    def stand_ins(self) -> Sequence[Transform]:
        return (self._apply_mean,)

    def _select_window_median(self, padded: Tensor) -> Tensor:
        windows = padded.unfold(2, self.size, 1).unfold(3, self.size, 1)
        if should_use_pairwise_median(padded, self.size**2):
            return compute_pairwise_median([v for row in windows.unbind(4) for v in row.unbind(4)])
        return windows.flatten(4).kthvalue(self.size**2 // 2 + 1).values


@_register_filter("gaussian-blur", cost="2 matrix products")
@dataclass(eq=False, kw_only=True)
class GaussianBlur(ImageStage):
    """Blur with a Gaussian kernel.

    Args:
        sigma: The standard deviation, in pixels. By default 1/64 of the shorter side, at most 1.
    """

    sigma: Annotated[float, Interval(ge=0.01, le=100)] | None = None

    def purify(self, x: Tensor) -> Tensor:
        sides = self.require_image_size(x)
        sigma = self.sigma or min(*sides, FULL_BLUR_SIDE) / FULL_BLUR_SIDE
        radius = round(GAUSSIAN_TRUNCATION * sigma) + 1
        matrices = (get_cached_tensor(x, _build_gaussian_matrix, side, sigma) for side in sides)
        return _apply_banded_filter(x, radius, *matrices)


def should_use_pairwise_median(x: Tensor, count: int) -> bool:
    """Return whether `compute_pairwise_median` suits windows of `count` values of `x`."""
    # It is faster than selection for small windows, but would split the gradient between ties.
    return count <= MAX_PAIRWISE_VALUES and not x.requires_grad


def compute_pairwise_median(values: list[Tensor]) -> Tensor:
    """Return the elementwise upper median of `values`, by repeatedly removing the maximum."""
    for _ in range((len(values) + 1) // 2):
        largest, remaining = values[0], []
        for value in values[1:]:
            remaining.append(largest.minimum(value))
            largest = largest.maximum(value)
        values = remaining
    return largest


def _apply_banded_filter(x: Tensor, radius: int, rows: Tensor, columns: Tensor) -> Tensor:
    """Compute `apply_separable` for matrices that are zero beyond `radius` of the diagonal."""
    if max(x.shape[2:]) <= 3 * BAND_SIZE:
        return apply_separable(x, rows, columns)

    def list_bands(side: int) -> list[tuple[slice, slice]]:
        bands = [slice(start, start + BAND_SIZE) for start in range(0, side, BAND_SIZE)]
        return [(band, slice(max(0, band.start - radius), band.stop + radius)) for band in bands]

    x = torch.cat([x[..., src] @ columns[dst, src].T for dst, src in list_bands(x.shape[3])], 3)
    return torch.cat([rows[dst, src] @ x[:, :, src] for dst, src in list_bands(x.shape[2])], 2)


def _build_box_matrix(side: int, size: int) -> np.ndarray:
    from scipy import ndimage

    return ndimage.uniform_filter1d(np.eye(side), size, axis=0)


def _build_gaussian_matrix(side: int, sigma: float) -> np.ndarray:
    from scipy import ndimage

    return ndimage.gaussian_filter1d(np.eye(side), sigma, axis=0, truncate=GAUSSIAN_TRUNCATION)


def _build_reflected_indices(side: int, size: int) -> np.ndarray:
    return np.pad(np.arange(side), (size // 2, (size - 1) // 2), mode="symmetric")


def _apply_median_3x3(x: Tensor) -> Tensor:
    """Sort each column of three, which leaves three candidates for the median of nine."""
    padded = functional.pad(x, [1] * 4, mode="replicate")
    above, centre, below = _list_shifted_views(padded, 2)
    low, high = above.minimum(centre), above.maximum(centre)
    lows = _list_shifted_views(low.minimum(below), 3)
    middles = _list_shifted_views(low.maximum(high.minimum(below)), 3)
    highs = _list_shifted_views(high.maximum(below), 3)
    return _compute_median_of_three(
        lows[0].maximum(lows[1]).maximum(lows[2]),
        _compute_median_of_three(*middles),
        highs[0].minimum(highs[1]).minimum(highs[2]),
    )


def _list_shifted_views(x: Tensor, axis: int) -> list[Tensor]:
    return [x.narrow(axis, start, x.shape[axis] - 2) for start in range(3)]


def _compute_median_of_three(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a.minimum(b).maximum(a.maximum(b).minimum(c))
