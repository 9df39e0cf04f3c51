import copy

import pytest
import torch
from support.training import (
    CPU,
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn

import casemate as cm
from casemate.engine import Trainer
from casemate.methods import Distill, Parseval, Standard
from casemate.methods.randomised.gradient_masking import TEACHER
from casemate.runtime.randomness import fork_global_rng


@pytest.fixture(autouse=True)
def seed_global_generator():
    with fork_global_rng(0, CPU):
        yield


def test_distill_trains_the_teacher_on_labels_and_then_the_student_on_the_teacher():
    model, (x, y), temperature = build_linear_net(), generate_blobs(30), 4
    options = {"optimiser": lambda p: torch.optim.SGD(p, lr=50), "scheduler": "constant"}
    session, batch = build_session(model, x, y, Distill(temperature=temperature), **options)
    teacher, start = session.networks[TEACHER], copy.deepcopy(model)

    def compute_updated_weight(targets):
        errors = (start(x) / temperature).softmax(1) - targets
        return start[1].weight - 50 * errors.T @ x.flatten(1) / (temperature * len(x))

    session.method.step(session, batch)
    torch.testing.assert_close(teacher[1].weight, compute_updated_weight(torch.eye(3)[y]))
    assert has_same_weights(model, start)
    trained_teacher, session.progress = copy.deepcopy(teacher), 0.5
    session.method.step(session, batch)
    expected = compute_updated_weight((trained_teacher(x) / temperature).softmax(1))
    torch.testing.assert_close(model[1].weight, expected)
    assert has_same_weights(teacher, trained_teacher)


def test_distill_runs_the_full_schedule_for_each_network():
    session, batch = build_session(
        build_linear_net(), *generate_blobs(30), Distill(), optimiser="sgd"
    )
    for session.progress, name in ((0.05, TEACHER), (0.55, "model")):
        session.method.step(session, batch)
        assert session.networks.optimisers[name].param_groups[0]["lr"] == pytest.approx(0.05)


def test_distill_saturates_the_softmax_without_misleading_validation():
    x, y = generate_blobs(200, (36,))
    options = {"epochs": 6, "learning_rate": 0.5, "model_options": {"width": 32}}
    run = cm.harden("mlp", (x, y), cm.Linf(0.3), method="distill", **options)
    assert (run.model(x).softmax(1)[range(len(y)), y] == 1).all()
    assert run.history.epochs[-1].metrics["robust"] == 0


def test_distill_never_selects_a_checkpoint_from_the_teacher_phase():
    x, y = generate_blobs(100)
    trained = cm.harden(build_linear_net(), (x, y), THREAT, method="standard", epochs=5).model
    session, _ = build_session(trained, x, y, Distill(), epochs=2, learning_rate=100.0)
    assert Trainer(session).run().best_epoch == 2


def test_distill_resumes_bit_identically_in_either_phase():
    def build_trainer():
        options = {"epochs": 3, "addons": (Parseval(),)}
        return Trainer(
            build_session(build_small_net(), *generate_blobs(64), Distill(), **options)[0]
        )

    uninterrupted, checkpoints = build_trainer(), []
    uninterrupted.run(lambda state: checkpoints.append(copy.deepcopy(state)), checkpoint_interval=0)
    assert len(checkpoints) == 5
    for state in checkpoints:
        resumed = build_trainer()
        resumed.load_state_dict(state)
        resumed.run()
        assert has_same_weights(resumed.session.model.module, uninterrupted.session.model.module)


def build_retraction(layer, beta):
    """Return a function that retracts `layer`, and the linear layer that follows it."""
    x, y = generate_blobs(6, (4, 8, 8))
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(layer(x)[0].numel(), 3))
    session, _ = build_session(model, x, y, Standard(), addons=(Parseval(beta=beta),))
    return lambda: session.addons[0].after_update(session), model[2]


@pytest.mark.parametrize(
    ("make", "scale"),
    [
        (lambda: nn.Linear(8, 5), 1),
        (lambda: nn.Linear(8, 20), 1),
        (lambda: nn.Conv2d(4, 6, 3).to(memory_format=torch.channels_last), 3),
        (lambda: nn.Conv2d(4, 6, 4, stride=2), 2),
    ],
)
def test_parseval_retraction_maps_each_singular_value_by_the_cubic(make, scale):
    layer = make()
    retract, last = build_retraction(layer, 0.1)
    before, head = scale * torch.linalg.svdvals(layer.weight.flatten(1)), last.weight.clone()
    retract()
    after = scale * torch.linalg.svdvals(layer.weight.flatten(1))
    torch.testing.assert_close(after.sort()[0], (1.1 * before - 0.1 * before**3).sort()[0])
    assert torch.equal(last.weight, head)


@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"groups": 4}, {"stride": 2, "dilation": 2}, {"stride": 3}]
)
def test_parseval_bounds_the_lipschitz_constant_of_a_large_convolution_by_one(options):
    layer = nn.Conv2d(4, 4, 3, padding=1, bias=False, **options)
    layer.weight.data = 1000 * (layer.weight.data + 1)
    retract, _ = build_retraction(layer, 0.5)
    for _ in range(100):
        retract()
    matrix = layer(torch.eye(256).view(256, 4, 8, 8)).flatten(1)
    assert 0.5 < torch.linalg.matrix_norm(matrix, 2) <= 1 + 1e-5


@pytest.mark.parametrize("method", ["standard", "n-fgsm", "free"])
def test_parseval_holds_its_constraint_while_a_method_learns(method):
    options = {"method": method, "addons": "parseval", "epochs": 4, "model_options": {"width": 16}}
    run = cm.harden("mlp", generate_blobs(200, (36,)), cm.Linf(0.02), **options)
    assert run.history.epochs[-1].metrics["robust"] > 0.9
    for layer in (run.model[2], run.model[4]):
        values = torch.linalg.svdvals(layer.weight)
        assert 0.95 < values.median() <= values.max() < 1.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"addons": "parseval"}, "deeper model"),
        ({"method": "distill", "addons": "early-stop"}, "before its final phase"),
    ],
)
def test_harden_rejects_ineffective_parseval_and_early_stop_combinations(options, cause):
    with pytest.raises(cm.CasemateError, match=cause):
        cm.harden(build_linear_net(), generate_blobs(30), THREAT, **options)
