import copy

import pytest
import torch
from support.models import WrappedNet, build_image_task, build_linear_task, build_problem
from support.training import build_session, build_small_net, generate_blobs, has_same_weights
from torch import nn

import casemate as cm
from casemate.attacks.gradient.perceptual import FastLpa, Lpa
from casemate.attacks.verification import verify_candidates
from casemate.data.batch import Batch
from casemate.methods import Pat
from casemate.models.classifier import Classifier
from casemate.models.lpips import Lpips, compute_lpips_distance
from casemate.runtime.randomness import Randomness
from casemate.threats import as_threat, perceptual
from casemate.threats.perceptual import Perceptual

# With this network the distance is that between the inputs scaled to unit length.
ANGLE = {"network": nn.Sequential(nn.Flatten()), "layers": ["0"]}


def compute_distance(network, x, other, layers=()):
    lpips, labels = Lpips.from_network(network, layers), torch.zeros(len(x)).long()
    return compute_lpips_distance(
        *(lpips.extract_features(Batch.of(item, labels)) for item in (x, other))
    ).detach()


def test_lpips_matches_the_formula_on_the_last_activation_of_each_size():
    x, _ = generate_blobs(5)
    network, other = build_small_net(), x.flip(0)
    before = copy.deepcopy(network)
    actual = compute_distance(network, x, other)
    assert network.training and has_same_weights(network, before)
    expected = 0
    for part in (network.eval()[:3], network[:4]):
        a, b = (nn.functional.normalize(part(item), dim=1) for item in (x, other))
        expected += (a - b).square().sum(1).mean((1, 2))
    torch.testing.assert_close(actual, expected.sqrt().detach(), atol=1e-3, rtol=0)
    torch.testing.assert_close(actual, compute_distance(network, x, other, ("2", "3")))
    torch.testing.assert_close(actual[:1], compute_distance(network, x[:1], other[:1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_perceptual_region_has_exact_membership_and_projects_just_inside(dtype, monkeypatch):
    model, x, y = build_image_task()
    model, x = model.to(dtype), x.to(dtype)
    monkeypatch.setattr(perceptual, "CHUNK_ELEMENTS", 7 * x[0].numel())
    region = Perceptual(0.2, network=model).around(Batch.of(x, y))
    point = region.sample(Randomness(0))
    distances = compute_distance(model, x, point)
    assert region.contains(point).all() and ((distances > 0.19) & (distances <= 0.2)).all()
    assert torch.equal(region.project(point), point)
    further = x.lerp(point, 1.02).clamp(0, 1)
    assert torch.equal(region.contains(further), compute_distance(model, x, further) <= 0.2)
    assert not region.contains(further).all()
    assert not region.contains(x - 1e-3).all()
    assert not region.contains(x * torch.nan).any()


@pytest.mark.parametrize(
    ("attack", "share"), [(Lpa(), 0.95), (FastLpa(steps=40, penalty=100), 0.8)]
)
def test_lpa_attacks_match_the_closed_form_on_a_linear_model(attack, share):
    model, x, _ = build_linear_task(classes=2, count=100)
    with torch.no_grad():
        model[1].weight -= model[1].weight.mean(1, keepdim=True)
        model[1].bias.zero_()
    y, normal = model(x).argmax(1), (model[1].weight[0] - model[1].weight[1]).detach()
    angles = torch.cosine_similarity(x.flatten(1), normal[None]).abs().asin()
    is_breakable = 2 * (angles / 2).sin() <= 0.03
    problem = build_problem(model, x, y, Perceptual(0.03, **ANGLE))
    point = attack.run(problem)
    is_broken = verify_candidates(problem, point).is_successful
    assert problem.region.contains(point).all() and 20 < is_breakable.sum() < 80
    assert not (is_broken & ~is_breakable).any()
    assert is_broken.sum() >= share * is_breakable.sum()


def test_fast_lpa_penalty_applies_only_beyond_the_bound():
    model, x, y = build_linear_task(count=6)

    def run_attack(eps, penalty):
        problem = build_problem(model, x, y, Perceptual(eps, **ANGLE))
        return FastLpa(steps=4, penalty=penalty, project=False).run(problem)

    # No two inputs of positive values are further apart than the square root of 2.
    assert torch.equal(run_attack(1.5, 0), run_attack(1.5, 1000))
    unpenalised, penalised = (
        compute_distance(ANGLE["network"], x, run_attack(0.1, weight), ("0",))
        for weight in (0, 1000)
    )
    assert (penalised < unpenalised).all()


@pytest.mark.parametrize("network", ["own", "given"])
@pytest.mark.slow
def test_perceptual_audit_returns_only_inputs_within_the_bound(network):
    model, x, y = build_image_task()
    threat = as_threat("perceptual:0.1") if network == "own" else Perceptual(0.1, network=model)
    report = cm.audit(model, (x[:20], y[:20]), threat)
    assert 0 < report.robust_accuracy < report.clean_accuracy and report.reliable
    assert (compute_distance(model, x[:20], report.adversarial) <= 0.1).all()


def test_perceptual_threat_rejects_a_model_that_cannot_measure_lpips():
    model, x, y = build_linear_task(count=4)
    with pytest.raises(cm.CasemateError, match="network=classifier"):
        cm.audit(cm.Pipeline(model, purify=["bit-depth"]), (x, y), Perceptual(0.1))
    with pytest.raises(cm.CasemateError, match="network=classifier"):
        cm.audit(
            WrappedNet(model, before=lambda x: x + torch.randn_like(x)), (x, y), Perceptual(0.1)
        )
    with pytest.raises(cm.CasemateError, match="no layer 'none'"):
        cm.audit(model, (x, y), Perceptual(0.1, network=model, layers=["none"]))


def test_perceptual_region_keeps_its_network_when_bound_to_a_surrogate():
    x, y = generate_blobs(4)
    batch, first = Batch.of(x, y), build_small_net()
    region = Perceptual(0.1).around(batch).bind_model(Classifier(first, batch))
    assert region.bind_model(Classifier(build_small_net(1), batch)).lpips.network is first


def test_pat_ramps_its_own_bound_and_leaves_misclassified_inputs_clean():
    model, x, y = build_image_task()

    def perturb_inputs(threat, progress=1.0, **options):
        session, batch = build_session(model, x, y, Pat(**options), threat, ramp=0.5)
        session.progress = progress
        return session.method.perturb(session, batch).x

    adversarial_x, is_wrong = perturb_inputs(cm.Linf(0.001)), model(x).argmax(1) != y
    assert torch.equal(adversarial_x, perturb_inputs(cm.Flow(0.1)))
    assert torch.equal((adversarial_x == x).flatten(1).all(1), is_wrong) and is_wrong.any()
    # The bound is soft: it holds only where the penalty outweighs the slope of the margin.
    penalised = perturb_inputs(cm.Linf(0.001), penalty=1000)
    assert compute_distance(model, x, penalised)[~is_wrong].median() == pytest.approx(0.25, rel=0.3)
    halved = perturb_inputs(cm.Linf(0.001), progress=0.25)
    assert torch.equal(halved, perturb_inputs(Perceptual(0.125)))
    assert torch.equal(halved, perturb_inputs(cm.L2(1), bound=Perceptual(0.125, network=model)))


@pytest.mark.filterwarnings("ignore:The model has not learned")
def test_perceptual_threat_of_a_reopened_run_requires_its_network_again(tmp_path):
    threat = Perceptual(0.05, network=build_small_net())
    cm.harden("cnn", generate_blobs(60), threat, method=Pat(steps=1), epochs=1, out=tmp_path)
    run = cm.open_run(tmp_path)
    with pytest.raises(cm.CasemateError, match="only named here"):
        cm.audit(run.model, generate_blobs(6, seed=1), run.threat)
