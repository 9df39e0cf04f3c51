"""AutoAttack against closed forms, its own invariants and the reference implementation."""

from dataclasses import replace

import pytest
import torch
from support.models import (
    CPU,
    WrappedNet,
    build_linear_task,
    build_problem,
    compute_linear_distances,
)
from torch import nn

import casemate as cm
from casemate.attacks import AutoAttack, AutoAttackRand
from casemate.attacks.reference.apgd import run_apgd, run_targeted_apgd
from casemate.attacks.reference.fab import minimise_distance
from casemate.attacks.reference.objective import (
    build_raw_problem,
    compute_eot_gradient,
    run_attempts,
    select_target,
)
from casemate.attacks.reference.projections import (
    compute_exact_boundary_offset,
    compute_l1_correction,
    project_l1,
)
from casemate.attacks.reference.square import get_window_size, maximise_margin, run_square
from casemate.attacks.verification import verify_candidates
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.models.stages import Stage, use_stage_gradient
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import L1, L2, Linf

# Multiples of the L1 radius are exact in float32, so both implementations round them alike.
THREATS = {"Linf": Linf(0.005), "L2": L2(0.08), "L1": L1(0.5)}
SHORT_ATTACK = AutoAttack(steps=5, queries=20)

for_each_norm = pytest.mark.parametrize("norm", THREATS)


@pytest.fixture
def reference():
    return pytest.importorskip("pyautoattack", reason="pyautoattack is not installed")


@pytest.fixture
def shared_l1_projection(reference, monkeypatch):
    """L1 runs amplify rounding differences, so the projection is compared in a separate test."""

    def compute_correction(x, offset, radius):
        ball = L1(radius).around(Batch.of(x, torch.zeros(len(x), dtype=torch.long)))
        return compute_l1_correction(ball, offset)

    for module in (reference.autopgd_base, reference.square):
        monkeypatch.setattr(module, "L1_projection", compute_correction)


def build_task(count=12, shape=(3, 10, 10)):
    """Return a non-linear model with 10 classes, inputs partly on the box, and labels."""
    with fork_global_rng(0, CPU):
        x = (1.2 * torch.rand(count, *shape) - 0.1).clamp(0, 1)
        layers = nn.Linear(x[0].numel(), 24), nn.Tanh(), nn.Linear(24, 10)
    model = WrappedNet(nn.Sequential(nn.Flatten(), *layers), lambda x: 8 * (x - 0.5))
    model.eval().requires_grad_(False)
    return model, x, model(x).argmax(1)


def build_reference(reference, model, norm, steps=100, queries=5000, version="standard"):
    attack = reference.AutoAttack(model, norm=norm, eps=THREATS[norm].eps, seed=0, version=version)
    for apgd in (attack.apgd, attack.apgd_targeted):
        apgd.n_iter = apgd.n_iter_orig = steps
        apgd.n_iter_2, apgd.n_iter_min, apgd.size_decr = (
            max(int(fraction * steps), 1) for fraction in (0.22, 0.06, 0.03)
        )
    attack.fab.n_iter, attack.square.n_queries = steps, queries
    return attack


def record_inputs(model, run):
    """Return every batch that `model` receives during `run()`."""
    batches = []
    with model.register_forward_pre_hook(lambda _, args: batches.append(args[0].detach().clone())):
        run()
    return batches


def assert_same_inputs(model, run, run_reference):
    actual, expected = record_inputs(model, run), record_inputs(model, run_reference)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


class ZeroGradientQuantiser(Stage):
    """Has a zero gradient, and declares the identity as its surrogate."""

    gradient = "none"

    def purify(self, x):
        return (x * 255).round() / 255


class IdentityWithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()


