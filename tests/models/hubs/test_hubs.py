import json
import socket
from dataclasses import replace

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision.transforms.functional import to_pil_image, to_tensor

from casemate import CasemateError
from casemate.models.interface.preprocessing import Preprocessed, Preprocessing
from casemate.models.loading.factory import (
    build_model,
    get_native_geometry,
    get_published_class_names,
    rebuild_model,
)
from casemate.models.loading.record import ModelRecord
from casemate.models.loading.weights import load_weights, save_weights

PREPROCESSING = Preprocessing(32, 32, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), crop=0.8)


@pytest.fixture
def offline(monkeypatch):
    attempts = []

    def reject_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    yield
    assert not attempts


def save_hf_model(directory, config, processor):
    torch.manual_seed(0)
    config.id2label = {0: "ant", 1: "bee", 2: "cat"}
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return f"hf:{directory}", model, processor


@pytest.fixture(scope="module", params=["resnet", "vit"])
def hf(request, tmp_path_factory):
    if request.param == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8)
    else:
        sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
        config = transformers.ViTConfig(image_size=32, patch_size=8, **sizes)
        processor = transformers.ViTImageProcessor(
            size={"height": 32, "width": 32},
            image_mean=PREPROCESSING.mean,
            image_std=PREPROCESSING.std,
        )
    return save_hf_model(tmp_path_factory.mktemp("hf"), config, processor)


def generate_photo(height=300, width=420):
    coarse = torch.rand(3, 9, 12, generator=torch.Generator().manual_seed(0))
    return to_pil_image(coarse).resize((width, height), Image.Resampling.BILINEAR)


def assert_preprocesses_like(model, image, expected):
    assert (model.preprocess(to_tensor(image)[None]) - expected).abs().mean() < 0.01


def assert_rebuilds(model, record, directory):
    save_weights(model, directory / "w")
    rebuilt = rebuild_model(ModelRecord.from_json(json.loads(json.dumps(record.to_json()))))
    load_weights(rebuilt, directory / "w")
    x = torch.rand(2, *record.input_shape)
    assert model(x).shape == (2, record.classes)
    assert torch.allclose(model(x), rebuilt(x), atol=1e-6)


def test_preprocessed_treats_grey_as_colour_with_equal_channels():
    model, grey = Preprocessed(nn.Identity(), PREPROCESSING), torch.rand(2, 1, 20, 24)
    assert torch.allclose(model(grey), model(grey.repeat(1, 3, 1, 1)), atol=1e-6)


def test_preprocessed_only_normalises_at_the_native_size():
    model, x = Preprocessed(nn.Identity(), PREPROCESSING), torch.rand(2, 3, 32, 32)
    assert torch.equal(model(x)[:, 2], (x[:, 2] - 0.3) / 0.4)


def test_preprocessed_resizes_with_true_gradients_after_inference_mode():
    model = Preprocessed(nn.Identity(), PREPROCESSING.replace_size(4))
    x = torch.rand(1, 1, 7, 5, dtype=torch.float64, requires_grad=True)
    with torch.inference_mode():
        model(x)
    assert torch.autograd.gradcheck(model, x)


def test_preprocessed_does_not_round_pixels_under_autocast():
    model, x = Preprocessed(nn.Identity(), PREPROCESSING), torch.rand(2, 3, 21, 23)
    with torch.autocast("cpu", torch.bfloat16):
        inside = model(x)
    assert torch.equal(inside, model(x))


