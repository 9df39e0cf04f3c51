import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from casemate import CasemateError
from casemate.models.loading.factory import build_model, rebuild_model
from casemate.models.loading.record import ModelRecord
from casemate.registry import get_entry, list_entries

SMALL_OPTIONS = {"preact-resnet": {"width": 4}, "wide-resnet": {"depth": 10, "width": 1}}


@pytest.mark.parametrize("name", [e.id for e in list_entries("model") if "image" in e.modalities])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 70), (4, 2, 32), (2, 1, 1)])
def test_build_model_takes_any_image_shape_and_its_record_rebuilds_it(name, shape):
    model, record = build_model(name, input_shape=shape, classes=7, options=SMALL_OPTIONS.get(name))
    stored = ModelRecord.from_json(json.loads(json.dumps(record.to_json())))
    rebuilt = rebuild_model(stored)
    rebuilt.load_state_dict(model.state_dict())
    x = torch.rand(2, *shape)
    assert stored == record
    assert model(x).shape == (2, 7)
    assert torch.equal(model(x), rebuilt(x))


@pytest.mark.parametrize("shape", [(5,), (3, 8), (2, 3, 4, 5)])
def test_mlp_takes_any_rank(shape):
    model, _ = build_model("mlp", input_shape=shape, classes=3)
    assert model(torch.rand(4, *shape)).shape == (4, 3)


@pytest.mark.parametrize(("side", "convolutions"), [(28, 2), (32, 2), (64, 3), (224, 5)])
def test_cnn_deepens_with_size(side, convolutions):
    model, _ = build_model("cnn", input_shape=(3, side, side), classes=10)
    assert sum(isinstance(layer, nn.Conv2d) for layer in model) == convolutions


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("preact-resnet", {}, 11_172_170),
        ("wide-resnet", {}, 36_479_194),
        ("wide-resnet", {"depth": 34}, 46_160_474),
    ],
)
def test_resnets_have_the_sizes_in_the_literature(name, options, parameters):
    with torch.device("meta"):
        model, _ = build_model(name, input_shape=(3, 32, 32), classes=10, options=options)
    assert sum(p.numel() for p in model.parameters()) == parameters


@pytest.mark.parametrize("name", [e.id for e in list_entries("model") if "image" in e.modalities])
def test_model_catalogue_cost_matches_the_counted_flops(name):
    amount, unit, *_, side, _ = get_entry("model", name).cost.split()
    shape = (1 if side == "28" else 3, int(side), int(side))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        build_model(name, input_shape=shape, classes=10)[0](torch.empty(1, *shape))
    listed = float(amount) * {"M": 1e6, "G": 1e9}[unit]
    assert counter.get_total_flops() / 2 == pytest.approx(listed, rel=0.15)


@pytest.mark.parametrize(
    ("name", "arguments", "expected_message"),
    [
        ("cnm", {}, "did you mean 'cnn'"),
        ("net.pt", {}, "file.py:Class"),
        ("timm", {}, "timm:NAME"),
        ("cnn", {"options": {"dept": 3}}, "its options: width, hidden"),
        ("cnn", {"input_shape": (30,)}, "'mlp'"),
        ("cnn", {"classes": 0}, ">= 1"),
        ("preact-resnet", {"options": {"depth": 20}}, "10, 18, 34"),
        ("wide-resnet", {"options": {"depth": 27}}, r"6n \+ 4"),
        ("wide-resnet", {"options": {"depth": 6 * 10**9 + 4}}, "from 10 to 106"),
    ],
)
def test_build_model_explains_invalid_names_and_options(name, arguments, expected_message):
    with pytest.raises(CasemateError, match=expected_message):
        build_model(name, **{"input_shape": (1, 8, 8), "classes": 3} | arguments)


@pytest.mark.parametrize(
    "damage",
    [{"input_shape": 3}, {"classes": "x"}, {"preprocessing": {}}, {"options": 3}],
)
def test_model_record_rejects_damaged_json(damage):
    with pytest.raises(CasemateError, match="damaged"):
        ModelRecord.from_json(ModelRecord("cnn", (1, 8, 8), 3).to_json() | damage)
