"""`Preset`: a method's default values for the options of `harden`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Default training options, set as a method's class attribute `preset`. None is automatic.

    Args:
        epochs, batch_size, optimiser, scheduler, ramp: Defaults for these options of `harden`.
        learning_rate, weight_decay: Used only with the preset's optimiser (Muon if it has none).
        augment: Used only for images.
    """

    epochs: int = 10
    batch_size: int | None = None
    optimiser: str | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    scheduler: str = "linear"
    ramp: float = 0.15
    augment: str = "none"
