import pytest
import torch
from support.models import build_linear_task, build_problem, compute_linear_distances

from casemate.attacks import (
    ApgdCe,
    ApgdDlr,
    ApgdL1,
    ApgdT,
    AutoAttack,
    Bim,
    Fgsm,
    IterLl,
    MiFgsm,
    RFgsm,
    RStepLl,
    Ssp,
    StepLl,
    Transfer,
)
from casemate.attacks.active_set import ActiveSet, MarginSearch
from casemate.attacks.verification import verify_candidates
from casemate.errors import CasemateError
from casemate.runtime.device import FastPath
from casemate.threats import L1, L2, Linf

THREATS = {1: L1, 2: L2, torch.inf: Linf}


def build_half_breakable_problem(p, classes):
    """Return a problem without borderline examples, and the mask of its breakable half."""
    model, x, y = build_linear_task(classes=classes, count=40)
    distances = compute_linear_distances(model, x, y, p)
    eps = min(float(distances.median()), 0.3)
    is_clear = (distances / eps - 1).abs() > 0.05
    return build_problem(model, x[is_clear], y[is_clear], THREATS[p](eps)), distances[
        is_clear
    ] < eps


def compute_success_mask(attack, problem):
    return verify_candidates(problem, attack.run(problem)).is_successful


@pytest.mark.parametrize("p", THREATS)
@pytest.mark.parametrize("attack", [ApgdCe(), ApgdDlr()], ids=str)
def test_apgd_is_exact_on_a_binary_linear_model(attack, p):
    problem, is_breakable = build_half_breakable_problem(p, 2)
    assert torch.equal(compute_success_mask(attack, problem), is_breakable)


def test_apgd_l1_is_exact_on_a_binary_linear_model():
    problem, is_breakable = build_half_breakable_problem(1, 2)
    assert torch.equal(compute_success_mask(ApgdL1(loss="margin"), problem), is_breakable)


@pytest.mark.parametrize("p", [2, torch.inf])
@pytest.mark.parametrize("attack", [Bim(), MiFgsm()], ids=str)
def test_iterative_fgsm_is_exact_on_a_binary_linear_model(attack, p):
    problem, is_breakable = build_half_breakable_problem(p, 2)
    assert torch.equal(compute_success_mask(attack, problem), is_breakable)


@pytest.mark.parametrize("p", [2, torch.inf])
def test_targeted_apgd_is_exact_on_a_multiclass_linear_model(p):
    problem, is_breakable = build_half_breakable_problem(p, 6)
    assert torch.equal(compute_success_mask(ApgdT(steps=30), problem), is_breakable)


@pytest.mark.parametrize(("p", "classes"), [(1, 3), (2, 2), (torch.inf, 5)])
def test_autoattack_is_exact_on_linear_models(p, classes):
    problem, is_breakable = build_half_breakable_problem(p, classes)
    assert torch.equal(
        compute_success_mask(AutoAttack(steps=30, queries=50), problem), is_breakable
    )


def test_autoattack_spends_the_standard_budget_in_full_precision():
    model, x, y = build_linear_task(classes=10, count=1)
    problem = build_problem(model, x, y, Linf(1e-6))
    problem = problem.replace_model(problem.model.replace(fast_path=FastPath(bf16=True)))
    dtypes = set()
    model.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    AutoAttack().run(problem)
    assert problem.model.passes.backward == 1900
    assert problem.model.passes.forward == pytest.approx(7800, rel=0.02)
    assert dtypes == {torch.float32}
    assert problem.model.fast_path.bf16


def test_apgd_spends_no_gradients_on_successful_examples():
    model, x, y = build_linear_task(count=20)
    problem = build_problem(model, x, y, Linf(0.3))
    assert compute_success_mask(ApgdT(), problem).all()
    assert problem.model.passes.backward <= 20 * 4


def test_margin_search_verifies_a_bf16_success_before_dropping_it():
    model, x, y = build_linear_task(count=6)
    problem = build_problem(model, x, y, Linf(0.1))
    problem = problem.replace_model(problem.model.replace(fast_path=FastPath(bf16=True)))
    search = MarginSearch(problem)
    search.update_best(x, -search.clean_outputs)
    search.drop_successful(force=True)
    assert len(search) == 6


def test_margin_search_drops_nothing_on_a_stochastic_model():
    model, x, y = build_linear_task(count=6)
    problem = build_problem(model, x, (y + 1) % 5, Linf(0.1))
    assert len(MarginSearch(problem)) == 0
    problem = problem.replace_model(problem.model.replace_eot_samples(2))
    assert len(MarginSearch(problem)) == 6


