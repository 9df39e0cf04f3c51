"""Each diagnostic, with a model or an attack that triggers it."""

from dataclasses import dataclass

import pytest
import torch
from support.models import (
    WrappedNet,
    build_image_task,
    build_linear_task,
    build_problem,
    get_finding_ids,
)
from torch import nn

import casemate as cm
from casemate.attacks import Attack, Fgsm, Pgd
from casemate.evaluation.attack_state import create_state
from casemate.evaluation.diagnostics.cross_check import run_cross_checks
from casemate.evaluation.diagnostics.rules import RULES, Diagnostics
from casemate.evaluation.effort import EFFORTS
from casemate.evaluation.search.budgeted import BudgetedSearch

THREAT = cm.Linf(0.01)


def build_custom_backward(change):
    """Return the identity function, with `change` as its backward pass."""

    class CustomBackwardIdentity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient, ctx.saved_tensors[0])

    return CustomBackwardIdentity.apply


def run_audit(before=None, after=None, threat=THREAT, **options):
    model, x, y = build_linear_task(count=40)
    return cm.audit(
        WrappedNet(model, before, after), (x, y), threat, **{"effort": "quick"} | options
    )


def test_thorough_audit_has_no_findings_for_an_undefended_model():
    model, x, y = build_image_task()
    report = cm.audit(model, (x[:12], y[:12]), cm.Linf(8 / 255), effort="thorough")
    assert report.findings == []


def test_audit_bypasses_a_reversed_backward_function():
    report = run_audit(
        before=build_custom_backward(lambda gradient, _: -gradient), effort="standard"
    )
    assert get_finding_ids(report) == {"bridged-gradients"}
    assert report.reliable
    assert torch.equal(report.robust, run_audit().robust)


def audit_with_reversed_inputs(is_reversed):
    """BPDA treats the NumPy step as the identity, so the gradient is reversed."""
    model, x, y = build_linear_task(count=40)
    weights = [parameter.detach() for parameter in model.parameters()]

    def compute_logits(inputs):
        restored = 1 - torch.from_numpy(1 - inputs.detach().flatten(1).numpy())
        return nn.functional.linear(restored.where(is_reversed, inputs.flatten(1)), *weights)

    return cm.audit(compute_logits, (x, y), THREAT)


@pytest.mark.parametrize(
    ("stride", "expected_id"), [(1, "unavailable-gradients"), (4, "black-box-wins")]
)
def test_audit_is_unreliable_where_queries_do_the_work(stride, expected_id):
    report = audit_with_reversed_inputs(torch.arange(36) % stride == 0)
    assert expected_id in get_finding_ids(report)
    assert not report.reliable
    assert torch.equal(report.robust, run_audit().robust), "queries recover the figure"


def test_audit_reads_inner_logits_of_a_model_that_gives_only_its_decision():
    report = run_audit(after=lambda z: nn.functional.one_hot(z.argmax(1), 5).float())
    assert report.reliable
    assert torch.equal(report.robust, run_audit().robust)


def test_audit_reports_unavailable_gradients_for_a_numpy_model():
    model, x, y = build_linear_task(count=40)
    weight, bias = (p.detach().numpy() for p in model.parameters())
    report = cm.audit(lambda v: v.numpy().reshape(len(v), -1) @ weight.T + bias, (x, y), THREAT)
    assert "unavailable-gradients" in get_finding_ids(report)
    assert torch.equal(report.robust, run_audit().robust)


def test_cross_checks_report_that_one_step_beats_pgd():
    model, x, y = build_linear_task(classes=2, count=40)

    def negate_unless_clean(gradient, inputs):
        clean = (inputs[:, None] == x[None]).flatten(2).all(2).any(1)
        return gradient * (2 * clean.float() - 1).view(-1, 1, 1, 1)

    problem = build_problem(
        WrappedNet(model, build_custom_backward(negate_unless_clean)), x, y, cm.Linf(0.02)
    )
    state, diagnostics = create_state(problem), Diagnostics()
    state.run_attack(Pgd())
    run_cross_checks(BudgetedSearch(state, EFFORTS["quick"]), problem.model, diagnostics)
    assert diagnostics.is_triggered("one-step-wins")


def test_audit_reports_failure_of_an_unbounded_attack():
    def predict_zero_except_at_centre(x):
        is_centre = (x.flatten(1) - 0.5).abs().amax(1) < 1e-3
        return torch.stack([1 + x.flatten(1).mean(1), 3.0 * is_centre], dim=1)

    x = build_linear_task(count=10)[1]
    report = cm.audit(predict_zero_except_at_centre, (x, [0] * 10), THREAT, effort="quick")
    assert "unbounded-fails" in get_finding_ids(report)


def test_audit_reports_an_unstable_loss():
    model, x, y = build_linear_task(count=40)

    def compute_oscillating_logits(v):
        return model(0.5 + (v - 0.5) * (1.5 + torch.sin(1e5 * v.sum((2, 3), keepdim=True))))

    assert "unstable-loss" in get_finding_ids(
        cm.audit(compute_oscillating_logits, (x, y), THREAT, effort="quick")
    )


def test_audit_reports_a_transfer_failure():
    model, x, y = build_linear_task(count=40)

    class BiasedCopyNet(WrappedNet):
        def __deepcopy__(self, memo):
            return WrappedNet(model, after=lambda z: z + torch.tensor([0.5, 0, 0, 0, 0]))

    assert "transfer-failure" in get_finding_ids(
        cm.audit(BiasedCopyNet(model), (x, y), THREAT, effort="quick")
    )


def test_audit_reports_a_silent_success():
    @dataclass(frozen=True)
    class SuccessDiscardingAttack(Attack):
        def run(self, problem):
            problem.value(Fgsm().run(problem))
            return problem.region.origin

    assert {"silent-success", "weak-attack"} <= get_finding_ids(
        run_audit(attack=SuccessDiscardingAttack())
    )


def test_audit_reports_an_unconverged_attack():
    report = run_audit(attack=Pgd(steps=5, step_size=0.02))
    assert {"incomplete-optimization", "weak-attack"} <= get_finding_ids(report)
    assert not report.reliable
    assert report.robust_accuracy > run_audit().robust_accuracy, "the figure is the attack's own"


def test_audit_has_no_findings_for_a_converged_attack():
    assert run_audit(attack="apgd-t").findings == []


def test_audit_reports_label_leaking():
    model, x, y = build_linear_task(classes=2, count=40)
    y[::2] = 1 - y[::2]
    # Wrong on many clean inputs, with gradients that lead towards the label.
    leaky = WrappedNet(model, build_custom_backward(lambda gradient, _: -gradient))
    assert "label-leaking" in get_finding_ids(
        cm.audit(leaky, (x, y), cm.Linf(0.02), attack="pgd", gradient="own")
    )


def test_binarization_exposes_a_weak_attack():
    model, x, y = build_image_task()
    weak = Pgd(steps=1, step_size=0.01)
    report = cm.audit(model, (x[:8], y[:8]), cm.Linf(8 / 255), attack=weak, effort="thorough")
    assert "binarization" in get_finding_ids(report)


@pytest.mark.parametrize("rule_id", RULES)
def test_diagnostics_trigger_only_from_the_minimum_count(rule_id):
    diagnostics, minimum = Diagnostics(), RULES[rule_id].min_count
    diagnostics.record_count(rule_id, minimum - 1, minimum)
    assert diagnostics.list_findings() == []
    diagnostics.record_count(rule_id, 1, 0)
    assert [finding.id for finding in diagnostics.list_findings()] == [rule_id]
