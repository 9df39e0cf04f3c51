"""Exported files, opened as their users would open them."""

import json
import subprocess
import sys
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from support.audio import write_clip
from support.models import WrappedNet, build_image_task
from support.training import build_linear_net, build_small_net, generate_blobs, has_same_weights
from torch import nn

import casemate as cm
from casemate.cli import main
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.defenses import Smooth, Stage
from casemate.exporting import formats, tracing
from casemate.exporting.inference import InferenceModule
from casemate.exporting.verification import build_verifier
from casemate.models.loading.factory import build_model
from casemate.workflows.predict import predict

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

X, Y = generate_blobs(40)
PT2 = {"formats": ["pt2"]}
WITHOUT_CASEMATE = """
import json, sys
sys.modules["casemate"] = None
import torch
extra = {"casemate.json": ""}
model = torch.export.load(sys.argv[1], extra_files=extra).module()
names = json.loads(extra["casemate.json"])["classes"]
print(json.dumps([names[n] for n in model(torch.load(sys.argv[2]))["scores"].argmax(1)]))
"""


def open_onnx(directory):
    session = onnxruntime.InferenceSession(Path(directory) / "model.onnx")
    names = [output.name for output in session.get_outputs()]

    def run(x):
        results = session.run(None, {"inputs": x.numpy()})
        return dict(zip(names, map(torch.from_numpy, results), strict=True))

    return session, run


def open_pt2(directory):
    return torch.export.load(Path(directory) / "model.pt2").module()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The export directory of a run on real images, and `predict`'s labels."""
    directory, (_, x, y) = tmp_path_factory.mktemp("exported"), build_image_task()
    np.savez(directory / "data.npz", x=x, y=y, classes=list("abcdefghié"))
    options = {"method": "standard", "epochs": 5, "mean": 0.3, "std": 0.1, "out": directory / "run"}
    cm.harden("cnn", directory / "data.npz", "linf:0.03", **options)
    assert main(["export", str(directory / "run")]) == 0
    labels = [prediction.label for prediction in predict(directory / "run", directory / "data.npz")]
    assert len(set(labels)) > 3
    return directory / "run" / "export", labels


def test_onnx_file_gives_the_labels_of_the_run(exported):
    (directory, labels), x = exported, build_image_task()[1]
    session, run = open_onnx(directory)
    embedded = json.loads(session.get_modelmeta().custom_metadata_map["casemate.json"])
    for size in (1, 7, len(x)):
        numbers = torch.cat([run(part)["scores"].argmax(1) for part in x.split(size)])
        assert [embedded["classes"][number] for number in numbers] == labels
    description = json.loads((directory / "model.json").read_text())
    assert description.pop("checks").keys() == {"pt2", "onnx"} and description == embedded
    assert (
        description["inputs"]["inputs"]["shape"]
        == session.get_inputs()[0].shape
        == ["batch", 1, 14, 14]
    )
    assert description["inside"][0] == {"step": "standardise", "mean": [0.3], "std": [0.1]}
    assert (description["before"]["height"], description["before"]["range"]) == (14, [0, 1])


def test_pt2_file_runs_without_casemate(exported, tmp_path):
    directory, labels = exported
    torch.save(build_image_task()[1], tmp_path / "x.pt")
    command = [sys.executable, "-c", WITHOUT_CASEMATE, directory / "model.pt2", tmp_path / "x.pt"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout) == labels


def test_exported_files_hold_no_inputs_or_local_paths(exported):
    directory, _ = exported
    assert sorted(path.name for path in directory.iterdir()) == [
        "model.json",
        "model.onnx",
        "model.pt2",
    ]
    assert not torch.export.load(directory / "model.pt2").example_inputs[0][0].any()
    with zipfile.ZipFile(directory / "model.pt2") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    for private in (Path(cm.__file__).parent, Path(torch.__file__).parent, directory.parent):
        assert bytes(private) not in contents + (directory / "model.onnx").read_bytes()


