import time

import pytest
import torch
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
)
from torch.nn.functional import cross_entropy

import casemate as cm
from casemate.engine import Addon, Trainer
from casemate.methods import Escalating, Tricks


class GradientCountAddon(Addon):
    """Records each step's input gradients per example, and the first parameter group."""

    def __init__(self):
        self.gradients, self.groups, self.total = [], [], [0]

    def loss(self, session, batch, adversarial):
        self.total.append(session.model.passes.backward)
        self.gradients.append((self.total[-1] - self.total[-2]) // len(batch))
        self.groups.append(dict(session.networks.optimisers["model"].param_groups[0]))
        return {}


def run_scripted(metrics, finish=0.0, **options):
    """Run an epoch of two steps for each pair of (one-step, robust) validation `metrics`."""

    class ScriptedEscalating(Escalating):
        def validate(self, session):
            one_step, robust = metrics[session.epoch]
            return {"clean": one_step, "one_step": one_step, "robust": robust}

    recorder = GradientCountAddon()
    options = {"addons": (recorder,), "epochs": len(metrics), **options}
    session, _ = build_session(
        build_small_net(), *generate_blobs(64), ScriptedEscalating(finish=finish), **options
    )
    assert not Trainer(session).run().events
    return recorder


def test_escalating_finishes_on_two_steps():
    assert run_scripted([(1, 1)] * 4, finish=0.25).gradients == [1] * 6 + [2] * 2


def test_escalating_smooths_its_labels():
    session, batch = build_session(build_linear_net(), *generate_blobs(8), Escalating())
    session.updates = 100
    session.method.feed(session, batch)
    log_p = session.model.logits(batch).log_softmax(1)
    expected = -(0.8 * log_p.gather(1, batch.targets[:, None]).mean() + 0.2 * log_p.mean())
    torch.testing.assert_close(session.method.loss(session, batch, batch)["adversarial"], expected)


def test_escalating_keeps_one_step_in_a_very_short_run():
    assert run_scripted([(1, 1)], finish=0.5).gradients == [1, 1]


def test_escalating_switches_to_pgd_permanently_after_an_accuracy_gap():
    metrics = [(0.9, 0.85), (0.9, 0.75), (0.9, 0.9), (0.9, 0.9)]
    assert run_scripted(metrics, finish=0.25).gradients == [1] * 4 + [5] * 4


def test_escalating_ignores_an_accuracy_gap_during_the_ramp():
    assert run_scripted([(0.9, 0.7), (1, 1), (1, 1)], ramp=0.5).gradients == [1] * 6


def test_escalating_weight_decay_follows_overfitting():
    groups = run_scripted([(1, 1)] * 4 + [(0.1, 0.1)] * 2 + [(1, 1)] * 2).groups
    decays = [group["weight_decay"] for group in groups[::2]]
    assert decays == pytest.approx([0.01] * 5 + [0.755, 1.1275, 0.56875])


@pytest.mark.parametrize("options", [{"weight_decay": 0.01}, {"optimiser": "adamw"}])
def test_escalating_keeps_an_explicit_weight_decay(options):
    groups = run_scripted([(0.1, 0.1)] * 6, **options).groups
    assert {group["weight_decay"] for group in groups} == {0.01}


@pytest.mark.parametrize(("setup", "left"), [(1, 9), (100, 7.5)])
def test_trainer_deducts_a_capped_setup_time_from_the_budget(monkeypatch, setup, left):
    session, _ = build_session(
        build_linear_net(), *generate_blobs(640), Escalating(), epochs=None, budget=10
    )
    session.validation = session.validation.subset(torch.arange(16))
    monkeypatch.setattr(time, "monotonic", lambda: session.model.passes.forward / 1000)
    history = Trainer(session, setup).run()
    assert sum(epoch.seconds for epoch in history.epochs) == pytest.approx(left, abs=0.3)


def test_tricks_applies_its_preset():
    recorder = GradientCountAddon()
    run = cm.harden(
        build_small_net(), generate_blobs(40), THREAT, method=Tricks(steps=1), addons=[recorder]
    )
    assert [g["lr"] for g in recorder.groups] == pytest.approx(
        [0.1] * 100 + [0.01] * 5 + [0.001] * 5
    )
    assert {(g["weight_decay"], g["momentum"]) for g in recorder.groups} == {(5e-4, 0.9)}
    assert [run.recipe[name] for name in ("batch_size", "ramp")] == [128, 0]
    assert "crop" in str(run.recipe["augment"])


def test_tricks_preset_is_overridable_and_does_not_crop_tabular_inputs():
    options = {"method": "tricks", "epochs": 1, "optimiser": "adamw", "scheduler": "constant"}
    recorder, data = GradientCountAddon(), generate_blobs(40, shape=(36,))
    cm.harden(build_linear_net(), data, THREAT, addons=[recorder], fine_tune=False, **options)
    assert [(g["lr"], g["weight_decay"]) for g in recorder.groups] == [(0.003, 0.01)]


def test_tricks_smooths_labels_and_its_attack_preserves_batch_norm_statistics():
    model, (x, y) = build_small_net().train(), generate_blobs(30)
    session, batch = build_session(model, x, y, Tricks(smoothing=0.2))
    adversarial = session.method.perturb(session, batch)
    assert not model[1].running_mean.any() and not model[1].num_batches_tracked
    logits = model.eval()(adversarial.x)
    expected = 0.8 * cross_entropy(logits, y) - 0.2 * logits.log_softmax(1).mean()
    loss = session.method.loss(session, batch, adversarial)["adversarial"]
    torch.testing.assert_close(loss, expected)
