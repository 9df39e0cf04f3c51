import copy
import dataclasses
import math

import pytest
import torch
from support.training import CPU, THREAT, build_linear_net, build_small_net, generate_blobs
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy, one_hot, softplus

import casemate as cm
from casemate.attacks.goals import compute_kl_divergence
from casemate.data.examples import InMemory
from casemate.engine import Recipe, Session
from casemate.methods import (
    Atda,
    CoralMmd,
    Generated,
    PgdAt,
    PgdUnlabeled,
    Rocl,
    Rotation,
    Rst,
    Uat,
    Vat,
)
from casemate.methods.addons.coral_mmd import BANDWIDTHS, compute_coral_loss, compute_squared_mmd
from casemate.methods.semi_supervised.rocl import compute_nt_xent
from casemate.methods.semi_supervised.views import sample_image_view
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import Randomness, fork_global_rng

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")

METHODS = [Atda, Generated, PgdUnlabeled, Rocl, Rst, Uat, Vat]
X, Y = generate_blobs(240)
LABELLED = 40
EXTRA, POOL_LABELS = X[LABELLED:], Y[LABELLED:]


def start_session(model, method, extra=EXTRA, labels=None, y=Y, threat=THREAT, **options):
    """Return a session at its first step, and the batch that its hooks feed."""
    train = InMemory(X[:LABELLED], y[:LABELLED])
    pool = None
    if extra is not None:
        pool = InMemory(extra, torch.full((len(extra),), -1) if labels is None else labels)
    recipe = Recipe(method=method, **({"epochs": 8, "batch_size": 20} | options))
    classifier = Classifier(model, train.take(torch.arange(8)))
    session = Session(classifier, train, train, threat, recipe, pool=pool)
    session.method.before_epoch(session)
    return session, feed_batch(session)


def feed_batch(session):
    batch = session.train.take(torch.arange(LABELLED))
    for hooks in session.hooks:
        batch = hooks.feed(session, batch)
    return batch


def run_attack_and_loss(session, batch):
    adversarial = session.method.perturb(session, batch)
    return adversarial.x, session.method.loss(session, batch, adversarial)


def assert_same_gradient(actual, expected, weight):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in (actual, expected)))


def build_hidden_layer_net():
    with fork_global_rng(0, CPU):
        return nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3))


@pytest.mark.parametrize("size", [1, 7, 200])
@pytest.mark.parametrize(("method", "drawn"), [(Rst, 20), (Generated, 28)])
def test_self_training_batch_has_a_fixed_pool_fraction_for_any_pool_size(method, drawn, size):
    session, _ = start_session(build_linear_net(), method(teacher_epochs=1), EXTRA[:size])
    recorded = set()
    for session.step in range(5):
        batch = feed_batch(session)
        assert (batch.index >= LABELLED).tolist() == [False] * (LABELLED - drawn) + [True] * drawn
        assert torch.equal(batch.x, X[batch.index])
        recorded.update(batch.index[-drawn:].tolist())
    assert len(recorded) > min(size - 1, 2 * drawn)


@pytest.mark.parametrize("method", [Rst(), Uat(), Uat(targets="fixed"), Generated()])
def test_self_training_labels_the_pool_once_and_leaves_the_student_untrained(method):
    model = build_hidden_layer_net()
    start = copy.deepcopy(model.state_dict())
    session, batch = start_session(model, method, optimiser="adamw", learning_rate=0.05, epochs=30)
    assert torch.equal(batch.targets, Y[batch.index])
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)
    assert session.method.validate(session)["teacher"] == 1
    model[3].bias.data[0] = 100
    session.method.before_epoch(session)
    assert torch.equal(feed_batch(session).targets, batch.targets)


def test_generated_keeps_provided_labels_predicts_the_rest_and_smooths_them():
    model, provided = build_linear_net(), (POOL_LABELS + 1) % 3
    provided[::2] = -1
    options = {"optimiser": "adamw", "learning_rate": 0.05, "epochs": 30}
    session, batch = start_session(model, Generated(), labels=provided, **options)
    assert torch.equal(session.state["teacher.labels"], provided.where(provided >= 0, POOL_LABELS))
    adversarial, losses = run_attack_and_loss(session, batch)
    smooth = 0.05 + 0.85 * one_hot(batch.targets, 3)
    divergence = compute_kl_divergence(model(batch.x), model(adversarial)).mean()
    expected = cross_entropy(model(batch.x), smooth) + 5 * divergence
    assert_same_gradient(sum(losses.values()), expected, model[1].weight)


