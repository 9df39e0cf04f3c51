"""Compare `cm.certify` with ART at one radius, with equal confidence and maximum sample count."""

import argparse

import numpy as np
import torch
from art.estimators.certification.randomized_smoothing import PyTorchRandomizedSmoothing
from scipy.stats import beta
from torch import nn

import casemate as cm
from benchmarks.common.markdown import print_headings, print_row
from benchmarks.common.measurement import time_call
from casemate.data.reading import DEFAULT_DATA
from casemate.methods import Gaussian
from casemate.reports.proportion import Proportion
from casemate.reports.rendering.formatting import format_interval

SIGMA, ALPHA, SELECTION_SAMPLES = 0.25, 0.001, 100
# ART's default of 32 would slow it down.
ART_BATCH_SIZE = 512


class ArtSmoothing(PyTorchRandomizedSmoothing):
    def _lower_confidence_bound(self, n_class_samples: int, n_total_samples: int) -> float:
        """Return ART's Clopper-Pearson bound without statsmodels. Called once per example."""
        miss_count = n_total_samples - n_class_samples
        return beta.ppf(self.alpha, n_class_samples, miss_count + 1) if n_class_samples else 0.0


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--draws", type=int, default=10_000)
    parser.add_argument("--radius", type=float, nargs="+", default=[0.25, 0.5])
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args(arguments)
    method = Gaussian(sigma=SIGMA)
    run = cm.harden("cnn", DEFAULT_DATA, "l2:0.5", method=method, epochs=args.epochs, device="cpu")
    batch = run.read_splits().test.take(torch.arange(args.examples))
    x, y = batch.x.contiguous(), batch.targets

    art = ArtSmoothing(
        run.model,
        nn.CrossEntropyLoss(),
        tuple(x.shape[1:]),
        len(run.classes),
        device_type="cpu",
        sample_size=SELECTION_SAMPLES,
        scale=SIGMA,
        alpha=ALPHA,
    )
    np.random.seed(0)
    # Warm up the kernels that both libraries use.
    art.certify(x[:1].numpy(), ART_BATCH_SIZE, ART_BATCH_SIZE)
    art_seconds, (classes, radii) = time_call(art.certify, x.numpy(), args.draws, ART_BATCH_SIZE)
    art_radii = torch.as_tensor(np.where(classes == y.numpy(), radii, 0))

    print(f"{len(x)} examples, sigma {SIGMA}, alpha {ALPHA}, at most {args.draws:,} draws\n")
    print_headings(
        "Radius", "Tool", "Certified", "95% interval", "Mean draws", "Seconds", "Speed-up"
    )
    for radius in args.radius:
        options = {
            "radius": radius,
            "draws": args.draws,
            "selection": SELECTION_SAMPLES,
            "alpha": ALPHA,
        }
        seconds, certificate = time_call(cm.certify, run.model, (x, y), SIGMA, **options)
        for tool, tool_radii, draws, elapsed in (
            ("ART", art_radii, args.draws, art_seconds),
            ("Casemate", certificate.radii, certificate.draws.float().mean(), seconds),
        ):
            certified = Proportion(int((tool_radii > radius).sum()), len(x))
            cost = (
                f"{SELECTION_SAMPLES + draws:,.0f}",
                f"{elapsed:.2f}",
                f"{art_seconds / elapsed:.1f}",
            )
            print_row(
                f"{radius:g}", tool, f"{certified.value:.1%}", format_interval(certified), *cost
            )


if __name__ == "__main__":
    main()
