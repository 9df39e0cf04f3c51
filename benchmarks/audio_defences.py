"""Evaluate audio defences on the spoken digits, under non-adaptive and adaptive attacks."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import casemate as cm
from benchmarks.common.cases import RUNS_DIRECTORY
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import compute_auc
from casemate import defenses
from casemate.attacks.goals import Misclassify, Target
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.verification import generate_adversarial_inputs
from casemate.data.batch import Batch
from casemate.data.examples import Examples, Splits
from casemate.data.sampling import sample_stratified
from casemate.models.classifier import Classifier
from casemate.models.stages import list_gradient_indices, use_stage_gradient
from casemate.registry import get_registered_id
from casemate.runtime.files import write_text
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import find_true_indices, normalise_examples
from casemate.threats.snr import Snr

THREAT = Snr(30)
OUTPUT_DIRECTORY = RUNS_DIRECTORY / "audio_defences"
TRANSFORMS = (
    defenses.AudioQuantize,
    defenses.AudioSmooth,
    defenses.AudioDownsample,
    defenses.BandPass,
    defenses.PanLengthen,
)
CODECS = (defenses.Mp3, defenses.Aac, defenses.Opus, defenses.Speex, defenses.Amr)
DETECTORS = (defenses.NoiseFlood, defenses.NoiseFloodTrees, defenses.ThresholdVote)
DEFENSES = {
    get_registered_id(stage_class()): stage_class
    for stage_class in (*TRANSFORMS, *CODECS, *DETECTORS)
}
DEFAULT_AUDITED = [
    "none",
    *(name for name, stage_class in DEFENSES.items() if stage_class in TRANSFORMS),
]
STEPS, INITIAL_STEP_SIZE, MOMENTUM = 40, 0.5, 0.5
SAMPLE_COUNT, TARGET_COUNT = 5, 4
NON_ADAPTIVE_ATTACK = Pgd(steps=40, step_size=0.25)

ResultRow = dict[str, Any]


def build_pipeline(model: torch.nn.Module, name: str, data: Splits) -> cm.Pipeline:
    stage_class = DEFENSES.get(name)
    if stage_class in DETECTORS:
        return cm.Pipeline(model, detect=[stage_class]).fit(data, THREAT)
    return cm.Pipeline(model, [stage_class] if stage_class else [])


def is_stochastic(pipeline: cm.Pipeline) -> bool:
    return any(detector.stochastic for detector in pipeline.detectors)


def compute_accepted_mask(pipeline: cm.Pipeline, batch: Batch, *, is_correct: bool) -> Tensor:
    """Return the clips that most samples accept with a label whose correctness is `is_correct`."""
    count = SAMPLE_COUNT if is_stochastic(pipeline) else 1
    predictions = [pipeline.predict(batch.x, batch.lengths) for _ in range(count)]
    hits = [
        ((output.labels == batch.targets) == is_correct) & ~output.rejected
        for output in predictions
    ]
    return torch.stack(hits).float().mean(0) > 0.5


def run_adaptive_attack(pipeline: cm.Pipeline, batch: Batch, start: Tensor) -> Tensor:
    """Maximise the loss until a clip is misclassified, then minimise the detector's score."""
    full_region, adversarial = THREAT.around(batch), batch.x.clone()
    indices, point, momentum = torch.arange(len(batch)), start, torch.zeros_like(start)
    for step in range(STEPS):
        region, goal = full_region.select(indices), Misclassify(batch.targets[indices])
        leaf = point.clone().requires_grad_()
        logits, scores = pipeline.screen(leaf, batch.lengths[indices])
        is_misclassified = goal.reached(logits)
        loss = goal.loss(logits)
        loss = loss.where(~is_misclassified, -scores[:, 0]) if pipeline.detectors else loss
        gradient = torch.autograd.grad(loss.sum(), leaf)[0]
        is_successful = is_misclassified & (scores <= 0).all(1)
        adversarial[indices[is_successful]] = point[is_successful]
        momentum = MOMENTUM * momentum + normalise_examples(region.direction(point, gradient), 2)
        point = region.ascend(
            point, momentum, INITIAL_STEP_SIZE * math.cos(math.pi / 2 * step / STEPS) ** 2
        )
        # A single success against a stochastic detector may not repeat, so continue.
        if not is_stochastic(pipeline):
            indices, point, momentum = (
                indices[~is_successful],
                point[~is_successful],
                momentum[~is_successful],
            )
        if not len(indices):
            break
    return adversarial


