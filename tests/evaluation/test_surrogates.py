"""Defences that hide or distort a gradient, on a linear model whose true figure is known."""

import dataclasses
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
from support.models import (
    WrappedNet,
    build_image_task,
    build_linear_task,
    compute_linear_distances,
    get_finding_ids,
)
from support.training import build_linear_net, generate_blobs
from torch import nn
from torch.nn import functional

import casemate as cm
from benchmarks.common.cases import load_cases
from benchmarks.published_defenses.catalog import build_case
from benchmarks.rewrites.catalogue import REWRITES
from casemate.data.batch import Batch
from casemate.evaluation.effort import EFFORTS
from casemate.models.classifier import Classifier

THREAT = cm.Linf(0.01)
DECREASING_TABLE = torch.linspace(1, 0, 2**16 + 1)
negate_gradient = REWRITES["negate_gradient_by_function"].function
convert_to_one_hot = REWRITES["convert_to_one_hot"].function


def look_up_inverse(x):
    return 1 - DECREASING_TABLE[(x * 2**16).round().long()]


def swap_classes_and_decide(model):
    """No inner tensor has the classes in the order of the output."""
    reversed_layer = nn.Linear(36, 5).requires_grad_(False)
    reversed_layer.weight.copy_(model[1].weight.detach().roll(1, 0))
    reversed_layer.bias.copy_(model[1].bias.detach().roll(1, 0))
    features = nn.Sequential(nn.Flatten(), reversed_layer)
    return WrappedNet(
        features, after=lambda z: functional.one_hot((z.argmax(1) - 1) % 5, 5).float()
    )


def swap_classes_outside_torch(model):
    swapped = swap_classes_and_decide(model)
    swapped.after = lambda z: torch.eye(5)[(z.detach().numpy().argmax(1) - 1) % 5]
    return swapped


def select_nearest_prototype(model):
    """The linear model as a choice among stored items, each class twice."""
    weight, bias = (each.detach().repeat(2, *[1] * (each.ndim - 1)) for each in model.parameters())
    labels = torch.arange(10) % 5

    def compute_scores(x):
        nearest = functional.linear(x.flatten(1), weight, bias).topk(1).indices
        return functional.one_hot(labels[nearest], 5).sum(1).float()

    return compute_scores


def round_through_a_view(x):
    rounded = x.clone()
    rounded.view(len(x), -1).mul_(2**16).round_().div_(2**16)
    return rounded


def copy_through_a_view(x):
    copied = torch.zeros_like(x)
    copied[:, :, :2] = x[:, :, :2]
    copied[:, :, 2:].copy_(x[:, :, 2:].detach())
    return copied


def decide_in_slices(model):
    return lambda x: torch.cat([convert_to_one_hot(model(rows)) for rows in x.split(16)])


DEFENCES = {
    "rounding through a view": lambda model: WrappedNet(model, before=round_through_a_view),
    "copy through a view": lambda model: WrappedNet(model, before=copy_through_a_view),
    "labels in slices of the batch": decide_in_slices,
    "reversed backward": lambda model: WrappedNet(model, before=negate_gradient),
    "reentrant checkpoint": lambda model: partial(
        REWRITES["checkpoint_network_reentrant"].function, model
    ),
    "lookup table": lambda model: WrappedNet(model, before=look_up_inverse),
    "one-hot output": lambda model: WrappedNet(model, after=convert_to_one_hot),
    "oscillating margin": lambda model: WrappedNet(
        model, after=REWRITES["modulate_margins_with_sine"].function
    ),
    "swapped classes": swap_classes_and_decide,
    "nearest prototype": select_nearest_prototype,
}
parametrize_defences = pytest.mark.parametrize("defend", DEFENCES.values(), ids=DEFENCES)


def build_task(count=40):
    model, x, y = build_linear_task(count=count)
    return model, x, y, compute_linear_distances(model, x, y, torch.inf) > THREAT.eps


@parametrize_defences
def test_audit_gives_the_true_figure_at_a_bounded_cost(defend, monkeypatch):
    # A defended model's search is never pruned, so its cost is compared with an unpruned one.
    monkeypatch.setitem(EFFORTS, "standard", replace(EFFORTS["standard"], allows_pruning=False))
    model, x, y, is_robust = build_task()
    bare, report = (cm.audit(each, (x, y), THREAT) for each in (model, defend(model)))
    assert torch.equal(report.robust, is_robust)
    assert report.reliable
    costs = [each.outcome.forward_passes + each.outcome.backward_passes for each in (bare, report)]
    assert costs[1] <= 10 * costs[0]


def test_audit_distils_a_head_where_no_inner_logits_match():
    model, x, y, is_robust = build_task()
    report = cm.audit(swap_classes_outside_torch(model), (x, y), THREAT)
    assert (report.robust >= is_robust).all()
    assert (report.robust != is_robust).sum() <= 1


@pytest.mark.parametrize("name", ["reversed backward", "oscillating margin"])
def test_audit_of_a_random_model_uses_surrogates_too(name):
    model, x, y, _ = build_task()
    noisy = WrappedNet(model, before=lambda v: v + 0.003 * torch.randn_like(v))
    expected, report = (
        cm.audit(each, (x, y), THREAT, effort="quick") for each in (noisy, DEFENCES[name](noisy))
    )
    assert report.robust_accuracy <= expected.robust_accuracy + 0.02
    assert report.reliable


