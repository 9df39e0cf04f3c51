"""The attacks that see only scores or labels."""

import pytest
import torch
from support.models import build_linear_task, build_problem, compute_linear_distances
from torch import nn

from casemate.attacks.black_box.hop_skip_jump import HopSkipJump
from casemate.attacks.black_box.one_pixel import OnePixel
from casemate.attacks.black_box.random_noise import RandomNoise
from casemate.attacks.black_box.sparse_rs import SparseRs
from casemate.attacks.black_box.spsa import Spsa
from casemate.attacks.black_box.square import Square
from casemate.attacks.goals import Misclassify, Target
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.attacks.verification import generate_candidates, verify_candidates
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import L1, L2, Linf, as_threat

NORMS = {torch.inf: Linf, 2: L2, 1: L1}
CASES = [
    *[(Square(queries=30), t) for t in ("linf:0.03", "l2:0.2", "l1:0.5", "flow:0.1")],
    *[(RandomNoise(samples=20), t) for t in ("linf:0.1", "l2:0.5", "l1:3", "l0:2", "patch:2")],
    *[(SparseRs(queries=30, restarts=2), t) for t in ("l0:2", "patch:2x3")],
    (OnePixel(population=8, generations=4), "l0:2"),
    *[(Spsa(steps=4, samples=8), t) for t in ("linf:0.03", "l2:0.2", "l1:0.5", "l0:2")],
    *[(HopSkipJump(steps=3, probes=20), t) for t in ("linf:0.05", "l2:0.3")],
]
for_each_case = pytest.mark.parametrize(("attack", "threat"), CASES, ids=str)


@pytest.fixture(autouse=True)
def disable_gradients(monkeypatch):
    monkeypatch.delattr(Problem, "slope")


def compute_success_mask(attack, problem):
    point = generate_candidates(attack, problem)
    assert problem.region.contains(point).all()
    return verify_candidates(problem, point).is_successful


@for_each_case
def test_black_box_attack_finds_allowed_successes_deterministically(attack, threat):
    model, x, y = build_linear_task(count=20)
    clean = x.clone()
    first, second = (build_problem(model, x, y, as_threat(threat)) for _ in range(2))
    assert attack.knowledge in ("scores", "labels")
    assert torch.equal(attack.run(first), attack.run(second))
    assert compute_success_mask(attack, first).any()
    assert torch.equal(x, clean)


@for_each_case
def test_black_box_attack_reaches_a_target(attack, threat):
    model, x, y = build_linear_task(count=20)
    target = Target(model(x).topk(2).indices[:, 1])
    assert compute_success_mask(
        attack, build_problem(model, x, y, as_threat(threat), goal=target)
    ).any()


@for_each_case
def test_black_box_attack_handles_misclassified_zero_budget_and_empty_batches(attack, threat):
    model, x, y = build_linear_task(count=4)
    threat = as_threat(threat)
    assert compute_success_mask(attack, build_problem(model, x, (y + 1) % 5, threat)).all()
    assert not compute_success_mask(attack, build_problem(model, x, y, threat.scaled(0))).any()
    assert not len(attack.run(build_problem(model, x, y, threat).select(slice(0, 0))))


@pytest.mark.parametrize("shape", [(1,), (30,), (2, 40), (8, 9), (3, 2, 20), (2, 2, 3, 3)])
def test_black_box_attack_accepts_any_shape_and_leaves_padding_unchanged(shape):
    model, x, y = build_linear_task(shape, count=6)
    batch = Batch.of(x, y, torch.arange(6) % shape[-1] + 1)
    for attack, text in CASES:
        if text.startswith("l"):
            threat = as_threat(text)
            problem = build_problem(lambda x, lengths=None: model(x), x, y, threat)
            point = generate_candidates(attack, problem.replace_region(threat.around(batch)))
            assert threat.around(batch).contains(point).all()
            assert torch.equal(point[0, ..., 1:], x[0, ..., 1:])


