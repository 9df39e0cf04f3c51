"""Loss terms that several method families share."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from casemate.data.batch import Batch
from casemate.engine import Losses, Session


def compute_soft_cross_entropy(
    session: Session, logits: Tensor, labels: Tensor, batch: Batch
) -> Tensor:
    """Compute the class-weighted mean cross-entropy of `logits` against soft `labels`."""
    return session.mean(cross_entropy(logits, labels, reduction="none"), batch)


def compute_paired_losses(session: Session, logits: Tensor, batch: Batch, weight: float) -> Losses:
    """Compute `weight` times the cross-entropy of each half of `logits`: clean, adversarial."""
    halves = zip(("clean", "adversarial"), logits.chunk(2), strict=True)
    return {name: weight * session.cross_entropy(half, batch) for name, half in halves}


def compute_scatter_matrix(features: Tensor) -> Tensor:
    """Compute the unnormalised covariance matrix of the rows of `features`."""
    centred = features - features.mean(0)
    return centred.T @ centred
