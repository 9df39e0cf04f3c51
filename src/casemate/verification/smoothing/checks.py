"""Diagnostics for conditions that make a certificate false, misleading or needlessly small."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.purifiers.smoothing import SmoothingNoise
from casemate.errors import CasemateError, summarise_error
from casemate.evaluation.diagnostics.clean_accuracy import CleanPredictions, check_class_recall
from casemate.evaluation.result import Finding
from casemate.models.classifier import Classifier
from casemate.runtime.device import FastPath
from casemate.runtime.randomness import Randomness
from casemate.verification.smoothing.sampling import VoteResults

CALL_COUNT = 16
COPY_COUNT = 16
# Independent draws give a ratio near 1, and with normal scores exceed this once in 10^10.
MAX_VARIANCE_RATIO = 6.0
# Some accelerator kernels sum in no fixed order.
ROUNDING_TOLERANCE = 1e-4
MAX_ACCURACY_DROP = 0.2


def ensure_independent_samples(
    model: Classifier, sample: Batch, noise: SmoothingNoise, random: Randomness
) -> tuple[Classifier, list[Finding]]:
    """If `model` couples the rows of a batch, return it with a chunk size of 1, and a warning."""
    if not _has_batch_coupling(model, sample, noise, random):
        return model, []
    model = model.replace_chunk_size(1).replace(needs_two_rows=False)
    try:
        model.scores(sample)
    except (ValueError, RuntimeError) as error:
        raise CasemateError(
            "The model's output for one input depends on the rest of its batch, and it fails on "
            f"one input alone ({summarise_error(error)}); give its batch norms running statistics."
        ) from error
    message = (
        "The inputs of one batch share a random draw or statistics in this model, so each noisy "
        "copy was sent alone. The certificate is about the model called in that way."
    )
    remedy = "Make the model treat each input by itself, which is also far faster to certify."
    return model, [Finding("coupled-batch", "warning", message, remedy)]


def _has_batch_coupling(
    model: Classifier, sample: Batch, noise: SmoothingNoise, random: Randomness
) -> bool:
    """Return whether copies of one input vary more between batches than within a batch."""
    indices = torch.zeros(2 * COPY_COUNT, dtype=torch.long, device=sample.device)
    probe = sample.x[0] + noise.sample_like(sample.x[0], random.generator)
    # The votes come from the deployed model, so test that one and not its optimised surrogate.
    deployed = model.replace(module=model.deployed, fast_path=FastPath()).replace_chunk_size(None)
    calls = []
    for call in range(CALL_COUNT):
        indices[1::2] = call % len(sample)
        batch = sample.select(indices)
        x = batch.x + noise.sample_like(batch.x, random.generator)
        x[::2] = probe
        compute_logits = partial(_compute_chunk_logits, deployed, batch.with_inputs(x))
        with torch.no_grad():
            (logits,) = deployed.map_chunks(len(x), compute_logits)
        calls.append(logits[::2])
    outputs = torch.stack(calls).cpu().double().nan_to_num()
    between, within = outputs.mean(1).var(0), outputs.var(1).mean(0)
    is_significant = COPY_COUNT * between > MAX_VARIANCE_RATIO * within
    exceeds_rounding = between.sqrt() > ROUNDING_TOLERANCE * outputs.abs().max()
    return bool((is_significant & exceeds_rounding).any())


def _compute_chunk_logits(model: Classifier, batch: Batch, indices: slice) -> list[Tensor]:
    return [model.logits(batch.select(indices), exact=True)]


def check_smoothed_recall(
    labels: Tensor, selected: Tensor, class_count: int, class_names: Sequence[str] | None
) -> list[Finding]:
    """Check the recall of `selected`, the vote before abstention, so `draws` has no effect."""
    # An example without any vote (-1) is counted under an index that no class has.
    predicted = selected.where(selected >= 0, class_count)
    predictions = CleanPredictions(labels, predicted, predicted == labels)
    advice = "This is the vote under noise, so a smaller `sigma` may also help."
    findings = check_class_recall([predictions], class_count, class_names)
    return [replace(finding, cure=f"{finding.cure} {advice}") for finding in findings]


def check_noise_accuracy(votes: VoteResults, labels: Tensor, sigma: float) -> list[Finding]:
    """Warn if noise of `sigma` lowers the accuracy of `votes` by `MAX_ACCURACY_DROP` or more."""
    clean = float(votes.right_without_noise.float().mean())
    smoothed = float((votes.selected == labels).float().mean())
    if clean - smoothed < MAX_ACCURACY_DROP:
        return []
    message = (
        f"Accuracy is {clean:.0%} without noise, but only {smoothed:.0%} for the vote under noise. "
        "The certificates hold, but are fewer than they could be."
    )
    remedy = f"Train with the method gaussian or consistency at sigma {sigma:g}, or lower sigma."
    return [Finding("hurt-by-noise", "warning", message, remedy)]
