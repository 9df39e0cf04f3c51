import pytest
import torch
from support.training import build_linear_net, build_session, generate_blobs
from torch.nn.functional import cross_entropy

import casemate as cm
from casemate.methods import Consistency, Gaussian


def build_recording_session(method, threat=None, classes=3):
    model, (x, y), recorded = (
        build_linear_net(classes=classes),
        generate_blobs(60, classes=classes),
        [],
    )
    session, batch = build_session(model, x, y, method, threat or cm.L2(0.2))
    model.register_forward_pre_hook(lambda _, args: recorded.append(args[0].detach()))
    return session, batch, recorded


def test_gaussian_samples_fresh_unclipped_noise_at_each_step():
    session, batch, recorded = build_recording_session(Gaussian(sigma=0.5))
    for _ in range(2):
        session.method.step(session, batch)
    first, second = (noisy - batch.x for noisy in recorded)
    assert float(first.std()) == pytest.approx(0.5, rel=0.05)
    assert abs(torch.cosine_similarity(first.flatten(), second.flatten(), 0)) < 0.1
    assert recorded[0].max() > 1 and session.model.passes.backward == 0


def test_smoothadv_reuses_its_noise_and_finds_the_worst_case_of_a_linear_model():
    session, batch, recorded = build_recording_session(Gaussian(steps=2, draws=4), classes=2)
    adversarial = session.method.perturb(session, batch)
    session.method.loss(session, batch, adversarial)
    weight = session.model.module[1].weight.detach()
    direction = weight[1 - batch.targets] - weight[batch.targets]
    change = adversarial.x - batch.x
    torch.testing.assert_close(
        change.flatten(1), 0.2 * direction / direction.norm(dim=1, keepdim=True)
    )
    torch.testing.assert_close(recorded[-1] - recorded[0], change.repeat_interleave(4, 0))


def test_consistency_loss_and_gradient_match_the_paper():
    session, batch, recorded = build_recording_session(Consistency(draws=3, weight=7))
    actual = session.method.loss(session, batch, session.method.perturb(session, batch))
    model = session.model.module
    logits = model(recorded[0])
    p = logits.softmax(1).view(len(batch), 3, -1)
    mean = p.mean(1, keepdim=True)
    expected = {
        "noisy": cross_entropy(logits, batch.targets.repeat_interleave(3)),
        "divergence": 7 * (mean * (mean / p).log()).sum(2).mean(),
        "entropy": -0.5 * (mean * mean.log()).sum(2).mean(),
    }
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(sum(item.values()), model[1].weight) for item in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_gaussian_validates_under_noise_and_against_the_full_threat():
    def run_validation(sigma, eps):
        session, batch, _ = build_recording_session(Gaussian(sigma=sigma), cm.L2(eps))
        centres = torch.stack([batch.x[batch.targets == k].mean(0).flatten() for k in range(3)])
        layer = session.model.module[1]
        layer.weight.data, layer.bias.data = centres, -centres.square().sum(1) / 2
        session.threat = session.threat.scaled(0.01)
        return session.method.validate(session)

    weak, attacked, noisy = (
        run_validation(0.1, 0.05),
        run_validation(0.1, 1),
        run_validation(10, 0.05),
    )
    assert weak["clean"] == weak["robust"] == attacked["clean"] == 1
    assert weak["radius"] == pytest.approx(0.1 * 1.89, abs=0.005)
    assert attacked["robust"] == 0 and noisy["clean"] < 0.6


@pytest.mark.parametrize("method", [Gaussian(), Gaussian(steps=2), Consistency()], ids=repr)
def test_smoothing_methods_select_the_best_radius_and_certify(method):
    options = {"method": method, "epochs": 4, "model_options": {"width": 32}}
    run = cm.harden("mlp", generate_blobs(300, (36,)), "l2:0.2", **options)
    radii = [epoch.metrics["radius"] for epoch in run.history.epochs]
    # The last epoch is kept unless another is significantly better.
    assert run.history.best_epoch in (1 + radii.index(max(radii)), len(radii))
    assert radii[run.history.best_epoch - 1] >= 0.99 * max(radii)
    assert cm.certify(run, radius=0.2, draws=1000).certified_accuracy() > 0.9
