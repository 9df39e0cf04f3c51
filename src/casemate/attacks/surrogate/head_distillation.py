"""A differentiable head for a non-differentiable one: nearest neighbours, trees or NumPy."""

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.heads import DistilledHead
from casemate.runtime.randomness import Randomness, fork_global_rng
from casemate.runtime.rows import spread

QUERIES_PER_EXAMPLE = 32
MAX_QUERIES = 4096
HIDDEN_WIDTH = 128
TRAINING_STEPS = 300
TRAINING_BATCH_SIZE = 256
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1


class _DistilledNetwork(nn.Module):
    """A linear map with a small smooth correction, on standardised features."""

    def __init__(self, features: Tensor, class_count: int) -> None:
        super().__init__()
        self.mean, self.std = features.mean(0), features.std(0).mean().clamp_min(1e-12)
        self.scale = features.shape[1] ** -0.25
        self.linear = nn.Linear(features.shape[1], class_count)
        self.correction = nn.Sequential(
            nn.Linear(features.shape[1], HIDDEN_WIDTH),
            nn.SiLU(),
            nn.Linear(HIDDEN_WIDTH, class_count),
        )

    def forward(self, features: Tensor) -> Tensor:
        standardised = (features - self.mean) * (self.scale / self.std)
        return self.linear(standardised) + self.correction(standardised)


def distil_head(source: Classifier, examples: Batch, seed: int = 0) -> Classifier | None:
    """Return `source` with a head fitted to its decisions, or None if those are constant.

    The queries are blends of pairs of `examples`, which cross the boundaries between them.
    """
    random = Randomness(seed, source.device)
    query_count = min(MAX_QUERIES, QUERIES_PER_EXAMPLE * len(examples))
    first, second = random.integers(len(examples), (2, query_count))
    weights = random.uniform(examples.x.new_empty(query_count), 0, 0.6)

    def query_blends(indices: slice) -> list[Tensor]:
        batch = examples.select(first[indices])
        blend = batch.x.lerp(examples.x[second[indices]], spread(weights[indices], batch.x))
        return _compute_features_and_decisions(source, batch.with_inputs(blend))

    with fork_global_rng(seed, source.device):
        try:
            features, decisions = source.map_chunks(query_count, query_blends)
        except LookupError:
            return None
        if len(decisions.unique()) < 2:
            return None
        network = _fit_head(features, decisions, source.class_count, random)
    return source.replace_surrogate(head=DistilledHead(network, features.shape[1]))


@torch.no_grad()
def _compute_features_and_decisions(source: Classifier, batch: Batch) -> list[Tensor]:
    # Any head turns tracing on; this one reads no features.
    traced = source.replace_surrogate(head=DistilledHead(nn.Identity(), 0))
    logits, bridge = traced.run_surrogate(batch)
    if bridge is None or bridge.trace.features is None:
        raise LookupError("This pass computed no features.")
    return [bridge.trace.features.float().nan_to_num(0.0, 0.0, 0.0), logits.argmax(1)]


@torch.enable_grad()
def _fit_head(
    features: Tensor, decisions: Tensor, class_count: int, random: Randomness
) -> nn.Module:
    network = _DistilledNetwork(features, class_count).to(features.device)
    optimiser = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, TRAINING_STEPS)
    for indices in random.integers(len(features), (TRAINING_STEPS, TRAINING_BATCH_SIZE)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(features[indices]), decisions[indices]).backward()
        optimiser.step()
        schedule.step()
    return network.requires_grad_(False)
