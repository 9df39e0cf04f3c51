"""Attacks on the L0, flow and patch threats, and changes shared by all inputs."""

import pytest
import torch
from support.models import build_linear_task, build_problem
from torch.nn.functional import max_pool2d

from casemate.attacks.black_box.one_pixel import OnePixel
from casemate.attacks.black_box.sparse_rs import SparseRs
from casemate.attacks.goals import Diverge, Target
from casemate.attacks.gradient.patch import PatchSearch, Roa
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.gradient.sparse_pgd import SparsePgd
from casemate.attacks.gradient.spatial import FlowSearch, StAdv
from casemate.attacks.gradient.universal import Universal, UniversalPatch
from casemate.attacks.problem import UnsupportedProblemError
from casemate.attacks.suites import strongest_for
from casemate.attacks.verification import verify_candidates
from casemate.errors import CasemateError
from casemate.threats import L0, L2, Flow, Linf, Patch, as_threat

CASES = [
    *[(Pgd(steps=5), threat) for threat in ("l0:2", "flow:0.1", "patch:2")],
    (SparsePgd(steps=10, restarts=2), "l0:2"),
    (SparsePgd(steps=10, restarts=7, projected=True), "l0:2"),
    (StAdv(steps=10), "flow:0.1"),
    (FlowSearch(steps=4, restarts=2), "flow:0.1"),
    (FlowSearch(steps=4, restarts=2), "flow:0.6"),
    (Roa(steps=5), "patch:2x3"),
    (Roa(steps=5, stride=1, candidates=99), "patch:2"),
    (PatchSearch(starts=9, steps=2), "patch:2"),
    (UniversalPatch(steps=5), "patch:2"),
    *[(Universal(steps=5), threat) for threat in ("linf:0.05", "l2:0.3", "l1:1", "l0:2")],
]
for_each_case = pytest.mark.parametrize(("attack", "threat"), CASES, ids=str)


def compute_success_mask(attack, problem):
    point = attack.run(problem)
    assert problem.region.contains(point).all()
    return verify_candidates(problem, point).is_successful


def compute_breakable_mask(problem, model):
    """Solve a linear model exactly: the worst case for each class is an extreme point."""
    region, weight = problem.region, model[1].weight.detach()
    x, y = region.batch.x, region.batch.targets
    is_broken = torch.zeros_like(y).bool()
    for class_weight in weight:
        gradient = class_weight - weight[y]
        gradient = (
            gradient.view_as(x)
            if region.origin.ndim > 2
            else torch.cat([0 * gradient[:, :2], gradient], 1)
        )
        is_broken |= verify_candidates(problem, region.extreme(gradient)).is_successful
    return is_broken


@for_each_case
def test_attack_reaches_every_goal_within_the_threat(attack, threat):
    model, x, y = build_linear_task((2, 5, 6), count=20)
    logits = model(x).detach()
    for goal in (
        None,
        Target(logits.topk(2).indices[:, 1]),
        Diverge(logits + 0.01 * logits.sign()),
    ):
        assert compute_success_mask(
            attack, build_problem(model, x, y, as_threat(threat), goal=goal)
        ).any()


@for_each_case
def test_attack_handles_misclassified_zero_budget_and_empty_batches(attack, threat):
    model, x, y = build_linear_task(count=4)
    threat = as_threat(threat)
    assert compute_success_mask(attack, build_problem(model, x, (y + 1) % 5, threat)).any()
    assert not compute_success_mask(attack, build_problem(model, x, y, threat.scaled(0))).any()
    assert not len(attack.run(build_problem(model, x, y, threat).select(slice(0, 0))))


@pytest.mark.parametrize(
    ("attack", "threat", "min_fraction"),
    [
        (SparsePgd(steps=50, restarts=5), L0(1), 1),
        (SparseRs(queries=500), L0(1), 1),
        (OnePixel(population=30, generations=10), L0(1), 0.9),
        (PatchSearch(starts=128), Patch(1), 1),
        (SparseRs(queries=500), Patch((1, 2)), 0.9),
        (Roa(stride=1), Patch(2), 0.6),
    ],
    ids=str,
)
def test_attack_breaks_the_breakable_examples_of_a_linear_model(attack, threat, min_fraction):
    model, x, y = build_linear_task()
    problem = build_problem(model, x, y, threat)
    is_broken, is_breakable = (
        compute_success_mask(attack, problem),
        compute_breakable_mask(problem, model),
    )
    assert not (is_broken & ~is_breakable).any()
    assert is_broken.sum() >= min_fraction * is_breakable.sum() > 0


