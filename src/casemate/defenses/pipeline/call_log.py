"""Records which pipelines run, as a model given as a function may call one indirectly."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_thread_state = threading.local()


@contextmanager
def record_pipeline_calls() -> Iterator[set[Any]]:
    """Yield the set of pipelines that this thread calls within the context."""
    outer_calls = getattr(_thread_state, "calls", None)
    _thread_state.calls = set()
    try:
        yield _thread_state.calls
    finally:
        _thread_state.calls = outer_calls


def log_pipeline_call(pipeline: Any) -> None:
    """Add `pipeline` to the innermost active `record_pipeline_calls`, if there is one."""
    if (calls := getattr(_thread_state, "calls", None)) is not None:
        calls.add(pipeline)
