"""A detector that counts the purifiers that change the prediction."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from casemate.attacks.goals import Misclassify
from casemate.defenses.detectors.audio.base import AudioDetector, map_to_unit_interval
from casemate.defenses.purifiers.audio.base import RAJARATNAM_2018, AudioPurifier, SampleRateStage
from casemate.defenses.registration import register_detector
from casemate.errors import CasemateError, require_count
from casemate.models.observation import Observation
from casemate.models.stages import attach_surrogate_gradient
from casemate.registry import get_entry

MAX_VOTERS = 16


@register_detector(
    "threshold-vote",
    paper=RAJARATNAM_2018,
    modalities=("audio",),
    cost="6 more passes, and 4 codecs on the CPU",
    standing="overstated",
)
@dataclass(eq=False, kw_only=True)
class ThresholdVote(SampleRateStage, AudioDetector):
    """Reject a clip whose class is changed by too many of several purifiers.

    The integer part of the score is that count. The fractional part breaks ties by how close the
    predictions are to changing, so that any false-positive rate can be met.

    Args:
        voters: The ids of audio purifiers, which run with their default options.
    """

    voters: tuple[str, ...] = ("mp3", "aac", "speex", "opus", "band-pass", "pan-lengthen")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.voters, list | tuple) or not self.voters:
            raise CasemateError(f"voters must be a list of purifier ids, got {self.voters!r:.60}.")
        self.voters = tuple(self.voters)
        require_count("The number of voters", len(self.voters), 1, MAX_VOTERS)
        # A tuple hides the voters from `list_stages`, so each keeps its first BPDA surrogate.
        self._purifiers = tuple(map(self._build_voter, self.voters))

    def score(self, seen: Observation) -> Tensor:
        self.require_clips(seen.x)
        goal = Misclassify(seen.logits.argmax(1))
        outputs = [seen.of(purifier(seen.x)).logits for purifier in self._purifiers]
        votes = torch.stack([goal.reached(logits) for logits in outputs]).sum(0)
        # Softplus keeps an agreeing voter from offsetting a dissenting one. The unpurified logits
        # are included, or an attack could lower the score by abandoning its class.
        margins = [softplus(goal.margin(logits)) for logits in (seen.logits, *outputs)]
        soft_votes = torch.stack(margins).sum(0)
        return attach_surrogate_gradient(votes + map_to_unit_interval(soft_votes), soft_votes)

    def _build_voter(self, id: str) -> AudioPurifier:
        factory = get_entry("purifier", str(id)).factory
        if not (isinstance(factory, type) and issubclass(factory, AudioPurifier)):
            raise CasemateError(f"voters must be audio purifiers, such as band-pass, got {id}.")
        purifier = factory(**{"rate": self.rate} if issubclass(factory, SampleRateStage) else {})
        purifier.gradient_index = 0
        return purifier
