"""Default attacks for training and validation, for both continuous and discrete threats."""

from dataclasses import dataclass

from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.black_box.greedy import Greedy
from casemate.attacks.gradient.pgd import Fgsm, Pgd
from casemate.attacks.problem import Problem
from casemate.threats.base import DiscreteRegion


@dataclass(frozen=True)
class RegionDispatchAttack(Attack):
    """Runs `discrete` on a `DiscreteRegion`, and `continuous` on any other region."""

    continuous: Attack
    discrete: Attack

    def run(self, problem: Problem) -> Tensor:
        is_discrete = isinstance(problem.region, DiscreteRegion)
        return (self.discrete if is_discrete else self.continuous).run(problem)


def build_multi_step_attack(
    steps: int, step_size: float | None = None, random_start: bool = True
) -> Attack:
    """Return PGD's last iterate after `steps` steps, or as many greedy moves if discrete."""
    pgd = Pgd(steps=steps, step_size=step_size, random_start=random_start, keep_best=False)
    return RegionDispatchAttack(pgd, Greedy(steps=steps))


ONE_STEP_ATTACK = RegionDispatchAttack(Fgsm(exact=False), Greedy(steps=1))

# The fewest steps from a random start that reliably undo catastrophic overfitting.
FALLBACK_ATTACK = build_multi_step_attack(5)
