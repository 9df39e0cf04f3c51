import json
import shutil
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from support.training import build_small_net, generate_blobs, has_same_weights

import casemate as cm

THREAT = cm.Linf(8 / 255) | cm.L2(0.1, bounds=(0, 2))
OPTIONS = {"epochs": 2, "model_options": {"width": 8}, "seed": 3}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    x, y = generate_blobs(300)
    np.savez(directory / "data.npz", x=x, y=y, classes=["ant", "bee", "café"])
    return cm.harden("cnn", directory / "data.npz", THREAT, out=directory / "run", **OPTIONS)


@pytest.fixture
def directory(original, tmp_path):
    return shutil.copytree(original.folder, tmp_path / "run")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def edit_record(directory, **changes):
    path = directory / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_open_run_restores_the_model_record_and_splits(original, directory):
    rng_state = torch.get_rng_state()
    run = cm.open_run(directory)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert has_same_weights(run.model, original.model) and not run.model.training
    for name in ("threat", "history", "recipe", "classes", "geometry", "architecture", "fast_path"):
        assert getattr(run, name) == getattr(original, name)
    assert run.classes == ("ant", "bee", "café")
    splits = run.read_splits()
    assert torch.equal(splits.train.compute_fingerprints(), run.fingerprints["train"])
    assert not torch.isin(splits.test.compute_fingerprints(), run.trained_on).any()


def test_run_directory_has_the_documented_format(directory):
    weights = {"model.safetensors", "last.safetensors"}
    others = {"run.json", "fingerprints.safetensors", "metrics.jsonl"}
    assert read_files(directory).keys() == others | weights
    stored = json.loads((directory / "run.json").read_text())
    assert stored["format"] == 1
    assert " ".join(stored) == (
        "format casemate recipe digests threat data seed architecture classes input_shape "
        "geometry mean std select fast_path history schema label assembly pipeline "
        "array_columns finished"
    )


def test_harden_repeated_returns_the_run_and_writes_nothing(original, directory):
    before = read_files(directory)
    again = cm.harden("cnn", original.data, THREAT, out=directory, **OPTIONS)
    assert has_same_weights(again.model, original.model) and again.history == original.history
    assert read_files(directory) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"epochs": 3}, "epochs 2, not 3"),
        ({"seed": 4}, "seed 3, not 4"),
        ({"method": cm.methods.NFgsm(noise=1)}, "method"),
        ({"threat": "linf:8/255"}, "threat"),
        ({"data": generate_blobs(150, seed=1)}, "different data"),
        ({"model_options": {"width": 5}}, "different model"),
    ],
)
def test_harden_never_overwrites_another_run(original, directory, change, cause):
    before = read_files(directory)
    call = {"model": "cnn", "data": original.data, "threat": THREAT} | OPTIONS | change
    with pytest.raises(cm.CasemateError, match=f"holds another run .{cause}"):
        cm.harden(out=directory, **call)
    assert read_files(directory) == before


