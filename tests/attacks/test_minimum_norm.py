import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from support.models import build_linear_task, build_problem, compute_linear_distances
from torch import nn

from casemate.attacks import CwL0, CwL2, CwLinf, DeepFool, Fab, Fmn, Jsma, Lbfgs, Target
from casemate.attacks.minimum_norm.linearisation import compute_boundary_offset
from casemate.attacks.verification import verify_candidates
from casemate.runtime.device import FastPath
from casemate.runtime.rows import compute_dot_products, compute_lp_norms
from casemate.threats import L0, L1, L2, Linf

THREATS = {1: L1, 2: L2, torch.inf: Linf}
UNBOUNDED = (-torch.inf, torch.inf)
ATTACKS = (
    Fmn(steps=30),
    Fab(steps=10),
    Fab(steps=10, each_class=True, restarts=2),
    DeepFool(),
    CwL2(steps=30, rounds=3),
    CwLinf(steps=20, rounds=4),
    Lbfgs(steps=10, rounds=5),
)
for_each_attack_and_norm = pytest.mark.parametrize(
    ("attack", "p"), [(a, p) for a in ATTACKS for p in a.norms if p], ids=str
)


def build_unbounded_problem(model, x, y, p, **options):
    """Use a budget far below the optimum, which must not limit the search."""
    return build_problem(model, x, y, THREATS[p](1e-6, bounds=UNBOUNDED), **options)


def assert_optimal(model, x, y, adversarial, p, optimum):
    assert (model(adversarial).argmax(1) != y).all()
    torch.testing.assert_close(compute_lp_norms(adversarial - x, p), optimum, rtol=0.01, atol=1e-4)


@for_each_attack_and_norm
@pytest.mark.parametrize("classes", [2, 5])
def test_minimum_norm_attack_reaches_the_optimum_of_a_linear_model(attack, p, classes):
    model, x, y = build_linear_task(classes=classes, count=30)
    adversarial = attack.run(build_unbounded_problem(model, x, y, p))
    assert_optimal(model, x, y, adversarial, p, compute_linear_distances(model, x, y, p))


@for_each_attack_and_norm
def test_minimum_norm_attack_is_invariant_to_the_logit_scale(attack, p):
    model, x, y = build_linear_task(count=10)
    adversarial = attack.run(build_unbounded_problem(lambda inputs: 1000 * model(inputs), x, y, p))
    assert_optimal(model, x, y, adversarial, p, compute_linear_distances(model, x, y, p))


@for_each_attack_and_norm
def test_minimum_norm_attack_bf16_successes_hold_in_full_precision(attack, p):
    model, x, y = build_linear_task(classes=2, count=20)
    problem = build_unbounded_problem(model, x, y, p)
    problem = problem.replace_model(problem.model.replace(fast_path=FastPath(bf16=True)))
    assert_optimal(model, x, y, attack.run(problem), p, compute_linear_distances(model, x, y, p))


@for_each_attack_and_norm
def test_minimum_norm_attack_finds_a_boundary_below_bf16_resolution(attack, p):
    model, x, y = build_linear_task(classes=2, count=40)
    logits, weight = model(x).detach(), model[1].weight.detach()
    normal, gap = weight[1 - y] - weight[y], (logits[:, 0] - logits[:, 1]).abs()
    x = x + (normal * ((gap - 1e-3) / normal.square().sum(1))[:, None]).view_as(x)
    problem = build_unbounded_problem(model, x, y, p)
    problem = problem.replace_model(problem.model.replace(fast_path=FastPath(bf16=True)))
    assert_optimal(model, x, y, attack.run(problem), p, compute_linear_distances(model, x, y, p))


@for_each_attack_and_norm
def test_minimum_norm_attack_returns_a_misclassified_input_unchanged(attack, p):
    model, x, y = build_linear_task(count=4)
    y[::2] = (y[::2] + 1) % 5
    adversarial = attack.run(build_unbounded_problem(model, x, y, p))
    assert (compute_lp_norms(adversarial - x, p) == 0).tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    "attack", [Fmn(), Fab(steps=30), DeepFool(), CwL2(steps=50), Lbfgs()], ids=str
)
def test_minimum_norm_attack_reaches_a_target_class(attack):
    model, x, y = build_linear_task(count=20)
    target = (y + 2) % 5
    adversarial = attack.run(build_unbounded_problem(model, x, y, 2, goal=Target(target)))
    assert torch.equal(model(adversarial).argmax(1), target)


