"""Defences that sample random numbers in each forward pass."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.networks import CLASS_COUNT, build_two_conv_net
from benchmarks.published_defenses.attacks import attack_stochastic_model
from benchmarks.published_defenses.case import (
    DefenseCase,
    load_test_examples,
    load_training_examples,
    train_on_mnist,
)


class MixupInference(nn.Module):
    """Averages predictions over mixtures with clean images that are not of the predicted class."""

    def __init__(
        self, network: nn.Module, pool: Tensor, input_weight: float = 0.6, sample_count: int = 6
    ) -> None:
        """`pool` has shape (classes, images per class, channels, height, width)."""
        super().__init__()
        self.network, self.input_weight, self.sample_count = network, input_weight, sample_count
        self.register_buffer("pool", pool)

    def forward(self, x: Tensor) -> Tensor:
        class_count, pool_size = self.pool.shape[:2]
        predictions = self.network(x).argmax(1).cpu().numpy()
        probabilities = 0
        for _ in range(self.sample_count):
            labels = (predictions + np.random.randint(1, class_count, len(x))) % class_count
            images = self.pool[labels, np.random.randint(pool_size, size=len(x))]
            mixture = self.input_weight * x + (1 - self.input_weight) * images
            probabilities = probabilities + self.network(mixture).softmax(1)
        return (probabilities / self.sample_count + 1e-12).log()


def build_mixup_inference(data_directory: Path) -> DefenseCase:
    """After MI-OL (Pang et al. 2020), with 6 samples and a mixup-trained MNIST network.

    As in Tramèr et al., the attack backpropagates through the mixtures with EOT.
    """
    network = build_two_conv_net(1, 28)

    def compute_training_loss(x: Tensor, y: Tensor) -> Tensor:
        weights, targets = torch.rand(len(x), 1), F.one_hot(y, CLASS_COUNT).float()
        mixture = x.lerp(x.roll(1, 0), weights[..., None, None])
        return F.cross_entropy(network(mixture), targets.lerp(targets.roll(1, 0), weights))

    train_on_mnist(data_directory, network, compute_training_loss, epoch_count=3)
    images, labels = load_training_examples(data_directory, "mnist", 2000)
    pool = torch.stack([images[labels == label][:100] for label in range(CLASS_COUNT)])
    model = MixupInference(network, pool).eval()
    x, y = load_test_examples(data_directory, "mnist")
    threat = cm.Linf(0.055)
    attack = partial(attack_stochastic_model, model, model, x, y, threat, 30, 2)
    return DefenseCase(model, x, y, threat, attack, is_stochastic=True)


class MultiResolutionEnsemble(nn.Module):
    """Stacks noisy, shifted rescalings of the input, and combines per-layer heads by CrossMax."""

    def __init__(self, noise_std: float = 0.2, max_shift: int = 2) -> None:
        super().__init__()
        self.resolutions = (28, 14, 7)
        self.noise_std, self.max_shift = noise_std, max_shift
        network = build_two_conv_net(len(self.resolutions), 28)
        self.blocks = nn.ModuleList([network[:2], network[2:4], network[4:7]])
        self.heads = nn.ModuleList(nn.Linear(width, CLASS_COUNT) for width in (3136, 1568, 100))

    def shift_images(self, x: Tensor) -> Tensor:
        """Roll each image by its own random offset along each spatial dimension."""
        for dimension in (2, 3):
            side = x.shape[dimension]
            shifts = torch.randint(-self.max_shift, self.max_shift + 1, (len(x), 1))
            indices = ((torch.arange(side) + shifts) % side).to(x.device)
            indices = indices[:, None, :, None] if dimension == 2 else indices[:, None, None, :]
            x = x.gather(dimension, indices.expand_as(x))
        return x

    def compute_head_logits(self, x: Tensor) -> Tensor:
        """Return logits of shape (N, heads, classes)."""
        channels = []
        for resolution in self.resolutions:
            image = F.avg_pool2d(self.shift_images(x), x.shape[-1] // resolution)
            image = image + self.noise_std * torch.randn_like(image)
            channels.append(F.interpolate(image, x.shape[-2:]))
        state, logits = torch.cat(channels, 1).clamp(0, 1), []
        for block, head in zip(self.blocks, self.heads, strict=True):
            state = block(state)
            logits.append(head(state.flatten(1)))
        return torch.stack(logits, 1)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.compute_head_logits(x)
        logits = logits - logits.amax(2, keepdim=True)
        logits = logits - logits.amax(1, keepdim=True)
        return logits.median(1).values


def build_crossmax(data_directory: Path) -> DefenseCase:
    """After Fort and Lakshminarayanan 2024, with three resolutions and three jointly trained heads.

    The attack replaces CrossMax with the mean over heads, and uses EOT.
    """
    model = MultiResolutionEnsemble()

    def compute_training_loss(x: Tensor, y: Tensor) -> Tensor:
        return sum(F.cross_entropy(logits, y) for logits in model.compute_head_logits(x).unbind(1))

    def compute_mean_logits(x: Tensor) -> Tensor:
        return model.compute_head_logits(x).mean(1)

    train_on_mnist(data_directory, model, compute_training_loss, epoch_count=3)
    x, y = load_test_examples(data_directory, "mnist")
    threat = cm.Linf(0.15)
    attack = partial(attack_stochastic_model, model, compute_mean_logits, x, y, threat, 30, 6)
    return DefenseCase(model, x, y, threat, attack, is_stochastic=True)
