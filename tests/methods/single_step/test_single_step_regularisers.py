import copy
from itertools import pairwise

import pytest
import torch
from support.training import CPU, THREAT, build_linear_net, build_session, generate_blobs
from torch import nn
from torch.nn.functional import cross_entropy

from casemate import CasemateError, Linf
from casemate.engine import Trainer
from casemate.methods import Awp, EpochFgsm, FgsmAt, Fgsmr, Ima, Lhfat, Pap, PgdAt
from casemate.methods.adaptive.budgets import BUDGETS
from casemate.methods.gradient_reuse.free import RATES
from casemate.methods.single_step.pap import FINISHED
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import compute_lp_norms

EPS = THREAT.eps


def build_deep_tanh_net():
    with fork_global_rng(0, CPU):
        layers = nn.Linear(36, 16), nn.Tanh(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)
    layers[0].weight.data *= 10
    return nn.Sequential(nn.Flatten(), *layers)


def perturb_inputs(model, x, y, method):
    session, batch = build_session(model, x, y, method)
    return session.method.perturb(session, batch).x


def test_fgsmr_penalty_and_its_weight_gradient_match_the_formula():
    model, (x, y) = build_deep_tanh_net(), generate_blobs(30)
    session, batch = build_session(model, x, y, Fgsmr(weight=2))
    adversarial = session.method.perturb(session, batch)
    actual = session.method.loss(session, batch, adversarial)["curvature"]
    ends = [end.clone().requires_grad_() for end in (x, adversarial.x)]
    total = sum(cross_entropy(model(end), y, reduction="sum") for end in ends)
    before, after = torch.autograd.grad(total, ends, create_graph=True)
    expected = 2 * 6 * EPS * compute_lp_norms(after - before, 2).mean()
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(term, model[1].weight)[0] for term in (actual, expected)]
    assert gradients[0].norm() > 1e-3
    torch.testing.assert_close(*gradients)


def test_fgsmr_has_a_finite_gradient_where_the_model_is_flat():
    model = build_deep_tanh_net()
    model[1].weight.data.zero_()
    session, batch = build_session(model, *generate_blobs(9), Fgsmr())
    session.method.step(session, batch)
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_pap_queue_yields_single_and_multi_step_pairs_for_one_gradient_per_batch():
    model, (x, y) = build_deep_tanh_net(), generate_blobs(40)
    one = perturb_inputs(model, x, y, FgsmAt())
    many = perturb_inputs(model, x, y, PgdAt(steps=3, random_start=False))
    session, batch = build_session(model, x, y, Pap(steps=3, examples=2, weight=3))
    for index in range(5):
        rows, before = slice(8 * index, 8 * index + 8), session.model.passes.backward
        part = batch.select(rows)
        adversarial = session.method.perturb(session, part)
        assert session.model.passes.backward - before == 8 + 2 * min(index + 1, 3)
        torch.testing.assert_close(adversarial.x, one[rows])
        losses = session.method.loss(session, part, adversarial)
        torch.testing.assert_close(losses["adversarial"], cross_entropy(model(one[rows]), y[rows]))
        assert ("pairing" in losses) == (index >= 2)
        if index >= 2:
            done = slice(8 * index - 16, 8 * index - 14)
            gap = 3 * (model(one[done]) - model(many[done])).square().mean()
            assert gap > 0
            torch.testing.assert_close(losses["pairing"], gap, atol=0, rtol=1e-3)


def test_pap_penalty_is_zero_for_a_binary_linear_model_and_feed_clears_the_pair():
    frozen = {"optimiser": lambda parameters: torch.optim.SGD(parameters, 0)}
    session, batch = build_session(
        build_linear_net(classes=2), *generate_blobs(3, classes=2), Pap(steps=2), **frozen
    )
    for _ in range(3):
        session.method.step(session, batch)
    assert session.compute_mean_losses()["pairing"] < 1e-10
    session.method.feed(session, batch)
    assert FINISHED not in session.step_cache


def test_pap_rejects_variable_length_inputs():
    with pytest.raises(CasemateError, match="inputs of one size"):
        build_session(
            build_linear_net(), *generate_blobs(9, shape=(36,)), Pap(), lengths=torch.arange(28, 37)
        )


def test_epoch_fgsm_holds_the_iterates_of_bim_and_is_fgsm_training_after_a_reset():
    model, (x, y) = build_deep_tanh_net(), generate_blobs(30)
    session, batch = build_session(model, x, y, EpochFgsm(step_size=1, reset_every=3))
    results = []
    for session.epoch, steps in enumerate([1, 2, 3, 1]):
        session.method.before_epoch(session)
        results.append(session.method.perturb(session, batch))
        bim = perturb_inputs(model, x, y, PgdAt(steps=steps, step_size=1, random_start=False))
        torch.testing.assert_close(results[-1].x, bim)
    assert not any(torch.equal(a.x, b.x) for a, b in pairwise(results))
    losses = session.method.loss(session, batch, results[-1])
    torch.testing.assert_close(losses["clean"], cross_entropy(model(x), y) / 2)
    fgsm = perturb_inputs(model, x, y, FgsmAt())
    torch.testing.assert_close(losses["adversarial"], cross_entropy(model(fgsm), y) / 2)