@pytest.mark.parametrize("attack", [Fmn(), CwL2(steps=50), Lbfgs(), Fab(steps=30)], ids=str)
def test_minimum_norm_attack_follows_a_curved_boundary(attack):
    """Outside an ellipsoid, the nearest point from its centre lies along the shortest axis."""
    axes = torch.tensor([0.1, 0.2, 0.3, 0.4])

    def model(x):
        return nn.functional.pad(((x - 0.5) / axes).norm(dim=1, keepdim=True) - 1, (1, 0))

    x = 0.5 + 1e-3 * torch.tensor([[0.3, 2.0, 3.0, 4.0], [-0.5, 5.0, 5.0, -5.0]])
    adversarial = attack.run(build_problem(model, x, torch.zeros(2).long(), L2(1.0)))
    assert (model(adversarial).argmax(1) == 1).all()
    assert compute_lp_norms(adversarial - x, 2).tolist() == pytest.approx([0.1, 0.1], rel=0.03)


@pytest.mark.parametrize("attack", [Fmn(), Fab(steps=30), DeepFool(), DeepFool(steps=1)], ids=str)
def test_minimum_norm_attack_reaches_the_optimum_under_an_active_box(attack):
    model, x, _ = build_linear_task(classes=2, count=20)
    x = x.round()
    logits, weight = model(x).detach(), model[1].weight.detach()
    y = logits.argmax(1)
    problem = build_problem(model, x, y, L2(1.0))
    normal, gap = (weight[1 - y] - weight[y]).view_as(x), (logits[:, 0] - logits[:, 1]).abs()
    optimum = compute_lp_norms(compute_boundary_offset(problem.region, x, normal, gap), 2)
    assert (optimum / compute_linear_distances(model, x, y, 2)).mean() > 1.2
    assert_optimal(model, x, y, attack.run(problem), 2, optimum)


def compute_min_changed_count(model, x, y):
    weight, logits = model[1].weight.detach(), model(x).detach()
    slope, x = weight[1 - y] - weight[y], x.flatten(1)
    gains = torch.where(slope > 0, slope * (1 - x), -slope * x).sort(1, descending=True).values
    return (gains.cumsum(1) <= (logits[:, 0] - logits[:, 1]).abs()[:, None]).sum(1) + 1


def build_biased_task():
    """Return a binary task whose examples need several changed values to be misclassified."""
    model, x, _ = build_linear_task(classes=2, count=20)
    with torch.no_grad():
        model[1].bias[0] += 6
    return model, x, model(x).argmax(1)


@pytest.mark.parametrize(("attack", "tolerance"), [(Fmn(), 0), (CwL0(steps=30), 1)], ids=str)
def test_l0_attack_changes_the_fewest_values_of_a_linear_model(attack, tolerance):
    model, x, y = build_biased_task()
    problem = build_problem(model, x, y, L0(1))
    adversarial, min_count = attack.run(problem), compute_min_changed_count(model, x, y)
    assert min_count.max() > 3
    assert (model(adversarial).argmax(1) != y).all()
    assert (problem.region.compute_distance(adversarial) - min_count).abs().max() <= tolerance


@pytest.mark.parametrize("budget", [3, 4])
def test_jsma_succeeds_wherever_a_linear_model_allows(budget):
    model, x, y = build_biased_task()
    problem = build_problem(model, x, y, L0(budget))
    is_successful = verify_candidates(problem, Jsma().run(problem)).is_successful
    assert torch.equal(is_successful, compute_min_changed_count(model, x, y) <= budget)


def test_jsma_respects_its_direction_option():
    model, x, y = build_biased_task()
    change = Jsma(direction="up").run(build_problem(model, x, y, L0(4))) - x
    assert change.min() == 0 < change.max()


def test_fab_cost_depends_on_candidates_and_not_on_class_count():
    model, x, y = build_linear_task(classes=1000, count=4)
    problem = build_unbounded_problem(model, x, y, 2)
    Fab(steps=3, candidates=5).run(problem)
    assert problem.model.passes.backward == 4 * 3 * 5


@pytest.mark.parametrize("p", [1, torch.inf])
def test_compute_boundary_offset_solves_the_linear_program(p):
    model, x, y = build_linear_task((20,), count=6)
    normal = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
    gap = 0.4 * compute_lp_norms(normal, 1) * torch.tensor([1, -1, 1, -1, 0.1, 0.5])
    ball = build_problem(model, x, y, THREATS[p](0.1)).region
    move = compute_boundary_offset(ball, x, normal, gap)
    torch.testing.assert_close(compute_dot_products(move, normal), gap, rtol=1e-3, atol=0)
    headroom = ball.compute_headroom(normal * gap[:, None]).numpy()
    for row, length in enumerate(compute_lp_norms(move, p)):
        # The unknowns are the size of each change, and a bound on them all.
        program = linprog(
            [p == 1] * 20 + [p != 1],
            A_ub=np.c_[np.eye(20), -np.ones(20)],
            b_ub=np.zeros(20),
            A_eq=[[*normal[row].abs().tolist(), 0]],
            b_eq=[abs(float(gap[row]))],
            bounds=[(0, limit) for limit in (*headroom[row], 1)],
        )
        assert float(length) == pytest.approx(program.fun, rel=1e-3)
