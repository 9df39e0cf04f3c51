"""Count what an audit costs a GPU: sequential model calls, batch sizes and waits for the device.

The waits are counted on the tests' imitation of CUDA, so no GPU is needed.
"""

import argparse
import runpy
from pathlib import Path

import casemate as cm
from benchmarks.common.cases import ModelCase, load_cases
from benchmarks.common.markdown import print_headings, print_row

FAKE_GPU_PATH = Path(__file__).parents[1] / "tests" / "support" / "fake_gpu.py"
BATCH_SIZE = 4096


def measure_audit(case: ModelCase, example_count: int) -> list[object]:
    data, sizes = (case.x[:example_count], case.y[:example_count]), []
    with (
        case.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))),
        runpy.run_path(str(FAKE_GPU_PATH))["use_fake_gpu"]() as mode,
    ):
        report = cm.audit(case.model, data, case.threat, device="cuda", batch_size=BATCH_SIZE)
    counts = len(sizes), len(set(sizes)), mode.sync_count
    return [f"`{case.name}`", f"{len(data[0]):,}", f"{report.robust_accuracy:.1%}", *counts]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="checkpoints; by default models are trained")
    parser.add_argument("--models", nargs="+", help="by default all")
    parser.add_argument("--examples", type=int, nargs="+", default=[1000])
    args = parser.parse_args(arguments)
    print_headings("Model", "Examples", "Robust", "Calls", "Batch sizes", "Waits")
    for case in load_cases(args.folder, args.models):
        for example_count in args.examples:
            print_row(*measure_audit(case, example_count))


if __name__ == "__main__":
    main()
