"""A detector of energy in the low-variance directions of clean inputs."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval
from torch import Tensor

from casemate.defenses.batching import collect_outputs
from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import compute_safe_log
from casemate.defenses.pca import PrincipalComponents
from casemate.defenses.registration import register_image_table_detector
from casemate.errors import CasemateError
from casemate.models.observation import Observation
from casemate.models.stages import Fitting
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples


@register_image_table_detector("pca", paper="Hendrycks and Gimpel 2017", cost="2 matrix products")
@dataclass(eq=False, kw_only=True)
class Pca(Detector):
    """The log of the whitened energy in the input's low-variance principal components.

    Args:
        variance: Leading components that explain up to this fraction of the variance are ignored.
        components: The maximum number to store. The rest are whitened by their mean variance.
        floor: The regulariser added to each variance, as a fraction of the mean variance.
        examples: The maximum number of training examples.
    """

    needs_fitting = True
    variance: Annotated[float, Interval(ge=0, le=0.9999)] = 0.99
    components: PositiveInt = 1024
    floor: Annotated[float, Interval(ge=1e-9)] = 1e-3
    examples: Annotated[int, Interval(ge=2)] = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_empty_buffers("centre", "axes", "weights", "rest_weight")

    def fit(self, fitting: Fitting) -> None:
        (x,) = collect_outputs(self, fitting.batches(self.examples), lambda batch: [batch.x])
        self.centre: Tensor = x.mean(0)
        pca = PrincipalComponents(flatten_examples(x.sub_(self.centre)))
        variances, total, size = pca.variances, pca.variances.sum(), self.centre.numel()
        if not total > 0:
            raise CasemateError("The training inputs are all identical; pca needs variance.")
        leading, floor = variances[: self.components], self.floor * total / size
        self.axes: Tensor = pca.compute_axes(len(leading))
        self.weights: Tensor = (leading.cumsum(0) > self.variance * total) / (leading + floor)
        residual = variances[len(leading) :].sum() / max(1, size - len(leading))
        self.rest_weight: Tensor = 1 / (residual + floor)

    def score(self, seen: Observation) -> Tensor:
        require_fitted_shape(self, seen.x, self.centre.shape)
        centred = flatten_examples(seen.x.to(self.centre.dtype) - self.centre)
        coefficients = centred @ self.axes.T
        energy = coefficients.square() @ self.weights
        if len(self.axes) < centred.shape[1]:
            residual = centred - coefficients @ self.axes
            energy = energy + self.rest_weight * residual.square().sum(1)
        return compute_safe_log(energy)
