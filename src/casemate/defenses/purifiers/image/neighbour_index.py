"""Approximate nearest-neighbour search among many low-dimensional vectors."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MAX_CHUNK_DISTANCES = 2**22
CANDIDATES_PER_MEMBER = 4


class NeighbourIndex(NamedTuple):
    """A binary space-partitioning tree, with a shortlist of candidates for each leaf cell.

    A query descends to one cell and is compared with the points nearest to that cell's centre.
    Distances are measured along the leading principal axes. With every axis and a shortlist of
    all the points, the search is exact.

    Attributes:
        axes: One principal axis in each column.
        planes: For each inner node, in heap order, the normal and offset of its split.
        shortlists: For each cell, the indices of its candidates.
        terms: For each cell, −2 times its candidates' coordinates and then their squared norms.
    """

    axes: Tensor
    planes: Tensor
    shortlists: Tensor
    terms: Tensor

    @classmethod
    def from_points(cls, points: Tensor, dimensions: int, candidates: int) -> "NeighbourIndex":
        """Index `points`, which must be shuffled, as the last few do not affect the splits."""
        axes = _compute_principal_axes(points)[:, :dimensions].contiguous()
        points, candidates = points @ axes, min(candidates, len(points))
        cells = len(points) * CANDIDATES_PER_MEMBER // max(candidates, CANDIDATES_PER_MEMBER)
        depth = 0 if candidates == len(points) else cells.bit_length() - 1
        planes, centres = _split_cells(points, depth)
        terms = torch.cat([-2 * points, points.square().sum(1, keepdim=True)], 1)
        chunks = _to_homogeneous(centres).split(max(1, MAX_CHUNK_DISTANCES // len(points)))
        lists = torch.cat([(c @ terms.T).topk(candidates, largest=False)[1] for c in chunks])
        return cls(axes, planes, lists, terms[lists].mT.contiguous())

    def find_nearest(self, queries: Tensor, count: int) -> Tensor:
        """Return the unordered indices of up to `count` points near each of `queries`."""
        queries = _to_homogeneous(queries.to(self.axes.dtype) @ self.axes)
        node = torch.zeros(len(queries), dtype=torch.long, device=queries.device)
        for _ in range(len(self.planes).bit_length()):
            node = 2 * node + 1 + ((self.planes.index_select(0, node) * queries).sum(1) > 0)
        cell, width = node - len(self.planes), queries.shape[1]
        rows = cell[:, None] * width + torch.arange(width, device=cell.device)
        # Multiplies each query by its cell's matrix, without copying the matrices.
        distances = functional.embedding_bag(
            rows, self.terms.flatten(0, 1), mode="sum", per_sample_weights=queries
        )
        best = distances.topk(min(count, distances.shape[1]), largest=False, sorted=False).indices
        return self.shortlists.index_select(0, cell).gather(1, best)


def _to_homogeneous(points: Tensor) -> Tensor:
    return functional.pad(points, [0, 1], value=1)


def _compute_principal_axes(points: Tensor) -> Tensor:
    centred = points - points.mean(-2, keepdim=True)
    return torch.linalg.eigh((centred.mT @ centred).double()).eigenvectors.flip(-1).to(points.dtype)


def _split_cells(points: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Split each cell at the median of its principal axis. Return planes and leaf centres."""
    cells = points[None, : len(points) >> depth << depth]
    planes = [points.new_empty(0, points.shape[1] + 1)]
    for _ in range(depth):
        normals, half = _compute_principal_axes(cells)[..., :1], cells.shape[1] // 2
        offsets, order = (cells @ normals).sort(1)
        planes.append(torch.cat([normals[..., 0], -offsets[:, half - 1 : half + 1].mean(1)], 1))
        cells = cells.take_along_dim(order, 1).reshape(-1, half, points.shape[1])
    return torch.cat(planes), cells.mean(1)
