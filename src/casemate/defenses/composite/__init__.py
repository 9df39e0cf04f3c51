"""Networks that a method builds around the user's classifier."""

from casemate.defenses.composite.base import Assembly, parse_assembly
from casemate.defenses.composite.ensemble import EnsembleModel, EnsembleSpec
from casemate.defenses.composite.two_heads import TwoHeadModel, TwoHeadSpec

__all__ = [
    "Assembly",
    "EnsembleModel",
    "EnsembleSpec",
    "TwoHeadModel",
    "TwoHeadSpec",
    "parse_assembly",
]
