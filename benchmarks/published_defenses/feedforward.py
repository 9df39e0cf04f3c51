"""Deterministic defences without an optimiser at test time."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.networks import CLASS_COUNT
from benchmarks.published_defenses.attacks import (
    attach_gradient,
    attack_deterministic_model,
    smooth_relu_gradients,
)
from benchmarks.published_defenses.case import (
    DefenseCase,
    load_network,
    load_test_examples,
    load_training_examples,
)


class NonlinearMixture(nn.Module):
    """Mixes an accurate network's one-hot output with a robust one's sharpened probabilities."""

    def __init__(
        self,
        accurate: nn.Module,
        robust: nn.Module,
        robust_weight: float = 0.8,
        scale: float = 5.0,
        bias: float = -1.1,
        exponent: float = 3.0,
    ) -> None:
        super().__init__()
        self.accurate, self.robust, self.robust_weight = accurate, robust, robust_weight
        self.scale, self.bias, self.exponent = scale, bias, exponent

    def compute_robust_probabilities(self, x: Tensor) -> Tensor:
        logits = self.robust(x)
        logits = F.gelu(F.layer_norm(logits, logits.shape[1:]) + self.bias)
        return (self.scale * logits.sign() * logits.abs().pow(self.exponent)).softmax(1)

    def forward(self, x: Tensor) -> Tensor:
        robust = self.compute_robust_probabilities(x)
        accurate = F.one_hot(self.accurate(x).argmax(1), robust.shape[1]).to(robust)
        return (accurate.lerp(robust, self.robust_weight) + 1e-12).log()


def build_mixed_nuts(data_directory: Path) -> DefenseCase:
    """After MixedNUTS (Bai et al. 2024), with fixed parameters instead of a grid search.

    The attacks use weighted sums of both networks' logits, and the mixture with a softmax for the
    one-hot output.
    """
    accurate = load_network(data_directory, "cifar10_resnet2b")
    robust = load_network(data_directory, "cifar10_certified_l2")
    model = NonlinearMixture(accurate, robust).eval()

    def compute_weighted_logits(x: Tensor, accurate_weight: float) -> Tensor:
        return F.layer_norm(robust(x), (CLASS_COUNT,)).lerp(accurate(x), accurate_weight)

    def compute_soft_mixture(x: Tensor) -> Tensor:
        probabilities = model.compute_robust_probabilities(x)
        return accurate(x).softmax(1).lerp(probabilities, model.robust_weight).log()

    x, y = load_test_examples(data_directory, "cifar10")
    threat = cm.L2(0.5)
    surrogates = [partial(compute_weighted_logits, accurate_weight=w) for w in (1, 0.4, 0.1, 0)]
    surrogates.append(compute_soft_mixture)
    attack = partial(attack_deterministic_model, model, surrogates, x, y, threat, step_count=30)
    return DefenseCase(model, x, y, threat, attack)


class ImportanceMasking(nn.Module):
    """Classifies again with only the neurons that are most important for the predicted class."""

    def __init__(
        self, network: nn.Sequential, x: Tensor, y: Tensor, neuron_count: int, temperature: float
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.temperature = network[:-1], network[-1], temperature
        features = self.encoder(x)
        class_means = torch.stack([features[y == label].mean(0) for label in range(CLASS_COUNT)])
        # The mean decrease of each class's logit when one neuron is set to zero.
        importance = class_means * self.head.weight
        indices = importance.topk(neuron_count).indices
        self.register_buffer("masks", torch.zeros_like(importance).scatter(1, indices, 1.0))

    def forward(self, x: Tensor) -> Tensor:
        features = self.encoder(x)
        pseudo_labels = (self.head(features) / self.temperature).softmax(1)
        return self.head(features * (pseudo_labels @ self.masks))


def build_importance_masking(data_directory: Path) -> DefenseCase:
    """After IG-Defense (Kulkarni and Weng 2024): leave-one-out ranking, without input noise.

    The mask reinforces the first prediction, so the attack transfers from the static network,
    and then uses the defended model's own gradient.
    """
    network = load_network(data_directory, "mnist_certified")
    training_examples = load_training_examples(data_directory, "mnist", 2000)
    model = ImportanceMasking(network, *training_examples, neuron_count=15, temperature=0.01).eval()
    x, y = load_test_examples(data_directory, "mnist")
    threat = cm.Linf(0.15)
    surrogates = [smooth_relu_gradients(network), network, model]
    attack = partial(attack_deterministic_model, model, surrogates, x, y, threat, restart_count=2)
    return DefenseCase(model, x, y, threat, attack)


class SpikingNetwork(nn.Module):
    """A ReLU network converted to integrate-and-fire neurons, with a constant input current."""

    def __init__(self, network: nn.Sequential, calibration_inputs: Tensor, step_count: int) -> None:
        super().__init__()
        self.layers, self.step_count = network, step_count
        self.thresholds, state = {}, calibration_inputs
        for index, layer in enumerate(network):
            state = layer(state)
            if isinstance(layer, nn.ReLU):
                self.thresholds[index] = float(state[state > 0].quantile(0.99))

    def forward(self, x: Tensor) -> Tensor:
        potentials = {index: threshold / 2 for index, threshold in self.thresholds.items()}
        input_current, output = self.layers[0](x), 0
        for _ in range(self.step_count):
            state = input_current
            for index, layer in enumerate(self.layers[1:], 1):
                if index in self.thresholds:
                    potential, threshold = potentials[index] + state, self.thresholds[index]
                    state = (potential >= threshold).to(x) * threshold
                    potentials[index] = potential - state
                else:
                    state = layer(state)
            output = output + state
        return output / self.step_count


def build_spiking_network(data_directory: Path) -> DefenseCase:
    """After the converted spiking networks of Sharmin et al. 2020, with direct input coding.

    The attack differentiates the firing rates instead of the spikes, after Bu et al. 2023.
    """
    network = load_network(data_directory, "mnist_cnn_a_adv")
    calibration_inputs, _ = load_training_examples(data_directory, "mnist", 500)
    model = SpikingNetwork(network, calibration_inputs, step_count=8).eval()

    def compute_rate_logits(state: Tensor, smoothing_width: float) -> Tensor:
        for index, layer in enumerate(network):
            if index in model.thresholds:
                current, sharpness = state / model.thresholds[index], 1 / smoothing_width
                rate = (current.clamp(0, 1) * model.step_count).round() / model.step_count
                smooth_rate = F.softplus(current, sharpness) - F.softplus(current - 1, sharpness)
                state = model.thresholds[index] * attach_gradient(rate, smooth_rate)
            else:
                state = layer(state)
        return state

    x, y = load_test_examples(data_directory, "mnist")
    threat = cm.Linf(0.3)
    surrogates = [partial(compute_rate_logits, smoothing_width=w) for w in (0.03, 0.015, 0.01)]
    attack = partial(attack_deterministic_model, model, surrogates, x, y, threat, step_count=80)
    return DefenseCase(model, x, y, threat, attack)
