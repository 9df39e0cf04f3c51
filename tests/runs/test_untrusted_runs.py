"""An untrusted or damaged run directory gives the right result or one clear error."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import generate_blobs

import casemate as cm
from casemate.runs.directory import read_checkpoint, write_checkpoint
from casemate.runs.record import RunRecord
from casemate.workflows.audit.target import AuditTarget
from casemate.workflows.harden import training
from casemate.workflows.harden_and_audit import harden_and_audit
from casemate.workflows.predict import predict

OPTIONS = {"epochs": 2, "purify": ["bit-depth"], "detect": ["confidence"], "false_alarms": 0.2}
OPTIONS |= {"model_options": {"width": 4, "hidden": 8}, "batch_size": 64}
pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")

TENSOR_FILES = ["model", "detectors", "fingerprints"]


class SimulatedKill(BaseException):
    pass


def write_data(path, seed=0):
    x, y = generate_blobs(150, seed=seed)
    np.savez(path, x=x, y=y)
    return path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data") / "data.npz")


def run_harden(data, out):
    return cm.harden("cnn", data, "linf:0.03", out=out, **OPTIONS)


@pytest.fixture(scope="module")
def originals(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")

    def write_and_raise(*checkpoint):
        write_checkpoint(*checkpoint)
        raise SimulatedKill

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SimulatedKill):
        patch.setattr(training, "write_checkpoint", write_and_raise)
        run_harden(data, directory / "stopped")
    run_harden(data, directory / "finished")
    return directory


@pytest.fixture
def directory(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "run")


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "run")


def set_nested(tree, key_path, value):
    for key in key_path[:-1]:
        tree = tree[key]
    tree[key_path[-1]] = value


def edit_record(directory, changes):
    record = json.loads((directory / "run.json").read_text())
    for key_path, value in changes.items():
        set_nested(record, key_path.split(".") if isinstance(key_path, str) else key_path, value)
    (directory / "run.json").write_text(json.dumps(record))


def iterate_paths(tree, prefix=()):
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    for key, part in parts:
        yield (*prefix, key)
        if isinstance(part, dict | list):
            yield from iterate_paths(part, (*prefix, key))


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    10**12,
    1e300,
    float("nan"),
    "",
    "../x.py:Net",
    [],
    [10**9],
    {"a": {}},
]


@given(sampler=st.data(), value=st.sampled_from(INVALID_VALUES))
def test_predict_succeeds_or_fails_in_one_line_for_any_edit(
    originals, data, tmp_path_factory, sampler, value
):
    directory = shutil.copytree(originals / "finished", tmp_path_factory.mktemp("odd") / "run")
    record = json.loads((directory / "run.json").read_text())
    read = [key_path for key_path in iterate_paths(record) if key_path[0] != "recipe"]
    edit_record(directory, {sampler.draw(st.sampled_from(read)): value})
    try:
        assert len(predict(directory, data)) == 150
    except cm.CasemateError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("name", TENSOR_FILES)
@pytest.mark.parametrize("length", [None, 0, 20, -1])
def test_load_names_a_missing_or_truncated_file(directory, name, length):
    path = directory / f"{name}.safetensors"
    path.unlink() if length is None else path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(cm.CasemateError, match=f"{path.name} is damaged"):
        cm.load(directory)


def test_load_reports_invalid_contents_as_damage(directory):
    safetensors.torch.save_file({}, directory / "fingerprints.safetensors")
    with pytest.raises(cm.CasemateError, match=r"fingerprints\.safetensors is damaged"):
        cm.load(directory)
    (directory / "run.json").write_text("[" * 100_000)
    with pytest.raises(cm.CasemateError, match=r"run\.json is damaged"):
        cm.load(directory)


def test_harden_does_not_resume_a_newer_format(stopped, data):
    edit_record(stopped, {"format": 2})
    with pytest.raises(cm.CasemateError, match="newer Casemate"):
        run_harden(data, stopped)


@pytest.mark.parametrize(
    "name",
    [".lock", "metrics.jsonl", ".run.json.partial", "resume.safetensors", "audits", "standard/a"],
)
def test_links_outside_the_run_are_rejected(stopped, data, tmp_path, name):
    private = tmp_path / "private.txt"
    private.write_text("mine")
    (stopped / name).unlink(missing_ok=True)
    (stopped / name).parent.mkdir(exist_ok=True)
    (stopped / name).symlink_to(private)
    for use in (cm.load, lambda out: run_harden(data, out)):
        with pytest.raises(cm.CasemateError, match="leads outside"):
            use(stopped)
    assert private.read_text() == "mine"


def test_harden_rejects_a_lock_that_links_outside(data, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / ".lock").symlink_to(tmp_path / "made")
    with pytest.raises(cm.CasemateError, match="leads outside"):
        run_harden(data, tmp_path / "run")
    assert not (tmp_path / "made").exists()


def test_open_run_accepts_internal_links_but_no_pipe(directory, tmp_path):
    (tmp_path / "latest").symlink_to(directory)
    (directory / "best").symlink_to("model.safetensors")
    assert cm.open_run(tmp_path / "latest").finished
    (directory / "run.json").unlink()
    os.mkfifo(directory / "run.json")
    with pytest.raises(cm.CasemateError, match="is a pipe"):
        cm.load(directory)


def test_harden_builds_only_the_model_that_the_caller_names(directory, data, tmp_path):
    (directory / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    changes = {"architecture.name": f"{directory}/planted.py:Net", "architecture.trained": True}
    edit_record(directory, changes | {"data": str(tmp_path / "elsewhere")})
    audit_options = {"limit": 2, "attack": "fgsm", "curve": False}
    harden_and_audit(
        "cnn",
        data,
        "linf:0.03",
        out=directory,
        baseline=False,
        audit_options=audit_options,
        **OPTIONS,
    )
    assert (directory / "report.json").exists() and not (tmp_path / "ran").exists()


def test_audit_directory_differs_for_a_copied_run(originals, directory):
    target = AuditTarget.from_source(cm.open_run(directory))
    here, again, there = (
        target.get_audit_directory(parent, "after", {}).name
        for parent in (directory, directory, originals / "finished")
    )
    assert here == again != there


HUGE_BERT = {"name": "hf:bert", "config": {"model_type": "albert", "num_hidden_layers": 10**9}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture.classes": 10**9}, "far larger"),
        (
            {
                "architecture.name": "wide-resnet",
                "architecture.options": {"width": 20, "depth": 40},
            },
            "far larger",
        ),
        ({f"architecture.{key}": value for key, value in HUGE_BERT.items()}, "num_hidden_layers"),
        ({"schema": {"modality": "audio", "samples": 10**12}}, "samples"),
        ({"pipeline.purify": [{"id": "diffpure", "pretrained": "some/model"}]}, "fit"),
    ],
)
def test_load_rejects_a_record_larger_than_its_weights(directory, changes, message):
    edit_record(directory, changes)
    with pytest.raises(cm.CasemateError, match=message):
        cm.load(directory)


def test_read_splits_uses_only_the_training_data(directory, data, tmp_path, monkeypatch):
    assert len(cm.open_run(directory).read_splits().test) == 30
    for other in (write_data(tmp_path / "private.npz", seed=1), shutil.copy(data, directory)):
        edit_record(directory, {"data": str(other)})
        with pytest.raises(cm.CasemateError, match="is not the data"):
            cm.open_run(directory).read_splits()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("casemate.runs.run.read_splits", pytest.fail)
    edit_record(directory, {"data": "cifar10"})
    with pytest.raises(cm.CasemateError, match="downloaded"):
        cm.open_run(directory).read_splits()


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        (("session", "counters", "epoch"), -(10**9)),
        (("session", "counters", "position"), 10**9),
        (("standing", "seconds"), -1e18),
        (("healthy",), {}),
        (("best", "model"), {}),
        (("session", "networks", "optimisers", "model", "state", 0, "momentum"), torch.ones(1)),
    ],
)
def test_harden_rejects_an_impossible_checkpoint(stopped, data, key_path, value):
    state = read_checkpoint(stopped)
    set_nested(state, key_path, value)
    write_checkpoint(stopped, RunRecord.read(stopped), state)
    with pytest.raises(cm.CasemateError, match="delete it"):
        run_harden(data, stopped)


def test_harden_finishes_from_a_checkpoint_past_the_last_epoch(stopped, data):
    state = read_checkpoint(stopped)
    state["session"]["counters"]["epoch"] = 7
    write_checkpoint(stopped, RunRecord.read(stopped), state)
    assert len(run_harden(data, stopped).history.epochs) == 2


def test_harden_names_a_truncated_checkpoint_and_its_remedy_works(stopped, originals, data):
    path = stopped / "resume.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(cm.CasemateError, match=r"resume\.safetensors is damaged.*delete it"):
        run_harden(data, stopped)
    path.unlink()
    run_harden(data, stopped)
    best = [(item / "model.safetensors").read_bytes() for item in (stopped, originals / "finished")]
    assert best[0] == best[1]
