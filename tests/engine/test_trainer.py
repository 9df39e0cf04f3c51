import copy
import time
from dataclasses import dataclass

import pytest
import torch
from support.training import (
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch.optim import lr_scheduler as schedulers
from torch.utils._python_dispatch import TorchDispatchMode

from casemate.engine import Addon, Method, Trainer
from casemate.engine.optimisers import build_optimiser, orthogonalise_matrices
from casemate.engine.state_serialisation import clone_state
from casemate.engine.validation import detect_catastrophic_overfitting
from casemate.errors import CasemateError
from casemate.methods import Awp, Ema, FgsmAt, Free, NFgsm, PgdAt, Standard, Trades
from casemate.methods.shared.session_utils import compute_validation_means


class StepRecorder(Addon):
    """Records the result of `probe` before each step."""

    def __init__(self, probe):
        self.probe, self.values = probe, []

    def feed(self, session, batch):
        self.values.append(self.probe(session, batch))
        return batch


def build_trainer(*arguments, **options):
    return Trainer(build_session(*arguments, **options)[0])


def get_learning_rate(session, batch):
    return session.networks.optimisers["model"].param_groups[0]["lr"]


def record_epoch_models(snapshots):
    class EpochModelRecorder(Addon):
        def after_epoch(self, session, metrics):
            snapshots.append(copy.deepcopy(session.model.module))

    return EpochModelRecorder()


def script_accuracies(method, accuracies):
    """Return `method` with validation replaced by these (one-step, robust) accuracies."""
    accuracies = iter(accuracies)

    class ScriptedAccuracyMethod(method):
        def validate(self, session):
            one_step, robust = next(accuracies)
            return {"clean": 0.9, "one_step": one_step, "robust": robust}

    return ScriptedAccuracyMethod()


def test_trainer_visits_each_example_once_per_epoch_in_even_shuffled_batches():
    recorder = StepRecorder(lambda session, batch: batch.index)
    build_trainer(
        build_small_net(), *generate_blobs(65), Standard(), addons=(recorder,), epochs=2
    ).run()
    assert [len(rows) for rows in recorder.values] == [22, 22, 21] * 2
    first, second = torch.cat(recorder.values).chunk(2)
    assert first.sort().values.tolist() == second.sort().values.tolist() == list(range(65))
    assert not torch.equal(first, second)


def test_trainer_schedules_the_learning_rate_and_ramps_the_threat():
    recorder = StepRecorder(
        lambda session, batch: (get_learning_rate(session, batch), session.threat.eps)
    )
    options = {"epochs": 5, "batch_size": 10, "learning_rate": 0.02, "ramp": 0.2}
    build_trainer(
        build_linear_net(), *generate_blobs(100), Standard(), addons=(recorder,), **options
    ).run()
    times = [(step + 0.5) / 50 for step in range(50)]
    rates, budgets = zip(*recorder.values, strict=True)
    assert rates == pytest.approx([0.02 * min(t / 0.1, (1 - t) / 0.9) for t in times])
    assert budgets == pytest.approx([0.05 * min(t / 0.2, 1) for t in times])


@pytest.mark.parametrize("count", [64, 64_000])
def test_trainer_fits_the_schedule_and_validation_into_the_budget(monkeypatch, count):
    recorder = StepRecorder(lambda session, batch: session.progress)
    options = {"epochs": None, "budget": 10, "addons": (recorder,)}
    session, _ = build_session(build_linear_net(), *generate_blobs(count), NFgsm(), **options)
    session.validation = session.validation.subset(torch.arange(32))
    monkeypatch.setattr(time, "monotonic", lambda: session.model.passes.forward / 1000)
    history = Trainer(session).run()
    assert 9.4 < sum(epoch.seconds for epoch in history.epochs) < 10.3
    assert recorder.values[0] == 0 and recorder.values[-1] > 0.95


def script_outcomes(robust_counts):
    """A method under which the first `robust_counts[epoch]` validation examples are robust."""

    class PairedOutcomeMethod(Standard):
        judged_by = "robust"

        def validate(self, session):
            def measure(batch):
                return [batch.index < robust_counts[session.epoch]]

            return compute_validation_means(
                session, session.validation_batches(), ["robust"], measure
            )

    return PairedOutcomeMethod()


@pytest.mark.parametrize(
    ("robust_counts", "expected_epoch"),
    [
        ([20, 34, 32], 3),
        # Significant only because the examples are paired.
        ([20, 37, 32], 2),
        # The same difference, as the maximum of more epochs.
        ([20, 37, *[20] * 6, 32], 9),
    ],
)
def test_checkpoint_selection_prefers_the_last_unless_another_is_significantly_better(
    robust_counts, expected_epoch
):
    def create_trainer(model, *addons):
        options = {"addons": addons, "epochs": len(robust_counts), "batch_size": 64}
        method = script_outcomes(robust_counts)
        return build_trainer(model, *generate_blobs(64), method, **options)

    model, snapshots, checkpoints = build_small_net(), [], []
    trainer = create_trainer(model, record_epoch_models(snapshots))
    history = trainer.run(
        lambda state: checkpoints.append(clone_state(state)), checkpoint_interval=0
    )
    assert history.best_epoch == expected_epoch
    assert has_same_weights(model, snapshots[expected_epoch - 1])
    model.load_state_dict(trainer.final_weights["model"])
    assert has_same_weights(model, snapshots[-1])

    resumed = create_trainer(build_small_net())
    resumed.load_state_dict(checkpoints[-1])
    assert resumed.run().best_epoch == expected_epoch


@pytest.mark.parametrize(
    ("scores", "expected_epoch"), [([0.55, 0.5], 2), ([0.9, 0.4], 1), ([-1.0, -1.1], 1)]
)
def test_checkpoint_selection_accepts_plain_floats(scores, expected_epoch):
    method = script_accuracies(PgdAt, [(1.0, score) for score in scores])
    trainer = build_trainer(build_linear_net(), *generate_blobs(32), method, epochs=2)
    assert trainer.run().best_epoch == expected_epoch


def test_trainer_rolls_back_catastrophic_overfitting_and_switches_attack():
    snapshots = []
    recorder = StepRecorder(
        lambda s, batch: (copy.deepcopy(s.model.module), s.model.passes.backward, s.progress)
    )
    method = script_accuracies(FgsmAt, [(0.5, 0.45), (0.95, 0.02), (0.6, 0.55), (0.6, 0.58)])
    options = {"addons": (recorder, record_epoch_models(snapshots)), "epochs": 3}
    history = build_trainer(build_small_net(), *generate_blobs(64), method, **options).run()
    models, gradients, progress = zip(*recorder.values, strict=True)
    assert [(event.id, event.epoch) for event in history.events] == [
        ("catastrophic-overfitting", 2)
    ]
    assert (len(history.epochs), history.best_epoch) == (4, 4)
    assert has_same_weights(models[4], snapshots[0]) and progress[4] == progress[2]
    assert (gradients[1] - gradients[0], gradients[5] - gradients[4]) == (32, 5 * 32)


def test_trainer_validates_within_a_long_epoch(monkeypatch):
    monkeypatch.setattr("casemate.engine.trainer.VALIDATION_INTERVAL", 3)
    recorder = StepRecorder(lambda session, batch: session.position)
    method = script_accuracies(NFgsm, [(0.5, 0.45), (0.9, 0.0), (0.6, 0.5), (0.6, 0.55)])
    options = {"addons": (recorder,), "batch_size": 10}
    history = build_trainer(build_linear_net(), *generate_blobs(70), method, **options).run()
    assert recorder.values == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6]
    assert len(history.events) == 1


