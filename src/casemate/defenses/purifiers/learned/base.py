"""The base class of learned image purifiers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval
from torch import Tensor

from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.learner import Learner
from casemate.defenses.purifiers.image.base import ImageStage
from casemate.models.observation import Observation
from casemate.registry import LiteratureStatus, register

MAX_WIDTH = 2048


def register_learned_purifier[Factory: type](
    id: str, *, paper: str, cost: str, standing: LiteratureStatus
) -> Callable[[Factory], Factory]:
    """Return a decorator that registers a class as the image purifier and the method `id`."""

    def register_factory(factory: Factory) -> Factory:
        for kind in ("purifier", "method"):
            register(kind, id, paper=paper, modalities=("image",), cost=cost, standing=standing)(
                factory
            )
        return factory

    return register_factory


@dataclass(eq=False, kw_only=True)
class ImageLearner(Learner, ImageStage):
    """A learned purifier of images in [0, 1], for the one shape that it was trained on.

    Args:
        width: Channels of its network's first layer.
    """

    width: Annotated[int, Interval(ge=1, le=MAX_WIDTH)] = 32

    def resolve_options(self, shape: tuple[int, ...], sample: Observation) -> None:
        self.require_image_size(sample.x)

    def purify(self, x: Tensor) -> Tensor:
        self.require_image_size(x)
        require_fitted_shape(self, x, self.shape)
        return self.restore_images(x).to(x.dtype) if len(x) else x

    def restore_images(self, x: Tensor) -> Tensor:
        """Purify `x`, a non-empty batch that has been validated."""
        return x
