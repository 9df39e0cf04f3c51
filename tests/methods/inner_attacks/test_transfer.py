"""Tests of the methods static and ensemble-at."""

import copy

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

import casemate as cm
from casemate.data.image.augmentation import flip_randomly
from casemate.engine import Trainer
from casemate.methods import EnsembleAt, Static
from casemate.methods.inner_attacks.transfer import get_sources
from casemate.methods.shared import session_utils

TRANSFER_METHODS = pytest.mark.parametrize("method_class", [Static, EnsembleAt])
QUICK = {"optimiser": "adamw", "learning_rate": 0.1, "batch_size": 8}


def build_untrained_net():
    """Build a model whose seed gives near-chance accuracy on the blobs."""
    return build_linear_net(seed=1)


def build_accurate_net():
    """Build a nearest-class-mean classifier."""
    (x, y), model = generate_blobs(30), build_linear_net()
    means = torch.stack([x[y == item].mean(0).flatten() for item in range(3)])
    model[1].load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    return model


def compute_worst_case(model, x, classes, eps=THREAT.eps):
    """Return the closed-form worst case of `x` for a binary linear `model`."""
    weight = model[1].weight.detach()
    return x + eps * (weight[1 - classes] - weight[classes]).sign().view_as(x)


def test_ensemble_at_trains_distinct_sources_before_the_model():
    session, _ = build_session(
        build_untrained_net(), *generate_blobs(96), EnsembleAt(), epochs=4, **QUICK
    )
    trainer, recorded = Trainer(session), []
    trainer.observers.append(lambda _: recorded.append(copy.deepcopy(dict(session.networks))))
    history, start = trainer.run(), build_untrained_net()
    first, last = recorded[0], recorded[-1]
    assert has_same_weights(first["model"], start) and not has_same_weights(last["model"], start)
    assert not has_same_weights(first["source 1"], first["source 2"])
    for name in ("source 1", "source 2"):
        assert not has_same_weights(first[name], start) and has_same_weights(
            first[name], last[name]
        )
    assert history.epochs[0].metrics["from_source"] == 0 < history.epochs[0].metrics["clean"]
    assert history.best_epoch > 1


@TRANSFER_METHODS
def test_transfer_methods_use_an_accurate_model_as_their_frozen_source(method_class):
    session, _ = build_session(build_accurate_net(), *generate_blobs(24), method_class(), **QUICK)
    Trainer(session).run()
    (source,) = get_sources(session).classifiers
    assert session.updates == session.step
    assert has_same_weights(source.module, build_accurate_net())


@TRANSFER_METHODS
def test_transfer_methods_do_not_modify_provided_sources(method_class):
    provided = build_small_net(seed=1).train()
    session, _ = build_session(
        build_linear_net(), *generate_blobs(24), method_class(sources=[provided]), **QUICK
    )
    Trainer(session).run()
    assert session.updates == session.step
    assert has_same_weights(provided, build_small_net(seed=1)) and provided.training
    assert all(p.grad is None and p.requires_grad for p in provided.parameters())


def test_ensemble_at_attacks_the_prediction_of_each_model_in_turn():
    model, *provided = (build_linear_net(seed, classes=2) for seed in range(3))
    session, batch = build_session(
        model, *generate_blobs(8, classes=2), EnsembleAt(sources=provided)
    )
    for session.step, victim in enumerate([*provided, model, provided[0]]):
        predicted = victim(batch.x).argmax(1)
        assert (predicted != batch.targets).any()
        adversarial_x = session.method.perturb(session, batch).x
        torch.testing.assert_close(adversarial_x, compute_worst_case(victim, batch.x, predicted))


def test_static_attacks_each_example_once_and_then_takes_no_input_gradient():
    session, _ = build_session(build_untrained_net(), *generate_blobs(24), Static(steps=3), **QUICK)
    session.progress, counts = 0.5, []
    for batch in [*session.train.iterate_batches(8)] * 2:
        session.method.step(session, session.method.feed(session, batch))
        counts.append(session.model.passes.backward)
    assert counts == [3 * 24] * 6


