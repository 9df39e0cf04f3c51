"""Tests of the methods that train a generator or a discriminator."""

import copy
from dataclasses import replace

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
from torch.nn.functional import cross_entropy

import casemate as cm
from casemate.engine import Trainer
from casemate.methods import (
    CaeAt,
    GanAt,
    GanDef,
    GanSamples,
    Ladder,
    OnManifold,
    RobGan,
    Stackelberg,
)
from casemate.methods.generative.feature_decoding import AttentiveSvm
from casemate.methods.generative.gan import FoolBothHeads
from casemate.methods.generative.gan_at import compute_classifier_loss
from casemate.methods.generative.gandef import compute_discriminator_loss
from casemate.methods.generative.networks import compute_logits_and_codes
from casemate.methods.generative.stackelberg import SHIFTS, LatentShiftGame
from casemate.methods.generative.vae import get_vae

WARM_UP_METHODS = [
    OnManifold(steps=1, width=2),
    Stackelberg(steps=1, width=2),
    CaeAt(width=2),
    Ladder(width=2),
    RobGan(steps=1, width=2),
    GanSamples(steps=1, width=2),
]
IMAGE_METHODS = [*WARM_UP_METHODS, GanAt(steps=1, width=2)]
EARLY, LATE = 0.1, 0.9


def parametrize_methods(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.name)


def start_session(method, progress=LATE, model=None, dtype=torch.float32, **options):
    x, y = generate_blobs(24)
    model = (model or build_linear_net()).to(dtype)
    session, batch = build_session(model, x.to(dtype), y, method, **options)
    session.progress = progress
    return session, batch


def capture_training_batches(session, batch):
    """Run one step, and return the clean and adversarial batches that it passes to the loss."""
    recorded, learn = [], session.learn
    session.learn = lambda *batches: (recorded.append(batches), learn(*batches))
    session.method.step(session, batch)
    session.learn = learn
    return recorded[0]


def compute_accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


@parametrize_methods(IMAGE_METHODS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 3), (3, 224, 224)], ids=str)
def test_generative_methods_support_any_image_size_and_range(method, shape):
    x, y = generate_blobs(2, shape, classes=2)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * shape[0], 2))
    threat = cm.Linf(0.5, bounds=(10, 20))
    session, batch = build_session(model, 10 + 10 * x, y, replace(method, width=1), threat)
    for session.progress in (EARLY, LATE):
        images = capture_training_batches(session, batch)[1].x
    assert images.shape[1:] == shape
    assert images.min() >= 10 and images.max() <= 20


@parametrize_methods(IMAGE_METHODS)
def test_generative_methods_reject_non_image_and_unbounded_inputs(method):
    with pytest.raises(cm.CasemateError, match=f"{method.name} takes images"):
        build_session(build_linear_net(), *generate_blobs(6, (36,)), method)
    with pytest.raises(cm.CasemateError, match="set finite bounds"):
        start_session(method, threat=cm.Linf(0.1, bounds=(0, torch.inf)))


@parametrize_methods(WARM_UP_METHODS)
def test_generator_methods_never_select_a_warm_up_checkpoint(method):
    session, _ = start_session(replace(method, warm_up=0.7), epochs=3)
    history = Trainer(session).run()
    assert [epoch.metrics["score"] for epoch in history.epochs[:2]] == [0, 0]
    assert history.best_epoch == 3
    with pytest.raises(cm.CasemateError, match="early-stop"):
        start_session(method, addons=(cm.methods.EarlyStop(),))


@parametrize_methods(WARM_UP_METHODS[:4])
def test_resynthesis_methods_replace_a_fraction_of_the_batch_after_warm_up(method):
    session, batch = start_session(replace(method, share=0.25), EARLY)
    assert session.method.perturb(session, batch) is batch
    session.progress = LATE
    changed = (session.method.perturb(session, batch).x != batch.x).flatten(1).any(1)
    assert changed.tolist() == [True] * 6 + [False] * 18


@pytest.mark.parametrize("method", [Stackelberg(width=2), CaeAt(width=2), Ladder(width=2)])
def test_gradient_free_resynthesis_takes_no_input_gradient(method):
    session, batch = start_session(method)
    requires_grad_flags = []
    session.model.module.register_forward_pre_hook(
        lambda _, x: requires_grad_flags.append(x[0].requires_grad)
    )
    session.method.step(session, batch)
    assert requires_grad_flags and not any(requires_grad_flags)


def test_vae_trains_during_warm_up_and_is_frozen_afterwards():
    session, batch = start_session(OnManifold(steps=1, width=4), EARLY)
    vae = get_vae(session)
    for _ in range(25):
        session.method.step(session, batch)
    generated = vae.decode(vae.encode(batch)[0], batch.targets)
    assert (generated - batch.x).square().mean() < batch.x.var(0).mean() / 2
    session.progress, before = LATE, copy.deepcopy(vae)
    session.method.step(session, batch)
    assert has_same_weights(vae, before)