def test_lhfat_starts_every_batch_at_random_and_takes_short_steps():
    model, (x, y), recorded = build_linear_net(), generate_blobs(20), []
    session, batch = build_session(model, x, y, Lhfat(replays=3))
    model.register_forward_pre_hook(lambda _, args: recorded.append(args[0].detach() - x))
    session.method.before_epoch(session)
    for _ in range(2):
        session.method.step(session, batch)
    assert len(recorded) == session.updates == 6
    for start in (0, 3):
        assert recorded[start].abs().mean() == pytest.approx(EPS / 2, rel=0.1)
        assert (recorded[start + 1] - recorded[start]).abs().max() == pytest.approx(
            EPS / 4, rel=1e-3
        )


@pytest.mark.parametrize("optimiser", ["muon", "adamw", "sgd"])
def test_lhfat_slows_the_layer_whose_gradient_alternates(optimiser):
    model = build_deep_tanh_net()
    session, _ = build_session(model, *generate_blobs(9), Lhfat(), optimiser=optimiser)
    # The lengths of these sums over the sums of their lengths are 1/2, 0 and 1.
    gradients = [(1, 1, 1, -1), (1, -1, 1, -1), (2, 2, 2, 2)]
    for first, sign in ((0, 1), (2, -1)):
        session.epoch = first
        session.method.before_epoch(session)
        for gradient in zip(*gradients[::sign], strict=True):
            terms = zip(gradient, model[1::2], strict=True)
            total = sum(item * layer.weight.sum() for item, layer in terms)
            session.update(lambda total=total: {"linear": total})
        session.epoch += 1
        session.method.before_epoch(session)
        assert session.state[RATES].tolist() == pytest.approx([1.05, 0.8, 1.1][::sign])


@pytest.mark.parametrize("addons", [(), (Awp(),)], ids=["alone", "awp"])
@pytest.mark.parametrize("optimiser", ["muon", "adamw", "sgd"])
def test_lhfat_rate_scales_the_update_of_its_layer(optimiser, addons):
    def compute_updates(rates):
        model, options = build_deep_tanh_net().double(), {"optimiser": optimiser, "addons": addons}
        x, y = generate_blobs(9)
        session, batch = build_session(model, x.double(), y, Lhfat(replays=1), **options)
        session.epoch, session.state[RATES] = 1, torch.tensor(rates)
        before = copy.deepcopy(model)
        session.method.step(session, batch)
        return [a - b for a, b in zip(model.parameters(), before.parameters(), strict=True)]

    plain, scaled = compute_updates([1.0, 1.0, 1.0]), compute_updates([0.5, 1.25, 0.0])
    for rate, plain_update, scaled_update in zip(
        [0.5, 0.5, 1.25, 1.25, 0, 0], plain, scaled, strict=True
    ):
        assert plain_update.any()
        torch.testing.assert_close(scaled_update, rate * plain_update)


def test_lhfat_resumes_with_the_same_rates_from_any_step():
    def build_trainer():
        return Trainer(
            build_session(build_deep_tanh_net(), *generate_blobs(64), Lhfat(replays=2), epochs=2)[0]
        )

    uninterrupted, checkpoints = build_trainer(), []
    uninterrupted.run(lambda state: checkpoints.append(copy.deepcopy(state)), checkpoint_interval=0)
    assert len(checkpoints) == 3
    assert uninterrupted.session.state[RATES].min() == pytest.approx(0.8)
    for state in checkpoints:
        resumed = build_trainer()
        resumed.load_state_dict(state)
        resumed.run()
        torch.testing.assert_close(
            resumed.final_weights, uninterrupted.final_weights, atol=0, rtol=0
        )


def test_ima_grows_a_budget_to_the_margin_and_then_trains_on_the_boundary():
    model, (x, _) = build_linear_net(classes=2), generate_blobs(60, classes=2)
    x = 0.5 + (x - 0.5) / 2
    weight, logits = model[1].weight.detach(), model(x).detach()
    margins = (logits[:, 0] - logits[:, 1]).abs() / (weight[0] - weight[1]).abs().sum()
    eps, y = float(margins.median()), logits.argmax(1)
    y[:5] = 1 - y[:5]
    method, is_correct = Ima(growth=0.3, cap=1.1, bisections=10), torch.arange(60) >= 5
    session, batch = build_session(model, x, y, method, Linf(eps))
    expected = torch.full((60,), 0.3)
    for _ in range(6):
        adversarial = session.method.perturb(session, batch)
        is_broken = is_correct & (margins / eps < expected)
        expected = torch.where(
            is_broken, (expected + margins / eps) / 2, expected + 0.3 * is_correct
        )
        expected = expected.clamp_max(1.1)
        torch.testing.assert_close(session.state[BUDGETS], expected, atol=2e-3, rtol=0)
    assert 0 < is_broken.sum() < is_correct.sum()
    assert torch.equal(adversarial.x[~is_broken], x[~is_broken])
    assert (model(adversarial.x)[is_broken].softmax(1) - 0.5).abs().max() < 1e-3
    boundary = session.method.loss(session, batch, adversarial)["boundary"]
    assert boundary.item() == pytest.approx(0.5 * 0.6931 * int(is_broken.sum()) / 60, rel=1e-2)
