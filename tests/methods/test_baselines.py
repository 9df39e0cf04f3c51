import copy

import pytest
import torch
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
)
from torch.nn.functional import cross_entropy, softplus

import casemate as cm
from casemate.methods import Awp, Ema, FgsmAt, Free, NFgsm, PgdAt, Standard, Trades

EPS = THREAT.eps


def build_sgd_factory(rate):
    return lambda parameters: torch.optim.SGD(parameters, lr=rate)


def compute_losses(session, batch):
    return session.method.loss(session, batch, session.method.perturb(session, batch))


def compute_logistic_worst_case(model, x, y, eps):
    layer = model[1]
    w, b = layer.weight[1] - layer.weight[0], layer.bias[1] - layer.bias[0]
    return softplus(eps * w.abs().sum() - (2 * y - 1) * (x.flatten(1) @ w + b)).mean()


@pytest.mark.parametrize("method", [FgsmAt(clean_weight=0), PgdAt(steps=4, step_size=0.5)])
def test_adversarial_loss_of_logistic_regression_matches_the_closed_form(method):
    model, (x, y) = build_linear_net(classes=2), generate_blobs(40, classes=2)
    losses = compute_losses(*build_session(model, x, y, method))
    assert losses.keys() == {"adversarial"}
    torch.testing.assert_close(losses["adversarial"], compute_logistic_worst_case(model, x, y, EPS))


def test_fgsm_at_mixes_clean_and_adversarial_losses_equally():
    model, (x, y) = build_linear_net(classes=2), generate_blobs(40, classes=2)
    losses = compute_losses(*build_session(model, x, y, FgsmAt()))
    torch.testing.assert_close(losses["clean"], cross_entropy(model(x), y) / 2)
    torch.testing.assert_close(
        losses["adversarial"], compute_logistic_worst_case(model, x, y, EPS) / 2
    )


def test_standard_training_takes_no_input_gradient():
    session, batch = build_session(build_small_net(), *generate_blobs(20), Standard())
    session.method.step(session, batch)
    assert (session.model.passes.backward, session.updates) == (0, 1)


def test_n_fgsm_reaches_three_epsilons_with_one_gradient_and_stays_in_bounds():
    x, y = generate_blobs(200)
    x[:, 0, 0] = 1
    session, batch = build_session(build_small_net(), x, y, NFgsm())
    adversarial = session.method.perturb(session, batch).x
    assert 2.95 * EPS < (adversarial - x).abs().max() <= 3 * EPS + 1e-6
    assert adversarial.max() == 1
    assert session.model.passes.backward == len(x)


@pytest.mark.parametrize(
    ("method", "threat", "max_offset"),
    [
        (NFgsm(), cm.Linf(0.3), 0.45),
        (NFgsm(noise=2), cm.Linf(0.3), 0.9),
        (NFgsm(), cm.Linf(0.3, bounds=(0, 10)), 0.9),
    ],
)
def test_n_fgsm_reduces_its_noise_at_a_large_epsilon(method, threat, max_offset):
    x, y = generate_blobs(200)
    session, batch = build_session(build_linear_net(), 0 * x, y, method, threat)
    assert float(method.perturb(session, batch).x.max()) == pytest.approx(max_offset, abs=0.01)


def test_trades_attacks_without_labels():
    x, y = generate_blobs(30)
    results = []
    for labels in (y, y.roll(1)):
        session, batch = build_session(build_small_net(), x, labels, Trades())
        results.append(session.method.perturb(session, batch).x)
    assert torch.equal(*results)
    assert (results[0] - x).abs().mean() > 0.8 * EPS


