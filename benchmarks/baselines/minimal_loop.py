"""A minimal adversarial training loop: the baseline for the engine's overhead."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from casemate.engine.optimisers import build_optimiser
from casemate.engine.schedules import SCHEDULES
from casemate.models.surrogate.cpu_kernels import use_fast_cpu_backward
from casemate.runtime.device import has_fast_bf16

BATCH_SIZE = 128


def train_minimal_loop(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    eps: float,
    epochs: int,
    steps: int,
    step_size: float,
    fast_backward: bool,
) -> None:
    """Train `model` with only the engine's optimiser, schedule, precision and memory format."""
    model.to(memory_format=torch.channels_last)
    optimiser = build_optimiser("muon", [model])
    peak_rates = [group["lr"] for group in optimiser.param_groups]
    batch_count, bf16 = math.ceil(len(x) / BATCH_SIZE), has_fast_bf16(x.device)

    def compute_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=bf16):
            logits = model(inputs.to(memory_format=torch.channels_last))
        return nn.functional.cross_entropy(logits.float(), labels)

    def run_pgd(clean: Tensor, labels: Tensor) -> Tensor:
        low, high = (clean - eps).clamp_min_(0), (clean + eps).clamp_max_(1)
        point = torch.empty_like(clean).uniform_(-eps, eps).add_(clean).clamp_(low, high)
        model.requires_grad_(False)
        for _ in range(steps):
            (gradient,) = torch.autograd.grad(compute_loss(point.requires_grad_(), labels), point)
            point = point.detach().add(gradient.sign(), alpha=step_size * eps).clamp_(low, high)
        model.requires_grad_(True)
        return point

    order = (
        indices
        for _ in range(epochs)
        for indices in torch.randperm(len(x)).tensor_split(batch_count)
    )
    with use_fast_cpu_backward(model) if fast_backward else nullcontext():
        for step, indices in enumerate(order):
            for group, peak_rate in zip(optimiser.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * SCHEDULES["linear"]((step + 0.5) / (epochs * batch_count))
            labels = y[indices]
            optimiser.zero_grad()
            compute_loss(run_pgd(x.index_select(0, indices), labels), labels).backward()
            optimiser.step()
    model.to(memory_format=torch.contiguous_format)
