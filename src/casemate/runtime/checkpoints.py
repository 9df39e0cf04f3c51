"""Job checkpoints, stored as safetensors files that are replaced atomically."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from casemate.errors import CasemateError, summarise_error
from casemate.runtime.files import write_atomically

METADATA_KEY = "casemate"
SUFFIX = ".safetensors"


@dataclass(frozen=True)
class CheckpointStore:
    """Named checkpoints in `directory`, each with tensors and JSON-serialisable metadata."""

    directory: Path

    def get_path(self, name: str) -> Path:
        return self.directory / f"{name}{SUFFIX}"

    def contains(self, name: str) -> bool:
        return self.get_path(name).exists()

    def list_paths(self) -> list[Path]:
        return list(self.directory.glob(f"*{SUFFIX}"))

    def save(self, name: str, tensors: Mapping[str, Tensor], metadata: Any = None) -> None:
        header = None if metadata is None else {METADATA_KEY: json.dumps(metadata)}
        with write_atomically(self.get_path(name)) as temporary_path:
            temporary_path.write_bytes(safetensors.torch.save(dict(tensors), header))

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[dict[str, Tensor], Any]]:
        """Yield the tensors and the metadata. An error in the block reports the file as damaged."""
        path = self.get_path(name)
        try:
            # Read into memory, because Windows cannot replace a memory-mapped file.
            tensors = safetensors.torch.load(path.read_bytes())
            with safetensors.safe_open(path, "pt") as file:
                metadata = json.loads((file.metadata() or {}).get(METADATA_KEY, "null"))
            yield tensors, metadata
        except Exception as error:  # Corrupt content can cause any exception.
            problem = f"{path} is damaged ({summarise_error(error)[:100]})"
            raise CasemateError(f"{problem}; delete it to redo that work.") from error
