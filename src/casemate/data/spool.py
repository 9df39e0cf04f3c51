"""A byte buffer that spills from memory to a temporary file when it grows large."""

import shutil
import tempfile

import numpy as np

from casemate.errors import CasemateError

IN_MEMORY_BYTES = 2**29
MAX_FREE_DISK_FRACTION = 0.5


def _get_disk_capacity() -> float:
    return shutil.disk_usage(tempfile.gettempdir()).free * MAX_FREE_DISK_FRACTION


def require_disk_space(size: int, source: object, capacity: float | None = None) -> None:
    """Raise `CasemateError` if `size` bytes of `source` fit neither in memory nor on disk."""
    if size > IN_MEMORY_BYTES and size > (_get_disk_capacity() if capacity is None else capacity):
        raise CasemateError(
            f"{source} needs {size / 1e9:.3g} GB or more, over half of the free space in "
            f"{tempfile.gettempdir()}; give less of it, or set TMPDIR to a larger disk."
        )


class Spool:
    """An append-only byte buffer that moves to a temporary file above `IN_MEMORY_BYTES`."""

    def __init__(self) -> None:
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self.size, self.capacity = 0, _get_disk_capacity()

    def append(self, content: bytes) -> None:
        self.size += len(content)
        require_disk_space(self.size, "The data", self.capacity)
        self.file.write(content)

    def to_array(self) -> np.ndarray:
        """Close the buffer, and return its bytes in memory or memory-mapped."""
        with self.file as file:
            file.seek(0)
            if self.size > IN_MEMORY_BYTES:
                return np.memmap(file, mode="r")
            return np.frombuffer(file.read(), np.uint8)
