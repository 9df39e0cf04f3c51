"""Threat models: the sets of inputs that an attacker may choose from."""

from casemate.threats.base import ContinuousRegion, DiscreteRegion, Region, Threat, Union
from casemate.threats.flow import Flow
from casemate.threats.lp import L1, L2, Linf
from casemate.threats.parsing import as_threat
from casemate.threats.patch import Patch
from casemate.threats.perceptual import Perceptual
from casemate.threats.snr import Snr
from casemate.threats.sparse import L0
from casemate.threats.tabular.add_only import AddOnly
from casemate.threats.tabular.columns import ByColumn
from casemate.threats.text.word_swap import WordSwap

__all__ = [
    "L0",
    "L1",
    "L2",
    "AddOnly",
    "ByColumn",
    "ContinuousRegion",
    "DiscreteRegion",
    "Flow",
    "Linf",
    "Patch",
    "Perceptual",
    "Region",
    "Snr",
    "Threat",
    "Union",
    "WordSwap",
    "as_threat",
]
