import copy

import pytest
import torch
from support.models import build_linear_task, compute_linear_distances
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    generate_blobs,
    has_same_weights,
)
from torch.nn.functional import cross_entropy

from casemate import L2, CasemateError, Linf
from casemate.methods import (
    Atta,
    Curriculum,
    Customized,
    Dat,
    Elle,
    FastAdvPlus,
    Fat,
    GradReg,
    Iaat,
    Mma,
    PgdAt,
    StableFgsm,
    Trades,
    Yopo,
)
from casemate.methods.adaptive.budgets import BUDGETS
from casemate.methods.adaptive.curricula import compute_stationarity_gap
from casemate.runtime.rows import compute_dot_products, compute_lp_norms

EPS = THREAT.eps


def perturb_inputs(model, x, y, method, threat=THREAT, progress=0.0):
    session, batch = build_session(model, x, y, method, threat)
    session.progress = progress
    return session.method.perturb(session, batch).x


def converge_budgets(method, threat, p, visits):
    """Return converged budgets and true margins, in units of epsilon, of a frozen linear model."""
    model, x, y = build_linear_task(classes=2)
    margins = compute_linear_distances(model, x, y, p) / threat.eps
    y[:5], margins[:5] = 1 - y[:5], 0
    session, batch = build_session(model, x, y, method, threat)
    session.progress = 0.5
    for visit in range(visits):
        session.method.perturb(session, batch.select(torch.arange(len(y)).roll(visit)))
    return session.state[BUDGETS], margins, session, batch


def test_curriculum_splits_each_batch_evenly_over_strengths_that_never_fall():
    x, y = generate_blobs(60, classes=2)
    session, batch = build_session(
        build_linear_net(classes=2), x, y, Curriculum(steps=4, step_size=0.2)
    )
    for session.progress, level in [(0, 0), (0.3, 2), (0.1, 2), (0.9, 4)]:
        steps = compute_lp_norms(session.method.perturb(session, batch).x - x, torch.inf) / (
            0.2 * EPS
        )
        assert steps.round().long().bincount().tolist() == [60 // (level + 1)] * (level + 1)


def test_curriculum_advances_and_restores_the_best_weights_on_a_plateau():
    model, x, y = build_linear_task()
    best = copy.deepcopy(model)
    session, _ = build_session(model, x, y, Curriculum(patience=0.2))
    levels = []
    for session.progress in (0.1, 0.2, 0.4):
        model[1].weight.data *= 1 if session.progress == 0.1 else 0.5
        session.method.after_epoch(session, {})
        levels.append(session.method.get_attack_steps(session))
    assert levels == [0, 0, 1]
    assert has_same_weights(model, best)


@pytest.mark.parametrize(
    ("method", "plain"),
    [
        (Fat(tau=10, rising=False), PgdAt()),
        (Fat(tau=10, rising=False, beta=6), Trades()),
        (Dat(threshold=0), PgdAt()),
    ],
)
def test_fat_and_dat_without_early_stopping_equal_the_plain_attack(method, plain):
    task = build_linear_task()
    assert torch.equal(perturb_inputs(*task, method), perturb_inputs(*task, plain))


@pytest.mark.parametrize(("progress", "tau"), [(0.1, 0), (0.5, 1), (1.0, 2)])
def test_fat_stops_tau_steps_after_a_mistake(progress, tau):
    model, x, _ = build_linear_task()
    y = model(x).argmin(1)
    plain = PgdAt(steps=tau, step_size=0.25) if tau else PgdAt(step_size=0)
    threat = Linf(0.005)
    adversarial = perturb_inputs(model, x, y, Fat(), threat, progress)
    assert torch.equal(adversarial, perturb_inputs(model, x, y, plain, threat))


def test_stationarity_gap_matches_the_closed_form_and_vanishes_at_the_corner():
    model, x, y = build_linear_task(classes=2)
    session, batch = build_session(model, x, y, Dat())
    problem = session.problem(batch)
    point = problem.region.sample(session.random).requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(model(point), y, reduction="sum"), point)
    gap = compute_stationarity_gap(problem.region, point, problem.slope(point))
    torch.testing.assert_close(
        gap, EPS * compute_lp_norms(gradient, 1) - compute_dot_products(point - x, gradient)
    )
    corner = x + EPS * gradient.sign()
    assert gap.min() > 0
    assert (
        compute_stationarity_gap(problem.region, corner, problem.slope(corner)).abs().max() < 1e-6
    )


