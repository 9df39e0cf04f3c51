"""Rebuild docs/leaderboard.md's tables and plot. Run it again to resume."""

import argparse
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.leaderboard import page
from benchmarks.leaderboard.entries import build_leaderboard_entries
from benchmarks.leaderboard.evaluation import LeaderboardEvaluation, Metrics, collect_effects

CIFAR_METHOD_COUNT = 10


def map_in_processes(
    function: Callable[[str], Metrics], names: Sequence[str], job_count: int
) -> dict[str, Metrics]:
    """Map `function` over `names` in single-threaded processes, so that times are comparable."""
    results = {}
    with ProcessPoolExecutor(job_count, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for name, metrics in zip(names, pool.map(function, names), strict=True):
            print(name, metrics, flush=True)
            results[name] = metrics
    return results


def evaluate_methods(
    evaluation: LeaderboardEvaluation, names: Sequence[str], job_count: int
) -> dict[str, Metrics]:
    return map_in_processes(
        partial(evaluation.evaluate_entry, transferred=evaluation.generate_transfer_inputs()),
        names,
        job_count,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument("cifar", nargs=2, help="CIFAR-10's training and test images, as .npz")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=build_leaderboard_entries(),
        help="run only these; skip the page",
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/leaderboard"))
    parser.add_argument("--page", type=Path, default=Path("docs/leaderboard.md"))
    args = parser.parse_args(arguments)

    files = (str(next(args.fashion.glob(f"{prefix}-images*"))) for prefix in ("train", "t10k"))
    fashion = LeaderboardEvaluation(args.out / "fashion", *files, "linf:0.1", "l2:1", "l1:8")
    results = evaluate_methods(fashion, args.only or list(build_leaderboard_entries()), args.jobs)
    if args.only:
        return
    effects = map_in_processes(fashion.evaluate_effect, sorted(collect_effects()), args.jobs)
    cifar = LeaderboardEvaluation(
        args.out / "cifar", *args.cifar, "linf:8/255", "l2:0.5", "l1:12", "crop-flip"
    )
    cifar_results = evaluate_methods(
        cifar, [*page.rank_methods(results)[:CIFAR_METHOD_COUNT], "standard"], args.jobs
    )
    page.write_page(args.page, results, effects, cifar_results)


if __name__ == "__main__":
    main()
