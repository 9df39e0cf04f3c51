import pytest
import torch
from support.training import CPU, THREAT, build_session, generate_blobs
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize

import casemate as cm
from casemate.methods import Atblr, Mter, Tla
from casemate.methods.shared.forward_passes import find_next_allowed
from casemate.runtime.randomness import fork_global_rng


def build_tanh_net(bias=True):
    """Build a model whose features are `model[:-1](x)`."""
    with fork_global_rng(0, CPU):
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3, bias=bias))


def run_attack_and_loss(model, method, threat=THREAT, classes=3):
    session, batch = build_session(model, *generate_blobs(12, classes=classes), method, threat)
    adversarial = session.method.perturb(session, batch)
    return session, batch, adversarial, session.method.loss(session, batch, adversarial)


def test_find_next_allowed_wraps_around_and_falls_back_to_the_start_index():
    classes, indices = torch.tensor([0, 0, 1, 2, 0]), torch.arange(5)
    is_same_class = classes[:, None] == classes
    assert find_next_allowed(is_same_class, indices).tolist() == [1, 4, 2, 3, 0]
    assert find_next_allowed(~is_same_class, indices).tolist() == [2, 2, 3, 4, 2]
    assert find_next_allowed(~is_same_class[3:], indices[3:]).tolist() == [4, 2]
    assert find_next_allowed(torch.zeros_like(is_same_class), indices).tolist() == indices.tolist()


def test_tla_matches_a_per_example_reference():
    model = build_tanh_net()
    session, batch = build_session(model, *generate_blobs(12), Tla(margin=0.5), cm.Linf(0))
    shifted = batch.with_inputs(batch.x + 0.3 * torch.randn_like(batch.x))
    losses = session.method.loss(session, batch, shifted)
    clean, expected = model[:-1](batch.x), cross_entropy(model(shifted.x), batch.targets)
    for row, anchor in enumerate(model[:-1](shifted.x)):
        distances = 1 - cosine_similarity(anchor[None], clean).abs()
        negative = min((j for j in range(12) if j % 3 != row % 3), key=lambda j: distances[j])
        for positive in (row, (row + 3) % 12):
            hinge = (distances[positive] - distances[negative] + 0.5).relu()
            squares = (anchor**2 + clean[positive] ** 2 + clean[negative] ** 2).mean()
            expected = expected + 2 * (hinge + 0.001 * squares) / 12
    torch.testing.assert_close(sum(losses.values()), expected)


def test_tla_depends_on_feature_scale_only_through_decay():
    plain, scaled = (nn.Sequential(*build_tanh_net()[:2], build_tanh_net()[3]) for _ in range(2))
    with torch.no_grad():
        scaled[1].weight *= 4
        scaled[1].bias *= 4
        scaled[2].weight /= 4
    first, second = (run_attack_and_loss(model, Tla(margin=0.5))[-1] for model in (plain, scaled))
    assert first["own"] > 0 and first["classmate"] > 0
    torch.testing.assert_close(second, first | {"decay": 16 * first["decay"]})


@pytest.mark.parametrize("method", [Tla(), Mter()], ids=type)
def test_triplet_methods_have_finite_gradients_on_a_single_class_batch(method):
    model = build_tanh_net()
    sum(run_attack_and_loss(model, method, classes=1)[-1].values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_mter_attacks_towards_another_class_and_gives_the_result_no_cross_entropy():
    model = build_tanh_net()
    _, batch, adversarial, losses = run_attack_and_loss(model, Mter(weight=3, margin=0.4))
    source, adversarial_x = (normalize(model[:-1](item.x)) for item in (batch, adversarial))
    target = source.roll(-1, 0)
    assert (cosine_similarity(adversarial_x, target) > cosine_similarity(source, target)).all()
    hinge = (
        (adversarial_x - source).norm(dim=1) - (adversarial_x - target).norm(dim=1) + 0.4
    ).relu()
    expected = {"clean": cross_entropy(model(batch.x), batch.targets), "triplet": 3 * hinge.mean()}
    torch.testing.assert_close(losses, expected)


def test_atblr_learns_the_means_through_the_gaussian_logits():
    model = build_tanh_net()
    _, batch, _, losses = run_attack_and_loss(model, Atblr())
    means = model[-1].weight
    logits = -(model[:-1](batch.x)[:, None] - means).square().sum(2) / 2
    expected = cross_entropy(logits, batch.targets) / 2
    torch.testing.assert_close(losses["clean"], expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(v, means) for v in (losses["clean"], expected))
    )


@pytest.mark.parametrize(("gap", "push"), [(100, 1), (0, 0)])
def test_atblr_pulls_clean_features_in_and_pushes_attacked_ones_out_up_to_the_gap(gap, push):
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 3))
    session, batch = build_session(model, *generate_blobs(12), Atblr(weight=12, gap=gap))
    offset = batch.x - model[1].weight[batch.targets].detach().view_as(batch.x)
    clean, shifted = batch.x.clone().requires_grad_(), (batch.x + offset).requires_grad_()
    losses = session.method.loss(session, batch.with_inputs(clean), batch.with_inputs(shifted))
    losses["likelihood"].backward()
    torch.testing.assert_close(clean.grad, offset)
    torch.testing.assert_close(shifted.grad, -2 * push * offset)


def test_atblr_model_outputs_the_mixture_posterior_after_loading(tmp_path):
    x, y = generate_blobs(90)
    options = {"epochs": 4, "optimiser": "adamw", "learning_rate": 0.05, "out": tmp_path}
    cm.harden(build_tanh_net(), (x, y), THREAT, method=Atblr(steps=1), **options)
    model = cm.load(tmp_path, model=build_tanh_net())
    posterior = (-torch.cdist(model[:-1](x), model[-1].weight).square() / 2).softmax(1)
    torch.testing.assert_close(model(x).softmax(1), posterior)


@pytest.mark.parametrize("model", [build_tanh_net(bias=False), build_tanh_net().append(nn.Tanh())])
def test_atblr_rejects_a_head_without_bias_or_with_a_final_activation(model):
    with pytest.raises(cm.CasemateError, match="atblr needs a model whose last"):
        build_session(model, *generate_blobs(12), Atblr())
