"""Prefetching in worker processes."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from casemate.errors import CasemateError

PREFETCH_FACTOR = 2
# With fewer tasks, starting the processes costs more than it saves.
MIN_PARALLEL_TASKS = 16

_worker_function: Callable[[Any], Any]


def count_local_cores() -> int:
    """Return the number of cores for this process, dividing them among local torchrun ranks."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def count_idle_cores(device: torch.device) -> int:
    """Return the number of cores that training on `device` leaves idle."""
    return max(0, count_local_cores() - (torch.get_num_threads() if device.type == "cpu" else 1))


def map_parallel[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], max_workers: int
) -> Iterator[Result]:
    """Map `function` over `tasks` on up to `max_workers` cores, while nothing else runs."""
    workers = min(max_workers, count_local_cores())
    is_parallel = workers > 1 and len(tasks) >= MIN_PARALLEL_TASKS
    return prefetch_map(function, tasks, workers if is_parallel else 0)


def prefetch_map[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], workers: int
) -> Iterator[Result]:
    """Map `function` over `tasks` in order in `workers` processes, with a bounded queue.

    The workers are forked, so `function` need not be picklable. Pass and return NumPy arrays:
    tensors use shared memory, which is scarce in containers.
    """
    if not workers or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _init_worker, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(_run_task, task))
            if len(pending) > PREFETCH_FACTOR * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        message = "A data worker process has died, perhaps for lack of memory; lower workers."
        raise CasemateError(message) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # An orphaned worker would keep the lock on the run directory forever.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(task: Any) -> Any:
    return _worker_function(task)
