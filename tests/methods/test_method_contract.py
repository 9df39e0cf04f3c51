"""The contract that every registered method and add-on must satisfy."""

import copy
import dataclasses
from typing import get_args

import pytest
import torch
from support.models import WrappedNet
from support.training import (
    CPU,
    THREAT,
    build_linear_net,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn

import casemate as cm
from casemate import methods
from casemate.data.examples import InMemory
from casemate.data.labels import UNLABELLED
from casemate.engine import Recipe, Session, Trainer
from casemate.models.classifier import Classifier
from casemate.registry import LiteratureStatus, Modality, list_entries
from casemate.runtime.randomness import fork_global_rng

# Purifiers, and methods for discrete threats, have contract tests of their own.
METHODS = [
    entry
    for entry in list_entries("method")
    if issubclass(entry.factory, methods.Method) and "image" in entry.modalities
]
ENTRIES = [*METHODS, *list_entries("addon")]
UNION = THREAT | cm.L1(0.5)

# Options that enable state or code paths that the defaults do not reach in a short run.
VARIANTS = [
    methods.Adt(steps=2, amortised=True),
    methods.PatchAt(steps=2, all_directions=True),
    methods.Coreset(steps=1, group_size=4),
    methods.Curriculum(steps=3, until=1, patience=0),
    methods.Customized(steps=2, kappa=10),
    methods.Elle(adaptive=True),
    methods.FastAdvPlus(interval=2, steps=2, drop=0),
    methods.Fat(steps=2, beta=6),
    methods.Finetune(steps=2, label_free=True),
    methods.GradReg(penalty=True),
    methods.He(steps=2, beta=6),
    methods.Msd(steps=2, combine="average"),
]
ONE_BALL = {"adt", "atta", "avmixup", "ccat", "customized", "epoch-fgsm", "iaat", "ima", "iqls"}
ONE_BALL |= {"gan-at", "mma", "pap"}
NORM_BALLS = {"anp", "dat", "elle", "fgsmr", "grad-reg", "gradalign", "layerwise", "riemannian"}
NORM_BALLS |= {"stable-fgsm", "tup"}
ANY_BALLS = {"msd", "n-fgsm"}


def parametrize_entries(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.id)


def quick(entry):
    """Build `entry` with its defaults, except for a two-step attack."""
    instance = entry.factory()
    if isinstance(instance, methods.Distill):
        return methods.Distill(temperature=2)  # Logits cannot grow a hundredfold in a few steps.
    return dataclasses.replace(instance, steps=2) if getattr(instance, "steps", 0) else instance


def session_with(*hooks, model=None, threat=THREAT, count=48, dtype=torch.float32, **options):
    (x, y), model = generate_blobs(2 * count), (model or build_small_net()).to(dtype)
    x = x.to(dtype)
    labelled, pool = InMemory(x[:count], y[:count]), None
    if any(hook.pool_use == "needed" for hook in hooks):
        pool = InMemory(x[count:], torch.full((count,), UNLABELLED))
    addons = tuple(hook for hook in hooks if isinstance(hook, methods.Addon))
    method = next((hook for hook in hooks if hook not in addons), methods.Fast())
    recipe = Recipe(method=method, addons=addons, **({"epochs": 2, "batch_size": 16} | options))
    if method.assembly:
        with fork_global_rng(0, CPU):
            model = method.assembly.around(model, labelled.input_shape, trained=False)
    classifier = Classifier(model, labelled.take(torch.arange(4)))
    return Session(classifier, labelled, labelled, threat, recipe, pool=pool)


def train_briefly(*hooks, **options):
    session = session_with(*hooks, count=8, epochs=1, batch_size=4, **options)
    before = copy.deepcopy(session.model.module)
    history = Trainer(session).run()
    assert "diverged" not in str(history.events)
    assert not torch.equal(next(session.model.module.parameters()), next(before.parameters()))


@parametrize_entries(ENTRIES)
def test_entry_is_exported_documented_and_has_its_metadata(entry):
    assert getattr(methods, entry.factory.__name__) is entry.factory
    assert entry.factory.__name__ in methods.__all__
    assert entry.summary and entry.cost and entry.standing in get_args(LiteratureStatus)
    assert entry.paper or entry.id == "standard"
    assert entry.modalities and set(entry.modalities) <= set(get_args(Modality))


@parametrize_entries(ENTRIES)
def test_entry_options_are_frozen_documented_and_validated(entry):
    for field in dataclasses.fields(entry.factory):
        assert any(f"{field.name}:" in (cls.__doc__ or "") for cls in entry.factory.__mro__)
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(entry.factory(), field.name, 1)
        if field.type not in (bool, str | None):
            with pytest.raises(cm.CasemateError, match=field.name):
                entry.factory(**{field.name: -1})


@parametrize_entries(ENTRIES)
def test_entry_learns_a_separable_task(entry):
    model = nn.Sequential(
        WrappedNet(build_linear_net(classes=16), before=lambda x: 4 * x - 2), nn.ReLU()
    )
    with fork_global_rng(0, CPU):
        model.append(nn.Linear(16, 3))
    options = {"epochs": 4, "optimiser": "adamw", "learning_rate": 0.05}
    history = Trainer(session_with(quick(entry), model=model, **options)).run()
    metrics = history.epochs[history.best_epoch - 1].metrics
    if entry.factory.pool_use == "none":
        assert metrics["robust"] > 0.9
    else:
        # Terms that ignore the labels compete with them on so few examples. Chance is a third.
        assert metrics["clean"] > 0.6


@pytest.mark.parametrize(
    "hooks", [*map(quick, ENTRIES), *VARIANTS], ids=lambda hooks: type(hooks).__name__
)
@pytest.mark.slow
def test_entry_resumes_to_bit_identical_weights(hooks):
    def build_trainer():
        threat = UNION if isinstance(hooks, methods.EAt | methods.Msd) else THREAT
        return Trainer(session_with(hooks, threat=threat, count=32, epochs=3, ramp=0.3))

    uninterrupted, checkpoints = build_trainer(), []
    uninterrupted.run(lambda state: checkpoints.append(copy.deepcopy(state)), checkpoint_interval=0)
    for state in checkpoints[1:3]:
        resumed = build_trainer()
        resumed.load_state_dict(state)
        resumed.run()
        torch.testing.assert_close(
            resumed.final_weights, uninterrupted.final_weights, atol=0, rtol=0
        )
    assert len(checkpoints) > 2


@parametrize_entries(METHODS)
def test_method_combines_with_addons_and_trains_in_float64(entry):
    train_briefly(quick(entry), methods.Awp(), methods.Ema(), dtype=torch.float64)


@parametrize_entries([entry for entry in METHODS if entry.factory.pool_use == "none"])
def test_method_perturb_preserves_statistics_gradients_and_modes(entry):
    session = session_with(quick(entry))
    model = session.model.module.train()
    before = copy.deepcopy(model)
    session.method.perturb(session, session.train.take(torch.arange(8)))
    assert has_same_weights(model, before)
    assert all(module.training for module in model.modules())
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


@parametrize_entries([entry for entry in METHODS if entry.factory.pool_use == "none"])
@pytest.mark.parametrize("threat", [UNION, cm.L0(2), cm.Flow(0.02), cm.Patch(2)], ids=str)
def test_method_trains_against_a_threat_or_rejects_it_by_name(entry, threat):
    unsupported = ONE_BALL if threat is UNION else ONE_BALL | NORM_BALLS
    if entry.id in unsupported | (ANY_BALLS if isinstance(threat, cm.Flow | cm.Patch) else set()):
        with pytest.raises(cm.CasemateError, match=f"{entry.id} cannot train against"):
            train_briefly(quick(entry), threat=threat)
    else:
        train_briefly(quick(entry), threat=threat)
