import copy
import math
from itertools import pairwise

import pytest
import torch
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
)
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

from casemate import L1, L2, CasemateError, Linf
from casemate.data.image.augmentation import crop_and_flip
from casemate.methods import (
    Atta,
    Awp,
    Elle,
    Fast,
    FastAdvPlus,
    FgsmAt,
    GradAlign,
    GradReg,
    PgdAt,
    StableFgsm,
    Yopo,
)
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import compute_dot_products, compute_lp_norms

EPS = THREAT.eps


def build_curved_net():
    with fork_global_rng(0, torch.device("cpu")):
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.Tanh(), nn.Linear(16, 3))
    model[1].weight.data *= 10
    return model


def perturb_inputs(model, x, y, method, threat=THREAT):
    session, batch = build_session(model, x, y, method, threat)
    return session.method.perturb(session, batch).x


def compute_losses(model, x, y, method, threat=THREAT):
    session, batch = build_session(model, x, y, method, threat)
    return session.method.loss(session, batch, batch)


def compute_input_gradient(model, x, y):
    x = x.clone().requires_grad_()
    loss = cross_entropy(model(x), y, reduction="sum")
    return torch.autograd.grad(loss, x, create_graph=True)[0]


def record_inputs(model):
    recorded = []
    model.register_forward_pre_hook(lambda _, args: recorded.append(args[0].detach().clone()))
    return recorded


@pytest.mark.parametrize(("step_size", "only_corners"), [(1.25, False), (2, True)])
def test_fast_takes_one_gradient_and_a_long_step_reaches_only_corners(step_size, only_corners):
    x, y = generate_blobs(30)
    session, batch = build_session(build_curved_net(), x, y, Fast(step_size=step_size))
    sizes = (session.method.perturb(session, batch).x - x).abs()
    assert session.model.passes.backward == len(x)
    assert sizes.max() < EPS + 1e-6
    assert bool(sizes.min() > EPS - 1e-6) == only_corners


def test_stable_fgsm_stops_at_the_first_wrong_checkpoint():
    model, (x, _) = build_curved_net(), generate_blobs(200)
    y = model(x).argmax(1)
    y[:20] = model(x[:20]).argmin(1)
    full_step = perturb_inputs(model, x, y, Fast()) - x
    offsets = perturb_inputs(model, x, y, StableFgsm()) - x
    parts = (
        3 * compute_dot_products(offsets, full_step) / compute_dot_products(full_step, full_step)
    ).round()
    torch.testing.assert_close(offsets, full_step * parts.view(-1, 1, 1, 1) / 3)
    assert set(parts.tolist()) == {0, 1, 2, 3}
    assert not parts[:20].any()
    for part in (1, 2):
        is_wrong = model(x + full_step * part / 3).argmax(1) != y
        assert is_wrong[parts == part].all()
        assert not is_wrong[parts > part].any()