@pytest.mark.parametrize("p", NORMS)
@pytest.mark.parametrize("attack", [Square(queries=600), Spsa(steps=30, samples=32)], ids=str)
def test_score_based_attack_nears_the_optimum_of_a_linear_model(attack, p):
    model, x, y = build_linear_task(classes=2)
    distance = compute_linear_distances(model, x, y, p)
    eps = min(float(distance.median()), 0.3)
    is_broken = compute_success_mask(attack, build_problem(model, x, y, NORMS[p](eps)))
    assert is_broken[distance < 0.85 * eps].all()
    assert not is_broken[distance > 1.001 * eps].any()


@pytest.mark.parametrize("p", [2, torch.inf])
@pytest.mark.parametrize("bounds", [(0, 1), (-torch.inf, torch.inf)])
def test_hop_skip_jump_finds_the_linear_distance_from_labels(p, bounds):
    model, x, y = build_linear_task(classes=2, count=12)

    def predict_one_hot(x):
        return nn.functional.one_hot(model(x).argmax(1), 2) * 3.0 - 1

    problem = build_problem(predict_one_hot, x, y, NORMS[p](1e-3, bounds=bounds))
    point = HopSkipJump(steps=20).run(problem)
    assert (model(point).argmax(1) != y).all()
    assert (
        problem.region.compute_distance(point) < 1.05 * compute_linear_distances(model, x, y, p)
    ).all()


def test_hop_skip_jump_ignores_the_loss(monkeypatch):
    model, x, y = build_linear_task(count=6)
    attack = HopSkipJump(steps=2, probes=10)
    expected = attack.run(build_problem(model, x, y, L2(1)))
    monkeypatch.setattr(Misclassify, "loss", lambda _, outputs: outputs[:, 0] * torch.nan)
    assert torch.equal(attack.run(build_problem(model, x, y, L2(1))), expected)


def test_square_respects_its_query_limit_and_drops_successful_examples():
    model, x, y = build_linear_task()
    for eps, max_queries in ((1e-6, 100), (0.3, 30)):
        problem = build_problem(model, x, y, Linf(eps))
        before = problem.model.passes.forward
        Square(queries=100).run(problem)
        assert problem.model.passes.forward - before <= max_queries * len(x)


@pytest.mark.parametrize("threat", [Linf(0.005), L2(0.03), L1(0.1)], ids=str)
def test_square_refine_points_never_lowers_the_margin(threat):
    problem = build_problem(*build_linear_task(), threat)
    start = problem.region.sample(problem.random)
    original = start.clone()
    gain = verify_candidates(problem, Square(queries=50).refine_points(problem, start)).margin
    gain -= verify_candidates(problem, start).margin
    assert gain.min() > -1e-5
    assert gain.median() > 0
    assert torch.equal(start, original)


def test_spsa_cancels_the_noise_of_a_stochastic_model():
    model, x, y = build_linear_task(classes=2, count=10)
    attack, threat = Spsa(steps=10, samples=32), Linf(0.002)
    plain = build_problem(model, x, y, threat)
    with fork_global_rng(0, x.device):
        noisy = build_problem(lambda x: model(x) + torch.randn(len(x), 2), x, y, threat)
        noisy = noisy.replace_model(noisy.model.replace_eot_samples(2))
        estimate = attack._estimate_gradient(noisy, x)
    assert (
        torch.cosine_similarity(
            estimate.flatten(1), attack._estimate_gradient(plain, x).flatten(1)
        ).min()
        > 0.2
    )


@pytest.mark.parametrize(
    ("attack", "threat"),
    [
        (Square(), "l0:2"),
        (SparseRs(), "l2:1"),
        (OnePixel(), "patch:2"),
        (Spsa(), "flow:0.1"),
        (HopSkipJump(), "l1:1"),
    ],
)
def test_black_box_attack_rejects_unsupported_threats(attack, threat):
    with pytest.raises(UnsupportedProblemError):
        attack.run(build_problem(*build_linear_task(), as_threat(threat)))


@pytest.mark.parametrize(
    "attack_class", [Square, RandomNoise, SparseRs, OnePixel, Spsa, HopSkipJump]
)
def test_black_box_attack_validates_every_option(attack_class):
    for name in vars(attack_class()):
        with pytest.raises(CasemateError, match=name):
            attack_class(**{name: -1})
