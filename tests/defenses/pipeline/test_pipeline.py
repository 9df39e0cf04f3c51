"""Pipelines, and the contract of every registered purifier."""

import copy
import json
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from support.models import build_image_task, get_finding_ids
from support.purifiers import call_with_seed
from support.stage_options import QUICK_STAGE_OPTIONS
from torch import nn

import casemate as cm
from casemate.cli import main
from casemate.defenses import BitDepth, Stage
from casemate.models.stages import list_gradient_indices, use_stage_gradient
from casemate.registry import build_component, get_registered_id, list_entries

THREAT = cm.Linf(8 / 255)
PURIFIERS = [entry.id for entry in list_entries("purifier") if "image" in entry.modalities]


def build_purifier(id):
    return build_component("purifier", id, **QUICK_STAGE_OPTIONS.get(id, {}))


def copy_fitted_pipeline(id):
    return copy.deepcopy(fit_pipeline(id))


@cache
def fit_pipeline(id):
    model, x, y = build_image_task()
    if id == "thermometer":
        model[0] = torch.nn.Conv2d(16, 8, 3, 2, 1)
    return cm.Pipeline(model, [build_purifier(id)]).fit((x, y), THREAT), x[:6]


@pytest.mark.parametrize("id", PURIFIERS)
def test_purifier_matches_its_declared_traits(id):
    pipeline, x = copy_fitted_pipeline(id)
    scores = call_with_seed(pipeline, x)
    assert scores.shape == (6, 10)
    assert torch.equal(call_with_seed(pipeline, x, 1), scores) != pipeline.purifiers[0].stochastic
    for gradient_index in list_gradient_indices(pipeline):
        leaf = x.clone().requires_grad_()
        with use_stage_gradient(pipeline, gradient_index):
            attacked = call_with_seed(pipeline, leaf)
        assert torch.allclose(attacked, scores, atol=1e-5), "surrogates must not change the values"
        assert torch.autograd.grad(attacked[:, 0].sum(), leaf)[0].abs().sum() > 0


@pytest.mark.parametrize("id", PURIFIERS)
def test_pipeline_gives_the_same_scores_after_loading(id, tmp_path):
    pipeline, x = copy_fitted_pipeline(id)
    pipeline.save(tmp_path)
    blank = copy.deepcopy(pipeline.bare.model)
    torch.nn.init.zeros_(blank[-1].weight)
    assert torch.equal(
        call_with_seed(cm.load(tmp_path, model=blank), x), call_with_seed(pipeline, x)
    )


def test_pipeline_runs_stages_in_order_before_standardisation():
    model, x, _ = build_image_task()
    pipeline = cm.Pipeline(model, ["mean", BitDepth(bits=2)], mean=0.25, std=0.5)
    first, second = pipeline.purifiers
    expected = model((second(first(x)) - 0.25) / 0.5)
    assert torch.equal(pipeline(x), expected)
    prediction = pipeline.predict((x * 255).round().byte().numpy())
    assert torch.equal(prediction.labels, expected.argmax(1))
    assert not prediction.rejected.any()