def attack_target_classes(model: torch.nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the example index and input of each targeted PGD success on the bare `model`."""
    classifier, goal = Classifier(model, batch), Misclassify(batch.targets)
    target_classes = goal.rank_wrong_classes(model(batch.x, batch.lengths), TARGET_COUNT)
    indices = torch.arange(len(batch)).repeat_interleave(target_classes.shape[1])
    pairs, target = batch.select(indices), Target(target_classes.flatten())
    adversarial = generate_adversarial_inputs(
        NON_ADAPTIVE_ATTACK, classifier, pairs, THREAT, target, Randomness(0, batch.device)
    )
    is_reached = target.reached(model(adversarial, pairs.lengths))
    return indices[is_reached], adversarial[is_reached]


def measure_detection(pipeline: cm.Pipeline, clean: Batch, attacked: Batch) -> ResultRow:
    """Return the false-positive rate, and the AUC of clean clips against successful attacks."""
    with torch.no_grad():
        before, after = (pipeline.screen(batch.x, batch.lengths) for batch in (clean, attacked))
    was_correct, is_correct = (
        output.logits.argmax(1) == clean.targets for output in (before, after)
    )
    clean_scores, attacked_scores = (
        before.suspicion[:, 0],
        after.suspicion[was_correct & ~is_correct, 0],
    )
    return {
        "false alarms": float((clean_scores > 0).float().mean()),
        "auc": compute_auc(clean_scores, attacked_scores),
    }


def evaluate_defense(pipeline: cm.Pipeline, clean: Batch, non_adaptive: Batch) -> ResultRow:
    is_correct = compute_accepted_mask(pipeline, clean, is_correct=True)
    is_robust = is_correct & ~compute_accepted_mask(pipeline, non_adaptive, is_correct=False)
    row = {"clean": int(is_correct.sum()), "unaware": int(is_robust.sum())}
    for gradient_index in list_gradient_indices(pipeline):
        indices = find_true_indices(is_robust)
        start = clean.x[indices]
        if pipeline.detectors and len(indices):
            example_indices, start = attack_target_classes(pipeline.bare, clean.select(indices))
            indices = indices[example_indices]
        if len(indices):
            subset = clean.select(indices)
            with use_stage_gradient(pipeline, gradient_index):
                adversarial = subset.with_inputs(run_adaptive_attack(pipeline, subset, start))
            is_robust[indices[compute_accepted_mask(pipeline, adversarial, is_correct=False)]] = (
                False
            )
    return row | {"survivors": clean.index[is_robust].tolist()}


def audit_survivors(pipeline: cm.Pipeline, test: Examples, indices: list[int], effort: str) -> int:
    if not indices:
        return 0
    report = cm.audit(pipeline, test.subset(torch.tensor(indices)), THREAT, effort=effort)
    return int(report.robust.sum())


def print_table(results: dict[str, ResultRow], example_count: int) -> None:
    print_headings("Defence", "Clean", "Unaware", "By hand", "And the audit", "False alarms", "AUC")
    for name, row in results.items():
        counts = row["clean"], row["unaware"], len(row["survivors"]), row.get("audited")
        cells = ["–" if count is None else f"{count / example_count:.0%}" for count in counts]
        cells += [f"{row['false alarms']:.1%}", f"{row['auc']:.2f}"] if "auc" in row else ["", ""]
        print_row(f"`{name}`", *cells)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the spoken digits, in train and test directories")
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=["none", *DEFENSES])
    parser.add_argument("--effort", default="quick", choices=["quick", "standard", "thorough"])
    parser.add_argument(
        "--audit",
        nargs="*",
        default=DEFAULT_AUDITED,
        choices=["none", *DEFENSES],
        help="defences to audit; the default omits codecs and detectors, which are slow",
    )
    args = parser.parse_args(arguments)

    run = cm.harden(
        "keyword", args.data, THREAT, method="standard", epochs=20, out=OUTPUT_DIRECTORY / "model"
    )
    model, splits = run.model.requires_grad_(False), run.read_splits()
    test = splits.test
    clean = test.take(torch.arange(len(test)))
    classifier, goal = Classifier(model, test.spread()), Misclassify(clean.targets)
    adversarial = generate_adversarial_inputs(
        NON_ADAPTIVE_ATTACK, classifier, clean, THREAT, goal, Randomness(0, clean.device)
    )
    non_adaptive, indices = (
        clean.with_inputs(adversarial),
        sample_stratified(test, args.examples, 0),
    )

    path = OUTPUT_DIRECTORY / f"{len(indices)}-{args.effort}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in args.only or ["none", *DEFENSES]:
        if name in results and (name not in args.audit or "audited" in results[name]):
            continue
        pipeline = build_pipeline(model, name, splits)
        if name not in results:
            torch.manual_seed(0)
            results[name] = evaluate_defense(
                pipeline, clean.select(indices), non_adaptive.select(indices)
            )
            results[name] |= (
                measure_detection(pipeline, clean, non_adaptive) if pipeline.detectors else {}
            )
            write_text(path, json.dumps(results))
        if name in args.audit:
            survivors = results[name]["survivors"]
            results[name]["audited"] = audit_survivors(pipeline, test, survivors, args.effort)
            write_text(path, json.dumps(results))
    print_table(
        {name: results[name] for name in ("none", *DEFENSES) if name in results}, len(indices)
    )


if __name__ == "__main__":
    main()
