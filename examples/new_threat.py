"""A custom threat: a set of feasible inputs, with sampling, step direction and projection."""

from dataclasses import dataclass

import casemate as cm
from casemate.errors import require_number
from casemate.registry import register
from casemate.runtime.rows import spread
from casemate.threats import ContinuousRegion, Threat


@dataclass(frozen=True, eq=False)
class BrightnessRegion(ContinuousRegion):
    """A point is one number for each example, which is added to all its values."""

    eps: float

    @property
    def origin(self):
        return self.batch.x.new_zeros(len(self.batch))

    def render(self, point):
        return self.batch.with_inputs((self.batch.x + spread(point, self.batch.x)).clamp(0, 1))

    def contains(self, point):
        return point.abs() <= self.eps

    def sample(self, random):
        return random.uniform(self.origin, -self.eps, self.eps)

    def direction(self, point, gradient):
        return self.eps * gradient.sign()

    def project(self, point):
        return point.clamp(-self.eps, self.eps)


@register("threat", "brightness")
@dataclass(frozen=True)
class Brightness(Threat):
    """All values of an input may shift by the same offset, of at most eps."""

    eps: float

    def __post_init__(self):
        require_number("eps", self.eps, most=1)

    def around(self, batch):
        return BrightnessRegion(batch, self.eps)

    def describe(self):
        return f"The attacker may brighten or darken an input by up to {self.eps:.0%}."


if __name__ == "__main__":
    data, threat = "fashion-mnist-small", "brightness:0.3"
    run = cm.harden("cnn", data, threat, method="fast", epochs=1)
    report = cm.audit(run.model, data, threat, effort="quick", limit=100)
    print(report.clean_accuracy, report.robust_accuracy)