@pytest.mark.usefixtures("offline")
class TestWithoutDownloads:
    def test_timm_preprocessing_matches_timm(self):
        model, _ = build_model(
            "timm:resnet10t", input_shape=(3, 300, 420), classes=2, options={"pretrained": False}
        )
        expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model.backbone))
        assert_preprocesses_like(model, generate_photo(), expected(generate_photo()))

    def test_torchvision_keeps_all_but_the_head(self, monkeypatch):
        weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
        published = torchvision.models.squeezenet1_1().state_dict()
        monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: published)
        for classes in (None, 4):
            model, record = build_model(
                "torchvision:squeezenet1_1", input_shape=(3, 300, 420), classes=classes
            )
            state = model.backbone.state_dict()
            changed = {key for key in state if not torch.equal(state[key], published[key])}
            assert changed == ({"classifier.1.weight", "classifier.1.bias"} if classes else set())
            assert record.trained == (classes is None)
        assert_preprocesses_like(model, generate_photo(), weights.transforms()(generate_photo()))

    @pytest.mark.parametrize("name", ["timm:resnet10t", "timm:test_vit", "torchvision:googlenet"])
    def test_rebuild_model_keeps_a_custom_size_and_head(self, tmp_path, name):
        model, record = build_model(
            name, input_shape=(1, 28, 28), classes=4, options={"size": 48, "pretrained": False}
        )
        assert get_native_geometry(name, size=48).shape == (3, 48, 48)
        assert_rebuilds(model, record, tmp_path)

    def test_build_model_loads_a_checkpoint_of_the_backbone(self, tmp_path):
        state = timm.create_model("resnet10t", num_classes=4).state_dict()
        torch.save(state, tmp_path / "w.pt")
        model, _ = build_model(
            "timm:resnet10t", input_shape=(3, 8, 8), classes=4, weights=tmp_path / "w.pt"
        )
        assert torch.equal(model.backbone.fc.weight, state["fc.weight"])

    def test_hf_matches_transformers(self, hf):
        name, source, processor = hf
        model, record = build_model(name, input_shape=(3, 40, 60), classes=None)
        image = generate_photo(40, 60)
        assert_preprocesses_like(model, image, processor(image, return_tensors="pt").pixel_values)
        x = to_tensor(image)[None]
        assert torch.allclose(model(x), source(model.preprocess(x)).logits, atol=1e-6)
        assert record.trained
        assert get_published_class_names(name) == ("ant", "bee", "cat")

    def test_hf_rebuilds_from_the_record_alone(self, hf, tmp_path):
        model, record = build_model(hf[0], input_shape=(1, 28, 28), classes=5, options={"size": 16})
        assert not record.trained
        assert_rebuilds(model, replace(record, name=f"hf:{tmp_path}/gone"), tmp_path)

    def test_rebuild_model_drops_config_fields_that_name_code(self, hf):
        _, record = build_model(hf[0], input_shape=(3, 8, 8), classes=None)
        planted = {
            "auto_map": {"AutoModelForImageClassification": "planted.Model"},
            "attn_implementation": "planted/kernel",
            "_attn_implementation_internal": "planted/kernel",
            "quantization_config": {"quant_method": "planted"},
            "backbone": "planted",
            "backbone_config": {"model_type": "timm_backbone", "backbone": "planted"},
        }
        model = rebuild_model(replace(record, config=record.config | planted))
        assert "planted" not in repr(vars(model.backbone.config))

    @pytest.mark.parametrize(
        ("name", "config"),
        [
            ("timm:hf-hub:someone/model", {}),
            ("timm:hf_hub:someone/model", {}),
            ("timm:local-dir:.", {}),
            ("timm:resnet18.no_such_tag", {}),
            ("torchvision:fasterrcnn_resnet50_fpn", {}),
            ("hf:x", {"model_type": "timm_wrapper", "architecture": "local-dir:."}),
            ("hf:x", {"model_type": "detr"}),
            ("os:system", {}),
        ],
    )
    def test_rebuild_model_rejects_names_that_would_fetch_or_import(self, name, config):
        with pytest.raises(CasemateError, match=r"has no classifier|is of type|is no model"):
            rebuild_model(
                ModelRecord(name, (3, 8, 8), 2, preprocessing=PREPROCESSING, config=config)
            )

    def test_rebuild_model_passes_no_recorded_options_to_the_library(self, tmp_path):
        options = {"pretrained": True, "checkpoint_path": str(tmp_path / "absent.pt")}
        record = ModelRecord("timm:resnet10t", (3, 8, 8), 2, options, preprocessing=PREPROCESSING)
        assert rebuild_model(record)(torch.rand(1, 3, 8, 8)).shape == (1, 2)


def test_timm_hub_pretrained_model_labels_real_photographs(external_data_directory):
    try:
        model, _ = build_model("timm:resnet18.a1_in1k", input_shape=(3, 256, 256), classes=None)
    except CasemateError as error:
        pytest.skip(f"the download failed: {error}")
    directory = external_data_directory / "imagenet"
    rows = [line.split("\t") for line in (directory / "labels.tsv").read_text().splitlines()[1:21]]
    x = torch.stack([to_tensor(Image.open(directory / row[0]).convert("RGB")) for row in rows])
    with torch.no_grad():
        is_correct = model(x).argmax(1) == torch.tensor([int(row[1]) for row in rows])
    assert is_correct.float().mean() >= 0.6


def test_build_model_gives_published_weights_from_a_file_a_new_head(tmp_path):
    state = timm.create_model("resnet10t").state_dict()
    torch.save(state, tmp_path / "w.pt")
    model, record = build_model(
        "timm:resnet10t", input_shape=(3, 8, 8), classes=4, weights=tmp_path / "w.pt"
    )
    assert torch.equal(model.backbone.layer1[0].conv1.weight, state["layer1.0.conv1.weight"])
    assert (model.backbone.fc.out_features, record.trained) == (4, False)
