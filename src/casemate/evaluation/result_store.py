"""Collects the results of an audit's groups, and checkpoints them for resuming."""

import operator
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from casemate.data.batch import Batch, Inputs
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.evaluation.result import AttackStageStats
from casemate.models.classifier import PassCounter
from casemate.runtime.files import build_write_error, write_atomically
from casemate.runtime.output_directory import OutputDirectory

MAX_BYTES_IN_MEMORY = 2**28

Columns = dict[str, Any]
"""Results by name, with one row per example: CPU tensors, or lists of JSON values."""


@dataclass
class AuditCost:
    """Wall-clock time, and forward and backward passes of single examples."""

    seconds: float = 0.0
    forward: int = 0
    backward: int = 0

    @classmethod
    def from_counters(cls, passes: PassCounter) -> "AuditCost":
        """Read the clock and `passes`. The difference of two readings is a cost."""
        return cls(time.perf_counter(), passes.forward, passes.backward)

    def __add__(self, other: "AuditCost") -> "AuditCost":
        return AuditCost(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "AuditCost") -> "AuditCost":
        return AuditCost(*map(operator.sub, astuple(self), astuple(other)))


@dataclass(frozen=True)
class GroupResult:
    """The result of attacking one group of examples, for any task.

    Attributes:
        is_complete: False if the time budget ran out.
        files: Contents by file name, which the main process writes to the output directory.
    """

    columns: Columns
    diagnostics: Diagnostics
    stages: list[AttackStageStats] = field(default_factory=list)
    is_complete: bool = True
    cost: AuditCost = field(default_factory=AuditCost)
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def adversarial(self) -> Inputs:
        return self.columns["adversarial"]

    def split(self, sizes: list[int]) -> list["GroupResult"]:
        """Split the rows into groups of `sizes`. The first keeps the counts, cost and files."""
        parts = [
            {name: column[start:stop] for name, column in self.columns.items()}
            for start, stop in pairwise(accumulate(sizes, initial=0))
        ]
        others = (
            GroupResult(part, Diagnostics(), is_complete=self.is_complete) for part in parts[1:]
        )
        return [replace(self, columns=parts[0]), *others]


class ResultStore[Results]:
    """Merges `GroupResult`s into columns with one row for each of `example_count` examples.

    Args:
        parse_columns: Converts columns to the task's result type. Raises if they are invalid.
        directory: The locked output directory, or None to write nothing.
    """

    def __init__(
        self,
        example_count: int,
        parse_columns: Callable[[Columns], Results],
        directory: OutputDirectory | None,
    ) -> None:
        self.example_count, self.parse_columns = example_count, parse_columns
        self.directory = directory
        self.columns: Columns = {}
        self.diagnostics = Diagnostics()
        self.stages: dict[str, AttackStageStats] = {}
        self.is_complete = True

    def allocate_inputs(self, sample: Batch) -> None:
        """Reserve the `adversarial` column for inputs like `sample`, on disk if it is large."""
        if isinstance(sample.inputs, Tensor):
            directory = self.directory.checkpoints.directory if self.directory else None
            example = torch.empty_like(sample.x[0], device="cpu")
            self.columns["adversarial"] = _allocate_rows(self.example_count, example, directory)

    def add_group(self, indices: Tensor, result: GroupResult) -> None:
        for name, column in result.columns.items():
            if not isinstance(column, Tensor):
                rows = self.columns.setdefault(name, [None] * self.example_count)
                for index, value in zip(indices.tolist(), column, strict=True):
                    rows[index] = value
                continue
            if name not in self.columns:
                fill = torch.inf if column.is_floating_point() else 0
                self.columns[name] = column.new_full((self.example_count, *column.shape[1:]), fill)
            self.columns[name][indices] = column
        self.diagnostics.merge(result.diagnostics)
        for stage in result.stages:
            total = self.stages.setdefault(stage.name, AttackStageStats(stage.name))
            total.attacked += stage.attacked
            total.broken += stage.broken
        self.is_complete &= result.is_complete

    def collect_results(self) -> Results:
        return self.parse_columns(self.columns)

    def save_group(self, name: int | str, result: GroupResult) -> None:
        if self.directory is None or not result.is_complete:
            return
        for file_name, content in result.files.items():
            with write_atomically(self.directory.path / file_name) as path:
                path.write_bytes(content)
        tensors = {k: v.contiguous() for k, v in result.columns.items() if isinstance(v, Tensor)}
        metadata = {
            "signs": result.diagnostics.counts,
            "stages": [asdict(stage) for stage in result.stages],
            "cost": asdict(result.cost),
            "files": list(result.files),
        } | {key: column for key, column in result.columns.items() if key not in tensors}
        self.directory.checkpoints.save(f"group-{name}", tensors, metadata)

    def load_group(self, name: int | str, example_count: int) -> GroupResult | None:
        """Return the saved group, or None if it is unfinished or one of its files is missing."""
        if self.directory is None or not self.directory.checkpoints.contains(f"group-{name}"):
            return None
        with self.directory.checkpoints.open(f"group-{name}") as (tensors, metadata):
            stages = [AttackStageStats(**stage) for stage in metadata.pop("stages")]
            diagnostics, cost = Diagnostics(metadata.pop("signs")), metadata.pop("cost")
            paths = [self.directory.path / file_name for file_name in metadata.pop("files", ())]
            columns = tensors | metadata
            if any(len(column) != example_count for column in columns.values()):
                raise ValueError(f"expected {example_count} rows")
            self.parse_columns(columns)
            result = GroupResult(columns, diagnostics, stages, cost=AuditCost(**cost))
        return result if all(path.exists() for path in paths) else None


def _allocate_rows(count: int, example: Tensor, directory: Path | None) -> Tensor:
    shape = count, *example.shape
    if count * example.nbytes <= MAX_BYTES_IN_MEMORY:
        return example.new_empty(shape)
    try:
        # The file is unlinked, so its space is freed with the tensor.
        with tempfile.TemporaryFile(dir=directory) as file:
            if hasattr(os, "posix_fallocate"):
                # Otherwise a full disk would later kill the process with SIGBUS.
                os.posix_fallocate(file.fileno(), 0, count * example.nbytes)
            return torch.from_numpy(np.memmap(file, example.numpy().dtype, "w+", shape=shape))
    except OSError as error:
        raise build_write_error(directory or Path(tempfile.gettempdir()), error) from error
