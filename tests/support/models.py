"""Small models and data whose robustness is known."""

import copy
from functools import cache

import torch
from torch import nn

from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.data.reading import DEFAULT_DATA, read_splits
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import Randomness, fork_global_rng

CPU = torch.device("cpu")


def build_linear_task(shape=(1, 6, 6), classes=5, count=60, seed=0):
    """Return a linear model, inputs far from the bounds, and its predictions as labels."""
    with fork_global_rng(seed, CPU):
        x = 0.35 + 0.3 * torch.rand(count, *shape)
        layer = nn.Linear(x[0].numel(), classes)
        with torch.no_grad():
            layer.weight.normal_()
            layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer).eval()
    return model, x, model(x).argmax(1)


def compute_linear_distances(model, x, y, p):
    """Return the exact Lp distance to the nearest decision boundary, ignoring input bounds."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    dual = {1: torch.inf, 2: 2, torch.inf: 1}[p]
    gradient_norms = torch.linalg.vector_norm(weight[y][:, None] - weight[None], dual, dim=2)
    margins = logits.gather(1, y[:, None]) - logits
    return (margins / gradient_norms).scatter(1, y[:, None], torch.inf).amin(1)


def build_problem(model, x, y, threat, seed=0, goal=None):
    batch = Batch.of(x, y)
    classifier = Classifier(model, batch)
    return Problem(classifier, threat.around(batch), goal or Misclassify(y), Randomness(seed))


@cache
def _train_image_model():
    examples = read_splits(DEFAULT_DATA)
    train, test = examples.train.take(torch.arange(3000)), examples.test.take(torch.arange(60))
    with fork_global_rng(0, CPU), torch.enable_grad():
        model = nn.Sequential(
            nn.Conv2d(1, 8, 3, 2, 1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(8 * 7 * 7, 32),
            nn.ReLU(),
            nn.Linear(32, 10),
        )
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        for x, y in zip(
            _downsample_images(train.x).split(50), train.targets.split(50), strict=True
        ):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimiser.step()
    optimiser.zero_grad()
    return model.eval(), _downsample_images(test.x), test.targets


def _downsample_images(x):
    return (nn.functional.avg_pool2d(x, 2) * 255).round() / 255


def build_image_task():
    """Return a trained CNN with batch norm and dropout, and 60 8-bit test images of 14 × 14."""
    return copy.deepcopy(_train_image_model())


class WrappedNet(nn.Module):
    """Computes `after(inner(before(x)))`."""

    def __init__(self, inner, before=None, after=None):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, x):
        output = self.inner(self.before(x) if self.before else x)
        return self.after(output) if self.after else output


def get_finding_ids(report):
    return {finding.id for finding in report.findings}
