"""Batching of several queries for each example, in bounded memory."""

from collections.abc import Iterator

from casemate.attacks.problem import Problem

# Larger batches overflow a CPU's cache and are slower; a GPU needs them for full utilisation.
MAX_BATCH_SIZES = {"cpu": 256}
DEFAULT_MAX_BATCH_SIZE = 4096
ELEMENTS_PER_ROW = 8192


def iterate_query_batches(problem: Problem, query_count: int) -> Iterator[tuple[slice, Problem]]:
    """Yield slices of `range(query_count)`, each with `problem` repeated once for each query.

    The rows of a batch are in the order of a tensor of shape (queries, examples, ...).
    """
    origin = problem.region.origin
    max_rows = MAX_BATCH_SIZES.get(origin.device.type, DEFAULT_MAX_BATCH_SIZE)
    max_rows = min(max_rows, max_rows * ELEMENTS_PER_ROW // origin.shape[1:].numel())
    size = max(1, min(query_count, max_rows // max(len(problem), 1)))
    repeated = problem.repeat(size)
    for start in range(0, query_count, size):
        count = min(size, query_count - start)
        batch = repeated if count == size else repeated.select(slice(0, count * len(problem)))
        yield slice(start, start + count), batch
