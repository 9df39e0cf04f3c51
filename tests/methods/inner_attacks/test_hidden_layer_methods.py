import copy

import pytest
import torch
from support.training import (
    CPU,
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn
from torch.nn.functional import cross_entropy, relu
from torch.utils.checkpoint import checkpoint

import casemate as cm
from casemate.methods import Anp, FgsmAt, Layerwise, Sads, Standard
from casemate.methods.shared.activations import HiddenOffsets
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import compute_lp_norms, normalise_examples

EPS = THREAT.eps
ZERO_LEARNING_RATE = {"optimiser": lambda parameters: torch.optim.SGD(parameters, 0)}


def apply_relu_in_place(x):
    x.relu_()
    return x


class SharedActivationNet(nn.Module):
    """A three-layer network that uses one activation function twice."""

    def __init__(self, activate=relu):
        super().__init__()
        with fork_global_rng(0, CPU):
            self.first = nn.Linear(36, 16)
            self.second = nn.Linear(16, 8)
            self.last = nn.Linear(8, 3)
        self.activate = activate

    def forward(self, x):
        return self.last(self.activate(self.second(self.activate(self.first(x.flatten(1))))))


def compute_reference_loss(net, x, y, offsets):
    """Return the loss with `offsets` on the input and both layers, and its gradient at each."""
    offsets = [offset.detach().requires_grad_() for offset in offsets]
    first = relu(net.first((x + offsets[0]).flatten(1))) + offsets[1]
    loss = cross_entropy(net.last(relu(net.second(first)) + offsets[2]), y)
    return loss, torch.autograd.grad(loss, offsets, retain_graph=True)


def build_zero_offsets(x):
    return [torch.zeros_like(x), torch.zeros(len(x), 16), torch.zeros(len(x), 8)]


def record_inputs(layer):
    recorded = []
    layer.register_forward_pre_hook(lambda _, args: recorded.append(args[0].detach().clone()))
    return recorded


def run_one_step(model, method):
    session, batch = build_session(model, *generate_blobs(30), method)
    with fork_global_rng(0, CPU):
        session.method.step(session, batch)
    return model


@pytest.mark.parametrize("activate", [relu, nn.ReLU(), nn.ReLU(inplace=True), apply_relu_in_place])
def test_hidden_offsets_support_every_form_of_activation(activate):
    model, (x, y) = SharedActivationNet(activate), generate_blobs(30)
    offsets = [build_zero_offsets(x)[0], torch.full((30, 16), -0.2), torch.full((30, 8), 0.3)]
    session, batch = build_session(model, x, y, Standard())
    hidden = HiddenOffsets(range(1, 3), {1: offsets[1], 2: offsets[2]})
    actual = cross_entropy(hidden.compute_logits(session, batch), y)
    actual.backward()
    loss, gradients = compute_reference_loss(model, x, y, offsets)
    torch.testing.assert_close(actual, loss)
    torch.testing.assert_close(hidden.gradients, {1: gradients[1], 2: gradients[2]})


def test_anp_accumulates_noise_over_the_replays_and_starts_each_batch_clean():
    model, (x, y) = SharedActivationNet(), generate_blobs(30)
    method = Anp(replays=3, step_size=0.5, hidden_share=2, memory=0.7, depth=1)
    session, batch = build_session(model, x, y, method, **ZERO_LEARNING_RATE)
    offsets, expected, recorded = build_zero_offsets(x), [], record_inputs(model.last)
    for _ in range(3):
        _, gradients = compute_reference_loss(model, x, y, offsets)
        expected.append(recorded.pop())
        moves = (
            0.5 * EPS * gradients[0].sign(),
            2 * 0.5 * 6 * EPS * normalise_examples(gradients[1], 2),
            0,
        )
        offsets = [0.7 * offset + move for offset, move in zip(offsets, moves, strict=True)]
    for _ in range(2):
        session.method.step(session, batch)
    torch.testing.assert_close(recorded, expected * 2)
    assert session.updates == 6


@pytest.mark.parametrize(
    ("method", "plain"),
    [
        (Anp(replays=1), Standard()),
        (Layerwise(layer=0), FgsmAt(clean_weight=0)),
        (Sads(dropout=0), FgsmAt(clean_weight=0)),
    ],
)
def test_hidden_layer_methods_without_noise_equal_their_baselines(method, plain):
    assert has_same_weights(
        run_one_step(build_small_net().train(), method),
        run_one_step(build_small_net().train(), plain),
    )
    assert not has_same_weights(
        run_one_step(build_small_net().train(), type(method)()),
        run_one_step(build_small_net(), plain),
    )


@pytest.mark.parametrize("layer", [1, 2])
def test_layerwise_takes_the_sign_step_that_gains_as_much_as_one_in_the_input(layer):
    model, (x, y) = SharedActivationNet(), generate_blobs(30)
    session, batch = build_session(model, x, y, Layerwise(layer=layer))
    actual = session.method.loss(session, batch, session.method.perturb(session, batch))
    actual = actual["adversarial"]
    offsets = build_zero_offsets(x)
    _, gradients = compute_reference_loss(model, x, y, offsets)
    size = EPS * compute_lp_norms(gradients[0], 1) / compute_lp_norms(gradients[layer], 1)
    offsets[layer] = size[:, None] * gradients[layer].sign()
    loss, _ = compute_reference_loss(model, x, y, offsets)
    assert loss > cross_entropy(model(x), y)
    torch.testing.assert_close(actual, loss)
    torch.testing.assert_close(
        *(torch.autograd.grad(t, model.first.weight) for t in (actual, loss))
    )


@pytest.mark.parametrize(("progress", "rate"), [(0, 0.6), (0.25, 0.3), (0.5, 0), (0.99, 0)])
def test_sads_drops_channels_and_units_at_a_decaying_rate(progress, rate):
    with fork_global_rng(0, CPU):
        model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, 8))
        model += nn.Sequential(nn.Tanh(), nn.Linear(8, 3))
        session, batch = build_session(model, *generate_blobs(300), Sads(dropout=0.6, until=0.5))
        full_maps = model[:2](batch.x).flatten(2)
        session.progress, maps, units = progress, record_inputs(model[2]), record_inputs(model[5])
        session.method.loss(session, batch, batch)
    is_kept = maps[0].flatten(2).any(2, keepdim=True)
    torch.testing.assert_close(maps[0].flatten(2), full_maps * is_kept / (1 - rate))
    for mask in (is_kept, units[0] != 0):
        assert mask.float().mean() == pytest.approx(1 - rate, abs=0.04)


