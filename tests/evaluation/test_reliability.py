"""A useless model, or a figure that the audit has not shown, must not pass as reliable."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from support.models import build_linear_task, compute_linear_distances
from torch import nn

import casemate as cm
from casemate.cli.commands.exit_status import report_result
from casemate.evaluation.diagnostics.clean_accuracy import (
    CleanPredictions,
    check_class_recall,
    find_missed_classes,
)
from casemate.evaluation.measurements.curve import compute_budget_factor

THREAT = cm.Linf(0.01)


def list_critical_ids(findings):
    return {finding.id for finding in findings if finding.severity == "critical"}


def create_fraud_data(count=400, fraud_count=20):
    """The first feature is above 0.7 for class 1, and below 0.3 for class 0."""
    y = (torch.arange(count) < fraud_count).long()
    x = 0.3 * torch.rand(count, 4, generator=torch.Generator().manual_seed(0))
    x[:, 0] += 0.7 * y
    return x, y


def create_threshold_model(threshold):
    model = nn.Linear(4, 2)
    with torch.no_grad():
        model.weight.zero_()[1, 0] = 1
        model.bias.copy_(torch.tensor([threshold, 0]))
    return model


def test_gate_fails_for_a_model_that_misses_a_class(tmp_path):
    model = create_threshold_model(2)
    report = cm.audit(model, create_fraud_data(), THREAT, effort="quick", out=tmp_path)
    assert report.clean_accuracy == report.robust_accuracy == 0.95
    assert "missed-class" in list_critical_ids(report.findings)
    assert report_result(report, None, 0.9) == 1
    assert report.class_recall == {0: (1, 1), 1: (0, 0)}
    assert report.balanced_clean_accuracy == report.balanced_robust_accuracy == 0.5
    summary = " ".join(report.summary().split())
    assert "class 1 0% 0%" in summary and "class 0 100% 100%" in summary
    for text in (summary, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "Balanced accuracy" in text and "50.0% clean and 50.0% under attack" in text
    content = json.loads((tmp_path / "report.json").read_text())
    assert content["balanced_robust_accuracy"] == 0.5
    assert [(row["examples"], row["clean"]) for row in content["class_recall"]] == [
        (380, 1),
        (20, 0),
    ]


def test_gate_passes_for_a_model_that_predicts_both_classes():
    report = cm.audit(create_threshold_model(0.5), create_fraud_data(), THREAT, effort="quick")
    assert report.findings == [] and report_result(report, None, 0.9) == 0


def check_predictions(labels, predicted, class_count):
    predictions = CleanPredictions(labels, predicted, labels == predicted)
    return list_critical_ids(check_class_recall([predictions], class_count, None))


@pytest.mark.parametrize(
    ("class_count", "class_size", "is_critical"),
    [
        (2, 3, False),
        (3, 10, True),
        (10, 4, False),
        (10, 10, True),
        (1000, 5, False),
        (1000, 50, True),
    ],
)
def test_check_class_recall_needs_enough_examples_of_a_missed_class(
    class_count, class_size, is_critical
):
    labels = torch.arange(class_count).repeat(class_size)
    critical_ids = check_predictions(labels, labels.clamp_min(1), class_count)
    assert critical_ids == ({"missed-class"} if is_critical else set())


@pytest.mark.parametrize("class_size", [1, 10, 50, 100])
@pytest.mark.parametrize(
    "recalls",
    [
        np.random.default_rng(0).beta(5, 2, 1000),
        np.random.default_rng(0).beta(2, 2, 1000),
        np.array([0.6, 0.65, 0.25, 0.15, 0.2, 0.45, 0.65, 0.6, 0.7, 0.6]),
    ],
    ids=["1000 classes", "1000 classes of low accuracy", "10 classes with three hard ones"],
)
def test_find_missed_classes_rarely_flags_ordinary_recalls(recalls, class_size):
    counts, random = np.full(len(recalls), class_size), np.random.default_rng(0)
    trials = [find_missed_classes(random.binomial(counts, recalls), counts) for _ in range(100)]
    assert sum(len(missed) > 0 for missed in trials) <= 5


@pytest.mark.parametrize("fractions", [[0.5, 0.5], [0.76, 0.24], [0.95, 0.05], [0.1] * 10])
def test_check_class_recall_flags_predictions_that_ignore_the_input(fractions):
    generator, weights = torch.Generator().manual_seed(0), torch.tensor(fractions)
    labels, guesses = torch.multinomial(weights, 1200, True, generator=generator).chunk(2)
    for predicted in (guesses, torch.zeros_like(labels)):
        assert "near-chance" in check_predictions(labels, predicted, len(fractions))
    informed = labels.where(torch.arange(600) % 2 == 0, guesses)
    assert check_predictions(labels, informed, len(fractions)) == set()


def classify_texts(texts):
    return torch.tensor([[0.0, 1.0] if "good" in text else [1.0, 0.0] for text in texts])


def test_audit_does_not_count_unchangeable_texts_as_robust(tmp_path):
    texts = [f"good {index}" for index in range(11)] + [f"dull {index}" for index in range(9)]
    labels, threat = [1] * 11 + [0] * 9, cm.threats.WordSwap(1, {"good": "fine"})
    report = cm.audit(classify_texts, (texts, labels), threat, curve=True, out=tmp_path)
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)
    assert report.untested.tolist() == [False] * 11 + [True] * 9
    assert [point.accuracy for point in report.outcome.curve] == [1, 0, 0, 0]
    assert cm.Report.load(tmp_path).robust_accuracy == 0

    harmless = cm.threats.WordSwap(1, {"good": "goodly"})
    assert cm.audit(classify_texts, (texts, labels), harmless).robust_accuracy == 1
    # An error on such a text is still an error.
    assert cm.audit(classify_texts, (texts, [1] * 20), harmless).robust_accuracy == 0.55


def test_audit_claims_no_upper_bound_after_a_timeout(tmp_path):
    model, x, y = build_linear_task()
    report = cm.audit(model, (x, y), THREAT, budget=0, out=tmp_path)
    assert list_critical_ids(report.findings) == {"cut-short"}
    for text in (report.summary(), (tmp_path / "report.html").read_text(encoding="utf-8")):
        text = " ".join(text.split())
        assert "upper bound" not in text and "higher or lower" in text


def test_audit_limit_does_not_hide_a_missed_class():
    report = cm.audit(create_threshold_model(2), create_fraud_data(), THREAT, limit=10)
    assert len(report.robust) == 10 and "missed-class" in list_critical_ids(report.findings)


@pytest.mark.parametrize("convert", [list, np.array])
def test_curve_measures_the_listed_budgets(convert):
    (model, x, y), budgets = build_linear_task(), [0.005, 0.02, 0.035]
    report = cm.audit(model, (x, y), THREAT, curve=convert(budgets))
    distances = compute_linear_distances(model, x, y, torch.inf)
    assert [(point.threat, point.accuracy) for point in report.outcome.curve] == [
        (f"linf:{eps}", pytest.approx(float((distances > eps).float().mean()))) for eps in budgets
    ]
    assert "at linf:0.035" in " ".join(report.summary().split())


@pytest.mark.parametrize(
    ("threat", "budget", "factor"),
    [
        ("columns:5%", 0.1, 2),
        ("columns:4", 1, 0.25),
        ("columns:any:most=2", 3, 1.5),
        ("word-swap:2", 1, 0.5),
        ("add-only:10", 5, 0.5),
        ("snr:30", 10, 10),
    ],
)
def test_curve_budgets_are_in_the_unit_of_the_threat(threat, budget, factor):
    assert compute_budget_factor(cm.threats.as_threat(threat), budget) == pytest.approx(factor)


@pytest.mark.parametrize(
    ("threat", "curve", "message"),
    [
        (THREAT, [0.1, -1], "A budget in curve must be .* got -1"),
        (THREAT, "yes", "A budget in curve must be .* got 'yes'"),
        (THREAT | cm.L2(1), [0.1], "no single positive budget"),
    ],
)
def test_audit_rejects_an_invalid_curve(threat, curve, message):
    model, x, y = build_linear_task()
    with pytest.raises(cm.CasemateError, match=message):
        cm.audit(model, (x, y), threat, curve=curve)


def test_audit_does_not_count_unchangeable_rows_as_robust():
    ensemble = pytest.importorskip("sklearn.ensemble")
    frame = pd.DataFrame({"amount": [*np.linspace(0, 1, 60), *[np.nan] * 40]})
    labels = (frame["amount"] > 0.5).astype(int)
    model = ensemble.HistGradientBoostingClassifier(max_iter=20).fit(frame, labels)
    report = cm.audit(model, (frame, labels), "columns:100%", effort="quick")
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)
    assert report.untested.tolist() == frame["amount"].isna().tolist()
    assert (model.predict(report.adversarial) != labels).sum() == 60
    assert list(report.adversarial.columns) == ["amount"]
