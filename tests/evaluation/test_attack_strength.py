import json

import pytest
import torch
from support.models import (
    build_image_task,
    build_linear_task,
    compute_linear_distances,
    get_finding_ids,
)

import casemate as cm
from benchmarks.common.cases import load_cases

NORMS = [(cm.Linf, torch.inf), (cm.L2, 2), (cm.L1, 1)]


def compute_median_epsilon(distances):
    """Return the epsilon halfway between the two middle distances, so that neither is a tie."""
    ordered = distances.sort().values
    return float(ordered[len(ordered) // 2 - 1 : len(ordered) // 2 + 1].mean())


@pytest.mark.parametrize(("threat", "p"), NORMS)
@pytest.mark.parametrize(
    ("shape", "classes"),
    [((1, 6, 6), 2), ((3, 8, 8), 3), ((1, 2, 32), 7), ((40,), 10), ((300,), 1000)],
)
def test_audit_matches_the_closed_form_on_linear_models(threat, p, shape, classes):
    model, x, y = build_linear_task(shape, classes, count=100)
    distances = compute_linear_distances(model, x, y, p)
    eps = compute_median_epsilon(distances)
    report = cm.audit(model, (x, y), threat(eps))
    assert torch.equal(report.robust, distances > eps)
    assert report.findings == []


@pytest.mark.parametrize(("threat", "p"), NORMS)
@pytest.mark.parametrize(("classes", "count"), [(10, 2), (10, 60), (30, 10), (200, 20)])
def test_audit_attacks_a_distant_class_with_steep_logits(threat, p, classes, count):
    model, x, y = build_linear_task((200,), classes - 1, count)
    eps = 0.1 * float(compute_linear_distances(model, x, y, p).min())
    # The extra class has the lowest logit on every example, and is the only one within reach.
    weight = 3000 * torch.randn(1, 200)
    gaps = model(x).amax(1) - (x @ weight.T)[:, 0]
    reach = eps * torch.linalg.vector_norm(weight, {1: torch.inf, 2: 2, torch.inf: 1}[p])
    x = x + (gaps - gaps.mean())[:, None] * weight / weight.square().sum()
    layer, bias = model[1], gaps.mean() - 0.8 * reach
    layer.weight.data = torch.cat([layer.weight.data, weight])
    layer.bias.data = torch.cat([layer.bias.data, bias.detach()[None]])
    x, y = x.detach(), model(x).argmax(1)
    is_robust = compute_linear_distances(model, x, y, p) > eps
    assert not is_robust.all() and (y < classes - 1).all()
    assert torch.equal(cm.audit(model, (x, y), threat(eps)).robust, is_robust)


@pytest.mark.parametrize("seed", range(3))
def test_audit_attacks_a_class_that_is_steep_only_beyond_a_threshold(seed):
    class GatedNet(torch.nn.Module):
        def forward(self, x):
            extra = 1000 * ((x - 0.5) @ gate - 0.2).relu() - 30
            return torch.cat([(x - 0.5) @ weight.T, extra[:, None]], 1)

    generator = torch.Generator().manual_seed(0)
    weight, gate = torch.randn(10, 24, generator=generator).split([9, 1])
    gate, x = gate[0] / gate.norm(), 0.2 + 0.6 * torch.rand(300, 24, generator=generator)
    model, eps = GatedNet(), 0.02
    y = model(x).argmax(1)
    x, y = x[y < 9], y[y < 9]
    is_broken = model(x + eps * gate.sign()).argmax(1) == 9
    report = cm.audit(model, (x, y), cm.Linf(eps), seed=seed)
    assert is_broken.sum() > 5 and not (report.robust & is_broken).any()


def test_audit_skips_target_classes_that_are_out_of_reach():
    model, x, y = build_linear_task((40,), classes=10, count=400)
    distances = compute_linear_distances(model, x, y, torch.inf)
    eps = compute_median_epsilon(distances) / 10
    report = cm.audit(model, (x, y), cm.Linf(eps))
    assert torch.equal(report.robust, distances > eps)
    # Ranking all nine wrong classes would take 27 gradients for each example.
    assert report.outcome.backward_passes < 18 * len(x)


@pytest.mark.parametrize(("threat", "p"), NORMS)
def test_audit_distances_match_the_closed_form(threat, p):
    model, x, y = build_linear_task(count=30)
    y[0] = (y[0] + 1) % 5
    exact = compute_linear_distances(model, x, y, p).clamp_min(0)
    eps = compute_median_epsilon(exact)
    report = cm.audit(model, (x, y), threat(eps), distances=True)
    inside_box = exact < 0.3
    assert torch.allclose(report.distances[inside_box], exact[inside_box], rtol=0.02, atol=1e-5)
    assert torch.equal(report.distances > eps * (1 + 1e-5), report.robust)


def test_audit_curve_matches_the_closed_form():
    model, x, y = build_linear_task()
    exact = compute_linear_distances(model, x, y, torch.inf)
    eps = compute_median_epsilon(exact)
    curve = cm.audit(model, (x, y), cm.Linf(eps), curve=True).outcome.curve
    assert len(curve) > 5
    for point in curve:
        expected = float((exact > point.factor * eps).float().mean())
        assert point.accuracy == pytest.approx(expected)


def test_audit_of_a_union_is_the_worst_case_of_its_members():
    model, x, y = build_linear_task()
    linf, l1 = (compute_linear_distances(model, x, y, p) for p in (torch.inf, 1))
    first, second = compute_median_epsilon(linf), compute_median_epsilon(l1)
    report = cm.audit(model, (x, y), cm.Linf(first) | cm.L1(second))
    assert torch.equal(report.robust, (linf > first) & (l1 > second))


@pytest.mark.parametrize("threat", ["l0:2", "flow:0.05", "patch:3"])
@pytest.mark.slow
def test_audit_returns_misclassified_inputs_under_non_lp_threats(threat):
    model, x, y = build_image_task()
    report = cm.audit(model, (x[:12], y[:12]), threat)
    assert report.robust_accuracy < report.clean_accuracy
    assert torch.equal(model(report.adversarial).argmax(1) == y[:12], report.robust)


@pytest.mark.parametrize("knowledge", ["scores", "labels", "transfer"])
def test_audit_with_limited_knowledge_uses_no_gradient_and_warns(knowledge):
    model, x, y = build_linear_task(count=12)
    exact = compute_linear_distances(model, x, y, torch.inf)
    eps = compute_median_epsilon(exact)
    surrogates = [build_linear_task(count=12)[0]] if knowledge == "transfer" else []
    options = {"knowledge": knowledge, "surrogates": surrogates, "effort": "quick"}
    report = cm.audit(model, (x, y), cm.Linf(eps), **options)
    assert report.outcome.backward_passes == 0
    assert report.robust[exact > eps].all()
    assert report.robust_accuracy < 0.8
    assert get_finding_ids(report) == {"limited-attacker"}


def test_audit_rejects_an_attack_that_needs_more_knowledge():
    model, x, y = build_linear_task()
    with pytest.raises(cm.CasemateError, match="needs more knowledge"):
        cm.audit(model, (x, y), cm.Linf(0.01), attack="pgd", knowledge="labels")


@pytest.mark.parametrize(
    "name",
    [
        "mnist_fgsm",
        "mnist_lenet_pgd",
        "mnist_certified",
        "cifar10_resnet2b",
        "cifar10_certified_l2",
    ],
)
def test_audit_is_at_least_as_strong_as_autoattack(external_data_directory, name):
    recorded = json.loads((external_data_directory / "autoattack.json").read_text())[name]
    (case,) = load_cases(external_data_directory, [name])
    report = cm.audit(case.model, (case.x[: recorded["n"]], case.y[: recorded["n"]]), case.threat)
    assert int(report.robust.sum()) <= recorded["robust"]
    assert report.findings == []
