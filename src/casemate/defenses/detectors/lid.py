"""Local intrinsic dimension: how quickly the number of neighbours grows with distance."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.batching import collect_outputs
from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.fitting import (
    apply_hyperplane,
    build_training_attack,
    fit_hyperplane,
)
from casemate.defenses.registration import register_image_table_detector
from casemate.defenses.tensor_ops import compute_pairwise_distances
from casemate.errors import CasemateError, require_count
from casemate.models.observation import Observation
from casemate.models.stages import Fitting
from casemate.runtime.constraints import PositiveInt
from casemate.runtime.rows import flatten_examples

# The total over all layers. A layer that exceeds its part is subsampled with a stride.
VALUES_PER_REFERENCE = 2**16
# A reference closer than this fraction of the mean distance is a duplicate of the input.
DUPLICATE_TOLERANCE = 0.005
MAX_DIMENSION = 1e4


@register_image_table_detector(
    "lid", paper="Ma et al. 2018", cost="a distance to each reference at each layer"
)
@dataclass(eq=False, kw_only=True)
class Lid(Detector):
    """Logistic regression on the local intrinsic dimension at each layer.

    It is trained to distinguish adversarial examples from clean and noisy ones.

    Args:
        neighbours: The number of nearest references in each estimate.
        references: The maximum number of clean examples to store and save with the pipeline,
            limited to half the training data. The paper uses 100.
        attack: The id of the training attack.
        examples: The approximate maximum number of other training examples.
    """

    needs_fitting = True
    neighbours: Annotated[int, Interval(ge=2)] = 20
    references: int = 500
    attack: str = "pgd"
    examples: PositiveInt = 1500

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("references", self.references, self.neighbours + 1)
        build_training_attack(self.attack)
        self._register_empty_buffers("centre", "stored", "plane")

    def fit(self, fitting: Fitting) -> None:
        def extract_references(batch: Batch) -> list[Tensor]:
            layers = _subsample_layers(fitting.observe(batch.x, batch.lengths))
            return [torch.cat(layers, 1), batch.index]

        def extract_variants(batch: Batch) -> list[Tensor]:
            attacked = fitting.attacked(batch, build_training_attack(self.attack)).x
            flips = 2 * torch.randint_like(attacked, 2) - 1
            noisy = (batch.x + flips * (attacked - batch.x)).clamp(batch.x.min(), batch.x.max())
            versions = (fitting.observe(x, batch.lengths) for x in (batch.x, noisy, attacked))
            return [*map(self.estimate_dimensions, versions), batch.index]

        available = sum(map(len, fitting.batches(2 * self.references)))
        if available // 2 <= self.neighbours:
            raise CasemateError(
                f"lid has {available} training examples, too few for {self.neighbours} neighbours; "
                f"give at least {2 * self.neighbours + 2}, or lower neighbours."
            )
        values, used = collect_outputs(self, fitting.batches(available // 2), extract_references)
        self.centre: Tensor = values.mean(0)
        self.stored: Tensor = values - self.centre
        batches = fitting.batches(self.examples + len(used))
        *versions, index = collect_outputs(self, batches, extract_variants)
        # Exclude the references: at test time, no input has its clean version among them.
        clean, noisy, attacked = (version[~torch.isin(index, used)] for version in versions)
        self.plane: Tensor = fit_hyperplane(torch.cat([clean, noisy]), attacked)

    def score(self, seen: Observation) -> Tensor:
        return apply_hyperplane(self.plane, self.estimate_dimensions(seen))

    def estimate_dimensions(self, observation: Observation) -> Tensor:
        """Return the dimension at the input, each hidden layer and the logits of `observation`."""
        layers = _subsample_layers(observation)
        values, widths = torch.cat(layers, 1), [layer.shape[1] for layer in layers]
        require_fitted_shape(self, values, self.centre.shape)
        centred = values.to(self.centre.dtype) - self.centre
        pairs = zip(centred.split(widths, 1), self.stored.split(widths, 1), strict=True)
        distances = torch.stack([compute_pairwise_distances(*pair) for pair in pairs], 1)
        return estimate_local_dimension(distances, self.neighbours)


def estimate_local_dimension(distances: Tensor, neighbour_count: int) -> Tensor:
    """Return the maximum-likelihood estimate from the `neighbour_count` smallest `distances`."""
    floor = DUPLICATE_TOLERANCE * distances.detach().mean(-1, keepdim=True) + 1e-12
    others = distances.where(distances > floor, distances.detach().amax(-1, keepdim=True) + floor)
    radii = others.topk(neighbour_count, largest=False).values.log()
    return 1 / ((radii[..., -1:] - radii).mean(-1) + 1 / MAX_DIMENSION)


def _subsample_layers(observation: Observation) -> list[Tensor]:
    tensors = observation.x, *observation.layers, observation.logits
    layers = [flatten_examples(tensor) for tensor in tensors]
    max_width = VALUES_PER_REFERENCE / len(layers)
    # An odd stride avoids sampling the same columns in every row of a feature map.
    return [layer[:, :: math.ceil(layer.shape[1] / max_width) | 1] for layer in layers]
