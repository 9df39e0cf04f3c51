"""AToP, and training any purifier through `harden`."""

import copy
import json

import numpy as np
import pytest
import torch
from support.models import build_image_task
from support.training import has_same_weights

import casemate as cm
from casemate.cli import main
from casemate.defenses import Atop
from casemate.defenses.purifiers.learned.atop.restorers import BlockGrid
from casemate.workflows import harden_and_audit
from casemate.workflows.harden import training

THREAT = cm.Linf(0.05)

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")


def build_atop(**options):
    return Atop(shape=(1, 16, 16), classes=10, block=2, width=4, **options)


class RecordingRestorer(torch.nn.Module):
    """Outputs white for masked blocks and black elsewhere, and records its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, image, is_masked, count):
        self.calls.append((image, is_masked, count))
        return 2 * BlockGrid(16, 16, 2).expand_to_pixels(is_masked.float()) - 1


def build_recording_atop(**options):
    stage = build_atop(**options)
    stage.network = RecordingRestorer()
    return stage, stage.network.calls


def test_atop_rt1_masks_a_different_quarter_of_the_blocks_in_each_image():
    (stage, calls), x = build_recording_atop(transform="rt1"), torch.rand(5, 1, 16, 16)
    assert stage(x).flatten(1).mean(1).tolist() == [0.25] * 5
    ((image, is_masked, count),) = calls
    assert torch.equal(image, 2 * x - 1)
    assert count == 16 and len(is_masked.unique(dim=0)) == 5


def test_atop_rt2_adds_noise_of_standard_deviation_sigma():
    stage, calls = build_recording_atop(sigma=0.1)
    stage(torch.full((40, 1, 16, 16), 0.5))
    assert float(calls[0][0].std()) / 2 == pytest.approx(0.1, rel=0.03)


def test_atop_rt3_restores_every_pixel_once_from_one_noisy_image():
    stage, calls = build_recording_atop(transform="rt3")
    assert (stage(torch.rand(3, 1, 16, 16)) == 1).all()
    images, masks, _ = zip(*calls, strict=True)
    assert len(masks) == 4 and (sum(mask.long() for mask in masks) == 1).all()
    assert all(torch.equal(image, images[0]) for image in images)


@pytest.mark.parametrize("restorer", ["gan", "mae"])
@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 13, 18)])
def test_atop_restorer_does_not_depend_on_masked_blocks(restorer, shape):
    stage = Atop(shape=shape, classes=10, block=4, width=4, restorer=restorer)
    x = torch.rand(2, *shape, requires_grad=True)
    is_masked = stage.grid.sample_permutations(x) < 5
    restored = stage.network(x, is_masked, 5)
    (gradient,) = torch.autograd.grad(restored.square().sum(), x)
    assert restored.shape == x.shape
    assert torch.equal(gradient.eq(0).all(1, keepdim=True), stage.grid.expand_to_pixels(is_masked))


@pytest.mark.parametrize(
    "options",
    [{}, {"restorer": "mae", "against": "classifier"}, {"transform": "rt3", "against": "none"}],
    ids=str,
)
@pytest.mark.slow
def test_atop_fine_tuning_lowers_the_loss_without_changing_the_classifier(options):
    model, x, y = build_image_task()
    before, data = copy.deepcopy(model), (torch.cat([x, 0.95 * x, 0.9 * x]), y.repeat(3))
    stage = Atop(width=8, sigma=0.2, pretrain=1, **options)
    first = cm.harden(model, data, THREAT, method=stage, epochs=2, batch_size=16).model
    stage = first.purifiers[0].continued(pretrain=0)
    second = cm.harden(model, data, THREAT, method=stage, epochs=4, batch_size=16).model
    losses = [torch.nn.functional.cross_entropy(pipeline(x), y) for pipeline in (first, second)]
    assert losses[1] < 0.9 * losses[0]
    assert has_same_weights(model, before) and has_same_weights(second.bare.model, before)
    assert all(weight.requires_grad for weight in second.bare.parameters())


def test_atop_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    model, x, y = build_image_task()
    options = {"method": Atop(width=4), "epochs": 3, "batch_size": 16, "checkpoint_every": 0}
    uninterrupted, write = cm.harden(model, (x, y), THREAT, **options), training.write_checkpoint

    def write_then_interrupt(directory, record, state):
        write(directory, record, state)
        if state["session"]["counters"]["step"] == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "write_checkpoint", write_then_interrupt)
        cm.harden(model, (x, y), THREAT, out=tmp_path, **options)
    resumed = cm.harden(model, (x, y), THREAT, out=tmp_path, **options)
    assert has_same_weights(resumed.model, uninterrupted.model)
    assert has_same_weights(cm.load(tmp_path, model=model), uninterrupted.model)


def test_atop_certificate_matches_the_deployed_vote():
    model, x, y = build_image_task()
    stage = Atop(width=8, sigma=0.15, against="none", realism=0, pretrain=0)
    options = {"epochs": 6, "batch_size": 4, "validation_size": 4}
    (trained,) = cm.harden(model, (x, y), THREAT, method=stage, **options).model.purifiers
    pipeline = cm.Pipeline(model, [trained.continued(votes=60, epochs=0)]).fit((x, y))
    certificate = cm.certify(pipeline, (x[:8], y[:8]), draws=200, selection=20)
    is_certain = certificate.radii > 0.1
    assert certificate.sigma == 0.15 and is_certain.any()
    assert torch.equal(
        pipeline.predict(x[:8]).labels[is_certain], certificate.predicted[is_certain]
    )
    with pytest.raises(cm.CasemateError, match="sigma"):
        cm.certify(pipeline, (x, y), sigma=0.5)


def test_atop_cli_trains_a_new_classifier_and_then_the_purifier(tmp_path, monkeypatch):
    monkeypatch.setattr(harden_and_audit, "EXPENSIVE_AUDIT_LIMIT", 2)
    _, x, y = build_image_task()
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    arguments = [
        "--data",
        str(tmp_path / "data.npz"),
        "--out",
        str(tmp_path / "run"),
        "--epochs",
        "1",
    ]
    arguments += ["--audit.effort", "quick", "--audit.curve", "false", "--device", "cpu"]
    assert main(["harden", *arguments, "--method", "atop", "--method.width", "4"]) == 0
    assert has_same_weights(
        cm.load(tmp_path / "run").bare.model, cm.load(tmp_path / "run/standard")
    )
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["training"]["method"] == "atop" and len(report["baselines"]) == 1
    assert len(report["examples"]["label"]) == 2


def test_atop_rejects_invalid_options_and_inputs():
    model, x, y = build_image_task()
    invalid_calls = {
        "give `fit` a threat": lambda: cm.Pipeline(model, "atop").fit((x, y)),
        "by itself": lambda: cm.harden(model, (x, y), THREAT, method="atop", purify=["jpeg"]),
        "needs noise": lambda: Atop(transform="rt1", votes=5),
        "too few blocks to mask": lambda: Atop(shape=(1, 8, 8), classes=2, block=8),
        "was fitted to values of shape": lambda: build_atop()(x),
        "takes images": lambda: cm.Pipeline(torch.nn.Linear(196, 10), "atop").fit(
            (x.flatten(1), y)
        ),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(cm.CasemateError, match=message):
            call()
