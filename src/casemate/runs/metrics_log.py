"""Per-epoch logs (metrics.jsonl and TensorBoard) that other tools can follow during training."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from casemate.engine import Trainer
from casemate.engine.history import Epoch, History
from casemate.errors import import_extra
from casemate.runs.record import RECORD_FILE, RunRecord
from casemate.runtime.files import translate_write_errors
from casemate.runtime.serialisation import replace_non_finite

METRICS_FILE = "metrics.jsonl"


@contextmanager
def log_metrics(
    trainer: Trainer, directory: Path | None, tensorboard: str | PathLike[str] | None
) -> Iterator[None]:
    """Log the epochs of `trainer` to `directory` and `tensorboard`, each once even on resume."""
    if directory is None and tensorboard is None:
        yield
        return
    run_on_main = trainer.session.ranks.run_on_main
    tensorboard_directory = None if tensorboard is None else Path(tensorboard).expanduser()
    logger = _MetricsLogger(directory, tensorboard_directory)
    run_on_main(logger.prepare_tensorboard)
    trainer.observers.append(lambda history: run_on_main(lambda: logger.log_history(history)))
    try:
        yield
        # If the run had finished already, the trainer's history is empty, so read the record's.
        history = run_on_main(lambda: (RunRecord.read(directory) if directory else trainer).history)
        run_on_main(lambda: logger.log_history(history))
    finally:
        logger.close()


class _MetricsLogger:
    def __init__(self, directory: Path | None, tensorboard_directory: Path | None) -> None:
        self.directory, self.tensorboard_directory = directory, tensorboard_directory
        self._writer: Any = None
        self._logged_epoch_count = 0

    def prepare_tensorboard(self) -> None:
        if self.tensorboard_directory:
            import_extra("tensorboard", "tensorboard")
            if self._can_write_to(self.tensorboard_directory):
                with translate_write_errors(self.tensorboard_directory):
                    self.tensorboard_directory.mkdir(parents=True, exist_ok=True)

    def log_history(self, history: History) -> None:
        if self.directory and self._can_write_to(self.directory):
            _sync_metrics_file(self.directory / METRICS_FILE, history.epochs)
        if self.tensorboard_directory and self._can_write_to(self.tensorboard_directory):
            self._write_tensorboard(self.tensorboard_directory, history.epochs)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _can_write_to(self, path: Path) -> bool:
        """Return False inside a run directory without a record: it could not be resumed."""
        if self.directory is None or (self.directory / RECORD_FILE).exists():
            return True
        return not path.resolve().is_relative_to(self.directory.resolve())

    def _write_tensorboard(self, directory: Path, epochs: Sequence[Epoch]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with translate_write_errors(directory):
            # purge_step discards the events of an earlier attempt, so all epochs are rewritten.
            self._writer = self._writer or SummaryWriter(str(directory), purge_step=1)
            for epoch in epochs[self._logged_epoch_count :]:
                scalars = {f"loss/{name}": value for name, value in epoch.losses.items()}
                scalars |= {f"validation/{name}": value for name, value in epoch.metrics.items()}
                for tag, value in (scalars | {"seconds": epoch.seconds}).items():
                    self._writer.add_scalar(tag, value, epoch.number)
            self._writer.flush()
        self._logged_epoch_count = len(epochs)


def _sync_metrics_file(path: Path, epochs: Sequence[Epoch]) -> None:
    """Make `path` match `epochs`, truncating only partial lines and those past the checkpoint."""
    expected = [_encode_epoch(epoch) for epoch in epochs]
    with translate_write_errors(path):
        existing = []
        if path.exists():
            with path.open("rb") as stored:
                existing = stored.read(sum(map(len, expected)) + 1).splitlines(keepends=True)
        if existing == expected:
            return
        pairs = zip(existing, expected, strict=False)
        matching = [line for line, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
        with path.open("ab") as file:
            file.truncate(sum(map(len, matching)))
            file.write(b"".join(expected[len(matching) :]))


def _encode_epoch(epoch: Epoch) -> bytes:
    losses, metrics = replace_non_finite(epoch.losses), replace_non_finite(epoch.metrics)
    entry = {"epoch": epoch.number, "seconds": epoch.seconds, "losses": losses, "metrics": metrics}
    return f"{json.dumps(entry)}\n".encode()
