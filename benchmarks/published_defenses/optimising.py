"""Defences that run an optimiser at test time. Croce et al. 2022 evaluate all three."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.networks import CLASS_COUNT, build_two_conv_net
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
    train_on_mnist,
)


class AntiAdversary(nn.Module):
    """Takes signed gradient steps that increase the confidence in the predicted class."""

    def __init__(self, network: nn.Module, step_count: int = 2, step_size: float = 0.15) -> None:
        super().__init__()
        self.network, self.step_count, self.step_size = network, step_count, step_size

    def forward(self, x: Tensor) -> Tensor:
        inputs = x.detach()
        pseudo_labels = self.network(inputs).argmax(1)
        delta = torch.zeros_like(inputs)
        with torch.enable_grad():
            for _ in range(self.step_count):
                logits = self.network(inputs + delta.requires_grad_())
                loss = F.cross_entropy(logits, pseudo_labels, reduction="sum")
                (gradient,) = torch.autograd.grad(loss, delta)
                delta = delta.detach() - self.step_size * gradient.sign()
        return self.network(x + delta)


def build_anti_adversary(data_directory: Path) -> DefenseCase:
    """After Alfarra et al. 2022, with a step size scaled to this network.

    The decision boundary is nearly that of the static network, so the attack transfers from it,
    and then uses the defended model's own gradient.
    """
    network = load_network(data_directory, "cifar10_resnet2b")
    model = AntiAdversary(network, step_size=4 / 255).eval()
    x, y = load_test_examples(data_directory, "cifar10")
    threat = cm.Linf(4 / 255)
    surrogates = [network, smooth_relu_gradients(network), model]
    attack = partial(attack_deterministic_model, model, surrogates, x, y, threat, step_count=30)
    return DefenseCase(model, x, y, threat, attack)


class SelfSupervisedPurifier(nn.Module):
    """Minimises the reconstruction error of an auxiliary decoder, then classifies the result."""

    def __init__(self, step_count: int = 3, step_size: float = 0.07) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        )
        self.classifier = nn.Linear(128, CLASS_COUNT)
        self.decoder = nn.Sequential(nn.Linear(128, 784), nn.Sigmoid())
        self.step_count, self.step_size = step_count, step_size

    def compute_auxiliary_loss(self, x: Tensor) -> Tensor:
        return (self.decoder(self.encoder(x)) - x.flatten(1)).square().sum()

    @torch.enable_grad()
    def purify_inputs(self, x: Tensor) -> Tensor:
        for _ in range(self.step_count):
            x = x.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.compute_auxiliary_loss(x), x)
            x = (x - self.step_size * gradient.sign()).clamp(0, 1)
        return x.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.encoder(self.purify_inputs(x)))


def build_soap(data_directory: Path) -> DefenseCase:
    """After SOAP (Shi et al. 2021): the reconstruction task, with one purification budget.

    The attacks are BPDA averaged over the purifier's iterates, as in Croce et al., and
    backpropagation through the unrolled purifier with a tanh gradient for the sign.
    """
    model = SelfSupervisedPurifier()

    def compute_training_loss(x: Tensor, y: Tensor) -> Tensor:
        features = model.encoder((x + 0.5 * torch.randn_like(x)).clamp(0, 1))
        reconstruction_loss = F.mse_loss(model.decoder(features), x.flatten(1))
        return F.cross_entropy(model.classifier(features), y) + 100 * reconstruction_loss

    def compute_trajectory_logits(x: Tensor) -> Tensor:
        logits = model.classifier(model.encoder(x))
        for _ in range(model.step_count):
            (gradient,) = torch.autograd.grad(model.compute_auxiliary_loss(x), x)
            x = attach_gradient((x - model.step_size * gradient.sign()).clamp(0, 1), x)
            logits = logits + model.classifier(model.encoder(x))
        return logits

    def compute_unrolled_logits(x: Tensor) -> Tensor:
        for _ in range(model.step_count):
            loss = model.compute_auxiliary_loss(x)
            (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
            x = x - model.step_size * attach_gradient(gradient.sign(), (3 * gradient).tanh())
            x = attach_gradient(x.clamp(0, 1), x)
        return model.classifier(model.encoder(x))

    train_on_mnist(data_directory, model, compute_training_loss, epoch_count=5)
    x, y = load_test_examples(data_directory, "mnist")
    threat = cm.Linf(0.15)
    surrogates = [compute_unrolled_logits, compute_trajectory_logits]
    attack = partial(
        attack_deterministic_model, model, surrogates, x, y, threat, step_count=100, restart_count=2
    )
    return DefenseCase(model, x, y, threat, attack)


class PrincipalResidual(nn.Module):
    """Returns the component of a state that is orthogonal to the principal subspace."""

    def __init__(self, states: Tensor, rank: int) -> None:
        super().__init__()
        self.register_buffer("mean", states.flatten(1).mean(0))
        self.register_buffer("basis", torch.pca_lowrank(states.flatten(1), rank, niter=4)[2])

    def forward(self, state: Tensor) -> Tensor:
        centered = state.flatten(1) - self.mean
        return (centered - centered @ self.basis @ self.basis.T).view_as(state)


class ClosedLoopControl(nn.Module):
    """Adds a control to each block's input, optimised by Adam to minimise the residuals."""

    def __init__(
        self,
        blocks: list[nn.Module],
        training_inputs: Tensor,
        ranks: list[int],
        step_count: int = 2,
        learning_rate: float = 0.07,
    ) -> None:
        super().__init__()
        self.blocks, self.residuals = nn.ModuleList(blocks), nn.ModuleList()
        self.step_count, self.learning_rate = step_count, learning_rate
        self.state_shapes, state = [], training_inputs
        for block, rank in zip(blocks, ranks, strict=True):
            self.residuals.append(PrincipalResidual(state, rank))
            self.state_shapes.append(state.shape[1:])
            state = block(state)

    def propagate_state(self, state: Tensor, controls: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the logits and the sum of squared residuals."""
        loss = 0
        for block, residual, control in zip(self.blocks, self.residuals, controls, strict=True):
            state = state + control
            loss = loss + residual(state).square().sum()
            state = block(state)
        return state, loss

    def create_controls(self, x: Tensor) -> list[Tensor]:
        return [x.new_zeros(len(x), *shape, requires_grad=True) for shape in self.state_shapes]

    @torch.enable_grad()
    def optimise_controls(self, x: Tensor) -> list[Tensor]:
        controls = self.create_controls(x)
        optimizer = torch.optim.Adam(controls, self.learning_rate)
        for _ in range(self.step_count):
            optimizer.zero_grad()
            self.propagate_state(x.detach(), controls)[1].backward()
            optimizer.step()
        return [control.detach() for control in controls]

    def forward(self, x: Tensor) -> Tensor:
        return self.propagate_state(x, self.optimise_controls(x))[0]


def build_closed_loop_control(data_directory: Path) -> DefenseCase:
    """After Chen et al. 2021: linear embeddings at three depths, and two iterations.

    The attacks are BPDA with constant controls, as in Croce et al., and BPDA with the gradient of
    a partial projection onto each subspace, which the controls approximate.
    """
    network = build_two_conv_net(1, 28)
    train_on_mnist(data_directory, network)
    training_inputs, _ = load_training_examples(data_directory, "mnist", 3000)
    blocks = [network[:4], network[4:7], network[7:]]
    model = ClosedLoopControl(blocks, training_inputs, ranks=[64, 64, 20]).eval()

    def compute_projected_logits(state: Tensor, projection_weight: float) -> Tensor:
        controls = model.optimise_controls(state)
        for block, residual, control in zip(blocks, model.residuals, controls, strict=True):
            projected = state - projection_weight * residual(state)
            state = block(attach_gradient(state + control, projected))
        return state

    x, y = load_test_examples(data_directory, "mnist")
    threat = cm.L2(1.6)
    surrogates = [partial(compute_projected_logits, projection_weight=w) for w in (0.6, 0.3, 0.0)]
    attack = partial(attack_deterministic_model, model, surrogates, x, y, threat, step_count=30)
    return DefenseCase(model, x, y, threat, attack)
