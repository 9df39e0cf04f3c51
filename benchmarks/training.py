"""Compare training with ART's trainers and a minimal loop, on the same data and network.

Run it as `python -m benchmarks.training COMMAND TRAIN TEST`, on an idle machine.
"""

import argparse
import platform
from dataclasses import replace
from functools import partial
from statistics import median

import torch

import casemate as cm
from benchmarks.baselines import art_trainers as peers
from benchmarks.baselines import minimal_loop
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import time_call
from benchmarks.common.training_trials import TrainingBenchmarkTask, audit_trial, average_trials
from casemate.runtime.device import has_fast_bf16

MADRY_EPOCHS, FBF_EPOCHS = 3, 10
WARM_UP_EXAMPLES = 512
# `budget` is a soft limit, so it is set slightly below the time allowed.
BUDGET_FRACTION = 0.96
RESULT_HEADINGS = [
    f"{library} {metric}"
    for library in ("ART", "Casemate")
    for metric in ("s", "clean %", "robust %")
]


def compare_trainers(
    task: TrainingBenchmarkTask,
    args: argparse.Namespace,
    madry_fraction: float,
    fbf_fraction: float,
) -> None:
    """Run the default recipe in a fraction of each ART trainer's measured time."""
    madry = partial(peers.train_madry, epochs=MADRY_EPOCHS, attack_batch=args.attack_batch)
    trainers = {
        "Madry PGD": (madry, madry_fraction),
        "FBF": (partial(peers.train_fbf, epochs=FBF_EPOCHS), fbf_fraction),
    }
    print_headings("ART trainer", "Seed", *RESULT_HEADINGS, "Times faster", "Events")
    for name, (train, fraction) in trainers.items():
        if args.trainer not in (None, name):
            continue
        pairs = []
        for seed in args.seeds:
            model = task.build_network(seed)
            peer_seconds, _ = time_call(train, model, task.x, task.y, task.threat.eps)
            seconds, run = _time_harden(
                task, seed, budget=BUDGET_FRACTION * fraction * peer_seconds
            )
            peer = audit_trial(task, model, peer_seconds, args.effort)
            ours = audit_trial(task, run.model, seconds, args.effort)
            pairs.append((peer, ours))
            events = ", ".join(event.id for event in run.history.events) or "none"
            print_row(
                name,
                seed,
                *peer.format_cells(),
                *ours.format_cells(),
                f"{peer_seconds / seconds:.1f}",
                events,
            )
        peer, ours = map(average_trials, zip(*pairs, strict=True))
        ratio = f"{peer.seconds / ours.seconds:.1f}"
        print_row(name, "mean", *peer.format_cells(), *ours.format_cells(), ratio, "")


def benchmark_speed(task: TrainingBenchmarkTask, args: argparse.Namespace) -> None:
    """Run the default recipe in 1/40 of Madry PGD's time and 1/10 of FBF's."""
    compare_trainers(task, args, 1 / 40, 1 / 10)


def benchmark_equal_time(task: TrainingBenchmarkTask, args: argparse.Namespace) -> None:
    """Run the default recipe in the time of each ART trainer."""
    compare_trainers(task, args, 1, 1)


def benchmark_epoch(task: TrainingBenchmarkTask, args: argparse.Namespace) -> None:
    """Time one epoch of pgd-at and of trades, with the same settings in both libraries."""
    attack = {"steps": peers.PGD_STEPS, "step_size": peers.PGD_STEP_SIZE}
    configurations = {
        "pgd-at": (peers.train_madry, cm.methods.PgdAt(**attack)),
        "trades": (peers.train_trades, cm.methods.Trades(beta=peers.TRADES_BETA, **attack)),
    }
    settings = {
        "epochs": 1,
        "batch_size": peers.BATCH_SIZE,
        "optimiser": partial(torch.optim.Adam, lr=peers.ADAM_LEARNING_RATE),
        "scheduler": "constant",
        "ramp": 0,
    }
    columns = [*RESULT_HEADINGS, "Times faster", "Times faster without bf16"]
    print_headings("Method", "Seed", *columns)
    for name, (train, method) in configurations.items():
        for seed in args.seeds:
            model = task.build_network(seed)
            peer_seconds, _ = time_call(train, model, task.x, task.y, task.threat.eps, 1)
            harden = partial(_time_harden, task, seed, hold_out=False, method=method, **settings)
            (seconds, run), (without_bf16, _) = harden(), harden(bf16=False)
            peer = audit_trial(task, model, peer_seconds, args.effort)
            ours = audit_trial(task, run.model, seconds, args.effort)
            ratios = (f"{peer_seconds / duration:.2f}" for duration in (seconds, without_bf16))
            print_row(name, seed, *peer.format_cells(), *ours.format_cells(), *ratios)


