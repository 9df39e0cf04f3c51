"""Detectors that measure how much noise is needed to change the prediction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.data.audio.waveforms import FULL_SCALE, mask_padding
from casemate.data.batch import Batch
from casemate.defenses.batching import collect_outputs
from casemate.defenses.detectors.audio.base import AudioDetector, map_to_unit_interval
from casemate.defenses.purifiers.audio.base import compute_unpadded_lengths
from casemate.defenses.purifiers.in_model.forest import Forest
from casemate.defenses.registration import register_detector
from casemate.errors import CasemateError, require_number
from casemate.models.observation import Observation
from casemate.models.stages import Fitting, Transform, attach_surrogate_gradient
from casemate.runtime.rows import find_true_indices

BANDS = (0, 1, 2, 3, 4)
MIN_ADVERSARIAL_COUNT = 5
# Far smaller than one tree's vote.
TIE_BREAK = 1e-4

_register_detector = partial(
    register_detector,
    paper="Rajaratnam and Kalita 2018",
    modalities=("audio",),
    standing="overstated",
)


@dataclass(eq=False, kw_only=True)
class FloodingDetector(AudioDetector):
    """A detector that adds noise of increasing amplitude.

    Args:
        quietest: The first noise amplitude, in 16-bit units (full scale is 32768).
        loudest: The last noise amplitude.
        levels: The number of log-spaced amplitudes. Each costs a pass until the class changes.
    """

    stochastic = True
    quietest: float = 50.0
    loudest: Annotated[float, Interval(ge=1, le=FULL_SCALE)] = 20_000.0
    levels: Annotated[int, Interval(ge=2, le=1000)] = 12

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("quietest", self.quietest, 0.01, self.loudest)

    def compute_flooding_score(self, observation: Observation, band: int) -> Tensor:
        """Return how many levels of noise in `band` leave each clip's class unchanged.

        The fractional part is where the margin crosses zero between two levels, or the remaining
        margin if the class never changes. The gradient is that of the margin under the first
        noise that changed the class, or else the loudest.
        """
        x = observation.x
        self.require_clips(x)
        goal = Misclassify(observation.logits.argmax(1))
        amplitudes = np.geomspace(self.quietest, self.loudest, self.levels) / FULL_SCALE
        with torch.no_grad():
            margin = -goal.margin(observation.logits)
            score, last_noise = torch.zeros_like(margin), torch.zeros_like(x)
            indices = torch.arange(len(margin), device=margin.device)
            for amplitude in amplitudes.tolist():
                last_noise[indices] = noise = amplitude * sample_band_noise(x[indices], band)
                logits = self._compute_noisy_logits(observation, indices, noise)
                next_margin = -goal.select(indices).margin(logits)
                crossing = margin / (margin - next_margin).clamp_min(torch.finfo(margin.dtype).tiny)
                score[indices] += crossing.where(~(next_margin > 0), 1)
                unchanged = find_true_indices(next_margin > 0)
                indices, margin = indices[unchanged], next_margin[unchanged]
                if not len(indices):
                    break
            score[indices] += map_to_unit_interval(margin)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return score
        flooded = self._compute_noisy_logits(observation, slice(None), last_noise)
        return attach_surrogate_gradient(score, -goal.margin(flooded))

    def _compute_noisy_logits(
        self, observation: Observation, indices: Tensor | slice, noise: Tensor
    ) -> Tensor:
        x = observation.x[indices]
        lengths = None if observation.lengths is None else observation.lengths[indices]
        noise = mask_padding(noise, compute_unpadded_lengths(x) if lengths is None else lengths)
        return observation.of((x + noise).clamp(*self.bounds), lengths).logits


@_register_detector("noise-flood", cost="up to 12 more passes")
@dataclass(eq=False, kw_only=True)
class NoiseFlood(FloodingDetector):
    """Reject a clip whose class is changed by unusually quiet noise.

    Args:
        band: 0 for white noise, or 1 to 4 for noise in that quarter of the spectrum, lowest first.
    """

    band: Annotated[int, Interval(ge=0, le=BANDS[-1])] = 0

    def score(self, seen: Observation) -> Tensor:
        return -self.compute_flooding_score(seen, self.band)


class _FloodingForest(Forest):
    """A forest used only through `predict_vote_fractions`, so it needs no BPDA surrogate."""

    gradient = "exact"  # type: ignore[assignment]

    def stand_ins(self) -> Sequence[Transform]:
        return ()


@_register_detector("noise-flood-trees", cost="up to 60 more passes")
@dataclass(eq=False, kw_only=True)
class NoiseFloodTrees(FloodingDetector):
    """Reject a clip that a random forest flags from its flooding scores in five noise bands.

    Fitting needs a threat and scikit-learn.

    Args:
        examples: The maximum number of training clips, each used clean and attacked.
        trees: The number of trees.
        depth: The maximum depth of a tree.
    """

    needs_fitting = True
    examples: Annotated[int, Interval(ge=MIN_ADVERSARIAL_COUNT)] = 500
    trees: int = 100
    depth: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        self.forest = _FloodingForest(on="inputs", trees=self.trees, depth=self.depth)
        self.register_buffer("typical", torch.empty(0, len(BANDS)))

    def compute_band_scores(self, observation: Observation) -> Tensor:
        return torch.stack([self.compute_flooding_score(observation, band) for band in BANDS], 1)

    def fit(self, fitting: Fitting) -> None:
        def extract_scores(batch: Batch) -> list[Tensor]:
            adversarial = fitting.attacked(batch)
            before, after = (fitting.observe(b.x, b.lengths) for b in (batch, adversarial))
            is_fooled = after.logits.argmax(1) != before.logits.argmax(1)
            return [self.compute_band_scores(before), self.compute_band_scores(after)[is_fooled]]

        clean, attacked = collect_outputs(self, fitting.batches(self.examples), extract_scores)
        if len(attacked) < MIN_ADVERSARIAL_COUNT:
            raise CasemateError(
                f"noise-flood-trees needs at least {MIN_ADVERSARIAL_COUNT} successful attacks, got "
                f"{len(attacked)}; give `fit` a stronger threat or more examples."
            )
        values = torch.cat([clean, attacked])
        is_attacked = torch.arange(len(values), device=values.device) >= len(clean)
        self.forest.fit_features(values, is_attacked.long(), 2)
        votes = self.forest.predict_vote_fractions(clean)[:, 1]
        self.typical: Tensor = clean[votes <= votes.median()]

    def score(self, seen: Observation) -> Tensor:
        band_scores = self.compute_band_scores(seen)
        # The trees may flag high scores as well as low ones, so the surrogate gradient points to
        # the nearest accepted clean clip.
        distance = (band_scores[:, None] - self.typical).norm(dim=2).amin(1)
        votes = self.forest.predict_vote_fractions(band_scores.detach())[:, 1]
        score = votes + TIE_BREAK * map_to_unit_interval(distance)
        return attach_surrogate_gradient(score, distance)


def sample_band_noise(like: Tensor, band: int) -> Tensor:
    """Sample uniform noise in [-1, 1] shaped as `like`, filtered to quarter `band` unless 0."""
    from scipy.fft import next_fast_len

    if not band:
        return torch.empty_like(like).uniform_(-1, 1)
    # The FFT is several times slower at a length with a large prime factor.
    size = next_fast_len(like.shape[1], real=True)
    spectrum = torch.fft.rfft(like.new_empty(len(like), size).uniform_(-1, 1))
    bins = spectrum.shape[1]
    quarters = 1 + 4 * torch.arange(bins, device=like.device) // bins
    return torch.fft.irfft(spectrum * (quarters == band), size)[:, : like.shape[1]]
