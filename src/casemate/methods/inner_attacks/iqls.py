"""An inner attack restricted to the grid of quantised pixel values."""

from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.attacks.gradient.pgd import resolve_step_size
from casemate.attacks.problem import Problem
from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.errors import CasemateError
from casemate.methods.registration import register_other_threat_method
from casemate.methods.shared.session_utils import require_norm_balls, take_sample_batch
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import flatten_examples, select_per_example, spread
from casemate.threats.balls import LinfBall

# In levels. Rounding must not remove the last level from an epsilon such as 8/255.
ROUNDING_TOLERANCE = 1e-3


@register_other_threat_method(
    "iqls",
    paper="after Guo et al. 2019",
    modalities=("image",),
    cost="steps + 2 passes",
    standing="baseline",
    departs="Built from a summary. The gradient proposes the moves, each spans several levels, "
    "and a move that fails is tried again on fewer pixels.",
)
@dataclass(frozen=True, kw_only=True)
class Iqls(Method):
    """Train on a greedy local search that moves pixels by integer numbers of grey levels.

    Requires an L∞ threat of at least one level.

    Args:
        steps: Number of moves to try.
        step_size: Step size, as a fraction of epsilon, rounded up to whole levels; by default 2.5 /
            steps.
        levels: Number of values that a pixel can take between its bounds.
    """

    steps: PositiveInt = 10
    step_size: NonNegativeFloat | None = None
    levels: Annotated[int, Interval(ge=2)] = 256

    def prepare(self, session: Session) -> None:
        require_norm_balls(session, allow_union=False)
        ball = session.full_threat.around(take_sample_batch(session))
        if not isinstance(ball, LinfBall) or not (self._compute_grid(ball)[1] >= 1).any():
            raise CasemateError(
                f"The method iqls cannot train against {session.full_threat}; use an L∞ epsilon of "
                f"at least one of the {self.levels} levels, raise levels, or use pgd-at."
            )

    def perturb(self, session: Session, batch: Batch) -> Batch:
        return session.attack(batch, self.run_attack)

    def run_attack(self, problem: Problem) -> Tensor:
        """From a random point of the grid, keep each move that raises the loss."""
        ball = problem.region_as(LinfBall)
        level, level_count = self._compute_grid(ball)
        low, high = ((end - ball.origin) / level for end in ball.point_bounds)
        low, high = (low - ROUNDING_TOLERANCE).ceil(), (high + ROUNDING_TOLERANCE).floor()
        stride = (level_count * resolve_step_size(self.steps, self.step_size)).ceil()

        def to_point(offset: Tensor) -> Tensor:
            return ball.project(torch.addcmul(ball.origin, offset, level))

        offset = low.lerp(high, problem.random.uniform(low)).round()
        loss, _, gradient = problem.slope(to_point(offset))
        failures = torch.zeros_like(loss)
        for _ in range(self.steps):
            move = torch.addcmul(offset, stride, gradient.sign()).clamp_(low, high).sub_(offset)
            gain = move * gradient
            # Each consecutive failure raises the gain that a pixel needs in order to move.
            moved_count = flatten_examples(move.sign().abs()).sum(1).clamp_min(1)
            threshold = failures * flatten_examples(gain).sum(1) / moved_count
            trial = torch.addcmul(offset, move, gain.ge_(spread(threshold, gain)))
            result = problem.slope(to_point(trial))
            is_better = result.loss > loss
            offset = select_per_example(is_better, trial, offset)
            gradient = select_per_example(is_better, result.gradient, gradient)
            loss, failures = loss.maximum(result.loss), (failures + 1) * ~is_better
        return to_point(offset)

    def _compute_grid(self, ball: LinfBall) -> tuple[Tensor, Tensor]:
        """Return each example's level size, and the number of full levels within its radius."""
        span = flatten_examples(ball.high - ball.low).amax(1)
        level = span.clamp_min(torch.finfo(ball.radius.dtype).eps) / (self.levels - 1)
        level_count = spread(ball.radius / level + ROUNDING_TOLERANCE, ball.origin).floor()
        return spread(level, ball.origin), level_count
