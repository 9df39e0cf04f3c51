import copy

import pytest
import torch
from support.training import CPU, build_session, build_small_net, generate_blobs
from torch import nn

from casemate.engine import Addon, Trainer
from casemate.methods import Fast
from casemate.models.execution.fast_path import apply_fast_path
from casemate.models.surrogate.cpu_kernels import use_fast_cpu_backward
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import fork_global_rng


def build_network_and_inputs(channels, kernel, padding, size, bias=True):
    with fork_global_rng(0, CPU):
        layers = nn.Conv2d(channels, 5, kernel, 2, padding, bias=bias), nn.Tanh(), nn.Flatten()
        model, x = nn.Sequential(*layers), torch.rand(3, channels, *size)
    return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)


def compute_derivatives(model, x):
    x = x.clone().requires_grad_()
    leaves = [x, *model.parameters()]
    outputs = model(x)
    first = torch.autograd.grad(outputs.square().sum(), leaves, create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)
    return outputs, *first, *second


@pytest.mark.parametrize("size", [(12, 12), (9, 14)])
@pytest.mark.parametrize(
    ("channels", "kernel", "padding", "bias"),
    [
        (1, 4, 1, True),
        (8, 4, 1, True),
        (3, 3, 1, False),
        (3, 7, 3, True),
        (2, (3, 4), 0, True),
        (4, 3, (4, 2), True),
    ],
)
def test_fast_cpu_backward_matches_two_orders_of_derivatives(channels, kernel, padding, bias, size):
    model, x = build_network_and_inputs(channels, kernel, padding, size, bias)
    model, x = model.double(), x.double()
    expected = compute_derivatives(model, x)
    with use_fast_cpu_backward(model):
        assert "Strided" in model[0](x.clone().requires_grad_()).grad_fn.name()
        torch.testing.assert_close(compute_derivatives(model, x), expected)


def test_fast_cpu_backward_supports_autocast_and_in_place_activations():
    model, x = build_network_and_inputs(3, 4, 1, (8, 8))
    model[1] = nn.ReLU(inplace=True)

    def compute_gradient():
        with torch.autocast("cpu"):
            outputs = model(x.requires_grad_())
        assert outputs.dtype == torch.bfloat16
        return torch.autograd.grad(outputs.sum(), x)

    expected = compute_gradient()
    with use_fast_cpu_backward(model):
        torch.testing.assert_close(compute_gradient(), expected, atol=0.01, rtol=0.01)


def test_fast_cpu_backward_lets_a_deep_copy_use_its_own_weights():
    model, x = build_network_and_inputs(1, 4, 1, (8, 8))
    with use_fast_cpu_backward(model):
        duplicate = copy.deepcopy(model).requires_grad_(False)
    for weight in duplicate.parameters():
        weight.zero_()
    assert not duplicate(x.requires_grad_()).any()


def test_fast_cpu_backward_is_removed_when_training_fails():
    class InterruptingAddon(Addon):
        def feed(self, session, batch):
            assert "forward" in vars(model[3]) and "forward" in vars(model[4])
            raise KeyboardInterrupt

    model = build_small_net()
    session, _ = build_session(model, *generate_blobs(8), Fast(), addons=(InterruptingAddon(),))
    session.model = apply_fast_path(session.model, FastPath(channels_last=True))
    with pytest.raises(KeyboardInterrupt):
        Trainer(session).run()
    assert "forward" not in vars(model[3]) and "forward" not in vars(model[4])