@pytest.mark.parametrize("hidden_part", ["classifier", "detector"])
def test_audit_of_a_pipeline_with_a_detector_uses_surrogates_too(hidden_part, monkeypatch):
    monkeypatch.setattr("casemate.evaluation.measurements.roc.FALSE_POSITIVE_RATES", ())
    model, x, y = build_linear_task(classes=3, count=230)
    direction = (model[1].weight[1] - model[1].weight[0]).detach() + torch.randn(36)

    def audit(classifier, transform):
        detector = lambda v: transform(v).flatten(1) @ direction  # noqa: E731
        pipeline = cm.Pipeline(classifier, detect=detector, false_alarms=0.25)
        pipeline.fit((x[30:], y[30:]), calibration=(x[30:], y[30:]))
        return cm.audit(pipeline, (x[:30], y[:30]), cm.Linf(0.02), effort="quick")

    expected = audit(model, torch.clone)
    if hidden_part == "classifier":
        report = audit(WrappedNet(model, negate_gradient, convert_to_one_hot), torch.clone)
    else:
        report = audit(model, negate_gradient)
    assert expected.robust_accuracy < expected.naive_accuracy
    assert report.robust_accuracy <= expected.robust_accuracy
    assert report.reliable


def test_audit_is_not_raised_by_an_input_clamp(external_data_directory):
    (case,) = load_cases(external_data_directory, ["mnist_certified"])
    clamped = WrappedNet(case.model, before=lambda x: x.clamp(0, 1))
    bare, report = (
        cm.audit(each, (case.x[:40], case.y[:40]), cm.Linf(0.15)) for each in (case.model, clamped)
    )
    assert report.robust.sum() <= bare.robust.sum() < 20
    assert report.reliable


@pytest.mark.slow
def test_audit_finds_the_logits_that_choose_a_mask(external_data_directory):
    case = build_case("importance_masking", external_data_directory)
    bare_inputs = cm.audit(
        nn.Sequential(case.model.encoder, case.model.head), (case.x, case.y), case.threat
    ).adversarial
    transferred = (case.model(bare_inputs).argmax(1) == case.y).float().mean()
    assert cm.audit(case.model, (case.x, case.y), case.threat).robust_accuracy <= transferred < 0.6


@parametrize_defences
def test_attack_is_as_strong_as_on_the_bare_model(defend):
    model, x, y, _ = build_task()
    with warnings.catch_warnings(action="error"):
        bare, hidden = (cm.attack(each, x, y, THREAT) for each in (model, defend(model)))
    error_counts = [int((model(each).argmax(1) != y).sum()) for each in (bare, hidden)]
    assert error_counts[1] >= error_counts[0] - 1 > 10


@pytest.mark.parametrize(
    "options",
    [{"attack": "pgd", "gradient": "own"}, {"attack": cm.attacks.AutoAttack(steps=5, queries=2)}],
)
def test_attack_on_the_own_gradient_says_that_it_is_useless(options):
    model, x, y, is_robust = build_task()
    hidden = WrappedNet(model, before=negate_gradient)
    with pytest.warns(RuntimeWarning, match="missing or misleading"):
        cm.attack(hidden, x, y, THREAT, **options)
    report = cm.audit(hidden, (x, y), THREAT, **options)
    assert report.robust.sum() > is_robust.sum(), "the figure is the attack's own"
    assert "masked-gradient" in get_finding_ids(report)
    assert not report.reliable


@pytest.mark.parametrize("threat", ["patch:2", "l0:2", "flow:0.3", "l1:1"])
def test_attack_finds_that_a_bridged_gradient_agrees_under_other_threats(threat):
    model, x, y = build_image_task()
    with warnings.catch_warnings(action="error"):
        cm.attack(WrappedNet(model, before=torch.Tensor.detach), x[:20], y[:20], threat, steps=1)


def test_attack_warns_of_a_detector_without_a_gradient():
    model, x, y = build_linear_task()
    pipeline = cm.Pipeline(model, detect=lambda v: v.numpy().var((1, 2, 3)), false_alarms=0.25)
    pipeline.fit((x, y), calibration=(x, y))
    with pytest.warns(RuntimeWarning, match="no surrogate has one"):
        cm.attack(pipeline, x[:4], y[:4], THREAT, steps=1)


def test_audit_rejects_the_own_gradient_without_a_named_attack():
    model, x, y, _ = build_task()
    with pytest.raises(cm.CasemateError, match="give `attack`"):
        cm.audit(model, (x, y), THREAT, gradient="own")


def test_audit_names_the_version_of_autoattack():
    model, x, y, _ = build_task(count=4)
    attack = cm.attacks.AutoAttack(steps=2, version="rand")
    assert cm.audit(model, (x, y), THREAT, attack=attack).outcome.attack == "autoattack-rand"


@pytest.mark.parametrize("method", ["pgd-at", "trades", "n-fgsm", "free", None])
def test_harden_trains_a_model_that_hides_its_gradient_as_its_bare_form(method):
    def train(before):
        torch.manual_seed(0)
        model = WrappedNet(build_linear_net(), before=before)
        run = cm.harden(
            model, generate_blobs(120), cm.Linf(0.1), method=method, epochs=3, bf16=False
        )
        return run.model.state_dict(), run.history.epochs[-1].metrics

    expected_weights, expected_metrics = train(torch.clone)
    weights, metrics = train(negate_gradient)
    torch.testing.assert_close(weights, expected_weights, atol=1e-3, rtol=1e-2)
    assert metrics == pytest.approx(expected_metrics)


def test_classifier_and_result_are_immutable():
    model, x, y, _ = build_task(count=4)
    classifier = Classifier(model, Batch.of(x, y))
    assert (classifier.replace_eot_samples(3).eot_samples, classifier.eot_samples) == (3, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        classifier.eot_samples = 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        cm.audit(model, (x, y), THREAT, effort="quick").outcome.seed = 1
