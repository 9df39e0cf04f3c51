"""Tests of the methods adt, evolutionary and mbeat."""

import copy
from dataclasses import dataclass

import pytest
import torch
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import casemate as cm
from casemate.attacks.base import Attack
from casemate.engine import Trainer
from casemate.methods import Adt, Evolutionary, Mbeat
from casemate.methods.inner_attacks.adt import GENERATOR, PerturbationDistribution
from casemate.methods.inner_attacks.evolutionary import DifferentialEvolution


def test_adt_samples_differ_stay_in_the_ball_and_follow_the_gradient():
    method = Adt(draws=3)
    session, batch = build_session(
        build_linear_net(classes=2), *generate_blobs(8, classes=2), method
    )
    problem = session.problem(batch)
    distribution = method.fit_distribution(problem)
    first, second = (distribution.sample_batch(problem).x for _ in range(2))
    assert problem.region.contains(first).all() and problem.region.contains(second).all()
    assert (first != second).float().mean() > 0.99
    gradient = problem.slope(batch.x).gradient
    assert (gradient * (first - batch.x)).sum() > 0.75 * THREAT.eps * gradient.abs().sum()


def test_adt_entropy_keeps_the_distribution_from_collapsing():
    def measure_variance(weight):
        method = Adt(entropy_weight=weight, steps=20, draws=3)
        session, batch = build_session(build_linear_net(), *generate_blobs(8), method)
        problem = session.problem(batch)
        distribution = method.fit_distribution(problem)
        return torch.stack([distribution.sample_offset(problem) for _ in range(20)]).var(0).mean()

    assert 100 * measure_variance(0) < measure_variance(0.01) < measure_variance(1)


def test_adt_objective_is_cross_entropy_plus_the_entropy_of_a_squashed_gaussian():
    (x, y), model, method = generate_blobs(4), build_linear_net().double(), Adt(entropy_weight=0.3)
    x = (8 * x.double() - 3.5).clamp(0, 1)  # So that the box clips some values.
    session, batch = build_session(model, x, y, method)
    problem = session.problem(batch)
    distribution = PerturbationDistribution(
        *(torch.full_like(x, value).requires_grad_() for value in (0.2, 0.5))
    )
    session.reseed()
    actual = torch.autograd.grad(
        method.compute_objective(problem, distribution).sum(), distribution
    )
    session.reseed()
    offset = distribution.sample_offset(problem)
    logits = model((x + THREAT.eps * offset).clamp(0, 1))
    density = TransformedDistribution(Normal(*distribution), TanhTransform()).log_prob(offset)
    gain = nn.functional.cross_entropy(logits, y, reduction="none") - 0.3 * density.mean((1, 2, 3))
    torch.testing.assert_close(actual, torch.autograd.grad(gain.sum(), distribution))


def test_amortised_adt_learns_to_attack_without_fitting_each_example():
    method = Adt(amortised=True, entropy_weight=0)
    session, batch = build_session(build_linear_net(), *generate_blobs(16), method, learning_rate=0)
    problem = session.problem(batch)

    def measure_relative_gain():
        adversarial_x, stepped = method.perturb(session, batch).x, cm.attacks.Fgsm().run(problem)
        clean, actual, best = (
            problem.value(x).loss.mean() for x in (batch.x, adversarial_x, stepped)
        )
        return (actual - clean) / (best - clean)

    assert measure_relative_gain() < 0.2
    session.model.passes.backward = 0
    for _ in range(40):
        method.step(session, batch)
    assert session.model.passes.backward == 40 * 3 * len(batch)
    assert measure_relative_gain() > 0.7


@pytest.mark.parametrize("accumulate", [1, 2])
def test_amortised_adt_resumes_bit_identically(accumulate):
    def build_trainer():
        options = {"epochs": 2, "batch_size": 8, "accumulate": accumulate}
        return Trainer(
            build_session(build_small_net(), *generate_blobs(16), Adt(amortised=True), **options)[0]
        )

    uninterrupted, resumed, checkpoints = build_trainer(), build_trainer(), []
    uninterrupted.run(lambda state: checkpoints.append(copy.deepcopy(state)), checkpoint_interval=0)
    resumed.load_state_dict(checkpoints[1])
    resumed.run()
    assert GENERATOR in uninterrupted.final_weights
    torch.testing.assert_close(resumed.final_weights, uninterrupted.final_weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "threat", "message"),
    [(Adt(), cm.L2(1), "adt cannot train against"), (Adt(amortised=True), THREAT, "needs images")],
)
def test_adt_rejects_l2_threats_and_non_image_amortisation(method, threat, message):
    with pytest.raises(cm.CasemateError, match=message):
        build_session(build_linear_net(), *generate_blobs(8, shape=(36,)), method, threat)


