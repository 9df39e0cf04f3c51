"""Unlabelled data on two real processes."""

import torch
from support.training import CPU, THREAT, generate_blobs
from torch import nn

import casemate as cm
from casemate.data.examples import InMemory, Splits
from casemate.methods import CoralMmd, Rocl, Rotation, Rst
from casemate.runtime.randomness import fork_global_rng

X, Y = generate_blobs(91)
# The size is even, because the ranks' mean losses are weighted equally.
SPLITS = Splits(*[InMemory(X[:30], Y[:30])] * 3)


class LabelCheckAddon(cm.methods.Addon):
    def after_epoch(self, session, metrics):
        assert torch.equal(session.state["teacher.labels"], Y[30:])


def train_model(**options):
    with fork_global_rng(0, CPU):
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 8), nn.Tanh(), nn.Linear(8, 3))
    options = {"epochs": 3, "batch_size": 30, "optimiser": "sgd", "bf16": False} | options
    return cm.harden(model, SPLITS, THREAT, **options).model.state_dict()


def train_batch_coupled_models():
    """Train with deterministic methods whose losses couple the examples of a batch."""
    return [train_model(method="atda"), train_model(method="fgsm-at", addons=[CoralMmd(coral=1e4)])]


def train_with_unlabelled_data():
    options = {"unlabeled": X[30:], "optimiser": "adamw", "learning_rate": 0.05}
    return [
        train_model(method=Rst(steps=1, teacher_epochs=12), addons=[LabelCheckAddon], **options),
        train_model(method=Rocl(steps=1), addons=[Rotation(steps=1)], **options),
    ]


def test_unlabelled_training_gives_all_ranks_the_same_labels_and_weights(process_pair):
    first, second = process_pair.run(train_with_unlabelled_data)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_batch_coupled_losses_match_single_process_weights(process_pair):
    first, second = process_pair.run(train_batch_coupled_models)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, train_batch_coupled_models(), rtol=0, atol=1e-5)
