"""The same commands on audio, text and tables, and with detectors."""

import json

import numpy as np
import pytest
import torch
from support.audio import write_clip
from support.models import build_image_task, get_finding_ids

import casemate as cm
from casemate.cli import main
from casemate.threats.snr import compute_snr_db
from casemate.workflows.predict import predict

QUICK = ["--audit.effort", "quick", "--audit.curve", "false"]


def run_harden(directory, data, *options):
    assert main(["harden", "--data", str(data), "--out", str(directory), *QUICK, *options]) == 0
    pages = [(directory / name).read_text() for name in ("report.html", "report-examples.html")]
    return json.loads((directory / "report.json").read_text()), "".join(pages)


def run_attack(run, directory, *options):
    assert main(["attack", str(run), "--out", str(directory), "--limit", "6", *options]) == 0
    entries = json.loads((directory / "examples.json").read_text())["examples"]
    assert entries
    return entries


def write_tones(directory):
    pytest.importorskip("soundfile")
    for name, pitch in (("low", 400), ("high", 2400)):
        (directory / name).mkdir(parents=True)
        for index in range(15):
            time = torch.arange(1500 + 20 * index) / 16_000
            clip = 0.3 * (2 * torch.pi * pitch * time).sin() + 0.02 * torch.randn(len(time))
            write_clip(directory / name / f"{index}.wav", clip)
    return directory


@pytest.mark.usefixtures("minimal_effort")
def test_commands_handle_audio(tmp_path):
    data, run = write_tones(tmp_path / "tones"), tmp_path / "run"
    report, page = run_harden(run, data, "--epochs", "4", "--model.width", "16", "--no-baseline")
    assert (report["threat"]["name"], report["clean_accuracy"]) == ("snr:30", 1)
    assert "<audio" in page and "media-src data:" in page
    assert {item.label for item in predict(run, data / "low")} == {"low"}
    for entry in run_attack(run, tmp_path / "fooled", "--threat", "snr:0.5"):
        assert predict(run, tmp_path / "fooled" / entry["file"])[0].label == entry["prediction"]


def test_audit_passes_lengths_only_to_models_that_take_them(tmp_path):
    class LoudnessNet(torch.nn.Module):
        def forward(self, x, scale=1):
            assert scale == 1
            return torch.stack([x.diff().square().sum(1), 0.2 * x.square().sum(1)], 1)

    data = write_tones(tmp_path)
    for model in (LoudnessNet(), cm.Pipeline(LoudnessNet(), "audio-quantize")):
        assert cm.audit(model, data, "snr:30", effort="quick", limit=4).robust_accuracy == 1
    x = torch.rand(2, 500) - 0.5
    assert (compute_snr_db(x, cm.attack(LoudnessNet(), x, [0, 0], "snr:20")) > 19.99).all()


def test_commands_handle_text(tmp_path):
    words = {"good": "yes", "great": "yes", "bad": "no", "awful": "no"}
    nouns = [f"<b>{noun}" for noun in ("film", "plot", "cast", "song", "show", "play", "book")]
    rows = [
        f"{lead} {noun} was {word};{label}"
        for word, label in words.items()
        for noun in nouns
        for lead in ("the", "this", "that")
    ]
    data, run = tmp_path / "reviews.csv", tmp_path / "run"
    data.write_text("\n".join(["Text;Verdict", *rows]), encoding="utf-8-sig")
    (tmp_path / "swaps.tsv").write_text("good\tbad\ngreat\tfine\nbad\tpoor\nawful\tdire\n")
    threat = f"word-swap:1:table={tmp_path / 'swaps.tsv'}"
    options = {"label": "verdict", "epochs": 12, "out": run}
    assert cm.harden("gru", data, threat, **options).history.method == "pwws-at"
    assert main(["audit", str(run), "--out", str(tmp_path / "audit")]) == 0
    page = (tmp_path / "audit/report-examples.html").read_text()
    assert "<mark>" in page and "<b>film" not in page and "&lt;b&gt;" in page
    (tmp_path / "new.txt").write_text("the film was great\nthe film was awful\n")
    assert [item.label for item in predict(run, tmp_path / "new.txt")] == ["yes", "no"]
    for entry in run_attack(run, tmp_path / "fooled", "--limit", "20"):
        assert sum(map(str.__ne__, entry["clean"].split(), entry["attacked"].split())) == 1


