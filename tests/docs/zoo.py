"""`models/zoo.py` of the synthetic DATA directory. Each model is a nearest-mean classifier."""

from pathlib import Path

import torch
from torch import nn

from casemate.data.reading import read_examples

MODELS = {
    name: {"dataset": name.partition("_")[0], "norm": "linf", "eps": 0.14}
    for name in ("mnist_fgsm", "mnist_certified", "cifar10_resnet2b")
}


def load(name):
    examples = read_examples(Path(__file__).parents[1] / f"{MODELS[name]['dataset']}_train.npz")
    batch = examples.take(torch.arange(len(examples)))
    means = torch.stack([batch.x[batch.targets == y].mean(0).flatten() for y in range(10)])
    layer = nn.Linear(means.shape[1], len(means))
    layer.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    return nn.Sequential(nn.Flatten(), layer).eval()
