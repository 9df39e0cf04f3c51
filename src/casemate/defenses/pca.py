"""Principal components, from the smaller of the Gram and covariance matrices."""

import torch
from torch import Tensor

# The matrix product is accumulated in float64, in blocks of this many values.
BLOCK_VALUES = 2**22
# A variance below this fraction of the largest is float32 rounding error.
MIN_VARIANCE_RATIO = 1e-12


class PrincipalComponents:
    """The PCA of `centred` rows. An SVD is equivalent, but takes minutes on large images.

    Attributes:
        variances: The variance along each of the min(rows, columns) axes, largest first.
    """

    def __init__(self, centred: Tensor) -> None:
        self._rows, self._is_wide = centred, len(centred) < centred.shape[1]
        short = (centred if self._is_wide else centred.T).cpu()
        product = torch.zeros(len(short), len(short), dtype=torch.float64)
        for block in short.split(max(1, BLOCK_VALUES // len(short)), 1):
            precise = block.double()
            product.addmm_(precise, precise.T)
        squares, vectors = torch.linalg.eigh(product)
        self._eigenvalues, self._eigenvectors = squares.flip(0).clamp_min(0), vectors.flip(1).T
        self.variances = (self._eigenvalues / len(centred)).to(centred)

    def compute_axes(self, count: int) -> Tensor:
        """Return the leading `count` axes as rows. An axis beyond the data's rank may be zero."""
        vectors, squares = self._eigenvectors[:count], self._eigenvalues[:count, None]
        if not self._is_wide:
            return vectors.to(self._rows).contiguous()
        is_significant = squares > MIN_VARIANCE_RATIO * self._eigenvalues[0]
        return (vectors * squares.rsqrt().where(is_significant, 0)).to(self._rows) @ self._rows