def write_app_table(file):
    bits = np.random.default_rng(0).integers(0, 2, (300, 10))
    labels = np.where(bits[:, :3].sum(1) > bits[:, 3:5].sum(1), "malware", "benign")
    rows = [",".join([*map(str, row), label]) for row, label in zip(bits, labels, strict=True)]
    file.write_text("\n".join([",".join(f"<i>call{n}" for n in range(10)) + ",class", *rows]))
    return file, bits, labels


def test_commands_handle_tables(tmp_path, capsys):
    (data, _, labels), run = write_app_table(tmp_path / "apps.csv"), tmp_path / "run"
    assert main(["harden", "--data", str(data)]) == 2
    assert "No threat suits every table" in capsys.readouterr().err
    report, page = run_harden(run, data, "--threat", "add-only:1", "--method", "standard")
    assert report["left_out_correct"] > 0.8 * report["left_out"] > 0
    assert "of apps.csv" in page and str(tmp_path) not in page + json.dumps(report)
    assert "&lt;i&gt;call" in page and "<i>call" not in page
    assert (np.array([item.label for item in predict(run, data)]) == labels).mean() > 0.9
    for entry in run_attack(run, tmp_path / "fooled"):
        (column,) = entry["changed"]
        assert (entry["label"], entry["attacked"][column]) == ("malware", 1)


def test_norm_threat_on_a_table_is_relative_to_each_column(tmp_path):
    x = np.random.default_rng(0).uniform(0, 1, (300, 2)) * [1e6, 1e-3]
    rows = [f"{a},{b},{int(b > 5e-4)}" for a, b in x]
    (tmp_path / "t.csv").write_text("\n".join(["income,dose,label", *rows]))
    run = cm.harden(
        "table-mlp", tmp_path / "t.csv", "linf:0.05", epochs=8, model_options={"width": 32}
    )
    report = cm.audit(run.model, run.read_splits().test, run.threat)
    assert 0.7 < report.robust_accuracy < report.clean_accuracy


def test_audit_flags_a_constant_malicious_classifier(tmp_path):
    data = write_app_table(tmp_path / "apps.csv")[0]

    def predict_malicious(x):
        return torch.stack([0 * x.sum(1), 1 + 0 * x.sum(1)], 1)

    report = cm.audit(predict_malicious, data, "add-only:1")
    assert "always-suspicious" in get_finding_ids(report) and not report.reliable
    assert not cm.compare({"paranoid": predict_malicious}, data, ["add-only:1"], limit=5).reliable


def test_audit_of_a_scikit_learn_tree_matches_enumeration(tmp_path):
    trees = pytest.importorskip("sklearn.tree")
    data, bits, labels = write_app_table(tmp_path / "apps.csv")
    tree = trees.DecisionTreeClassifier(random_state=0).fit(bits, labels)
    malicious = bits[labels == "malware"]
    edits = [malicious, *(malicious | added for added in np.eye(10, dtype=int))]
    expected = np.all([tree.predict(rows) == "malware" for rows in edits], 0)
    assert np.array_equal(cm.audit(tree, data, "add-only:1").robust, expected)


@pytest.mark.usefixtures("minimal_effort")
def test_commands_handle_detectors(tmp_path, capsys):
    _, x, y = build_image_task()
    x, y = (x.repeat(8, 1, 1, 1) + 0.03 * torch.randn(480, 1, 14, 14)).clamp(0, 1), y.repeat(8)
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    np.savez(tmp_path / "noise.npz", x=torch.rand(3, 1, 14, 14).numpy())
    plain, guarded, data = tmp_path / "plain", tmp_path / "guarded", tmp_path / "data.npz"
    options = ["--method", "standard", "--epochs", "3", "--audit.limit", "8", "--no-baseline"]
    run_harden(guarded, data, *options, "--detect", "pca", "--false-alarms", "0.1")
    capsys.readouterr()
    assert main(["predict", str(guarded), str(tmp_path / "noise.npz")]) == 0
    assert [line.split("\t")[-1] for line in capsys.readouterr().out.splitlines()][-3:] == [
        "pca"
    ] * 3
    run_harden(plain, data, *options)
    audit = ["audit", str(plain), "--effort", "quick", "--no-curve", "--limit", "8"]
    assert main([*audit, "--detect", "kde", "--purify", "mean", "--out", str(tmp_path / "a")]) == 0
    assert json.loads((tmp_path / "a/report.json").read_text())["detection"]["chosen"] == 0.05
    assert main([*audit, "--detect", "mmd"]) == 2
