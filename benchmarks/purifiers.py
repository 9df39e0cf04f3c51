"""Evaluate the learned purifiers with a small MNIST classifier, under four attacks each."""

import argparse
import time
from functools import partial
from pathlib import Path

import casemate as cm
from benchmarks.baselines.purifier_attacks import measure_attack_accuracies
from benchmarks.common.cases import RUNS_DIRECTORY, read_tensors
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import load_or_measure
from casemate.registry import build_component
from casemate.runtime.randomness import fork_global_rng

THREAT = cm.Linf(0.2)
STEPS, EOT_SAMPLES = 20, 4
CLEAN_EXAMPLES = 500
SHORT_TRAINING = {"epochs": 2}
OPTIONS = {
    "diffpure": {},
    "defense-gan": {"epochs": 8},
    "puvae": {},
    "pixel-defend": {"epochs": 1, "radius": round(255 * THREAT.eps)},
    "ae": {},
    "dae": {},
    "cae": {},
    "pixel-denoiser": SHORT_TRAINING,
    "hgd-fgd": SHORT_TRAINING,
    "hgd-lgd": SHORT_TRAINING,
    "hgd-cgd": SHORT_TRAINING,
    "nrp": SHORT_TRAINING,
    "gcn": SHORT_TRAINING,
}
# These call a network many times for each image, so they get fewer images and a quick audit.
EXPENSIVE_IDS = ("diffpure", "defense-gan", "pixel-defend")
EXPENSIVE_FRACTION = 0.25
COLUMNS = {
    "clean": "Clean",
    "bare": "Bare classifier",
    "bpda": "BPDA",
    "full": "Declared gradient",
    "audit": "Audit",
    "worst": "**Worst**",
}


def evaluate_purifier(id, train, test, example_count, output_directory):
    start = time.process_time()
    model = cm.harden(
        "cnn", train, THREAT, method="standard", epochs=5, out=output_directory / "none"
    ).model
    pipeline = cm.Pipeline(model)
    if id != "none":
        method = build_component("method", id, **OPTIONS[id])
        pipeline = cm.harden(model, train, THREAT, method=method, out=output_directory / id).model
    x, y = (column[:CLEAN_EXAMPLES] for column in test)
    with fork_global_rng(0, x.device):
        clean = float((pipeline.predict(x).labels == y).float().mean())
    example_count = (
        max(2, round(example_count * EXPENSIVE_FRACTION)) if id in EXPENSIVE_IDS else example_count
    )
    x, y = (column[:example_count] for column in test)
    row = measure_attack_accuracies(pipeline, x, y, THREAT, steps=STEPS, draws=EOT_SAMPLES)
    is_stochastic = any(stage.stochastic for stage in pipeline.purifiers)
    effort = "quick" if id in EXPENSIVE_IDS or is_stochastic else "standard"
    audit = cm.audit(pipeline, (x, y), THREAT, effort=effort).robust_accuracy
    row |= {"clean": clean, "audit": audit, "worst": min(row["worst"], audit)}
    return row | {
        "examples": example_count,
        "effort": effort,
        "seconds": round(time.process_time() - start),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="with mnist_train.npz and mnist_test.npz")
    parser.add_argument("--train", type=int, default=12_000, help="images, before splitting")
    parser.add_argument("--examples", type=int, default=96, help="test images to attack")
    parser.add_argument("--only", nargs="+", choices=["none", *OPTIONS], metavar="ID")
    parser.add_argument("--out", type=Path, default=RUNS_DIRECTORY / "purifiers")
    args = parser.parse_args(arguments)
    train = read_tensors(args.data_directory / "mnist_train.npz", args.train)
    test, out = read_tensors(args.data_directory / "mnist_test.npz"), args.out / str(args.train)
    print_headings("Purifier", *COLUMNS.values(), "Images", "Effort", "CPU seconds")
    for id in args.only or ["none", *OPTIONS]:
        path = out / f"{id}-{args.examples}.json"
        row = load_or_measure(path, partial(evaluate_purifier, id, train, test, args.examples, out))
        percentages = (f"{row[key]:.1%}" for key in COLUMNS)
        print_row(f"`{id}`", *percentages, row["examples"], row["effort"], row["seconds"])


if __name__ == "__main__":
    main()