@pytest.mark.parametrize("targets", ["online", "fixed", "both"])
def test_uat_sends_no_gradient_through_the_clean_prediction(targets):
    model = build_linear_net()
    session, batch = start_session(model, Uat(targets=targets, teacher_epochs=1))
    adversarial, losses = run_attack_and_loss(session, batch)
    hard = cross_entropy(model(adversarial), batch.targets, reduction="none")
    soft = 5 * compute_kl_divergence(model(batch.x).detach(), model(adversarial))
    expected = {"online": hard[:20] + soft[20:], "fixed": hard, "both": hard + soft}[targets]
    assert_same_gradient(sum(losses.values()), expected.mean(), model[1].weight)
    assert ("teacher" in session.method.validate(session)) == (targets != "online")


def test_uat_online_attack_reads_no_pool_targets():
    results = []
    for shift in (0, 1):
        session, batch = start_session(build_linear_net(), Uat(targets="online"))
        batch = dataclasses.replace(batch, targets=(batch.targets + shift) % 3)
        results.append(session.method.perturb(session, batch).x)
    assert torch.equal(results[0][20:], results[1][20:])
    assert not torch.equal(results[0][:20], results[1][:20])


def test_pgd_unlabeled_labels_follow_the_current_model():
    model = build_linear_net()
    session, _ = start_session(model, PgdUnlabeled(weight=0.3))
    for predicted in (1, 2):
        model[1].bias.data = 5.0 * one_hot(torch.tensor(predicted), 3)
        batch = feed_batch(session)
        adversarial, losses = run_attack_and_loss(session, batch)
        logits, pseudo_labels = model(adversarial), torch.full((20,), predicted)
        expected = cross_entropy(logits[:20], Y[:20]) + 0.3 * cross_entropy(
            logits[20:], pseudo_labels
        )
        assert_same_gradient(sum(losses.values()), expected, model[1].weight)


def test_vat_tends_to_the_top_eigenvector_of_the_divergence():
    model, alignments = build_linear_net(), []
    model[1].weight.data[0] *= 3
    weight = model[1].weight.detach()
    for iterations in (1, 20):
        session, batch = start_session(model, Vat(iterations=iterations), threat=cm.L2(0.1))
        offsets = (session.method.perturb(session, batch).x - batch.x).flatten(1)
        torch.testing.assert_close(offsets.norm(dim=1), torch.full((LABELLED,), 0.1))
        p = model(batch.x).softmax(1).detach()
        hessians = weight.T @ (p.diag_embed() - p[:, :, None] * p[:, None]) @ weight
        alignments.append(cosine_similarity(offsets, torch.linalg.eigh(hessians)[1][..., -1]).abs())
    assert alignments[0].min() < 0.9 and alignments[1].min() > 0.999


def test_vat_fits_only_the_labelled_part_and_holds_the_clean_prediction_fixed():
    model = build_linear_net()
    session, batch = start_session(model, Vat(entropy=0.5))
    adversarial, losses = run_attack_and_loss(session, batch)
    logits = model(batch.x)
    expected = (
        cross_entropy(logits[:20], Y[:20])
        + compute_kl_divergence(logits.detach(), model(adversarial)).mean()
        + 0.5 * torch.distributions.Categorical(logits=logits).entropy().mean()
    )
    assert_same_gradient(sum(losses.values()), expected, model[1].weight)


@pytest.mark.parametrize("options", [{"method": Vat()}, {"addons": (Rotation(), CoralMmd())}])
def test_auxiliary_passes_do_not_update_running_statistics(options):
    model = build_small_net().train()
    session, batch = start_session(model, **({"method": PgdAt(steps=1)} | options))
    session.method.step(session, batch)
    assert model[1].num_batches_tracked == 1