def test_dat_attack_grows_stronger_over_the_run():
    model, x, y = build_linear_task(classes=2)
    results = [perturb_inputs(model, x, y, Dat(), progress=progress) for progress in (0, 0.6, 0.8)]
    early, middle, late = (cross_entropy(model(point), y) for point in results)
    assert early < middle < late
    assert torch.equal(results[-1], perturb_inputs(model, x, y, PgdAt()))


def test_iaat_converges_to_within_gamma_of_each_margin():
    budgets, margins, *_ = converge_budgets(
        Iaat(steps=2, rate=0.5), Linf(0.02), torch.inf, visits=40
    )
    assert margins.max() > 1.5
    assert (margins - budgets).max() <= Iaat.gamma
    assert (budgets - margins).max() < 1e-4


def test_iaat_is_pgd_training_during_its_warm_up():
    task = build_linear_task()
    assert torch.equal(perturb_inputs(*task, Iaat()), perturb_inputs(*task, PgdAt()))


@pytest.mark.parametrize(("threat", "p"), [(Linf(0.01), torch.inf), (L2(0.05), 2)])
def test_mma_finds_each_margin_and_trains_on_the_narrow_ones(threat, p):
    budgets, margins, session, batch = converge_budgets(Mma(steps=40), threat, p, visits=2)
    # In L2 the attack direction retains part of its random start, which lengthens the path.
    expected, slack = margins.clamp_max(1.05 * 2.5), 1.03 if p == 2 else 1
    assert (expected - 1e-4 <= budgets).all() and (budgets <= slack * expected + 0.005).all()
    losses = session.method.loss(session, batch, session.method.perturb(session, batch))
    clean = cross_entropy(session.model.logits(batch), batch.targets, reduction="none").detach()
    assert (margins > 2.5).any()
    on_boundary = ((margins > 0) & (margins < 2.5)).sum() * torch.tensor(2.0).log()
    expected = (clean[:5].sum() + on_boundary) / len(batch) * 2 / 3
    torch.testing.assert_close(losses["boundary"].detach(), expected, atol=0.005, rtol=0)


def test_customized_budgets_stop_growing_at_the_margin_or_the_cap():
    method = Customized(steps=1, growth=0.1, smoothing=0)
    budgets, margins, *_ = converge_budgets(method, Linf(0.02), torch.inf, visits=15)
    torch.testing.assert_close(budgets, ((margins * 10).floor() / 10).clamp_max(1.1))


def test_customized_softens_labels_in_proportion_to_the_budget():
    session, batch = build_session(
        build_linear_net(), *generate_blobs(3000), Customized(smoothing=0.3)
    )
    session.state[BUDGETS][1000:] = 1
    labels = session.method._build_soft_goal(session, batch).labels
    true = labels.gather(1, batch.targets[:, None])
    torch.testing.assert_close(labels.sum(1), torch.ones(3000))
    assert (true[:1000] == 1).all()
    assert float(true[1000:].mean()) == pytest.approx(0.8, abs=0.01)
    assert float(true[1000:].std()) == pytest.approx(0.3 / 18**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("method_class", "option", "value"),
    [
        (Atta, "reset_every", 0),
        (Curriculum, "until", 2),
        (Customized, "smoothing", 1),
        (Dat, "threshold", -1),
        (Elle, "weight", "much"),
        (FastAdvPlus, "drop", 10),
        (Fat, "tau", 0.5),
        (GradReg, "p", 0.5),
        (Iaat, "rate", 2),
        (Mma, "hinge", 0.1),
        (StableFgsm, "checkpoints", 0),
        (Yopo, "rounds", 1),
    ],
)
def test_method_error_names_the_invalid_option(method_class, option, value):
    with pytest.raises(CasemateError, match=f"^{option} must be"):
        method_class(**{option: value})
