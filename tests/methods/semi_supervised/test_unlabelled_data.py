"""Tests of the `unlabeled` argument of `harden`, and of how a run records it."""

import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from support.training import (
    THREAT,
    build_linear_net,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from support.training_jobs import InjectedInterruptError, InterruptAddon
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import casemate as cm
from casemate.cli import main
from casemate.data.examples import InMemory, Splits
from casemate.data.unlabelled_pool import read_unlabelled_pool
from casemate.methods import Atda, CoralMmd, Generated, PgdAt, Rocl, Rotation, Rst, Uat, Vat

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")

FLOATS, Y = generate_blobs(90)
BYTES = (255 * FLOATS).round().byte()
X, EXTRA, POOL_LABELS = BYTES / 255, BYTES[60:], Y[60:]
CLASSES = ("cat", "dog", "owl")
SPLITS = Splits(*(InMemory(X[rows], Y[rows], CLASSES) for rows in torch.arange(60).split(20)))
QUICK = {"method": Rst(steps=1), "epochs": 1}


def read_pool(source, labels=False):
    return read_unlabelled_pool(source, SPLITS, lambda examples: examples, 3, keep_labels=labels)[0]


def write_archive(directory, **arrays):
    np.savez(directory / "pool.npz", **arrays)
    return directory / "pool.npz"


def write_images(directory):
    for index, (image, label) in enumerate(zip(EXTRA, POOL_LABELS, strict=True)):
        (directory / CLASSES[label]).mkdir(exist_ok=True)
        Image.fromarray(image[0].numpy()).save(directory / CLASSES[label] / f"{index}.png")
    return directory


def write_idx_file(directory):
    path = directory / "train-images-idx3-ubyte.gz"
    path.write_bytes(gzip.compress(struct.pack(">4I", 0x803, 30, 6, 6) + EXTRA.numpy().tobytes()))
    return path


WITHOUT_LABELS = {
    "tensor": lambda _: X[60:],
    "array": lambda _: EXTRA.numpy(),
    "list": lambda _: list(EXTRA),
    "mappings": lambda _: [{"image": x} for x in EXTRA],
    "dataset": lambda _: TensorDataset(EXTRA),
    "loader": lambda _: DataLoader(BYTES, 7, sampler=SubsetRandomSampler(range(60, 90))),
    "archive": lambda directory: write_archive(directory, x=EXTRA[:, 0]),
    "archive with splits": lambda directory: write_archive(
        directory, x_train=EXTRA, x_test=255 - EXTRA
    ),
    "idx": write_idx_file,
}
WITH_LABELS = {
    "pair": lambda _: (EXTRA, POOL_LABELS),
    "labelled loader": lambda _: DataLoader(TensorDataset(EXTRA, POOL_LABELS), 7, shuffle=True),
    "labelled archive": lambda directory: str(write_archive(directory, x=EXTRA, y=POOL_LABELS)),
    "class folders": write_images,
}


@pytest.mark.parametrize("form", WITHOUT_LABELS | WITH_LABELS)
@pytest.mark.parametrize("labels", [False, True])
def test_read_unlabelled_pool_accepts_every_format_and_keeps_labels_on_request(
    form, labels, tmp_path
):
    pool = read_pool((WITHOUT_LABELS | WITH_LABELS)[form](tmp_path), labels)
    targets = POOL_LABELS if labels and form in WITH_LABELS else torch.full((30,), -1)
    actual, expected = (
        sorted(zip(item.compute_fingerprints().tolist(), item.targets.tolist(), strict=True))
        for item in (pool, InMemory(EXTRA, targets))
    )
    assert actual == expected


def test_read_unlabelled_pool_drops_validation_and_test_examples_with_a_warning():
    with pytest.warns(UserWarning, match="40 unlabelled examples are validation or test"):
        pool = read_pool(BYTES)
    assert torch.equal(pool.load_inputs(torch.arange(len(pool))), torch.cat([X[:20], X[60:]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "trades"}, "trades would ignore the unlabelled data.*rst.*rotation"),
        *(
            ({"method": method, "unlabeled": None}, f"{method} .*--unlabeled PATH")
            for method in ("rst", "uat", "pgd-unlabeled", "generated")
        ),
        ({"unlabeled": X[:0]}, "no examples"),
        ({"unlabeled": []}, "no examples"),
        ({"unlabeled": X[60:, :, :5]}, r"shape \(1, 5, 6\) but .* \(1, 6, 6\)"),
        ({"unlabeled": 3 * X[60:]}, "outside the bounds"),
        ({"unlabeled": X[60:] / 0 * 0}, "NaN"),
        ({"unlabeled": X[20:60]}, "Every unlabelled example is a validation or test"),
        ({"unlabeled": "absent"}, "no file or directory"),
        ({"unlabeled": 5}, "unlabeled is of type int"),
        ({"unlabeled": (EXTRA, POOL_LABELS + 1), "method": "generated"}, "labels run from 0 to 2"),
        ({"batch_size": 1}, "batch_size of at least 2"),
    ],
)
def test_harden_rejects_invalid_unlabelled_data(options, message):
    with pytest.raises(cm.CasemateError, match=message):
        cm.harden(build_linear_net(), SPLITS, THREAT, **(QUICK | {"unlabeled": EXTRA} | options))


