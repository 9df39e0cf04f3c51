"""Layers and checks that the built-in architectures share."""

from collections.abc import Sequence

from torch import Tensor, nn

from casemate.errors import CasemateError


class Centre(nn.Module):
    """Map [0, 1] to [-1, 1], which trains faster."""

    def forward(self, x: Tensor) -> Tensor:
        return 2 * x - 1


def require_rank(
    model_id: str, shape: Sequence[int], rank: int, expected: str, remedy: str
) -> None:
    """Raise unless `shape` has `rank` dimensions, naming the `expected` inputs and a `remedy`."""
    if len(shape) != rank:
        raise CasemateError(
            f"The model {model_id} takes {expected}, not inputs of shape {tuple(shape)}; {remedy}."
        )


def require_image_shape(model_id: str, shape: Sequence[int]) -> None:
    """Raise, naming `model_id`, unless `shape` is that of an image."""
    expected = "images as (channels, height, width)"
    require_rank(model_id, shape, 3, expected, "reshape them, or use the model 'mlp'")
