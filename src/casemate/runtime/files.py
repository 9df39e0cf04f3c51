"""Atomic file writes, and errors for failed writes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from casemate.errors import CasemateError, summarise_error

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block finishes without an error."""
    temporary = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.unlink(missing_ok=True)  # A leftover may be a link to another file.
        try:
            yield temporary
            with temporary.open("r+b") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
            _sync_directory(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Report an `OSError` in the block as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        raise build_write_error(path, error) from error


def find_disk_full_error(error: BaseException | None) -> OSError | None:
    """Return the disk-full error in the exception chain of `error`, if any."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
        error = error.__cause__ or error.__context__
    return None


def build_write_error(path: Path, error: OSError) -> CasemateError:
    """Return the user-facing error for the `error` that occurred while writing `path`."""
    reason = error.strerror or summarise_error(error)
    if find_disk_full_error(error):
        remedy = "free space on it, or choose a directory on another disk"
        return CasemateError(f"Cannot write {path}: the disk is full ({reason}); {remedy}.")
    remedy = "choose a writable directory with free space"
    return CasemateError(f"Cannot write {path} ({reason}); {remedy}.")


def _sync_directory(directory: Path) -> None:
    """Flush `directory`, so that a power loss cannot undo a rename but keep later writes."""
    # Unsupported on Windows and some network file systems; the rename has still succeeded.
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            getattr(os, "fdatasync", os.fsync)(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8."""
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def require_empty_directory(directory: Path) -> None:
    """Raise `CasemateError` unless `directory` is empty or does not exist."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise CasemateError(f"{directory} is not an empty directory; choose a new one.")
