"""Common failure modes of robustness libraries that no single layer's tests cover."""

import io
import json
from importlib import metadata, resources

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from PIL import Image
from support.models import (
    WrappedNet,
    build_image_task,
    build_linear_task,
    compute_linear_distances,
    get_finding_ids,
)
from support.training import build_linear_net, generate_blobs

import casemate as cm
from casemate.data.examples import InMemory
from casemate.workflows.audit.api import limit_examples

THREAT = cm.Linf(0.01)


def compute_robust_mask(model, x, y, eps=THREAT.eps):
    is_robust = compute_linear_distances(model, x, y, torch.inf) > eps
    assert 0 < is_robust.sum() < len(x)
    return is_robust


@pytest.mark.parametrize("classes", [2, 3, 7])
@pytest.mark.parametrize("attack", [None, cm.attacks.AutoAttack(steps=10, queries=20)])
def test_audit_is_exact_with_few_classes(classes, attack):
    model, x, y = build_linear_task(classes=classes, count=20)
    assert torch.equal(
        cm.audit(model, (x, y), THREAT, attack=attack).robust, compute_robust_mask(model, x, y)
    )


def test_audit_computes_no_full_jacobian_for_1000_classes():
    model, x, y = build_linear_task(classes=1000, count=12)
    report = cm.audit(model, (x, y), cm.Linf(0.004))
    assert torch.equal(report.robust, compute_robust_mask(model, x, y, 0.004))
    assert report.outcome.backward_passes < 1000 * len(x)


@pytest.mark.parametrize("shape", [(6, 6), (1, 2, 32), (3, 2, 32), (36,)])
def test_audit_supports_unusual_input_shapes(shape, tmp_path):
    model, x, y = build_linear_task(shape, count=20)
    report = cm.audit(model, (x, y), cm.Linf(0.003), out=tmp_path)
    assert torch.equal(report.robust, compute_robust_mask(model, x, y, 0.003))
    assert report.adversarial.shape == x.shape


@pytest.mark.parametrize(
    ("eps", "message"), [(8, "8/255"), (-0.1, ">= 0"), (float("nan"), "finite")]
)
def test_linf_rejects_an_out_of_range_eps(eps, message):
    with pytest.raises(cm.CasemateError, match=message):
        cm.Linf(eps)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf])
def test_audit_and_harden_name_the_example_with_an_infinite_pixel(value):
    model, x, y = build_linear_task()
    x[11, 0, 2, 3] = value
    for api_function in (cm.audit, cm.harden):
        with pytest.raises(cm.CasemateError, match="example 11"):
            api_function(model, (x, y), THREAT)


def apply_jpeg(x):
    decoded_images = []
    for image in x.detach():
        file = io.BytesIO()
        Image.fromarray((image[0] * 255).round().byte().numpy()).save(file, "JPEG", quality=95)
        decoded_images.append(torch.tensor(np.array(Image.open(file)))[None] / 255)
    return torch.stack(decoded_images)


def test_audit_applies_bpda_to_non_differentiable_jpeg():
    model, x, y = build_image_task()
    x, y, threat = x[:10], y[:10], cm.Linf(16 / 255)
    defended = WrappedNet(model, before=apply_jpeg)
    undefended, report = (cm.audit(m, (x, y), threat, effort="quick") for m in (model, defended))
    is_broken_by_transfer = defended(undefended.adversarial).argmax(1) != y
    assert "bridged-gradients" in get_finding_ids(report)
    assert (
        report.robust.sum() <= (~is_broken_by_transfer).sum() < (defended(x).argmax(1) == y).sum()
    )


def test_limit_examples_stratifies_sorted_data():
    y = torch.arange(5).repeat_interleave(20)
    assert (
        limit_examples(InMemory(torch.rand(100, 3), y), 10, seed=0).targets.bincount().tolist()
        == [2] * 5
    )


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
        lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=2),
        lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda epoch: 0.9**epoch),
        lambda o: torch.optim.lr_scheduler.SequentialLR(
            o, [torch.optim.lr_scheduler.LinearLR(o), torch.optim.lr_scheduler.StepLR(o, 1)], [2]
        ),
    ],
)
def test_harden_accepts_torch_schedulers(scheduler, tmp_path):
    x, y = generate_blobs(90)
    options = {"optimiser": "adamw", "learning_rate": 0.1, "epochs": 5, "batch_size": 33}
    run = cm.harden(
        build_linear_net(),
        (x, y),
        THREAT,
        scheduler=scheduler,
        out=tmp_path,
        checkpoint_every=0,
        **options,
    )
    assert (run.model(x).argmax(1) == y).float().mean() > 0.9


def test_report_files_are_self_contained(tmp_path):
    model, x, y = build_linear_task()
    report = cm.audit(model, (x, y), THREAT, seed=5, out=tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert stored["robust_accuracy"] == report.robust_accuracy
    assert stored["interval"][0] < report.robust_accuracy < stored["interval"][1]
    assert (stored["search"]["seed"], stored["versions"]["torch"]) == (5, torch.__version__)
    for expected in (THREAT.describe(), "60 clean examples", "upper bound", "By class", "Passes"):
        assert expected in page


def test_package_has_only_lower_bounds_and_no_weight_files():
    requirements = [Requirement(line) for line in metadata.requires("casemate")]
    required = [requirement for requirement in requirements if requirement.marker is None]
    assert {
        specifier.operator for requirement in required for specifier in requirement.specifier
    } == {">="}
    suffixes = {path.suffix for path in resources.files("casemate").rglob("*")}
    assert not suffixes & {".pt", ".pth", ".safetensors", ".ckpt", ".bin", ".onnx"}
