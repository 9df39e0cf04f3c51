"""Adversarial examples in high dimensions: the concentric spheres of Gilmer et al. 2018.

A network learns to tell the unit sphere from one of radius 1.3. Its threshold is then set so that
it misclassifies 1% of the inner sphere, and gradient ascent on that sphere finds the nearest error.
"""

import argparse
from statistics import NormalDist, linear_regression

import torch
from torch import nn
from torch.nn.functional import normalize

import casemate as cm

OUTER_RADIUS = 1.3
ERROR_RATE = 0.01
STEP_SIZE = 0.001


class QuadraticActivation(nn.Module):
    def forward(self, x):
        return x.square()


def sample_sphere(count, dimension):
    return normalize(torch.randn(count, dimension))


def train_model(dimension, examples, activation):
    y = torch.arange(examples) % 2
    x = sample_sphere(examples, dimension) * OUTER_RADIUS ** y[:, None]
    network = nn.Sequential(nn.Linear(dimension, 512), activation(), nn.Linear(512, 2))
    no_threat = cm.L2(0, bounds=(-OUTER_RADIUS, OUTER_RADIUS))
    return cm.harden(network, (x, y), no_threat, method="standard", epochs=3, device="cpu").model


def compute_margin(model, x):
    return model(x).diff()[:, 0]


def measure_median_distance(model, threshold, start):
    """Run gradient ascent on the sphere from `start`, until half the points are misclassified."""
    x = start.clone()
    for _ in range(round(2 / STEP_SIZE)):
        score = compute_margin(model, x.requires_grad_())
        (gradient,), x = torch.autograd.grad(score.sum(), x), x.detach()
        is_correct = score <= threshold
        if is_correct.float().mean() < 0.5:
            break
        tangent = normalize(gradient - x * (gradient * x).sum(1, keepdim=True))
        x = normalize(x + STEP_SIZE * tangent * is_correct[:, None])
    return float((x - start).norm(dim=1).masked_fill(is_correct, torch.inf).median())


def compute_distance_bound(dimension):
    """Return the upper bound on the median distance, attained if the errors form one cap."""
    return NormalDist().inv_cdf(1 - ERROR_RATE) / dimension**0.5


def main(
    activation=QuadraticActivation, dimensions=(25, 50, 100, 200, 400), examples=40_000, walks=200
):
    torch.manual_seed(0)
    distances = {}
    print("dimension  inner errors  outer errors  distance  best possible  distance × √dimension")
    for dimension in dimensions:
        model = train_model(dimension, examples, activation).requires_grad_(False)
        threshold = compute_margin(model, sample_sphere(examples, dimension)).quantile(
            1 - ERROR_RATE
        )
        test_inputs = sample_sphere(examples, dimension)
        inner = (compute_margin(model, test_inputs) > threshold).float().mean()
        outer = (compute_margin(model, OUTER_RADIUS * test_inputs) <= threshold).float().mean()
        distances[dimension] = distance = measure_median_distance(
            model, threshold, test_inputs[:walks]
        )
        print(
            f"{dimension:9}  {inner:12.2%}  {outer:12.2%}  {distance:8.3f}  "
            f"{compute_distance_bound(dimension):13.3f}  {distance * dimension**0.5:21.2f}"
        )
    power = linear_regression(*torch.tensor([*distances.items()]).log().T.tolist()).slope
    print(f"The distance scales as the dimension to the power {power:.2f}.")
    return distances, power


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--dimensions", type=int, nargs="+")
    parser.add_argument("--examples", type=int, help="training examples for each dimension")
    parser.add_argument("--walks", type=int)
    sizes = vars(parser.parse_args())
    for activation in (QuadraticActivation, nn.ReLU):
        print(f"\n{activation.__name__} units")
        main(activation, **sizes)
