"""`build_surrogates` treats a network as standard unless a step could mask its gradient."""

import random

import pytest
import torch
from support.models import WrappedNet, build_image_task
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.build import build_surrogates

MASKING_STEPS = {
    "rounding": lambda x: x + (8 * x).round() / 8,
    "floor division": lambda x: x + x.div(0.1, rounding_mode="floor"),
    "detach": lambda x: x + x.detach(),
    "data": lambda x: x + x.data,
    "no_grad": lambda x: x + torch.no_grad()(torch.relu)(x),
    "integers": lambda x: x + x.to(torch.uint8).float(),
    "threshold": lambda x: x * (x > 0.5),
    "numpy": lambda x: torch.from_numpy(x.numpy()),
    "noise": lambda x: x + torch.randn_like(x),
    "branch": lambda x: x if x.mean() else 2 * x,
    "saturation": lambda x: torch.tanh(50 * x),
    "input clamp": lambda x: x.clamp(0, 1),
    "input relu": torch.relu,
    "vote": lambda x: x.softmax(-1),
}


def is_standard(model):
    _, x, y = build_image_task()
    sample = Batch.of(x[:8], y[:8])
    return build_surrogates(Classifier(model, sample), sample).is_standard


def test_build_surrogates_finds_common_layers_standard():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.Dropout()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 9))
    assert is_standard(WrappedNet(model.eval(), before=lambda x: (x - 0.5) / 0.2))


@pytest.mark.parametrize("step", MASKING_STEPS)
def test_build_surrogates_finds_a_masking_step_non_standard(step):
    assert not is_standard(WrappedNet(build_image_task()[0], before=MASKING_STEPS[step]))


def test_attack_uses_eot_for_a_standard_network_with_python_randomness():
    class EotRecordingAttack(cm.attacks.Attack):
        def run(self, problem):
            eot_samples.append(problem.model.eot_samples)
            return problem.region.origin

    (model, x, y), eot_samples, generator = build_image_task(), [], random.Random(0)
    for variant in (model, WrappedNet(model, before=lambda x: x * generator.random())):
        assert is_standard(variant)
        cm.attack(variant, x, y, "linf:0.1", attack=EotRecordingAttack)
    assert eot_samples[0] == 1 < eot_samples[1]
