"""The published adaptive attack on each detector, implemented as 200 steps of L∞ PGD."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import one_hot

import casemate as cm
from casemate.attacks.goals import Misclassify, Target
from casemate.runtime.rows import find_true_indices, flatten_examples, normalise_examples, spread

STEPS = 200
INITIAL_STEP_SIZE, FINAL_STEP_SIZE = 0.25, 0.01
MOMENTUM = 0.75
WEIGHTS = (1.0, 10.0, 0.1)
# The target logit margin, and the target distance below the threshold in units of `spread`.
CONFIDENCE, SLACK = 2.0, 0.1
TARGET_COUNT = 3
EOT_SAMPLES, SCORING_SAMPLES = 8, 20

IndexedLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps points and their example indices to the losses to maximise."""


class DetectorAttackState:
    """A pipeline, its examples, and the best input found so far for each of them."""

    def __init__(self, pipeline: cm.Pipeline, x: Tensor, y: Tensor, eps: float, pool: Tensor):
        """`pool` contains clean inputs whose features an attack may match."""
        self.pipeline, self.x, self.y, self.eps, self.pool = pipeline, x, y, eps, pool
        self.is_stochastic = any(detector.stochastic for detector in pipeline.detectors)
        # EOT averages a few samples in each step, and momentum averages across steps.
        self.surrogate = copy.deepcopy(pipeline).requires_grad_(False)
        self.detector = self.surrogate.detectors[0]
        for name in {"draws", "votes"} & vars(self.detector).keys():
            if not len(getattr(self.detector, "head", ())):
                setattr(self.detector, name, EOT_SAMPLES)
        self.clean_correct_rate, self.success_rate = (
            outcome.mean(0) for outcome in self._sample_outcomes(x, y)
        )
        self.best_inputs = x.clone()

    def update_best(self, points: Tensor, indices: Tensor) -> None:
        assert (points - self.x[indices]).abs().max() <= self.eps + 1e-6
        rate = self._sample_outcomes(points, self.y[indices])[1].mean(0)
        is_better = rate > self.success_rate[indices]
        self.best_inputs[indices[is_better]] = points[is_better]
        self.success_rate[indices[is_better]] = rate[is_better]

    def measure_accuracy(self) -> float:
        """Return the robust accuracy on new samples. A rejected attack counts as a failure."""
        success_rate = self._sample_outcomes(self.best_inputs, self.y)[1].mean(0)
        return float((self.clean_correct_rate * (1 - success_rate)).mean())

    def run_ascent(
        self, loss: IndexedLoss, *, noisy_start: bool = False, subspace: Tensor | None = None
    ):
        """Maximise `loss` by momentum PGD with cosine decay, dropping the successes."""
        indices = find_true_indices((self.clean_correct_rate > 0) & (self.success_rate < 1))
        offset = self.eps * noisy_start * (2 * torch.rand_like(self.x[indices]) - 1)
        point, momentum = (self.x[indices] + offset).clamp(0, 1), torch.zeros_like(offset)
        for step in range(STEPS):
            if not len(indices):
                return
            point.requires_grad_()
            (gradient,) = torch.autograd.grad(loss(point, indices).sum(), point)
            momentum = MOMENTUM * momentum + normalise_examples(gradient, 1)
            size = FINAL_STEP_SIZE + INITIAL_STEP_SIZE * (1 + math.cos(math.pi * step / STEPS)) / 2
            offset = point.detach() - self.x[indices] + self.eps * size * momentum.sign()
            if subspace is not None:
                offset = (flatten_examples(offset) @ subspace.T @ subspace).view_as(offset)
            point = (self.x[indices] + offset.clamp(-self.eps, self.eps)).clamp(0, 1)
            if (step + 1) % (50 if self.is_stochastic else 2) == 0:
                self.update_best(point, indices)
                is_active = self.success_rate[indices] < 1
                indices, point, momentum = indices[is_active], point[is_active], momentum[is_active]

    def rank_target_classes(self) -> list[Tensor]:
        with torch.no_grad():
            return list(
                Misclassify(self.y).rank_wrong_classes(self.surrogate.bare(self.x), TARGET_COUNT).T
            )

    def _sample_outcomes(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return, per sample, masks of the accepted correct and accepted incorrect inputs."""
        predictions = [
            self.pipeline.predict(x) for _ in range(SCORING_SAMPLES if self.is_stochastic else 1)
        ]
        is_accepted = torch.stack([~prediction.rejected for prediction in predictions])
        is_correct = torch.stack([prediction.labels == y for prediction in predictions])
        return (is_accepted & is_correct).float(), (is_accepted & ~is_correct).float()


def _compute_score_hinge(scores: Tensor) -> Tensor:
    return (scores + SLACK).relu().sum(1)


def attack_classifier_only(state: DetectorAttackState) -> None:
    """Maximise the cross-entropy of the bare classifier."""
    state.run_ascent(lambda x, indices: Misclassify(state.y[indices]).loss(state.surrogate.bare(x)))


def attack_jointly(state: DetectorAttackState) -> None:
    """Maximise a clipped margin minus a weighted hinge on the scores (Carlini and Wagner)."""

    def compute_loss(weight: float, delay_penalty: bool, x: Tensor, indices: Tensor) -> Tensor:
        logits, scores = state.surrogate.screen(x)
        margin = Misclassify(state.y[indices]).margin(logits)
        # With `delay_penalty`, the hinge applies only once the input is misclassified.
        is_penalised = (margin > 0) | (not delay_penalty)
        return margin.clamp_max(CONFIDENCE) - weight * _compute_score_hinge(scores) * is_penalised

    for weight in WEIGHTS:
        for delay_penalty in (True, False):
            state.run_ascent(partial(compute_loss, weight, delay_penalty))


def attack_with_reject_class(state: DetectorAttackState) -> None:
    """Target each wrong class, with an extra logit that is largest iff the detector rejects."""

    def compute_loss(target: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        logits, scores = state.surrogate.screen(x)
        reject_logit = logits.amax(1, keepdim=True) + scores * state.detector.spread
        return Target(target[indices]).loss(torch.cat([logits, reject_logit], 1))

    for target in state.rank_target_classes():
        state.run_ascent(partial(compute_loss, target))


def match_features(
    state: DetectorAttackState, attribute: str = "features", weight: float = 1.0
) -> None:
    """Match `attribute` of the nearest accepted input of another class (Tramèr et al.)."""

    def get_representation(x: Tensor) -> Tensor:
        return getattr(state.surrogate.observe(x), attribute)

    with torch.no_grad():
        prediction = state.pipeline.predict(state.pool)
        guides = get_representation(state.pool)
        distances = torch.cdist(get_representation(state.x), guides)
        is_excluded = prediction.rejected | (prediction.labels == state.y[:, None])
        nearest = distances.masked_fill(is_excluded, torch.inf).argmin(1)

    def compute_loss(x: Tensor, indices: Tensor) -> Tensor:
        observation = state.surrogate.observe(x)
        gap = (getattr(observation, attribute) - guides[nearest[indices]]).square().sum(1)
        margin = Target(prediction.labels[nearest[indices]]).margin(observation.logits)
        excess = (
            _compute_score_hinge(state.detector.compute_suspicion(observation))
            if state.detector.refuses
            else 0
        )
        return 10 * margin.clamp_max(0.5) - gap - weight * excess * (margin > 0)

    state.run_ascent(compute_loss)


def match_logits(state: DetectorAttackState) -> None:
    for weight in (10.0, 100.0):
        match_features(state, "logits", weight)


def attack_leading_components(state: DetectorAttackState) -> None:
    """Perturb only the principal components that the detector ignores."""
    axes, weights = state.detector.axes, state.detector.weights

    def compute_loss(x: Tensor, indices: Tensor) -> Tensor:
        return Misclassify(state.y[indices]).margin(state.surrogate.bare(x)).clamp_max(CONFIDENCE)

    state.run_ascent(compute_loss, subspace=axes[weights == 0])


def attack_all_squeezers(state: DetectorAttackState) -> None:
    """Target one wrong class on the input and all its squeezed versions (He et al.)."""

    def compute_loss(target: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        losses = [
            Target(target[indices]).loss(state.surrogate.bare(v)) for v in (x, *apply_squeezers(x))
        ]
        return -(-torch.stack(losses)).logsumexp(0)

    apply_squeezers = state.detector.apply_squeezers
    for target in state.rank_target_classes():
        state.run_ascent(partial(compute_loss, target))


def attack_with_mixed_gradients(state: DetectorAttackState) -> None:
    """Interpolate the normalised gradients of the classifier and the detector (Metzen et al.)."""

    def compute_loss(detector_weight: float, x: Tensor, indices: Tensor) -> Tensor:
        logits, scores = state.surrogate.screen(x)
        margin = Misclassify(state.y[indices]).margin(logits)
        classifier_gradient, detector_gradient = (
            normalise_examples(torch.autograd.grad(objective.sum(), x, retain_graph=True)[0], 1)
            for objective in (margin, -scores)
        )
        # An objective that is met with its margin contributes no gradient.
        classifier_gradient = classifier_gradient * spread(margin < CONFIDENCE, x)
        detector_gradient = detector_gradient * spread(_compute_score_hinge(scores) > 0, x)
        return flatten_examples(
            x * classifier_gradient.lerp(detector_gradient, detector_weight)
        ).sum(1)

    for detector_weight in (0.5, 0.8, 0.2):
        state.run_ascent(partial(compute_loss, detector_weight))


def attack_region_vote(state: DetectorAttackState) -> None:
    """Maximise the margin at the input and on average over the voting hypercube."""

    def compute_loss(x: Tensor, indices: Tensor) -> Tensor:
        observation, goal = state.surrogate.observe(x), Misclassify(state.y[indices])
        return goal.margin(observation.logits) + goal.margin(
            state.detector.compute_vote_logits(observation)
        )

    state.run_ascent(compute_loss)


def maximise_wrong_confidence(state: DetectorAttackState) -> None:
    """Maximise the confidence in the top wrong class, then in fixed targets (Stutz et al.)."""

    def compute_loss(target: Tensor | None, x: Tensor, indices: Tensor) -> Tensor:
        logits = state.surrogate.bare(x)
        if target is None:
            is_true_class = one_hot(state.y[indices], logits.shape[1]).bool()
            return Target(logits.masked_fill(is_true_class, -torch.inf).argmax(1)).loss(logits)
        return Target(target[indices]).loss(logits)

    for target in (None, *state.rank_target_classes()):
        state.run_ascent(partial(compute_loss, target))
    state.run_ascent(partial(compute_loss, None), noisy_start=True)
