"""Named datasets: the built-in one, and those that torchvision downloads."""

import os
from pathlib import Path

import numpy as np

from casemate.data.arrays import as_targets, from_stored_array
from casemate.data.class_names import ClassNames
from casemate.data.image.geometry import SizePolicy
from casemate.data.npz import read_npz
from casemate.data.splitting import ExamplesBySplit
from casemate.errors import CasemateError, import_extra, summarise_error

DEFAULT_DATA = "fashion-mnist-small"
BUILT_IN_FILE = Path(__file__).parent / "builtin" / f"{DEFAULT_DATA}.npz"

TORCHVISION_DATASETS = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "svhn": "SVHN",
    "stl10": "STL10",
}
DATASET_NAMES = (DEFAULT_DATA, *TORCHVISION_DATASETS)


def find_dataset_name(text: str) -> str | None:
    """Return the dataset name that matches `text`, ignoring case, hyphens and underscores."""
    key = text.lower().replace("-", "").replace("_", "")
    return next((name for name in DATASET_NAMES if name.replace("-", "") == key), None)


def needs_download(location: str) -> bool:
    """Return whether `location` names a torchvision dataset that is not cached."""
    name = "" if Path(location).expanduser().exists() else find_dataset_name(location) or ""
    return name in TORCHVISION_DATASETS and not _get_cache_directory(name).exists()


def _get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "casemate" / name


def read_named_dataset(
    name: str, policy: SizePolicy, classes: ClassNames | None
) -> ExamplesBySplit:
    """Read the dataset `name`, downloading it if necessary."""
    if name == DEFAULT_DATA:
        return read_npz(BUILT_IN_FILE, policy, classes)
    datasets = import_extra("torchvision.datasets", "torchvision")
    factory = getattr(datasets, TORCHVISION_DATASETS[name])
    root, parts = _get_cache_directory(name), {}
    for split in ("train", "test"):
        options = {"split": split} if name in ("svhn", "stl10") else {"train": split == "train"}
        try:
            dataset = factory(str(root), download=True, **options)
        except (OSError, RuntimeError, EOFError) as error:
            problem = f"{name} cannot be downloaded to {root} ({summarise_error(error)})"
            raise CasemateError(f"{problem}; check the network, or give a local path.") from error
        x = np.asarray(dataset.data)
        y = dataset.labels if "split" in options else dataset.targets
        names = None if name == "mnist" else tuple(getattr(dataset, "classes", ())) or None
        parts[split] = from_stored_array(x, *as_targets(y, len(x), classes, names), policy)
    return parts
