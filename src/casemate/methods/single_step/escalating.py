"""The default method: single-step training that adds attack steps during the run."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from casemate.attacks.base import Attack
from casemate.attacks.goals import gather_class_logits
from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.engine.default_attacks import FALLBACK_ATTACK, build_multi_step_attack
from casemate.engine.method import mark_traceable
from casemate.engine.networks import MODEL_NAME
from casemate.engine.optimisers import OPTIMISERS
from casemate.engine.presets import Preset
from casemate.engine.validation import compute_effective_size
from casemate.methods.registration import register_single_step_method
from casemate.methods.shared.session_utils import get_cpu_state
from casemate.methods.single_step.fast import Fast
from casemate.runtime.constraints import UnitFloat

ESCALATED, TRAIN_COUNTS = "escalating.escalated", "escalating.fit"
SMOOTHING = "escalating.smoothing"
# Label smoothing grows over this many updates, as it slows the first ones.
SMOOTHING_RAMP_UPDATES = 100

# A model learns to mask the single step's gradient, which a second step quickly undoes.
FINAL_ATTACK = build_multi_step_attack(2, 0.8)
# A checkpoint of the first release has no smoothing in its state, and finishes as it began.
FIRST_RELEASE_FINAL_ATTACK = build_multi_step_attack(3, 0.6)
# Masking takes time to develop, so very short runs gain more from extra updates.
MIN_SINGLE_STEP_UPDATES = 300

# Muon's weight decay increases with the relative gap from training to validation accuracy.
OVERFITTING_TOLERANCE = 0.05
DECAY_PER_OVERFITTING = 8.0
MAX_DECAY = 1.5


@register_single_step_method(
    "escalating",
    paper="after Wong et al. 2020 and Li et al. 2020",
    cost="2 passes, then 3; 6 if one step falls short",
    standing="holds up",
    departs="Casemate's own combination.",
)
@dataclass(frozen=True, kw_only=True)
class Escalating(Fast):
    """Train on one step and finish on two, with more steps or weight decay where needed.

    The gap between single-step and multi-step accuracy opens well before catastrophic overfitting,
    so PGD-5 takes over without a rollback. Weight decay adapts only with Muon, if weight_decay is
    unset.

    Args:
        step_size: Size of the single step, as a fraction of epsilon.
        batch_statistics: Use batch statistics in batch norm during the attack.
        finish: Final fraction of the run, which uses two steps.
        gap: Gap between single-step and multi-step validation accuracy that triggers PGD-5.
        label_smoothing: Fraction of each label that is spread evenly over the classes.
    """

    preset: ClassVar[Preset] = Preset(learning_rate=0.09)

    finish: UnitFloat = 0.4
    gap: UnitFloat = 0.1
    label_smoothing: UnitFloat = 0.2

    def prepare(self, session: Session) -> None:
        session.state[ESCALATED] = torch.tensor(False)
        session.state[TRAIN_COUNTS] = torch.zeros(2, device=session.device)
        session.state[SMOOTHING] = torch.zeros((), device=session.device)

    def feed(self, session: Session, batch: Batch) -> Batch:
        # A tensor, so that a compiled step sees it change.
        if (smoothing := session.state.get(SMOOTHING)) is not None:
            smoothing.fill_(self.label_smoothing * min(1, session.updates / SMOOTHING_RAMP_UPDATES))
        if not _is_ramp_complete(session):
            session.state[TRAIN_COUNTS].zero_()
        return super().feed(session, batch)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        attack = self._get_multi_step_attack(session) or self.run_attack
        return session.attack(batch, attack, batch_statistics=self.batch_statistics)

    @mark_traceable
    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = session.model.logits(adversarial)
        hits, weights = logits.argmax(-1) == batch.targets, session.get_example_weights(batch)
        session.state[TRAIN_COUNTS].add_(torch.stack([(weights * hits).sum(), weights.sum()]))
        log_p = logits.log_softmax(-1)
        losses = -gather_class_logits(log_p, batch.targets)
        if SMOOTHING in session.state:
            losses = losses.lerp(-log_p.mean(-1), session.state[SMOOTHING].to(losses.dtype))
        return {"adversarial": session.mean(losses, batch)}

    def after_epoch(self, session: Session, metrics: dict[str, float]) -> None:
        if not _is_ramp_complete(session):
            return
        counts = session.state[TRAIN_COUNTS]
        session.ranks.average([counts])
        correct, total = counts.tolist()
        counts.zero_()
        if correct and session.recipe.optimiser == "muon" and session.recipe.weight_decay is None:
            held_out = metrics["robust" if self._get_multi_step_attack(session) else "one_step"]
            _adapt_weight_decay(session, correct / total, held_out)
        if metrics["one_step"] - metrics["robust"] > self.gap:
            session.state[ESCALATED].fill_(True)

    def _get_multi_step_attack(self, session: Session) -> Attack | None:
        if get_cpu_state(session, ESCALATED):
            return FALLBACK_ATTACK
        may_mask = session.epoch > 0 or session.step >= MIN_SINGLE_STEP_UPDATES
        attack = FINAL_ATTACK if SMOOTHING in session.state else FIRST_RELEASE_FINAL_ATTACK
        return attack if may_mask and session.progress > 1 - self.finish else None


def _is_ramp_complete(session: Session) -> bool:
    """Return whether the ramp is over. During it, validation is expected to trail training."""
    return session.progress >= session.recipe.ramp


def _adapt_weight_decay(
    session: Session, train_accuracy: float, validation_accuracy: float
) -> None:
    variance = train_accuracy * (1 - train_accuracy) / compute_effective_size(session)
    gap = train_accuracy - validation_accuracy - variance**0.5
    overfitting = gap / train_accuracy - OVERFITTING_TOLERANCE
    target = min(max(DECAY_PER_OVERFITTING * overfitting, OPTIMISERS["muon"][1]), MAX_DECAY)
    group = session.networks.optimisers[MODEL_NAME].param_groups[0]
    # Move halfway, because each epoch's metrics are noisy.
    group["weight_decay"] = (group["weight_decay"] + target) / 2