def benchmark_overhead(task: TrainingBenchmarkTask, args: argparse.Namespace) -> None:
    """Compare a `harden` call with a minimal loop that does not validate."""
    configurations = {
        "fast": (cm.methods.Fast(step_size=1.25), 1, args.epochs),
        "pgd-at": (cm.methods.PgdAt(steps=10, step_size=0.25), 10, max(1, args.epochs // 5)),
    }
    times = "Bare s", "Bare with shortcuts s", "Engine s", "Engine with validation s"
    metrics = "Over bare %", "Over bare with shortcuts %", "Bare robust %", "Engine robust %"
    print_headings("Method", "Epochs", "Seed", *times, *metrics)
    for name, (method, steps, epochs) in configurations.items():
        options = {"eps": task.threat.eps, "steps": steps, "step_size": method.step_size}
        loop = partial(
            minimal_loop.train_minimal_loop, x=task.x, y=task.y, epochs=epochs, **options
        )
        settings = {
            "method": method,
            "epochs": epochs,
            "batch_size": minimal_loop.BATCH_SIZE,
            "ramp": 0,
        }
        rows = []
        for seed in args.seeds:
            loop_seconds, _ = time_call(loop, task.build_network(seed), fast_backward=False)
            fast_loop_seconds, _ = time_call(
                loop, model := task.build_network(seed), fast_backward=True
            )
            harden = partial(_time_harden, task, seed, hold_out=False, **settings)
            (engine_seconds, _), (validated_seconds, run) = harden(validation_size=1), harden()
            overheads = [
                100 * (engine_seconds / duration - 1)
                for duration in (loop_seconds, fast_loop_seconds)
            ]
            robust = [100 * audit_trial(task, m, 0, args.effort).robust for m in (model, run.model)]
            rows.append(
                [
                    loop_seconds,
                    fast_loop_seconds,
                    engine_seconds,
                    validated_seconds,
                    *overheads,
                    *robust,
                ]
            )
            print_row(name, epochs, seed, *(f"{value:.1f}" for value in rows[-1]))
        medians = map(median, zip(*rows, strict=True))
        print_row(name, epochs, "median", *(f"{value:.1f}" for value in medians))


def _time_harden(
    task: TrainingBenchmarkTask, seed: int, hold_out: bool = True, **options
) -> tuple[float, cm.Run]:
    model, splits = task.build_network(seed), task.build_splits(hold_out=hold_out)
    return time_call(cm.harden, model, splits, task.threat, device="cpu", seed=seed, **options)


def _warm_up(task: TrainingBenchmarkTask) -> None:
    """Run each trainer once, to exclude torch's lazy imports from the first measurement."""
    subset = replace(task, x=task.x[:WARM_UP_EXAMPLES], y=task.y[:WARM_UP_EXAMPLES])
    for train in (peers.train_madry, peers.train_fbf, peers.train_trades):
        train(subset.build_network(0), subset.x, subset.y, subset.threat.eps, 1)
    _time_harden(subset, 0, method="standard", epochs=1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in (benchmark_speed, benchmark_equal_time, benchmark_epoch, benchmark_overhead):
        command = commands.add_parser(
            run.__name__.removeprefix("benchmark_").replace("_", "-"), help=run.__doc__
        )
        command.set_defaults(run=run)
        command.add_argument("train", help="the training images: an IDX or .npz file")
        command.add_argument("test", help="the test images")
        command.add_argument("--eps", default="0.1", help="the L∞ budget, such as 8/255")
        command.add_argument("--limit", type=int, help="the maximum number of training examples")
        command.add_argument("--examples", type=int, default=2000, help="how many to audit")
        command.add_argument("--effort", default="standard", help="the effort of the audits")
        command.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
        if run in (benchmark_speed, benchmark_equal_time):
            command.add_argument("--trainer", choices=["Madry PGD", "FBF"], help="by default both")
            help_text = "the batch of Madry PGD's attack; ART's own default, 32, is slower"
            command.add_argument(
                "--attack-batch", type=int, default=peers.BATCH_SIZE, help=help_text
            )
        if run is benchmark_overhead:
            command.add_argument("--epochs", type=int, default=10, help="pgd-at gets a fifth")
    args = parser.parse_args(arguments)

    task = TrainingBenchmarkTask.from_files(
        args.train, args.test, args.eps, args.limit, args.examples
    )
    precision = "fast" if has_fast_bf16(torch.device("cpu")) else "no fast"
    print(f"{platform.machine()}, {precision} bf16, {torch.get_num_threads()} threads, ", end="")
    print(f"torch {torch.__version__}; {args.effort} audits of {len(task.test[0]):,} examples")
    _warm_up(task)
    print(f"\n{task.name}\n")
    args.run(task, args)


if __name__ == "__main__":
    main()
