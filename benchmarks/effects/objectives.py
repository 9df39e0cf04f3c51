"""Metrics for feature-space objectives and for training on universal perturbations."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

import casemate as cm
from benchmarks.effects import Effect, take_batch
from casemate.attacks import Misclassify, Universal
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.data.examples import Splits
from casemate.methods.shared.heads import extract_features
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import Randomness

THREAT = cm.Linf(0.1)
EXAMPLES = 500


def measure_universal_accuracy(model: nn.Module, splits: Splits) -> float:
    """Return the accuracy under a universal perturbation fitted on training images."""
    train, test = _take_batches(splits)
    classifier = Classifier(model, train)
    with classifier.freeze_module():
        problem = Problem(
            classifier, THREAT.around(train), Misclassify(train.targets), Randomness(0)
        )
        fitted = Universal().fit(problem)
    attacked = test.with_inputs(cm.attack(model, test.x, test.targets, THREAT, attack=fitted))
    return float((classifier.scores(attacked).argmax(1) == test.targets).float().mean())


def measure_neighbour_accuracy(model: nn.Module, splits: Splits) -> float:
    """Return the accuracy of a cosine nearest-neighbour classifier on attacked features."""
    train, test = _take_batches(splits)
    train_features, _, attacked = _extract_features(model, train, test)
    nearest = (normalize(attacked) @ normalize(train_features).T).argmax(1)
    return float((train.targets[nearest] == test.targets).float().mean())


def measure_class_distance_ratio(model: nn.Module, splits: Splits) -> float:
    """Return the ratio of within-class to between-class cosine distance of attacked features."""
    train, test = _take_batches(splits)
    train_features, _, attacked = _extract_features(model, train, test)
    distances = 1 - normalize(attacked) @ normalize(train_features).T
    is_same_class = test.targets[:, None] == train.targets
    return float(distances[is_same_class].mean() / distances[~is_same_class].mean())


def measure_separation_auc(model: nn.Module, splits: Splits) -> float:
    """Return the AUC of the distance to the nearest class mean, for attacked against clean."""
    train, test = _take_batches(splits)
    train_features, *test_features = _extract_features(model, train, test)
    means = torch.stack(
        [train_features[train.targets == label].mean(0) for label in train.targets.unique()]
    )
    clean, attacked = (torch.cdist(features, means).amin(1) for features in test_features)
    return float((attacked[:, None] > clean).float().mean())


def _extract_features(model: nn.Module, train: Batch, test: Batch) -> list[Tensor]:
    """Return the features of `train`, of `test`, and of `test` under PGD."""
    attacked = test.with_inputs(cm.attack(model, test.x, test.targets, THREAT, steps=20))
    classifier = Classifier(model, test)
    with classifier.freeze_module(), torch.no_grad():
        return [extract_features(classifier, batch) for batch in (train, test, attacked)]


def _take_batches(splits: Splits) -> tuple[Batch, Batch]:
    return take_batch(splits.train, 2 * EXAMPLES), take_batch(splits.test, EXAMPLES)


EFFECTS = {
    "tup": Effect("Accuracy under a universal perturbation", measure_universal_accuracy),
    "tla": Effect(
        "Attacked images whose nearest neighbour in features has their class",
        measure_neighbour_accuracy,
        "pgd-at",
    ),
    "tla.spread": Effect(
        "Distance of attacked features to their class, over that to the others (lower is better)",
        measure_class_distance_ratio,
        "pgd-at",
    ),
    "atblr": Effect(
        "AUROC of telling attacked from clean features by distance to the class means",
        measure_separation_auc,
        "pgd-at",
    ),
}
