"""The leaderboard's entries, and the options of those that cannot use their defaults."""

from dataclasses import dataclass, field
from typing import Any

from casemate import methods
from casemate.registry import list_entries

# `budget` is a soft limit, so it is set below the two minutes allowed.
BUDGET = 100
# Methods whose default schedules exceed `BUDGET` on one thread.
TIME_LIMITED_IDS = {"msd", "pat", "rocl", "rotation", "tricks"}
UNION_METHOD_IDS = {"e-at", "msd"}
ADDON_BASE = "pgd-at"
PURIFIER_BUDGET = 40
# One prediction takes tens to thousands of passes, so a default audit takes hours.
EXCLUDED_IDS = {"defense-gan", "diffpure", "pixel-defend"}


@dataclass(frozen=True)
class LeaderboardEntry:
    """A method with its defaults, or `pgd-at` with one add-on.

    Attributes:
        needs_unlabelled: It needs unlabelled data, which is half of the same images.
        is_union: It is made for several norms, and trains against L1 as well.
        is_purifier: It trains a stage in front of an ordinary model, and is slow to attack.
    """

    name: str
    literature_status: str
    options: dict[str, Any] = field(default_factory=dict)
    needs_unlabelled: bool = False
    is_union: bool = False
    is_purifier: bool = False

    @property
    def footnote_marks(self) -> str:
        flags = {"ᵇ": "budget" in self.options, "ʰ": self.needs_unlabelled, "ᵘ": self.is_union}
        flags["ᵖ"] = self.is_purifier
        return "".join(mark for mark, applies in flags.items() if applies)


def build_leaderboard_entries() -> dict[str, LeaderboardEntry]:
    entries = [
        LeaderboardEntry(
            entry.id,
            str(entry.standing),
            {"method": entry.id} | _get_budget_options(entry.id),
            needs_unlabelled=entry.factory.pool_use == "needed",
            is_union=entry.id in UNION_METHOD_IDS,
        )
        for entry in list_entries("method")
        if "image" in entry.modalities and issubclass(entry.factory, methods.Method)
    ]
    entries += [
        LeaderboardEntry(
            f"{ADDON_BASE}+{entry.id}",
            str(entry.standing),
            {"method": ADDON_BASE, "addons": entry.id} | _get_budget_options(entry.id),
        )
        for entry in list_entries("addon")
    ]
    entries += [
        LeaderboardEntry(
            entry.id,
            str(entry.standing),
            {"method": entry.id, "budget": PURIFIER_BUDGET},
            is_purifier=True,
        )
        for entry in list_entries("method")
        if not issubclass(entry.factory, methods.Method) and entry.id not in EXCLUDED_IDS
    ]
    return {entry.name: entry for entry in entries}


def _get_budget_options(id: str) -> dict[str, int]:
    return {"budget": BUDGET} if id in TIME_LIMITED_IDS else {}
