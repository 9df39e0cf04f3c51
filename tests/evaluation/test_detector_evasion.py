import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linprog
from scipy.stats import norm
from support.models import WrappedNet, build_image_task, build_linear_task, get_finding_ids

import casemate as cm
from casemate.attacks.goals import Misclassify
from casemate.attacks.gradient.detector_evasion import JointAscent
from casemate.attacks.problem import Problem
from casemate.attacks.verification import verify_candidates
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.evaluation import group as group_module
from casemate.evaluation.measurements import roc
from casemate.runtime.randomness import Randomness
from casemate.threats.base import DiscreteRegion, Threat
from casemate.workflows.inputs.attack_context import open_attack_context

EPS = 0.02
INDICES = slice(9, 13)


@pytest.fixture(autouse=True)
def disable_other_thresholds(monkeypatch):
    monkeypatch.setattr(roc, "FALSE_POSITIVE_RATES", ())


@cache
def build_linear_case(count=30):
    """Build three classes, and a detector direction along which class 0 loses."""
    model, x, y = build_linear_task(classes=3, count=2000)
    x, y = x[y == 0][: count + 400], y[y == 0][: count + 400]
    weight = model[1].weight.detach()
    noise = torch.randn(36, generator=torch.Generator().manual_seed(1))
    direction = weight[1] + weight[2] - 2 * weight[0] + noise
    return model, x[:count], y[:count], (x[count:], y[count:]), direction


def build_pipeline(score=None, false_alarms=0.25):
    model, _, _, clean, direction = build_linear_case()
    detect = score or (lambda x: x.flatten(1) @ direction.to(x))
    pipeline = cm.Pipeline(copy.deepcopy(model), detect=detect, false_alarms=false_alarms)
    return pipeline.fit(clean, calibration=clean)


def compute_optimal_margins(threshold, eps=EPS):
    """Solve a linear program for the largest wrong-class margin on an accepted input."""
    model, x, y, _, direction = build_linear_case()
    weight, logits = model[1].weight.detach().numpy(), model(x).detach().numpy()
    margins = torch.full((len(x),), -torch.inf)
    for index, label in enumerate(y.tolist()):
        slack = float(threshold - x[index].flatten() @ direction)
        for target_class in {0, 1, 2} - {label}:
            best = linprog(
                weight[label] - weight[target_class],
                [direction.numpy()],
                [slack],
                bounds=(-eps, eps),
            )
            if best.success:
                margins[index] = max(
                    margins[index],
                    float(logits[index, target_class] - logits[index, label] - best.fun),
                )
    return margins


def compute_exact_robustness(pipeline, eps=EPS):
    accepted = ~pipeline.predict(build_linear_case()[1]).rejected
    return accepted & (compute_optimal_margins(pipeline.detectors[0].threshold[0], eps) < 0)


def run_audit(pipeline, threat=None, **options):
    _, x, y, *_ = build_linear_case()
    return cm.audit(pipeline, (x, y), threat or cm.Linf(EPS), **{"effort": "quick"} | options)


def assert_breaks_are_accepted(pipeline, report, y):
    broken = report.outcome.correct & ~report.robust
    prediction = pipeline.predict(report.adversarial)
    assert broken.any()
    assert ((prediction.labels != y) & ~prediction.rejected)[broken].all()


@cache
def run_standard_audit():
    pipeline = build_pipeline()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roc, "FALSE_POSITIVE_RATES", (0.1, 0.5))
        return pipeline, run_audit(pipeline, effort="standard")


def test_audit_of_a_linear_detector_matches_the_linear_program():
    pipeline, report = run_standard_audit()
    model, x, y, *_ = build_linear_case()
    assert torch.equal(report.robust, compute_exact_robustness(pipeline))
    assert_breaks_are_accepted(pipeline, report, y)
    is_rejected = pipeline.predict(x).rejected
    assert report.clean_accuracy == pytest.approx(1 - float(is_rejected.float().mean()))
    assert report.detection.false_alarms.count == is_rejected.sum()
    # The detector helps, though less than an attacker who ignores it would conclude.
    is_robust_without_detector = cm.audit(model, (x, y), cm.Linf(EPS)).robust & ~is_rejected
    assert (
        is_robust_without_detector.float().mean() < report.robust_accuracy < report.naive_accuracy
    )
    assert report.reliable
    margins = compute_optimal_margins(pipeline.detectors[0].threshold[0])
    assert report.detection.unbeaten.count == (margins < 0).sum()


