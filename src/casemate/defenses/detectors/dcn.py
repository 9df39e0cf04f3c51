"""A detector that corrects flagged inputs by a vote instead of rejecting them."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.checks import RepeatCount
from casemate.defenses.detectors.base import compute_alarm_mask
from casemate.defenses.detectors.discriminators import DiscriminatorDetector
from casemate.defenses.detectors.features import add_clipped_noise, is_grey_image, sample_logits
from casemate.defenses.purifiers.in_model.classifier_stage import TIE_BREAK_MARGIN
from casemate.defenses.registration import register_image_table_detector
from casemate.models.observation import Observation
from casemate.models.stages import attach_surrogate_gradient
from casemate.runtime.rows import find_true_indices

GREY_RADIUS, DEFAULT_RADIUS = 0.3, 0.02
TOP_CLASS_COUNT = 10


@register_image_table_detector(
    "dcn", paper="Wen et al. 2018", cost="votes passes for each flagged input"
)
@dataclass(eq=False, kw_only=True)
class Dcn(DiscriminatorDetector):
    """Flag inputs by their logits, and classify those by a vote over a surrounding hypercube.

    Args:
        attack: The id of the training attack; by default minimum-norm, as in the paper.
        radius: Half the hypercube's side; by default 0.3 for grey images, and otherwise 0.02.
        votes: The number of points sampled from the hypercube.
    """

    stochastic = True
    answers = True
    refuses = False

    attack: str = "deepfool"
    radius: Annotated[float, Interval(ge=1e-9)] | None = None
    votes: RepeatCount = 50

    def extract_features(self, observation: Observation) -> Tensor:
        count = min(TOP_CLASS_COUNT, observation.logits.shape[1])
        top_logits = observation.logits.topk(count).values
        return top_logits[:, :1] - top_logits[:, 1:]

    def answer(self, seen: Observation) -> Tensor:
        flagged = find_true_indices(compute_alarm_mask(self.compute_suspicion(seen))[:, 0])
        if not len(flagged):
            return seen.logits
        if seen.lengths is None:
            logits = self.compute_vote_logits(seen.of(seen.x[flagged]))
        else:  # The lengths describe the whole batch, so every input is put to the vote.
            logits = self.compute_vote_logits(seen)[flagged]
        return seen.logits.index_copy(0, flagged, logits)

    def compute_vote_logits(self, observation: Observation) -> Tensor:
        """Return the mean logits around `observation`, with the majority class ranked first."""
        is_grey = is_grey_image(observation.x.shape[1:])
        radius = self.radius or (GREY_RADIUS if is_grey else DEFAULT_RADIUS)

        def sample_neighbour(x: Tensor) -> Tensor:
            noise = torch.empty_like(x).uniform_(-radius, radius)
            return attach_surrogate_gradient(add_clipped_noise(x, noise), x)

        logits = sample_logits(observation, self.votes, sample_neighbour)
        mean, ones = logits.mean(1), torch.ones_like(logits[..., 0])
        counts = torch.zeros_like(mean).scatter_add(1, logits.argmax(2), ones)
        winner = (counts + mean.softmax(1) / 2).argmax(1, keepdim=True)
        top = mean.amax(1, keepdim=True)
        raised = mean.scatter(1, winner, top + TIE_BREAK_MARGIN * (1 + top.abs()))
        return attach_surrogate_gradient(raised, mean)
