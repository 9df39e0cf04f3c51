"""The files and variables that the documentation's code blocks assume to exist."""

import inspect
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from docs.pages import ROOT
from docs.synthetic_data import (
    COLOUR_SHAPE,
    GREY_SHAPE,
    generate_images,
    train_net,
    write_arrays,
    write_images,
)
from torch.utils.data import DataLoader, TensorDataset

import casemate as cm
from docs import fake_downloads, synthetic_data

THREAT = cm.Linf(8 / 255)


def write_run(directory):
    create_referenced_files("photos/")
    cm.harden("cnn", "photos/", THREAT, out=directory)


def write_external_data(directory):
    (directory / "models").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("zoo.py"), directory / "models")
    for name, shape in {"mnist": GREY_SHAPE, "cifar10": COLOUR_SHAPE}.items():
        write_arrays(directory / f"{name}_train.npz", 260, shape)
        write_arrays(directory / f"{name}_test.npz", 20, shape)
    for index in range(2):
        synthetic_data.write_image(directory / "imagenet" / f"{index}.jpg")
    (directory / "imagenet" / "labels.tsv").write_text("file\tlabel\n0.jpg\t0\n1.jpg\t1\n")


FILE_WRITERS = {
    **dict.fromkeys(("photos/", "imagenet/"), synthetic_data.write_split_images),
    "train/": write_images,
    **dict.fromkeys(("test/", "new/"), partial(write_images, count=8)),
    "more-photos/": partial(write_images, count=8, labelled=False),
    **dict.fromkeys(("new.jpg", "photo.jpg"), synthetic_data.write_image),
    "batch.npz": partial(write_arrays, count=2, shape=COLOUR_SHAPE),
    "net.py": lambda path: path.write_text(
        f"from torch import nn\n{inspect.getsource(synthetic_data.Net)}"
    ),
    "net.pt": lambda path: torch.save(train_net().state_dict(), path),
    **dict.fromkeys(("runs/a", "runs/b"), write_run),
    "mine.yaml": lambda path: path.write_text("method: pgd-at\n"),
    "recipes/": partial(shutil.copytree, ROOT / "recipes"),
    **dict.fromkeys(("digits/", "fsdd/"), synthetic_data.write_digits),
    "sentences": synthetic_data.write_sentences,
    **dict.fromkeys(("sst2_train.tsv", "sst2_dev.tsv"), synthetic_data.write_reviews),
    **dict.fromkeys(("apps.csv", "apps.csv.gz", "drebin215.csv.gz"), synthetic_data.write_apps),
    "loans.parquet": lambda path: synthetic_data.generate_loans().to_parquet(path),
    "DATA": write_external_data,
    "fashion/": synthetic_data.write_idx,
    "cifar10_train.npz": partial(write_arrays, count=60, shape=COLOUR_SHAPE),
    "cifar10_test.npz": partial(write_arrays, count=10, shape=COLOUR_SHAPE),
    "facebook/wav2vec2-base-960h": fake_downloads.write_recogniser,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        fake_downloads.write_text_classifier
    ),
    "google/ddpm-cifar10-32": fake_downloads.write_diffusion_model,
}


def create_referenced_files(code):
    """Create each file of `FILE_WRITERS` that `code` reads and that does not exist yet."""
    for name, write in FILE_WRITERS.items():
        match = re.search(rf"(?P<written>--out |out=\")?(?<![\w/-]){re.escape(name)}(?!\.)", code)
        if match and not match["written"] and not Path(name).exists():
            write(Path(name))


def fit_sklearn_pipeline(variables):
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    columns = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    return make_pipeline(columns, LogisticRegression()).fit(variables["frame"], variables["y"])


def build_data_factories(x, y, count):
    """Return factories for an inputs variable named `x` and a labels variable named `y`."""
    return {x: lambda _: generate_images(count)[0], y: lambda _: generate_images(count)[1]}


VARIABLE_FACTORIES = {
    "cm": lambda _: cm,
    "torch": lambda _: torch,
    "Net": lambda _: synthetic_data.Net,
    "threat": lambda _: THREAT,
    "names": lambda _: synthetic_data.CLASSES,
    **dict.fromkeys(("model", "other", "twin"), lambda _: train_net()),
    **build_data_factories("x", "y", 16),
    **build_data_factories("x_train", "y_train", 64),
    **build_data_factories("x_test", "y_test", 8),
    **build_data_factories("x_unseen", "y_unseen", 48),
    **dict.fromkeys(("more_x", "x_clean", "x_batch"), lambda _: generate_images(16)[0]),
    **dict.fromkeys(("data", "train"), lambda _: generate_images(64)),
    "test": lambda _: generate_images(8),
    "loader": lambda _: DataLoader(TensorDataset(*generate_images(16)), 8),
    "optimiser": lambda variables: torch.optim.SGD(variables["model"].parameters(), 0.01),
    "run": lambda variables: cm.harden(variables["model"], variables["data"], THREAT),
    "earlier": lambda variables: cm.audit(
        variables["other"], (variables["x"], variables["y"]), THREAT
    ),
    "pipeline": lambda variables: cm.Pipeline(variables["model"], "bit-depth"),
    "my_score": lambda _: lambda x: x.flatten(1).std(1),
    "vgg": lambda _: SimpleNamespace(features=torch.nn.Sequential(*train_net())[:4]),
    **dict.fromkeys(("correct", "survived"), lambda variables: variables["y"] > 0),
    "texts": lambda _: synthetic_data.generate_reviews(4)[0],
    "labels": lambda _: synthetic_data.generate_reviews(4)[1],
    "frame": lambda _: synthetic_data.generate_loans().drop(columns="default"),
    "fitted_sklearn_pipeline": fit_sklearn_pipeline,
}
# Factories for variables that have a different meaning on one page.
PAGE_OVERRIDES = {
    "audio-defences.md": {"model": lambda _: cm.harden("keyword", "digits/", "snr:30").model},
    "text.md": {"model": lambda _: cm.load("runs/sst2_train")},
    "detectors.md": {"data": lambda _: generate_images(260)},
    "auditing-detectors.md": {"train": lambda _: generate_images(520)},
    "tables.md": {"y": lambda _: synthetic_data.generate_loans()["default"]},
}


class PageGlobals(dict):
    """A page's globals. A missing variable is created by its factory on first access."""

    def __init__(self, page):
        super().__init__(__name__="__main__")
        self.factories = VARIABLE_FACTORIES | PAGE_OVERRIDES.get(page.name, {})

    def __missing__(self, name):
        return self.setdefault(name, self.factories[name](self))
