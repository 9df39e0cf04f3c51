"""Splitting a step's batch between processes, and into micro-batches for gradient accumulation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.engine.batch_slice import BatchSlice, SliceRandomness
from casemate.engine.session import AccumulatedObjective, Losses, MicroBatch, Session
from casemate.runtime.rows import find_true_indices

# Batch norm needs at least two examples.
MIN_MICRO_BATCH_SIZE = 2


def run_partitioned_step(
    session: Session, batch: Batch, batch_size: int, step: Callable[[Batch], None]
) -> None:
    """Run `step` on `batch`, which is this process's shard of `batch_size` examples."""
    ranks, random = session.ranks, session.random
    shard = BatchSlice(0, batch_size, batch_size).split(ranks.size)[ranks.rank]
    count = min(session.recipe.accumulate, batch_size // ranks.size // MIN_MICRO_BATCH_SIZE)
    ranks.weight = ranks.size * shard.count / batch_size
    try:
        if ranks.size > 1:
            session.batch_slice = shard
            session.random = session.stream("private", "step")
        if count > 1:
            _accumulate_gradients(session, batch, shard, count, step)
        else:
            step(batch)
    finally:
        session.batch_slice, session.random, ranks.weight = None, random, 1.0


def sync_example_state(session: Session, batch_indices: Sequence[Tensor]) -> None:
    """Broadcast each example's state from the process that last had it in `batch_indices`."""
    ranks = session.ranks
    if ranks.size == 1:
        return
    last_rank = torch.full((len(session.train),), -1)
    for indices in batch_indices:
        for rank, shard in enumerate(indices.tensor_split(ranks.size)):
            last_rank[shard] = rank
    session.publish(find_true_indices(last_rank == ranks.rank))


def _accumulate_gradients(
    session: Session, batch: Batch, shard: BatchSlice, count: int, step: Callable[[Batch], None]
) -> None:
    """Run `step` on `count` micro-batches, then apply each update once to the summed losses."""
    seed, micro_batches = session.derive_step_seed("private", "step"), []
    for batch_slice in shard.split(count):
        random = SliceRandomness(seed, session.device, batch_slice)
        micro_batches.append(MicroBatch(batch_slice, random, dict(session.step_cache)))
        start = batch_slice.start - shard.start
        with _enter_micro_batch(session, micro_batches[-1]):
            step(batch.select(slice(start, start + batch_slice.count)))
    if len({tuple(name for _, name in micro.updates) for micro in micro_batches}) > 1:
        raise session.build_accumulation_error("makes updates that depend on the examples")

    def compute_losses(micro: MicroBatch, update_index: int) -> Losses:
        with _enter_micro_batch(session, micro):
            losses = micro.updates[update_index][0]()
        weight = micro.batch_slice.count / shard.count
        return {name: loss * weight for name, loss in losses.items()}

    for index, (_, optimiser) in enumerate(micro_batches[0].updates):
        objective = AccumulatedObjective([partial(compute_losses, m, index) for m in micro_batches])
        try:
            session.update(objective, optimiser=optimiser)
        except KeyError as error:
            if not any(key in micro_batches[0].step_cache for key in error.args):
                raise
            raise session.build_accumulation_error("reads the batch after its update") from error


@contextmanager
def _enter_micro_batch(session: Session, micro: MicroBatch) -> Iterator[None]:
    previous = session.batch_slice, session.random, session.step_cache
    session.batch_slice, session.random = micro.batch_slice, micro.random
    session.step_cache, session.micro_batch = micro.step_cache, micro
    # A collective operation would have to span the micro-batches as well as the processes.
    error = session.build_accumulation_error("needs the whole batch at once")
    session.ranks.collective_error = str(error)
    try:
        yield
    finally:
        session.batch_slice, session.random, session.step_cache = previous
        session.micro_batch = session.ranks.collective_error = None
