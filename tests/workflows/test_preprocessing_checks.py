import numpy as np
import pytest
import torch
from PIL import Image
from support.fake_gpu import use_fake_gpu
from torch import nn

import casemate as cm

HALVES = {"mean": 0.5, "std": 0.5}


def build_grey_task(count=90):
    """Grey images of three levels, and a model for them that takes inputs from -1 to 1."""
    y = torch.arange(count) % 3
    x = (0.1 + 0.3 * y).view(-1, 1, 1, 1) + 0.05 * torch.rand(count, 1, 2, 2)
    centres = torch.tensor([-0.75, -0.15, 0.45])
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 3))
    model[2].load_state_dict({"weight": 20 * centres[:, None], "bias": -10 * centres**2})
    return model, x, y


def run_audit(model, data, **options):
    return cm.audit(model, data, "linf:0.01", effort="quick", **options)


def get_critical_texts(report):
    return {f.id: f"{f.message} {f.cure}" for f in report.findings if f.severity == "critical"}


def write_images(directory, x, names):
    for index, (image, name) in enumerate(zip(x, names, strict=True)):
        (directory / name).mkdir(exist_ok=True)
        pixels = (255 * image[0]).numpy().astype(np.uint8)
        Image.fromarray(pixels).save(directory / name / f"{index}.png")
    return directory


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: cm.Pipeline(m, "bit-depth")])
def test_audit_reports_a_missing_normalisation(wrap):
    model, x, y = build_grey_task()
    assert (
        "mean 0.5 and std 0.5"
        in get_critical_texts(run_audit(wrap(model), (x, y)))["normalisation"]
    )


def test_audit_reports_normalisation_that_is_applied_twice():
    model, x, y = build_grey_task()
    assert not run_audit(model, (x, y), **HALVES).findings
    twice = run_audit(lambda x: model(2 * x - 1), (x, y), **HALVES)
    assert "Leave out" in get_critical_texts(twice)["normalisation"]


@pytest.mark.parametrize("seed", range(3))
def test_audit_does_not_blame_preprocessing_for_a_poor_model(seed):
    model, x, y = build_grey_task()
    y = y.where(torch.rand(90, generator=torch.manual_seed(seed)) < 0.3, torch.randint(3, (90,)))
    assert {f.id for f in run_audit(model, (x, y), **HALVES).findings} <= {"near-chance"}


def test_audit_reports_the_expected_class_order(tmp_path):
    model, x, y = build_grey_task()
    names = ["low", "middle", "high"]
    directory = write_images(tmp_path, x, [names[label] for label in y])
    assert (
        "low middle high"
        in get_critical_texts(run_audit(model, directory, **HALVES))["class-order"]
    )
    assert run_audit(model, directory, classes=names, **HALVES).robust_accuracy == 1


def test_audit_rejects_a_directory_with_a_missing_class_or_mixed_sizes(tmp_path):
    model, x, y = build_grey_task(9)
    directory = write_images(tmp_path, x[y > 0], ["abc"[label] for label in y[y > 0]])
    with pytest.raises(cm.CasemateError, match="names 2 classes but the model has 3"):
        run_audit(model, directory, **HALVES)
    Image.new("L", (9, 5), 190).save(directory / "c" / "wide.png")
    with pytest.raises(cm.CasemateError, match="differ in size"):
        run_audit(model, directory, classes=list("abc"), **HALVES)
    report = run_audit(model, directory, classes=list("abc"), size=(3, 4), **HALVES)
    assert (report.clean_accuracy, report.adversarial.shape) == (1, (7, 1, 3, 4))
    with pytest.raises(cm.CasemateError, match="for image files"):
        run_audit(model, (x, y), size=3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="imitates a GPU")
def test_audit_copies_the_model_to_the_gpu_if_it_runs_there():
    model, x, y = build_grey_task(6)
    with use_fake_gpu():
        assert run_audit(model, (x, y), **HALVES).outcome.device.startswith("cuda")
        assert model[2].weight.device.type == "cpu"
        offset = torch.zeros(3)
        model.register_forward_hook(lambda _, __, scores: scores + offset)
        assert run_audit(model, (x, y), **HALVES).outcome.device == "cpu"
