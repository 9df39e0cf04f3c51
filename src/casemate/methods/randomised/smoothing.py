"""Training under Gaussian noise, for certification by randomised smoothing."""

import copy
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.goals import Misclassify, compute_kl_divergence, gather_class_logits
from casemate.data.batch import Batch
from casemate.defenses.purifiers.smoothing import (
    DEFAULT_SIGMA,
    SmoothingNoise,
    compute_one_hot_votes,
    expand_copies,
)
from casemate.engine import Losses, Method, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.methods.registration import register_noise_method
from casemate.methods.shared.session_utils import compute_validation_means
from casemate.models.classifier import Classifier
from casemate.models.interface.outputs import compute_log_mean_probabilities
from casemate.runtime.constraints import NonNegativeFloat, NonNegativeInt, PositiveInt

NOISE = "smoothing.noise"
# The step sizes of Salman et al. sum to twice epsilon.
TOTAL_STEP_SIZE = 2.0
VALIDATION_VOTES = 16
VALIDATION_STEPS = 5
VALIDATION_EOT_SAMPLES = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class _MisclassifySmoothed(Misclassify):
    """Misclassification by the mean probabilities under fixed `noise`: (examples, draws, ...)."""

    noise: Tensor

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        logits = _compute_noisy_logits(model, batch, self.noise, exact)
        return compute_log_mean_probabilities(logits)


def _compute_noisy_logits(
    model: Classifier, batch: Batch, noise: Tensor, exact: bool = False
) -> Tensor:
    """Run all noisy copies in one pass, so that they share batch norm statistics."""
    count, draws = noise.shape[:2]
    repeated = batch.select(torch.arange(count * draws, device=batch.device) // draws)
    noisy = repeated.with_inputs(repeated.x + noise.flatten(0, 1))
    return model.logits(noisy, exact=exact).unflatten(0, (count, draws))


@register_noise_method(
    "gaussian",
    paper="Cohen et al. 2019; Salman et al. 2019",
    cost="draws × (steps + 1) passes",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Gaussian(Method):
    """Train under Gaussian noise, to smooth and certify; with steps, SmoothAdv.

    Args:
        sigma: Standard deviation of the noise, in input units. Certify with the same value.
        draws: Noisy copies of each example.
        steps: Steps of an attack on the smoothed classifier, inside the threat; 0 for none.
    """

    judged_by: ClassVar[str] = "radius"

    sigma: NonNegativeFloat = DEFAULT_SIGMA
    draws: PositiveInt = 1
    steps: NonNegativeInt = 0

    def perturb(self, session: Session, batch: Batch) -> Batch:
        # The attack's steps and the update all see the same noise.
        noise = session.step_cache[NOISE] = self._sample_noise(session, batch, self.draws)
        return _attack_smoothed(session, batch, noise, self.steps) if self.steps else batch

    def loss(self, session: Session, batch: Batch, adversarial: Batch) -> Losses:
        logits = _compute_noisy_logits(session.model, adversarial, session.step_cache[NOISE])
        terms = self._compute_loss_terms(logits, batch)
        return {name: session.mean(term, batch) for name, term in terms.items()}

    def validate(self, session: Session) -> dict[str, float]:
        """Return the smoothed classifier's clean and robust accuracy, and a rough mean radius."""
        # Validation uses the full threat, even during the ramp.
        full_session = copy.copy(session)
        full_session.threat = session.full_threat

        def measure_batch(batch: Batch) -> list[Tensor]:
            is_correct, p_label = self._count_votes(session, batch)
            noise = self._sample_noise(session, batch, VALIDATION_EOT_SAMPLES)
            attacked = _attack_smoothed(full_session, batch, noise, VALIDATION_STEPS)
            # The normal quantile, through erfinv because MPS has no ndtri.
            radius = self.sigma * 2**0.5 * (2 * p_label.clamp_min(0.5) - 1).erfinv()
            return [is_correct, is_correct & self._count_votes(session, attacked)[0], radius]

        names = "clean", "robust", "radius"
        return compute_validation_means(session, session.validation_batches(), names, measure_batch)

    def _compute_loss_terms(self, logits: Tensor, batch: Batch) -> Losses:
        return {"noisy": -gather_class_logits(logits.log_softmax(2).mean(1), batch.targets)}

    def _sample_noise(self, session: Session, batch: Batch, sample_count: int) -> Tensor:
        copies = expand_copies(batch.x, sample_count)
        return SmoothingNoise(self.sigma).sample_like(copies, session.random.generator)

    def _count_votes(self, session: Session, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return whether the label wins the vote, and an estimate below 1 of its probability."""
        votes = torch.zeros(len(batch), session.model.class_count, device=session.device)
        for _ in range(VALIDATION_VOTES):
            noisy = batch.with_inputs(batch.x + self._sample_noise(session, batch, 1)[:, 0])
            votes += compute_one_hot_votes(session.model.scores(noisy))
        p_label = (gather_class_logits(votes, batch.targets) + 0.5) / (VALIDATION_VOTES + 1)
        return gather_class_logits(compute_one_hot_votes(votes), batch.targets), p_label


def _attack_smoothed(session: Session, batch: Batch, noise: Tensor, steps: int) -> Batch:
    attack = build_multi_step_attack(steps, TOTAL_STEP_SIZE / steps, random_start=False)
    return session.attack(batch, attack, _MisclassifySmoothed(batch.targets, noise=noise))


@register_noise_method(
    "consistency",
    paper="Jeong and Shin 2020",
    cost="draws × (steps + 1) passes",
    standing="holds up",
)
@dataclass(frozen=True, kw_only=True)
class Consistency(Gaussian):
    """Train under Gaussian noise and make the noisy copies agree, for larger certified radii.

    Args:
        sigma: Standard deviation of the noise, in input units. Certify with the same value.
        draws: Noisy copies of each example; at least 2.
        steps: Steps of SmoothAdv's attack, inside the threat; 0 for none.
        weight: Weight of the divergence between the copies' mean prediction and each one's.
        entropy: Weight of the mean prediction's entropy.
    """

    draws: Annotated[int, Interval(ge=2)] = 2
    weight: NonNegativeFloat = 5.0
    entropy: NonNegativeFloat = 0.5

    def _compute_loss_terms(self, logits: Tensor, batch: Batch) -> Losses:
        mean = compute_log_mean_probabilities(logits)
        return super()._compute_loss_terms(logits, batch) | {
            "divergence": self.weight * compute_kl_divergence(mean[:, None], logits).mean(1),
            "entropy": -self.entropy * (mean.exp() * mean).sum(1),
        }