def test_adaptive_roc_matches_the_linear_program():
    pipeline, report = run_standard_audit()
    fooled, curve = report.outcome.detection.fooled, report.detection.adaptive
    assert curve.examples == fooled.sum()
    scores = build_linear_case()[1].flatten(1) @ build_linear_case()[4]
    ranked = pipeline.detectors[0].clean_scores[:, 0].sort(descending=True).values
    for rate in (0.1, 0.25, 0.5):
        threshold = ranked[int(rate * 401) - 1]
        point = (
            (scores > threshold).double().mean(),
            (compute_optimal_margins(threshold)[fooled] < 0).double().mean(),
        )
        assert tuple(map(float, point)) in zip(curve.false_alarms, curve.stopped, strict=True)
    assert curve.area < report.detection.unaware.area


@pytest.mark.parametrize("balance", ["hinge", "least", "adaptive", "orthogonal"])
def test_joint_ascent_breaks_feasible_examples_with_each_balance(balance):
    pipeline, (_, x, y, *_) = build_pipeline(), build_linear_case()
    threat, is_broken = cm.Linf(2 * EPS), torch.zeros(len(x), dtype=torch.bool)
    with open_attack_context(
        pipeline, InMemory(x, y), threat, seed=0, use_rejection=True
    ) as context:
        for target_class in (1, 2):
            goal = Misclassify(y).replace_target(torch.full_like(y, target_class))
            problem = Problem(context.model, threat.around(Batch.of(x, y)), goal, Randomness(0))
            is_broken |= verify_candidates(
                problem, JointAscent(60, 0.25, balance).run(problem, x)
            ).is_successful
    margins = compute_optimal_margins(pipeline.detectors[0].threshold[0], 2 * EPS)
    # Orthogonal steps settle on one blend of the two gradients, which need not be the best.
    assert is_broken[margins > (0.5 if balance == "orthogonal" else 0.2)].all()
    assert not is_broken[margins < 0].any()


def test_audit_evades_a_binary_detector_by_matching_references():
    model, x, y = build_linear_task(count=20)
    reference_logits = model(x).detach().numpy()

    def is_outlier(x):
        logits = model(x).detach().numpy()
        return np.linalg.norm(logits[:, None] - reference_logits, axis=2).min(1) > 0.1

    pipeline = cm.Pipeline(model, detect=is_outlier, false_alarms=0.1).fit(
        (x, y), calibration=(x, y)
    )
    report = cm.audit(pipeline, (x, y), cm.Linf(0.1), effort="quick")
    assert (report.naive_accuracy, report.robust_accuracy) == (1, 0)
    assert sum(stage.broken for stage in report.outcome.stages if "matching" in stage.name) > 10


def test_audit_is_unchanged_by_a_detector_that_accepts_everything():
    model, x, y, *_ = build_linear_case()
    report = run_audit(build_pipeline(lambda x: torch.zeros(len(x))))
    assert torch.equal(report.robust, cm.audit(model, (x, y), cm.Linf(EPS)).robust)
    assert report.reliable
    assert report.detection.unaware.area == 0.5
    assert "false-alarms" in get_finding_ids(report)


def score_in_numpy(x):
    return x.numpy().reshape(len(x), -1) @ build_linear_case()[4].numpy()


def test_audit_queries_a_detector_without_a_gradient():
    pipeline = build_pipeline(score_in_numpy)
    report, exact = run_audit(pipeline), compute_exact_robustness(pipeline)
    assert (report.robust >= exact).all()
    assert (report.robust != exact).sum() <= 1
    assert "opaque-detector" in get_finding_ids(report)
    assert not report.reliable


