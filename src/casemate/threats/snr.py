"""The threat that bounds the signal-to-noise ratio of added audio."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from casemate.data.audio.waveforms import mask_padding
from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.errors import CasemateError
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import compute_lp_norms, normalise_examples
from casemate.threats.balls import L2Ball
from casemate.threats.base import Threat
from casemate.threats.boxed import BoxedThreat
from casemate.threats.per_example import convert_scalar


@dataclass(frozen=True, eq=False)
class SnrBall(L2Ball):
    """An L2 ball whose samples and steps are zero on the padding."""

    @cached_property
    def _editable_mask(self) -> Tensor:
        return (self.high - self.low).gt_(0)

    def sample(self, random: Randomness) -> Tensor:
        direction = normalise_examples(random.normal(self.origin).mul_(self._editable_mask), 2)
        return self.project(self.origin.addcmul(direction, self._sample_radius(random)))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        return super().direction(point, gradient * self._editable_mask)

    def extreme(self, gradient: Tensor) -> Tensor:
        return super().extreme(gradient * self._editable_mask)


@register("threat", "snr", modalities=("audio",))
@dataclass(frozen=True)
class Snr(BoxedThreat):
    """Added noise must be at least db decibels quieter than the clip.

    Args:
        db: The lowest signal-to-noise ratio, 20 log10(‖clip‖₂ / ‖noise‖₂). Lower allows more.
    """

    db: NonNegativeFloat
    bounds: tuple[Any, Any] = field(default=(-1.0, 1.0), kw_only=True)

    def __post_init__(self) -> None:
        vars(self)["db"] = convert_scalar(self.db)
        if isinstance(self.db, Real) and self.db <= 0:
            raise CasemateError(
                f"db must be > 0, got {self.db:g}, at which the noise could erase the clip; "
                "give how much quieter it must be, such as snr:30."
            )
        super().__post_init__()

    @property
    def amplitude_ratio(self) -> float:
        """The maximum amplitude of the noise, as a fraction of the clip's."""
        return 10 ** (-self.db / 20)

    def around(self, batch: Batch) -> SnrBall:
        radius = compute_lp_norms(mask_padding(batch.x, batch.lengths), 2) * self.amplitude_ratio
        return SnrBall(batch, radius, *self.build_box(batch))

    def scaled(self, factor: float) -> Self:
        return self._replace_unchecked(db=self.db - 20 * math.log10(factor) if factor else math.inf)

    def resolve_for_data(self, examples: Examples) -> Threat:
        kind = examples.schema.modality if examples.schema else examples.geometry and "image"
        if kind and kind != "audio":
            raise CasemateError(f"The threat {self} is for audio, not {kind} data; choose another.")
        return super().resolve_for_data(examples)

    def _describe_budget(self) -> str:
        return (
            f"The attacker may add any sound that is at least {self.db:.4g} decibels quieter than "
            f"the recording, which is {100 * self.amplitude_ratio:.2g}% of its amplitude."
        )

    def __str__(self) -> str:
        return f"snr:{self.db:.6g}"


def compute_snr_db(clean: Tensor, attacked: Tensor) -> Tensor:
    """Return the SNR of `attacked` against `clean` for each example; infinite if they are equal."""
    noise = compute_lp_norms(attacked - clean, 2)
    return (20 * (compute_lp_norms(clean, 2) / noise).log10()).where(noise > 0, torch.inf)
