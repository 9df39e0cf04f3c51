"""A model's identity changes with its function, and with nothing else."""

import copy
import json
import os
import random
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from casemate.data.batch import Batch
from casemate.data.standardisation import Standardisation
from casemate.models.classifier import Classifier
from casemate.models.inspection.identity import identify_function, identify_model
from casemate.runtime.hashing import hash_value
from casemate.runtime.output_directory import list_differences

# Binary, so that no binarising step changes a clean prediction.
INPUTS = torch.rand(8, 6, generator=torch.Generator().manual_seed(0)).round()
SAMPLE = Batch.of(INPUTS, torch.arange(8) % 2)

# The probe never takes the branch for large inputs, so only the code can show a change there.
SOURCE = """
import os
import torch
from torch import nn

LIMIT = 5.0
SETTINGS = {"scale": 2.0}

def clip_input(x):
    return x.clamp(max=LIMIT) + 0

def build_shift(offset):
    return lambda x, power=1: x**power + offset

class SourceNet(nn.Module):
    gain = 1.5

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.dropout = nn.Linear(6, 3), nn.Dropout(0.0)
        self.threshold, self.shift = 100.0, build_shift(0.25)
        self.table = torch.tensor([7.0])

    def rescale(self, x):
        return x / 3

    def forward(self, x):
        x = x.round()
        if x.max() > self.threshold and x.dtype in {torch.float32, torch.float64}:
            x = self.rescale(clip_input(self.shift(x))) * SETTINGS["scale"] * self.gain
            x = x * self.table
        return self.dropout(self.linear(x.clamp(max=float(os.environ.get("CEILING", 9)))))
"""


def build_from_source(source):
    namespace = {"__name__": "net"}
    exec(compile(source, "net.py", "exec"), namespace)
    return namespace["SourceNet"]()


def compute_identity(model, **options):
    identity = identify_model(Classifier(model, SAMPLE, **options), SAMPLE)
    return json.loads(json.dumps(identity))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x = x.round()", "pass", "code of SourceNet.forward"),
        ("Dropout(0.0)", "Dropout(0.5)", "Dropout.p"),
        ("= 100.0", "= 200.0", "SourceNet.threshold"),
        ("gain = 1.5", "gain = 2.5", "SourceNet.gain"),
        ("[7.0]", "[8.0]", "SourceNet.table"),
        ("build_shift(0.25)", "build_shift(0.5)", "variable offset"),
        ("power=1", "power=2", "defaults of build_shift"),
        ("LIMIT = 5.0", "LIMIT = 6.0", "variable LIMIT"),
        ('"scale": 2.0', '"scale": 3.0', "SETTINGS"),
        ("LIMIT) + 0", "LIMIT) - 0", "code of clip_input"),
        ("x / 3", "x / 4", "code of SourceNet.rescale"),
    ],
)
def test_identify_model_names_a_change_in_the_source(old, new, cause):
    before, after = (
        compute_identity(build_from_source(s)) for s in (SOURCE, SOURCE.replace(old, new))
    )
    assert cause in " ".join(list_differences(before, after))


def test_identify_model_ignores_comments_layout_and_unused_code():
    edited = SOURCE.replace("x = x.round()", '"""Score x."""\n\n        x = x.round()  # Binarise.')
    edited += "\n    def training_step(self, batch):\n        return batch\n"
    assert compute_identity(build_from_source(edited)) == compute_identity(
        build_from_source(SOURCE)
    )


def test_identify_model_covers_hooks_prepare_select_and_the_environment(monkeypatch):
    model = build_from_source(SOURCE)
    original = compute_identity(model)
    with model.linear.register_forward_pre_hook(lambda _, inputs: inputs):
        assert "_forward_pre_hooks" in " ".join(list_differences(original, compute_identity(model)))
    assert not list_differences(original, compute_identity(model))
    first, second = (
        compute_identity(model, prepare=Standardisation.from_optional(0, s).apply)
        for s in (1, 1.0001)
    )
    assert "Standardisation.std" in " ".join(list_differences(first, second))
    first, second = (
        compute_identity(lambda x: (model(x), model(x)), select=index) for index in (0, 1)
    )
    assert list_differences(first, second)
    monkeypatch.setenv("CEILING", "8")
    (difference,) = list_differences(original, compute_identity(model))
    assert "operators" in difference