def test_rst_ignores_pool_labels():
    sources = EXTRA, (EXTRA, POOL_LABELS + 7)
    runs = [cm.harden(build_small_net(), SPLITS, THREAT, unlabeled=s, **QUICK) for s in sources]
    assert has_same_weights(runs[0].model, runs[1].model)


def test_run_records_its_unlabelled_pool(tmp_path):
    cm.harden(build_linear_net(), SPLITS, THREAT, unlabeled=EXTRA, out=tmp_path, **QUICK)
    run = cm.open_run(tmp_path, build_linear_net())
    for data, leaks in (((X[60:], POOL_LABELS), True), (SPLITS.test, False)):
        report = cm.audit(run.model, data, THREAT, attack="fgsm", trained_on=run.trained_on)
        assert ("trained-on" in [finding.id for finding in report.findings]) == leaks
    with pytest.raises(cm.CasemateError, match="different unlabelled data"):
        cm.harden(build_linear_net(), SPLITS, THREAT, unlabeled=EXTRA[1:], out=tmp_path, **QUICK)


def test_rst_trains_its_teacher_under_a_time_budget():
    run = cm.harden(build_linear_net(), SPLITS, THREAT, method="rst", unlabeled=EXTRA, budget=0.2)
    assert 0 <= run.history.epochs[-1].metrics["teacher"] <= 1


@pytest.mark.parametrize(
    "method", [Rst(steps=1), Generated(steps=1), Uat(steps=1), Vat(), Atda(), Rocl(steps=1), None]
)
def test_semi_supervised_run_resumes_bit_identically(method, tmp_path, monkeypatch):
    addons = [InterruptAddon] if method else [InterruptAddon, Rotation(steps=1), CoralMmd(steps=1)]
    options = {"method": method or PgdAt(steps=1), "addons": addons, "augment": "flip"}
    options |= {"unlabeled": EXTRA, "epochs": 2, "batch_size": 8, "checkpoint_every": 0}

    def train_weights(directory, interrupted_at):
        monkeypatch.setattr(InterruptAddon, "interrupt_step", interrupted_at)
        cm.harden(build_small_net(), SPLITS, THREAT, out=tmp_path / directory, **options)
        return (tmp_path / directory / "last.safetensors").read_bytes()

    with pytest.raises(InjectedInterruptError):
        train_weights("broken", 2)
    # A run that began again, and did not resume, would stop at step 0.
    assert train_weights("broken", 0) == train_weights("unbroken", None)


def test_harden_command_accepts_an_unlabelled_path_and_trains_its_baseline(tmp_path):
    np.savez(tmp_path / "data.npz", x=BYTES[:60], y=Y[:60])
    paths = {"data": tmp_path / "data.npz", "unlabeled": write_archive(tmp_path, x=EXTRA)}
    options = "--model mlp --method rst --epochs 5 --audit.effort quick --audit.curve false"
    flags = [f"--{name}={path}" for name, path in (paths | {"out": tmp_path / "run"}).items()]
    assert main(["harden", *options.split(), *flags]) == 0
    assert len(cm.open_run(tmp_path / "run").fingerprints["unlabelled"]) == len(EXTRA)
    assert "unlabelled" not in cm.open_run(tmp_path / "run" / "standard").fingerprints