def test_audit_recovers_the_gradient_of_a_detector_under_no_grad():
    pipeline = build_pipeline(torch.no_grad()(lambda x: x.flatten(1) @ build_linear_case()[4]))
    report = run_audit(pipeline)
    assert torch.equal(report.robust, compute_exact_robustness(pipeline))
    assert "opaque-detector" not in get_finding_ids(report)


@pytest.mark.slow
def test_audit_scores_a_random_detector_by_its_acceptance_probability():
    _, x, y, _, direction = build_linear_case()
    deviation = 0.3
    pipeline = build_pipeline(lambda x: x.flatten(1) @ direction + deviation * torch.randn(len(x)))
    report, threshold = run_audit(pipeline), float(pipeline.detectors[0].threshold)
    clean, attacked = (
        norm.cdf((threshold - inputs.flatten(1) @ direction) / deviation)
        for inputs in (x, report.adversarial)
    )
    wrong = (pipeline(report.adversarial).argmax(1) != y).numpy()
    assert report.clean_accuracy == pytest.approx(clean.mean(), abs=0.02)
    # The draws are paired, so an attack is accepted on the draws that suit its clean input best.
    assert report.robust_accuracy == pytest.approx(
        np.maximum(clean - attacked * wrong, 0).mean(), abs=0.02
    )
    is_breakable = compute_optimal_margins(threshold - 2 * deviation) > 0.05
    assert is_breakable.any() and not report.robust[is_breakable].any()


@pytest.mark.parametrize(
    "options", [{"knowledge": "scores"}, {"attack": "apgd-t"}, {"attack": "fab"}], ids=str
)
@pytest.mark.slow
def test_audit_with_other_attacks_finds_accepted_inputs(options):
    pipeline = build_pipeline()
    report = run_audit(pipeline, **options)
    assert (report.robust >= compute_exact_robustness(pipeline)).all()
    assert_breaks_are_accepted(pipeline, report, build_linear_case()[2])


def test_audit_reports_a_weak_attack_on_a_detector():
    weak = cm.attacks.Pgd(steps=1, step_size=0.01, random_start=False)
    assert "weak-attack" in get_finding_ids(run_audit(build_pipeline(), attack=weak))


@pytest.mark.slow
def test_audit_distances_and_curve_count_only_accepted_inputs():
    pipeline = build_pipeline()
    x, y = (column[INDICES] for column in build_linear_case()[1:3])
    report = cm.audit(pipeline, (x, y), cm.Linf(EPS), effort="quick", distances=True, curve=True)
    assert torch.equal(report.distances > 0, report.outcome.correct)
    for index, distance in enumerate(report.distances.tolist(), INDICES.start):
        assert not compute_exact_robustness(pipeline, distance * 1.001)[index]
        assert not distance or compute_exact_robustness(pipeline, distance * 0.85)[index]
    curve = {point.factor: point.accuracy for point in report.outcome.curve}
    assert curve[0] == pytest.approx(report.clean_accuracy)
    assert curve[2] == pytest.approx(
        float(compute_exact_robustness(pipeline, 2 * EPS)[INDICES].float().mean())
    )


class TwoValueRegion(DiscreteRegion):
    """Up to two values may be set to 1."""

    @property
    def origin(self):
        return self.batch.x

    def render(self, point):
        return self.batch.with_inputs(point)

    def contains(self, point):
        return (point != self.origin).flatten(1).sum(1) <= 2

    def sample(self, random):
        return self.origin

    def moves(self, point):
        example_indices = torch.arange(len(point)).repeat_interleave(36)
        moves = torch.maximum(
            point[example_indices], torch.eye(36).repeat(len(point), 1).view(-1, 1, 6, 6)
        )
        allowed = self.select(example_indices).contains(moves)
        return example_indices[allowed], moves[allowed]


class TwoValueThreat(Threat):
    def around(self, batch):
        return TwoValueRegion(batch)

    def describe(self):
        return "Two values may be raised."