def test_harden_treats_other_weights_or_lambdas_as_another_run(tmp_path):
    def run_harden(seed=0, rate=0.1):
        options = {"epochs": 3, "optimiser": lambda p: torch.optim.SGD(p, lr=rate)}
        return cm.harden(
            build_small_net(seed), generate_blobs(90), "linf:0.01", out=tmp_path, **options
        )

    assert has_same_weights(run_harden().model, run_harden().model)
    with pytest.raises(cm.CasemateError, match="starting weights"):
        run_harden(seed=1)
    with pytest.raises(cm.CasemateError, match="optimiser"):
        run_harden(rate=0.2)


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", "run.json"])
def test_harden_leaves_foreign_files_unchanged(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(cm.CasemateError):
            cm.harden("cnn", generate_blobs(), "linf:0.1", out=out)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_harden_rejects_a_locked_directory(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(cm.CasemateError, match="Another process"):
        cm.harden("cnn", generate_blobs(), "linf:0.1", out=tmp_path)


def test_load_requires_and_copies_a_custom_model(tmp_path):
    run = cm.harden(build_small_net(), generate_blobs(), "linf:0.03", epochs=2, out=tmp_path)
    with pytest.raises(cm.CasemateError, match=r"model=Net\(\)"):
        cm.load(tmp_path)
    blank = build_small_net(seed=1)
    assert has_same_weights(cm.load(tmp_path, blank), run.model)
    assert has_same_weights(blank, build_small_net(seed=1))
    with pytest.raises(cm.CasemateError, match="do not fit"):
        cm.load(tmp_path, build_small_net(classes=4))
    with pytest.raises(cm.CasemateError, match="held in memory"):
        cm.open_run(tmp_path, blank).read_splits()


def test_load_imports_nothing_that_the_run_names(directory):
    (directory / "planted.py").write_text("raise AssertionError('imported')")
    record = json.loads((directory / "run.json").read_text())["architecture"]
    edit_record(directory, architecture=record | {"name": f"{directory}/planted.py:Net"})
    with pytest.raises(cm.CasemateError, match="never imports"):
        cm.load(directory)
    assert "planted" not in sys.modules


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "run.json").unlink(), "is not a run"),
        (lambda f: (f / "run.json").write_text('{"format": 1, "rec'), "run.json is damaged"),
        (lambda f: (f / "run.json").write_text("[]"), "run.json is damaged"),
        (lambda f: edit_record(f, history=3), "run.json is damaged"),
        (
            lambda f: edit_record(f, input_shape=[1, "6"]),
            r"run.input_shape\[1\] must be a 64-bit integer",
        ),
        (lambda f: edit_record(f, threat=[{"id": "os.system"}]), "run.json is damaged"),
        (lambda f: edit_record(f, format=2), "newer Casemate"),
        (lambda f: edit_record(f, finished=False), "has not finished"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is damaged"),
        (lambda f: torch.save({}, f / "model.safetensors"), "model.safetensors is damaged"),
    ],
)
def test_load_explains_a_damaged_run(directory, damage, message):
    damage(directory)
    with pytest.raises(cm.CasemateError, match=message):
        cm.load(directory)


@pytest.mark.filterwarnings("ignore:The model has not learned")
def test_harden_keeps_the_fingerprints_of_earlier_runs(original, tmp_path):
    other, weights = generate_blobs(90, seed=1), original.folder / "model.safetensors"
    cm.harden(cm.load(original.folder), other, "linf:0.01", epochs=1, out=tmp_path)
    by_file = cm.harden("cnn", other, "linf:0.01", weights=weights, **OPTIONS)
    for run in (cm.open_run(tmp_path, original.model), by_file):
        assert torch.isin(original.trained_on, run.trained_on).all()


def test_harden_rejects_too_few_detector_examples_before_training(tmp_path):
    with pytest.raises(cm.CasemateError, match="too few to calibrate"):
        cm.harden("cnn", generate_blobs(90), "linf:0.01", detect=["confidence"], out=tmp_path)
    assert not read_files(tmp_path)


def test_harden_resizes_image_files(tmp_path):
    for number in range(20):
        (tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        image = Image.new("L", (20 + number, 30), 10 * number)
        image.save(tmp_path / f"class{number % 2}" / f"{number}.png")
    run = cm.harden("mlp", tmp_path, "linf:0.01", size=(6, 8), crop=0.5, epochs=1)
    assert run.input_shape == (1, 6, 8) and run.geometry.crop == 0.5
    with pytest.raises(cm.CasemateError, match="for image"):
        cm.harden("mlp", generate_blobs(), "linf:0.01", size=8)


def test_read_splits_recognises_data_in_other_units(tmp_path):
    x, y = generate_blobs(90)
    np.savez(tmp_path / "data.npz", x=(255 * x).byte(), y=y)
    threat = cm.Linf(0.02, bounds=(-1, 1))
    cm.harden("mlp", tmp_path / "data.npz", threat, epochs=1, out=tmp_path / "run")
    assert len(cm.open_run(tmp_path / "run").read_splits().test) == 18
