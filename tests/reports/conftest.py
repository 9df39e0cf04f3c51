from dataclasses import replace

import pytest
import torch

from casemate.data.examples import InMemory
from casemate.engine.history import Epoch, Event, History
from casemate.evaluation.measurements.landscape_result import (
    LossLandscape,
    LossPlane,
    LossTrajectory,
)
from casemate.evaluation.result import AttackStageStats, AuditResult, CurvePoint, Finding
from casemate.reports.audit.result import Report
from casemate.threats.lp import Linf


class NamedFileExamples(InMemory):
    def describe_example(self, index):
        return f"{self.classes[self.targets[index]]}/{index}.png"


def build_audit_result(clean=None, *, correct=16, robust=10, classes=4, names=None, **changes):
    """Return a result and its examples. The first rows are robust, the last are clean errors."""
    if clean is None:
        clean = torch.rand(20, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(len(clean))
    labels = rows % classes
    wrong = (labels + 1) % classes
    result = AuditResult(
        threat=Linf(8 / 255),
        labels=labels,
        predicted=labels.where(rows < correct, wrong),
        correct=rows < correct,
        attacked_prediction=labels.where(rows < robust, wrong),
        robust=rows < robust,
        adversarial=clean + 8 / 255 if torch.is_tensor(clean) else clean,
        classes=classes,
        attack="search",
        effort="standard",
        knowledge="white-box",
        seed=7,
        device="cpu",
        precision="float32",
        seconds=1.5,
        forward_passes=1200,
        backward_passes=1000,
    )
    return replace(result, **changes), (NamedFileExamples if names else InMemory)(
        clean, labels, names
    )


def build_report(*args, **changes):
    return Report.from_result(*build_audit_result(*args, **changes))


def build_full_report(text="cat"):
    """Return a report with every section, and `text` in every user-supplied string."""
    losses = [{text: 2.0}, {text: float("nan")}, {text: 0.9}]
    metrics = {"clean": 0.8, "one_step": 0.6, "robust": 0.5}
    epochs = [Epoch(n + 1, 2.0, loss, metrics) for n, loss in enumerate(losses)]
    result, examples = build_audit_result(
        names=(text, "dog", "owl", "fox"),
        findings=[Finding("few", "warning", f"Few of {text}.", f"Add more {text}.")],
        stages=[AttackStageStats(text, 16, 6)],
        curve=[CurvePoint(2, "linf:16/255", 0.2, 10)],
        distances=torch.tensor([torch.inf] * 2 + [0.0625] * 8 + [0.015625] * 6 + [0.0] * 4),
    )
    report = Report.from_result(result, examples, title=text).including(
        baselines={text: build_report(correct=19, robust=0)},
        history=History(text, ["ema"], 500, "float32", epochs, [Event("collapse", 2, text)], 3),
    )
    report._record = replace(report._record, landscape=build_landscape(text))
    return report


def build_landscape(threat):
    """Example 0 is robust and of class 0; example 10 is broken and is of class 2."""
    loss = [[0.0, 0.5, 1.0], [0.0, 0.25, 2.0], [0.0, 0.5, 8.0]]
    allowed = [[False, True, False], [True, True, True], [False, True, False]]
    robust_plane = LossPlane(0, 1.0, loss, [[0, 0, 1], [0, 0, 0], [0, 0, 1]], allowed)
    broken_plane = LossPlane(10, 1.0, loss, [[2, 2, 3], [2, 2, 0], [1, 1, 0]], allowed)
    ascents = [LossTrajectory(10, [0.25, 2.0, 3.0]), LossTrajectory(0, [0.25, 0.5, 1.0])]
    return LossLandscape(threat, [broken_plane, robust_plane], ascents)


@pytest.fixture(name="make_result")
def audit_result_factory():
    return build_audit_result


@pytest.fixture(name="make_report")
def report_factory():
    return build_report


@pytest.fixture(name="make_full_report")
def full_report_factory():
    return build_full_report
