"""Limits on inference cost, as an untrusted stored pipeline controls every option."""

import math
from collections.abc import Sequence
from typing import Any

from casemate.defenses.purifiers.image.rescaling import PAPER_CROPS
from casemate.errors import CasemateError
from casemate.registry import list_entries

MAX_PURIFIERS, MAX_DETECTORS = 8, 16
MAX_PASSES = 10**6
# The options that multiply the cost of a stage or of the stages after it.
COST_OPTIONS = ("crops", "draws", "levels", "passes", "ratio", "restarts", "steps", "votes")


def require_bounded_cost(
    purify: Sequence[dict[str, Any]], detect: Sequence[dict[str, Any]]
) -> None:
    """Raise if the options in `purify` and `detect` multiply to too many passes per input."""
    if len(purify) > MAX_PURIFIERS or len(detect) > MAX_DETECTORS:
        raise CasemateError(
            f"The pipeline has {len(purify)} purifiers and {len(detect)} detectors; a stored "
            f"pipeline may have at most {MAX_PURIFIERS} and {MAX_DETECTORS}."
        )
    detector_passes = max(map(_estimate_passes, detect), default=1)
    if math.prod(map(_estimate_passes, purify)) * detector_passes > MAX_PASSES:
        raise CasemateError(
            f"The stages' draws and steps multiply to over {MAX_PASSES:,} passes for each input; "
            "lower them."
        )


def _estimate_passes(options: dict[str, Any]) -> float:
    entries = (*list_entries("purifier"), *list_entries("detector"))
    factory = next((entry.factory for entry in entries if entry.id == options["id"]), None)
    # An option that the file omits takes its default, which is a class attribute.
    values = {name: options.get(name, getattr(factory, name, 1)) for name in COST_OPTIONS}
    if values["crops"] is None:  # The count then depends on the image size.
        values["crops"] = PAPER_CROPS
    voters = options.get("voters", getattr(factory, "voters", ()))
    values["voters"] = len(voters) if isinstance(voters, list | tuple) else 1
    return math.prod(max(1, value) for value in values.values() if isinstance(value, int | float))
