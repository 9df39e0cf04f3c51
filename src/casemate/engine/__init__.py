"""The training loop, and the interface that training methods implement."""

from casemate.engine.method import Addon, Method
from casemate.engine.recipe import Recipe
from casemate.engine.session import Losses, Objective, Session
from casemate.engine.trainer import Trainer

__all__ = ["Addon", "Losses", "Method", "Objective", "Recipe", "Session", "Trainer"]