def test_on_manifold_decodes_nearby_codes_that_raise_the_loss():
    session, batch = start_session(OnManifold(radius=0.3, width=2), dtype=torch.float64)
    method, vae, model = session.method, get_vae(session), session.model.module
    session.reseed("same")
    codes = method.attack_codes(session.model, vae, batch, session.random)
    clean = vae.encode(batch)[0]
    session.reseed("same")
    assert torch.equal(method.synthesise_inputs(session, batch), vae.decode(codes, batch.targets))
    assert (codes - clean).abs().max().item() == pytest.approx(0.3)
    before, after = (
        cross_entropy(model(vae.decode(item, batch.targets)), batch.targets, reduction="none")
        for item in (clean, codes)
    )
    assert (after > before).all()


@torch.no_grad()
def test_stackelberg_raises_the_payoff_of_the_classes_in_the_batch():
    session, batch = start_session(Stackelberg(width=2), dtype=torch.float64)
    batch, start = batch.select(batch.targets < 2), session.state[SHIFTS]
    unpenalised, penalised = (
        LatentShiftGame(session.model, get_vae(session), batch, session.random, p) for p in (0, 100)
    )
    shifts = unpenalised.anneal_shifts(start, range(12), 0)
    assert (unpenalised.compute_payoffs(shifts) > unpenalised.compute_payoffs(start))[:2].all()
    assert shifts[:2].any(2).all() and not shifts[2].any()
    assert not penalised.anneal_shifts(start, range(12), 0).any()
    heated = penalised.anneal_shifts(start, range(1), 1e9)
    assert heated[:2, 0].all() and not heated[:, 1].any()


def test_stackelberg_keeps_its_shifts_between_batches():
    session, batch = start_session(Stackelberg(price=0, width=2))
    session.method.step(session, batch)
    assert session.state[SHIFTS].any()


def test_cae_at_trains_on_reconstructions_and_on_their_error():
    model = nn.Sequential(build_linear_net(classes=8), nn.Linear(8, 3))
    session, batch = start_session(CaeAt(width=2), model=model)
    decoded = session.networks["decoder"](compute_logits_and_codes(session, batch)[1])
    losses = session.method.loss(session, batch, session.method.perturb(session, batch))
    torch.testing.assert_close(losses["adversarial"], cross_entropy(model(decoded), batch.targets))
    torch.testing.assert_close(losses["reconstruction"], 20 * (decoded - batch.x).square().mean())
    assert torch.autograd.grad(losses["reconstruction"], model[0][1].weight)[0].any()


def test_ladder_moves_the_svm_score_by_the_distance_times_the_norm():
    svm, codes = AttentiveSvm(5, 3).double(), torch.randn(4, 5, dtype=torch.float64)
    sources, target_classes = torch.zeros(4, dtype=torch.long), torch.full((4,), 2)
    attention = svm.compute_attention(codes)
    shifted = codes + 0.7 * svm.compute_normals(codes, sources, target_classes)
    gain = svm.planes(attention * shifted) - svm.planes(attention * codes)
    normal = attention * (svm.planes.weight[2] - svm.planes.weight[0])
    torch.testing.assert_close(gain[:, 2] - gain[:, 0], 0.7 * normal.norm(dim=1))


def test_ladder_fits_its_svm_and_decodes_codes_nearer_to_another_class():
    session, batch = start_session(Ladder(width=2, distance=0.2), EARLY)
    for _ in range(20):
        session.method.step(session, batch)
    svm, codes, decoded = session.networks["svm"], compute_logits_and_codes(session, batch)[1], []
    session.networks["decoder"].register_forward_pre_hook(lambda _, x: decoded.append(x[0]))
    session.method.synthesise_inputs(session, batch)
    before, after = (
        svm.planes(svm.compute_attention(codes) * item) for item in (codes, decoded[0])
    )
    assert torch.equal(before.argmax(1), batch.targets)
    assert cross_entropy(after, batch.targets) > cross_entropy(before, batch.targets)
    assert (decoded[0] - codes).norm(dim=1).max() <= 0.2 * 6


@pytest.mark.parametrize("threat", [THREAT, cm.L2(0.3), cm.L1(1.0)], ids=str)
def test_gan_at_generator_approaches_the_worst_case_of_a_linear_model(threat):
    method = GanAt(steps=100, gamma=0, width=2)
    session, batch = start_session(method, threat=threat, learning_rate=0.0)
    model, ball = session.model.module, threat.around(batch)
    images = capture_training_batches(session, batch)[1].x
    worst = cm.attack(model, batch.x, batch.targets, threat, attack="pgd", steps=5)
    clean, actual, most = (cross_entropy(model(x), batch.targets) for x in (batch.x, images, worst))
    assert ball.contains(images).all()
    assert actual - clean > (most - clean) / 2
    passes = session.model.passes.forward
    method.perturb(session, batch)
    assert session.model.passes.forward == passes