@pytest.mark.parametrize(
    "threat", [THREAT, cm.L2(0.5), cm.L0(2), cm.Patch(2), cm.Flow(0.05)], ids=str
)
def test_differential_evolution_stays_in_the_threat_and_never_lowers_the_loss(threat):
    session, batch = build_session(build_linear_net(), *generate_blobs(12), Evolutionary(), threat)
    problem, losses = session.problem(batch), []
    for generations in (1, 2, 3, 12):
        session.reseed()
        with torch.no_grad():
            point = DifferentialEvolution(8, generations).run(problem)
        assert problem.region.contains(point).all()
        losses.append(problem.value(point).loss)
    assert (torch.stack(losses).diff(dim=0) > -1e-6).all()
    assert losses[-1].mean() > losses[0].mean() > problem.value(problem.region.origin).loss.mean()


def test_evolutionary_uses_scores_and_no_gradient():
    method = Evolutionary(population=5, generations=4)
    session, batch = build_session(build_linear_net(), *generate_blobs(12, shape=(36,)), method)
    passes = session.model.passes
    passes.forward = 0
    assert not torch.equal(method.perturb(session, batch).x, batch.x)
    assert (passes.forward, passes.backward) == (5 * 4 * 12, 0)


@dataclass(frozen=True)
class ConstantOffsetAttack(Attack):
    value: float

    def run(self, problem):
        return problem.region.origin + self.value


@pytest.mark.parametrize("count", [3, 20])
def test_mbeat_splits_batches_according_to_shares(count):
    method = Mbeat(
        attacks=[
            ConstantOffsetAttack(0.01),
            ConstantOffsetAttack(0.02),
            ConstantOffsetAttack(0.03),
        ],
        shares=[0.7, 0, 0.1],
    )
    session, batch = build_session(build_linear_net(), *generate_blobs(count), method)
    offsets = []
    for session.step in range(100):
        offsets.append((method.perturb(session, batch).x - batch.x)[:, 0, 0, 0])
    shares = (100 * torch.cat(offsets)).round().long().bincount() / (100 * count)
    assert shares.tolist() == pytest.approx([0, 7 / 8, 0, 1 / 8], abs=0.01)


def test_mbeat_runs_each_attack_in_a_union_member_that_it_supports():
    model, (x, _) = build_linear_net(), generate_blobs(8)
    method, threat = Mbeat(attacks=["jsma", "lbfgs"]), THREAT | cm.L0(2) | cm.L2(0.3)
    session, batch = build_session(model, x, model(x).argmax(1), method, threat)
    before = copy.deepcopy(model)
    sparse, short = (method.perturb(session, batch).x - x).flatten(1).chunk(2)
    assert set(sparse.count_nonzero(1).tolist()) <= {1, 2}
    assert (short.count_nonzero(1) > 30).all() and (short.norm(dim=1) < 0.3001).all()
    assert has_same_weights(model, before)


def test_mbeat_error_names_an_attack_that_supports_no_member():
    session, _ = build_session(
        build_linear_net(), *generate_blobs(8), Mbeat(attacks=["pgd", "jsma"])
    )
    with pytest.raises(cm.CasemateError, match=r"mbeat cannot train against .* attack jsma"):
        Trainer(session).run()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": "pgd"}, "attacks must be a non-empty list"),
        ({"attacks": []}, "attacks must be a non-empty list"),
        ({"attacks": ["pdg"]}, "no attack 'pdg'"),
        ({"shares": [1, 1]}, "shares must be 4 numbers"),
        ({"shares": [0, 0, 0, 0]}, "not all zero"),
        ({"shares": [1, 1, 1, -1]}, "shares must be .* got -1"),
    ],
)
def test_mbeat_rejects_invalid_attacks_and_shares(options, message):
    with pytest.raises(cm.CasemateError, match=message):
        Mbeat(**options)
