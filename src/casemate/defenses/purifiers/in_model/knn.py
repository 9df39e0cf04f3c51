"""A k-nearest-neighbour classifier stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from casemate.defenses.purifiers.in_model.classifier_stage import ClassifierStage
from casemate.defenses.registration import register_purifier
from casemate.errors import CasemateError
from casemate.models.stages import Transform
from casemate.runtime.constraints import PositiveInt

# The smoother surrogate uses this many times k neighbours.
WIDE_NEIGHBOUR_FACTOR = 4
MIN_SQUARED_DISTANCE = 1e-12


@register_purifier("knn", paper="Cover and Hart 1967", cost="a distance to each stored example")
@dataclass(eq=False, kw_only=True)
class Knn(ClassifierStage):
    """Classify by a vote of the k nearest training examples in L2; it must be the last stage.

    Among classes with equal votes, the one with the nearest example wins.

    Args:
        on: features, which enter the model's last linear layer; or inputs, without the model.
        examples: The maximum number of training examples to store and save with the pipeline.
        k: The number of neighbours that vote.
    """

    k: PositiveInt = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._register_empty_buffers("centre", "references", "squares")
        self._register_empty_buffers("labels", "counts", dtype=torch.long)

    @property
    def feature_count(self) -> int:
        return len(self.centre)

    def fit_features(self, values: Tensor, labels: Tensor, classes: int) -> None:
        if len(values) < self.k:
            raise CasemateError(f"k must be at most the {len(values)} examples, got {self.k}.")
        # Distances use a matrix product, which loses precision far from the origin.
        self.centre: Tensor = values.mean(0)
        self.references: Tensor = values - self.centre
        self.squares: Tensor = self.references.square().sum(1)
        self.labels: Tensor = labels.long()
        self.counts: Tensor = labels.bincount(minlength=classes)

    def predict_vote_fractions(self, values: Tensor) -> Tensor:
        squares = self._compute_squared_distances(values).clamp_min(MIN_SQUARED_DISTANCE)
        voters = self.labels[squares.topk(self.k, largest=False).indices]
        nearest = self._compute_class_minima(squares)
        votes = torch.zeros_like(nearest).scatter_add(1, voters, nearest.new_ones(voters.shape))
        return (votes + 0.5 * nearest.amin(1, keepdim=True) / nearest) / self.k

    def stand_ins(self) -> Sequence[Transform]:
        counts = self.k + 1, WIDE_NEIGHBOUR_FACTOR * self.k
        return [partial(self.compute_soft_scores, neighbour_count=count) for count in counts]

    def compute_soft_scores(self, values: Tensor, neighbour_count: int) -> Tensor:
        """Return log Σ exp(−distance² / T) per class; T is the range of the nearest distances."""
        squares = self._compute_squared_distances(values)
        near = squares.detach().topk(min(neighbour_count, len(self.labels)), largest=False).values
        # Duplicates among the neighbours must not bring the temperature to zero.
        floor = torch.finfo(near.dtype).eps * self.squares.mean() + MIN_SQUARED_DISTANCE
        scaled = squares / (near[:, -1:] - near[:, :1] + floor)
        nearest = self._compute_class_minima(scaled.detach()).where(self.counts > 0, 0)
        terms = (nearest[:, self.labels] - scaled).exp()
        sums = torch.zeros_like(nearest).index_add(1, self.labels, terms)
        # A class's nearest example adds 1, so the floor touches only classes that have none.
        return sums.clamp_min(0.5).log() - nearest

    def _compute_squared_distances(self, values: Tensor) -> Tensor:
        centred = values - self.centre.to(values.dtype)
        norms = centred.square().sum(1, keepdim=True) + self.squares.to(values.dtype)
        return torch.addmm(norms, centred, self.references.to(values.dtype).T, alpha=-2)

    def _compute_class_minima(self, squares: Tensor) -> Tensor:
        minima = squares.new_full((len(squares), len(self.counts)), torch.inf)
        return minima.scatter_reduce(1, self.labels.expand_as(squares), squares, "amin")
