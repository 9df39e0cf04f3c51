"""A custom purifier: it declares that it has no gradient, so the audit uses BPDA."""

from dataclasses import dataclass

import casemate as cm
from casemate.errors import require_number
from casemate.registry import register


@register("purifier", "dead-zone", standing="broken")
@dataclass(eq=False, kw_only=True)
class DeadZone(cm.defenses.Stage):
    """Set values below `floor` to zero, and round the others to one decimal.

    Args:
        floor: The threshold below which values become zero.
    """

    gradient = "none"

    floor: float = 0.15

    def __post_init__(self):
        require_number("floor", self.floor, most=1)

    def purify(self, x):
        return (x * (x > self.floor)).round(decimals=1)

    def stand_ins(self):
        return [lambda x: x * (20 * (x - self.floor)).sigmoid()]


if __name__ == "__main__":
    run = cm.harden("cnn", "fashion-mnist-small", "linf:0.1", method="standard", epochs=1)
    defended = cm.Pipeline(run.model, purify=["dead-zone"])
    report = cm.audit(defended, "fashion-mnist-small", "linf:0.1", limit=30, effort="quick")
    print(report.naive_accuracy, report.robust_accuracy)
