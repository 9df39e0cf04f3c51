"""The directory that a job writes to: locked while it runs, and resumed only by the same job."""

import json
import math
import shutil
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from casemate.errors import CasemateError
from casemate.runtime.checkpoints import CheckpointStore
from casemate.runtime.files import PARTIAL_SUFFIX, build_write_error, write_text

Identity = dict[str, str | list[float]]
"""What distinguishes a job: hashes, and measured values that are compared with a tolerance."""

# Keys with this prefix describe what a model computes with its weights. Which of them exist
# depends on the model and on the platform, so they are compared only where both sides have them.
FUNCTION_PREFIX = "model: "
RELATIVE_TOLERANCE = 1e-3
IDENTITY_FILE = "identity.json"
# File managers and version control leave these in any directory.
IGNORED_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", f".*{PARTIAL_SUFFIX}")


class OutputConflictError(CasemateError):
    """The output directory is in use, or holds something that the job must not replace."""


@dataclass(frozen=True)
class OutputKind:
    """The files that one verb writes.

    Attributes:
        name: The stem of the hidden lock file and state directory.
        description: The result's name in messages, such as "an audit".
        files: Glob patterns of its results. The first is written last, and marks a finished job.
        is_exclusive: Whether a new job needs a directory without other files.
        lock_file: A lock file that is part of the stored format, and so is not deleted.
    """

    name: str
    description: str
    files: tuple[str, ...]
    is_exclusive: bool = False
    lock_file: str | None = None


@dataclass(frozen=True)
class OutputDirectory:
    """A locked directory, from `open_output_directory`."""

    path: Path
    kind: OutputKind

    @property
    def lock_path(self) -> Path:
        return self.path / (self.kind.lock_file or f".{self.kind.name}.lock")

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.path / f".{self.kind.name}-state")

    @property
    def identity_path(self) -> Path:
        return self.checkpoints.directory / IDENTITY_FILE

    @property
    def title_path(self) -> Path:
        """The file with the last requested title, which `save` may since have overridden."""
        return self.checkpoints.directory / "title.json"

    @property
    def is_finished(self) -> bool:
        return (self.path / self.kind.files[0]).exists()

    @property
    def has_progress(self) -> bool:
        return bool(self.list_results() or self.checkpoints.list_paths())

    def list_results(self) -> list[Path]:
        return [path for pattern in self.kind.files for path in sorted(self.path.glob(pattern))]

    def start_or_resume(self, identity: Identity) -> None:
        """Resume the job with `identity`, or start it if that overwrites no other job."""
        stored = self.read_identity()
        if stored is not None:
            differences = list_differences(stored, identity)
            if not differences:
                return
            if self.is_finished or not all(key.startswith(FUNCTION_PREFIX) for key in differences):
                raise self.build_conflict_error(differences[0])
            warnings.warn(
                f"{self.path} holds an unfinished job with {_describe_difference(differences[0])}; "
                "that progress cannot be reused, so the job starts again.",
                RuntimeWarning,
                stacklevel=2,
            )
            self.delete_progress()
        self.write_identity(identity)

    def read_identity(self) -> Identity | None:
        """Return the identity of the job stored here, or None if there is no progress."""
        if not self.has_progress:
            return None
        if not self.identity_path.is_file():
            name = (self.list_results() or self.checkpoints.list_paths())[0].name
            raise OutputConflictError(
                f"{self.path} already holds {name}, which this job did not write; choose another "
                "output directory, or delete that file."
            )
        try:
            return dict(json.loads(self.identity_path.read_bytes()))
        except (ValueError, TypeError) as error:
            message = f"{self.identity_path} is damaged; choose another output directory."
            raise CasemateError(message) from error

    def write_identity(self, identity: Identity) -> None:
        write_text(self.identity_path, json.dumps(identity, indent=1))

    def delete_progress(self) -> None:
        for path in (*self.checkpoints.list_paths(), *self.list_results()):
            path.unlink()

    def delete_state(self) -> None:
        """Delete the identity and the checkpoints, after which no job replaces the results."""
        shutil.rmtree(self.checkpoints.directory, ignore_errors=True)

    def build_conflict_error(self, key: str) -> OutputConflictError:
        return OutputConflictError(
            f"{self.path} holds {self.kind.description} with {_describe_difference(key)}; "
            "choose another output directory, or delete that one."
        )

    def require_no_other_files(self, allowed: tuple[str, ...] = ()) -> None:
        patterns = (*IGNORED_FILES, self.lock_path.name, self.checkpoints.directory.name, *allowed)
        for path in sorted(self.path.iterdir()) if self.path.is_dir() else ():
            if not any(fnmatchcase(path.name, pattern) for pattern in patterns):
                problem = f"{self.path} is not an empty directory: it holds {path.name!r}"
                raise OutputConflictError(f"{problem}; choose a new or empty output directory.")


