"""The gradients of the BPDA modes, against closed forms and against autograd."""

import gc
import weakref

import pytest
import torch
from support.models import WrappedNet, build_image_task
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.rewrites.catalogue import REWRITES, apply_rewrites
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.stages import attach_surrogate_gradient
from casemate.models.surrogate.bpda import BpdaMode
from casemate.models.surrogate.secant import HALF_WIDTH, SecantMode, UnrollingMode
from casemate.models.surrogate.smoothing import ReluSmoothing, SmoothingSites
from casemate.models.surrogate.trace import ForwardTrace

X = torch.tensor([[-3.0, -0.5, -0.25, 0.0, 0.25, 0.5, 3.0]])
PIXELS = torch.tensor([[0.0, 0.25, 0.5, 0.75, 1.0]])


def compute_gradient(function, x, half_width=1.0, mode_class=SecantMode):
    """Return the value of `function` at `x`, and its gradient with secants of `half_width`."""
    x = x.clone().requires_grad_()
    sites = SmoothingSites({x.shape[1:]: [torch.tensor(half_width / HALF_WIDTH)]}, smoothing=1.0)
    arguments = () if mode_class is BpdaMode else (sites,)
    mode = mode_class(*arguments, x, ForwardTrace(x, 2))
    with mode:
        output = function(mode.inputs.clone())
    output = mode.resolve_tensor(output)
    return output.detach(), torch.autograd.grad(output.sum(), x)[0]


def assign_positive_values(x):
    result = torch.zeros_like(x)
    result[x > 0] = x[x > 0]
    return result


RELU_SPELLINGS = {
    name: rewrite.function
    for name, rewrite in REWRITES.items()
    if rewrite.family == "relu" and "stack" not in name
} | {"assign_positive_values": assign_positive_values}


@pytest.mark.parametrize("name", RELU_SPELLINGS)
def test_secant_mode_gives_every_spelling_of_relu_one_gradient(name):
    value, gradient = compute_gradient(RELU_SPELLINGS[name], X)
    assert torch.equal(value, X.relu())
    torch.testing.assert_close(gradient, ((X + 1) / 2).clamp(0, 1))


def test_secant_mode_spreads_a_jump_over_its_width():
    _, gradient = compute_gradient(lambda x: (x > 0.1).float(), X, half_width=0.5)
    assert gradient.tolist() == [[0, 0, 1, 1, 1, 1, 0]]


@pytest.mark.parametrize(
    "function", [lambda x: x.clamp(0, 1), torch.abs, lambda x: x.square().sqrt()]
)
def test_secant_mode_stays_inside_the_pixel_bounds(function):
    torch.testing.assert_close(compute_gradient(function, PIXELS)[1], torch.ones_like(PIXELS))


@pytest.mark.parametrize("look_up", [lambda table, index: table[index], torch.take])
def test_secant_mode_gives_a_lookup_table_its_local_slope(look_up):
    table = 1 - 3 * torch.linspace(0, 1, 257)
    _, gradient = compute_gradient(lambda x: look_up(table, (256 * x).long()), PIXELS, 0.125)
    torch.testing.assert_close(gradient, torch.full_like(PIXELS, -3))


def test_secant_mode_follows_a_thermometer_code_through_integers():
    def count_levels(x):
        return 8 - functional.one_hot((8 * x).long(), 9).cumsum(-1).sum(-1).float()

    _, gradient = compute_gradient(count_levels, PIXELS, 0.25)
    assert (gradient > 0).all()


