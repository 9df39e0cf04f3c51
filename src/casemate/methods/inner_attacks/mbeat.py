"""Training on the pooled output of several attacks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from casemate.attacks.base import Attack
from casemate.attacks.problem import UnsupportedProblemError
from casemate.attacks.verification import generate_candidates
from casemate.data.batch import Batch
from casemate.engine import Method, Session
from casemate.errors import CasemateError, require_number
from casemate.methods.registration import register_other_adversary_method
from casemate.registry import build_component, get_entry, get_registered_id
from casemate.runtime.constraints import PositiveInt

# Its multiples are equidistributed modulo 1, so rounding favours no attack over a run.
GOLDEN_RATIO = (1 + 5**0.5) / 2


@register_other_adversary_method(
    "mbeat",
    paper="after Qin et al. 2019",
    cost="up to steps + 1 passes",
    standing="baseline",
    departs="The attacks split each batch and run against the current weights. JSMA and L-BFGS "
    "support only L0 and L2 balls, so the default pool replaces them.",
)
@dataclass(frozen=True, kw_only=True)
class Mbeat(Method):
    """Split each batch among several attacks, and train on all of their outputs.

    In a union, each attack cycles through the members that it supports, so fgsm, pgd, jsma and
    lbfgs can be pooled against linf:0.1,l0:10,l2:1.

    Args:
        attacks: Ids from `casemate list attack`, or configured attacks.
        shares: Relative amount of data for each attack; by default equal.
        steps: Steps of each attack that is given by its id and takes steps.
    """

    attacks: Sequence[str | Attack] = ("fgsm", "pgd", "mi-fgsm", "apgd-dlr")
    shares: Sequence[float] | None = None
    steps: PositiveInt = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        attacks = self.attacks if isinstance(self.attacks, list | tuple) else ()
        if not attacks or not all(isinstance(attack, str | Attack) for attack in attacks):
            raise CasemateError(
                f"attacks must be a non-empty list of attack ids, got {self.attacks!r:.60}."
            )
        count = len(self.attack_instances)  # Building the attacks validates their ids.
        if self.shares is None:
            return
        shares = self.shares if isinstance(self.shares, list | tuple) else ()
        for share in shares:
            require_number("Each of shares", share)
        if len(shares) != count or not any(shares):
            raise CasemateError(
                f"shares must be {count} numbers, one per attack and not all zero, got "
                f"{self.shares!r:.60}."
            )

    @cached_property
    def attack_instances(self) -> list[Attack]:
        return [self._build_attack(a) if isinstance(a, str) else a for a in self.attacks]

    def partition_batch(self, batch_size: int, step: int) -> list[slice]:
        """Return each attack's slice of `batch_size` examples at training step `step`."""
        totals = list(accumulate(self.shares or [1] * len(self.attack_instances), initial=0))
        ends = [int(total / totals[-1] * batch_size + step * GOLDEN_RATIO % 1) for total in totals]
        return [slice(start, end) for start, end in pairwise(ends)]

    def perturb(self, session: Session, batch: Batch) -> Batch:
        chunks = map(batch.select, self.partition_batch(len(batch), session.step))
        with session.model.freeze_module():
            pairs = zip(self.attack_instances, chunks, strict=True)
            inputs = [_attack_batch(session, *pair) for pair in pairs if len(pair[1])]
        return batch.with_inputs(torch.cat(inputs))

    def _build_attack(self, attack_id: str) -> Attack:
        """Build `attack_id` for training: few steps, fast precision and no early stopping."""
        options = {"steps": self.steps, "exact": False, "keep_best": False, "stop_early": False}
        parameters = signature(get_entry("attack", attack_id).factory).parameters
        supported = {name: value for name, value in options.items() if name in parameters}
        return build_component("attack", attack_id, **supported)


def _attack_batch(session: Session, attack: Attack, batch: Batch) -> Tensor:
    members = session.threat.members
    for index in range(session.step, session.step + len(members)):
        problem = session.problem(batch, threat=members[index % len(members)])
        with suppress(UnsupportedProblemError):
            return problem.region.render(generate_candidates(attack, problem).detach()).x
    raise UnsupportedProblemError(
        f"its attack {get_registered_id(attack)} cannot search {session.full_threat}"
    )