@contextmanager
def open_output_directory(path: Path, kind: OutputKind) -> Iterator[OutputDirectory]:
    """Lock `path` for one job of `kind`, and clean up afterwards if the job saved nothing."""
    directory = OutputDirectory(path, kind)
    try:
        created = list(takewhile(lambda parent: not parent.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        # The operating system releases the lock of a process that is killed.
        lock = FileLock(directory.lock_path).acquire(blocking=False)
    except Timeout as error:
        raise OutputConflictError(
            f"Another process is writing {kind.description} to {path}; wait for it, or choose "
            "another output directory."
        ) from error
    except OSError as error:
        raise build_write_error(path, error) from error
    with lock:
        try:
            is_new = not (directory.has_progress and directory.identity_path.exists())
            if kind.is_exclusive and is_new:
                directory.require_no_other_files()
            yield directory
        finally:
            if not directory.has_progress:
                directory.delete_state()
            if not (kind.lock_file and directory.has_progress):
                with suppress(OSError):
                    # filelock never takes a lock on a file that has been unlinked.
                    directory.lock_path.unlink()
                    for parent in created:
                        parent.rmdir()


@contextmanager
def open_job_directory(
    path: Path, kind: OutputKind, identity: Identity
) -> Iterator[OutputDirectory]:
    """Lock `path` for a job of `kind`, and start or resume the job with `identity`."""
    with open_output_directory(path, kind) as directory:
        directory.start_or_resume(identity)
        yield directory


def run_in_free_directory[Value](base: Path, job: Callable[[Path], Value]) -> tuple[Value, Path]:
    """Run `job` in the first of `base`, `base-2`, ... that is free or holds the same job."""
    for number in count(1):
        path = base if number == 1 else base.with_name(f"{base.name}-{number}")
        was_present = path.exists()
        try:
            return job(path), path
        except OutputConflictError:
            if not was_present:
                raise
    raise AssertionError("unreachable")


def list_differences(stored: Mapping[str, Any], current: Identity) -> list[str]:
    """Return the keys at which the identity `current` differs from `stored`."""
    return [
        key
        for key, value in current.items()
        if (key in stored or not key.startswith(FUNCTION_PREFIX))
        and not are_close(stored.get(key), value)
    ]


def _describe_difference(key: str) -> str:
    if key.startswith(FUNCTION_PREFIX):
        return f"a different model (changed: {key.removeprefix(FUNCTION_PREFIX)})"
    return f"different {key}" if key.endswith(("data", "options")) else f"a different {key}"


def are_close(stored: Any, current: str | list[float]) -> bool:
    """Return whether `stored` equals `current`, within a tolerance for lists of floats."""
    if isinstance(current, str) or not isinstance(stored, list) or len(stored) != len(current):
        return bool(stored == current)
    # The median, since a masked class may have an enormous logit.
    scale = RELATIVE_TOLERANCE * statistics.median(map(abs, current or [0.0]))
    return all(
        isinstance(old, float) and math.isclose(old, new, rel_tol=RELATIVE_TOLERANCE, abs_tol=scale)
        for old, new in zip(stored, current, strict=True)
    )
