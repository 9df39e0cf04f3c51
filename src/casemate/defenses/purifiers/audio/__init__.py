"""Purifiers and detectors for sound."""

from casemate.defenses.detectors.audio.noise_flooding import NoiseFlood, NoiseFloodTrees
from casemate.defenses.detectors.audio.threshold_vote import ThresholdVote
from casemate.defenses.purifiers.audio.codecs import Aac, Amr, Mp3, Opus, Speex
from casemate.defenses.purifiers.audio.transforms import (
    AudioDownsample,
    AudioQuantize,
    AudioSmooth,
    BandPass,
    PanLengthen,
)

__all__ = [
    "Aac",
    "Amr",
    "AudioDownsample",
    "AudioQuantize",
    "AudioSmooth",
    "BandPass",
    "Mp3",
    "NoiseFlood",
    "NoiseFloodTrees",
    "Opus",
    "PanLengthen",
    "Speex",
    "ThresholdVote",
]
