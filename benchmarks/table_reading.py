"""Compare the time and memory of reading a large CSV file with `pandas.read_csv`.

python -m benchmarks.table_reading
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from casemate.data.reading import read_splits

READERS = {"pandas.read_csv": pd.read_csv, "casemate": read_splits}
REPEATS = 3
# The unit of ru_maxrss differs between systems.
MIB = 2**20 if sys.platform == "darwin" else 2**10


def write_table(path: Path, row_count: int, number_count: int) -> None:
    generator = np.random.default_rng(0)
    columns = {f"x{i}": generator.normal(size=row_count).round(4) for i in range(number_count)}
    columns["age"] = generator.integers(18, 90, row_count)
    columns["job"] = generator.choice([f"job{i}" for i in range(15)], row_count)
    columns["region"] = generator.choice(["north", "south", "east", "west"], row_count)
    columns["label"] = generator.choice(["good", "bad"], row_count)
    pd.DataFrame(columns).to_csv(path, index=False)


def measure_reader(name: str, path: Path) -> tuple[float, float]:
    """Return the CPU seconds of reader `name`, and the increase of peak resident memory in MiB."""
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    READERS[name](path)
    seconds = time.process_time() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / MIB


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--numbers", type=int, default=6, help="columns of real numbers")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        run_in_new_process(write_table, path, options.rows, options.numbers)
        print(f"{options.rows:,} rows, {path.stat().st_size / 2**20:.0f} MiB")
        for name in READERS:
            results = [run_in_new_process(measure_reader, name, path) for _ in range(REPEATS)]
            seconds, memory = min(results)
            print(f"{name:16} {seconds:6.2f} s {memory:6.0f} MiB")


if __name__ == "__main__":
    main()
