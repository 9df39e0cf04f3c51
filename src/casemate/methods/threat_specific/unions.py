"""Training against several threats at once."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from casemate.attacks.gradient.apgd import ApgdCe
from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.engine.default_attacks import build_multi_step_attack
from casemate.methods.registration import register_union_method
from casemate.methods.shared.forward_passes import concatenate_batches
from casemate.methods.shared.session_utils import get_cpu_state, is_misclassified
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.randomness import Randomness, derive_seed
from casemate.runtime.rows import select_per_example
from casemate.threats import L1, L2, Linf, Threat
from casemate.threats.balls import Ball

UnionStrategy = Literal["steepest", "max", "average"]

# Reading the sampling weights synchronises with the device and the other processes.
SYNC_INTERVAL = 16


@register_union_method(
    "msd",
    paper="Maini et al. 2020",
    cost="steps × (1 + threats / 2) passes",
    standing="holds up",
    departs="20 longer steps in place of 50; the L1 step is a projected gradient.",
)
@dataclass(frozen=True, kw_only=True)
class Msd(Method):
    """Multi steepest descent: each attack step uses the Lp ball that raises the loss most.

    Args:
        combine: steepest, or a baseline that attacks each threat separately and needs no balls: max
            trains on the worst result for each example, and average on all of them.
        steps: Number of attack steps.
        step_size: Step size, as a fraction of each threat's epsilon; by default 5 / steps.
    """

    accumulates: ClassVar[bool] = True

    combine: UnionStrategy = "steepest"
    steps: PositiveInt = 20
    step_size: NonNegativeFloat | None = None

    def perturb(self, session: Session, batch: Batch) -> Batch:
        """Attack `batch`. With `average`, return one version per threat, concatenated."""
        attack = build_multi_step_attack(self.steps, self._step_size)
        if self.combine == "max":
            return session.attack(batch, attack)
        with session.model.freeze_module():
            if self.combine == "steepest":
                return batch.with_inputs(self._run_steepest_ascent(session, batch))
            problems = [session.problem(batch, threat=member) for member in session.threat.members]
            return concatenate_batches(*[p.region.render(attack.run(p)) for p in problems])

    def step(self, session: Session, batch: Batch) -> None:
        adversarial = self.perturb(session, batch)
        session.learn(concatenate_batches(*[batch] * (len(adversarial) // len(batch))), adversarial)

    def _run_steepest_ascent(self, session: Session, batch: Batch) -> Tensor:
        problems = [session.problem(batch, threat=member) for member in session.threat.members]
        balls = [problem.region_as(Ball) for problem in problems]
        # A ball's points are the inputs themselves, so one problem can score them all.
        problem, point = problems[0], batch.x
        best, best_loss = point, point.new_full((len(batch),), -torch.inf)
        for _ in range(self.steps):
            gradient = problem.slope(point).gradient
            moves = torch.stack([ball.ascend(point, gradient, self._step_size) for ball in balls])
            losses = torch.stack([problem.value(move, exact=False).loss for move in moves])
            loss, norm = losses.max(0)
            point = moves[norm, torch.arange(len(batch), device=point.device)]
            best = select_per_example(loss >= best_loss, point, best)
            best_loss = best_loss.fmax(loss)
        return best

    @property
    def _step_size(self) -> float:
        return 5 / self.steps if self.step_size is None else self.step_size


@register_union_method(
    "e-at",
    paper="Croce and Hein 2022",
    cost="steps + 3 passes",
    standing="holds up",
    departs="The sampling weights cover the whole run, and are read every 16 batches.",
)
@dataclass(frozen=True, kw_only=True)
class EAt(Method):
    """Attack each batch in one threat of a union, sampled in proportion to its error rate.

    The error rates cover all training so far. They are read every 16 batches, where the authors
    read them before each. An L2 ball inside the convex hull of the L∞ and L1 balls is skipped.

    Args:
        steps: Steps of APGD.
    """

    steps: PositiveInt = 10

    def prepare(self, session: Session) -> None:
        count = len(find_extreme_members(session.full_threat))
        # Start at one error in two trials, so that no threat's probability reaches zero.
        session.state["e-at.mistakes"] = torch.ones(count, device=session.device)
        session.state["e-at.tries"] = 2 * session.state["e-at.mistakes"]
        session.state["e-at.odds"] = torch.ones(count)

    def perturb(self, session: Session, batch: Batch) -> Batch:
        index = self.sample_threat_index(session)
        threat = session.threat.members[find_extreme_members(session.full_threat)[index]]
        problem = session.problem(batch, threat=threat)
        with session.model.freeze_module():
            point = ApgdCe(steps=self.steps, stop_early=False).run(problem)
            is_broken = is_misclassified(problem, point)
        session.state["e-at.mistakes"][index] += is_broken.sum()
        session.state["e-at.tries"][index] += len(batch)
        return problem.region.render(point)

    def sample_threat_index(self, session: Session) -> int:
        """Sample this step's index into the extreme members, identically in every process."""
        weights = get_cpu_state(session, "e-at.odds")
        if session.step % SYNC_INTERVAL == 0:
            errors, trials = session.state["e-at.mistakes"], session.state["e-at.tries"]
            session.ranks.average([errors, trials])
            weights.copy_(errors / trials)
        random = Randomness(derive_seed(session.recipe.seed, "e-at", session.step))
        return int(weights.multinomial(1, generator=random.generator))


def find_extreme_members(threat: Threat) -> list[int]:
    """Return the indices of `threat`'s members, except L2 balls inside the L∞ and L1 hull."""

    def get_max_epsilon(threat_type: type[Linf | L1]) -> float:
        radii = (m.scalar_eps or 0 for m in threat.members if isinstance(m, threat_type))
        return max(radii, default=0)

    covered = (get_max_epsilon(Linf) * get_max_epsilon(L1)) ** 0.5
    members = enumerate(threat.members)
    return [i for i, m in members if not (isinstance(m, L2) and 0 < (m.scalar_eps or 0) <= covered)]
