"""`harden` on models that are written in ordinary ways, and on objects of other libraries."""

import threading

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint

import casemate as cm
from casemate.models.execution import fast_path
from casemate.models.execution.copying import copy_module

LABELS = torch.arange(120) % 3
INPUTS = (
    0.2 * torch.rand(120, 3, generator=torch.Generator().manual_seed(0))
    + 0.7 * torch.eye(3)[LABELS]
)
OPTIONS = {"epochs": 3, "fine_tune": False, "learning_rate": 0.1, "optimiser": "adamw"}


def harden(model, inputs=INPUTS, **options):
    return cm.harden(model, (inputs, LABELS), cm.Linf(0.03), **OPTIONS | options)


def compute_accuracy(logits):
    return float((logits.argmax(1) == LABELS).float().mean())


class Caching(nn.Linear):
    def __init__(self, persistent=False):
        super().__init__(3, 3)
        self.register_buffer("potential", torch.zeros(0), persistent=persistent)
        self.lock, self.library, self.cache = threading.Lock(), torch, {}

    def forward(self, inputs):
        with self.lock:
            self.potential = super().forward(inputs)
        self.cache["last"] = [self.library.distributions.Normal(self.potential, 1)]
        return self.potential


@pytest.mark.parametrize("persistent", [False, True])
def test_harden_supports_cached_activations_and_a_lock(tmp_path, persistent):
    model = Caching(persistent)
    model(INPUTS).sum().backward()
    weight = model.weight.clone()
    run = harden(model, addons=["ema"], out=tmp_path)
    assert compute_accuracy(run.model(INPUTS)) == 1
    assert torch.equal(model.weight, weight)
    assert torch.equal(cm.load(tmp_path, model=Caching(persistent))(INPUTS), run.model(INPUTS))


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, features = nn.Linear(3, 3), {}
        self.features, self.apply_layer = features, lambda inputs: self.layer(inputs)
        self.layer.register_forward_hook(lambda _, __, output: features.update(last=output))

    def forward(self, inputs):
        self.apply_layer(inputs)
        return self.features["last"]


def test_copy_module_rebinds_closures_to_the_copy():
    model = Hooked()
    expected = model(INPUTS)
    duplicate = copy_module(model)
    for parameter in duplicate.parameters():
        nn.init.zeros_(parameter)
    assert not duplicate(INPUTS).any()
    assert model.features["last"] is expected


class ModeDependent(nn.Module):
    def __init__(self, training_output, evaluation_output):
        super().__init__()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 3))
        self.auxiliary = nn.Linear(3, 3)
        self.outputs = {True: training_output, False: evaluation_output}

    def forward(self, inputs):
        return self.outputs[self.training](self.head(inputs), self.auxiliary(inputs))


@pytest.mark.parametrize(
    ("training_output", "evaluation_output", "options"),
    [
        (lambda main, _: main, lambda main, _: (main.softmax(1), main), {"select": 1}),
        (lambda main, _: main, lambda main, _: (main.softmax(1), main), {"select": 0}),
        (lambda main, aux: (aux, main), lambda main, _: main, {}),
        (lambda main, aux: (main, aux), lambda main, _: main, {"method": "adp"}),
        (lambda main, aux: {"out": main, "aux": aux}, lambda main, _: main.softmax(1), {}),
        (lambda main, aux: (main, aux), lambda main, _: (main.softmax(1), main), {"select": 1}),
    ],
)
def test_harden_supports_outputs_that_differ_between_modes(
    training_output, evaluation_output, options
):
    model = ModeDependent(training_output, evaluation_output)
    hardened = harden(model, **options).model
    output = hardened(INPUTS)
    assert compute_accuracy(output[1] if "select" in options else output) == 1
    assert not any(submodule._forward_hooks for submodule in hardened.modules())


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return self[1](checkpoint(self[0], inputs, use_reentrant=True))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_harden_trains_every_layer_under_reentrant_checkpointing():
    layers = nn.Linear(3, 3), nn.Linear(3, 3)
    plain, checkpointed = (harden(kind(*layers)).model for kind in (nn.Sequential, Checkpointed))
    torch.testing.assert_close(checkpointed.state_dict(), plain.state_dict())


class Float32Only(nn.Module):
    """In training mode alone, it fails under channels-last and under bf16."""

    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 4, 1), nn.Linear(16, 3)

    def forward(self, inputs):
        features = self.convolution(inputs)
        if not self.training:
            return self.head(features.flatten(1))
        self.mean = features.detach().numpy().mean()
        return self.head(features.view(len(inputs), -1))


def test_harden_avoids_a_fast_path_that_breaks_the_model(monkeypatch):
    monkeypatch.setattr(fast_path, "has_fast_bf16", lambda _: True)
    images = INPUTS[:, :, None, None].repeat(1, 1, 2, 2)
    run = harden(Float32Only(), images)
    assert not run.fast_path.bf16 and not run.fast_path.channels_last
    assert compute_accuracy(run.model(images)) == 1


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_harden_rejects_an_int8_model():
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)))
    with pytest.raises(cm.CasemateError, match=r"int8.*harden the float model"):
        harden(model)


class ForeignAttack:
    """Has the interface of torchattacks."""

    def __call__(self, inputs, labels):
        return inputs

    def __repr__(self):
        return "ForeignAttack()"


@pytest.mark.parametrize("foreign", [ForeignAttack(), ForeignAttack, print])
def test_audit_and_attack_reject_an_attack_of_another_library(foreign):
    model, message = nn.Linear(3, 3), "not a kind of Attack.*casemate.attacks.base.Attack"
    with pytest.raises(cm.CasemateError, match=message):
        cm.audit(model, (INPUTS, LABELS), "linf:0.1", attack=foreign)
    with pytest.raises(cm.CasemateError, match=message):
        cm.attack(model, INPUTS, LABELS, "linf:0.1", attack=foreign)


@pytest.mark.parametrize("option", ["method", "addons", "purify"])
def test_harden_rejects_a_defence_of_another_library(option):
    with pytest.raises(cm.CasemateError, match="ForeignAttack"):
        harden(nn.Linear(3, 3), **{option: ForeignAttack()})


@pytest.mark.parametrize(
    ("detector", "message"),
    [
        (ForeignAttack(), "ForeignAttack.*fails on a tensor"),
        (lambda x: (x, None), "returned a tuple"),
    ],
)
def test_pipeline_rejects_a_detector_of_another_library(detector, message):
    pipeline = cm.Pipeline(nn.Linear(3, 3), detect=detector)
    with pytest.raises(cm.CasemateError, match=message):
        pipeline.fit((INPUTS.repeat(4, 1) + 0.01 * torch.rand(480, 3), LABELS.repeat(4)))
