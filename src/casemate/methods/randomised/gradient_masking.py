"""Defences that mask gradients, by softmax saturation or by input randomisation."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, get_args

import torch
from annotated_types import Interval

from casemate.data.batch import Batch
from casemate.defenses.purifiers.image.interval_noise import IntervalNoise
from casemate.engine import Losses, Method, Session
from casemate.engine.presets import Preset
from casemate.engine.validation import compute_accuracies
from casemate.errors import CasemateError
from casemate.methods.baselines import Standard
from casemate.methods.registration import register_noise_method
from casemate.methods.shared.losses import compute_soft_cross_entropy
from casemate.methods.shared.phases import TEACHER, Phase, forbid_early_stop, teach
from casemate.methods.shared.session_utils import compute_frozen_logits
from casemate.models.classifier import Classifier
from casemate.registry import Modality

TEACHER_PHASE, STUDENT_PHASE = Phase(end=0.5), Phase(start=0.5)


@register_noise_method(
    "distill",
    paper="Papernot et al. 2016",
    modalities=get_args(Modality),
    cost="1 pass for the teacher, then 1.5",
    standing="broken",
    departs="Teacher and student take the halves of one run, of 20 epochs by default.",
)
@dataclass(frozen=True, kw_only=True)
class Distill(Method):
    """Defensive distillation: it masks gradients with very large logits, and gives no robustness.

    In the first half of the run, a teacher copy of the model trains at a high temperature. In the
    second, the model fits the teacher's probabilities at that temperature; it is deployed at
    temperature 1. A named schedule runs once per half, and a torch scheduler once over both.
    Add-ons apply only to the student.

    Args:
        temperature: Divisor of the logits during training.
    """

    judged_by: ClassVar[str] = "student"
    preset: ClassVar[Preset] = Preset(epochs=20)

    temperature: Annotated[float, Interval(ge=1)] = 100.0

    def prepare(self, session: Session) -> None:
        forbid_early_stop(session)
        session.networks.add(TEACHER, session.model.module, trained_by=TEACHER)

    def step(self, session: Session, batch: Batch) -> None:
        if TEACHER_PHASE.is_active(session):
            TEACHER_PHASE.set_learning_rate(session, TEACHER)
            teach(session, TEACHER, batch, temperature=self.temperature)
        else:
            STUDENT_PHASE.set_learning_rate(session)
            super().step(session, batch)

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        labels = (compute_frozen_logits(_get_teacher(session), batch) / self.temperature).softmax(1)
        logits = session.model.logits(batch) / self.temperature
        return {"student": compute_soft_cross_entropy(session, logits, labels, batch)}

    def validate(self, session: Session) -> dict[str, float]:
        """Return the accuracies of the network that is currently training."""
        if STUDENT_PHASE.is_active(session):
            metrics = super().validate(session)
            return metrics | {"student": metrics["clean"]}
        # Checkpoints from before distillation are never selected, even if pretrained.
        return compute_accuracies(session, _get_teacher(session)) | {"student": 0.0}


def _get_teacher(session: Session) -> Classifier:
    return session.view_of(session.networks[TEACHER])


@register_noise_method(
    "alat",
    paper="after Ho et al. 2022",
    modalities=("image",),
    cost="1 pass",
    standing="overstated",
    departs="Each pixel's interval is computed exactly, where the paper trains a small network to "
    "predict it. Uniform sampling, also at inference, is our choice.",
)
@dataclass(frozen=True, kw_only=True)
class Alat(Standard):
    """Attack-less training: train and predict on pixels resampled within their intervals.

    The result is a stochastic Pipeline with the purifier interval-noise, which masks gradients. It
    protects only pixels that the threat cannot move to another interval. Inputs must lie in [0, 1].

    Args:
        intervals: Number of equal intervals that the colour range is split into.
    """

    intervals: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        IntervalNoise(intervals=self.intervals)  # Validates intervals.

    @property
    def purifiers(self) -> tuple[IntervalNoise]:
        return (IntervalNoise(intervals=self.intervals),)

    def prepare(self, session: Session) -> None:
        low, high = map(torch.as_tensor, session.full_threat.input_bounds)
        if low.min() < 0 or high.max() > 1:
            raise CasemateError(
                f"The method alat cannot train against {session.full_threat}, whose inputs do not "
                "lie between 0 and 1; rescale them, or use pgd-at."
            )
