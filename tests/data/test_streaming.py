import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.training import build_small_net, generate_blobs, has_same_weights
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import casemate as cm
from casemate.data import spool
from casemate.data.reading import MAX_TEXT_LENGTH, read_examples
from casemate.data.standardisation import convert_to_input_units
from casemate.runtime import workers
from casemate.runtime.workers import PREFETCH_FACTOR, prefetch_map

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked, on Linux")

X, Y = generate_blobs(60)


class BlobStream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.fixture
def new_children():
    """Other tests keep processes of their own alive."""
    before = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - before


@pytest.fixture
def image_directory(tmp_path):
    for index, (x, y) in enumerate(zip(X, Y, strict=True)):
        path = tmp_path / "images" / f"class{y}" / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((255 * x[0]).byte().numpy()).save(path)
    return tmp_path / "images"


@pytest.fixture(params=["image_directory", "iterable", "dataset"])
def source(request, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 100)
    others = {"iterable": BlobStream(), "dataset": TensorDataset(X, Y)}
    return others.get(request.param) or request.getfixturevalue("image_directory")


def test_prefetch_map_returns_ordered_results_from_other_processes():
    results = list(prefetch_map(lambda task: (task, os.getpid()), range(20), 2))
    assert [task for task, _ in results] == list(range(20))
    assert os.getpid() not in {process for _, process in results}


def test_prefetch_map_bounds_its_queue_and_stops_workers_on_close(tmp_path, new_children):
    results = prefetch_map(lambda task: (tmp_path / str(task)).touch(), range(100), 2)
    next(results)
    results.close()
    assert len(list(tmp_path.iterdir())) <= 2 * PREFETCH_FACTOR + 1
    assert not new_children()


def test_prefetch_map_raises_if_a_worker_dies():
    with pytest.raises(cm.CasemateError, match="has died"):
        list(prefetch_map(lambda _: os._exit(1), range(3), 1))


def test_prefetch_map_workers_exit_when_the_parent_is_killed():
    script = (
        "import os, time; from casemate.runtime.workers import prefetch_map\n"
        "results = prefetch_map(lambda _: os.getpid(), range(99), 2)\n"
        "print(next(results), flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        # The pipe ends only once every worker has closed its copy.
        assert parent.communicate(timeout=30)[0] == b""


def test_stream_batches_matches_take(source):
    converted = convert_to_input_units(read_examples(source), (-1.0, 1.0), None)[0]
    examples = converted.subset(torch.arange(59, 9, -1))
    index_batches = torch.randperm(50).split(7)
    assert examples.max_workers is not None
    for indices, batch in zip(
        index_batches, examples.stream_batches(index_batches, 2), strict=True
    ):
        torch.testing.assert_close(vars(batch), vars(examples.take(indices)), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:The model has not learned")
def test_harden_gives_the_same_weights_and_fingerprints_with_workers(
    source, monkeypatch, new_children
):
    options = {"method": "fast", "epochs": 2, "device": "cpu"}
    cached = cm.harden(build_small_net(), source, "linf:0.05", **options)
    monkeypatch.setattr(workers, "MIN_PARALLEL_TASKS", 1)
    streamed = cm.harden(build_small_net(), source, "linf:0.05", workers=2, **options)
    assert has_same_weights(cached.model, streamed.model)
    assert torch.equal(cached.trained_on, streamed.trained_on)
    assert not new_children()


def test_stream_batches_names_a_file_that_fails_in_a_worker(image_directory):
    examples = read_examples(image_directory)
    Path(examples.describe_example(3)).write_bytes(b"not an image")
    with pytest.raises(cm.CasemateError, match=r"^\S+09\.png cannot be read"):
        list(examples.stream_batches([torch.arange(6)], 1))


def test_read_dataset_uses_workers_only_if_the_loader_does(monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 100)
    dataset = TensorDataset(X, Y)
    assert read_examples(dataset).max_workers == 0
    loader = DataLoader(dataset, 8, num_workers=1, multiprocessing_context="fork")
    assert read_examples(loader).max_workers == 1
    assert read_examples((X, Y)).max_workers is None


@pytest.mark.parametrize("length", [MAX_TEXT_LENGTH + 1, 50 * MAX_TEXT_LENGTH])
@pytest.mark.parametrize("file_format", ["list", "tsv", "jsonl"])
def test_read_examples_rejects_a_text_above_the_length_limit(tmp_path, file_format, length):
    texts, labels = ["a good film", ("so long " * length)[:length] + "x"], ["yes", "no"]
    data, path = (texts, np.arange(2)), tmp_path / f"texts.{file_format}"
    if file_format != "list":
        line = "{}\t{}\n" if file_format == "tsv" else '{{"text": "{}", "label": "{}"}}\n'
        header = "text\tlabel\n" * (file_format == "tsv")
        path.write_text(header + "".join(map(line.format, texts, labels)))
        data = path
    with pytest.raises(cm.CasemateError, match="limit"):
        read_examples(data)
