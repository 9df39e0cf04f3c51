"""Detector networks trained to distinguish adversarial inputs from clean ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor, nn
from torch.nn import functional

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.defenses.checks import require_fitted_shape
from casemate.defenses.detectors.base import Detector
from casemate.defenses.detectors.fitting import build_training_attack
from casemate.defenses.learner import Learner, Lesson
from casemate.defenses.registration import register_detector, register_image_table_detector
from casemate.engine.method import Losses
from casemate.engine.presets import Preset
from casemate.errors import CasemateError
from casemate.models.architectures.small import Mlp
from casemate.models.classifier import Classifier
from casemate.models.observation import Observation
from casemate.runtime.constraints import NonNegativeInt
from casemate.runtime.rows import flatten_examples, spread
from casemate.threats.base import ContinuousRegion

# A dense network has this many hidden units per channel of `width`.
UNITS_PER_CHANNEL = 8
MIN_AUC = 0.6
DYNAMIC_STEPS, DYNAMIC_STEP_SIZE = 10, 0.25

ObservationPair = tuple[Observation, Observation, Tensor]
"""Clean inputs, their adversarial versions, and a mask of those that differ."""


@dataclass(eq=False, kw_only=True)
class DiscriminatorDetector(Learner, Detector):
    """A small network on the output of `extract_features`. The classifier stays frozen.

    Args:
        attack: The id of the training attack.
        width: Channels of the network's first convolution; it also scales a dense network.
        reads: The shape of the features, set by training.
    """

    needs_threat: ClassVar[bool] = True
    preset: ClassVar[Preset] = Preset(epochs=3, ramp=0, learning_rate=0.1)

    attack: str = "pgd"
    width: Annotated[int, Interval(ge=1, le=512)] = 16
    reads: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        build_training_attack(self.attack)
        super().__post_init__()

    def extract_features(self, observation: Observation) -> Tensor:
        return observation.x

    def resolve_options(self, shape: tuple[int, ...], sample: Observation) -> None:
        self.reads = tuple(self.extract_features(sample).shape[1:])

    def build(self, shape: tuple[int, ...], classes: int) -> None:
        self.reads = tuple(self.reads or shape)
        self.network = _build_network(self.reads, self.width)
        self.register_buffer("moments", torch.tensor([1.0, 0.0]))

    def build_from_sample(self, sample: Observation, classes: int) -> None:
        is_new = self.shape is None
        super().build_from_sample(sample, classes)
        if is_new:
            std, mean = torch.std_mean(self.extract_features(sample).detach())
            self.moments: Tensor = torch.stack([std.where(std > 0, 1), mean])

    def score(self, seen: Observation) -> Tensor:
        features = self.extract_features(seen)
        require_fitted_shape(self, features, self.reads)
        std, mean = self.moments
        return self.network((features.to(mean.dtype) - mean) / std)[:, 0].to(seen.x.dtype)

    def build_attack(self, lesson: Lesson) -> Attack:
        return build_training_attack(self.attack)

    def losses(self, lesson: Lesson, batch: Batch) -> Losses:
        return self._compute_pair_losses(self._build_pair(lesson, batch), batch)

    def validate(self, lesson: Lesson) -> dict[str, float]:
        """Add `auc`: the probability that an adversarial input outscores a clean one."""
        clean_scores, adversarial_scores = [], []

        def compute_losses(batch: Batch) -> Losses:
            clean, adversarial, is_changed = pair = self._build_pair(lesson, batch)
            clean_scores.append(self.score(clean).detach())
            adversarial_scores.append(self.score(adversarial).detach()[is_changed])
            return self._compute_pair_losses(pair, batch)

        metrics = lesson.run_validation(compute_losses)
        order = (torch.cat(adversarial_scores)[:, None] - torch.cat(clean_scores)).sign()
        return metrics | {"auc": float(order.float().mean().nan_to_num() + 1) / 2}

    def list_warnings(self, metrics: dict[str, float]) -> list[str]:
        if metrics["auc"] >= MIN_AUC:
            return []
        return [
            f"It has not learnt to detect: AUC on its training attack is {metrics['auc']:.2f} "
            "(chance is 0.5); give it more epochs or examples, or choose another detector."
        ]

    def _build_pair(self, lesson: Lesson, batch: Batch) -> ObservationPair:
        attacked = lesson.attack_classifier(batch, self.build_attack(lesson))
        clean, adversarial = (lesson.observe(b.x, b.lengths) for b in (batch, attacked))
        # A minimum-norm attack leaves misclassified inputs unchanged.
        return clean, adversarial, flatten_examples(attacked.x != batch.x).any(1)

    def _compute_pair_losses(self, pair: ObservationPair, batch: Batch) -> Losses:
        clean, adversarial, is_changed = pair
        return {
            "clean": self.compute_clean_loss(clean, batch.targets).mean(),
            "attacked": (self.compute_adversarial_loss(adversarial) * is_changed).mean(),
        }

    def compute_clean_loss(self, observation: Observation, labels: Tensor) -> Tensor:
        return functional.softplus(self.score(observation))

    def compute_adversarial_loss(self, observation: Observation) -> Tensor:
        return functional.softplus(-self.score(observation))


@register_image_table_detector("binary-detector", paper="Gong et al. 2017", cost="a small network")
@dataclass(eq=False, kw_only=True)
class BinaryDetector(DiscriminatorDetector):
    """A second network, trained to detect attacks from the raw inputs."""


@register_image_table_detector("layer-detector", paper="Metzen et al. 2017", cost="a small network")
@dataclass(eq=False, kw_only=True)
class LayerDetector(DiscriminatorDetector):
    """A small network on one of the classifier's hidden layers.

    Args:
        layer: The index of the hidden layer; by default the middle convolutional feature map.
        dynamic: Train against an adaptive attack on the current detector instead of `attack`,
            which targets only the classifier.
    """

    layer: NonNegativeInt | None = None
    dynamic: bool = False

    def extract_features(self, observation: Observation) -> Tensor:
        layers = observation.layers
        if self.layer is None:
            candidates = [layer for layer in layers if layer.ndim == 4] or layers
            return candidates[(len(candidates) - 1) // 2]
        if self.layer >= len(layers):
            raise CasemateError(
                f"layer must be below {len(layers)}, the number of hidden layers, got {self.layer}."
            )
        return layers[self.layer]

    def build_attack(self, lesson: Lesson) -> Attack:
        if not self.dynamic:
            return super().build_attack(lesson)
        return DynamicDetectorAttack(lambda b: self.score(lesson.observe(b.x, b.lengths)))


@register_detector("outlier-class", paper="Grosse et al. 2017", cost="a small network")
@dataclass(eq=False, kw_only=True)
class OutlierClass(DiscriminatorDetector):
    """An extra class for adversarial inputs. The score is its margin over the top real class.

    Its logit is learned from the last hidden layer, in one softmax with the classifier's logits.
    The paper retrains the whole classifier.
    """

    def extract_features(self, observation: Observation) -> Tensor:
        return observation.features

    def compute_extended_logits(self, observation: Observation) -> Tensor:
        """Return the logits of `observation`, followed by the logit of the extra class."""
        extra = super().score(observation) + observation.logits.mean(1)
        return torch.cat([observation.logits, extra[:, None]], 1)

    def score(self, seen: Observation) -> Tensor:
        return self.compute_extended_logits(seen)[:, -1] - seen.logits.amax(1)

    def compute_clean_loss(self, observation: Observation, labels: Tensor) -> Tensor:
        logits = self.compute_extended_logits(observation)
        return functional.cross_entropy(logits, labels, reduction="none")

    def compute_adversarial_loss(self, observation: Observation) -> Tensor:
        return -self.compute_extended_logits(observation).log_softmax(1)[:, -1]


@dataclass(frozen=True, eq=False)
class _MinimiseDetectorScore(Goal):
    score: Callable[[Batch], Tensor]

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return self.score(batch)

    def loss(self, outputs: Tensor) -> Tensor:
        return -outputs

    def reached(self, outputs: Tensor) -> Tensor:
        return outputs < 0


@dataclass(frozen=True)
class DynamicDetectorAttack(Attack):
    """Interpolate at random between steps against the classifier and against `score`."""

    score: Callable[[Batch], Tensor]

    def run(self, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        problems = problem, problem.replace_goal(_MinimiseDetectorScore(self.score))
        point = region.origin
        weight = spread(problem.random.uniform(flatten_examples(point)[:, 0]), point)
        for _ in range(DYNAMIC_STEPS):
            fool, evade = (region.direction(point, p.slope(point).gradient) for p in problems)
            point = region.project(point + DYNAMIC_STEP_SIZE * fool.lerp(evade, weight))
        return point


def _build_network(shape: tuple[int, ...], width: int) -> nn.Module:
    if len(shape) != 3:
        return Mlp(shape, 1, width=UNITS_PER_CHANNEL * width)
    channels, side = shape[0], min(shape[1:])
    layers: list[nn.Module] = []
    for filters in (width, 2 * width, 2 * width):
        stride = 2 if side > 4 else 1
        layers += [nn.Conv2d(channels, filters, 3, stride, 1), nn.ReLU()]
        channels, side = filters, -(-side // stride)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1))
