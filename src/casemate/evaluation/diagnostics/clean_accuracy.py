"""Checks that a model is useful on clean inputs, since a constant classifier is always robust."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from casemate.data.examples import Examples
from casemate.evaluation.result import Finding, Severity
from casemate.evaluation.scoring import predict_batch
from casemate.models.classifier import Classifier

MIN_EXCLUDED_ACCURACY = 0.5
# The recall of a smaller class is too noisy to test.
MIN_CLASS_SIZE = 8
MAX_NAMED_CLASSES = 5

MAX_MISSED_RECALL = 0.05
FALSE_POSITIVE_RATE = 0.05
# The recalls of an ordinary model's classes are assumed to follow a beta distribution. With this
# concentration, they have a standard deviation of 0.2 around a mean of 0.5.
RECALL_CONCENTRATION = 5.0
MEAN_RECALL_RANGE = (0.5, 0.8)
MIN_CLASSES_TO_FIT = 30

MIN_EXAMPLES_FOR_CHANCE = 20
CHANCE_DEVIATIONS = 2.5
# Gains are fractions of the range from chance accuracy to 1.
NEGLIGIBLE_GAIN, SMALL_GAIN, MAX_CRITICAL_GAIN = 0.05, 0.1, 0.25


class CleanPredictions(NamedTuple):
    """Predictions on clean inputs, as CPU tensors with one row per example."""

    labels: Tensor
    predicted: Tensor
    correct: Tensor


def predict_clean(model: Classifier, examples: Examples) -> CleanPredictions:
    """Predict `examples` with one draw of `model`. A rejected input counts as incorrect."""
    batches = (examples.take(indices).to(model.device) for indices in examples.iterate_chunks())
    columns = zip(*(predict_batch(model, batch) for batch in batches), strict=True)
    return CleanPredictions(examples.targets, *(torch.cat(column).cpu() for column in columns))


def check_excluded_accuracy(excluded: CleanPredictions) -> Iterator[Finding]:
    """Yield a finding if accuracy is low on the examples that the threat has `excluded`."""
    correct_count, count = int(excluded.correct.sum()), len(excluded.correct)
    if correct_count < MIN_EXCLUDED_ACCURACY * count:
        yield Finding(
            "always-suspicious",
            "critical",
            f"The model is correct on only {correct_count} of the {count} examples that the threat "
            "excludes. A model that always predicts the attacked class is robust, but useless.",
            "Train with a smaller threat or with class weights, and check the class order.",
        )


def check_class_recall(
    predictions: Sequence[CleanPredictions], class_count: int, class_names: Sequence[str] | None
) -> Iterator[Finding]:
    """Yield findings for missed classes and near-chance accuracy in the pooled `predictions`."""
    columns = zip(*predictions, strict=True)
    labels, predicted, correct = (torch.cat(column).numpy() for column in columns)
    classes, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    correct_counts = np.bincount(inverse[correct], minlength=len(classes))
    if len(missed := find_missed_classes(correct_counts, counts)):
        names = dict(enumerate(class_names or ()))
        descriptions = [
            f"{correct_counts[index]:,} of the {counts[index]:,} clean examples of class "
            f"{names.get(int(classes[index]), int(classes[index]))!r}"
            for index in missed[:MAX_NAMED_CLASSES]
        ]
        more = f" It misses {len(missed)} classes in all." * (len(missed) > MAX_NAMED_CLASSES)
        yield Finding(
            "missed-class",
            "critical",
            f"The model is correct on {', and on '.join(descriptions)}.{more} Its overall "
            "accuracy, clean or under attack, hides this.",
            "Check the class order. Train with balanced `class_weights`, more epochs or a smaller "
            "threat.",
        )
    frequencies = np.bincount(predicted, minlength=classes.max() + 1)[classes] / len(labels)
    yield from _check_chance_accuracy(correct_counts, counts, frequencies, class_count)


def find_missed_classes(correct_counts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the classes whose recall, `correct_counts / counts`, is near 0 and an outlier."""
    is_low = correct_counts <= MAX_MISSED_RECALL * counts
    candidates = np.flatnonzero(is_low & (counts >= MIN_CLASS_SIZE))
    if not len(candidates):
        return candidates
    from scipy.stats import betabinom

    alpha, beta = _fit_recall_distribution((correct_counts / counts)[~is_low])
    p_values = betabinom.cdf(correct_counts[candidates], counts[candidates], alpha, beta)
    return candidates[p_values * len(counts) < FALSE_POSITIVE_RATE]


def _fit_recall_distribution(recalls: np.ndarray) -> tuple[float, float]:
    """Fit a beta distribution to `recalls`: among many classes, a low recall is expected."""
    mean = float(recalls.mean()) if len(recalls) else 0.0
    lowest_mean, highest_mean = MEAN_RECALL_RANGE
    concentration = RECALL_CONCENTRATION
    if len(recalls) >= MIN_CLASSES_TO_FIT:
        lowest_mean = 0.0
        if variance := float(recalls.var()):
            concentration = float(np.clip(mean * (1 - mean) / variance - 1, 1, concentration))
    mean = min(max(mean, lowest_mean), highest_mean)
    return mean * concentration, (1 - mean) * concentration


def _check_chance_accuracy(
    correct_counts: np.ndarray, counts: np.ndarray, frequencies: np.ndarray, class_count: int
) -> Iterator[Finding]:
    """Compare with a classifier that predicts each class as often, whatever the input."""
    if counts.sum() < MIN_EXAMPLES_FOR_CHANCE:
        return
    # Balanced accuracy, in which the noisy recall of a very small class has less weight.
    weights = np.minimum(counts, MIN_CLASS_SIZE) / np.minimum(counts, MIN_CLASS_SIZE).sum()
    accuracy = float(weights @ (correct_counts / counts))
    if len(counts) == 1:
        frequencies = np.array([1 / class_count])
    chance = max(float(weights @ frequencies), 1 / class_count)
    noise = float(np.sqrt(weights**2 @ (frequencies * (1 - frequencies) / counts)))
    gain, headroom = accuracy - chance, 1 - chance
    tolerance = max(CHANCE_DEVIATIONS * noise, min(chance, NEGLIGIBLE_GAIN * headroom))
    has_evidence = counts.sum() - counts.max() >= MIN_CLASS_SIZE
    severity: Severity
    if has_evidence and gain <= min(tolerance, MAX_CRITICAL_GAIN * headroom):
        severity = "critical"
    elif gain <= min(chance, SMALL_GAIN * headroom) + 2 * noise:
        severity = "warning"
    else:
        return
    yield Finding(
        "near-chance",
        severity,
        f"On clean inputs the model's balanced accuracy is {accuracy:.1%}, and chance is "
        f"{chance:.1%}. A model that ignores its input is robust to any attack.",
        "Check the weights, the order of the classes and the preprocessing. Any standardisation "
        "must be applied once: in the model or by `mean` and `std`, not both.",
    )