def test_project_l1_is_a_soft_threshold_limited_by_the_box():
    x = torch.tensor([[0.5, 0.9, 0.5, 0.5]]).repeat(2, 1)
    ball = build_problem(nn.Identity(), x, torch.tensor([1, 1]), L1(0.5)).region
    offset = torch.tensor([[0.4, 0.8, -0.2, 0.05], [0.1, 0.3, 0.0, -0.1]])
    expected = torch.tensor([[0.3, 0.1, -0.1, 0.0], [0.1, 0.1, 0.0, -0.1]])
    torch.testing.assert_close(project_l1(ball, offset) - x, expected)


@pytest.mark.parametrize(
    ("norm", "expected"),
    [("Linf", [0.1, -0.2, 0.2, 0]), ("L2", [0.1, -0.24, 0.12, 0]), ("L1", [0.1, -0.3, 0, 0])],
)
def test_exact_boundary_offset_is_the_shortest_inside_the_box(norm, expected):
    x = torch.tensor([[0.9, 0.5, 0.5, 0.5]]).repeat(2, 1)
    ball = build_problem(nn.Identity(), x, torch.tensor([0, 0]), THREATS[norm]).region
    normal = torch.tensor([[4.0, -2.0, 1.0, 0.0]]).repeat(2, 1)
    offset = compute_exact_boundary_offset(ball, x, normal, torch.tensor([1.0, 50.0]))
    torch.testing.assert_close(offset, torch.tensor([expected, [0.1, -0.5, 0.5, 0]]))


def test_get_window_size_follows_the_schedule_of_10_000_queries():
    x, queries = torch.empty(1, 3, 32, 32), (0, 10, 11, 51, 201, 501, 1001, 2001, 4001)
    assert [get_window_size(x, q, True)[0] for q in queries] == [29, 29, 20, 14, 10, 7, 5, 4, 3]
    assert [get_window_size(x, q, False)[0] for q in queries] == [29, 29, 21, 15, 11, 7, 5, 5, 3]


@pytest.mark.parametrize("shape", [(7,), (2, 9), (6, 6), (1, 3, 8), (1, 14, 14), (2, 2, 3, 3)])
@for_each_norm
def test_square_increases_the_margin_for_any_input_shape(norm, shape):
    model, x, y = build_linear_task(shape, count=4)
    problem = build_raw_problem(build_problem(model, x, y, THREATS[norm].scaled(0.05)))
    problem = problem.replace_loss("margin")
    point = maximise_margin(problem, 30)
    assert (problem.region.compute_distance(point) <= 1.001 * problem.region.radius).all()
    assert problem.value(point).loss.mean() > problem.value(x).loss.mean()


def test_square_rejects_ties_and_spends_every_query():
    model, x, y = build_task(2)
    constant = WrappedNet(model, lambda batch: x[:1].expand_as(batch))
    problem = build_raw_problem(build_problem(constant, x, y[[0, 0]], Linf(0.1))).replace_loss(
        "margin"
    )
    result = []
    batches = record_inputs(constant, lambda: result.append(maximise_margin(problem, 30)))
    assert len(batches) == 31
    assert torch.equal(result[0], batches[0])


def test_raw_problem_applies_cross_entropy_to_probabilities():
    model, x, y = build_linear_task(count=4)
    model = WrappedNet(model, after=lambda logits: logits.softmax(1))
    slope = compute_eot_gradient(build_raw_problem(build_problem(model, x, y, Linf(0.1))), x)
    point = x.clone().requires_grad_()
    expected = nn.functional.cross_entropy(model(point), y, reduction="none")
    assert torch.equal(slope.loss, expected)
    assert torch.equal(slope.gradient, torch.autograd.grad(expected.sum(), point)[0])


def test_raw_problem_gradient_underflows_on_scaled_logits():
    model, x, y = build_linear_task(count=4)
    model = WrappedNet(model, after=lambda logits: 1e6 * logits)
    problem = build_raw_problem(build_problem(model, x, y, Linf(0.1)))
    assert not compute_eot_gradient(problem, x).gradient.any()