def test_secant_mode_keeps_the_gradient_of_a_broadcast_operand():
    _, gradient = compute_gradient(lambda x: 2 * (x - x.mean(1, keepdim=True)), X)
    torch.testing.assert_close(gradient, torch.zeros_like(X), atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode_class", [BpdaMode, SecantMode])
def test_bpda_mode_keeps_a_declared_surrogate_gradient(mode_class):
    _, gradient = compute_gradient(
        lambda x: attach_surrogate_gradient(x.round(), -2 * x), X, mode_class=mode_class
    )
    torch.testing.assert_close(gradient, torch.full_like(X, -2))


def test_bpda_mode_reconnects_examples_that_leave_torch_one_by_one():
    def run_round_trip(x):
        arrays = [(row * weight).numpy() for row, weight in zip(x, (2, 3), strict=True)]
        return torch.stack([torch.from_numpy(array.copy()) for array in arrays])

    _, gradient = compute_gradient(run_round_trip, X.repeat(2, 1), mode_class=BpdaMode)
    assert gradient[:, 0].tolist() == [2, 3]


HIDDEN_STEPS = [
    (name, position)
    for name, rewrite in REWRITES.items()
    for position in rewrite.positions
    if position in ("preactivation", "network") and "quantisation" not in name
]


@pytest.mark.parametrize(("name", "position"), HIDDEN_STEPS)
def test_bpda_mode_recovers_the_gradient_of_the_undefended_model(name, position):
    model, x, y = build_image_task()
    rewritten, _ = apply_rewrites(model, [(REWRITES[name], position)])
    batch = Batch.of(x[:4].requires_grad_(), y[:4])
    classifier = Classifier(rewritten.requires_grad_(False), batch)
    logits = classifier.replace_surrogate(backward="straight-through").logits(batch)
    expected = model(batch.x)
    torch.testing.assert_close(logits, expected)
    gradients = (torch.autograd.grad(z[:, 0].sum(), batch.x)[0] for z in (logits, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def descend_by_grad(x):
    variable = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(variable.square().sum(), variable)
    return (variable - 0.75 * gradient).detach()


def descend_by_optimiser(x):
    offset = torch.zeros_like(x, requires_grad=True)
    optimiser = torch.optim.SGD([offset], lr=0.75, foreach=False)
    (x + offset).square().sum().backward()
    optimiser.step()
    return x + offset.detach()


@pytest.mark.parametrize("purify", [descend_by_grad, descend_by_optimiser])
@pytest.mark.parametrize(("mode_class", "expected_slope"), [(SecantMode, 1), (UnrollingMode, -0.5)])
def test_unrolling_mode_differentiates_a_descent_step(purify, mode_class, expected_slope):
    value, gradient = compute_gradient(purify, X, mode_class=mode_class)
    torch.testing.assert_close(value, -0.5 * X)
    torch.testing.assert_close(gradient, torch.full_like(X, expected_slope))


def test_relu_smoothing_leaves_the_models_own_gradients_exact():
    x = X.clone().requires_grad_()
    with ReluSmoothing(SmoothingSites(None, smoothing=4.0)):
        (inner_gradient,) = torch.autograd.grad(x.relu().sum(), x)
    assert torch.equal(inner_gradient, (X > 0).float())


def test_relu_smoothing_is_unchanged_by_checkpointing():
    def compute_smoothed_gradient(function):
        x = X.clone().requires_grad_()
        with ReluSmoothing(SmoothingSites(None, smoothing=4.0)):
            output = function(x)
        return torch.autograd.grad(output.sum(), x)[0]

    def apply_layer(x):
        return (3 * x).relu().square()

    checkpointed = compute_smoothed_gradient(
        lambda x: checkpoint(apply_layer, x, use_reentrant=False)
    )
    assert torch.equal(checkpointed, compute_smoothed_gradient(apply_layer))


def test_classifier_hooks_keep_the_gradient_under_bpda():
    batch = Batch.of(X.clone().requires_grad_(), torch.zeros(1, dtype=torch.long))
    model = WrappedNet(nn.Linear(7, 2).requires_grad_(False), before=torch.round)
    classifier = Classifier(model, batch).replace_surrogate(backward="straight-through")
    _, features = classifier.features(batch)
    assert torch.equal(torch.autograd.grad(features.sum(), batch.x)[0], torch.ones_like(X))


def test_bpda_mode_is_freed_without_the_garbage_collector():
    model, x, y = build_image_task()
    model = WrappedNet(model.requires_grad_(False), after=nn.Softmax(1))
    batch = Batch.of(x[:4].requires_grad_(), y[:4])
    classifier = Classifier(model, batch).replace_surrogate(backward="secant", smoothing=1.0)
    gc.disable()
    try:
        reference = weakref.ref(classifier.run_surrogate(batch)[1])
        assert reference() is None
    finally:
        gc.enable()
