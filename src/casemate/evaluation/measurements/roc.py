"""ROC curves of detectors: the fraction of attacks stopped against the false-positive rate."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from casemate.data.examples import compute_spaced_indices
from casemate.defenses.detectors.base import compute_joint_thresholds
from casemate.evaluation.attack_state import ProgressCallback
from casemate.evaluation.group import reattack_group
from casemate.evaluation.model_analysis import ModelAnalysis
from casemate.evaluation.rejecting_classifier import RejectingClassifier, compress_detector_scores
from casemate.evaluation.result import DetectionResult, ExampleResults, RocResult
from casemate.runtime.rows import find_true_indices

FALSE_POSITIVE_RATES = (0.01, 0.1, 0.25, 0.5, 0.75)
MAX_POINTS = 200


def summarise_detection(model: RejectingClassifier, results: ExampleResults) -> DetectionResult:
    """Summarise the detectors of `model` from `results`, without the adaptive ROC curve."""
    columns = results.list_columns()
    names, fooled = model.pipeline.alarm_names, columns["fooled"]
    clean, unaware = columns["clean_levels"], columns["unaware_levels"][fooled]

    def count_rejections(levels: Tensor) -> dict[str, int]:
        masks = {name: [other == name for other in names] for name in names}
        return {name: int((levels[:, mask] > 0).any(1).sum()) for name, mask in masks.items()}

    calibration = _compute_calibration_levels(model).cpu()
    detection = DetectionResult(
        model.pipeline.false_alarms,
        len(calibration),
        columns["refused"],
        columns["attacked_refused"],
        columns["evaded"],
        fooled,
        count_rejections(clean),
        count_rejections(unaware),
    )
    if len(unaware) and not detection.has_excess_rejections:
        ranks = (_compute_joint_rank(calibration, levels) for levels in (clean, unaware))
        return replace(detection, unaware=_compute_roc(*ranks))
    return detection


def measure_adaptive_roc(
    analysis: ModelAnalysis, indices: Tensor, results: ExampleResults, on_progress: ProgressCallback
) -> RocResult | None:
    """Attack a sample of `indices` again at each threshold, outwards from the deployed one.

    Raises `AuditTimeoutError` if `on_progress` does.
    """
    model, config, columns = analysis.model, analysis.config, results.list_columns()
    assert isinstance(model, RejectingClassifier)
    indices = indices[columns["fooled"][indices]]
    if not len(indices):
        return None
    size = min(len(indices), config.effort.roc_sample_size)
    indices = indices[compute_spaced_indices(len(indices), size)]
    batch, is_thorough = analysis.load_batch(indices), config.effort_name == "thorough"
    # Strict thresholds leave many survivors, so a full search would cost more than the audit.
    config = replace(config, distances=False) if is_thorough else config.copy_with_quick_effort()
    # The levels of the misclassified inputs found so far, reused unless the model is random.
    known = [columns["worst_levels"][indices], columns["unaware_levels"][indices]]

    def find_evaded(thresholds: Tensor, undecided: Tensor) -> Tensor:
        is_evaded = torch.zeros_like(undecided)
        for levels in known if not model.is_stochastic else ():
            is_evaded |= undecided & (levels <= thresholds).all(1)
        if len(remaining := find_true_indices(undecided & ~is_evaded)):
            shifted = analysis.replace_thresholds(thresholds.to(model.device))
            subset = batch.select(remaining.to(model.device))
            result = reattack_group(shifted, subset, analysis.threat, config, on_progress)
            is_evaded[remaining] = result["evaded"] > 0.5
            known.append(torch.full_like(known[0], torch.inf))
            known[-1][remaining] = result["worst_levels"] + thresholds
        return is_evaded

    def compute_point(thresholds: Tensor, is_evaded: Tensor) -> tuple[float, float]:
        is_rejected = (columns["clean_levels"] > thresholds).any(1)
        return float(is_rejected.double().mean()), float((~is_evaded).double().mean())

    calibration, deployed_rate = (
        _compute_calibration_levels(model).cpu(),
        model.pipeline.false_alarms,
    )
    count, width = calibration.shape
    rates = [rate for rate in FALSE_POSITIVE_RATES if math.floor(rate * (count + 1)) >= width]
    deployed = columns["evaded"][indices] > 0.5
    points, is_evaded = [compute_point(torch.zeros(width), deployed)], deployed
    for rate in (rate for rate in rates if rate > deployed_rate):
        thresholds = compute_joint_thresholds(calibration, rate).clamp_max(0)
        is_evaded = find_evaded(thresholds, is_evaded)
        points.append(compute_point(thresholds, is_evaded))
    is_evaded = deployed
    for rate in (rate for rate in reversed(rates) if rate < deployed_rate):
        thresholds = compute_joint_thresholds(calibration, rate).clamp_min(0)
        is_evaded = is_evaded | find_evaded(thresholds, ~is_evaded)
        points.append(compute_point(thresholds, is_evaded))
    points = sorted({(0.0, 0.0), *points, (1.0, 1.0)})
    fpr, tpr = torch.tensor(points, dtype=torch.float64).T
    return RocResult(points, float(torch.trapezoid(tpr, fpr)), size)


def _compute_calibration_levels(model: RejectingClassifier) -> Tensor:
    detectors = [detector for detector in model.pipeline.detectors if detector.refuses]
    scores = [(d.clean_scores - d.threshold) / d.spread for d in detectors]
    return compress_detector_scores(torch.cat(scores, 1))


def _compute_joint_rank(calibration: Tensor, levels: Tensor) -> Tensor:
    """Score each input by its highest rank among the `calibration` levels of any column.

    That is the order in which joint calibration rejects inputs. The levels break ties in rank.
    """
    ordered, levels = calibration.T.double().sort(1).values, levels.T.double().contiguous()
    ranks = torch.searchsorted(ordered.contiguous(), levels)
    return (ranks + 0.5 + levels.atan() / math.pi).amax(0)


def _compute_roc(clean: Tensor, attacked: Tensor) -> RocResult:
    cutoffs = torch.cat([clean, attacked]).unique().flip(0)

    def compute_rejection_rates(scores: Tensor) -> Tensor:
        accepted = torch.searchsorted(scores.sort().values, cutoffs).double() / len(scores)
        return torch.cat([cutoffs.new_zeros(1), 1 - accepted])

    fpr, tpr = compute_rejection_rates(clean), compute_rejection_rates(attacked)
    shown = torch.linspace(0, len(cutoffs), min(MAX_POINTS, len(cutoffs) + 1)).round().long()
    points = list(zip(fpr[shown].tolist(), tpr[shown].tolist(), strict=True))
    return RocResult(points, float(torch.trapezoid(tpr, fpr)), len(attacked))