@pytest.mark.parametrize(
    ("accuracies", "size", "expected"),
    [
        ((0.8, 0.9, 0.02), 500, True),
        ((0.8, 0.1, 0.05), 500, True),
        ((0.8, 0.6, 0.45), 500, False),
        ((0.2, 0.1, 0.05), 500, False),
        ((0.8, 0.5, 0.17), 6, False),
    ],
)
def test_detect_catastrophic_overfitting_needs_a_significant_drop(accuracies, size, expected):
    metrics = dict(zip(("clean", "one_step", "robust"), accuracies, strict=True))
    assert detect_catastrophic_overfitting(metrics, {"clean": 0.8, "robust": 0.5}, size) is expected


@pytest.mark.parametrize("good_epochs", [0, 2])
def test_trainer_stops_on_divergence_and_keeps_finite_weights(good_epochs):
    class NanLossAddon(Addon):
        def loss(self, session, batch, adversarial):
            scale = torch.nan if session.epoch >= good_epochs else 0.0
            return {"poison": scale * session.model.logits(batch).sum()}

    model = build_small_net()
    snapshots = [copy.deepcopy(model)]
    options = {"addons": (NanLossAddon(), record_epoch_models(snapshots)), "epochs": 5}
    history = build_trainer(model, *generate_blobs(64), NFgsm(), **options).run()
    assert [(event.id, event.epoch) for event in history.events] == [("diverged", good_epochs + 1)]
    assert len(history.epochs) == good_epochs
    assert has_same_weights(model, snapshots[history.best_epoch])


