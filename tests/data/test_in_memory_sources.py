import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from casemate.data import spool
from casemate.data.image.geometry import ImageGeometry
from casemate.data.labels import as_labels, check_labels
from casemate.data.reading import read_examples
from casemate.errors import CasemateError

BYTES = torch.randint(256, (10, 3, 4, 5), generator=torch.Generator().manual_seed(0)).byte()
X, Y = BYTES / 255, torch.arange(10) % 3
PAIRS = TensorDataset(X, Y)
IMAGES = [Image.fromarray(x.permute(1, 2, 0).numpy()) for x in BYTES]


class PairStream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class NoisyDataset(TensorDataset):
    def __getitem__(self, index):
        return X[index] + torch.rand(1) + random.random() + np.random.rand(), Y[index]


def load_all_inputs(examples):
    return examples.load_inputs(torch.arange(len(examples)))


SOURCES = {
    "tensors": (X, Y),
    "bytes": (BYTES, Y),
    "arrays": [BYTES.numpy(), Y.numpy()],
    "lists": (list(X), Y.tolist()),
    "reversed array": (X.flip(0).numpy()[::-1], Y),
    "with gradient": (X.clone().requires_grad_(), Y),
    "images and labels": (IMAGES, Y),
    "dataset": PAIRS,
    "dicts": [{"image": x, "label": int(y), "id": 7} for x, y in zip(IMAGES, Y, strict=True)],
    "stream": PairStream(),
    "loader": DataLoader(PAIRS, 4, shuffle=True, drop_last=True),
    "weighted loader": DataLoader(PAIRS, 4, sampler=WeightedRandomSampler([1.0] * 10, 10)),
    "stream loader": DataLoader(PairStream(), 4),
    "unbatched loader": DataLoader(PAIRS, None),
    "ready batches": DataLoader([(X[:6], Y[:6]), (X[6:], Y[6:])], None),
}


@pytest.mark.parametrize("limit", [spool.IN_MEMORY_BYTES, 100], ids=["in memory", "too large"])
@pytest.mark.parametrize("source", SOURCES)
def test_read_examples_gives_the_same_examples_for_every_source(source, limit, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", limit)
    examples = read_examples(SOURCES[source])
    assert torch.equal(load_all_inputs(examples), X) and torch.equal(examples.targets, Y)
    assert not load_all_inputs(examples).requires_grad


def test_read_examples_does_not_copy_a_memory_map(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    cached = read_examples((mapped, Y)).cache_on_device(torch.device("cpu"))
    assert cached.stored.data_ptr() == mapped.ctypes.data


def test_read_examples_accepts_texts_with_named_labels():
    for data in [(["good", "bad"], ["yes", "no"]), [("good", "yes"), ("bad", "no")]]:
        examples = read_examples(data)
        assert (load_all_inputs(examples), examples.targets.tolist()) == (["good", "bad"], [1, 0])


@pytest.mark.parametrize(
    ("options", "indices"),
    [
        ({"sampler": SubsetRandomSampler([7, 2, 5])}, [2, 5, 7]),
        ({"sampler": [7, 2, 5]}, [7, 2, 5]),
        ({"batch_sampler": [[9, 1], [4]]}, [9, 1, 4]),
    ],
)
def test_read_dataset_respects_the_sampler_and_collate_fn(options, indices):
    def collate_halved(samples):
        x, y = default_collate(samples)
        return {"pixel_values": x / 2, "labels": y}

    examples = read_examples(DataLoader(PAIRS, collate_fn=collate_halved, **options))
    assert torch.equal(load_all_inputs(examples), X[indices] / 2)


@pytest.mark.parametrize("limit", [spool.IN_MEMORY_BYTES, 100], ids=["in memory", "too large"])
def test_read_dataset_is_deterministic_and_preserves_global_rng_states(limit, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", limit)
    loader = DataLoader(NoisyDataset(X, Y), 4, shuffle=True)

    def get_rng_states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]

    before = get_rng_states()
    assert torch.equal(
        load_all_inputs(read_examples(loader)), load_all_inputs(read_examples(loader))
    )
    assert get_rng_states() == before


def test_read_dataset_resizes_mixed_pil_images_to_the_preferred_size():
    samples = [(IMAGES[0], 0), (Image.new("L", (9, 9), 51), 1), (IMAGES[1], 0)]
    x = load_all_inputs(read_examples(samples, prefer=ImageGeometry(3, 4, 5)))
    assert torch.equal(x[0], X[0]) and (x[1] == 0.2).all()


def test_read_dataset_stops_an_infinite_stream_at_the_disk_limit(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(spool, "_get_disk_capacity", lambda: 10_000)
    with pytest.raises(CasemateError, match="TMPDIR"):
        read_examples(iter(lambda: (X[0], 0), None))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "give a pair"),
        (None, "give a pair"),
        ((X[:0], Y[:0]), "no examples"),
        ([], "no examples"),
        (TensorDataset(X), "no label"),
        ([{"photo": X[0], "kind": 1}], "'photo', 'kind'"),
        ([(X[0], 0), (X[0], 0), (X[0, 0], 1)], r"Example 2 .*\(4, 5\)"),
    ],
)
def test_read_examples_rejects_invalid_data(data, message):
    with pytest.raises(CasemateError, match=message):
        read_examples(data)


@pytest.mark.parametrize(
    "y", [Y.int(), Y[:, None], Y.bfloat16(), torch.eye(3)[Y], Y.tolist(), list(Y), Y.byte().numpy()]
)
def test_as_labels_accepts_every_label_format(y):
    labels = as_labels(y, 10)
    assert labels.dtype == torch.int64 and torch.equal(labels, Y)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0, 1, 2], "2 inputs and 3 labels"),
        ([0, 0.5], "example 1 is 0.5"),
        ([float("nan"), 1], "example 0 is nan"),
        ([0, float("inf")], "example 1 is inf"),
        ([[1, 0], [1, 1]], "row 1 is not one-hot"),
        ([0, None], "class numbers"),
    ],
)
def test_as_labels_rejects_invalid_labels(y, message):
    with pytest.raises(CasemateError, match=message):
        as_labels(y, 2)


@pytest.mark.parametrize(("y", "message"), [(Y - 1, "is -1.*0 to 2"), (Y + 1, "is 3.*subtract 1")])
def test_check_labels_rejects_labels_outside_the_class_range(y, message):
    check_labels(read_examples((X, Y)), 3)
    with pytest.raises(CasemateError, match=message):
        check_labels(read_examples((X, y)), 3)
