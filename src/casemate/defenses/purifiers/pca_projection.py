"""Projection onto the principal components of the training data."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval
from torch import Tensor

from casemate.defenses.batching import collect_outputs
from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.pca import PrincipalComponents
from casemate.defenses.registration import register_purifier
from casemate.errors import CasemateError
from casemate.models.stages import Fitting, Stage
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples


@register_purifier("pca-project", paper="Bhagoji et al. 2017", cost="2 matrix products")
@dataclass(eq=False, kw_only=True)
class PcaProject(Stage):
    """Project each input onto the leading principal components of the training data.

    The result has the input's shape and is not clipped to its range.

    Args:
        components: The number of components; by default the fewest that explain `variance`.
        variance: The fraction of the training data's variance to keep.
        examples: The maximum number of training examples.
    """

    needs_fitting = True
    components: PositiveInt | None = None
    variance: Annotated[float, Interval(ge=0.01, le=1)] = 0.99
    examples: Annotated[int, Interval(ge=2)] = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_empty_buffers("centre", "basis")

    def fit(self, fitting: Fitting) -> None:
        (x,) = collect_outputs(self, fitting.batches(self.examples), lambda batch: [batch.x.cpu()])
        max_count = min(len(x) - 1, x[0].numel())
        if (self.components or 1) > max_count:
            raise CasemateError(
                f"pca-project can find at most {max_count} components in {len(x)} examples of "
                f"{x[0].numel()} values; ask for fewer, or give it more examples."
            )
        centre = x.mean(0, keepdim=True)
        pca = PrincipalComponents(flatten_examples(x.sub_(centre)))
        explained = pca.variances.cumsum(0)
        needed = int((explained < self.variance * explained[-1]).sum()) + 1
        self.centre: Tensor = centre
        self.basis: Tensor = pca.compute_axes(self.components or min(needed, max_count))

    def purify(self, x: Tensor) -> Tensor:
        require_fitted_shape(self, x, self.centre.shape[1:] if len(self.basis) else None)
        centre, basis = self.centre.to(x.dtype), self.basis.to(x.dtype)
        return (flatten_examples(x - centre) @ basis.T @ basis).view(x.shape) + centre