def test_export_overwrites_nothing(exported, capsys):
    directory, _ = exported
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert main(["export", str(directory.parent)]) == 2
    assert "not an empty" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_export_command_adds_stages_to_a_run(exported, tmp_path):
    run, x = exported[0].parent, build_image_task()[1]
    options = ["--purify", "threshold", "--formats", "pt2", "--out", str(tmp_path)]
    assert main(["export", str(run), *options]) == 0
    expected = cm.load(run)(((x > 0.5).float() - 0.3) / 0.1)
    torch.testing.assert_close(open_pt2(tmp_path)(x)["scores"], expected)


@pytest.mark.slow
def test_export_outputs_detector_rejections(tmp_path):
    model, x, y = build_image_task()
    guarded = cm.Pipeline(model, "bit-depth", ["kde", "feature-squeeze"], false_alarms=0.2)
    guarded.fit((x[:30], y[:30]), calibration=(x[30:], y[30:]))
    result = cm.export(guarded, tmp_path, x[:30])
    assert result.description["alarms"] == ["kde", "feature-squeeze"]
    fresh = torch.cat([x[:20].flip(3), torch.rand_like(x[:20])])
    expected = guarded.predict(fresh)
    assert 0 < expected.rejected.sum() < len(fresh)
    for run in (open_onnx(tmp_path)[1], open_pt2(tmp_path)):
        assert torch.equal(run(fresh)["rejected"], expected.rejected)
        assert torch.equal(run(fresh)["scores"].argmax(1), expected.labels)
        # These lie so far from the training data that every kernel underflows.
        far = 30 * x[:4]
        density = guarded.screen(far).suspicion[:, 0]
        torch.testing.assert_close(run(far)["suspicion"][:, 0], density, atol=0, rtol=1e-3)


class AlwaysOnDropout(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.2, training=True)


@pytest.mark.slow
def test_export_keeps_randomness_and_abstentions(tmp_path):
    model = nn.Sequential(AlwaysOnDropout(), build_linear_net())
    result = cm.export(cm.Pipeline(model, Smooth(sigma=0.3, draws=30, alpha=0.2)), tmp_path, X)
    assert result.description["random"] and result.checks["onnx"].draws > 1
    same = X[:1].repeat(200, 1, 1, 1)
    for run in (open_onnx(tmp_path)[1], open_pt2(tmp_path)):
        first, second = run(same), run(same)
        assert not torch.equal(first["scores"], second["scores"])
        assert len(first["scores"].unique(dim=0)) > 100 and first["rejected"].any()


@pytest.mark.parametrize(("draws", "alpha"), [(1, 0.99), (7, 0.2), (40, 0.001), (40, 0.0)])
def test_smooth_abstains_by_the_binomial_test(draws, alpha):
    votes = [(a, b, draws - a - b) for a in range(draws + 1) for b in range(0, draws - a + 1, 3)]
    scores = ((torch.tensor(votes) + 0.5 / 3) / (draws + 0.5)).log()
    leading = [sorted(row)[1:] for row in votes]
    expected = [binomtest(low, low + high).pvalue > alpha for low, high in leading]
    assert Smooth(draws=draws, alpha=alpha).find_abstentions(scores).tolist() == expected


@dataclass(eq=False, kw_only=True)
class NumpyNoise(Stage):
    def purify(self, x):
        return x + torch.from_numpy(np.random.normal(0, 0.1, tuple(x.shape[1:]))).float()


def test_export_names_every_unexportable_stage(tmp_path):
    with pytest.raises(cm.CasemateError) as caught:
        cm.export(
            cm.Pipeline(build_linear_net(), ["jpeg", "mean", NumpyNoise]),
            tmp_path / "a/b",
            X,
            **PT2,
        )
    assert "stage jpeg cannot be exported (it computes outside PyTorch)" in str(caught.value)
    assert "stage NumpyNoise cannot be exported (it changes from call" in str(caught.value)
    assert "mean" not in str(caught.value).replace("means", "") and "\n" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_export_names_an_unexportable_detector(tmp_path):
    guarded = cm.Pipeline(build_linear_net(), detect=[lambda x: x.numpy().std((1, 2, 3))])
    guarded.fit((X, Y), calibration=(X, Y))
    with pytest.raises(cm.CasemateError, match="the detector FunctionDetector cannot be exported"):
        cm.export(guarded, tmp_path, X, **PT2)
    with pytest.raises(cm.CasemateError, match="rejections would be lost"):
        cm.export(WrappedNet(guarded), tmp_path, X)