def test_autoattack_ignores_a_declared_surrogate_gradient():
    model, x, y = build_linear_task((1, 16, 16), classes=2, count=20)
    distances = compute_linear_distances(model, x, y, torch.inf)
    threat = Linf(1.2 * float(distances.max()))
    problem = build_problem(model, x, y, threat)
    assert verify_candidates(problem, SHORT_ATTACK.run(problem)).is_successful.all()
    stage = ZeroGradientQuantiser()
    problem = build_problem(WrappedNet(model, stage), x, y, threat)
    with use_stage_gradient(stage, 0):
        assert problem.slope(x).gradient.any()
        assert not verify_candidates(problem, SHORT_ATTACK.run(problem)).is_successful[
            distances.argmax()
        ]
        assert stage.gradient_index == 0


@pytest.mark.parametrize(
    "preprocess",
    [torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy()), IdentityWithoutBackward.apply],
)
@for_each_norm
def test_eot_gradient_is_zero_for_a_model_without_a_gradient(preprocess, norm):
    model, x, y = build_linear_task(classes=3, count=4)
    problem = build_problem(WrappedNet(model, preprocess), x, y, THREATS[norm])
    assert not compute_eot_gradient(build_raw_problem(problem), x).gradient.any()
    assert problem.region.contains(SHORT_ATTACK.run(problem)).all()


def test_autoattack_returns_a_robust_example_unchanged_without_eot():
    model, x, y = build_linear_task(classes=10, count=2)
    problem = build_problem(model, x, y, Linf(1e-6))
    problem = replace(problem, model=problem.model.replace_eot_samples(8))
    assert torch.equal(SHORT_ATTACK.run(problem), x)
    assert problem.model.passes.backward == 2 * 19 * SHORT_ATTACK.steps


@pytest.mark.parametrize("attack", [AutoAttack(steps=3, version="rand"), AutoAttackRand(steps=3)])
def test_autoattack_rand_takes_20_samples_for_each_step_of_two_runs(attack):
    model, x, y = build_linear_task(count=2)
    problem = build_problem(model, x, y, Linf(1e-6))
    attack.run(problem)
    assert problem.model.passes.backward == 2 * 2 * 3 * 20
    assert attack.uses_own_gradient


def test_eot_gradient_is_the_mean_and_keeps_the_outputs_of_the_last_sample():
    model, x, y = build_linear_task(count=3)
    model = WrappedNet(model, lambda x: x + 0.1 * torch.randn_like(x))
    problem = build_raw_problem(build_problem(model, x, y, Linf(0.1)))
    with fork_global_rng(1, CPU):
        samples = [compute_eot_gradient(problem, x) for _ in range(4)]
    with fork_global_rng(1, CPU):
        slope = compute_eot_gradient(problem, x, 4)
    torch.testing.assert_close(slope.gradient, sum(sample.gradient for sample in samples) / 4)
    assert torch.equal(slope.outputs, samples[-1].outputs)


def test_autoattack_rand_is_exact_on_a_binary_linear_model():
    model, x, y = build_linear_task(classes=2, count=20)
    distances = compute_linear_distances(model, x, y, torch.inf)
    eps = float(distances.quantile(0.5))
    adversarial = cm.attack(model, x, y, Linf(eps), attack="autoattack-rand", steps=2)
    assert torch.equal(model(adversarial).argmax(1) != y, distances < eps)


def test_autoattack_rejects_an_unknown_version():
    with pytest.raises(CasemateError, match=r"version must be one of .*, got 'plus'"):
        AutoAttack(version="plus")


def test_run_attempts_passes_only_the_remaining_examples():
    model, x, y = build_linear_task(count=4)
    problem = build_raw_problem(build_problem(model, x, y, Linf(0.1)))

    def succeed_on_first(subset):
        return subset.region.origin + len(subset), torch.arange(len(subset)) == 0

    offsets = run_attempts(problem, [succeed_on_first] * 2) - x
    assert offsets.flatten(1).mean(1).tolist() == pytest.approx([4, 3, 0, 0])


