"""Robust and non-robust features: the experiment of Ilyas et al. 2019.

Ordinary training is run on data sets that keep only the features of a hardened model, or only
those of an ordinary one. Every model is audited on the same real test images.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

import casemate as cm
from casemate.attacks import Goal, Pgd
from casemate.attacks.problem import Problem
from casemate.data.reading import read_splits
from casemate.runtime.randomness import Randomness

THREAT = cm.L2(1.0)
# No two images of 28 × 28 are further apart.
UNBOUNDED_THREAT = cm.L2(28)


@dataclass(frozen=True, eq=False)
class ReproduceFeatures(Goal):
    """Make the input of the model's last layer equal `features`."""

    features: Tensor

    def observe(self, model, batch, exact):
        return model.features(batch)[1]

    def loss(self, outputs):
        return -(outputs - self.features).norm(dim=1)

    def reached(self, outputs):
        return self.loss(outputs) == 0


def build_feature_dataset(model, examples, steps):
    """For each image, optimise a random other image until its features in `model` match."""
    original, random = examples.spread(len(examples)), Randomness(0)
    starts = original.select(random.permutation(len(original)))
    attack = Pgd(steps=steps, step_size=0.7 / steps, random_start=False, keep_best=False)
    with cm.open_attack_context(model, examples, UNBOUNDED_THREAT, seed=0) as context:
        goal = ReproduceFeatures(context.model.features(original)[1])
        inputs = attack.run(Problem(context.model, UNBOUNDED_THREAT.around(starts), goal, random))
    return inputs, original.targets


def build_relabelled_dataset(model, examples):
    """Attack each image towards a random class, and label it with that class."""
    original = examples.spread(len(examples))
    labels = Randomness(0).integers(10, [len(original)])
    options = {"target": labels, "steps": 10, "random_start": False}
    return cm.attack(model, original.x, original.targets, cm.L2(2.0), **options), labels


def train_model(data, epochs, method="standard"):
    options = {"epochs": epochs, "validation_size": 128, "device": "cpu"}
    return cm.harden("cnn", data, cm.L2(1.5), method=method, **options).model


def main(examples=4000, steps=50, epochs=8, source_epochs=2, **audit_options):
    splits = read_splits("fashion-mnist-small")
    ordinary = train_model(splits, source_epochs)
    hardened = train_model(splits, source_epochs, cm.methods.PgdAt(steps=3))
    original = splits.train.subset(torch.arange(len(splits.train))[:examples])
    data_sets = {
        "real": original,
        "robust": build_feature_dataset(hardened, original, steps),
        "non-robust": build_feature_dataset(ordinary, original, steps),
        "relabelled": build_relabelled_dataset(ordinary, original),
    }
    reports = {}
    print(f"training data   clean  under {THREAT}")
    for name, data in data_sets.items():
        report = cm.audit(train_model(data, epochs), splits.test, THREAT, **audit_options)
        print(f"{name:13}  {report.clean_accuracy:6.1%}  {report.robust_accuracy:10.1%}")
        reports[name] = report
    return reports


if __name__ == "__main__":
    main()
