"""Tests of dual-head and alat, which change the deployed model."""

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
from casemate.defenses.composite import TwoHeadSpec
from casemate.defenses.purifiers.image.interval_noise import IntervalNoise
from casemate.engine import Session, Trainer
from casemate.methods import Alat, DualHead
from casemate.models.architectures.resnets import PreActResNet

SHAPE = (1, 6, 6)


def test_two_head_model_shares_early_layers_and_starts_equal_to_the_model():
    model, x = PreActResNet(SHAPE, 3, depth=10, width=2).eval(), generate_blobs(4)[0]
    network = TwoHeadSpec().around(model, SHAPE, trained=True)
    main, second = (branch.model for branch in network.branches)
    assert main.stem is second.stem and main.stages[0] is second.stages[0]
    assert not {*main.stages[2:].parameters(), main.head.weight} & set(second.parameters())
    torch.testing.assert_close(network(x).softmax(1), model(x).softmax(1))


@pytest.mark.parametrize("addons", [(), (cm.methods.Awp(),)], ids=["plain", "awp"])
def test_dual_head_phase_changes_only_its_own_submodule(addons):
    network = TwoHeadSpec().around(build_small_net(), SHAPE, trained=False)
    method = DualHead(steps=1)
    session, _ = build_session(
        network, *generate_blobs(12), method, epochs=10, batch_size=6, addons=addons
    )
    trainer, after = Trainer(session), [copy.deepcopy(network)]
    trainer.observers.append(lambda _: after.append(copy.deepcopy(network)))
    history = trainer.run()

    def list_changed_parts(first, last):
        before, later = ([*after[n].branches, after[n].merger] for n in (first, last))
        return [not has_same_weights(*pair) for pair in zip(before, later, strict=True)]

    assert list_changed_parts(0, 6) == [True, True, False] and has_same_weights(*after[6].branches)
    assert list_changed_parts(6, 8) == [False, True, False]
    assert list_changed_parts(9, 10) == [False, False, True]
    assert history.best_epoch > 8


def test_dual_head_uses_second_beta_for_the_second_head():
    network = TwoHeadSpec().around(build_small_net().eval(), SHAPE, trained=False)
    session, batch = build_session(network, *generate_blobs(12), DualHead(beta=6, second_beta=2))
    attacked, divergences = session.method.perturb(session, batch), []
    for session.progress in (0.1, 0.7, 0.9):
        divergences.append(session.method.loss(session, batch, attacked)["divergence"].item())
    assert divergences == pytest.approx([divergences[0] / n for n in (1, 3, 1)], rel=0.02)


def test_dual_head_rejects_a_single_layer_model():
    with pytest.raises(cm.CasemateError, match="at least two"):
        cm.harden(build_linear_net(), generate_blobs(40), THREAT, method=DualHead())


def test_interval_noise_samples_uniformly_from_the_interval_of_each_value():
    x = torch.tensor([0, 0.24, 0.26, 0.49, 0.8, 1]).repeat(2000, 1)
    stage = IntervalNoise(intervals=4)
    samples, lowest = stage(x), torch.tensor([0, 0, 0.25, 0.25, 0.75, 0.75])
    assert ((lowest <= samples) & (samples <= lowest + 0.25)).all()
    torch.testing.assert_close(samples.mean(0), lowest + 0.125, atol=0.01, rtol=0)
    torch.testing.assert_close(samples.std(0), torch.full((6,), 0.25 / 12**0.5), atol=0.01, rtol=0)


def test_alat_trains_on_resampled_inputs_and_runs_no_attack(monkeypatch):
    monkeypatch.delattr(Session, "attack")
    x, y = generate_blobs(120)
    model = cm.harden("mlp", (x, y), THREAT, method=Alat(intervals=4), epochs=3).model
    assert [stage.intervals for stage in model.purifiers] == [4]
    assert not torch.equal(model(x), model(x))
    assert (model.predict(x).labels == y).float().mean() > 0.9
    with pytest.raises(cm.CasemateError, match="alat cannot train against"):
        cm.harden("mlp", (3 * x, y), cm.Linf(0.1, bounds=(0, 3)), method=Alat())


def test_audit_of_interval_noise_breaks_only_inputs_that_can_change_interval():
    """The class is the half that most pixels lie in, and only those within 0.1 of 0.5 can move."""
    head = nn.Linear(36, 1)
    nn.init.constant_(head.weight, 1), nn.init.constant_(head.bias, -18)
    model = cm.Pipeline(nn.Sequential(nn.Flatten(), head), IntervalNoise(intervals=2))
    x = torch.full((4, 36), 0.9)
    for row, movable in zip(x, (0, 8, 28, 36), strict=True):
        row[:movable] = 0.59
    data = x.view(4, *SHAPE), torch.ones(4, dtype=torch.long)
    report = cm.audit(model, data, cm.Linf(0.1), effort="quick")
    assert report.robust.tolist() == [True, True, False, False]
