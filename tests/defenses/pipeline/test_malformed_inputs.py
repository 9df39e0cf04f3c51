"""No stage turns an input that is not finite, or is out of range, into an accepted answer."""

import pytest
import torch
from support.models import build_image_task
from torch import nn

import casemate as cm
from casemate.data.reading import read_examples
from casemate.defenses import Detector, Learner, Smooth
from casemate.registry import build_component, list_entries

STAGES = [
    entry
    for entry in list_entries("purifier") + list_entries("detector")
    if issubclass(entry.factory, cm.defenses.Stage)
]
MALFORMED_VALUES = [torch.nan, torch.inf, -torch.inf, 255.0, -3.0]
QUICK_OPTIONS = {"draws": 3, "steps": 2, "trees": 3, "levels": 2, "neighbours": 3, "patches": 64}
CODEC_IDS = {"mp3", "aac", "opus", "speex", "amr"}


def fit_detector_pipeline(entry):
    """Fit the stage; a purifier gets the confidence detector, which extreme inputs satisfy."""
    options = {
        name: n for name, n in QUICK_OPTIONS.items() if name in entry.factory.__dataclass_fields__
    }
    options |= {"epochs": 0} if issubclass(entry.factory, Learner) else {}
    options |= {"voters": ["band-pass"]} if entry.id == "threshold-vote" else {}
    stage, (model, x, y), threat = (
        build_component(entry.kind, entry.id, **options),
        build_image_task(),
        "linf:0.1",
    )
    if entry.id == "thermometer":
        model[0] = nn.Conv2d(2, 8, 3, 2, 1)
    if "image" not in entry.modalities:
        model, threat = nn.Sequential(nn.Unflatten(1, x.shape[1:]), model), "snr:5"
        x = x.flatten(1)
    stages = ((), stage) if isinstance(stage, Detector) else (stage, "confidence")
    pipeline = cm.Pipeline(model, *stages, false_alarms=0.2)
    return pipeline.fit(read_examples((x[:24], y[:24])), threat, calibration=(x[24:], y[24:])), x


@pytest.mark.parametrize(
    "entry", [e for e in STAGES if e.id not in CODEC_IDS], ids=lambda entry: entry.id
)
def test_predict_rejects_a_malformed_input_without_affecting_others(entry):
    pipeline, x = fit_detector_pipeline(entry)
    malformed = x[:5].clone()
    malformed.view(5, -1)[:, 100] = torch.tensor(MALFORMED_VALUES)
    prediction = pipeline.predict(torch.cat([malformed, x[:3]]))
    assert prediction.refused_by["malformed"].tolist() == [True] * 5 + [False] * 3
    assert prediction.rejected[:5].all() and not prediction.logits[:5].any()
    with torch.no_grad():
        assert not (pipeline.screen(malformed).suspicion <= 0).any()
    assert pipeline.predict(x[:0]).rejected.shape == (0,)


def test_predict_rejects_nan_behind_jpeg_without_a_detector():
    model, x, _ = build_image_task()
    x[0, 0, 0, 0] = torch.nan
    assert cm.Pipeline(model, "jpeg").predict(x[:2]).rejected.tolist() == [True, False]


@pytest.mark.parametrize("inputs", [torch.rand(2, 0), torch.rand(2, 3, 14, 14), 1.0, "a.png", None])
def test_predict_raises_for_inputs_that_are_not_a_valid_batch(inputs):
    with pytest.raises(cm.CasemateError, match=r"^x must be a|^The pipeline fails"):
        cm.Pipeline(build_image_task()[0], "bit-depth").predict(inputs)


def test_predict_abstains_for_a_vote_behind_a_filter():
    model, x, _ = build_image_task()
    prediction = cm.Pipeline(model, ["mean", Smooth(draws=3)]).predict(x[:4])
    assert prediction.refused_by["smooth"].all()


def test_fit_rejects_too_few_calibration_examples_before_training(monkeypatch):
    model, x, y = build_image_task()
    monkeypatch.setattr(cm.defenses.Magnet, "build_from_sample", None)
    with pytest.raises(cm.CasemateError, match="give at least 79"):
        cm.Pipeline(model, detect="magnet").fit((x, y), calibration=(x, y))


def test_fit_warns_when_a_detector_has_chance_auc(monkeypatch):
    model, x, y = build_image_task()
    monkeypatch.setattr(
        cm.defenses.LayerDetector, "extract_features", lambda _, observation: 0 * observation.x
    )
    pipeline = cm.Pipeline(model, detect=cm.defenses.LayerDetector(epochs=1))
    with pytest.warns(RuntimeWarning, match="has not learnt to detect.* 0.50"):
        pipeline.fit((x, y), "linf:0.1", calibration=(x, y))
