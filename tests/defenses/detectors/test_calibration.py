"""Threshold calibration, and detectors in pipelines and runs."""

import math

import pytest
import torch
from support.training import THREAT, build_linear_net, build_small_net, generate_blobs

import casemate as cm
from casemate.defenses import BinaryDetector, Kde
from casemate.defenses.detectors.base import compute_joint_thresholds
from casemate.defenses.pipeline.fitting import PipelineFitter


def compute_brightness(x):
    return x.flatten(1).mean(1)


def fit_detector_pipeline(detect, count=199, **options):
    x, y = generate_blobs(100 + count)
    pipeline = cm.Pipeline(build_linear_net().eval(), detect=detect, **options)
    return pipeline.fit((x[:100], y[:100]), calibration=(x[100:], y[100:])), x[100:]


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (20, 0.05), (99, 0.01), (250, 0.1)])
def test_compute_joint_thresholds_gives_the_conformal_rank_for_one_column(count, rate):
    ranks = 1.0 + torch.randperm(count)[:, None]
    assert compute_joint_thresholds(ranks, rate) == math.ceil(round((count + 1) * (1 - rate), 9))


@pytest.mark.parametrize("shared", [0.0, 3.0])
def test_compute_joint_thresholds_meets_the_rate_across_columns(shared):
    def sample_scores(count):
        return torch.randn(count, 3) + shared * torch.randn(count, 1)

    rates = [
        (sample_scores(500) > compute_joint_thresholds(sample_scores(400), 0.05)).any(1).float()
        for _ in range(200)
    ]
    assert 0.04 < torch.cat(rates).mean() < 0.052


def test_compute_joint_thresholds_accepts_tied_scores():
    scores = torch.cat([torch.zeros(80), torch.ones(18), torch.full((2,), 2.0)])[:, None]
    assert compute_joint_thresholds(scores, 0.05) == 1
    assert compute_joint_thresholds(torch.zeros(100, 2), 0.05).tolist() == [0, 0]


def test_compute_joint_thresholds_reports_the_required_example_count():
    with pytest.raises(cm.CasemateError, match="at least 39"):
        compute_joint_thresholds(torch.randn(38, 2), 0.05)
    assert compute_joint_thresholds(torch.randn(39, 2), 0.05).isfinite().all()


def test_pipeline_accepts_a_function_as_a_detector():
    pipeline, x = fit_detector_pipeline(compute_brightness, false_alarms=0.1)
    highest = compute_brightness(x).topk(19).indices
    assert set(pipeline.predict(x).rejected.nonzero()[:, 0].tolist()) == set(highest.tolist())


def test_pipeline_attributes_rejections_to_detectors_that_share_the_rate():
    pipeline, x = fit_detector_pipeline(["confidence", "pca"], false_alarms=0.1)
    prediction = pipeline.predict(x)
    first, second = prediction.refused_by["confidence"], prediction.refused_by["pca"]
    assert torch.equal(prediction.rejected, first | second)
    assert first.sum() == second.sum() and 16 <= prediction.rejected.sum() <= 19


def test_pipeline_rejects_an_input_with_a_nan_score():
    pipeline, x = fit_detector_pipeline(lambda x: (compute_brightness(x) - 0.1).log().neg())
    assert pipeline.predict(torch.zeros_like(x[:1])).rejected.all()


@pytest.mark.parametrize(
    ("detect", "message"),
    [
        (lambda x: x.sum(), "one number"),
        (lambda x: compute_brightness(x) / 0, "not finite"),
        ("lid", "threat"),
        ("binary-detector", "threat"),
        ("mmd", "whole batch"),
        (["magnet", "dcn"], "each replace the logits"),
    ],
)
def test_pipeline_rejects_detectors_that_cannot_be_calibrated(detect, message):
    with pytest.raises(cm.CasemateError, match=message):
        fit_detector_pipeline(detect)


def test_pipeline_predict_raises_with_an_unfitted_detector():
    with pytest.raises(cm.CasemateError, match="kde must learn"):
        cm.Pipeline(build_linear_net(), detect="kde").predict(generate_blobs(2)[0])


def test_harden_with_detectors_resumes_and_loads(tmp_path, monkeypatch):
    x, y = generate_blobs(600)

    def harden_model(out):
        detect = [Kde(examples=50), BinaryDetector(epochs=1, attack="fgsm")]
        options = {"method": "standard", "epochs": 1, "detect": detect, "false_alarms": 0.2}
        return cm.harden(build_small_net(), (x, y), THREAT, out=out, **options).model

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    expected = harden_model(tmp_path / "whole").screen(x).suspicion
    with monkeypatch.context() as patch:
        patch.setattr(PipelineFitter, "calibrate_detectors", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            harden_model(tmp_path / "cut")
    with pytest.raises(cm.CasemateError):
        cm.load(tmp_path / "cut", model=build_small_net())
    resumed = harden_model(tmp_path / "cut")
    monkeypatch.setattr(PipelineFitter, "calibrate_detectors", raise_interrupt)
    for pipeline in (
        resumed,
        harden_model(tmp_path / "cut"),
        cm.load(tmp_path / "cut", build_small_net()),
    ):
        assert pipeline.alarm_names == ["kde", "binary-detector"]
        assert torch.allclose(pipeline.screen(x).suspicion, expected, atol=1e-4)
