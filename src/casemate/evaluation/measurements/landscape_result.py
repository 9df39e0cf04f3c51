"""The loss around a few examples, as part of the layout of report.json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LossPlane:
    """Square grids, centred on one clean example.

    Columns run along the steepest allowed direction and rows along a random one, each from
    −`reach` to `reach` times that perturbation.

    Attributes:
        loss: The cross-entropy.
        answer: The predicted class. A tie counts as an error.
        allowed: Whether the threat allows the input.
    """

    row: int
    reach: float
    loss: list[list[float]]
    answer: list[list[int]]
    allowed: list[list[bool]]

    @property
    def clean_loss(self) -> float:
        middle = len(self.loss) // 2
        return self.loss[middle][middle]


@dataclass(frozen=True)
class LossTrajectory:
    """The cross-entropy of one example when clean, and then after each step of PGD."""

    row: int
    loss: list[float]


@dataclass(frozen=True)
class LossLandscape:
    """The loss around a few examples. For a union, `threat` names the member that was used."""

    threat: str
    planes: list[LossPlane]
    ascents: list[LossTrajectory]