@pytest.mark.parametrize("eps", [1e-9, 0.05, 1e6])
def test_static_stores_the_worst_case_of_the_source_at_any_scale(eps):
    (x, y), source = generate_blobs(8, classes=2), build_linear_net(1, classes=2).double()
    method, threat = Static(sources=[source], share=1), cm.Linf(eps, bounds=(-1e7, 1e7))
    session, batch = build_session(
        build_linear_net(classes=2).double(), x.double(), y, method, threat
    )
    session.threat = threat.scaled(0.1)
    adversarial_x, expected = (
        method.feed(session, batch).x,
        compute_worst_case(source, batch.x, y, eps),
    )
    torch.testing.assert_close((adversarial_x - batch.x) / eps, (expected - batch.x) / eps)


def test_static_mixes_stored_and_clean_inputs_before_augmentation():
    (x, y), source = generate_blobs(200, classes=2), build_linear_net(1, classes=2)
    method = Static(sources=[source], share=0.25)
    session, batch = build_session(build_linear_net(classes=2), x, y, method, augment=flip_randomly)
    inputs, worst = method.feed(session, batch).x, compute_worst_case(source, x, y)
    versions = torch.stack([x, x.flip(3), worst, worst.flip(3)])
    fractions = torch.isclose(versions, inputs).flatten(2).all(2).float().mean(1)
    assert fractions.sum() == pytest.approx(1)
    assert fractions.tolist() == pytest.approx([3 / 8, 3 / 8, 1 / 8, 1 / 8], abs=0.08)


@TRANSFER_METHODS
def test_transfer_methods_support_gradient_accumulation(method_class):
    options = QUICK | {"accumulate": 2}
    session, _ = build_session(
        build_untrained_net(), *generate_blobs(48, shape=(36,)), method_class(), **options
    )
    Trainer(session).run()
    assert not has_same_weights(session.model.module, build_untrained_net())


@TRANSFER_METHODS
def test_transfer_methods_resume_bit_identically_in_either_phase(method_class):
    def build_trainer():
        return Trainer(
            build_session(
                build_untrained_net(), *generate_blobs(32), method_class(), epochs=2, **QUICK
            )[0]
        )

    uninterrupted, checkpoints = build_trainer(), []
    uninterrupted.run(lambda state: checkpoints.append(copy.deepcopy(state)), checkpoint_interval=0)
    assert 0 < uninterrupted.session.updates < uninterrupted.session.step
    for state in checkpoints[:4]:
        resumed = build_trainer()
        resumed.load_state_dict(state)
        resumed.run()
        torch.testing.assert_close(
            resumed.final_weights, uninterrupted.final_weights, atol=0, rtol=0
        )


def test_static_rejects_storage_above_the_limit(monkeypatch):
    monkeypatch.setattr(session_utils, "MAX_STORED_BYTES", 2 * 8 * 36 - 1)
    with pytest.raises(cm.CasemateError, match="static stores a perturbation"):
        build_session(build_linear_net(), *generate_blobs(8), Static())


@pytest.mark.parametrize(
    ("provided", "message"),
    [
        ([], "at least one"),
        (["cnn"], "give an nn.Module"),
        (nn.Flatten(), "a list of"),
        ([build_linear_net(classes=4)], "4 classes"),
    ],
)
def test_ensemble_at_rejects_invalid_sources(provided, message):
    with pytest.raises(cm.CasemateError, match=message):
        build_session(build_linear_net(), *generate_blobs(8), EnsembleAt(sources=provided))


def test_static_rejects_early_stop_if_sources_must_be_trained():
    with pytest.raises(cm.CasemateError, match="early-stop would end static"):
        build_session(
            build_untrained_net(), *generate_blobs(9), Static(), addons=(cm.methods.EarlyStop(),)
        )
