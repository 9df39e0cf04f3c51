"""Tiny images, clips, sentences and tables, with easily separable classes."""

import gzip
import math

import numpy as np
import pandas as pd
import torch
from PIL import Image
from support.audio import write_clip
from torch import nn

from casemate.data.audio.waveforms import to_16_bits

CLASSES = ("bird", "cat", "dog", "fox")
COLOUR_SHAPE, GREY_SHAPE = (3, 8, 8), (1, 28, 28)
SAMPLE_RATE = 16_000
SYNONYMS = {"bad": "poor", "good": "fine", "film": "movie"}
# Two detectors need 39 held-out examples to set their thresholds.
SPLIT_SIZES = {"train": 32, "val": 40, "test": 10}


class Net(nn.Sequential):
    def __init__(self, width=32):
        first, second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, stride=2, padding=1)
        head = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 4)
        super().__init__(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), *head)


def train_net():
    net, (x, y) = Net(), generate_images(32)
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimiser.step()
    return net.eval()


def generate_images(count, shape=COLOUR_SHAPE, classes=4):
    """Generate images from a fixed pattern per class plus random noise."""
    patterns = torch.rand(classes, *shape, generator=torch.Generator().manual_seed(0))
    y = torch.arange(count) % classes
    return 0.8 * patterns[y] + 0.2 * torch.rand(count, *shape), y


def generate_uint8_images(count, shape):
    """Generate uint8 images in ten classes, channels last as in the public data sets."""
    x, y = generate_images(count, shape, 10)
    return (255 * x).byte().movedim(1, -1).squeeze(-1).numpy(), y.byte().numpy()


def write_image(path, x=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    x = generate_images(1)[0][0] if x is None else x
    Image.fromarray((255 * x).byte().movedim(0, -1).numpy()).save(path)


def write_images(directory, count=32, *, labelled=True):
    for index, (x, y) in enumerate(zip(*generate_images(count), strict=True)):
        write_image(directory / (CLASSES[y] if labelled else "") / f"{index}.png", x)


def write_split_images(directory):
    for split, count in SPLIT_SIZES.items():
        write_images(directory / split, count)


def write_split_arrays(path):
    arrays = {}
    for split, count in SPLIT_SIZES.items():
        arrays[f"x_{split}"], arrays[f"y_{split}"] = generate_uint8_images(count, GREY_SHAPE)
    np.savez(path, **arrays, classes=list("abcdefghij"))


def write_arrays(path, count, shape):
    x, y = generate_uint8_images(count, shape)
    np.savez(path, x=x, y=y)


def write_idx(directory):
    directory.mkdir()
    for split, count in {"train": 80, "t10k": 10}.items():
        for role, array in zip(
            ("images", "labels"), generate_uint8_images(count, GREY_SHAPE), strict=True
        ):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">i4").tobytes()
            file = directory / f"{split}-{role}-idx{array.ndim}-ubyte.gz"
            file.write_bytes(gzip.compress(header + array.tobytes()))


def write_tone(path, pitch, samples=1600):
    tone = torch.sin(2 * math.pi * pitch / SAMPLE_RATE * torch.arange(samples))
    write_clip(path, to_16_bits(0.3 * tone + 0.02 * torch.randn(samples)))


def write_digits(directory):
    for split, count in {"train": 10, "val": 10, "test": 1}.items():
        for digit in range(2):
            for index in range(count):
                write_tone(directory / split / str(digit) / f"{index}.wav", 400 + 900 * digit)


def write_sentences(directory):
    write_tone(directory / "one.wav", 400, 8000)
    (directory / "transcripts.tsv").write_text("file\ttext\none.wav\tshut the door\n")


def generate_reviews(count):
    texts = [f"a {('bad', 'good')[n % 2]} film, {n}" for n in range(count)]
    return texts, torch.arange(count) % 2


def write_reviews(path):
    texts, labels = generate_reviews(30)
    pd.DataFrame({"sentence": texts, "label": labels.tolist()}).to_csv(path, sep="\t", index=False)


def write_apps(path):
    is_malicious = np.arange(40) % 2
    features = torch.rand(40, 12).numpy() < 0.25 + 0.5 * is_malicious[:, None]
    frame = pd.DataFrame(features.astype(int)).add_prefix("permission_")
    frame.assign(**{"class": np.where(is_malicious, "malware", "benign")}).to_csv(path, index=False)


def generate_loans(count=40):
    default = np.arange(count) % 2
    income = 60 - 30 * default + 5 * torch.randn(count).numpy()
    age, job = torch.randint(20, 70, [count]).numpy(), np.resize(["cook", "pilot", "vet"], count)
    return pd.DataFrame({"age": age, "income": income, "job": job, "default": default})
