"""A cascade of linear classifiers on the statistics of convolutional maps."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from casemate.data.batch import Batch
from casemate.defenses.batching import collect_outputs
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.features import extract_feature_maps
from casemate.defenses.detectors.fitting import (
    apply_hyperplane,
    build_training_attack,
    fit_hyperplane,
)
from casemate.defenses.pca import PrincipalComponents
from casemate.defenses.registration import register_image_detector
from casemate.defenses.tensor_ops import get_cached_tensor, sort_ascending
from casemate.errors import CasemateError
from casemate.models.observation import Observation
from casemate.models.stages import Fitting, attach_surrogate_gradient
from casemate.runtime.constraints import PositiveInt

QUANTILES = (0, 0.25, 0.5, 0.75, 1)
# A quartile's gradient is spread over the ranks within this fraction of its rank.
QUARTILE_HALF_WIDTH = 0.125
PCA_EXAMPLES, PCA_POSITIONS = 128, 2**14
MIN_UNDECIDED = 32


@register_image_detector("conv-stats", paper="Li and Li 2017", cost="a sort of each channel")
@dataclass(eq=False, kw_only=True)
class ConvStats(Detector):
    """A cascade of linear SVMs on each convolution's principal components, extremes and quartiles.

    Any cascade stage can accept an input as clean, so the score is the minimum over stages.

    Args:
        layers: The maximum number of stages, one for each of the first feature maps.
        recall: The fraction of adversarial training examples that each stage flags.
        attack: The id of the training attack.
        examples: The maximum number of training examples to attack.
    """

    needs_fitting = True
    layers: PositiveInt = 3
    recall: Annotated[float, Interval(ge=0.5, le=1)] = 0.97
    attack: str = "pgd"
    examples: PositiveInt = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        build_training_attack(self.attack)
        # Each buffer has one row per cascade stage, padded to the widest.
        self._register_empty_buffers("centres", "axes", "planes")

    def fit(self, fitting: Fitting) -> None:
        def observe_batch(batch: Batch) -> Observation:
            return fitting.observe(batch.x, batch.lengths)

        def extract_statistics(batch: Batch) -> list[Tensor]:
            attacked = fitting.attacked(batch, build_training_attack(self.attack))
            clean = self.compute_statistics(observe_batch(batch))
            return clean + self.compute_statistics(observe_batch(attacked))

        batches = fitting.batches(PCA_EXAMPLES)
        maps = collect_outputs(self, batches, lambda b: self._get_feature_maps(observe_batch(b)))
        vectors = [feature_map.mT.flatten(0, 1) for feature_map in maps]
        vectors = [v[torch.randperm(len(v))[:PCA_POSITIONS]] for v in vectors]
        self.centres: Tensor = _pad_rows([v.mean(0) for v in vectors])
        self.axes: Tensor = _pad_rows([_compute_full_basis(v - v.mean(0)) for v in vectors])

        stats = collect_outputs(self, fitting.batches(self.examples), extract_statistics)
        is_undecided, planes = torch.ones_like(stats[0][:, 0], dtype=torch.bool), []
        for clean, attacked in zip(stats[: len(maps)], stats[len(maps) :], strict=True):
            hard = clean[is_undecided] if is_undecided.sum() >= MIN_UNDECIDED else clean
            plane = fit_hyperplane(hard, attacked, "hinge")
            plane[-1] -= apply_hyperplane(plane, attacked).quantile(1 - self.recall)
            is_undecided &= apply_hyperplane(plane, clean) > 0
            planes.append(plane)
        self.planes: Tensor = _pad_rows(planes)

    def score(self, seen: Observation) -> Tensor:
        stages = zip(self.planes, self.compute_statistics(seen), strict=True)
        scores = [apply_hyperplane(plane[: rows.shape[1] + 1], rows) for plane, rows in stages]
        return torch.stack(scores).amin(0)

    def compute_statistics(self, observation: Observation) -> list[Tensor]:
        """Return six statistics per channel of `observation`, for each cascade stage."""
        stats, maps = [], self._get_feature_maps(observation)
        for values, centre, axes in zip(maps, self.centres, self.axes, strict=True):
            values, channels = values.to(axes.dtype), values.shape[1]
            basis = axes[: channels**2].view(channels, channels)
            magnitudes = (basis @ (values - centre[:channels, None])).abs().mean(2)
            stats.append(torch.cat([magnitudes, compute_quartiles(values).flatten(1)], 1))
        return stats

    def _get_feature_maps(self, observation: Observation) -> list[Tensor]:
        if maps := extract_feature_maps(observation)[: self.layers]:
            return maps
        raise CasemateError("conv-stats needs a convolutional classifier; choose another detector.")


def compute_quartiles(values: Tensor) -> Tensor:
    """Return the extremes and quartiles of `values` along the last dimension."""
    ordered, count = sort_ascending(values), values.shape[-1]
    exact = ordered @ get_cached_tensor(ordered, _build_rank_weights, count, 0.0)
    if not ordered.requires_grad:
        return exact
    weights = get_cached_tensor(ordered, _build_rank_weights, count, QUARTILE_HALF_WIDTH)
    return attach_surrogate_gradient(exact, ordered @ weights)


def _build_rank_weights(count: int, half_width: float) -> np.ndarray:
    """Build a triangular kernel around each quantile's rank. The narrowest interpolates."""
    widths = np.array([max(1, half_width * count) if 0 < q < 1 else 1 for q in QUANTILES])
    gaps = np.abs(np.arange(count)[:, None] - np.array(QUANTILES) * (count - 1))
    weights = np.maximum(0, 1 - gaps / widths)
    return weights / weights.sum(0)


def _compute_full_basis(centred: Tensor) -> Tensor:
    """Return one principal axis per channel, flattened, even if there are fewer vectors."""
    return PrincipalComponents(centred.T @ centred).compute_axes(centred.shape[1]).flatten()


def _pad_rows(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)
