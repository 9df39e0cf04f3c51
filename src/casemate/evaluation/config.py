"""The options of an audit, and the attacks that they select."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.black_box.greedy import Greedy
from casemate.attacks.black_box.hop_skip_jump import HopSkipJump
from casemate.attacks.black_box.random_noise import RandomNoise
from casemate.attacks.black_box.square import Square
from casemate.attacks.gradient.apgd import ApgdCe, ApgdT
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.problem import UnsupportedProblemError
from casemate.attacks.suites import strongest_for
from casemate.attacks.text.word_swap import Pwws, WordSearch
from casemate.errors import CasemateError, require_choice
from casemate.evaluation.effort import EFFORTS, Effort, EffortName
from casemate.evaluation.search.black_box import TARGET_COUNT, TargetedSquare
from casemate.registry import get_registered_id
from casemate.tasks.base import Task
from casemate.tasks.classification import Classification
from casemate.threats.balls import L1Ball, L2Ball, LinfBall
from casemate.threats.base import ContinuousRegion, DiscreteRegion, Region
from casemate.threats.text.word_swap import WordRegion

GradientChoice = Literal["auto", "own"]

SEARCHABLE_REGIONS = (LinfBall, L2Ball, L1Ball)
WORD_SEARCHES = {
    "quick": WordSearch(beam=1, exhaustive=200),
    "standard": WordSearch(),
    "thorough": WordSearch(beam=32, exhaustive=100_000),
}

_ALLOWED_KNOWLEDGE: dict[str, tuple[str, ...]] = {
    "white-box": get_args(Knowledge),
    "scores": ("scores", "labels", "transfer"),
    "labels": ("labels", "transfer"),
    "transfer": ("transfer",),
}


@dataclass(frozen=True)
class AuditConfig:
    """The options of an audit that can change its result.

    Attributes:
        attack: The only attack to run, in place of the default search.
        gradient: Whether that attack follows the best surrogate, or the model's own gradient.
    """

    attack: Attack | None = None
    effort_name: EffortName = "standard"
    knowledge: Knowledge = "white-box"
    distances: bool = False
    seed: int = 0
    gradient: GradientChoice = "auto"
    task: Task[Any] = field(default_factory=Classification)

    def __post_init__(self) -> None:
        require_choice("effort", self.effort_name, EFFORTS)
        require_choice("knowledge", self.knowledge, _ALLOWED_KNOWLEDGE)
        require_choice("gradient", self.gradient, get_args(GradientChoice))
        if self.gradient == "own" and not self.attack:
            raise CasemateError("gradient='own' applies to a named attack; give `attack` too.")
        if self.attack and self.attack.knowledge not in _ALLOWED_KNOWLEDGE[self.knowledge]:
            raise CasemateError(
                f"The attack {get_registered_id(self.attack)} needs more knowledge than "
                f"{self.knowledge!r}; set knowledge={self.attack.knowledge!r}, or change `attack`."
            )

    @property
    def effort(self) -> Effort:
        return EFFORTS[self.effort_name]

    def copy_with_quick_effort(self) -> Self:
        """Return the config for side measurements, which are repeated at many radii."""
        return replace(self, effort_name="quick", distances=False)

    def copy_for_cross_check(self) -> Self:
        """Return the config for a short default search, which checks a chosen attack."""
        return replace(self.copy_with_quick_effort(), attack=None, gradient="auto")

    @property
    def uses_own_gradient(self) -> bool:
        return bool(self.attack and (self.gradient == "own" or self.attack.uses_own_gradient))

    def has_gradients(self, region: Region) -> bool:
        return self.knowledge == "white-box" and isinstance(region, ContinuousRegion)

    def can_search(self, region: Region) -> bool:
        """Return whether `BudgetedSearch` applies to `region`."""
        return self.has_gradients(region) and isinstance(region, SEARCHABLE_REGIONS)

    def list_attacks(self, region: Region) -> list[Attack]:
        """List the attacks on `region`, in order, for when `BudgetedSearch` does not apply."""
        if self.attack:
            return [self.attack]
        if self.knowledge == "labels":
            return self.list_decision_based_attacks(region)
        if self.knowledge == "scores" or isinstance(region, WordRegion):
            return self.list_score_based_attacks(region)
        return _list_suite(region)

    def list_score_based_attacks(self, region: Region) -> list[Attack]:
        if isinstance(region, SEARCHABLE_REGIONS):
            queries = self.effort.queries
            targeted = (TargetedSquare(rank, queries // 5) for rank in range(TARGET_COUNT))
            return [Square(queries=queries), *targeted]
        if isinstance(region, WordRegion):
            return [Pwws(), WORD_SEARCHES[self.effort_name]]
        suite = [attack for attack in _list_suite(region) if attack.knowledge != "white-box"]
        if isinstance(region, DiscreteRegion):
            return suite or [Greedy()]
        return suite or [RandomNoise(samples=self.effort.queries)]

    def list_decision_based_attacks(self, region: Region) -> list[Attack]:
        # Random noise needs only the decisions.
        noise = RandomNoise(samples=self.effort.cross_check_queries)
        return [noise, HopSkipJump()] if isinstance(region, LinfBall | L2Ball) else [noise]


def _list_suite(region: Region) -> list[Attack]:
    try:
        return list(strongest_for(region))
    except UnsupportedProblemError:
        # A custom region gets the attacks that support any region.
        if isinstance(region, DiscreteRegion):
            return [Greedy()]
        return [Pgd(steps=100, restarts=3), ApgdCe(), ApgdT()]
