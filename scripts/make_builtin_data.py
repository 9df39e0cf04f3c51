"""Make the built-in data set from the four Fashion-MNIST files (Debian: dataset-fashion-mnist)."""

import argparse
import io
import zipfile
from pathlib import Path

import numpy as np

from casemate.data.builtin_datasets import BUILT_IN_FILE
from casemate.data.image.idx import load_idx

MAX_BYTES = 6_000_000
TEST_PER_CLASS = 100
STEP = 10
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def read_balanced_subset(
    directory: Path, prefix: str, per_class: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `per_class` images and labels of each class, in their official order."""
    x = load_idx(directory / f"{prefix}-images-idx3-ubyte.gz")
    y = load_idx(directory / f"{prefix}-labels-idx1-ubyte.gz")
    indices = np.sort(np.concatenate([np.flatnonzero(y == label)[:per_class] for label in set(y)]))
    return x[indices], y[indices]


def build_archive(directory: Path, per_class: int) -> bytes:
    arrays = {"classes": np.array(CLASSES)}
    arrays["x_train"], arrays["y_train"] = read_balanced_subset(directory, "train", per_class)
    arrays["x_test"], arrays["y_test"] = read_balanced_subset(directory, "t10k", TEST_PER_CLASS)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        for name, array in arrays.items():
            # LZMA fits a sixth more images than NumPy's own compression does.
            member = zipfile.ZipInfo(f"{name}.npy")
            member.compress_type = zipfile.ZIP_LZMA
            with file.open(member, "w") as stream:
                np.lib.format.write_array(stream, array)
    return content.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="the directory of the four IDX files")
    directory = parser.parse_args().data_directory
    trial_count = 1000
    bytes_per_image_set = len(build_archive(directory, trial_count)) / (
        trial_count + TEST_PER_CLASS
    )
    per_class = (int(MAX_BYTES / bytes_per_image_set) - TEST_PER_CLASS) // STEP * STEP + STEP
    while len(content := build_archive(directory, per_class)) >= MAX_BYTES:
        per_class -= STEP
    BUILT_IN_FILE.write_bytes(content)
    print(f"{per_class} training images of each class, {len(content):,} bytes")


if __name__ == "__main__":
    main()
