"""The audit against defences, declared and opaque, and the scoring of random models."""

from dataclasses import dataclass

import pytest
import torch
from support.models import (
    WrappedNet,
    build_image_task,
    build_linear_task,
    compute_linear_distances,
    get_finding_ids,
)
from torch import nn

import casemate as cm
from casemate.defenses import Stage


def get_finding_message(report, id):
    return next(finding.message for finding in report.findings if finding.id == id)


def quantise_to_8_bits(x):
    return (x * 255).round() / 255


@pytest.fixture
def grid_task():
    """A linear model, inputs on 8 bits, a threat, and which of them are truly robust."""
    model, x, _ = build_linear_task(count=40)
    x = quantise_to_8_bits(x)
    y, threat = model(x).argmax(1), cm.Linf(3 / 255)
    return model, (x, y), threat, compute_linear_distances(model, x, y, torch.inf) > threat.eps


@dataclass(eq=False, kw_only=True)
class DeclaredRoundingStage(Stage):
    gradient = "none"
    first_is_useless: bool = False

    def purify(self, x):
        return quantise_to_8_bits(x)

    def stand_ins(self):
        return [*([torch.neg] if self.first_is_useless else []), torch.clone]


def test_audit_reports_exact_and_naive_accuracy_for_a_declared_stage(grid_task, tmp_path):
    model, data, threat, robust = grid_task
    pipeline = cm.Pipeline(model, [DeclaredRoundingStage()])
    report = cm.audit(pipeline, data, threat, effort="quick", out=tmp_path)
    assert torch.equal(report.robust, robust)
    assert report.naive_accuracy > report.robust_accuracy + 0.2
    assert report.reliable
    assert "DeclaredRoundingStage" in get_finding_message(report, "stand-in-gradients")
    assert pipeline.purifiers[0].gradient_index is None
    assert cm.Report.load(tmp_path).naive_accuracy == report.naive_accuracy
    assert "Naive PGD" in report.summary()
    assert "Naive PGD" in (tmp_path / "report.html").read_text()


def test_audit_tries_every_bpda_approximation(grid_task):
    model, data, threat, robust = grid_task
    report = cm.audit(
        cm.Pipeline(model, [DeclaredRoundingStage(first_is_useless=True)]), data, threat
    )
    broken = {stage.name: stage.broken for stage in report.outcome.stages}
    assert torch.equal(report.robust, robust)
    assert broken["opening steps"] > 0 == broken["square"]


def test_audit_ignores_a_false_gradient_declaration(grid_task):
    class FalselyExactStage(DeclaredRoundingStage):
        gradient = "exact"

        def stand_ins(self):
            return ()

    model, data, threat, robust = grid_task
    report = cm.audit(cm.Pipeline(model, [FalselyExactStage()]), data, threat, effort="quick")
    assert torch.equal(report.robust, robust)
    assert "rounding" in get_finding_message(report, "bridged-gradients")


def test_audit_uses_bpda_for_undeclared_thermometer_encoding(grid_task):
    model, data, threat, robust = grid_task
    levels = (torch.arange(255) + 0.5) / 255
    opaque = WrappedNet(model, before=lambda x: (x[..., None] > levels).float().sum(-1) / 255)
    report = cm.audit(opaque, data, threat, effort="quick")
    assert torch.equal(report.robust, robust)
    assert "threshold" in get_finding_message(report, "bridged-gradients")


def test_audit_reads_the_logits_behind_a_one_hot_output(grid_task):
    model, data, threat, robust = grid_task

    class OneHotOutputNet(WrappedNet):
        def forward(self, x):
            return nn.functional.one_hot(self.inner(x).argmax(1), 5).float()

    report = cm.audit(OneHotOutputNet(model), data, threat, effort="quick")
    assert "inner logits" in get_finding_message(report, "bridged-gradients")
    assert report.reliable
    assert torch.equal(report.robust, robust)


def test_audit_skips_the_naive_baseline_for_an_undefended_model():
    model, x, y = build_image_task()
    report = cm.audit(model, (x, y), cm.Linf(8 / 255), effort="quick")
    assert report.naive_accuracy is report.vote_accuracy is None


def add_input_noise(model, sigma):
    return WrappedNet(model, before=lambda x: x + sigma * torch.randn_like(x))


def test_audit_matches_the_closed_form_for_a_noisy_linear_model(tmp_path):
    model, x, y = build_linear_task(classes=2, count=200)
    sigma, eps = 0.05, 0.04
    distance = compute_linear_distances(model, x, y, 2)
    probability = torch.special.ndtr((distance - eps) / sigma)
    report = cm.audit(
        add_input_noise(model, sigma), (x, y), cm.L2(eps), effort="quick", out=tmp_path
    )
    for result in (report, cm.Report.load(tmp_path)):
        clean = torch.special.ndtr(distance / sigma)
        assert result.clean_accuracy == pytest.approx(float(clean.mean()), abs=0.015)
        assert result.robust_accuracy == pytest.approx(float(probability.mean()), abs=0.015)
        assert result.vote_accuracy == pytest.approx(
            float((probability > 0.5).float().mean()), abs=0.04
        )
        assert result.resubmission_accuracy == pytest.approx(
            float((probability**10).mean()), abs=0.02
        )
    assert get_finding_ids(report) == {"random-model"}


def test_audit_keeps_the_clean_accuracy_of_a_noise_defence_at_tiny_epsilon():
    model, x, y = build_image_task()
    report = cm.audit(add_input_noise(model, 0.2), (x, y), cm.Linf(1e-7), effort="quick")
    assert report.robust_accuracy == pytest.approx(report.clean_accuracy, abs=1e-3)
    assert report.robust_accuracy > 0.5


def test_audit_is_unreliable_for_a_random_model_without_gradients():
    model, x, y = build_linear_task(count=12)
    weight, bias = (p.detach().numpy() for p in model.parameters())

    def compute_logits_in_numpy(v):
        return (v + 0.01 * torch.randn_like(v)).numpy().reshape(len(v), -1) @ weight.T + bias

    report = cm.audit(compute_logits_in_numpy, (x, y), cm.Linf(0.01), effort="quick")
    assert report.robust_accuracy < report.clean_accuracy - 0.1
    assert not report.reliable


def test_audit_of_a_random_model_reports_zero_accuracy_on_timeout():
    model, x, y = build_linear_task(count=12)
    report = cm.audit(add_input_noise(model, 0.01), (x, y), cm.Linf(0.01), budget=0)
    assert report.robust_accuracy == 0
    assert not report.reliable


def test_audit_reports_a_weak_attack_on_a_random_model():
    model, x, y = build_linear_task(count=20)
    weak = cm.attacks.Pgd(steps=1, step_size=0.01)
    report = cm.audit(
        add_input_noise(model, 0.01), (x, y), cm.Linf(0.01), attack=weak, effort="quick"
    )
    assert "weak-attack" in get_finding_ids(report)
    assert not report.reliable