@dataclass(frozen=True)
class PerExampleStateMethod(Method):
    """Keeps per-example state that affects training."""

    def prepare(self, session):
        session.state["visits"] = torch.ones(len(session.train))

    def perturb(self, session, batch):
        session.state["visits"][batch.index] += session.random.uniform(batch.x[:, 0, 0, 0])
        return batch.with_inputs(batch.x / session.state["visits"][batch.index, None, None, None])


SCHEDULERS = {
    "multi-step": lambda o: schedulers.MultiStepLR(o, [1, 2]),
    "one-cycle": lambda o: schedulers.OneCycleLR(o, 0.01, total_steps=5),
    "cyclic": lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0, threshold=0.99),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda epoch: 0.5**epoch),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.MultiStepLR(o, [0, 1])], [2]
    ),
}


@pytest.mark.parametrize(
    "options",
    [
        {"method": Free(replays=2), "addons": (Awp(), Ema())},
        {"method": PerExampleStateMethod(), "optimiser": "sgd"},
        *({"method": NFgsm(), "scheduler": s, "optimiser": "adamw"} for s in SCHEDULERS.values()),
    ],
    ids=["free", "per-example", *SCHEDULERS],
)
def test_trainer_resumes_exactly_from_any_checkpoint(options):
    def create_trainer():
        recorder = StepRecorder(get_learning_rate)
        more = {"epochs": 3, "addons": (*options.get("addons", ()), recorder)}
        return build_trainer(
            build_small_net(), *generate_blobs(64), **(options | more)
        ), recorder.values

    (uninterrupted, rates), checkpoints = create_trainer(), []
    uninterrupted.run(lambda state: checkpoints.append(clone_state(state)), checkpoint_interval=0)
    assert len(checkpoints) == 5 and len(set(rates)) > 1
    for checkpoint in checkpoints:
        resumed, _ = create_trainer()
        resumed.load_state_dict(checkpoint)
        history = resumed.run()
        torch.testing.assert_close(
            resumed.final_weights, uninterrupted.final_weights, rtol=0, atol=0
        )
        assert [e.losses for e in history.epochs] == [
            e.losses for e in uninterrupted.history.epochs
        ]


@pytest.mark.parametrize("method", [NFgsm(), PgdAt(steps=2), Trades(steps=2), Free(replays=2)])
def test_method_step_never_synchronises_with_the_device(method):
    reads = []

    class HostReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(name in str(func) for name in ("_local_scalar_dense", "nonzero")):
                reads.append(func)
            return func(*args, **(kwargs or {}))

    # Adam reads its step count, but keeps that on the host.
    options = {"addons": (Awp(), Ema()), "optimiser": "sgd", "class_weights": (1.0, 2.0, 0.5)}
    session, batch = build_session(
        build_small_net().train(), *generate_blobs(16), method, **options
    )
    with HostReadRecorder():
        method.step(session, batch)
    assert session.updates and not reads


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalise_matrices_keeps_singular_vectors_and_equalises_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalise_matrices(matrix[None])[0].float() @ right.T
    assert 0.6 < core.diagonal().min() <= core.diagonal().max() < 1.25
    assert (core - core.diagonal().diag()).abs().max() < 0.1


def test_muon_leaves_the_head_and_vectors_to_adamw():
    model = build_small_net()
    hidden, others = (g["params"] for g in build_optimiser("muon", [model]).param_groups)
    assert set(hidden) == {model[0].weight, model[3].weight}
    assert set(hidden) | set(others) == set(model.parameters())


def test_trainer_suggests_a_smaller_batch_when_out_of_memory():
    def fail(session, batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    session, _ = build_session(
        build_linear_net(), *generate_blobs(8), Standard(), addons=(StepRecorder(fail),)
    )
    with pytest.raises(CasemateError, match="lower batch_size"):
        Trainer(session).run()


def test_muon_steps_on_the_gradient_of_a_closure():
    x, _ = generate_blobs(8)
    expected, actual = build_small_net().eval(), build_small_net().eval()
    expected(x).square().mean().backward()
    build_optimiser("muon", [expected]).step()
    build_optimiser("muon", [actual]).step(lambda: actual(x).square().mean().backward())
    assert has_same_weights(actual, expected)
