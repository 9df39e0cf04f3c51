import gzip
import struct
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest
import torch

from casemate.data import npz, spool
from casemate.data.builtin_datasets import BUILT_IN_FILE, needs_download
from casemate.data.image.geometry import ImageGeometry
from casemate.data.reading import DEFAULT_DATA, read_examples, read_splits
from casemate.errors import CasemateError

X = np.random.default_rng(0).integers(0, 256, (20, 3, 5, 6), dtype=np.uint8)
Y = np.arange(20) % 2
FLOATS = torch.tensor(X) / 255


def load_all_inputs(examples):
    return examples.load_inputs(torch.arange(len(examples)))


def save_npz(directory, **arrays):
    np.savez(directory / "data.npz", **arrays)
    return directory / "data.npz"


def encode_idx(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (X, FLOATS),
        (X.transpose(0, 2, 3, 1), FLOATS),
        (np.asfortranarray(X), FLOATS),
        (X[:, 0], FLOATS[:, :1]),
        (FLOATS.numpy().astype(">f4"), FLOATS),
        (FLOATS.flatten(1).numpy(), FLOATS.flatten(1)),
    ],
)
def test_read_npz_accepts_every_image_layout(tmp_path, stored, expected):
    assert torch.equal(load_all_inputs(read_examples(save_npz(tmp_path, x=stored, y=Y))), expected)


@pytest.mark.parametrize(
    "keys", ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels"]
)
def test_read_npz_reads_named_splits(tmp_path, keys):
    path = save_npz(
        tmp_path, **dict(zip(keys.split(), [X[:16], Y[:16], X[16:], Y[16:]], strict=True))
    )
    splits = read_splits(path)
    assert torch.equal(load_all_inputs(splits.test), FLOATS[16:])
    assert len(splits.train) + len(splits.validation) == 16


def test_read_npz_remaps_labels_to_the_requested_classes(tmp_path):
    path = save_npz(tmp_path, x=X, y=Y, classes=["dog", "cat"])
    assert read_examples(path).classes == ("dog", "cat")
    assert read_examples(path, classes=["ant", "cat", "dog"]).targets[:2].tolist() == [2, 1]
    assert read_examples(path, classes=["LABEL_0", "LABEL_1"]).targets[:2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((3, 10**5, 10**5), "pixels"),
        ((3, 0, 8), "height"),
        ((3, 8, 8, 0), "crop"),
        ((3, 8, 8, 1, "x"), "interpolation"),
    ],
)
def test_image_geometry_rejects_invalid_fields(fields, message):
    with pytest.raises(CasemateError, match=message):
        ImageGeometry(*fields)


def test_read_npz_resizes_images_to_a_forced_geometry(tmp_path):
    examples = read_examples(save_npz(tmp_path, x=X[:, 0], y=Y), geometry=ImageGeometry(3, 5, 6))
    assert torch.equal(load_all_inputs(examples), FLOATS[:, :1].expand(-1, 3, -1, -1))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "Object arrays"),
        ({"x": X, "answers": Y}, "answers"),
        ({"x": X, "y": Y[:3]}, "20 inputs and 3 labels"),
        ({"x": X[..., :3], "y": Y}, "first or last"),
        ({"x": X, "y": Y + 1, "classes": ["a", "b"]}, "label 2"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
    ],
)
def test_read_npz_rejects_invalid_arrays(tmp_path, arrays, message):
    with pytest.raises(CasemateError, match=message):
        read_examples(save_npz(tmp_path, **arrays))


def test_read_examples_reads_files_above_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "IN_MEMORY_BYTES", 500)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 500)
    (tmp_path / "images-idx3-ubyte").write_bytes(encode_idx(X[:, 0]))
    (tmp_path / "labels-idx1-ubyte").write_bytes(encode_idx(Y))
    for path in (tmp_path, save_npz(tmp_path, x=X[:, 0], y=Y)):
        assert torch.equal(load_all_inputs(read_examples(path)), FLOATS[:, :1])


@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)]
)
def test_read_idx_accepts_a_directory_or_a_file(tmp_path, suffix, compress):
    for prefix, indices in {"train": slice(16), "t10k": slice(16, 20)}.items():
        (tmp_path / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(
            compress(encode_idx(X[indices, 0]))
        )
        (tmp_path / f"{prefix}-labels.idx1-ubyte{suffix}").write_bytes(
            compress(encode_idx(Y[indices]))
        )
    assert torch.equal(load_all_inputs(read_splits(tmp_path).test), FLOATS[16:, :1])
    examples = read_examples(tmp_path / f"train-images-idx3-ubyte{suffix}")
    assert examples.targets.tolist() == Y[:16].tolist()


@pytest.mark.parametrize(
    "content", [b"", b"<html>", encode_idx(X[:, 0])[:-1], gzip.compress(encode_idx(X[:, 0]))[:-20]]
)
@pytest.mark.parametrize("name", ["images-idx3-ubyte", "data.npz"])
def test_read_examples_names_a_damaged_array_file(tmp_path, name, content):
    (tmp_path / "labels-idx1-ubyte").write_bytes(encode_idx(Y))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CasemateError, match=name):
        read_examples(tmp_path / name)


def test_default_dataset_is_small_balanced_and_credited():
    splits = read_splits(DEFAULT_DATA)
    assert BUILT_IN_FILE.stat().st_size < 6_000_000
    assert "Zalando" in BUILT_IN_FILE.with_name("LICENSE").read_text()
    assert splits.test.targets.bincount().tolist() == [100] * 10
    assert splits.validation.targets.bincount().tolist() == [100] * 10
    assert len(splits.train.targets.bincount().unique()) == 1
    assert (splits.train.geometry, splits.train.classes[9]) == (
        ImageGeometry(1, 28, 28),
        "Ankle boot",
    )


def test_read_named_dataset_caches_torchvision_data_in_the_user_cache(tmp_path, monkeypatch):
    def load_cifar(root, download, train):
        assert download and root == str(tmp_path / "casemate" / "cifar10")
        indices = slice(16) if train else slice(16, 20)
        data = X[indices].transpose(0, 2, 3, 1)
        return SimpleNamespace(data=data, targets=Y[indices].tolist(), classes=["cat", "dog"])

    def raise_offline(*args, **options):
        raise URLError("no network")

    datasets = SimpleNamespace(CIFAR10=load_cifar, SVHN=raise_offline)
    monkeypatch.setattr(
        "casemate.data.builtin_datasets.import_extra", lambda module, extra: datasets
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "casemate" / "cifar10").mkdir(parents=True)
    locations = ("svhn", "CIFAR-10", DEFAULT_DATA, str(tmp_path))
    assert list(map(needs_download, locations)) == [True, False, False, False]
    test = read_examples("CIFAR-10")
    assert torch.equal(load_all_inputs(test), FLOATS[16:]) and test.classes == ("cat", "dog")
    with pytest.raises(CasemateError, match="cannot be downloaded"):
        read_examples("svhn")


@pytest.mark.parametrize("location", ["nowhere", ""])
def test_read_examples_lists_dataset_names_for_an_unknown_location(location):
    with pytest.raises(CasemateError, match="cifar10"):
        read_examples(location)