@pytest.mark.parametrize(
    "threat",
    [cm.L2(0.15) | cm.L1(0.5), cm.L0(1), cm.Flow(0.5), cm.Patch(2), TwoValueThreat()],
    ids=type,
)
@pytest.mark.slow
def test_audit_counts_only_accepted_inputs_under_every_threat(threat):
    pipeline, (_, x, y, *_) = build_pipeline(), build_linear_case()
    report = cm.audit(pipeline, (x[:12], y[:12]), threat, effort="quick")
    assert_breaks_are_accepted(pipeline, report, y[:12])
    assert report.robust_accuracy <= report.naive_accuracy


@pytest.mark.slow
def test_audit_of_a_pipeline_times_out_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(group_module, "MAX_GROUP_SIZE", 15)
    pipeline = build_pipeline()
    timed_out = run_audit(pipeline, budget=1e-9, out=tmp_path)
    assert (timed_out.robust_accuracy, timed_out.detection.unbeaten.count, timed_out.reliable) == (
        0,
        0,
        False,
    )
    first, resumed = run_audit(pipeline, out=tmp_path), run_audit(pipeline, out=tmp_path)
    assert torch.equal(first.robust, resumed.robust)
    assert first.detection == resumed.detection
    pipeline.detectors[0].threshold += 1
    with pytest.raises(cm.CasemateError, match="different model"):
        run_audit(pipeline, out=tmp_path)


def test_audit_reports_hidden_detectors_as_critical(tmp_path):
    models, (_, x, y, *_) = {"model": build_pipeline()}, build_linear_case()
    wrappers = (
        WrappedNet(models["model"]),
        cm.Pipeline(WrappedNet(models["model"]), "bit-depth"),
        lambda x: models["model"].screen(x).logits,
    )
    for wrapper in wrappers:
        report = cm.audit(wrapper, (x[:4], y[:4]), cm.Linf(0.2), effort="quick")
        assert "hidden-detectors" in get_finding_ids(report)
        assert not report.reliable
    with pytest.raises(cm.CasemateError, match="hides their"):
        cm.save_examples(wrappers[0], (x, y), cm.Linf(EPS), tmp_path)


def test_attack_returns_inputs_that_are_accepted():
    pipeline, (_, x, y, *_) = build_pipeline(), build_linear_case()
    prediction = pipeline.predict(cm.attack(pipeline, x, y, cm.Linf(EPS), attack="apgd-t"))
    margins = compute_optimal_margins(pipeline.detectors[0].threshold[0])
    assert ((prediction.labels != y) & ~prediction.rejected)[margins > 0.2].all()
    prediction = pipeline.predict(cm.attack(pipeline, x, y, cm.Linf(0.3), target=1, steps=100))
    assert ((prediction.labels == 1) & ~prediction.rejected).all()


def test_save_examples_writes_files_that_the_detector_accepts(tmp_path):
    model, x, y = build_image_task()

    def measure_border_energy(x):
        return x[:, 0, :2].square().sum((1, 2)) + x[:, 0, :, :2].square().sum((1, 2))

    pipeline = cm.Pipeline(model, detect=measure_border_energy, false_alarms=0.1)
    pipeline.fit((x, y), calibration=(x, y))
    before = copy.deepcopy(pipeline.state_dict())
    saved = cm.save_examples(pipeline, (x, y), cm.Linf(0.2), tmp_path, limit=12)
    entries = json.loads((tmp_path / "examples.json").read_text())["examples"]
    assert len(entries) >= saved.attacked - 1 > 5
    for entry in entries:
        path = tmp_path / entry["file"]
        pixels = np.load(path) if path.suffix == ".npy" else np.array(Image.open(path))[None]
        prediction = pipeline.predict(pixels[None])
        assert prediction.labels != entry["label"] and not prediction.rejected
    assert all(torch.equal(value, before[key]) for key, value in pipeline.state_dict().items())
    assert all(weight.requires_grad for weight in model.parameters())