def test_rotation_attacks_four_rotations_and_keeps_the_class_loss_unrotated():
    model = build_hidden_layer_net()
    session, batch = start_session(model, PgdAt(), extra=None, addons=(Rotation(),))
    assert torch.equal(batch.x, X[:LABELLED])
    rotated = torch.cat([batch.x.rot90(k, (2, 3)) for k in range(4)])
    rotations, copies = (
        torch.arange(4).repeat_interleave(LABELLED),
        session.step_cache["rotation"].x,
    )
    assert 0.9 * THREAT.eps < (copies - rotated).abs().mean() <= THREAT.eps
    head = nn.Sequential(model[:3], session.networks["rotation"])
    expected = 0.5 * cross_entropy(head(copies), rotations)
    assert expected > 0.5 * cross_entropy(head(rotated), rotations) + 0.01
    actual = session.addons[0].loss(session, batch, batch)["rotation"]
    assert_same_gradient(actual, expected, model[1].weight)
    before = head[1].weight.clone()
    session.method.step(session, batch)
    assert not torch.equal(head[1].weight, before)


@pytest.mark.parametrize("addon", [Rotation(steps=1), CoralMmd(steps=1)])
def test_addon_loss_depends_on_the_pool(addon):
    terms = []
    for extra in (EXTRA, EXTRA, 1 - EXTRA):
        session, batch = start_session(build_hidden_layer_net(), PgdAt(), extra, addons=(addon,))
        assert torch.equal(batch.x, X[:LABELLED])
        terms.append(sum(addon.loss(session, batch, batch).values()))
    assert terms[0] == terms[1] != terms[2]


def test_coral_and_mmd_match_their_definitions_and_ignore_the_order_of_rows():
    a, b = X[:30].flatten(1).double(), 2 * X[30:60].flatten(1).double()
    torch.testing.assert_close(
        compute_coral_loss(a, b), (a.T.cov() - b.T.cov()).square().sum() / (4 * 36**2)
    )
    median = torch.cdist(torch.cat([a, b]), torch.cat([a, b])).square().median()

    def compute_mean_kernel(u, v):
        return sum((-torch.cdist(u, v).square() / (w * median)).exp() for w in BANDWIDTHS).mean()

    torch.testing.assert_close(
        compute_squared_mmd(a, b),
        compute_mean_kernel(a, a) + compute_mean_kernel(b, b) - 2 * compute_mean_kernel(a, b),
    )
    for term in (compute_coral_loss, compute_squared_mmd):
        assert term(a, a.roll(1, 0)) == pytest.approx(0, abs=1e-12)
        assert term(0 * a, 0 * a) == 0


def test_atda_logit_shift_changes_mmd_but_not_coral():
    model = build_linear_net()
    session, batch = start_session(model, Atda())
    losses = session.method.loss(session, batch, batch.with_inputs(batch.x + 0.1))
    assert losses["coral"].item() == pytest.approx(0, abs=1e-6)
    torch.testing.assert_close(losses["mmd"], (0.1 * model[1].weight.sum(1)).abs().mean() / 3)
    losses = session.method.loss(session, batch, batch.with_inputs(2 * batch.x))
    scatter = model(batch.x).T.cov() * (LABELLED - 1)
    torch.testing.assert_close(losses["coral"], scatter.abs().mean())


def test_atda_attacks_the_prediction_and_moves_its_centres_once_per_update():
    model = build_linear_net()
    session, batch = start_session(model, Atda(), extra=None, addons=(cm.methods.Awp(gamma=0),))
    x = batch.x.clone().requires_grad_()
    cross_entropy(model(x), model(x).argmax(1)).backward()
    adversarial = batch.x + THREAT.eps * x.grad.sign()
    torch.testing.assert_close(session.method.perturb(session, batch).x, adversarial)
    logits, y = model(torch.cat([batch.x, adversarial])).detach(), batch.targets.repeat(2)
    session.method.step(session, batch)
    centres = torch.stack([0.1 * logits[y == k].sum(0) / (1 + (y == k).sum()) for k in range(3)])
    torch.testing.assert_close(session.state["atda.centres"], centres)
    margins = [
        softplus((z - centres[own]).abs().sum() - (z - centres[k]).abs().sum())
        for z, own in zip(model(batch.x), batch.targets, strict=True)
        for k in range(3)
        if k != own
    ]
    actual = session.method.loss(session, batch, batch)["margin"]
    assert_same_gradient(actual, torch.stack(margins).mean() / 3, model[1].weight)


