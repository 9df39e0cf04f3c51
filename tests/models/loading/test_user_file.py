import copy
import sys
import warnings

import pytest
import torch

import casemate as cm
from casemate import CasemateError
from casemate.cli.commands.choices import list_model_options
from casemate.models.loading.factory import build_model, rebuild_model
from casemate.models.loading.weights import save_weights

SOURCE = """
import argparse
from torch import nn
from neighbour_of_net import FEATURES

argparse.ArgumentParser().parse_args()

class Net(nn.Linear):
    def __init__(self, num_classes=10, bias=True):
        super().__init__(FEATURES, num_classes, bias)

def make(classes):
    return Net(classes)

class Named(nn.Linear):
    def __init__(self, name="a", weights=None, classes=2, input_shape=None, options=None):
        super().__init__(FEATURES, classes)
        self.arguments = name, weights, classes, tuple(input_shape), options

def nothing():
    return None
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_net.py").write_text("FEATURES = 4")
    (tmp_path / "net.py").write_text(SOURCE)
    return tmp_path / "net.py"


@pytest.mark.parametrize("factory", ["Net", "make"])
def test_build_model_passes_the_class_count_to_the_factory(file, factory):
    model, record = build_model(f"{file}:{factory}", input_shape=(4,), classes=3)
    assert copy.deepcopy(model)(torch.rand(2, 4)).shape == (2, 3)
    assert not record.trained


def test_build_model_keeps_the_class_count_of_the_weights(file):
    weights = file.with_name("w")
    source, _ = build_model(f"{file}:Net", input_shape=(4,), classes=None, options={"bias": False})
    save_weights(source, weights)
    model, record = build_model(
        f"{file}:Net", input_shape=(4,), classes=9, weights=weights, options={"bias": False}
    )
    assert torch.equal(model.weight, source.weight)
    assert record.trained


def test_rebuild_model_never_runs_the_file(file):
    _, record = build_model(f"{file}:Net", input_shape=(4,), classes=3)
    file.write_text(f"open({str(file.with_name('ran'))!r}, 'w').close()")
    with pytest.raises(CasemateError, match="give its class again"):
        rebuild_model(record)
    assert not file.with_name("ran").exists()


@pytest.mark.parametrize(
    ("suffix", "expected_message"),
    [
        ("", "names no class"),
        (":Nett", "it defines Net, make, Named, nothing"),
        (":nothing", "must return an nn.Module"),
        (".py:Net", "There is no file"),
    ],
)
def test_build_model_explains_an_invalid_file_spec(file, suffix, expected_message):
    with pytest.raises(CasemateError, match=expected_message):
        build_model(f"{file}{suffix}", input_shape=(4,), classes=3)


def test_find_factory_supports_sibling_and_relative_imports(file, monkeypatch):
    installed, inner = file.with_name("installed"), file.with_name("nets")
    for directory, features in ((installed, 99), (inner, 5)):
        directory.mkdir()
        (directory / "namesake_of_a_library.py").write_text(f"FEATURES = {features}")
    monkeypatch.syspath_prepend(installed)
    (inner / "layers.py").write_text("from torch.nn import Linear")
    (inner / "small.py").write_text(
        "from namesake_of_a_library import FEATURES\n"
        "from .layers import Linear\n"
        "from ..neighbour_of_net import FEATURES as CLASSES\n"
        "def make(): return Linear(FEATURES, CLASSES)"
    )
    model, _ = build_model(f"{inner}/small.py:make", input_shape=(5,), classes=None)
    assert model.weight.shape == (4, 5)
    assert sys.path[0] == str(installed)


def test_find_factory_names_a_file_that_fails_to_import(file):
    file.write_text("import no_such_package_here")
    with pytest.raises(CasemateError, match=r"Importing net.py failed \(ModuleNotFoundError"):
        build_model(f"{file}:Net", input_shape=(4,), classes=3)


def test_build_model_accepts_options_of_any_name(file):
    options = {"name": "b", "weights": "v2", "classes": 5, "input_shape": [2, 2], "options": 1}
    model, record = build_model(f"{file}:Named", input_shape=(4,), classes=3, options=options)
    assert model.arguments == ("b", "v2", 5, (2, 2), 1)
    assert record.options == options
    flags = {option.name: option.default for option in list_model_options(f"{file}:Named")}
    assert flags == dict.fromkeys(options) | {"name": "a"}


def test_harden_stores_model_options_named_like_its_own(file, tmp_path):
    data, name = (torch.rand(40, 4), torch.arange(40) % 2), f"{file}:Named"
    options = {"name": "b", "weights": "v2"}
    with warnings.catch_warnings(action="ignore"):  # The labels cannot be learnt.
        cm.harden(name, data, "linf:0.1", model_options=options, epochs=1, out=tmp_path / "run")
    assert cm.load(tmp_path / "run", model=name).arguments[:2] == ("b", "v2")
