"""Adversarial Training on Purification."""

from casemate.defenses.purifiers.learned.atop.stage import Atop

__all__ = ["Atop"]