def test_gan_at_adds_gamma_times_the_generators_squared_gradient():
    session, batch = start_session(GanAt(gamma=1e-6, width=2), dtype=torch.float64)
    plain = compute_classifier_loss(session, batch)
    gradients = torch.autograd.grad(plain, list(session.networks["generator"].parameters()))
    loss = session.method.loss(session, batch, session.method.perturb(session, batch))
    penalty = 1e-6 * sum(gradient.square().sum() for gradient in gradients)
    assert (loss["adversarial"] - plain).item() == pytest.approx(penalty.item(), rel=1e-3)


def test_gandef_without_its_discriminator_is_mixed_training():
    session, batch = start_session(GanDef(gamma=0, steps=2))
    model, attacked = session.model.module, session.method.perturb(session, batch)
    mixed = sum(cross_entropy(model(item.x), batch.targets) for item in (batch, attacked)) / 2
    torch.testing.assert_close(sum(session.method.loss(session, batch, attacked).values()), mixed)


def test_gandef_model_and_discriminator_move_its_loss_in_opposite_directions():
    options = {"optimiser": "sgd", "learning_rate": 0.01, "weight_decay": 0.0}
    session, batch = start_session(GanDef(gamma=1e4, steps=2), dtype=torch.float64, **options)
    first = copy.copy(session)
    first.networks = copy.deepcopy(session.networks)
    both = torch.cat([item.x for item in capture_training_batches(session, batch)])
    before, after = (item.networks["model"](both) for item in (first, session))
    assert (
        compute_discriminator_loss(session, before)
        < compute_discriminator_loss(first, before)
        < compute_discriminator_loss(first, after)
    )


def test_rob_gan_gives_fakes_a_class_loss_only_after_warm_up():
    session, batch = start_session(RobGan(steps=2, width=2), EARLY)
    generator = copy.deepcopy(session.networks["generator"])
    clean, attacked = capture_training_batches(session, batch)
    assert clean is batch and not has_same_weights(session.networks["generator"], generator)
    model, losses = session.model.module, session.method.loss(session, batch, attacked)
    (gradient,) = torch.autograd.grad(sum(losses.values()), model[1].weight)
    (real,) = torch.autograd.grad(cross_entropy(model(attacked.x), batch.targets), model[1].weight)
    torch.testing.assert_close(gradient, real / 2)

    session.progress = LATE
    clean, attacked = capture_training_batches(session, batch)
    assert len(clean) == 36 and (attacked.x != clean.x).flatten(1).any(1).all()
    loss = session.method.loss(session, clean, attacked)
    torch.testing.assert_close(
        loss, {"adversarial": cross_entropy(model(attacked.x), clean.targets)}
    )


def test_rob_gan_attack_also_lowers_the_discriminator_logit():
    session, batch = start_session(RobGan(steps=3, width=2), EARLY)
    session.model.module[1].weight.data.zero_()
    goal = FoolBothHeads(batch.targets, session.networks["realness"])
    attacked = session.method.perturb(session, batch)
    before, after = (goal.observe(session.model, item, True)[:, -1] for item in (batch, attacked))
    max_offset = THREAT.eps * goal.head.weight.abs().sum()
    torch.testing.assert_close(before - after, max_offset.expand(len(batch)))


def test_gan_samples_adds_teacher_labelled_images_to_training_only():
    session, batch = start_session(GanSamples(steps=1, width=2), model=build_small_net())
    session.networks["teacher"][-1].bias.data[2] = 100
    clean, attacked = capture_training_batches(session, batch)
    assert torch.equal(clean.x[:24], batch.x) and torch.equal(clean.targets[:24], batch.targets)
    assert clean.targets[24:].tolist() == [2] * 12 and (clean.index[24:] >= 24).all()
    assert (attacked.x != clean.x).flatten(1).any(1).all()
    generated = []
    session.networks["generator"].register_forward_hook(lambda *call: generated.append(call))
    session.method.validate(session)
    assert not generated


def test_gan_samples_generator_learns_each_class():
    session, batch = start_session(GanSamples(steps=1, width=4, latent=4, warm_up=0.95), EARLY)
    for _ in range(80):
        session.method.step(session, batch)
    fakes = session.method.generate_fakes(session, batch)
    nearest = torch.cdist(fakes.x.flatten(1), batch.x.flatten(1)).argmin(1)
    assert (batch.targets[nearest] == fakes.targets).float().mean() > 0.8
    assert compute_accuracy(session.networks["teacher"], batch.x, batch.targets) == 1