def test_rocl_encoder_reads_no_labels_and_is_frozen_while_the_head_is_fitted():
    models = []
    for y in (Y, Y.roll(1)):
        models.append(model := build_hidden_layer_net())
        session, batch = start_session(model, Rocl(steps=2), y=y, optimiser="adamw")
        for _ in range(3):
            session.method.step(session, batch)
        encoder, head = model[1].weight.clone(), model[3].weight.clone()
        session.progress = 0.8
        session.method.step(session, feed_batch(session))
        assert torch.equal(model[1].weight, encoder) and model[1].weight.requires_grad
        assert not torch.equal(model[3].weight, head)
    assert torch.equal(models[0][1].weight, models[1][1].weight)
    assert not torch.equal(models[0][1].weight, build_hidden_layer_net()[1].weight)
    assert not torch.equal(models[0][3].weight, models[1][3].weight)


def test_rocl_attack_raises_the_contrastive_loss():
    model = build_hidden_layer_net()
    session, batch = start_session(model, Rocl())
    project = nn.Sequential(model[:3], session.networks["rocl.projector"])
    partner = project(session.step_cache["rocl.partner"].x)
    clean, attacked = (
        compute_nt_xent([project(view.x), partner], 0.5)[:LABELLED]
        for view in (batch, session.method.perturb(session, batch))
    )
    assert (attacked > clean).float().mean() > 0.9


@pytest.mark.parametrize("views", [2, 3])
def test_nt_xent_of_orthogonal_examples_matches_the_closed_form(views):
    denominator = (views - 1) * math.exp(2) + views * 4
    expected = torch.full((views * 5,), (views - 1) * (math.log(denominator) - 2))
    torch.testing.assert_close(compute_nt_xent([3 * torch.eye(5)] * views, 0.5), expected)


def test_sample_image_view_crops_flips_and_recolours_each_image_independently():
    ramp = torch.linspace(0.2, 0.6, 8) * torch.tensor([1.0, 0.8, 0.6]).view(3, 1, 1)
    views = sample_image_view(ramp.expand(1000, 3, 8, 8), Randomness(0))
    rise = (views[..., -1] - views[..., 0]).mean((1, 2))
    assert (rise > 0).float().mean() == pytest.approx(0.5, abs=0.05)
    assert rise.abs().min() < 0.3 * 0.32 < 0.32 < rise.abs().max()
    assert (views.std(1).amax((1, 2)) < 1e-6).float().mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("method", [cls for cls in METHODS if cls is not Rocl])
def test_semi_supervised_methods_learn_tabular_data_under_a_union(method):
    x = X.flatten(1)
    options = {"method": method, "addons": ["ema"], "epochs": 6, "model_options": {"width": 16}}
    run = cm.harden("mlp", (x[:120], Y[:120]), "linf:0.02,l2:0.1", unlabeled=x[120:], **options)
    assert run.history.epochs[-1].metrics["robust"] > 0.9


def test_rocl_learns_tabular_data_from_augmented_views():
    def add_noise(x):
        return (x + 0.03 * torch.randn_like(x)).clamp(0, 1)

    data, options = (X.flatten(1), Y), {"method": Rocl(steps=2), "model_options": {"width": 16}}
    with pytest.raises(cm.CasemateError, match="set augment"):
        cm.harden("mlp", data, THREAT, **options)
    run = cm.harden("mlp", data, "linf:0.02", augment=add_noise, epochs=8, **options)
    assert run.history.epochs[-1].metrics["robust"] > 0.9


@pytest.mark.parametrize("method", ["n-fgsm", "free", "yopo", "msd", "atta", "rst", "rocl"])
def test_pool_addons_combine_with_methods_that_override_step(method):
    addons, data = [Rotation(steps=1), CoralMmd(steps=1), "awp"], (X[:LABELLED], Y[:LABELLED])
    run = cm.harden(
        build_small_net(), data, THREAT, method=method, addons=addons, unlabeled=EXTRA, epochs=1
    )
    losses = run.history.epochs[0].losses
    assert all(0 < losses[term] < math.inf for term in ("rotation", "coral", "mmd"))
    assert run.model.state_dict().keys() == build_small_net().state_dict().keys()


def test_rotation_rejects_non_square_inputs():
    with pytest.raises(cm.CasemateError, match="square images"):
        cm.harden("mlp", (X.flatten(1), Y), THREAT, addons=["rotation"])


@pytest.mark.parametrize("method_class", [*METHODS, CoralMmd, Rotation])
def test_semi_supervised_options_are_documented_and_validated(method_class):
    for field in dataclasses.fields(method_class):
        assert f"{field.name}:" in method_class.__doc__
        if field.type is not bool:
            with pytest.raises(cm.CasemateError, match=field.name):
                method_class(**{field.name: -1})