def test_flow_search_is_exact_on_a_linear_model():
    model, x, y = build_linear_task(classes=2)
    model[1].bias.data[0], y = 100, 0 * y  # No example succeeds, so none is dropped early.
    # A radius of one pixel gives each the darkest or brightest value of its neighbourhood.
    brightest, darkest = max_pool2d(x, 3, 1, 1), -max_pool2d(-x, 3, 1, 1)
    weight = model[1].weight.detach()
    worst = brightest.where((weight[1 - y] - weight[y]).view_as(x) > 0, darkest)
    problem = build_problem(model, x, y, Flow(2 / 6))
    point = FlowSearch(steps=1, restarts=1).run(problem)
    torch.testing.assert_close(problem.region.render(point).x, worst)


def test_stadv_smoothness_reduces_the_total_variation():
    def measure_roughness(smoothness):
        problem = build_problem(*build_linear_task(), Flow(0.02))
        return StAdv(steps=30, smoothness=smoothness).run(problem).diff(dim=2).abs().mean()

    assert measure_roughness(0.05) < measure_roughness(0) / 2


@pytest.mark.parametrize("threat", [L0(1), Patch(1)], ids=str)
def test_strongest_for_is_exact_on_a_linear_model_without_gradients(threat):
    model, x, y = build_linear_task(count=20)
    problem = build_problem(lambda x: model(x.detach()).detach(), x, y, threat)
    is_breakable = compute_breakable_mask(problem, model)
    problem = problem.select(is_breakable)
    for attack in strongest_for(problem.region):
        problem = problem.select(~compute_success_mask(attack, problem))
    assert is_breakable.any()
    assert not len(problem)


def test_strongest_for_beats_pgd_on_flows_and_rejects_balls():
    problem = build_problem(*build_linear_task(), Flow(0.02))
    first = compute_success_mask(strongest_for(problem.region)[0], problem)
    assert (first >= compute_success_mask(Pgd(), problem)).all()
    with pytest.raises(UnsupportedProblemError):
        strongest_for(Linf(0.1).around(problem.region.batch))


def test_universal_perturbation_is_the_linear_optimum_on_held_out_inputs():
    model, x, y = build_linear_task(classes=2)
    problem = build_problem(model, x, y, L2(0.1), goal=Target(torch.ones_like(y)))
    held_out = problem.select(slice(30, 60))
    point = Universal(steps=20).fit(problem.select(slice(0, 30))).run(held_out)
    normal = model[1].weight.detach().diff(dim=0)
    expected = (0.1 * normal / normal.norm()).expand(30, -1)
    torch.testing.assert_close((point - x[30:]).flatten(1), expected)


def test_universal_patch_works_at_any_position_on_held_out_inputs():
    _, x, _ = build_linear_task((2, 6, 6))

    def score_redness(x):
        return torch.stack([torch.full((len(x),), 5.0), (x[:, 0] - x[:, 1]).sum((1, 2))], 1)

    problem = build_problem(score_redness, x, torch.zeros(60).long(), Patch(3))
    fitted = UniversalPatch(steps=20).fit(problem.select(slice(0, 30)))
    assert fitted.shares.mean((1, 2)).tolist() == [1, 0]
    assert compute_success_mask(fitted, problem.select(slice(30, 60))).all()
    with pytest.raises(CasemateError, match="same threat"):
        fitted.run(problem.replace_region(Patch(2).around(problem.region.batch)))


@pytest.mark.parametrize(
    "attack_class", [SparsePgd, StAdv, FlowSearch, Roa, PatchSearch, Universal, UniversalPatch]
)
def test_attack_rejects_invalid_options_and_unsupported_threats(attack_class):
    for name in vars(attack_class()):
        with pytest.raises(CasemateError, match=name):
            attack_class(**{name: -1})
    with pytest.raises(UnsupportedProblemError):
        attack_class().run(
            build_problem(*build_linear_task(), Patch(2) if attack_class is Universal else L2(1))
        )
