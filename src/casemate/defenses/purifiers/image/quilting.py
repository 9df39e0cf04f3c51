"""Image quilting: rebuilding an image from clean patches (Efros and Freeman 2001)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from casemate.defenses.checks import RepeatCount, require_fitted
from casemate.defenses.purifiers.image.base import GUO_2018, ImageStage
from casemate.defenses.purifiers.image.neighbour_index import NeighbourIndex
from casemate.defenses.registration import register_image_purifier
from casemate.defenses.tensor_ops import apply_in_chunks
from casemate.errors import CasemateError, require_count
from casemate.models.stages import Fitting
from casemate.runtime.constraints import PositiveInt

SOURCE_IMAGES = 2048
PAPER_PATCH, SMALL_PATCH, SMALL_SIDE = 5, 4, 64


@register_image_purifier("quilt", paper=GUO_2018, cost="1 search for each patch")
@dataclass(eq=False, kw_only=True)
class Quilt(ImageStage):
    """Swap each patch for a similar one from the training data, and join them along seams.

    Args:
        patch: The patch side, in pixels. By default 5, or 4 for images of up to 64 pixels a side.
        overlap: The overlap of adjacent patches, in pixels; at most half of `patch`.
        neighbours: The number of nearest patches that each replacement is sampled from.
        patches: The maximum number of training patches to store.
        candidates: The number of stored patches that each search compares.
        dimensions: How many principal components the search compares. It is exact if this covers
            a patch's values and `candidates` covers `patches`.
    """

    gradient = "none"
    needs_fitting = True
    patch: PositiveInt | None = None
    overlap: int = 2
    neighbours: RepeatCount = 10
    patches: int = 2**15
    candidates: int = 64
    dimensions: PositiveInt = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("overlap", self.overlap, 0, (self.patch or SMALL_PATCH) // 2)
        require_count("patches", self.patches, self.neighbours)
        require_count("candidates", self.candidates, self.neighbours)
        self.bank: Tensor
        for name in ("bank", *NeighbourIndex._fields):
            dtype = torch.long if name == "shortlists" else None
            self.register_buffer(name, torch.empty(0, dtype=dtype))

    @property
    def index(self) -> NeighbourIndex:
        return NeighbourIndex(*map(self.get_buffer, NeighbourIndex._fields))

    @property
    def stochastic(self) -> bool:
        return self.neighbours > 1

    def fit(self, fitting: Fitting) -> None:
        # Reservoir sampling: keep the patches with the highest random keys.
        bank, keys = torch.empty(0), torch.empty(0)
        for batch in fitting.batches(SOURCE_IMAGES):
            is_small = min(self.require_image_size(batch.x)) <= SMALL_SIDE
            patch = self.patch or (SMALL_PATCH if is_small else PAPER_PATCH)
            windows = _extract_patches(batch.x.cpu(), patch, 1)
            new_keys = torch.rand(windows.shape[:3]).flatten()
            new_keys, indices = new_keys.topk(min(self.patches, len(new_keys)))
            sampled = windows[torch.unravel_index(indices, windows.shape[:3])].flatten(2)
            keys = torch.cat([keys, new_keys])
            keys, best = keys.topk(min(self.patches, len(keys)))
            bank = torch.cat([bank, sampled])[best]
        self.bank = bank
        index = NeighbourIndex.from_points(bank.flatten(1), self.dimensions, self.candidates)
        for name, tensor in index._asdict().items():
            setattr(self, name, tensor)

    def purify(self, x: Tensor) -> Tensor:
        self.require_image_size(x)
        require_fitted(self, len(self.bank) > 0)
        if x.shape[1] != self.bank.shape[1]:
            raise CasemateError(
                f"quilt was fitted to images of {self.bank.shape[1]} channels, got {x.shape[1]}; "
                "convert them, or fit it again."
            )
        return apply_in_chunks(self._reconstruct_images, x.detach(), 2**17)

    def _reconstruct_images(self, x: Tensor) -> Tensor:
        patch = math.isqrt(self.bank.shape[2])
        windows = _extract_patches(x, patch, patch - self.overlap)
        nearest = self.index.find_nearest(windows.flatten(3).flatten(0, 2), self.neighbours)
        ranks = torch.randint(nearest.shape[1], (len(nearest), 1), device=x.device)
        tiles = self.bank.index_select(0, nearest.gather(1, ranks)[:, 0]).view(windows.shape)
        # From (image, row, column, channel, y, x) to (column, x, channel, y, row, image).
        strips = join_patches(tiles.permute(2, 5, 3, 4, 1, 0).contiguous(), self.overlap)
        # From (x, channel, y, row, image) to (row, y, channel, x, image).
        image = join_patches(strips.permute(3, 2, 1, 0, 4).contiguous(), self.overlap)
        return image[: x.shape[2], :, : x.shape[3]].permute(3, 1, 0, 2).contiguous().to(x.dtype)


def _extract_patches(x: Tensor, patch: int, stride: int) -> Tensor:
    """Return patches that cover `x`, as (image, row, column, channel, y, x)."""
    below, right = (max(patch - side, (patch - side) % stride) for side in x.shape[2:])
    if below or right:
        x = functional.pad(x, [0, right, 0, below], mode="replicate")
    return x.unfold(2, patch, stride).unfold(3, patch, stride).movedim(1, 3)


def join_patches(patches: Tensor, overlap: int) -> Tensor:
    """Concatenate `patches`, cutting each `overlap` along its minimum-error seam.

    `patches` is (patch, across the seam, channel, along the seam, ...). The result merges the
    first two dimensions.
    """
    stride = patches.shape[1] - overlap
    line = torch.cat([patches[:, :stride].flatten(0, 1), patches[-1, stride:]])
    # Seam pixels come from the later patch, so an overlap of 1 needs no seam.
    if overlap > 1:
        earlier, later = patches[:-1, stride:], patches[1:, :overlap]
        mask = _compute_seam_mask((earlier - later).square_().sum(2).movedim((2, 1), (0, 1)))
        shared = line[: len(patches) * stride].unflatten(0, (-1, stride))[1:, :overlap]
        torch.lerp(earlier, later, mask.movedim((0, 1), (2, 1))[:, :, None], out=shared)
    return line


def _compute_seam_mask(errors: Tensor) -> Tensor:
    """Return 1 on and after the cheapest connected path through `errors` (along, across, ...)."""
    mask = torch.ones_like(errors)
    if errors.shape[1] == 2:
        # Every path is connected, so each step is chosen by itself.
        mask[:, 0] = errors[:, 0] <= errors[:, 1]
        return mask
    totals = [errors[0]]
    for step in errors[1:]:
        last = torch.cat([totals[-1][:1], totals[-1], totals[-1][-1:]])
        totals.append(step + last[:-2].minimum(last[1:-1]).minimum(last[2:]))
    indices = torch.arange(errors.shape[1], device=errors.device).view(-1, *[1] * (errors.ndim - 2))
    seam = totals[-1].argmin(0)
    for step in reversed(range(len(errors))):
        seam = totals[step].masked_fill((indices - seam).abs() > 1, torch.inf).argmin(0)
        mask[step] = indices >= seam
    return mask
