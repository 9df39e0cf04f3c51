"""The record of a training run."""

from dataclasses import dataclass, field
from typing import Any, Self

from casemate.runtime.serialisation import decode_record, decode_value


@dataclass(frozen=True)
class Epoch:
    """One epoch's mean training losses and validation metrics, by name.

    A classifier's metrics are class-weighted `clean`, `one_step` and `robust` accuracy.
    """

    number: int
    seconds: float
    losses: dict[str, float]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Event:
    """A notable event in training, such as divergence or catastrophic overfitting."""

    id: str
    epoch: int
    message: str


@dataclass
class History:
    """The epochs and events of a run. `best_epoch` is the number of the selected epoch."""

    method: str
    addons: list[str]
    examples: int
    precision: str
    epochs: list[Epoch] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    best_epoch: int = 0

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Invert `dataclasses.asdict`. Raise if a value has the wrong type."""
        epochs = [_parse_epoch(epoch) for epoch in saved["epochs"]]
        if not 0 <= saved["best_epoch"] <= len(epochs):
            raise ValueError(f"there is no epoch {saved['best_epoch']}")
        events = decode_value(list[Event], saved["events"], "history.events")
        return decode_record(cls, saved, "history", epochs=epochs, events=events)


def _parse_epoch(saved: dict[str, Any]) -> Epoch:
    # These may be NaN, which `decode_value` rejects.
    losses, metrics = ({k: float(v) for k, v in saved[n].items()} for n in ("losses", "metrics"))
    return decode_record(Epoch, saved, "epoch", losses=losses, metrics=metrics)
