"""The base class of audio detectors, whose scores are counts and have no gradient."""

from typing import ClassVar, Literal

from torch import Tensor

from casemate.defenses.detectors.base import Detector
from casemate.defenses.purifiers.audio.base import AudioStage


class AudioDetector(AudioStage, Detector):
    """An audio detector whose `score` has a surrogate gradient."""

    gradient: ClassVar[Literal["none"]] = "none"


def map_to_unit_interval(magnitude: Tensor) -> Tensor:
    """Map `magnitude` >= 0 monotonically to [0, 1), to break ties between counts."""
    return magnitude / (1 + magnitude)