def test_export_writes_nothing_if_a_file_differs(tmp_path, monkeypatch):
    def open_negated(path):
        return lambda x: {"scores": -formats._open_onnx(path)(x)["scores"]}

    monkeypatch.setitem(
        formats.FORMATS, "onnx", replace(formats.FORMATS["onnx"], open=open_negated)
    )
    with pytest.raises(cm.CasemateError, match=r"to ONNX .*another label for 40 .*--formats pt2"):
        cm.export(build_linear_net(), tmp_path, X)
    assert not list(tmp_path.iterdir())


def build_noisy_runner(sigma):
    return lambda x: {"scores": build_linear_net()(x + sigma * torch.randn_like(x))}


@pytest.mark.parametrize(
    ("sigma", "file", "message"),
    [
        (0.0, build_noisy_runner(0.0), None),
        (0.0, lambda x: {"scores": 1.01 * build_linear_net()(x)}, "scores differ by 0.01"),
        (0.0, lambda x: {"scores": build_linear_net()(x)[:, :2]}, "the file gives"),
        (0.1, build_noisy_runner(0.1), None),
        (0.1, build_noisy_runner(0.0), "repeats one draw"),
        (0.1, build_noisy_runner(0.06), "not distributed"),
        (0.1, lambda x: {"scores": build_noisy_runner(0.1)(x)["scores"] + 0.03}, "not distributed"),
    ],
)
def test_verifier_accepts_only_faithful_files(sigma, file, message):
    model = WrappedNet(build_linear_net(), before=lambda x: x + sigma * torch.randn_like(x))
    batch = Batch.of(X, Y)
    with torch.no_grad():
        check = build_verifier(
            InferenceModule(model, batch),
            batch,
            takes_lengths=False,
            is_random=sigma > 0,
            tolerance=1e-3,
        )
        if message is None:
            assert check(file).examples > 1
            return
        with pytest.raises(cm.CasemateError, match=message):
            check(file)


class InPlaceDictNet(nn.Module):
    """It works in place, reads the size of the batch, and returns several things."""

    def __init__(self):
        super().__init__()
        self.net = build_small_net()

    def forward(self, x):
        logits = self.net(x.mul_(2).view(len(x), 1, 6, 6))
        return {"other": -logits, "answer": logits}


def test_export_uses_eval_mode_and_leaves_the_model_unchanged(tmp_path):
    model, rng_state, x = InPlaceDictNet().double(), torch.get_rng_state(), X.double()
    result = cm.export(model, tmp_path, x, select="answer", classes=["a", "b", "c"], **PT2)
    assert model.training and has_same_weights(model.net, build_small_net().double())
    assert torch.equal(torch.get_rng_state(), rng_state) and "len" not in globals()
    torch.testing.assert_close(open_pt2(tmp_path)(x)["scores"], model.eval().net(2 * x))
    assert torch.equal(x, X.double()) and result.description["classes"] == ["a", "b", "c"]


def test_export_of_audio_states_the_rate_and_takes_padded_clips(tmp_path):
    pytest.importorskip("soundfile")
    for number in range(24):
        clip = 0.3 * torch.sin(torch.arange(900 + 20 * number) * (0.1, 0.9)[number % 2])
        write_clip(tmp_path / "clips" / ("low", "high")[number % 2] / f"{number}.wav", clip)
    run = cm.harden("keyword", tmp_path / "clips", "snr:30", method="standard", epochs=3)
    before = cm.export(run, tmp_path / "out", formats=["onnx"]).description["before"]
    assert (before["rate"], before["samples"]) == (16000, 1360)
    batch = run.read_splits().train.spread()
    actual = open_onnx(tmp_path / "out")[1](batch.x)["scores"]
    torch.testing.assert_close(actual, run.model(batch.x, batch.lengths), atol=1e-3, rtol=1e-3)


