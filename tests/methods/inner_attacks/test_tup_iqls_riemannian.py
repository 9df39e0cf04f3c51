import pytest
import torch
from support.models import WrappedNet
from support.training import THREAT, build_linear_net, build_session, generate_blobs
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

import casemate as cm
from casemate.attacks.gradient.pgd import Fgsm
from casemate.methods import Iqls, Riemannian, Tup
from casemate.methods.inner_attacks.riemannian import compute_steepest_step


def perturb_inputs(model, method, threat=THREAT, data=None):
    session, batch = build_session(model, *(data or generate_blobs(12, classes=2)), method, threat)
    return session, batch, session.method.perturb(session, batch).x


@pytest.mark.parametrize("target", [0, 1])
def test_tup_adds_to_every_example_the_best_perturbation_towards_its_target(target):
    model = build_linear_net(classes=2)
    _, batch, adversarial_x = perturb_inputs(model, Tup(target=target, sample=4))
    best = THREAT.eps * (model[1].weight[target] - model[1].weight[1 - target]).sign()
    torch.testing.assert_close((adversarial_x - batch.x).flatten(1), best.expand(12, -1))


def test_tup_shares_one_perturbation_across_the_batch():
    model = WrappedNet(build_linear_net(), before=lambda x: (9 * x).sin())
    session, batch, adversarial_x = perturb_inputs(model, Tup())
    offsets = adversarial_x - batch.x
    assert offsets.abs().max() == pytest.approx(THREAT.eps, abs=1e-6)
    torch.testing.assert_close(offsets, offsets[:1].expand_as(offsets))
    loss = sum(session.method.loss(session, batch, batch.with_inputs(adversarial_x)).values())
    halves = [cross_entropy(model(x), batch.targets) / 2 for x in (batch.x, adversarial_x)]
    torch.testing.assert_close(loss, sum(halves))


def test_tup_samples_a_random_target_class_per_step():
    session, batch = build_session(
        build_linear_net(classes=2), *generate_blobs(12, classes=2), Tup()
    )
    signs = set()
    for session.step in range(8):
        signs.add(int((session.method.perturb(session, batch).x - batch.x).flatten()[0].sign()))
    assert signs == {-1, 1}


def test_tup_validates_against_a_universal_perturbation():
    """One offset can push only one of two classes over the boundary between them."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2))
    with torch.no_grad():
        model[1].weight.copy_(torch.tensor([[-1.0], [1.0]]))
        model[1].bias.copy_(torch.tensor([18.0, -18.0]))
    y = (torch.arange(12) < 4).long()
    x = (0.49 + 0.02 * y).view(-1, 1, 1, 1).repeat(1, 1, 6, 6)
    session, _ = build_session(model, x, y, Tup())
    metrics = session.method.validate(session)
    assert (metrics["clean"], metrics["robust"]) == (1, 0)
    assert metrics[Tup.judged_by] == pytest.approx(1 / 3)


def test_tup_rejects_an_out_of_range_target():
    with pytest.raises(cm.CasemateError, match=r"target must be .* got 3"):
        perturb_inputs(build_linear_net(), Tup(target=3))


def generate_quantised_data():
    return torch.randint(256, (12, 1, 6, 6)) / 255, torch.arange(12) % 2


@pytest.mark.parametrize(("eps", "levels"), [(8 / 255, 8), (0.1, 25)])
def test_iqls_reaches_the_best_point_of_the_grid_for_a_linear_model(eps, levels):
    model = build_linear_net(classes=2)
    _, batch, adversarial_x = perturb_inputs(model, Iqls(), cm.Linf(eps), generate_quantised_data())
    direction = (model[1].weight[1 - batch.targets] - model[1].weight[batch.targets]).sign()
    best = (255 * batch.x + levels * direction.view_as(adversarial_x)).clamp(0, 255).round()
    torch.testing.assert_close(255 * adversarial_x, best, rtol=0, atol=1e-3)


def test_iqls_stays_on_the_grid_and_never_lowers_the_loss():
    model, data = (
        WrappedNet(build_linear_net(), before=lambda x: (150 * x).sin()),
        generate_quantised_data(),
    )
    losses = []
    for steps in range(1, 9):
        _, batch, adversarial_x = perturb_inputs(model, Iqls(steps=steps, step_size=0.5), data=data)
        assert THREAT.around(batch).contains(adversarial_x).all()
        torch.testing.assert_close(
            255 * adversarial_x, (255 * adversarial_x).round(), rtol=0, atol=1e-3
        )
        losses.append(cross_entropy(model(adversarial_x), batch.targets, reduction="none"))
    gains = torch.stack(losses).diff(dim=0)
    assert (gains >= 0).all()
    assert ((gains[:-1] == 0) & (gains[1:] > 0)).any(), "A smaller move follows one that failed."


@pytest.mark.parametrize("threat", [cm.L2(0.5), cm.Linf(0.5 / 255)], ids=str)
def test_iqls_rejects_l2_and_an_epsilon_below_one_level(threat):
    with pytest.raises(cm.CasemateError, match="iqls cannot train against"):
        perturb_inputs(build_linear_net(), Iqls(), threat)


@pytest.mark.parametrize("threat", [THREAT, cm.L2(0.2)], ids=str)
def test_riemannian_step_equals_fgsm_at_zero_curvature(threat):
    session, batch, adversarial_x = perturb_inputs(
        build_linear_net(classes=2), Riemannian(), threat
    )
    torch.testing.assert_close(adversarial_x, session.attack(batch, Fgsm()).x)


def test_riemannian_step_in_l2_follows_the_natural_gradient():
    _, batch = build_session(build_linear_net(), *generate_blobs(12), Riemannian())
    gradient, metric = torch.randn_like(batch.x), 1 + 9 * torch.rand_like(batch.x)
    move = compute_steepest_step(cm.L2(0.2).around(batch), gradient, metric).flatten(1)
    torch.testing.assert_close(
        cosine_similarity(move, (gradient / metric).flatten(1)), torch.ones(12)
    )
    gradient = gradient.flatten(1)
    torch.testing.assert_close((move * gradient).sum(1), 0.2 * gradient.norm(dim=1))


class DiagonalHessianNet(nn.Module):
    """The loss of class 0 has the diagonal Hessian `curvatures`."""

    def __init__(self, curvatures):
        super().__init__()
        self.curvatures = nn.Parameter(curvatures)

    def forward(self, x):
        logit = (x + self.curvatures * (x - 0.5).square() / 2).sum(1)
        return torch.stack([0 * logit, logit], 1)


def test_riemannian_metric_is_the_damped_absolute_curvature():
    curvatures, data = (
        torch.tensor([0.0, 30, -30, 80]),
        (torch.full((2, 4), 0.5), torch.zeros(2).long()),
    )
    session, batch, adversarial_x = perturb_inputs(
        DiagonalHessianNet(curvatures), Riemannian(damping=0.5), data=data
    )
    metric = 1 + THREAT.eps * curvatures.abs() / 0.5
    measured = session.method.estimate_metric(session.problem(batch), torch.ones(2, 4))
    torch.testing.assert_close(measured, metric.expand(2, -1))
    lengths = THREAT.eps * metric.rsqrt() / metric.rsqrt().mean()
    torch.testing.assert_close(adversarial_x - batch.x, lengths.expand(2, -1))


def test_riemannian_step_is_zero_without_a_gradient():
    _, batch, adversarial_x = perturb_inputs(
        WrappedNet(build_linear_net(), before=lambda x: 0 * x), Riemannian()
    )
    assert torch.equal(adversarial_x, batch.x)
