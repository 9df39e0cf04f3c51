"""Peak memory of an epoch on streamed data, as the data grows tenfold. It needs Linux.

`python -m benchmarks.memory` writes its own random images to a temporary directory.
"""

import argparse
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset

import casemate as cm
from benchmarks.common.markdown import print_headings, print_row

SIDE, CLASS_COUNT = 224, 10


class RandomImageStream(IterableDataset):
    def __init__(self, count: int) -> None:
        self.count = count

    def __iter__(self) -> Iterator[tuple[np.ndarray, int]]:
        random = np.random.default_rng(0)
        for index in range(self.count):
            yield random.integers(256, size=(3, SIDE, SIDE), dtype=np.uint8), index % CLASS_COUNT


def write_images(directory: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for index in range(count):
        (class_directory := directory / str(index % CLASS_COUNT)).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(256, size=(7, 7, 3), dtype=np.uint8))
        coarse.resize((SIDE, SIDE), Image.Resampling.NEAREST).save(class_directory / f"{index}.jpg")


def train_one_epoch(data: Path | RandomImageStream) -> None:
    warnings.simplefilter("ignore")  # There is nothing to learn from random images.
    options = {"method": "standard", "epochs": 1, "validation_size": 32, "optimiser": "sgd"}
    cm.harden("mlp", data, "linf:4/255", model_options={"depth": 0}, workers=1, **options)


def measure_process_memory(pid: int) -> int:
    """Return the bytes used by `pid` and its children, excluding the reclaimable page cache."""
    with suppress(OSError):
        sizes = Path(f"/proc/{pid}/smaps_rollup").read_text()
        kibibytes = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", sizes)))
        child_files = Path(f"/proc/{pid}/task").glob("*/children")
        return 1024 * kibibytes + sum(
            measure_process_memory(int(c)) for path in child_files for c in path.read_text().split()
        )
    return 0


def measure_peak_memory(data: Path | RandomImageStream) -> int:
    process, peak = get_context("spawn").Process(target=train_one_epoch, args=(data,)), 0
    process.start()
    while process.is_alive():
        peak = max(peak, measure_process_memory(process.pid))
        time.sleep(0.05)
    assert process.exitcode == 0
    return peak


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000, help="size of the smaller data set")
    base_count = parser.parse_args(arguments).images
    print_headings("Data", "Images", "Decoded, GB", "Peak memory, GB")
    for count in (base_count, 10 * base_count):
        with tempfile.TemporaryDirectory() as directory:
            write_images(Path(directory), count)
            for name, data in {
                "Folder": Path(directory),
                "Iterable": RandomImageStream(count),
            }.items():
                sizes = (
                    f"{size / 1e9:.2f}" for size in (count * 3 * SIDE**2, measure_peak_memory(data))
                )
                print_row(name, f"{count:,}", *sizes)


if __name__ == "__main__":
    main()
