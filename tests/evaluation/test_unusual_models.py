"""Models that are no defence, but that a gradient or a batch treats unusually."""

import copy
import threading
import warnings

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
from torch.ao import quantization
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import casemate as cm

THREAT = cm.Linf(0.01)

EQUIVALENT_FORMS = {
    "vmap": lambda model, x: torch.vmap(lambda row: model(row[None])[0])(x),
    "func.grad": lambda model, x: model(x + 0 * torch.func.grad(lambda v: model(v).sum())(x)),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "squeeze": lambda model, x: model(x).squeeze().log_softmax(1),
    "tiny logits": lambda model, x: model(x) * 1e-30,
    "huge logits": lambda model, x: model(x) * 1e25,
    "NaN gradient": lambda model, x: model(x.where(x > -1, (x - 2).sqrt())),
}


class FunctionWrappedNet(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


class StatefulIntegratorNet(nn.Module):
    def __init__(self, model, reduce):
        super().__init__()
        self.model, self.reduce, self.potential = model, reduce, 0.0

    def forward(self, x):
        logits = self.model(x) + self.potential
        self.potential = 0.5 * self.reduce(logits)
        return logits


def count_correct(model, x, y):
    return int((model(x).argmax(1) == y).sum())


def quantise_statically(model, x):
    model = copy.deepcopy(model)
    quantization.fuse_modules(model, [["0", "1", "2"]], inplace=True)
    model = nn.Sequential(quantization.QuantStub(), *model, quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig("x86")
    observed = quantization.prepare(model)
    observed(x)
    return quantization.convert(observed)


@pytest.mark.parametrize("function", EQUIVALENT_FORMS.values(), ids=EQUIVALENT_FORMS)
def test_audit_and_attack_match_those_of_the_plain_form(function):
    model, x, y = build_image_task()
    x, y, threat = x[:20], y[:20], cm.L2(0.5)
    forms = model, FunctionWrappedNet(model, function)
    expected, report = (cm.audit(each, (x, y), threat, effort="quick") for each in forms)
    assert report.robust.sum() == expected.robust.sum() < report.outcome.correct.sum()
    assert report.reliable
    counts = [count_correct(model, cm.attack(each, x, y, threat), y) for each in forms]
    assert counts[1] <= counts[0] + 1


def test_attack_follows_the_tiny_gradient_of_a_saturated_softmax():
    model, x, y = build_linear_task()
    threat, saturated = cm.L2(0.03), WrappedNet(model, after=lambda z: 300 * z)
    margins = saturated(x).topk(2).values.diff().abs()[:, 0]
    is_underflowing = (margins > 55) & (margins < 80)
    adversarial = cm.attack(saturated, x, y, threat, attack="fgsm", gradient="own", bf16=False)
    distances = (adversarial - x).flatten(1).norm(dim=1)[is_underflowing]
    assert len(distances) and torch.allclose(distances, torch.tensor(threat.eps), rtol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_audit_of_an_int8_model_is_as_strong_as_transfer_from_its_float_form(mode):
    model, x, y = build_image_task()
    threat = cm.Linf(16 / 255)
    int8 = (
        quantise_statically(model, x) if mode == "static" else quantization.quantize_dynamic(model)
    )
    transferred = count_correct(int8, cm.audit(model, (x, y), threat).adversarial, y)
    report = cm.audit(int8, (x, y), threat, effort="quick")
    assert report.outcome.correct.sum() == count_correct(int8, x, y)
    assert report.robust.sum() <= transferred + 1
    assert report.reliable
    assert count_correct(int8, cm.attack(int8, x, y, threat), y) <= transferred + 5


@pytest.mark.parametrize("reduce", [torch.clone, lambda z: z.mean(0)], ids=["rows", "mean"])
def test_audit_rejects_a_stateful_model(reduce):
    model, x, y = build_linear_task()
    with pytest.raises(cm.CasemateError, match="keeps state between calls"):
        cm.audit(StatefulIntegratorNet(model, reduce), (x, y), THREAT)


def test_audit_accepts_a_cached_activation_beside_a_private_generator():
    model, x, y = build_linear_task(count=6)
    generator = torch.Generator()

    def add_noise(inner, v):
        inner.cached = v + 0.003 * torch.randn(v.shape, generator=generator)
        return inner(inner.cached)

    report = cm.audit(FunctionWrappedNet(model, add_noise), (x, y), THREAT, effort="quick")
    assert "random-model" in get_finding_ids(report)


def test_audit_leaves_no_graph_on_the_buffer_of_an_uncopyable_model():
    model, x, y = build_linear_task(count=10)

    def call_through_buffer(inner, v):
        inner.scratch[: len(v)] = v
        return inner(inner.scratch[: len(v)].clone())

    model.register_buffer("scratch", torch.zeros(4096, 1, 6, 6))
    model.lock = threading.Lock()
    cm.audit(FunctionWrappedNet(model, call_through_buffer), (x, y), THREAT, effort="quick")
    assert not model.scratch.requires_grad and not model.scratch.any()


@pytest.mark.parametrize("layer_count", [1, 6], ids=["feature maps", "vectors"])
def test_audit_reports_scores_that_depend_on_the_batch(layer_count):
    model, x, y = build_image_task()

    def normalise_by_batch(layers, v):
        hidden = functional.batch_norm(layers[:layer_count](v), None, None, training=True)
        return layers[layer_count + (layer_count == 1) :](hidden)

    report = cm.audit(
        FunctionWrappedNet(model, normalise_by_batch), (x[:20], y[:20]), THREAT, effort="quick"
    )
    assert "batch-dependence" in get_finding_ids(report)
    assert not report.reliable


def test_audit_reports_a_range_that_the_batch_sets():
    model, x, y = build_image_task()
    x = x[:20] * torch.linspace(1, 0.4, 20).view(-1, 1, 1, 1)
    normalised = WrappedNet(model, before=lambda v: v / v.max())
    assert "batch-dependence" in get_finding_ids(
        cm.audit(normalised, (x, y[:20]), THREAT, effort="quick")
    )


@pytest.mark.parametrize("index", [slice(None), 1], ids=["all rows", "one row"])
def test_audit_names_nan_scores(index):
    model, x, y = build_linear_task()
    is_marked = torch.isin(x[:, 0, 0, 0], x[index, 0, 0, 0])
    x[is_marked, 0, 0, 0] = 0
    broken = FunctionWrappedNet(model, lambda inner, v: inner(v) * v[:, 0, 0, :1] / v[:, 0, 0, :1])
    with pytest.raises(cm.CasemateError, match="NaN"):
        cm.audit(broken, (x, y), THREAT)


def test_certify_names_nan_scores():
    model, x, y = build_linear_task()
    with pytest.raises(cm.CasemateError, match="NaN"):
        cm.certify(WrappedNet(model, after=lambda z: z * torch.nan), (x, y), 0.1, draws=100)


def test_audit_is_unreliable_where_code_outside_torch_decides():
    model, x, _ = build_linear_task(count=20)
    weight, bias = (each.detach().clone().numpy() for each in model.parameters())
    with torch.no_grad():
        model[1].weight += torch.randn_like(model[1].weight) * 0.7
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))

    def decide(v):
        labels = (v.detach().flatten(1).numpy() @ weight.T + bias).argmax(1)
        return model(v).softmax(1) + 2 * torch.eye(5)[labels]

    y = decide(x).argmax(1)
    report = cm.audit(decide, (x, y), THREAT, effort="quick")
    assert "opaque-decision" in get_finding_ids(report)
    assert not report.reliable


def test_audit_notices_noise_behind_one_hot_labels():
    model, x, y = build_linear_task()
    farthest = compute_linear_distances(model, x, y, 2).topk(8).indices

    def decide(v):
        return functional.one_hot(model(v + 0.003 * torch.randn_like(v)).argmax(1), 5).float()

    report = cm.audit(decide, (x[farthest], y[farthest]), THREAT, effort="quick")
    assert "random-model" in get_finding_ids(report)


def test_attack_queries_a_model_without_any_gradient():
    model, x, y = build_linear_task(count=20)
    weight, bias = (each.detach().numpy() for each in model.parameters())
    robust_count = int((compute_linear_distances(model, x, y, torch.inf) > THREAT.eps).sum())

    def compute_scores(v):
        return torch.from_numpy(v.detach().numpy().reshape(len(v), -1) @ weight.T + bias)

    with warnings.catch_warnings(action="ignore"):
        adversarial = cm.attack(compute_scores, x, y, THREAT)
    assert count_correct(model, adversarial, y) == robust_count < 15
