"""Hashes that identify an audit, attack or certification, so that only the same job resumes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from casemate.data.examples import Examples
from casemate.models.inspection.identity import identify_model
from casemate.runs.record import RECORD_FILE
from casemate.runtime.hashing import hash_value
from casemate.runtime.output_directory import FUNCTION_PREFIX, Identity
from casemate.runtime.ranks import Ranks
from casemate.version import __version__
from casemate.workflows.inputs.attack_context import AttackContext

AUDITS_DIRECTORY = "audits"


def identify_job(context: AttackContext, options: Any) -> Identity:
    """Hash the model, data and threat of `context`, and the `options` that affect the result."""
    return {
        "Casemate version": __version__,
        "data": hash_examples(context.examples),
        "threat": hash_value(context.threat),
        "options": hash_value(options),
    } | identify_model(context.model, context.sample)


def hash_examples(examples: Examples) -> str:
    """Hash the inputs, targets and lengths of `examples`."""
    # Fingerprints cover a table's encoded cells, and an estimator also sees the others.
    table = None if examples.table is None else examples.table.compute_digest()
    return hash_value([examples.compute_fingerprints(), examples.targets, examples.lengths, table])


def require_same_job(ranks: Ranks, identity: Identity, extra: Mapping[str, Any]) -> None:
    """Raise if `identity` or `extra` differs across `ranks`. Model attributes (a rank) may."""
    shared = {key: value for key, value in identity.items() if not key.startswith(FUNCTION_PREFIX)}
    ranks.require_equal_values(shared | dict(extra))


def get_job_directory(parent: Path, label: str, examples: Examples, *settings: Any) -> Path:
    """Return a directory under `parent` that is unique to `label`, `examples` and `settings`."""
    parts = [hash_examples(examples), settings, __version__, _get_copy_id(parent)]
    return parent / AUDITS_DIRECTORY / f"{label}-{hash_value(parts)[:8]}"


def _get_copy_id(run_directory: Path) -> tuple[int, int] | None:
    """Return an id that changes when the run is copied, so results in archives are not trusted."""
    try:
        status = (run_directory / RECORD_FILE).stat()
    except OSError:  # Only the first process is sure to have the directory.
        return None
    return status.st_ino, status.st_ctime_ns
