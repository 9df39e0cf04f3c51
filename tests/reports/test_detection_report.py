import json
from functools import cache

import pytest
import torch
from scipy.stats import mannwhitneyu
from support.models import build_linear_task, get_finding_ids

import casemate as cm
from casemate.cli.commands.exit_status import EXIT_CHECK_FAILED, report_result
from casemate.evaluation.diagnostics.findings import list_detection_findings
from casemate.evaluation.measurements import roc
from casemate.evaluation.result import DetectionResult


def brightness(x):
    return x.flatten(1).mean(1)


def contrast(x):
    return x.flatten(1).std(1)


def fit_pipeline(detect, count=40):
    model, x, y = build_linear_task(count=count + 300)
    clean = x[count:], y[count:]
    pipeline = cm.Pipeline(model, detect=detect, false_alarms=0.1).fit(clean, calibration=clean)
    return pipeline, x[:count], y[:count]


@cache
def audit_working_pipeline():
    pipeline, x, y = fit_pipeline([brightness, contrast])
    return pipeline, x, cm.audit(pipeline, (x, y), cm.Linf(0.1), effort="quick")


def test_report_states_and_stores_detection_figures(tmp_path):
    pipeline, x, report = audit_working_pipeline()
    detection, prediction = report.detection, pipeline.predict(x)
    assert (detection.chosen, detection.calibrated_on) == (0.1, 300)
    assert detection.false_alarms.count == prediction.rejected.sum() > 0
    assert {row.detector: row.clean for row in detection.refusals} == {
        name: int(refused.sum()) for name, refused in prediction.refused_by.items()
    }
    assert detection.adaptive.examples == 16
    assert detection.adaptive.area < detection.unaware.area
    report.save(tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["examples"]["refused"] == prediction.rejected.tolist()
    assert cm.Report.load(tmp_path).detection == detection
    for text in (report.summary(), (tmp_path / "report.html").read_text()):
        text = " ".join(text.split())
        assert f"{detection.unaware.area:.2f} against one who does not (non-adaptive)" in text
        assert "set for 10.0%, on 300 other examples" in text
        assert text.index("upper bound" if report.robust_accuracy else "none of them") < text.index(
            "Papers"
        )


def test_report_load_rejects_a_damaged_roc_curve(tmp_path):
    audit_working_pipeline()[2].save(tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    stored["detection"]["adaptive"]["stopped"].pop()
    (tmp_path / "report.json").write_text(json.dumps(stored))
    with pytest.raises(cm.CasemateError, match="damaged"):
        cm.Report.load(tmp_path)


def test_unaware_auc_is_the_mann_whitney_statistic_with_ties():
    generator = torch.Generator().manual_seed(0)
    calibration, clean, attacked = (
        torch.randn(count, 1, generator=generator).add(shift).mul(3).round()
        for count, shift in ((20, 0), (300, 0), (200, 1.5))
    )
    curve = roc._compute_roc(
        *(roc._compute_joint_rank(calibration, levels) for levels in (clean, attacked))
    )
    expected = mannwhitneyu(attacked[:, 0], clean[:, 0]).statistic / (300 * 200)
    assert curve.area == pytest.approx(expected)
    assert (curve.points[0], curve.points[-1]) == ((0, 0), (1, 1))


@pytest.mark.parametrize("cause", ["threshold", "infinite threshold", "not a number", "random"])
def test_audit_gives_no_credit_for_rejecting_everything(cause, tmp_path):
    is_random = cause == "random"
    pipeline, x, y = fit_pipeline(
        lambda x: contrast(x) + is_random * 1e-2 * torch.randn(len(x)), count=8
    )
    (detector,) = pipeline.detectors
    if cause == "not a number":
        detector.function = lambda x: contrast(x) * torch.nan
    else:
        detector.threshold -= torch.inf if cause == "infinite threshold" else 10
    report = cm.audit(pipeline, (x, y), cm.Linf(0.1), effort="quick", curve=True, out=tmp_path)
    assert report.clean_accuracy == report.robust_accuracy == report.naive_accuracy == 0
    assert not report.vote_accuracy and not report.resubmission_accuracy
    assert {point.accuracy for point in report.outcome.curve} == {0}
    detection = cm.Report.load(tmp_path).detection
    assert detection.unbeaten is detection.unaware is detection.adaptive is None
    assert "refuses-most" in get_finding_ids(report)
    assert (
        report_result(report, None, 0.0) == report_result(report, None, 0.01) == EXIT_CHECK_FAILED
    )
    page = (tmp_path / "report.html").read_text()
    assert "<b>100%</b>" not in page and "AUC" not in page and "Papers" not in page


@pytest.mark.parametrize(
    ("refused", "calibrated_on", "severities"),
    [(50, 1000, []), (90, 1000, ["warning"]), (90, 100, []), (15, 1000, ["info"])],
)
def test_false_positive_finding_allows_for_both_sampling_errors(refused, calibrated_on, severities):
    fractions, none = (torch.arange(1000) < refused).float(), torch.zeros(1000, dtype=torch.bool)
    detection = DetectionResult(0.05, calibrated_on, fractions, none, fractions, none, {}, {})
    assert [finding.severity for finding in list_detection_findings(detection)] == severities