@pytest.mark.parametrize("beta", [0, 6])
def test_trades_gradient_flows_through_both_predictions(beta):
    model, (x, y) = build_linear_net(), generate_blobs(30)
    session, batch = build_session(model, x, y, Trades(beta=beta))
    adversarial = session.method.perturb(session, batch)
    actual = sum(session.method.loss(session, batch, adversarial).values())
    p, q = model(x).softmax(1), model(adversarial.x).softmax(1)
    expected = cross_entropy(model(x), y) + beta * (p * (p / q).log()).sum(1).mean()
    gradients = [torch.autograd.grad(loss, model[1].weight) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_trades_is_finite_on_saturated_logits():
    model = build_linear_net()
    model[1].bias.data = torch.tensor([200.0, 0, 0])
    session, batch = build_session(model, *generate_blobs(30), Trades())
    losses = session.differentiate(lambda: compute_losses(session, batch))
    assert all(t.isfinite().all() for t in (*losses.values(), model[1].weight.grad))


def test_free_replays_a_batch_starting_clean_and_carries_the_perturbation_over():
    model, (x, y) = build_linear_net(), generate_blobs(20)
    session, batch = build_session(model, x, y, Free(replays=4))
    recorded, backward_passes = [], []
    model.register_forward_pre_hook(lambda _, args: recorded.append(args[0].detach().clone()))
    model[1].weight.register_hook(backward_passes.append)
    session.method.step(session, batch)
    assert len(recorded) == len(backward_passes) == session.updates == 4
    assert torch.equal(recorded[0], x)
    torch.testing.assert_close((recorded[1] - x).abs(), torch.full_like(x, EPS))
    carried = session.state["free.offsets.0"]
    session.method.step(session, batch.select(slice(5, 20)))
    torch.testing.assert_close(recorded[4] - x[5:], carried[:15])


def test_awp_perturbs_each_layer_by_gamma_to_raise_the_loss_and_restores_it():
    model, (x, y) = build_small_net(), generate_blobs(30)
    model[5].p = 0
    options = {"addons": (Awp(gamma=0.02),), "optimiser": build_sgd_factory(0)}
    session, batch = build_session(model.train(), x, y, Standard(), **options)
    before, recorded, losses = copy.deepcopy(model), [], []

    def compute_objective():
        recorded.append(copy.deepcopy(model))
        losses.append(cross_entropy(model(batch.x), y))
        return {"clean": losses[-1]}

    session.update(compute_objective)
    assert losses[1] > losses[0]
    for start, shifted, end in zip(
        *(m.parameters() for m in (before, recorded[1], model)), strict=True
    ):
        size = float((shifted - start).detach().norm())
        assert size == pytest.approx(0.02 * float(start.detach().norm()) * (start.ndim > 1), 1e-3)
        assert torch.equal(end, start)
    assert model[1].num_batches_tracked == 1


def test_awp_steps_from_the_old_weights_along_the_gradient_at_the_perturbed_ones():
    model, (x, y) = build_linear_net(), generate_blobs(30)
    reference, start = copy.deepcopy(model), model[1].weight.detach().clone()
    options = {"addons": (Awp(gamma=0.1),), "optimiser": build_sgd_factory(0.5)}
    session, batch = build_session(model, x, y, Standard(), **options)
    session.method.step(session, batch)

    def compute_gradient():
        return torch.autograd.grad(cross_entropy(reference(x), y), reference[1].weight)[0]

    reference[1].weight.data += 0.1 * start.norm() * compute_gradient() / compute_gradient().norm()
    torch.testing.assert_close(model[1].weight.detach(), start - 0.5 * compute_gradient())


@pytest.mark.parametrize("decay", [0, 0.3, 0.995])
def test_ema_evaluates_the_average_and_trains_the_live_weights(decay):
    model, ema = build_linear_net(), Ema(decay=decay)
    session, batch = build_session(model, *generate_blobs(30), Standard(), addons=(ema,))
    weight = model[1].weight
    average = weight.detach().clone()
    for update in range(1, 6):
        session.method.step(session, batch)
        effective_decay = min(decay, (1 + update) / (10 + update))
        average = effective_decay * average + (1 - effective_decay) * weight.detach()
    live = weight.detach().clone()
    with ema.evaluating(session):
        torch.testing.assert_close(weight.detach(), average)
    assert torch.equal(weight, live)


def test_fgsm_at_in_a_union_uses_the_worst_member_for_each_example():
    model, (x, y) = build_linear_net(classes=2), generate_blobs(40, classes=2)
    for union in (cm.Linf(0.01) | cm.L2(0.2), cm.Linf(0.05) | cm.L2(0.05)):
        losses = []
        for threat in (union, *union.members):
            losses.append(
                compute_losses(*build_session(model, x, y, FgsmAt(), threat))["adversarial"]
            )
        torch.testing.assert_close(losses[0], max(losses[1:]))


def test_ema_restores_the_live_weights_if_evaluation_raises():
    model, ema = build_linear_net(), Ema()
    session, batch = build_session(model, *generate_blobs(30), Standard(), addons=(ema,))
    session.method.step(session, batch)
    live = model[1].weight.detach().clone()
    with pytest.raises(KeyboardInterrupt), ema.evaluating(session):
        assert not torch.equal(model[1].weight, live)
        raise KeyboardInterrupt
    assert torch.equal(model[1].weight, live)


def test_awp_restores_the_weights_if_the_update_raises():
    model, awp = build_linear_net(), Awp()
    session, batch = build_session(model, *generate_blobs(30), Standard(), addons=(awp,))
    original = model[1].weight.detach().clone()

    def interrupt_update():
        assert not torch.equal(model[1].weight, original)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        awp.around_update(session, lambda: compute_losses(session, batch), interrupt_update)
    assert torch.equal(model[1].weight, original)
