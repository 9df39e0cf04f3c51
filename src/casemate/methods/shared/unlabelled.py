"""Batches that mix labelled examples with those of the unlabelled pool."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from annotated_types import Interval
from torch import Tensor

from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.engine.method import PoolUse
from casemate.errors import CasemateError
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.session_utils import predict_classes


@dataclass(frozen=True, kw_only=True)
class SemiSupervised(Method):
    """A method whose batches end with pseudo-labelled examples from the unlabelled pool.

    Pool examples replace labelled ones, so the number of steps per epoch is unchanged.

    Args:
        share: Fraction of each batch that comes from the unlabelled data.
    """

    pool_use: ClassVar[PoolUse] = "needed"

    share: Annotated[float, Interval(ge=0.01, le=0.99)] = 0.5

    def prepare(self, session: Session) -> None:
        min_size = min(session.recipe.batch_size, len(session.train) // session.ranks.size)
        if session.pool is not None and min_size < 2:
            raise CasemateError(
                f"The method {self.name} mixes labelled and unlabelled examples in each batch; use "
                "a batch_size of at least 2, and at least 2 labelled examples per process."
            )

    def feed(self, session: Session, batch: Batch) -> Batch:
        return session.augmented(self.mix_unlabelled(session, batch))

    def mix_unlabelled(self, session: Session, batch: Batch) -> Batch:
        if session.pool is None:
            return batch
        labelled = batch.select(self.get_batch_slices(session, batch)[0])
        unlabelled = sample_unlabelled(session, len(batch) - len(labelled), "method")
        targets = self.get_pseudo_labels(session, unlabelled)
        return concatenate_batches(labelled, replace(unlabelled, targets=targets))

    def get_pseudo_labels(self, session: Session, unlabelled: Batch) -> Tensor:
        """Return the targets for the `unlabelled` examples."""
        return predict_classes(session.model, unlabelled)

    def get_batch_slices(self, session: Session, batch: Batch) -> tuple[slice, slice]:
        """Return the slices of `batch` that hold its labelled and its unlabelled examples."""
        size = len(batch)
        pool_count = 0 if session.pool is None else min(max(round(self.share * size), 1), size - 1)
        return slice(size - pool_count), slice(size - pool_count, size)


def sample_unlabelled(session: Session, count: int, purpose: str) -> Batch:
    """Sample `count` pool examples, seeded by `purpose` and indexed after the training set."""
    assert session.pool is not None
    # Sample on the CPU, because the indices may be used to read files.
    indices = session.stream("pool", purpose, device="cpu").integers(len(session.pool), (count,))
    batch = replace(session.pool.take(indices), index=indices + len(session.train))
    return batch.to(session.device)


def sample_for_addon(session: Session, count: int, purpose: str) -> Batch | None:
    """Sample `count` augmented pool examples; None if there is no pool or the method uses it."""
    if session.pool is None or session.method.pool_use != "none":
        return None
    return session.augmented(sample_unlabelled(session, count, purpose))