def test_r_fgsm_either_doubles_or_undoes_its_random_step():
    model, x, y = build_linear_task(classes=2)
    change = (RFgsm().run(build_problem(model, x, y, Linf(0.1))) - x).flatten(1)
    alignment = change * (model[1].weight[1 - y] - model[1].weight[y]).sign()
    assert set((10 * alignment).round(decimals=3).unique().tolist()) == {0, 1}


@pytest.mark.parametrize("attack", [StepLl(), RStepLl(), IterLl()], ids=str)
def test_least_likely_attack_raises_that_class_and_ignores_the_label(attack):
    model, x, y = build_linear_task()
    adversarial = attack.run(build_problem(model, x, y, Linf(0.1)))
    assert torch.equal(adversarial, attack.run(build_problem(model, x, (y + 1) % 5, Linf(0.1))))
    least_likely = model(x).argmin(1, keepdim=True)
    assert (model(adversarial).softmax(1) > model(x).softmax(1)).gather(1, least_likely).all()


def test_mi_fgsm_passes_a_local_maximum_that_stops_bim():
    def model(x):
        margin = x + 0.02 * torch.sin(80 * x) - 0.8
        return torch.cat([torch.zeros_like(margin), margin], 1)

    x, y = torch.full((1, 1), 0.446), torch.zeros(1).long()
    problem = build_problem(model, x, y, Linf(0.4))
    assert not compute_success_mask(Bim(steps=100), problem)
    assert compute_success_mask(MiFgsm(steps=100), problem)


def test_transfer_averages_the_surrogates_and_never_queries_the_model():
    model, x, y = build_linear_task(classes=2)
    other = build_linear_task(classes=2, seed=1)[0]
    problem = build_problem(model, x, y, Linf(0.02))
    pass_count = problem.model.passes.forward
    # Neither is the model, but their mean is.
    surrogates = [lambda z: model(z) + other(z), lambda z: model(z) - other(z)]
    adversarial = Transfer(surrogates=surrogates).run(problem)
    assert problem.model.passes.forward == pass_count
    best = x + 0.02 * (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    assert ((adversarial - best).abs() < 1e-6).float().mean() > 0.97


def test_transfer_rejects_missing_and_incompatible_surrogates():
    model, x, y = build_linear_task()
    with pytest.raises(CasemateError, match="at least one"):
        Transfer(surrogates=[])
    with pytest.raises(CasemateError, match="3 classes"):
        Transfer(surrogates=build_linear_task(classes=3)[0]).run(
            build_problem(model, x, y, Linf(0.1))
        )


@pytest.mark.parametrize("exact", [True, False])
def test_fgsm_keeps_a_sign_that_bf16_would_lose(exact):
    model, x, y = build_linear_task((2,), classes=2, count=1)
    model[1].weight.data = torch.tensor([[1.0, 1.0], [2.0, 1.0001]])
    problem = build_problem(model, x, 0 * y, Linf(0.1, bounds=(-9, 9)))
    problem = problem.replace_model(problem.model.replace(fast_path=FastPath(bf16=True)))
    assert (Fgsm(exact=exact).run(problem) > x).tolist() == [[True, exact]]


def test_active_set_compacts_state_and_collects_dropped_points():
    model, x, y = build_linear_task(count=4)
    active = ActiveSet(build_problem(model, x, y, Linf(0.1)), x)
    active.point = x + 1
    state = torch.arange(8).view(2, 4)
    (state,) = active.keep_examples(torch.tensor([1, 3]), state, dim=1)
    assert state.tolist() == [[1, 3], [5, 7]]
    assert torch.equal(active.problem.goal.classes, y[[1, 3]])
    active.point = active.point + 1
    assert (active.collect_points() - x).flatten(1).mean(1).tolist() == pytest.approx([1, 2, 1, 2])
    active.keep_examples(torch.arange(0))
    assert not list(active.iterate_steps(3))


def test_ssp_converts_a_network_that_holds_a_non_leaf_tensor():
    model, x, y = build_linear_task(count=2)
    network = torch.nn.Conv2d(1, 2, 3).double()
    network.cached_weight = 2 * network.weight
    point = Ssp(steps=1, network=network, layer="").run(build_problem(model, x, y, Linf(0.1)))
    assert not torch.equal(point, x)
