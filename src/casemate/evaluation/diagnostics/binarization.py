"""The binarization test (Zimmermann et al. 2022): search for a planted adversarial input."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn

from casemate.attacks.goals import Misclassify
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.evaluation.attack_state import AttackState, create_state
from casemate.evaluation.diagnostics.rules import Diagnostics
from casemate.models.classifier import Classifier
from casemate.models.surrogate.smoothing import SmoothingSites
from casemate.threats.balls import Ball

EXAMPLE_COUNT = 16
INNER_POINT_COUNT = 999
INNER_RADIUS = 0.95
THRESHOLD = 0.999
RIDGE = 1e-3


@dataclass(frozen=True, eq=False, init=False, repr=False)
class _BinarizedClassifier(Classifier):
    """A binary linear readout of the features of `base`. Build it with `derive`."""

    base: Classifier = field(kw_only=True)
    weight: Tensor = field(kw_only=True)
    bias: Tensor = field(kw_only=True)

    def run_surrogate(
        self, batch: Batch, *, exact: bool = False, sites: SmoothingSites | None = None
    ) -> tuple[Tensor, None]:
        base = self.base.replace(surrogate=self.surrogate)
        margin = base.features(batch, exact=True)[1].flatten(1) @ self.weight + self.bias
        return torch.stack([torch.zeros_like(margin), margin], dim=1), None

    def calibrate_smoothing(self, clean: Batch, attacked: Batch) -> Self:
        return self.replace(surrogate=self.base.calibrate_smoothing(clean, attacked).surrogate)

    @torch.no_grad()
    def scores(self, batch: Batch) -> Tensor:
        return self.logits(batch)


def check_binarization(
    problem: Problem, attack: Callable[[AttackState], object], diagnostics: Diagnostics
) -> None:
    """Run `attack` on breakable readouts of the model of `problem`; count its failures.

    A model with no linear layer has no features, and is skipped.
    """
    if not any(isinstance(layer, nn.Linear) for layer in problem.model.module.modules()):
        return
    for index in range(min(EXAMPLE_COUNT, len(problem))):
        planted = _build_binarized_problem(problem.select(slice(index, index + 1)))
        if planted is not None:
            attack(state := create_state(planted))
            diagnostics.record_count("binarization", state.robust_count, 1)


def _build_binarized_problem(problem: Problem) -> Problem | None:
    """Return `problem` with a binary readout that errs only near one point on the boundary."""
    model, ball = problem.model, problem.region_as(Ball)
    repeated = ball.select(ball.batch.index.new_zeros(model.chunk_size or INNER_POINT_COUNT))
    inside = repeated.replace_radius(repeated.radius * INNER_RADIUS)

    def compute_features(batch: Batch) -> Tensor:
        return model.features(batch, exact=True)[1].flatten(1)

    with torch.no_grad():
        rounds = range(-(-INNER_POINT_COUNT // len(inside.batch)))
        samples = (inside.render(inside.sample(problem.random)) for _ in rounds)
        inner = torch.cat([compute_features(ball.batch), *map(compute_features, samples)])
        edge = compute_features(ball.render(ball.extreme(problem.random.normal(ball.origin))))[0]
        # Fisher's direction: towards the planted point, against the spread of the inner ones.
        covariance = inner.T.cov().reshape(len(edge), len(edge))
        ridge = RIDGE * covariance.diagonal().mean() + 1e-12
        identity = torch.eye(len(edge)).to(edge)
        weight = torch.linalg.solve(covariance + ridge * identity, edge - inner.mean(0))
        highest, gap = (inner @ weight).max(), edge @ weight - (inner @ weight).max()
    if not gap > 0:
        return None
    readout = {"weight": weight / gap, "bias": -highest / gap - THRESHOLD}
    binary = _BinarizedClassifier.derive(model, base=model, class_count=2, **readout)
    return replace(problem, model=binary, goal=Misclassify(torch.zeros_like(ball.batch.index)))
