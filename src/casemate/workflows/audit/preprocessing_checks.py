"""Detects a normalisation or class order that differs from the model's training.

Either mistake gives a plausible result. Without its normalisation, a model also sees a several
times smaller perturbation for the same epsilon, and so can seem more robust than it is.
"""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from casemate.data.examples import Examples, compute_spaced_indices
from casemate.data.standardisation import Standardisation
from casemate.defenses import Pipeline
from casemate.evaluation.result import Finding, Severity
from casemate.models.classifier import Classifier, PassCounter
from casemate.models.execution.state import freeze_module
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import find_true_indices
from casemate.workflows.inputs.attack_context import AttackContext

COMMON_STANDARDISATIONS = {
    1: [Standardisation((0.1307,), (0.3081,)), Standardisation((0.5,), (0.5,))],
    3: [
        Standardisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        Standardisation((0.5,), (0.5,)),
    ],
}
SCREENING_SIZE, TRIAL_SIZE = 24, 200
# A change is reported if it fixes this fraction of errors, and its gain is large and significant.
MIN_FIXED_FRACTION, MIN_GAIN, SIGNIFICANCE_LEVEL = 0.3, 0.05, 0.001
MIN_CLASS_SIZE = 3
MAX_LISTED_CLASSES = 12


def check_normalisation(context: AttackContext, predicted: Tensor, seed: int) -> list[Finding]:
    """Try common standardisations, and none, on the `predicted` errors of `context`."""
    examples, module = context.examples, context.module
    wrong = find_true_indices(predicted != examples.targets)
    min_error_count = max(-math.log2(SIGNIFICANCE_LEVEL), MIN_GAIN * len(examples))
    if not examples.geometry or len(wrong) < min_error_count:
        return []
    errors = _subsample_examples(examples.subset(wrong), SCREENING_SIZE)
    sample = _subsample_examples(examples, TRIAL_SIZE)
    current = context.model_io.external_standardisation
    if isinstance(module, Pipeline):
        current = module.bare.standardisation
    score = partial(_compute_correct_mask, context)
    # A model may raise any error on inputs of another scale, which rules that scale out.
    with suppress(Exception), fork_global_rng(seed, context.model.device):
        promising = [
            candidate
            for candidate in (None, *COMMON_STANDARDISATIONS.get(examples.geometry.channels, ()))
            if candidate != current
            and score(candidate, errors).float().mean() >= MIN_FIXED_FRACTION
        ]
        if promising:
            before = score(current, sample)
            trials = {candidate: score(candidate, sample) for candidate in promising}
            best = max(trials, key=lambda candidate: int(trials[candidate].sum()))
            change, remedy = _describe_standardisation(best)
            return _report_significant_gain("normalisation", before, trials[best], change, remedy)
    return []


def check_class_order(examples: Examples, predicted: Tensor, class_count: int) -> list[Finding]:
    """Return a finding if renumbering the classes of `examples` matches `predicted` far better."""
    confusion: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for label, prediction in zip(examples.targets.tolist(), predicted.tolist(), strict=True):
        confusion[label][prediction] += 1
    modes = {label: counts.most_common(1)[0] for label, counts in confusion.items()}
    mode_counts = Counter(mode for mode, _ in modes.values())
    mapping = {
        label: mode
        for label, (mode, count) in modes.items()
        if mode_counts[mode] == 1 and count >= max(MIN_CLASS_SIZE, confusion[label].total() / 2)
    }
    if len(mapping) <= len(confusion) / 2:
        return []
    renumbered = torch.tensor([mapping.get(label, label) for label in examples.targets.tolist()])
    remedy = "Give the model's class names in its own order, as `classes`"
    if len(mapping) == class_count <= MAX_LISTED_CLASSES and (names := examples.classes):
        remedy += ": " + " ".join(names[i] for i in sorted(mapping, key=mapping.__getitem__))
    before, after = predicted == examples.targets, predicted == renumbered
    change = "its classes in another order"
    return _report_significant_gain("class-order", before, after, change, f"{remedy}.")


def _subsample_examples(examples: Examples, max_count: int) -> Examples:
    return examples.subset(compute_spaced_indices(len(examples), min(max_count, len(examples))))


def _compute_correct_mask(
    context: AttackContext, standardisation: Standardisation | None, examples: Examples
) -> Tensor:
    """Return which `examples` the undefended classifier gets right with `standardisation`."""
    module, select = context.module, context.model_io.select
    if isinstance(context.module, Pipeline):
        module, select = context.module.bare.model, context.module.bare.select
    prepare = standardisation.apply if standardisation else None
    classifier = context.model.replace(prepare=prepare, passes=PassCounter())
    if classifier.deployed is not module:
        sample = context.sample.select(slice(2))
        classifier = Classifier(module, sample, prepare=prepare, select=select)
    with freeze_module(module):
        batches = (b.to(classifier.device) for b in examples.iterate_batches(SCREENING_SIZE))
        return torch.cat([classifier.scores(b).argmax(-1) == b.targets for b in batches]).cpu()


def _describe_standardisation(standardisation: Standardisation | None) -> tuple[str, str]:
    if standardisation is None:
        return "no mean and std", "Leave out `mean` and `std`."
    mean, std = (",".join(map(str, x)) for x in (standardisation.mean, standardisation.std))
    return f"mean {mean} and std {std}", "Give the `mean` and `std` that it was trained with."


def _report_significant_gain(
    finding_id: str, before: Tensor, after: Tensor, change: str, remedy: str
) -> list[Finding]:
    fixed_count, broken_count = int((after & ~before).sum()), int((before & ~after).sum())
    gain, errors = fixed_count - broken_count, int((~before).sum())
    if gain < max(1, MIN_FIXED_FRACTION * errors, MIN_GAIN * len(before)):
        return []
    # Hoeffding's bound on the p-value of the gain.
    if math.exp(-(gain**2) / (2 * (fixed_count + broken_count))) > SIGNIFICANCE_LEVEL:
        return []
    severity: Severity = "critical" if gain >= errors / 2 else "warning"
    message = (
        f"With {change}, the model is correct on {int(after.sum())} of {len(after)} clean examples "
        f"and not {int(before.sum())}. If it was trained that way, this audit does not describe it."
    )
    return [Finding(finding_id, severity, message, remedy)]
