import pytest
import torch
from support.models import WrappedNet
from support.training import (
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, one_hot

import casemate as cm
from casemate.attacks.goals import compute_kl_divergence
from casemate.methods import Alp, He, Ikl, Llr, Mart, Score
from casemate.methods.objectives.divergences import sum_pairwise_squares
from casemate.methods.objectives.linear_heads import compute_cosines
from casemate.methods.objectives.llr import MaximiseLinearityError
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import Randomness


def run_attack_and_loss(model, method, classes=3, count=30):
    session, batch = build_session(model, *generate_blobs(count, classes=classes), method)
    adversarial = session.method.perturb(session, batch)
    return session, batch, adversarial, session.method.loss(session, batch, adversarial)


def test_mart_doubles_the_cross_entropy_of_two_classes():
    model = build_linear_net(classes=2)
    _, batch, adversarial, losses = run_attack_and_loss(model, Mart(beta=0), classes=2)
    expected = 2 * cross_entropy(model(adversarial.x), batch.targets)
    torch.testing.assert_close(sum(losses.values()), expected)


def test_mart_weights_the_divergence_by_the_error_probability():
    model = build_linear_net()
    _, batch, adversarial, losses = run_attack_and_loss(model, Mart())
    error_probability = 1 - (-cross_entropy(model(batch.x), batch.targets, reduction="none")).exp()
    divergence = compute_kl_divergence(model(batch.x), model(adversarial.x))
    torch.testing.assert_close(losses["divergence"], 5 * (error_probability * divergence).mean())


@pytest.mark.parametrize("method", [Mart(), Alp(), Score(), Ikl(), Llr()], ids=type)
def test_objectives_have_finite_gradients_on_a_confidently_wrong_model(method):
    model = WrappedNet(build_linear_net(), after=lambda z: 1e4 * z)
    sum(run_attack_and_loss(model, method)[-1].values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_alp_penalises_a_common_logit_shift_that_kl_divergence_ignores():
    model = build_linear_net()
    with torch.no_grad():
        model[1].weight.copy_(model[1].weight[:1].clone())
    session, batch = build_session(model, *generate_blobs(30), Alp())
    moved = batch.with_inputs(batch.x + 0.05 * model[1].weight[0].sign().view(1, 6, 6))
    clean, shifted = model(batch.x), model(moved.x)
    pairing = session.method.loss(session, batch, moved)["pairing"]
    assert compute_kl_divergence(clean, shifted).max() < 1e-6 < 1e-3 < pairing
    torch.testing.assert_close(pairing, 0.5 * mse_loss(clean, shifted))


@pytest.mark.parametrize("aim", ["random", "least-likely"])
def test_alp_targets_a_wrong_class(aim):
    model = build_linear_net(classes=2)
    targeted, untargeted = (
        run_attack_and_loss(model, Alp(aim=item), classes=2)[2].x for item in (aim, "any")
    )
    torch.testing.assert_close(targeted, untargeted)


def test_score_is_the_squared_error_and_bounded():
    for gain in (1, 1e4):
        model = WrappedNet(build_linear_net(), after=lambda z, gain=gain: gain * z)
        _, batch, adversarial, losses = run_attack_and_loss(model, Score(beta=3))
        p, q = model(batch.x).softmax(1), model(adversarial.x).softmax(1)
        label = 0.05 + 0.85 * one_hot(batch.targets)
        expected = ((p - label).square() + 3 * (q - p).square()).sum(1).mean()
        torch.testing.assert_close(sum(losses.values()), expected)
        assert expected <= 2 + 2 * 3


def test_ikl_decoupled_terms_have_the_gradients_of_kl_divergence():
    z, other = Randomness(0).normal(torch.empty(2, 8, 5))
    z, other = z.requires_grad_(), other.requires_grad_()
    p = z.detach().softmax(1)
    decoupled = sum_pairwise_squares(z - other.detach(), p) / 4 + cross_entropy(
        other, p, reduction="none"
    )
    torch.testing.assert_close(
        torch.autograd.grad(decoupled.sum(), (z, other)),
        torch.autograd.grad(compute_kl_divergence(z, other).sum(), (z, other)),
    )


def test_ikl_weighs_pairs_by_the_last_epochs_class_means():
    model = build_linear_net(classes=4)  # The last class has no examples.
    session, batch, adversarial, _ = run_attack_and_loss(model, Ikl())
    session.method.before_epoch(session)
    soft = (model(batch.x) / 4).softmax(1).detach()
    class_means = torch.stack([soft[batch.targets == k].mean(0) for k in range(3)])
    torch.testing.assert_close(session.state["ikl.usual"][3], torch.full((4,), 0.25))
    w, d = class_means[batch.targets], model(batch.x) - model(adversarial.x)
    pairs = w[:, None] * w[:, :, None] * (d[:, None] - d[:, :, None]).square()
    gaps = session.method.loss(session, batch, adversarial)["gaps"]
    torch.testing.assert_close(gaps, 5 * pairs.sum((1, 2)).mean())


@pytest.mark.parametrize("curvature", [0.0, 3.0])
def test_llr_gap_of_a_quadratic_loss_is_half_its_curvature(curvature):
    class QuadraticLossNet(nn.Module):
        """Class 0 is so unlikely that its cross-entropy equals the second logit."""

        def __init__(self):
            super().__init__()
            self.slope = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

        def forward(self, x):
            loss = 40 + (self.slope * x + curvature / 2 * x**2).flatten(1).sum(1)
            return torch.stack([torch.zeros_like(loss), loss], 1)

    x = generate_blobs(10)[0].double()
    session, batch = build_session(QuadraticLossNet(), x, torch.zeros(10, dtype=torch.long), Llr())
    adversarial = session.method.perturb(session, batch)
    losses, delta = session.method.loss(session, batch, adversarial), (adversarial.x - x)
    assert losses["gap"].item() == pytest.approx(4 * curvature / 2 * 36 * 0.05**2, abs=1e-9)
    linear_term = (delta * (0.5 + curvature * x)).flatten(1).sum(1)
    torch.testing.assert_close(losses["slope"], 1.2 * linear_term.abs().mean())


def test_llr_measures_the_gap_without_dropout_or_bf16():
    session, batch = build_session(build_small_net().train(), *generate_blobs(20), Llr())
    session.model = session.model.replace(fast_path=FastPath(bf16=True))
    assert session.method.loss(session, batch, batch)["gap"] < 1e-5
    session.model.module.eval()
    loss = cross_entropy(session.model.module(batch.x), batch.targets, reduction="none")
    assert (
        MaximiseLinearityError(batch.x, loss, batch.x).observe(session.model, batch, False).max()
        < 1e-6
    )


def test_llr_differentiates_attention_twice():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model = nn.Sequential(nn.Flatten(1, 2), layer, build_linear_net()).train()
    run_attack_and_loss(model, Llr(steps=1))[-1]["slope"].backward()
    assert layer.self_attn.in_proj_weight.grad.any()


@pytest.mark.parametrize("beta", [None, 6])
def test_he_ignores_the_lengths_of_features_and_class_weights(beta):
    model = build_small_net().eval()
    session, batch, adversarial, before = run_attack_and_loss(model, He(beta=beta))
    model[4].register_forward_hook(lambda _, __, features: 7 * features)
    with torch.no_grad():
        model[-1].weight[1] *= 3
    torch.testing.assert_close(session.method.loss(session, batch, adversarial), before)


def test_he_subtracts_its_margin_from_the_true_class():
    session, batch, adversarial, losses = run_attack_and_loss(build_linear_net(), He())
    features = session.model.features(adversarial)[1]
    logits = 10 * (compute_cosines(session.model, features) - 0.2 * one_hot(batch.targets))
    torch.testing.assert_close(losses["adversarial"], cross_entropy(logits, batch.targets))


def test_he_model_predicts_by_cosines_after_loading(tmp_path):
    run = cm.harden(
        "mlp", generate_blobs(120), "linf:0.03", method=He(steps=2), epochs=2, out=tmp_path
    )
    loaded, x = cm.load(tmp_path), Randomness(0).uniform(torch.empty(200, 1, 6, 6))
    assert has_same_weights(loaded, run.model)
    features, weight = nn.Sequential(*list(loaded)[:-1])(x), loaded[-1].weight
    angles = torch.cosine_similarity(features[:, None], weight[None], dim=2)
    torch.testing.assert_close(loaded(x), angles * features.norm(dim=1, keepdim=True))


def test_he_rejects_a_model_that_does_not_end_in_its_last_linear_layer():
    for model in (WrappedNet(build_linear_net(), after=torch.tanh), build_linear_net(classes=1)):
        with pytest.raises(cm.CasemateError, match="one for each class"):
            build_session(model, *generate_blobs(10, classes=2), He())
