"""Training on a weighted subset whose gradient approximates that of the full dataset."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.methods.baselines import PgdAt
from casemate.methods.registration import register_efficient_method
from casemate.methods.shared.session_utils import compute_frozen_logits
from casemate.runtime.constraints import PositiveInt, UnitFloat

# Selection time is cubic in the group count, so large datasets use larger groups.
MAX_GROUPS = 1024


@register_efficient_method(
    "coreset",
    paper="Dolatabadi et al. 2022",
    cost="share × (steps + 1) passes",
    standing="baseline",
    departs="Groups are chosen by a one-step attack, and batches mix them.",
)
@dataclass(frozen=True, kw_only=True)
class Coreset(PgdAt):
    """PGD training on the groups of examples whose gradients best approximate the full gradient.

    It trades some accuracy for time. Gradients are taken at the logits of attacked inputs.

    Args:
        steps: Number of attack steps.
        step_size: Step size, as a fraction of epsilon; by default 2.5 / steps.
        random_start: Start from a random point in the threat instead of the clean input.
        batch_statistics: Use batch statistics in batch norm during the attack.
        share: Fraction of the groups to keep.
        start: Fraction of the run that trains on all the data.
        every: Fraction of the run after which the groups are chosen again.
        group_size: Number of examples that are selected together.
        choosing_steps: Number of attack steps used for selection.
    """

    share: Annotated[float, Interval(ge=0.001, le=1)] = 0.5
    start: UnitFloat = 0.3
    every: UnitFloat = 0.2
    group_size: PositiveInt = 20
    choosing_steps: PositiveInt = 1

    def prepare(self, session: Session) -> None:
        session.state["coreset.weights"] = torch.ones(len(session.train), device=session.device)
        session.state["coreset.due"] = torch.tensor(self.start, device=session.device)

    def before_epoch(self, session: Session) -> None:
        epochs = session.recipe.epochs
        progress = session.epoch / epochs if epochs else session.progress
        # The tolerance covers float32 rounding, in which 0.3 exceeds 3 / 10.
        if progress + 1e-6 >= session.state["coreset.due"]:
            session.state["coreset.weights"] = self._select_coreset(session)
            session.state["coreset.due"].fill_(progress + self.every)

    def rows(self, session: Session) -> Tensor:
        return session.state["coreset.weights"].nonzero().squeeze(1).cpu()

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        weights = session.state["coreset.weights"][batch.index]
        losses = cross_entropy(session.model.logits(adversarial), batch.targets, reduction="none")
        mean_weight = session.ranks.joined(weights).mean()
        return {"adversarial": session.mean(losses * weights / mean_weight, batch)}

    def _select_coreset(self, session: Session) -> Tensor:
        """Return a weight for every example. Each process selects from its own shard."""
        shard = session.ranks.share(session.random.permutation(len(session.train)).cpu())
        count = min(math.ceil(len(shard) / self.group_size), MAX_GROUPS)
        session.threat = session.full_threat
        chunks = shard.split(max(1, session.recipe.batch_size // session.ranks.size))
        groups = shard.tensor_split(count)
        gradients = (self._compute_logit_gradients(session, chunk) for chunk in chunks)
        means = torch.stack(list(iterate_group_means(gradients, map(len, groups))))
        counts = solve_facility_location(means.cpu(), math.ceil(self.share * count))
        weights = torch.zeros(len(session.train))
        for group, weight in zip(groups, counts.tolist(), strict=True):
            weights[group] = weight * session.ranks.size
        weights = weights.to(session.device)
        session.ranks.average([weights])
        return weights

    def _compute_logit_gradients(self, session: Session, indices: Tensor) -> Tensor:
        batch = session.train.take(indices).to(session.device)
        adversarial = session.attack(batch, build_multi_step_attack(self.choosing_steps))
        logits = compute_frozen_logits(session.model, adversarial)
        gradients = logits.softmax(1) - one_hot(batch.targets, logits.shape[1])
        return gradients * session.get_example_weights(batch)[:, None]


def iterate_group_means(chunks: Iterator[Tensor], sizes: Iterable[int]) -> Iterator[Tensor]:
    """Yield means of consecutive row groups of `sizes`, streaming `chunks` to bound memory."""
    buffer = next(chunks)
    for size in sizes:
        while len(buffer) < size:
            buffer = torch.cat([buffer, next(chunks)])
        yield buffer[:size].mean(0)
        buffer = buffer[size:]


def solve_facility_location(points: Tensor, count: int) -> Tensor:
    """Select `count` of `points` greedily, and return how many points are nearest to each."""
    distances = torch.cdist(points, points).square().nan_to_num()
    nearest = distances.max().expand(len(points))
    is_chosen = torch.zeros(len(points), dtype=torch.bool)
    for _ in range(count):
        best = distances.minimum(nearest).sum(1).masked_fill(is_chosen, torch.inf).argmin()
        is_chosen[best], nearest = True, nearest.minimum(distances[best])
    # A selected point is assigned to itself, even on a tie.
    distances.fill_diagonal_(-1)[~is_chosen] = torch.inf
    return distances.argmin(0).bincount(minlength=len(points))
