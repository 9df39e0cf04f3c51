"""Finite differences that detect a part of the model for which a surrogate has no gradient."""

import torch
from torch import Tensor

from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import Randomness, fork_global_rng
from casemate.runtime.rows import compute_dot_products
from casemate.threats.balls import Ball

DIRECTION_COUNT = 5
STEP_SIZES = (0.5, 0.25)


def measure_unexplained_gradient(surrogate: Classifier, ball: Ball, seed: int) -> float:
    """Return the fraction of the margin's linear response that `surrogate`'s gradient misses.

    Only the response common to two step sizes counts, so discontinuities and noise add nothing.
    Directions towards other examples of `ball` reveal smooth features that white noise misses.
    """
    model = surrogate.replace_surrogate(is_aligned=False).replace_smoothing(0.0)
    model = model.replace_eot_samples(1)
    random, origin = Randomness(seed, model.device), ball.origin
    with fork_global_rng(seed, model.device):
        ranked = model.scores(ball.batch).nan_to_num().topk(2).indices
        goal = Misclassify(ranked[:, 0], "margin", ranked[:, 1])
    problem = Problem(model, ball, goal, random)
    with fork_global_rng(seed, model.device):
        gradient = problem.slope(origin, exact=True).gradient

    def measure_change(direction: Tensor, step_size: float) -> Tensor:
        points = [ball.ascend(origin, sign * direction, step_size) for sign in (1, -1)]
        losses = []
        for point in points:
            with fork_global_rng(seed, model.device):
                losses.append(problem.value(point).loss)
        predicted = compute_dot_products(gradient, points[0] - points[1])
        return torch.stack([losses[0] - losses[1], predicted])

    white = [random.normal(origin) for _ in range(DIRECTION_COUNT)]
    shifts = range(1, min(len(origin), DIRECTION_COUNT + 1))
    fractions = [0.0]
    for directions in filter(None, (white, [origin.roll(shift, 0) - origin for shift in shifts])):
        changes = [
            torch.cat([measure_change(direction, size) for direction in directions], 1)
            for size in STEP_SIZES
        ]
        actual, predicted = torch.stack(changes, 1).nan_to_num(0.0, 0.0, 0.0)
        scale = ((actual * predicted).sum() / predicted.square().sum()).nan_to_num().clamp_min(0)
        if (shared := actual.prod(0).sum()) > 0:
            fractions.append(float((actual - scale * predicted).prod(0).sum() / shared))
    return max(fractions)