@pytest.mark.parametrize("scale", [0.001, 0.1, 1.0])
def test_l1_correction_equals_that_of_the_reference(reference, scale):
    model, x, y = build_task()
    ball, offset = build_problem(model, x, y, L1(2.0)).region, scale * torch.randn_like(x)
    expected = reference.autopgd_base.L1_projection(x, offset, 2.0)
    torch.testing.assert_close(compute_l1_correction(ball, offset), expected, rtol=0, atol=1e-4)


# With equal seeds, a component and the reference draw the same random numbers on a CPU.


@pytest.mark.parametrize("loss", ["ce", "dlr"])
@for_each_norm
@pytest.mark.usefixtures("shared_l1_projection")
def test_apgd_evaluates_the_same_points_as_the_reference(reference, norm, loss):
    model, x, y = build_task(4)
    expected = build_reference(reference, model, norm, steps=25, version="rand").apgd
    expected.loss, expected.eot_iter = loss, 1
    problem = build_raw_problem(build_problem(model, x, y, THREATS[norm]))
    assert_same_inputs(model, lambda: run_apgd(problem, loss, 25), lambda: expected.perturb(x, y))


@for_each_norm
@pytest.mark.usefixtures("shared_l1_projection")
def test_targeted_apgd_evaluates_the_same_points_as_the_reference(reference, norm):
    model, x, y = build_task(4)
    expected = build_reference(reference, model, norm, steps=15).apgd_targeted
    # In L1 the reference draws unused random numbers, so only the first run is comparable.
    target_count = expected.n_target_classes = 1 if norm == "L1" else 3
    problem = build_raw_problem(build_problem(model, x, y, THREATS[norm]))
    assert_same_inputs(
        model,
        lambda: run_targeted_apgd(problem, 15, target_count, multi_radius=norm == "L1"),
        lambda: expected.perturb(x, y),
    )


@for_each_norm
def test_fab_finds_the_same_points_as_the_reference(reference, norm):
    model, x, y = build_task()
    fab = build_reference(reference, model, norm, steps=6).fab
    fab.target_class = 3
    problem = build_raw_problem(build_problem(model, x, y, THREATS[norm])).replace_loss("margin")
    actual = minimise_distance(select_target(problem, 2), 6)
    assert not torch.equal(actual, x)
    expected = fab.attack_single_run(x, y, is_targeted=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


@for_each_norm
@pytest.mark.usefixtures("shared_l1_projection")
def test_square_evaluates_the_same_points_as_the_reference(reference, norm):
    model, x, y = build_task()
    # In L1, a small window may hold only rounding residues, which Square scales up to norm 1.
    queries = 40 if norm == "L1" else 80
    expected = build_reference(reference, model, norm, queries=queries).square
    problem = build_raw_problem(build_problem(model, x, y, THREATS[norm]))
    assert_same_inputs(model, lambda: run_square(problem, queries), lambda: expected.perturb(x, y))


@pytest.mark.parametrize(
    ("norm", "version", "is_saturated"),
    [
        *((norm, "standard", False) for norm in THREATS),
        ("Linf", "standard", True),
        ("Linf", "rand", False),
    ],
)
def test_autoattack_finds_the_same_robust_examples_as_the_reference(
    reference, norm, version, is_saturated
):
    model, x, y = build_task(24)
    if is_saturated:
        model = WrappedNet(model, after=lambda logits: (1e5 * logits).softmax(1))
    attack = build_reference(reference, model, norm, steps=4, queries=20, version=version)
    expected_point, predictions = attack.run_standard_evaluation(x, y)
    expected = predictions == y
    problem = build_problem(model, x, y, THREATS[norm])
    point = AutoAttack(steps=4, queries=20, version=version).run(problem)
    assert expected.any() and not expected.all()
    assert torch.equal(~verify_candidates(problem, point).is_successful, expected)
    if norm != "L1":
        torch.testing.assert_close(point, expected_point, rtol=0, atol=1e-4)
