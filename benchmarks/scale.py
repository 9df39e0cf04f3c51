"""Measure how an audit's time and memory scale with the number of examples."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import casemate as cm
from benchmarks.common.cases import load_cases
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import time_call
from casemate.workflows.audit.target import load_audit_target

IMAGENET_MODEL = "timm:resnet18.a1_in1k"


def measure_audit(
    data_directory: Path, name: str, threat: str | None, example_count: int
) -> list[object]:
    if name == IMAGENET_MODEL:
        target = load_audit_target(
            model=name, data=data_directory / "imagenet" / "labels.tsv", threat=threat
        )
        arguments = target.model, target.examples, target.threat
    else:
        (case,) = load_cases(data_directory, [name])
        arguments = case.model, (case.x, case.y), case.threat
    seconds, report = time_call(cm.audit, *arguments, limit=example_count)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    accuracy = f"{report.clean_accuracy:.2%}", f"{report.robust_accuracy:.2%}"
    return [name, arguments[2], f"{example_count:,}", *accuracy, f"{seconds:.1f}", f"{peak:.2f}"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="checkpoints, with imagenet/labels.tsv")
    parser.add_argument("--digits", type=int, nargs="+", default=[1000, 10000], help="MNIST sizes")
    parser.add_argument("--photos", type=int, nargs="+", default=[10, 100], help="ImageNet sizes")
    args = parser.parse_args(arguments)
    jobs = [
        *(("mnist_fgsm", None, example_count) for example_count in args.digits),
        *(("mnist_certified", None, example_count) for example_count in args.digits),
        *((IMAGENET_MODEL, "linf:4/255", example_count) for example_count in args.photos),
        # At this epsilon some examples survive, so every stage of the search runs.
        *((IMAGENET_MODEL, "linf:0.25/255", example_count) for example_count in args.photos),
    ]
    print_headings("Model", "Threat", "Examples", "Clean", "Robust", "Seconds", "Peak GiB")
    for job in jobs:
        # Use a new process for each job, because `ru_maxrss` never decreases.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print_row(*pool.submit(measure_audit, args.data_directory, *job).result())


if __name__ == "__main__":
    main()
