"""Tests of the methods whose model is deployed with a detector."""

import pytest
import torch
from support.models import build_linear_task, build_problem
from support.training import THREAT, build_linear_net, build_session, generate_blobs

import casemate as cm
from casemate.methods import Ccat, Rce
from casemate.methods.rejection import MaximiseWrongConfidence


def test_rce_loss_matches_the_paper_on_negated_logits():
    model, (x, y) = build_linear_net(), generate_blobs(12)
    session, batch = build_session(model, x, y, Rce())
    reverse_labels = (1 - torch.nn.functional.one_hot(y)) / 2
    expected = torch.nn.functional.cross_entropy(-model(x), reverse_labels)
    assert torch.allclose(session.method.loss(session, batch, batch)["reverse"], expected)


def test_rce_trains_uniform_non_maximal_logits_and_attaches_its_detector():
    x, y = generate_blobs(1000, classes=4)
    rce, plain = (
        cm.harden("mlp", (x, y), THREAT, method=method, epochs=3, model_options={"width": 16}).model
        for method in (Rce(), "standard")
    )
    assert set(rce.alarm_names) == {"rce"} and torch.equal(rce(x).argmax(1), y)
    spreads = [model(x).sort(1).values[:, :-1].std(1).mean() for model in (rce, plain)]
    assert spreads[0] < spreads[1] / 5


@pytest.mark.parametrize("threat", [THREAT, cm.L2(0.3)], ids=str)
def test_ccat_labels_range_from_one_hot_to_uniform(threat):
    x, y = generate_blobs(3)
    session, batch = build_session(build_linear_net(), x, y, Ccat(power=2), threat)
    shifted = x + 0.05 * torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1)
    expected = [[1, 0, 0], [0.25, 0.5, 0.25], [1 / 3] * 3]
    labels = session.method.compute_soft_labels(session, batch, batch.with_inputs(shifted))
    assert torch.allclose(labels, torch.tensor(expected), atol=1e-5)


def test_ccat_attacks_half_of_a_batch():
    session, batch = build_session(build_linear_net(), *generate_blobs(10), Ccat(steps=3))
    changed = (session.method.perturb(session, batch).x != batch.x).flatten(1).any(1)
    assert changed.tolist() == [True] * 5 + [False] * 5


def test_ccat_attack_finds_the_most_confident_error_of_a_linear_model():
    model, x, y = build_linear_task(classes=2)
    problem = build_problem(model, x, y, THREAT, goal=MaximiseWrongConfidence(y))
    slope = (model[1].weight[0] - model[1].weight[1]).abs().sum()
    best = problem.value(x).loss + THREAT.eps * slope
    assert torch.allclose(problem.value(Ccat().run_attack(problem)).loss, best, atol=1e-4)


def test_ccat_attack_backtracks_to_a_maximum_inside_the_threat():
    def model(x):
        margin = 1 - (x - 0.51).square().sum(1) / 1e-4
        return torch.stack([-margin, margin], 1)

    x, y = torch.full((20, 1), 0.5), torch.zeros(20, dtype=torch.long)
    problem = build_problem(model, x, y, THREAT, goal=MaximiseWrongConfidence(y))
    assert (Ccat(step_size=1, momentum=0).run_attack(problem) - 0.51).abs().max() < 1e-4


def test_ccat_rejects_attacked_inputs_and_accepts_clean_ones():
    (x, y), threat = generate_blobs(1000), cm.Linf(0.1)
    method = Ccat(steps=5, step_size=2)
    run = cm.harden("mlp", (x, y), threat, method=method, epochs=4, model_options={"width": 64})
    clean = run.model.predict(x)
    assert ((clean.labels == y) & ~clean.rejected).float().mean() > 0.8
    attacked = run.model.predict(cm.attack(run.model.bare, x[:100], y[:100], threat, steps=10))
    assert attacked.refused_by["confidence"].float().mean() > 0.9
    assert attacked.logits.softmax(1).amax(1).median() < 0.6
    assert run.history.epochs[-1].metrics["screened"] > 0.8


def test_ccat_requires_a_norm_ball():
    with pytest.raises(cm.CasemateError, match="ccat cannot train against"):
        build_session(build_linear_net(), *generate_blobs(8), Ccat(), cm.Patch(2))


@pytest.mark.parametrize(("weights", "expected"), [(None, 1 / 3), ((4.0, 1.0, 1.0), 2 / 3)])
def test_ccat_screened_accuracy_applies_validation_weights(weights, expected):
    model = build_linear_net()
    model[1].load_state_dict({"weight": torch.zeros(3, 36), "bias": torch.tensor([1.0, 0, 0])})
    session, _ = build_session(model, *generate_blobs(12), Ccat(steps=1), class_weights=weights)
    assert session.method.validate(session)["screened"] == pytest.approx(expected)
