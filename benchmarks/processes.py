"""Measure training and audit throughput with one single-threaded process and with several."""

import argparse
import json
import os
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import casemate as cm
from benchmarks.common.markdown import print_headings, print_row
from casemate.data.examples import Splits
from casemate.data.reading import DEFAULT_DATA, read_splits
from casemate.runtime.ranks import Ranks

THREAT, EPOCHS, WARM_UP_EXAMPLES = "linf:0.1", 2, 256


def measure_throughput(
    rank: int, world_size: int, directory: Path, args: argparse.Namespace
) -> None:
    """Write each job's examples per second, including set-up time, and its robust accuracy."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if world_size > 1:
        dist.init_process_group(
            "gloo", (directory / "rendezvous").as_uri(), rank=rank, world_size=world_size
        )
    ranks, splits, results = Ranks.from_environment(), read_splits(DEFAULT_DATA), {}
    held_out = splits.train.subset(torch.arange(args.trained, len(splits.train)))

    def train_model(count: int, batch_size: int) -> cm.Run:
        data = Splits(splits.train.subset(torch.arange(count)), splits.validation, splits.test)
        return cm.harden("cnn", data, THREAT, method="pgd-at", epochs=EPOCHS, batch_size=batch_size)

    # Warm up imports and kernels.
    cm.audit(
        train_model(min(WARM_UP_EXAMPLES, args.trained), WARM_UP_EXAMPLES).model,
        held_out,
        THREAT,
        limit=64,
    )
    for batch_size in args.batches:
        start, run = ranks.read_clock(), train_model(args.trained, batch_size)
        rate = EPOCHS * args.trained / (ranks.read_clock() - start)
        results[f"Training, batches of {batch_size}"] = (
            rate,
            run.history.epochs[-1].metrics["robust"],
        )
    # Audit the same weights at every world size, because the cost depends on them.
    if world_size == 1:
        torch.save(run.model.state_dict(), directory / "model.pt")
    run.model.load_state_dict(torch.load(directory / "model.pt"))
    for count in args.audited:
        start, report = ranks.read_clock(), cm.audit(run.model, held_out, THREAT, limit=count)
        results[f"Auditing {count:,}"] = (
            count / (ranks.read_clock() - start),
            report.robust_accuracy,
        )
    if ranks.is_main:
        (directory / f"{world_size}.json").write_text(json.dumps(results))
    if world_size > 1:
        dist.destroy_process_group()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, help="how many to compare with one")
    parser.add_argument("--trained", type=int, default=7680, help="examples to train on")
    parser.add_argument("--batches", type=int, nargs="+", default=[1024, 512, 256], help="sizes")
    parser.add_argument("--audited", type=int, nargs="+", default=[1000, 6000], help="examples")
    args = parser.parse_args(arguments)
    count = args.processes
    if count < 2:
        parser.error("--processes must be at least 2")
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as name:
        for size in (1, count):
            torch.multiprocessing.spawn(measure_throughput, (size, Path(name), args), size)
        single, distributed = (
            json.loads(Path(name, f"{size}.json").read_text()) for size in (1, count)
        )
    print_headings("Job", "One process", f"{count} processes", "Ratio", "Robust accuracy")
    for job, (rate, robust) in single.items():
        distributed_rate, distributed_robust = distributed[job]
        rates = f"{rate:,.0f}", f"{distributed_rate:,.0f}", f"{distributed_rate / rate:.2f}"
        print_row(job, *rates, f"{robust:.2%}, {distributed_robust:.2%}")


if __name__ == "__main__":
    main()
