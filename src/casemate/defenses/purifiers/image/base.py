"""The base class of image stages."""

from torch import Tensor

from casemate.defenses.checks import require_floats
from casemate.errors import CasemateError
from casemate.models.stages import Stage
from casemate.registry import get_registered_id

GUO_2018 = "Guo et al. 2018"


def require_images(stage: Stage, shape: tuple[int, ...]) -> None:
    """Raise unless `shape`, the input shape of `stage`, is (channels, height, width)."""
    if len(shape) != 3 or 0 in shape:
        raise CasemateError(
            f"{get_registered_id(stage)} takes images as (channels, height, width), got shape "
            f"{tuple(shape)}; reshape the inputs, or choose another defence."
        )


class ImageStage(Stage):
    """A stage whose inputs are (channels, height, width)."""

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        require_images(self, shape)
        return shape

    def require_image_size(self, x: Tensor) -> tuple[int, int]:
        """Validate the batch `x`, and return its height and width."""
        self.shape_after(tuple(x.shape[1:]))
        require_floats(self, x)
        return x.shape[2], x.shape[3]


def apply_separable(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Multiply each image in `x` by the matrix `rows` vertically and `columns` horizontally.

    On small images this is faster than a convolution or `grid_sample`, and unlike them it has a
    deterministic gradient on CUDA.
    """
    return rows @ (x @ columns.mT)
