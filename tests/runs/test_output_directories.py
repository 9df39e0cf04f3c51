"""No job replaces an unrelated result, and a stored result is reused only for the same job."""

import errno
import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support.audio import write_clip
from support.models import WrappedNet, build_linear_task
from support.training import generate_blobs
from torch import nn

import casemate as cm
from casemate.cli import main
from casemate.evaluation import group as group_module
from casemate.models.speech import Alphabet, Recogniser
from casemate.runtime.output_directory import OutputConflictError
from casemate.workflows import attack as attack_module
from casemate.workflows import certify as certify_module
from casemate.workflows.audit.utterance import UtteranceAttack

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")

THREAT = "linf:0.02"
FAST = {"attack": "fgsm", "device": "cpu"}
NET_SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([[-1.0, 1.0]] * 4))

    def forward(self, x):
        x = x.round()
        return (x - 0.5) @ self.weight
"""


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.name != ".lock")
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.fixture
def task():
    return build_linear_task(count=12)


JOBS = {
    "audit": lambda model, data, out: cm.audit(model, data, THREAT, out=out, **FAST),
    "attack": lambda model, data, out: cm.save_examples(model, data, THREAT, out, **FAST),
    "certify": lambda model, data, out: cm.certify(model, data, draws=20, selection=5, out=out),
    "compare": lambda model, data, out: cm.compare({"a": model}, data, THREAT, out=out, **FAST),
}


@pytest.mark.parametrize("verb", JOBS)
def test_verb_reuses_a_result_only_for_the_same_model_function(verb, tmp_path):
    model, x, y = build_linear_task(count=12)
    # On a grid, rounding to that grid changes no clean prediction.
    data = (x * 256).round() / 256, y
    rounding = WrappedNet(model, before=lambda x: x + ((x * 256).round() / 256 - x).detach())
    JOBS[verb](rounding, data, tmp_path)
    JOBS[verb](rounding, data, tmp_path)
    files = read_files(tmp_path)
    with pytest.raises(OutputConflictError, match="different model"):
        JOBS[verb](WrappedNet(model, before=lambda x: x), data, tmp_path)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize(
    ("verb", "file"),
    [
        ("audit", "report.html"),
        ("attack", "notes.txt"),
        ("certify", "certificate.json"),
        ("compare", "comparison.html"),
    ],
)
def test_verb_does_not_replace_a_foreign_file(verb, file, task, tmp_path):
    (tmp_path / file).write_text("mine")
    with pytest.raises(OutputConflictError, match=file):
        JOBS[verb](task[0], task[1:], tmp_path)
    assert read_files(tmp_path) == {tmp_path / file: b"mine"}


def test_gate_does_not_reuse_the_result_of_an_edited_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    y = np.arange(12) % 2
    np.savez("data.npz", x=np.where(np.arange(4) < 3, y[:, None], 1 - y[:, None]) * 1.0, y=y)
    command = "audit --model net.py:Net --data data.npz --threat linf:0.4 --out out"
    arguments = [*command.split(), "--effort", "quick", "--fail-under", "0.9"]
    Path("net.py").write_text(NET_SOURCE)
    main(arguments)
    assert cm.Report.load("out").robust_accuracy == 1
    Path("net.py").write_text(NET_SOURCE.replace("x = x.round()", "pass"))
    assert main(arguments) == 2
    assert "code of Net.forward" in capsys.readouterr().err


def test_harden_does_not_reuse_a_run_after_dropout_or_code_changes(tmp_path):
    def harden(dropout=0.0, augment=lambda x: x + 0.01):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(36, 3))
        options = {"method": "standard", "epochs": 1, "augment": augment, "validation_size": 4}
        return cm.harden(model, generate_blobs(45), THREAT, out=tmp_path, **options)

    def build_augmentation(source):
        return eval(compile(source, "augment.py", "eval"), {})

    first = harden(augment=build_augmentation("lambda x: x + 0.01"))
    files = read_files(tmp_path)
    assert harden(augment=build_augmentation("lambda x: x + 0.01")).history == first.history
    with pytest.raises(OutputConflictError, match=r"holds another run .*Dropout\.p"):
        harden(0.5, build_augmentation("lambda x: x + 0.01"))
    with pytest.raises(OutputConflictError, match="code of <lambda>"):
        harden(augment=build_augmentation("lambda x: x - 0.01"))
    assert read_files(tmp_path) == files


def test_harden_returns_a_finished_format_1_run_unchanged(tmp_path):
    stored = Path(__file__).parent / "stored_runs"
    directory = shutil.copytree(stored / "format-1" / "finished", tmp_path / "run")
    files, namespace = read_files(directory), {"__name__": "make"}
    exec((stored / "make.py").read_text(), namespace)
    run = namespace["train_named_network"](directory)
    assert run.history == cm.open_run(directory).history
    assert read_files(directory) == files


def test_certify_rejects_a_concurrent_job_in_its_directory(task, tmp_path, monkeypatch):
    model, *data = task
    sample_votes = certify_module.sample_votes

    def start_second_job(*arguments):
        monkeypatch.undo()
        with pytest.raises(OutputConflictError, match="Another process is writing a certificate"):
            cm.certify(model, tuple(data), sigma=0.5, draws=20, out=tmp_path)
        return sample_votes(*arguments)

    monkeypatch.setattr(certify_module, "sample_votes", start_second_job)
    first = cm.certify(model, tuple(data), sigma=0.1, draws=20, out=tmp_path)
    assert cm.Certificate.load(tmp_path).summary() == first.summary()


def interrupt_second_group(monkeypatch):
    """Return the list of the groups that are attacked."""
    groups, encode_examples = [], attack_module.encode_examples

    def encode_or_interrupt(*arguments):
        groups.append(encode_examples(*arguments))
        if len(groups) == 2:
            raise KeyboardInterrupt
        return groups[-1]

    monkeypatch.setattr(group_module, "MAX_GROUP_SIZE", 4)
    monkeypatch.setattr(attack_module, "encode_examples", encode_or_interrupt)
    return groups


def test_save_examples_resumes_after_an_interruption(task, tmp_path, monkeypatch):
    def attack(name, threat="linf:0.2"):
        cm.save_examples(task[0], task[1:], threat, tmp_path / name, attack="pgd")
        return {path.name: path.read_bytes() for path in (tmp_path / name).glob("[!.]*")}

    groups = interrupt_second_group(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        attack("resumed")
    with pytest.raises(OutputConflictError, match="different threat"):
        attack("resumed", "linf:0.3")
    resumed = attack("resumed")
    assert len(groups) == 4
    assert resumed == attack("uninterrupted") and len(resumed) > 4
    (tmp_path / "resumed" / min(resumed)).unlink()
    assert attack("resumed") == resumed


def test_save_examples_restarts_for_a_changed_model(task, tmp_path, monkeypatch):
    groups = interrupt_second_group(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        cm.save_examples(WrappedNet(task[0]), task[1:], "linf:0.2", tmp_path, **FAST)
    changed = WrappedNet(task[0], before=lambda x: x.clamp(0.45, 0.55))
    with pytest.warns(RuntimeWarning, match="starts again"):
        cm.save_examples(changed, task[1:], "linf:0.2", tmp_path, **FAST)
    entries = json.loads((tmp_path / "examples.json").read_text())["examples"]
    assert len(groups) == 5
    assert {path.name for path in tmp_path.glob("0*")} == {entry["file"] for entry in entries}


def test_audit_speech_resumes_after_an_interruption(tmp_path, monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Unflatten(1, (10, 80)), nn.Linear(80, 3))
    recogniser, data = Recogniser(network, Alphabet(("", "a", "b"))), []
    for name in "ab":
        write_clip(tmp_path / f"{name}.wav", torch.rand(800) - 0.5)
        data.append((tmp_path / f"{name}.wav", name))
    attacked, run_attack = [], UtteranceAttack.run

    def run_or_interrupt(job, indices, *arguments):
        attacked.append(int(indices))
        if attacked == [0, 1]:
            raise KeyboardInterrupt
        return run_attack(job, indices, *arguments)

    def audit(name, threat="snr:20"):
        return cm.audit_speech(recogniser, data, threat, attack="fgsm", out=tmp_path / name)

    monkeypatch.setattr(UtteranceAttack, "run", run_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        audit("resumed")
    resumed = audit("resumed")
    assert attacked == [0, 1, 1]
    (tmp_path / "resumed" / resumed.clips[0].attacked.file).unlink()
    assert audit("resumed").clips == resumed.clips and attacked == [0, 1, 1, 0]
    uninterrupted = audit("uninterrupted")
    assert (resumed.clips, resumed.findings) == (uninterrupted.clips, uninterrupted.findings)
    with pytest.raises(OutputConflictError, match="a speech audit with a different threat"):
        audit("resumed", "snr:10")


@pytest.mark.parametrize("verb", ["audit", "certify", "compare"])
def test_save_replaces_only_the_same_result(verb, task, tmp_path):
    model, *data = task
    first, repeated = (JOBS[verb](model, tuple(data), None) for _ in range(2))
    other = JOBS[verb](WrappedNet(model, after=torch.neg), tuple(data), None)
    first.save(tmp_path)
    repeated.save(tmp_path)
    type(first).load(tmp_path).save(tmp_path)
    files = read_files(tmp_path)
    with pytest.raises(OutputConflictError, match="overwrite=True"):
        other.save(tmp_path)
    assert read_files(tmp_path) == files
    other.save(tmp_path, overwrite=True)
    assert type(other).load(tmp_path).summary() == other.summary()


def test_audit_does_not_resume_over_a_result_that_replaced_its_own(task, tmp_path):
    report = JOBS["audit"](task[0], task[1:], tmp_path)
    other = cm.audit(task[0], task[1:], "linf:0.1", **FAST)
    report.including(baselines={"other": other}, title="Both").save(tmp_path)
    other.save(tmp_path, overwrite=True)
    with pytest.raises(OutputConflictError, match="did not write"):
        JOBS["audit"](task[0], task[1:], tmp_path)


@pytest.mark.parametrize("title", ["", "Draft"])
def test_repeated_audit_keeps_the_saved_title_and_baselines(task, tmp_path, title):
    run_audit = partial(cm.audit, task[0], task[1:], THREAT, out=tmp_path, **FAST)
    report = run_audit(title=title)
    report.including(baselines={"Previous": report}, title="Release 3").save(tmp_path)
    for requested, expected in [(title, "Release 3"), (title, "Release 3"), ("Final", "Final")]:
        for result in (run_audit(title=requested), cm.Report.load(tmp_path)):
            assert expected in result.summary() and "Previous" in result.summary()
    assert "Previous" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_repeated_certify_keeps_the_title(task, tmp_path):
    for title in ("Release 3", ""):
        cm.certify(task[0], task[1:], draws=20, selection=5, title=title, out=tmp_path)
    assert "Release 3" in cm.Certificate.load(tmp_path).summary()


def test_repeated_compare_keeps_the_saved_rows_threats_and_facts(task, tmp_path):
    run_comparison = partial(cm.compare, {"a": task[0]}, task[1:], THREAT, out=tmp_path, **FAST)
    (row,) = run_comparison().rows
    row = replace(row, note="Reviewed", robust=row.robust | {"external": row.clean})
    rows = [row, replace(row, name="b")]
    saved = cm.Comparison.of(rows, title="Release 3", facts={"Reviewer": "Ada"})
    saved.save(tmp_path)
    for result in (run_comparison(), cm.Comparison.load(tmp_path)):
        assert result.accuracy == saved.accuracy and result.rows[0].note == "Reviewed"
    stored = json.loads((tmp_path / "comparison.json").read_bytes())
    assert stored["title"] == "Release 3" and stored["facts"]["Reviewer"] == "Ada"


def test_compare_can_add_but_not_remove_models(task, tmp_path):
    models = {"a": task[0], "b": WrappedNet(task[0])}
    cm.compare({"a": task[0]}, task[1:], THREAT, out=tmp_path, **FAST)
    cm.compare(models, task[1:], THREAT, out=tmp_path, **FAST)
    with pytest.raises(OutputConflictError, match="model 'b', which this one lacks"):
        cm.compare({"a": task[0]}, task[1:], THREAT, out=tmp_path, **FAST)
    assert list(cm.Comparison.load(tmp_path).accuracy) == ["a", "b"]


def test_compare_command_numbers_its_default_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = generate_blobs(45)
    np.savez("data.npz", x=x, y=y)
    cm.harden("mlp", "data.npz", THREAT, method="standard", epochs=1, out="run")
    for threat, directory in [("l2:0.1", ""), ("l2:0.2", "-2"), ("l2:0.1", "")]:
        assert main(["compare", "run", "--threat", threat, "--attack", "fgsm"]) == 0
        assert str(Path(f"comparison{directory}", "comparison.html")) in capsys.readouterr().out
        assert threat in cm.Comparison.load(f"runs/comparison{directory}").accuracy["run"]


def test_export_reports_a_full_disk(task, tmp_path, monkeypatch):
    def fail_to_write(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    with pytest.raises(cm.CasemateError, match=r"Cannot write .*out: the disk is full"):
        cm.export(task[0], tmp_path / "out", task[1], formats=["pt2"])
    assert not list(tmp_path.iterdir())
