"""Single passes that show whether a surrogate runs, and whether it differs from another."""

from typing import NamedTuple

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.execution.fast_path import compute_variance_gradient
from casemate.models.inspection.consistency import are_scores_equal
from casemate.models.stages import list_stages
from casemate.models.surrogate.fast_copy import choose_chunk_size
from casemate.models.surrogate.trace import ForwardTrace
from casemate.runtime.device import copy_to_host
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import compute_dot_products, flatten_examples, normalise_examples, spread

MIN_DUPLICATE_COSINE = 0.999
BISECTION_STEPS = 6


class SurrogateProbe(NamedTuple):
    """The result of one forward and backward pass through `classifier`, on the CPU."""

    classifier: Classifier
    logits: Tensor
    gradient: Tensor
    trace: ForwardTrace | None


def run_probe(
    classifier: Classifier, sample: Batch, reraise: bool = False
) -> SurrogateProbe | None:
    """Differentiate `classifier` on `sample` in full precision; None if the model fails."""
    x = sample.x.detach().requires_grad_()
    try:
        with torch.enable_grad(), fork_global_rng(0, classifier.device):
            logits, bpda = classifier.run_surrogate(sample.with_inputs(x), exact=True)
            gradient = compute_variance_gradient(logits, x)
    except Exception:  # User code may raise any exception.
        if reraise:
            raise
        return None
    classifier.passes.backward += len(sample) * logits.requires_grad
    logits, gradient = copy_to_host(logits.detach(), gradient)
    if bpda is None:
        return SurrogateProbe(classifier, logits, gradient, None)
    size = choose_chunk_size(classifier, sample, bpda.memory.byte_count)
    if classifier.chunk_size and size < classifier.chunk_size:
        classifier = classifier.replace_chunk_size(size)
    return SurrogateProbe(classifier, logits, gradient, bpda.trace)


def is_duplicate(
    probe: SurrogateProbe, other: SurrogateProbe, min_cosine: float = MIN_DUPLICATE_COSINE
) -> bool:
    """Return whether `probe` and `other` have gradients within `min_cosine` on every example."""
    first = normalise_examples(flatten_examples(probe.gradient).float(), 2)
    second = normalise_examples(flatten_examples(other.gradient).float(), 2)
    is_parallel = compute_dot_products(first, second) >= min_cosine
    return bool((is_parallel | ~(first.any(1) | second.any(1))).all())


def is_stochastic(classifier: Classifier, sample: Batch, call_count: int = 4) -> bool:
    """Return whether the deployed scores of `sample` vary over `call_count` calls."""
    # A vote may give the same answer on every example of the sample.
    if any(stage.stochastic for stage in list_stages(classifier.deployed)):
        return True
    scores = torch.stack([classifier.scores(sample) for _ in range(call_count)]).nan_to_num().cpu()
    # A blend of two rows of a table may not be a valid row.
    can_blend = isinstance(sample.inputs, Tensor) and sample.table is None
    if can_blend and _are_hard_labels(scores.flatten(0, 1)):
        # Noise changes a hard label only near a decision boundary.
        sample = _find_boundary(classifier, sample, scores[0].argmax(1).to(sample.device))
        scores = torch.stack([classifier.scores(sample) for _ in range(call_count)]).nan_to_num()
    return not are_scores_equal(scores, scores[0])


def _are_hard_labels(scores: Tensor) -> bool:
    """Return whether all rows are permutations of the same scores, as one-hot rows are."""
    ordered = scores.sort(1).values
    return bool((ordered == ordered[0]).all())


def _find_boundary(classifier: Classifier, sample: Batch, decisions: Tensor) -> Batch:
    """Blend each example with one of another class, by bisection, up to the decision boundary."""
    partners = sample.x[(decisions[:, None] != decisions).int().argmax(1)]
    weights = torch.full_like(decisions, 0.5, dtype=sample.x.dtype)
    for step in range(2, BISECTION_STEPS + 2):
        blends = sample.with_inputs(sample.x.lerp(partners, spread(weights, sample.x)))
        is_unchanged = classifier.scores(blends).argmax(1) == decisions
        weights = weights + (2 * is_unchanged - 1) / 2**step
    return blends