def test_identify_model_detects_a_step_outside_torch_by_the_outputs(monkeypatch):
    linear = nn.Linear(6, 3)

    def model(x):
        return linear(torch.from_numpy(x.numpy().round(int(os.environ["DIGITS"]))))

    monkeypatch.setenv("DIGITS", "0")
    original = compute_identity(model)
    monkeypatch.setenv("DIGITS", "6")
    (difference,) = list_differences(original, compute_identity(model))
    assert "outputs" in difference


def test_identify_function_covers_training_mode_on_request(monkeypatch):
    class GainNet(nn.Linear):
        def forward(self, x):
            return super().forward(x * float(os.environ["GAIN"]) if self.training else x)

    classifier, identities = Classifier(GainNet(6, 3), SAMPLE), []
    for gain in "12":
        monkeypatch.setenv("GAIN", gain)
        identities.append(identify_function(classifier, SAMPLE, training=True))
    (difference,) = list_differences(*identities)
    assert "training mode" in difference


class StatefulNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm = nn.Linear(6, 3), nn.BatchNorm1d(3)
        self.arguments = SimpleNamespace(noise=0.1, started=time.time_ns(), rank=random.random())
        self.call_count, self.activation, self.batch_sizes, self.masks = 0, None, [], {}
        self.generator = np.random.default_rng()

    def forward(self, x):
        self.call_count += 1
        self.batch_sizes.append(len(x))
        if len(x) not in self.masks:
            self.masks[len(x)] = torch.ones(len(x), 1)
        noise = torch.randn_like(x) + random.random() + self.generator.normal()
        self.activation = self.linear(x + self.arguments.noise * noise)
        return self.norm(self.activation) * self.masks[len(x)]


def test_identify_model_ignores_state_randomness_and_unread_settings():
    model = StatefulNet()
    original = compute_identity(model)
    model.eval()(torch.rand(3, 6))
    assert not list_differences(original, compute_identity(model))
    assert not list_differences(original, compute_identity(StatefulNet()))
    model.arguments.noise = 0.2
    assert list_differences(original, compute_identity(model))


def test_identify_function_restores_the_model_and_the_generators():
    model = StatefulNet()
    classifier = Classifier(model, SAMPLE)
    weights, call_count = copy.deepcopy(model.state_dict()), model.call_count
    streams = torch.get_rng_state().tolist(), random.getstate(), classifier.passes.forward
    identify_function(classifier, SAMPLE, training=True)
    assert (torch.get_rng_state().tolist(), random.getstate(), classifier.passes.forward) == streams
    assert model.training and model.call_count == call_count
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_identify_model_covers_an_estimators_hyperparameters_and_fitted_state():
    ensemble = pytest.importorskip("sklearn.ensemble")

    def fit_forest(seed=0, **options):
        forest = ensemble.RandomForestClassifier(3, random_state=seed, **options)
        return compute_identity(forest.fit(INPUTS.numpy(), SAMPLE.targets.numpy()))

    original = fit_forest()
    assert not list_differences(original, fit_forest(n_jobs=1))
    assert "max_depth" in " ".join(list_differences(original, fit_forest(max_depth=50)))
    assert "Tree.nodes" in " ".join(list_differences(original, fit_forest(seed=1)))


def test_identify_model_gives_the_same_result_in_another_process():
    script = f"import json, runpy; t = runpy.run_path({__file__!r}); print(json.dumps("
    script += "t['compute_identity'](t['build_from_source'](t['SOURCE']))))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "2"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    child_identity, parent_identity = (
        json.loads(printed),
        compute_identity(build_from_source(SOURCE)),
    )
    assert child_identity.keys() == parent_identity.keys() and not list_differences(
        child_identity, parent_identity
    )


def test_hash_value_compares_options_by_value():
    class CustomAttack:
        def __init__(self, steps):
            self.steps = steps

    assert hash_value({"a": 1, "b": {2, "c"}}) == hash_value({"b": {"c", 2.0}, "a": 1})
    assert hash_value(CustomAttack(1)) == hash_value(CustomAttack(1))
    different = [
        *({"good": [word]} for word in ("fine", "bad")),
        *(2**62 + offset for offset in (0, 1)),
        *([[1], [2]], [[1, 2], []]),
        *(torch.zeros(shape) for shape in ((2, 3), (3, 2))),
        *(CustomAttack(steps) for steps in (1, 2)),
        *(lambda x: x + 1, lambda x: x - 1),
    ]
    assert len(set(map(hash_value, different))) == len(different)