def count_gradients_per_step(session, batch, steps):
    counts = []
    for session.step in range(steps):
        session.progress, before = (session.step + 0.5) / steps, session.model.passes.backward
        session.method.perturb(session, batch)
        counts.append((session.model.passes.backward - before) // len(batch))
    return counts


def test_fastadv_plus_runs_one_pgd_period_per_accuracy_drop(monkeypatch):
    accuracies = iter([0.5, 0.45, 0.2, 0.2, 0.5])
    monkeypatch.setattr(FastAdvPlus, "_measure_robustness", lambda *_: next(accuracies))
    session, batch = build_session(
        build_linear_net(), *generate_blobs(9), FastAdvPlus(interval=2, steps=4)
    )
    assert count_gradients_per_step(session, batch, 12) == [1] * 6 + [4] * 2 + [1] * 4


def test_fastadv_plus_measures_robust_accuracy_and_can_finish_with_pgd():
    model, (x, y) = build_linear_net(classes=2), generate_blobs(60, classes=2)
    threat, y = Linf(0.01), model(x).argmax(1)
    session, batch = build_session(model, x, y, FastAdvPlus(finish=0.5), threat)
    worst = perturb_inputs(model, x, y, FgsmAt(), threat)
    robust = float((model(worst).argmax(1) == y).float().mean())
    assert session.method._measure_robustness(session) == pytest.approx(robust)
    assert count_gradients_per_step(session, batch, 4) == [1, 1, 10, 10]


def test_gradalign_is_zero_for_a_binary_linear_model_even_with_dropout():
    model = nn.Sequential(nn.Dropout(0.5), build_linear_net(classes=2)).train()
    assert (
        compute_losses(model, *generate_blobs(30, classes=2), GradAlign())["alignment"].abs() < 1e-6
    )


def test_gradalign_differentiates_only_the_gradient_at_the_noisy_point():
    model, (x, y) = build_curved_net(), generate_blobs(30)
    recorded = record_inputs(model)
    actual = compute_losses(model, x, y, GradAlign(weight=2))["alignment"]
    noisy = next(z for z in reversed(recorded) if not torch.equal(z, x))
    clean, other = (compute_input_gradient(model, z, y).flatten(1) for z in (x, noisy))
    expected = 2 * (1 - cosine_similarity(clean.detach(), other)).mean()
    gradients = [torch.autograd.grad(term, model[1].weight)[0] for term in (actual, expected)]
    assert gradients[0].norm() > 1e-3
    torch.testing.assert_close(*gradients)


def test_gradalign_skips_examples_without_a_gradient():
    model = build_curved_net()
    model[1].weight.data.zero_()
    term = compute_losses(model, *generate_blobs(30), GradAlign())["alignment"]
    assert term == 0
    assert not torch.autograd.grad(term, model[1].weight)[0].any()


@pytest.mark.parametrize(
    ("threat", "alignment", "linearity"),
    [
        (Linf(2 / 255), 0.2, 1000),
        (Linf(12 / 255), 0.4**0.5, 5e6**0.5),
        (Linf(16 / 255), 2, 5000),
        (Linf(16, bounds=(0, 255)), 2, 5000),
        (Linf(0.3), 0.2, 1000),
        (L2(0.5), 0.2, 1000),
    ],
)
def test_gradalign_and_elle_default_weights_follow_epsilon(threat, alignment, linearity):
    for cls, weight in ((GradAlign, alignment), (Elle, linearity)):
        default, provided = (
            compute_losses(build_curved_net(), *generate_blobs(30), method, threat)
            for method in (cls(), cls(weight=weight))
        )
        torch.testing.assert_close(default, provided, atol=0, rtol=1e-4)


def test_elle_is_zero_for_an_affine_loss_and_takes_no_input_gradient():
    affine, (x, y) = build_linear_net(classes=2), generate_blobs(30, classes=2)
    affine[1].bias.data = torch.tensor([0.0, 30.0])
    assert compute_losses(affine, x, 0 * y, Elle())["linearity"] < 1e-6
    session, batch = build_session(build_curved_net(), x, y, Elle())
    assert session.method.loss(session, batch, batch)["linearity"] > 1e-3
    assert session.model.passes.backward == 0


def test_adaptive_elle_activates_at_a_spike_and_then_decays():
    session, _ = build_session(
        build_linear_net(), *generate_blobs(9), Elle(adaptive=True, weight=100)
    )
    weights = []
    for error in (1, 2, 1, 2, 9, 1, 1):
        for _ in range(2):
            weight = session.method._adapt_weight(session, torch.tensor(float(error)))
        session.method.after_update(session)
        weights.append(float(weight))
    assert weights == pytest.approx([0, 0, 0, 0, 100, 99, 98.01])


@pytest.mark.parametrize("method", [GradAlign(), Elle(), GradReg(penalty=True)])
def test_linearity_penalties_are_unchanged_under_bf16(method):
    results = []
    for bf16 in (False, True):
        session, batch = build_session(build_curved_net(), *generate_blobs(30), method)
        session.model = session.model.replace(fast_path=FastPath(bf16=bf16))
        results.append([*session.method.loss(session, batch, batch).values()])
    assert results[0][0] != results[1][0]
    assert results[0][1] == results[1][1]


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize(
    ("threat", "own", "dual"),
    [(Linf(0.002), math.inf, 1), (L2(0.05), 2, 2), (L1(0.05), 1, math.inf)],
)
def test_grad_reg_takes_the_steepest_step_with_the_threats_gain(p, threat, own, dual):
    model, (x, y) = build_curved_net(), generate_blobs(30)
    gradient = compute_input_gradient(model, x, y).detach()
    step = perturb_inputs(model, x, y, GradReg(p=p), threat) - x
    q = {1: math.inf, 2: 2, 3: 1.5, math.inf: 1}[p]
    torch.testing.assert_close(
        compute_dot_products(gradient, step), threat.eps * compute_lp_norms(gradient, dual)
    )
    torch.testing.assert_close(
        compute_dot_products(gradient, step),
        compute_lp_norms(step, p) * compute_lp_norms(gradient, q),
    )
    if p == own:
        torch.testing.assert_close(compute_lp_norms(step, p), torch.full((30,), threat.eps))


def test_grad_reg_penalty_is_the_dual_norm_of_the_gradient():
    model, (x, y) = build_curved_net(), generate_blobs(30)
    actual = compute_losses(model, x, y, GradReg(penalty=True), L2(0.3))["gradient"]
    expected = 0.3 * compute_lp_norms(compute_input_gradient(model, x, y), 2).mean()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(t, model[1].weight) for t in (actual, expected))
    )


