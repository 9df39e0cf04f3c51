"""Tests of the methods doa and patch-at."""

from itertools import product

import pytest
import torch
from support.training import THREAT, build_linear_net, build_session, generate_blobs
from torch import nn

import casemate as cm
from casemate.attacks.gradient.patch import find_worst_position
from casemate.engine import Trainer
from casemate.methods import Doa, PatchAt

PATCH_METHODS = pytest.mark.parametrize("method_class", [Doa, PatchAt])


def perturb_inputs(method, threat, count=12, **options):
    session, batch = build_session(
        build_linear_net(), *generate_blobs(count), method, threat, **options
    )
    session.progress = 0.5
    return session, batch, method.perturb(session, batch).x


def measure_extent(changed):
    """Return the maximum numbers of changed rows and columns over all images."""
    return tuple(int(changed[:, 0].any(axis).sum(1).max()) for axis in (2, 1))


@PATCH_METHODS
@pytest.mark.parametrize(
    ("threat", "size", "sides"),
    [
        (cm.Patch((2, 3)), None, (2, 3)),
        (THREAT | cm.Patch(2), None, (2, 2)),
        (cm.Patch(2), 3, (3, 3)),
        (THREAT, 3, (3, 3)),
        (THREAT, None, (1, 1)),
    ],
    ids=str,
)
def test_patch_methods_change_one_rectangle_of_the_expected_size(method_class, threat, size, sides):
    _, batch, adversarial_x = perturb_inputs(method_class(size=size), threat)
    assert measure_extent(adversarial_x != batch.x) == sides
    assert (adversarial_x - batch.x).abs().max() > 0.25


@PATCH_METHODS
def test_patch_methods_default_patch_follows_the_ramp_and_the_bounds(method_class):
    _, batch, adversarial_x = perturb_inputs(
        method_class(size=4), cm.Linf(0.05, bounds=(0.2, 0.8)), ramp=1
    )
    assert measure_extent(adversarial_x != batch.x) == (2, 2)
    assert (float(adversarial_x.min()), float(adversarial_x.max())) == pytest.approx((0.2, 0.8))


def test_doa_selects_the_position_that_brute_force_finds():
    session, batch, adversarial_x = perturb_inputs(Doa(stride=1, candidates=None), cm.Patch(2))
    losses, positions = [], list(product(range(5), repeat=2))
    for top, left in positions:
        grey = batch.x.clone()
        grey[..., top : top + 2, left : left + 2] = 0.5
        logits = session.model.module(grey)
        losses.append(nn.functional.cross_entropy(logits, batch.targets, reduction="none"))
    corners = [tuple(image[0].nonzero()[0].tolist()) for image in adversarial_x != batch.x]
    assert corners == [positions[index] for index in torch.stack(losses).argmax(0)]


def test_doa_finds_the_optimal_pattern_of_a_linear_model_even_on_errors():
    model = build_linear_net(classes=2)
    session, batch = build_session(model, *generate_blobs(12, classes=2), Doa(), cm.Patch(2))
    assert (model(batch.x).argmax(1) != batch.targets).any()
    adversarial_x, weight = session.method.perturb(session, batch).x, model[1].weight
    best = (weight[1 - batch.targets] > weight[batch.targets]).float().view_as(adversarial_x)
    changed = adversarial_x != batch.x
    assert changed.flatten(1).sum(1).tolist() == [4] * 12
    assert torch.equal(adversarial_x[changed], best[changed])


@pytest.mark.parametrize("all_directions", [False, True])
def test_patch_at_moves_by_one_stride_and_never_lowers_the_loss(all_directions):
    method = PatchAt(all_directions=all_directions)
    session, batch = build_session(build_linear_net(), *generate_blobs(60), method, cm.Patch(2))
    problem = session.problem(batch)
    region = problem.region
    start = region.sample_position(session.random)
    pattern = session.random.uniform(region.build_grey_pattern())
    candidates = method._propose_positions(problem, start)
    end = find_worst_position(problem, candidates, pattern)
    before, after = (
        problem.value(region.paste_patch(position, pattern)).loss for position in (start, end)
    )
    assert len(candidates) == (5 if all_directions else 2)
    assert (after >= before).all() and (after > before).any()
    assert (end - start).abs().sum(1).max() == method.stride


def test_patch_at_finds_a_higher_loss_with_moves_than_without(monkeypatch):
    def compute_mean_loss():
        session, batch, adversarial_x = perturb_inputs(
            PatchAt(share=1, stride=1), cm.Patch(2), count=200
        )
        return session.cross_entropy(session.model.module(adversarial_x), batch)

    moving = compute_mean_loss()
    monkeypatch.setattr(PatchAt, "_propose_positions", lambda _, __, position: position[None])
    assert moving > compute_mean_loss()


@pytest.mark.parametrize(("share", "count"), [(0, 0), (0.5, 6), (1, 12)])
def test_patch_at_leaves_the_rest_of_the_batch_clean(share, count):
    _, batch, adversarial_x = perturb_inputs(PatchAt(share=share), cm.Patch(2))
    assert (adversarial_x != batch.x).flatten(1).any(1).sum() == count


@PATCH_METHODS
def test_patch_methods_select_by_patched_accuracy_and_report_the_run_threat(method_class):
    options = {"epochs": 3, "optimiser": "adamw", "learning_rate": 0.1, "batch_size": 8}
    session, _ = build_session(
        build_linear_net(), *generate_blobs(48), method_class(size=1), cm.Linf(0.4), **options
    )
    history = Trainer(session).run()
    metrics = history.epochs[history.best_epoch - 1].metrics
    assert metrics["patched"] == max(epoch.metrics["patched"] for epoch in history.epochs) > 0.9
    assert metrics["robust"] == 0


@PATCH_METHODS
def test_patch_methods_require_images(method_class):
    with pytest.raises(cm.CasemateError, match="needs images"):
        build_session(build_linear_net(), *generate_blobs(8, shape=(36,)), method_class())
