"""Purifiers that rebuild an image with a model of the clean data."""

from casemate.defenses.purifiers.learned.generative.defense_gan import DefenseGan
from casemate.defenses.purifiers.learned.generative.diffpure import DiffPure
from casemate.defenses.purifiers.learned.generative.pixel_defend import PixelDefend
from casemate.defenses.purifiers.learned.generative.puvae import PuVae

__all__ = ["DefenseGan", "DiffPure", "PixelDefend", "PuVae"]
