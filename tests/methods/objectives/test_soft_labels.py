from dataclasses import replace

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from support.training import THREAT, build_linear_net, build_session, generate_blobs
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize, one_hot

import casemate as cm
from casemate.methods import AdvInterp, AvMixup, FeatureScatter
from casemate.methods.objectives.soft_labels import compute_transport_cost


def capture_training_targets(method, classes=10, count=20, threat=THREAT):
    """Return the batch, and the inputs and soft labels that `method`'s loss trains on."""
    model, recorded = build_linear_net(classes=classes), []
    session, batch = build_session(model, *generate_blobs(count, classes=classes), method, threat)
    adversarial = session.method.perturb(session, batch)
    model.register_forward_hook(lambda _, inputs, logits: recorded.extend([*inputs, logits]))
    loss = sum(session.method.loss(session, batch, adversarial).values())
    inputs, logits = recorded
    return batch, inputs, logits.softmax(1) - count * torch.autograd.grad(loss, logits)[0]


@pytest.mark.parametrize("classes", [2, 10])
def test_avmixup_label_reaches_uniform_at_twice_epsilon(classes):
    batch, inputs, labels = capture_training_targets(AvMixup(), classes, count=200)
    mix = (inputs - batch.x).flatten(1).abs().amax(1, keepdim=True) / (2 * THREAT.eps)
    assert mix.min() < 0.05 and 0.95 < mix.max() < 1.0001
    expected = (1 - mix) * one_hot(batch.targets) + mix / classes
    torch.testing.assert_close(labels, expected)


def test_avmixup_stays_in_bounds_and_uses_explicit_labels():
    method = AvMixup(reach=50, clean_label=0.7, vertex_label=0.7)
    batch, inputs, labels = capture_training_targets(method, classes=4)
    assert 0 <= inputs.min() < 0.1 and 0.9 < inputs.max() <= 1
    torch.testing.assert_close(labels, 0.1 + 0.6 * one_hot(batch.targets))


def test_avmixup_gives_the_same_loss_twice_in_one_update():
    session, batch = build_session(build_linear_net(), *generate_blobs(12), AvMixup())
    adversarial = session.method.perturb(session, batch)
    first, second = (session.method.loss(session, batch, adversarial) for _ in range(2))
    assert first == second


def test_transport_cost_converges_to_that_of_the_optimal_matching():
    source, target = torch.randn(2, 8, 4, dtype=torch.float64)
    costs = 1 - normalize(source) @ normalize(target).T
    best = float(costs[linear_sum_assignment(costs)].mean())
    assert float(compute_transport_cost(source, target, 0.01, 1000)) == pytest.approx(
        best, abs=0.005
    )
    assert compute_transport_cost(source, source.flip(0), 0.001, 2) < 1e-3 < best


def run_feature_scatter(batch, chunk=None):
    session, _ = build_session(build_linear_net(), *generate_blobs(12), FeatureScatter())
    session.model = session.model.replace_chunk_size(chunk)
    return session.method.perturb(session, batch).x


def test_feature_scatter_ascends_the_transport_cost_even_in_chunks():
    model = build_linear_net()
    session, batch = build_session(model, *generate_blobs(12), FeatureScatter())
    ball = THREAT.around(batch)
    start = ball.sample(session.random).requires_grad_()
    compute_transport_cost(model(batch.x), model(start), 0.01, 2).backward()
    expected = ball.project(start.detach() + THREAT.eps * start.grad.sign())
    torch.testing.assert_close(run_feature_scatter(batch), expected)
    torch.testing.assert_close(run_feature_scatter(batch, chunk=5), expected)


def test_feature_scatter_ignores_labels_but_depends_on_other_examples():
    _, batch = build_session(build_linear_net(), *generate_blobs(12), FeatureScatter())
    others = batch.with_inputs(torch.cat([batch.x[:6], 1 - batch.x[6:]]))
    assert torch.equal(
        run_feature_scatter(batch), run_feature_scatter(replace(batch, targets=0 * batch.targets))
    )
    assert not torch.equal(run_feature_scatter(batch)[:6], run_feature_scatter(others)[:6])


@pytest.mark.parametrize(("classes", "kept"), [(2, 13 / 18), (10, 0.5), (20, 0.5)])
def test_feature_scatter_smooths_by_half_unless_classes_are_few(classes, kept):
    batch, _, labels = capture_training_targets(FeatureScatter(), classes)
    expected = torch.where(one_hot(batch.targets) > 0, kept, (1 - kept) / (classes - 1))
    torch.testing.assert_close(labels, expected)


def test_feature_scatter_rejects_smoothing_that_erases_the_label():
    with pytest.raises(cm.CasemateError, match=r"must be below 0\.5 with 2 classes"):
        capture_training_targets(FeatureScatter(smoothing=0.5), classes=2)


def test_adv_interp_gives_the_partners_class_nothing_unless_it_is_the_true_one():
    batch, _, labels = capture_training_targets(AdvInterp(), classes=3, count=3)
    assert batch.targets.tolist() == [0, 1, 2]
    expected = torch.tensor([[0.75, 0.25, 0], [0.25, 0.5, 0.25], [0, 0.25, 0.75]])
    torch.testing.assert_close(labels, expected)


def test_adv_interp_steps_towards_the_features_of_the_reversed_batch():
    model = nn.Sequential(*build_linear_net(classes=8), nn.Tanh(), nn.Linear(8, 3))
    session, batch = build_session(model, *generate_blobs(12), AdvInterp())
    adversarial = session.method.perturb(session, batch)
    session.reseed("prepare")
    ball = THREAT.around(batch)
    start = ball.sample(session.random).requires_grad_()
    cosine_similarity(model[:-1](start), model[:-1](batch.x.flip(0))).sum().backward()
    torch.testing.assert_close(adversarial.x, ball.project(start + THREAT.eps * start.grad.sign()))
    plain = AdvInterp(shift=0).loss(session, batch, adversarial)["adversarial"]
    torch.testing.assert_close(plain, cross_entropy(model(adversarial.x), batch.targets))