@pytest.mark.parametrize("inner_steps", [1, 3])
def test_yopo_follows_pgd_and_updates_once_on_the_mean_gradient(inner_steps):
    model, (x, y) = build_curved_net(), generate_blobs(30)
    model[2] = nn.ReLU(inplace=True)
    reference, method = copy.deepcopy(model), Yopo(rounds=4, inner_steps=inner_steps, step_size=0.1)
    session, batch = build_session(model, x, y, method, optimiser=lambda p: torch.optim.SGD(p, 1))
    recorded, deep = record_inputs(model), record_inputs(model[3])
    session.method.step(session, batch)
    points = recorded[:: inner_steps + 1]
    assert (len(points), len(deep), session.updates) == (4, 4, 1)
    for point, following in pairwise(points):
        # The first layer is affine, so the inner steps share one direction.
        shifted = (
            point + inner_steps * 0.1 * EPS * compute_input_gradient(reference, point, y).sign()
        )
        torch.testing.assert_close(following, shifted.clamp(x - EPS, x + EPS))
    cross_entropy(reference(torch.cat(points)), y.repeat(4)).backward()
    for after, before in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(after, before - before.grad)


class TwoBranchLinearNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = build_linear_net(0), build_linear_net(1)

    def forward(self, x):
        return self.left(x) + self.right(x)


def test_yopo_rejects_a_layer_that_the_input_bypasses():
    with pytest.raises(CasemateError, match=r"'left\.1' is not one"):
        build_session(TwoBranchLinearNet(), *generate_blobs(9), Yopo())
    with pytest.raises(CasemateError, match="no layer 'stem'"):
        build_session(build_small_net(), *generate_blobs(9), Yopo(layer="stem"))


@pytest.mark.parametrize("method", [Yopo(layer="2"), Elle(adaptive=True), GradAlign()])
def test_yopo_elle_and_gradalign_combine_with_awp(method):
    model = build_small_net().train()
    session, batch = build_session(model, *generate_blobs(9), method, addons=(Awp(),))
    session.method.step(session, batch)
    assert model[1].num_batches_tracked == getattr(method, "rounds", 1)
    assert all(weight.isfinite().all() and weight.requires_grad for weight in model.parameters())


def test_atta_after_k_epochs_equals_pgd_k_until_the_reset():
    model, (x, y) = build_curved_net(), generate_blobs(30)
    session, batch = build_session(model, x, y, Atta(step_size=0.25, reset_every=3))
    for session.epoch, steps in enumerate([1, 2, 3, 1]):
        session.method.before_epoch(session)
        order = torch.arange(30).roll(session.epoch)
        pgd = perturb_inputs(model, x, y, PgdAt(steps=steps, step_size=0.25, random_start=False))
        torch.testing.assert_close(
            session.method.perturb(session, batch.select(order)).x, pgd[order]
        )


def test_atta_carries_each_perturbation_through_crops_and_flips():
    x, y = generate_blobs(30, shape=(2, 8, 8))
    model = nn.Sequential(nn.Flatten(), nn.Linear(128, 3))
    session, batch = build_session(model, x, y, Atta(step_size=0), augment=crop_and_flip)
    # Offsets are proportional to the image, so that any misalignment is detected.
    stored = session.state["atta.offsets"].copy_(x.flatten(1)).clone()
    augmented = session.method.feed(session, batch)
    assert not torch.equal(augmented.x, x)
    adversarial = session.method.perturb(session, augmented).x
    torch.testing.assert_close(adversarial, augmented.x * (1 + EPS), atol=1e-4, rtol=0)
    assert torch.equal(session.state["atta.offsets"], stored)


def test_atta_rejects_custom_augmentation_and_oversized_storage(monkeypatch):
    with pytest.raises(CasemateError, match="cannot undo"):
        build_session(build_linear_net(), *generate_blobs(9), Atta(), augment=lambda x: x.flip(2))
    monkeypatch.setattr("casemate.methods.shared.session_utils.MAX_STORED_BYTES", 100)
    with pytest.raises(CasemateError, match="stores a perturbation"):
        build_session(build_linear_net(), *generate_blobs(9), Atta())
