"""Triplet losses that keep adversarial features closer to their own class than to others."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import normalize

from casemate.attacks.goals import gather_class_logits
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.methods.baselines import PgdAt
from casemate.methods.registration import register_objective_method
from casemate.methods.shared.forward_passes import (
    build_same_class_mask,
    concatenate_batches,
    find_next_allowed,
    get_gathered_indices,
)
from casemate.methods.shared.heads import MaximiseCosineSimilarity, extract_frozen_features
from casemate.methods.shared.session_utils import build_step_problem
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import compute_lp_norms, flatten_examples


@dataclass(frozen=True, kw_only=True)
class _TripletMethod(PgdAt):
    weight: NonNegativeFloat
    margin: Annotated[float, Interval(ge=0, le=2)]

    def _compute_triplet_loss(
        self, session: Session, batch: Batch, positive_distance: Tensor, negative_distance: Tensor
    ) -> Tensor:
        hinge = (positive_distance - negative_distance + self.margin).relu()
        return self.weight * session.mean(hinge, batch)


@register_objective_method(
    "tla",
    paper="Mao et al. 2019",
    cost="steps + 2 passes",
    standing="holds up",
    departs="The positive and the hardest negative come from the noisy copies of the batch. The "
    "authors sample them without noise, the negative from ten further batches.",
)
@dataclass(frozen=True, kw_only=True)
class Tla(_TripletMethod):
    """PGD training with a triplet loss on the angles between features.

    Each adversarial example anchors two triplets: one with a noisy copy of itself, and one with
    another example of its class. The model must end in nn.Linear, whose input is the features.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        weight: Weight of each triplet.
        margin: Triplet margin, in 1 − |cosine|.
        decay: Weight of the mean squared feature, within each triplet.
    """

    weight: NonNegativeFloat = 2.0
    margin: Annotated[float, Interval(ge=0, le=2)] = 0.03
    decay: NonNegativeFloat = 0.001

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        region = build_step_problem(session, batch).region
        noisy = region.render(region.sample(session.random))
        logits, features = session.model.features(concatenate_batches(adversarial, noisy))
        anchors, copies = flatten_examples(features).chunk(2)
        gallery, is_same_class = session.ranks.joined(copies), build_same_class_mask(session, batch)
        distances = 1 - (normalize(anchors) @ normalize(gallery).T).abs()
        to_negative, negatives = distances.masked_fill(is_same_class, torch.inf).min(1)
        indices = get_gathered_indices(session, batch)
        positives = find_next_allowed(is_same_class, indices)
        norms = gallery.square().mean(1)
        shared = anchors.square().mean(1) + norms[negatives]
        squares = 2 * shared + norms[indices] + norms[positives]
        to_self, to_positive = (gather_class_logits(distances, i) for i in (indices, positives))
        return {
            "adversarial": session.cross_entropy(logits[: len(batch)], batch),
            "own": self._compute_triplet_loss(session, batch, to_self, to_negative),
            "classmate": self._compute_triplet_loss(session, batch, to_positive, to_negative),
            "decay": self.weight * self.decay * session.mean(squares, batch),
        }


@register_objective_method(
    "mter",
    paper="Zhong and Deng 2019",
    cost="steps + 2.5 passes",
    standing="baseline",
    departs="The margin is 1.2, as the authors' 0.2 is soon met and leaves little robustness. "
    "Every example is both a source and a target, and the attack has five steps for their fifty.",
)
@dataclass(frozen=True, kw_only=True)
class Mter(_TripletMethod):
    """Train on clean inputs, and keep an attack from moving their features to another class's.

    The attack moves an example's features towards those of a target from another class. The result
    forms a triplet with both, and has no cross-entropy. The model must end in nn.Linear.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        weight: Weight of the triplet. The authors' 1 is 2.25 here, as they scale the cross-entropy
            down.
        margin: Triplet margin, as an L2 distance between unit-norm features.
    """

    steps: PositiveInt = 5
    random_start: bool = False
    weight: NonNegativeFloat = 2.25
    margin: Annotated[float, Interval(ge=0, le=2)] = 1.2

    def perturb(self, session: Session, batch: Batch) -> Batch:
        clean = extract_frozen_features(session, batch, batch_statistics=self.batch_statistics)
        goal = MaximiseCosineSimilarity(_gather_negatives(session, batch, clean))
        return self._attack_batch(session, batch, goal)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits, features = session.model.features(concatenate_batches(batch, adversarial))
        clean, attacked = normalize(flatten_examples(features)).chunk(2)
        to_positive = compute_lp_norms(attacked - clean, 2)
        to_negative = compute_lp_norms(attacked - _gather_negatives(session, batch, clean), 2)
        return {
            "clean": session.cross_entropy(logits[: len(batch)], batch),
            "triplet": self._compute_triplet_loss(session, batch, to_positive, to_negative),
        }


def _gather_negatives(session: Session, batch: Batch, features: Tensor) -> Tensor:
    """Return, for each example of `batch`, the `features` of an example from another class."""
    is_negative = ~build_same_class_mask(session, batch)
    negatives = find_next_allowed(is_negative, get_gathered_indices(session, batch))
    return session.ranks.joined(features)[negatives]
