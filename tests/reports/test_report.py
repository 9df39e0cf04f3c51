import json
import subprocess
import sys

import pytest
import torch
from scipy.stats import binomtest

from casemate.errors import CasemateError
from casemate.evaluation.result import Finding
from casemate.reports.audit.result import Report
from casemate.reports.proportion import Proportion
from casemate.reports.rendering.formatting import format_duration, format_percent

MASKED = Finding("masked", "critical", "Gradients mislead.", "Remove the rounding.")


def test_report_figures_follow_from_the_examples(make_result):
    result, examples = make_result()
    report = Report.from_result(result, examples)
    assert (report.clean_accuracy, report.robust_accuracy) == (0.8, 0.5)
    assert type(report.clean_accuracy) is type(report.robust_accuracy) is float
    assert torch.equal(report.robust, result.robust)
    assert report.adversarial is result.adversarial
    assert report.outcome is result
    assert report.distances is None
    assert "robust 50.0% (29.9% to 70.1%) under linf:8/255" in repr(report)


@pytest.mark.parametrize(("count", "total"), [(0, 1), (1, 1), (0, 50), (7, 20), (9999, 10000)])
def test_wilson_interval_matches_scipy(count, total):
    expected = binomtest(count, total).proportion_ci(method="wilson")
    assert Proportion(count, total).interval == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize(
    ("fraction", "text"),
    [
        (0, "0%"),
        (1e-9, "<0.1%"),
        (0.001, "0.1%"),
        (0.999, "99.9%"),
        (0.9996, ">99.9%"),
        (1, "100%"),
    ],
)
def test_format_percent_never_rounds_to_all_or_none(fraction, text):
    assert format_percent(fraction) == text


@pytest.mark.parametrize(
    ("seconds", "text"), [(1.26, "1.3 s"), (119.7, "2 min 0 s"), (3700, "1 h 1 min")]
)
def test_format_duration_picks_units(seconds, text):
    assert format_duration(seconds) == text


def test_report_is_unreliable_only_with_a_critical_finding(make_report):
    warned = make_report(findings=[Finding("few", "warning", "Few examples.")])
    assert warned.reliable
    assert "unreliable" not in warned.summary()
    assert "upper bound" in " ".join(warned.summary().split())

    report = make_report(findings=[MASKED])
    assert not report.reliable
    assert report.findings == [MASKED]
    assert report.summary().startswith("This result is unreliable")
    assert MASKED.cure in report.summary()
    assert "UNRELIABLE" in repr(report)


def test_including_leaves_the_original_unchanged(make_report):
    report = make_report()
    compared = report.including(baselines={"Before": make_report(robust=0)})
    both = compared.including(baselines={"Rival": make_report()}).summary()
    assert "Before" in both and "Rival" in both
    assert "Before" not in report.summary()


def test_summary_explains_an_incomparable_baseline(make_report):
    other = make_report(torch.rand(30, 5), findings=[MASKED], attack="fgsm")
    summary = make_report().including(baselines={"Before": other}).summary()
    assert "unreliable, attack: fgsm, on 30 examples" in summary


def test_summary_shows_control_codes_and_markup_as_text(make_full_report):
    summary = make_full_report("[red]a\x1b[2J\r\u202e\udc80").summary()
    assert r"[red]a\x1b[2J\r\u202e\udc80" in summary
    assert summary.replace("\n", "").isprintable()


def test_from_result_rejects_mismatched_examples(make_result):
    result, examples = make_result()
    with pytest.raises(CasemateError, match="20 rows and there are 3 examples"):
        Report.from_result(result, examples.subset(torch.arange(3)))


def test_report_is_unaffected_by_later_changes_to_the_data(make_report, tmp_path):
    x = torch.rand(20, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    early, late = make_report(x), make_report(x)
    early.save(tmp_path / "early")
    x.zero_()
    late.save(tmp_path / "late")
    first, second = (
        json.loads((tmp_path / n / "report-examples.json").read_text()) for n in ("early", "late")
    )
    assert first["exhibits"] == second["exhibits"]


def test_report_import_loads_no_renderer():
    code = (
        "import sys, casemate.reports.audit.result; print({'jinja2', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
