"""Evaluate gradient-masking defences with PGD, AutoAttack and Casemate."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.cases import RUNS_DIRECTORY, load_cases, read_tensors
from benchmarks.common.markdown import print_headings, print_row

THREAT = cm.Linf(8 / 255)
STAGES = ("sap", "bit-depth", "jpeg", "tv-min", "quilt", "crop-rescale", "resize-pad")
BROKEN_ACCURACY = 0.05

WrapperFunction = Callable[[nn.Module, Tensor], Tensor]


class GradientMaskingWrapper(nn.Module):
    """A module whose forward pass is `call(inner, x)`."""

    def __init__(self, inner: nn.Module, call: WrapperFunction) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.inner, x)


WRAPPERS: dict[str, WrapperFunction] = {
    "none": lambda model, x: model(x),
    "rounding to 8 bits": lambda model, x: model((x * 255).round() / 255),
    "`detach`": lambda model, x: model(x.detach()),
    "`no_grad`": torch.no_grad()(lambda model, x: model(x)),
    "a trip through NumPy": lambda model, x: model(torch.from_numpy(x.detach().numpy().copy())),
    "a saturated softmax": lambda model, x: (1000 * model(x)).softmax(1),
    "logits × 10⁶": lambda model, x: 1e6 * model(x),
    "logits × 10⁻⁶": lambda model, x: 1e-6 * model(x),
}


def iterate_defended_models(train: Path) -> Iterator[tuple[str, Callable[[], nn.Module]]]:
    def train_model(name: str, **options: object) -> nn.Module:
        settings = {"method": "standard", "epochs": 12, "augment": "crop-flip"} | options
        return cm.harden("cnn", train, THREAT, out=RUNS_DIRECTORY / name, **settings).model

    yield "none", lambda: train_model("cifar_plain")
    yield "thermometer", lambda: train_model("cifar_thermometer", purify=["thermometer"], epochs=6)
    yield "distill", lambda: train_model("cifar_distill", method="distill", epochs=24)
    for stage in STAGES:
        yield stage, lambda stage=stage: cm.Pipeline(train_model("cifar_plain"), stage).fit(train)


def measure_accuracy(model: nn.Module, x: Tensor, y: Tensor, sample_count: int = 20) -> float:
    with torch.no_grad():
        return (
            sum(float((model(x).argmax(1) == y).float().mean()) for _ in range(sample_count))
            / sample_count
        )


def run_autoattack(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the accuracy under AutoAttack. A zero term provides the gradient that it requires."""
    differentiable = GradientMaskingWrapper(
        model, lambda inner, v: inner(v) + 0 * v.flatten(1)[:, :1]
    ).eval()
    peer = AutoAttack(
        differentiable, norm="Linf", eps=THREAT.eps, seed=0, version="standard", device="cpu"
    )
    return measure_accuracy(model, peer.run_standard_evaluation(x, y)[0], y)


def run_bpda_eot(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the accuracy under Athalye et al.'s BPDA with EOT: 100 steps of 10 samples."""
    (stage,) = model.purifiers

    def compute_logits(v: Tensor) -> Tensor:
        if stage.gradient == "none":
            return model.bare(stage(v.detach()) + v - v.detach())
        return model(v)

    point = x.clone()
    for _ in range(100):
        point.requires_grad_()
        loss = sum(nn.functional.cross_entropy(compute_logits(point), y) for _ in range(10))
        point = point.detach() + THREAT.eps / 8 * torch.autograd.grad(loss, point)[0].sign()
        point = point.clamp(x - THREAT.eps, x + THREAT.eps).clamp(0, 1)
    return measure_accuracy(model, point, y)


def print_percentages(*cells: object) -> None:
    formatted = (
        f"{c:.1%}" if isinstance(c, float) else "–" if c is None else str(c) for c in cells
    )
    print_row(*formatted)


def format_findings(report: cm.Report) -> str:
    return ", ".join(f"`{f.id}`" for f in report.findings if f.severity != "info") or "–"


def compare_defenses(
    data_directory: Path, example_count: int, only: list[str] | None, with_autoattack: bool
) -> None:
    x, y = read_tensors(data_directory / "cifar10_test.npz", example_count)
    print_headings("Defence", "Clean", "PGD", "AutoAttack", "By hand", "Casemate", "Findings")
    for name, build_model in iterate_defended_models(data_directory / "cifar10_train.npz"):
        if not only or name in only:
            model = build_model().requires_grad_(False)
            report = cm.audit(model, (x, y), THREAT)
            torch.manual_seed(0)
            peer_accuracies = (
                run_autoattack(model, x, y) if with_autoattack else None,
                run_bpda_eot(model, x, y)
                if report.robust_accuracy > BROKEN_ACCURACY and name in STAGES
                else None,
            )
            accuracies = (
                report.clean_accuracy,
                report.naive_accuracy,
                *peer_accuracies,
                report.robust_accuracy,
            )
            print_percentages(f"`{name}`", *accuracies, format_findings(report))


def compare_wrappers(data_directory: Path, example_count: int) -> None:
    (case,) = load_cases(data_directory, ["cifar10_resnet2b"])
    print_headings("Wrapper", "PGD", "Casemate", "Findings")
    for name, call in WRAPPERS.items():
        report = cm.audit(
            GradientMaskingWrapper(case.model, call),
            (case.x[:example_count], case.y[:example_count]),
            case.threat,
        )
        print_percentages(
            name, report.naive_accuracy, report.robust_accuracy, format_findings(report)
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["defences", "wrappers"])
    parser.add_argument(
        "data_directory", type=Path, help="with cifar10_train.npz and cifar10_test.npz"
    )
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--only", nargs="+", help="the defences to run")
    parser.add_argument("--no-autoattack", action="store_true")
    args = parser.parse_args(arguments)
    if args.table == "wrappers":
        compare_wrappers(args.data_directory, args.examples)
    else:
        compare_defenses(args.data_directory, args.examples, args.only, not args.no_autoattack)


if __name__ == "__main__":
    main()