@pytest.mark.parametrize("method", [Sads(), Anp(), Layerwise()])
def test_hidden_layer_methods_train_every_layer_in_bf16_and_leave_no_hooks(method):
    model, (x, y) = SharedActivationNet(nn.ReLU(inplace=True)), generate_blobs(30)
    session, batch = build_session(model, x, y, method)
    session.model = session.model.replace(fast_path=FastPath(bf16=True))
    before = copy.deepcopy(model)
    session.method.step(session, batch)
    for new, old in zip(model.parameters(), before.parameters(), strict=True):
        assert new.isfinite().all() and not torch.equal(new, old)
    before.load_state_dict(model.state_dict())
    assert torch.equal(model.train()(x), before(x))
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("method", [Anp(), Layerwise()])
def test_hidden_layer_methods_drop_their_noise_after_a_rescue(method):
    model, (x, y) = SharedActivationNet(), generate_blobs(30)
    session, batch = build_session(model, x, y, method)
    session.method.step(session, batch)
    batch = session.method.feed(session, batch)
    rescued = session.attack(batch, method.rescue)
    loss = session.method.loss(session, batch, rescued)["adversarial"]
    torch.testing.assert_close(loss, cross_entropy(model(rescued.x), y))


@pytest.mark.parametrize(
    ("model", "method", "message"),
    [
        (build_linear_net(), Sads(), "sads found no activation"),
        (build_linear_net(), Anp(), "anp found no activation"),
        (SharedActivationNet(), Layerwise(layer=3), "no activation number 3"),
    ],
)
def test_hidden_layer_methods_reject_a_model_without_the_activation(model, method, message):
    with pytest.raises(cm.CasemateError, match=message):
        run_one_step(model, method)


@pytest.mark.parametrize("method", [Sads(), Anp(), Layerwise()], ids=lambda method: method.name)
def test_hidden_layer_methods_reject_gradient_checkpointing(method):
    model = SharedActivationNet(lambda x: checkpoint(relu, x, use_reentrant=False))
    with pytest.raises(cm.CasemateError, match="gradient checkpointing"):
        run_one_step(model, method)
