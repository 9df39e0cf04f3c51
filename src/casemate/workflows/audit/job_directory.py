"""Claims an audit's output directory on behalf of all processes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from casemate.runtime.output_directory import (
    Identity,
    OutputDirectory,
    OutputKind,
    open_job_directory,
)
from casemate.runtime.ranks import Ranks
from casemate.workflows.inputs.job_identity import require_same_job


@contextmanager
def open_audit_directory(
    out: str | PathLike[str] | None,
    kind: OutputKind,
    ranks: Ranks,
    compute_identity: Callable[[], Identity],
    **shared_options: Any,
) -> Iterator[OutputDirectory | None]:
    """Lock the directory `out`, if any, in the main process for a job of this `kind`.

    All `ranks` must have the same `shared_options` and the same result of `compute_identity`.
    """
    identity = compute_identity() if out is not None or ranks.size > 1 else {}
    require_same_job(ranks, identity, shared_options | {"use of `out`": out is not None})
    if out is None:
        yield None
        return
    claim = open_job_directory(Path(out).expanduser(), kind, identity)
    with ExitStack() as stack:
        yield ranks.run_on_main(lambda: stack.enter_context(claim))
