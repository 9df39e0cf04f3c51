"""An image file reaches a hub model's backbone as the library's own transform makes it."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

from casemate import CasemateError
from casemate.data.reading import read_unlabelled
from casemate.models.hubs import HUBS
from casemate.models.hubs.hf_image_processors import measure_preprocessing
from casemate.models.interface.preprocessing import Preprocessed, Preprocessing

SQUARE = {"height": 48, "width": 48}


def assert_matches_library(preprocessing, transform, directory):
    """Large files are resized by the reader, and small ones by the model."""
    model = Preprocessed(nn.Identity(), preprocessing)
    blocks = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 31, 3), np.uint8))
    sizes = {"wide.jpg": (1203, 900), "tall.png": (333, 518), "small.png": (62, 43)}
    for name, size in (sizes | {"native.png": (preprocessing.width, preprocessing.height)}).items():
        blocks.resize(size, Image.Resampling.NEAREST).save(directory / name, compress_level=0)
        x = read_unlabelled(directory / name, prefer=preprocessing.geometry).load_inputs(
            torch.arange(1)
        )
        with Image.open(directory / name) as image:
            error = (model(x)[0] - transform(image)) * model.std
        assert error.abs().mean() < 1 / 255, name


def find_timm_model(**fields):
    configs = ((name, timm.get_pretrained_cfg(name)) for name in timm.list_pretrained())
    return next(name for name, config in configs if fields.items() <= vars(config).items())


@pytest.mark.parametrize(
    "fields",
    [
        {"crop_mode": "center", "interpolation": "bicubic", "crop_pct": 0.95},
        {"crop_mode": "center", "interpolation": "bilinear", "crop_pct": 0.875},
        {"crop_mode": "squash", "crop_pct": 1.0},
        {"crop_mode": "squash", "crop_pct": 0.95},
        {"crop_mode": "border"},
        {"crop_pct": 1.15},
    ],
    ids=str,
)
def test_timm_hub_preprocessing_matches_the_library(tmp_path, fields):
    name = find_timm_model(**fields)
    hub, config = HUBS["timm"](name), timm.get_pretrained_cfg(name).to_dict()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, config))
    assert_matches_library(hub.get_preprocessing(), transform, tmp_path)


@pytest.mark.parametrize(
    "name", ["resnet50.IMAGENET1K_V2", "swin_t.DEFAULT", "inception_v3.DEFAULT"]
)
def test_torchvision_hub_preprocessing_matches_the_library(tmp_path, name):
    architecture, tag = name.split(".")
    transform = torchvision.models.get_model_weights(architecture)[tag].transforms()
    assert_matches_library(HUBS["torchvision"](name).get_preprocessing(), transform, tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ViT", {}),
        ("ViT", {"size": {"height": 40, "width": 56}, "resample": Image.Resampling.LANCZOS}),
        ("Beit", {"size": SQUARE, "do_center_crop": False}),
        ("DeiT", {}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("CLIP", {}),
        ("Levit", {}),
        ("MobileViT", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"size": SQUARE, "resample": Image.Resampling.NEAREST}),
    ],
    ids=str,
)
def test_measure_preprocessing_matches_the_processor(tmp_path, family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    assert_matches_library(
        measure_preprocessing(processor, family),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
        tmp_path,
    )


def test_measure_preprocessing_rejects_an_irreproducible_processor():
    with pytest.raises(CasemateError, match="TextNetImageProcessor of hf:x is not a resize"):
        measure_preprocessing(transformers.TextNetImageProcessor(size=64), "hf:x")


def test_preprocessed_does_not_clip_for_a_record_without_a_version():
    stored = {"height": 8, "width": 8, "mean": [0], "std": [1], "interpolation": "bicubic"}
    x = torch.eye(4)[None, None]
    expected = nn.functional.interpolate(x, 8, mode="bicubic", antialias=True)
    assert torch.allclose(Preprocessed(nn.Identity(), Preprocessing(**stored))(x), expected)


def test_preprocessed_keeps_the_gradient_of_a_black_image():
    preprocessing = Preprocessing(8, 8, (0,), (1,), interpolation="bicubic", version=2)
    x = torch.zeros(1, 1, 4, 4, requires_grad=True)
    Preprocessed(nn.Identity(), preprocessing)(x).sum().backward()
    assert (x.grad > 0).all()