def test_pipeline_rejects_invalid_stages_and_uses(tmp_path):
    model, x, y = build_image_task()
    (tmp_path / "notes.txt").touch()
    invalid_calls = {
        "call the pipeline's `fit`": lambda: cm.Pipeline(model, ["quilt"])(x),
        "did you mean 'jpeg'": lambda: cm.Pipeline(model, ["jpg"]),
        "not a Stage": lambda: cm.Pipeline(model, [torch.nn.ReLU()]),
        "put it after": lambda: cm.Pipeline(model, ["knn", "jpeg"]),
        "not an empty": lambda: cm.Pipeline(model, "jpeg").save(tmp_path),
        "register its class": lambda: cm.Pipeline(model, [Stage()]).save(tmp_path / "new"),
        "out of date": lambda: cm.harden(cm.Pipeline(model, detect="kde"), (x, y), THREAT),
        "all the purifiers and detectors at once": lambda: cm.Pipeline(
            cm.Pipeline(model, detect="kde"), "jpeg"
        ),
        "to the Pipeline": lambda: cm.audit(
            cm.Pipeline(model, "jpeg"), (x, y), THREAT, mean=0, std=1
        ),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(cm.CasemateError, match=message):
            call()


def test_load_never_imports_a_stored_stage_id(tmp_path):
    model = build_image_task()[0]
    cm.Pipeline(model, "jpeg").save(tmp_path)
    file = tmp_path / "pipeline.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"purify": [{"id": "os.getcwd"}]}))
    with pytest.raises(cm.CasemateError, match="no purifier"):
        cm.load(tmp_path, model=model)


def test_audit_reports_examples_that_a_stage_or_model_was_trained_on():
    model, x, y = build_image_task()
    run = cm.harden(model, (x, y), THREAT, method="standard", epochs=1)
    for trained in (run.model, cm.Pipeline(model, "pca-project").fit((x, y))):
        assert "trained-on" in get_finding_ids(cm.audit(trained, (x, y), THREAT, effort="quick"))


@pytest.mark.parametrize("id", ["thermometer", "feature-denoise", "jpeg"])
def test_harden_trains_behind_a_stage(id, tmp_path):
    _, x, y = build_image_task()
    options = {"purify": [id], "method": "n-fgsm", "epochs": 12, "mean": 0.3, "std": 0.4}
    run = cm.harden("cnn", (x, y), THREAT, out=tmp_path, **options)
    loaded, train = cm.load(tmp_path), run.read_splits().train
    batch = train.take(torch.arange(len(train)))
    assert [(get_registered_id(stage), stage.gradient_index) for stage in run.model.purifiers] == [
        (id, None)
    ]
    assert torch.equal(loaded(x), run.model(x))
    assert (loaded.predict(batch.x).labels == batch.targets).float().mean() > 0.4
    with pytest.raises(cm.CasemateError, match="another run"):
        cm.harden("cnn", (x, y), THREAT, out=tmp_path, **options | {"purify": ["mean"]})


@pytest.mark.usefixtures("minimal_effort")
def test_cli_applies_purify_options(tmp_path, capsys):

    _, x, y = build_image_task()
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    run, effort = str(tmp_path / "run"), ["--audit.effort", "quick", "--audit.curve", "false"]
    arguments = ["--data", str(tmp_path / "data.npz"), "--epochs", "12", "--out", run, *effort]
    assert main(["harden", *arguments, "--purify", "bit-depth", "--bit-depth.bits", "2"]) == 0
    assert cm.load(run).purifiers[0].bits == 2
    assert main(["predict", run, str(tmp_path / "data.npz")]) == 0
    audit = ["audit", run, "--effort", "quick", "--no-curve"]
    capsys.readouterr()
    assert main([*audit, "--purify", "pca-project", "mean", "--mean.size", "5"]) == 0
    assert "behind pca-project, mean" in capsys.readouterr().out
    assert main([*audit, "--fit-data", "anything"]) == 2


@pytest.mark.parametrize("id", PURIFIERS)
@pytest.mark.slow
def test_audit_breaks_every_purifier_with_a_large_budget(id):
    pipeline, x = copy_fitted_pipeline(id)
    labels = call_with_seed(pipeline, x[:2]).argmax(1)
    report = cm.audit(pipeline, (x[:2], labels), cm.Linf(0.6), effort="quick")
    assert report.robust_accuracy < 0.1


@pytest.mark.parametrize("id", sorted(set(PURIFIERS) - {"knn", "forest"}))
@pytest.mark.slow
def test_harden_run_loads_unchanged_behind_any_stage(id, tmp_path):
    _, x, y = build_image_task()
    with warnings.catch_warnings(action="ignore"):  # One epoch is too short to learn.
        run = cm.harden("cnn", (x, y), THREAT, purify=[build_purifier(id)], epochs=1, out=tmp_path)
    assert torch.equal(call_with_seed(cm.load(tmp_path), x[:2]), call_with_seed(run.model, x[:2]))


@pytest.mark.parametrize("threat", [cm.L1(5), cm.Linf(0.05) | cm.L2(1)], ids=str)
def test_audit_attacks_a_stochastic_pipeline_in_other_norms(threat):
    model, x, y = build_image_task()
    report = cm.audit(cm.Pipeline(model, "noise-layer"), (x[:12], y[:12]), threat, effort="quick")
    assert report.robust_accuracy < report.clean_accuracy - 0.2


def test_predict_uses_smaller_batches_for_a_stage_with_fan_out():
    def measure_max_batch_size(purify):
        model, rows = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), []
        model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        cm.Pipeline(model, purify).predict(torch.rand(4000, 1, 8, 8))
        return max(rows)

    assert (
        measure_max_batch_size(cm.defenses.CropRescale(crops=30))
        < measure_max_batch_size("mean") + 30
    )
