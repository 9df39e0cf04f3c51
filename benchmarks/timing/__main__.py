"""Time every attack, method, purifier and detector at four sizes, and write the table.

Rows are saved as they finish. A later run times only what is missing, or what `--only` names.
"""

import argparse
import io
import json
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing.audits import AUDIT_ENTRY
from benchmarks.timing.job import TimingJob, UnsupportedSizeError
from benchmarks.timing.page import format_line, format_page, list_reasons
from benchmarks.timing.profiling import Clock, JobTiming, profile_call
from benchmarks.timing.workloads import SIZES, Workload, WorkloadSize
from casemate import cli
from casemate.cli.commands.list_command import load_catalogue
from casemate.registry import RegistryEntry

# Each of these modules defines `build_job(entry, workload) -> TimingJob`.
JOB_MODULES = {
    "attack": "attacks",
    "method": "methods",
    "addon": "methods",
    "purifier": "defenses",
    "detector": "defenses",
}
# The first run includes imports and kernel set-up for new shapes, so short jobs are repeated.
MIN_TOTAL_SECONDS, MAX_RUNS = 0.25, 3


def measure_best_time(function: Callable[[], Any], clock: Clock) -> JobTiming:
    runs: list[JobTiming] = []
    while len(runs) < MAX_RUNS and sum(run.seconds for run in runs) < MIN_TOTAL_SECONDS:
        torch.manual_seed(0)
        runs.append(profile_call(function, clock))
    return min(runs, key=lambda run: run.seconds)


def run_command(arguments: list[str]) -> None:
    """Run the CLI in this process, to exclude the constant start-up time of Python and torch."""
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        status = cli.main(arguments)
    if status == cli.EXIT_BAD_INPUT:
        raise RuntimeError(f"casemate {' '.join(arguments)}\n{output.getvalue()}")


def measure_job(job: TimingJob, size: WorkloadSize, clock: Clock) -> dict[str, Any]:
    timing = measure_best_time(job.api_call, clock)
    cell: dict[str, Any] = {
        "seconds": timing.seconds,
        "outside": timing.overhead_fraction,
        "reason": job.reason,
    }
    if job.build_command and size.includes_cli:
        cell["command"] = profile_call(partial(run_command, job.build_command()), clock).seconds
    cell["peers"] = {
        name: measure_best_time(peer, clock).seconds for name, peer in job.peers.items()
    }
    return cell


def measure_entry(
    entry: RegistryEntry, workload: Workload, clock: Clock, with_peers: bool
) -> dict[str, Any]:
    module_name = "audits" if entry is AUDIT_ENTRY else JOB_MODULES[entry.kind]
    try:
        job = import_module(f"benchmarks.timing.{module_name}").build_job(entry, workload)
    except UnsupportedSizeError as reason:
        return {"unsuited": str(reason)}
    return measure_job(job if with_peers else replace(job, peers={}), workload.size, clock)


def main(arguments: Sequence[str] | None = None) -> None:
    logging.getLogger("art").setLevel(logging.ERROR)
    names = [size.name for size in SIZES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=list(JOB_MODULES), default=list(JOB_MODULES))
    parser.add_argument("--only", nargs="+", metavar="ID", help="time these, even if done before")
    parser.add_argument("--sizes", nargs="+", choices=names, default=names)
    parser.add_argument("--scale", type=float, default=1, help="multiplier of the example counts")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/timing"))
    args = parser.parse_args(arguments)
    clock = time.process_time if args.cpu_time else time.perf_counter
    args.out.mkdir(parents=True, exist_ok=True)
    rows_path = args.out / "rows.json"
    rows = json.loads(rows_path.read_text()) if rows_path.exists() else {}
    entries = [entry for kind in args.kinds for entry in load_catalogue(kind)]
    entries += [AUDIT_ENTRY] * (AUDIT_ENTRY.kind in args.kinds)
    if unknown := set(args.only or ()) - {entry.id for entry in entries}:
        parser.error(f"--only has unknown ids: {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        get_workload = cache(partial(Workload, directory=Path(directory), scale=args.scale))
        for entry in (entry for entry in entries if not args.only or entry.id in args.only):
            row = rows.setdefault(entry.kind, {}).setdefault(entry.id, {})
            modality = "image" if "image" in entry.modalities else entry.modalities[0]
            for size in SIZES:
                if size.name in args.sizes and (args.only or size.name not in row):
                    workload = get_workload(modality, size)
                    row[size.name] = measure_entry(entry, workload, clock, not args.no_peers)
                    rows_path.write_text(json.dumps(rows, indent=1))
            print(format_line(entry.id, row, " ".join(list_reasons(row))), flush=True)
    (args.out / "table.md").write_text(format_page(rows))


if __name__ == "__main__":
    main()