def test_export_takes_lengths_where_they_matter(tmp_path):
    class LengthAveragingNet(nn.Linear):
        def forward(self, x, lengths):
            return super().forward(x) / lengths[:, None]

    model, x, lengths = LengthAveragingNet(36, 3), X.flatten(1), torch.full((40,), 36)
    examples = InMemory(x, Y, lengths=lengths)
    assert list(cm.export(model, tmp_path, examples, **PT2).description["inputs"])[1] == "lengths"
    torch.testing.assert_close(
        open_pt2(tmp_path)(x, lengths // 2)["scores"], model(x, lengths // 2)
    )


def test_export_description_suffices_to_encode_a_table(tmp_path):
    rows = [(100 * n + 0.5, ("red", "blue", "green")[n % 3], "ab"[n % 3 == 1]) for n in range(60)]
    table = tmp_path / "table.csv"
    table.write_text("size,colour,label\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))
    cm.harden("table-mlp", table, "linf:0.01", method="standard", epochs=3, out=tmp_path / "run")
    described = cm.export(tmp_path / "run", tmp_path / "out", formats=["onnx"]).description
    (size, colour), x = described["before"]["columns"], torch.zeros(60, 4)
    for row, (number, word, _) in zip(x, rows, strict=True):
        row[size["start"]], row[colour["start"] + colour["categories"].index(word)] = number, 1
    numbers = open_onnx(tmp_path / "out")[1](x)["scores"].argmax(1)
    expected = [prediction.label for prediction in predict(tmp_path / "run", table)]
    assert [described["classes"][number] for number in numbers] == expected


def test_export_includes_a_hub_models_preprocessing(tmp_path):
    pytest.importorskip("timm")
    model, _ = build_model(
        "timm:test_resnet",
        input_shape=(1, 6, 6),
        classes=3,
        options={"pretrained": False, "size": 16},
    )
    result = cm.export(model, tmp_path, X[:4], **PT2)
    assert result.description["inside"][0]["mean"] == list(model.preprocessing.mean)
    torch.testing.assert_close(open_pt2(tmp_path)(X[4:9])["scores"], model.eval()(X[4:9]))


def test_export_includes_all_ensemble_members(tmp_path):
    run = cm.harden(build_linear_net(), generate_blobs(), "linf:0.03", method="adp", epochs=1)
    cm.export(run, tmp_path, **PT2)
    torch.testing.assert_close(open_pt2(tmp_path)(X)["scores"], run.model(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": None}, "checked on real inputs"),
        ({"data": (["good", "bad"], [0, 1])}, "model of text"),
        ({"data": 300 * X}, "outside the bounds"),
        ({"formats": ["tflite"]}, "pt2, onnx"),
        ({"classes": ["a"]}, "must have 3 names"),
        ({"model": nn.Linear}, "must be a run"),
        ({"model": cm.Pipeline(build_linear_net(), detect="kde")}, "learn from data first"),
        (
            {"model": WrappedNet(build_linear_net(), lambda x: x if x.sum() > 0 else -x)},
            "on the values",
        ),
        (
            {"model": WrappedNet(build_linear_net(), lambda x: x if len(x) < 99 else -x)},
            "size of the batch",
        ),
    ],
)
def test_export_explains_bad_input(tmp_path, change, message):
    with pytest.raises(cm.CasemateError, match=message):
        cm.export(**{"model": build_linear_net(), "out": tmp_path / "out", "data": X} | change)
    assert not list(tmp_path.iterdir())


def test_export_rejects_long_loops_and_a_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_OPERATIONS", 2)
    with pytest.raises(cm.CasemateError, match="unroll"):
        cm.export(build_small_net(), tmp_path, X)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(cm.CasemateError, match="'onnx' extra"):
        cm.export(build_small_net(), tmp_path, X)
