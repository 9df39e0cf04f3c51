"""Small tasks and sessions for testing the engine, the methods and `harden`."""

import torch
from torch import nn

from casemate.data.examples import InMemory
from casemate.engine import Recipe, Session
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import Linf

CPU = torch.device("cpu")
THREAT = Linf(0.05)


def generate_blobs(count=200, shape=(1, 6, 6), classes=3, seed=0):
    """Generate linearly separable clusters that are far from the input bounds."""
    with fork_global_rng(seed, CPU):
        centres = 0.3 + 0.4 * torch.rand(classes, *shape)
        y = torch.arange(count) % classes
        return centres[y] + 0.1 * (torch.rand(count, *shape) - 0.5), y


def build_small_net(seed=0, classes=3):
    """Build a CNN with batch norm and dropout, to exercise buffers and the global generator."""
    with fork_global_rng(seed, CPU):
        return nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Conv2d(4, 4, 3, stride=2, padding=1),
            nn.Flatten(),
            nn.Dropout(0.1),
            nn.Linear(36, classes),
        )


def build_linear_net(seed=0, classes=3):
    with fork_global_rng(seed, CPU):
        return nn.Sequential(nn.Flatten(), nn.Linear(36, classes))


def build_session(model, x, y, method, threat=THREAT, lengths=None, **options):
    """Return a session that trains and validates on `x` and `y`, and a batch of all examples."""
    examples = InMemory(x, y, lengths=lengths)
    batch = examples.take(torch.arange(len(y)))
    recipe = Recipe(method=method, **({"epochs": 1, "batch_size": 32} | options))
    session = Session(Classifier(model, batch), examples, examples, threat, recipe)
    session.attack_model  # noqa: B018  Run its trial pass before a test adds hooks.
    return session, batch


def has_same_weights(first, second):
    a, b = first.state_dict(), second.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
