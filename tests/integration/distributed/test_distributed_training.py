"""Training on two processes, compared with the same call in a single process."""

import dataclasses
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.cluster import build_blob_splits, build_smooth_net, flatten_weights
from support.training import THREAT, build_small_net, generate_blobs
from torch import nn

import casemate as cm
from casemate import methods
from casemate.engine import Session, Trainer
from casemate.engine.state_serialisation import hash_state
from casemate.registry import build_component
from casemate.runtime.ranks import Ranks
from tests.methods import test_method_contract as contract

pytestmark = pytest.mark.filterwarnings("ignore:The model has not learned")


class KeepLastWeightsAddon(methods.Addon):
    """Selects the last weights, as validation draws different random starts on each rank."""

    def after_epoch(self, session, metrics):
        session.best = session.networks.copy_weights()


def train_model(model=build_smooth_net, data=build_blob_splits, addons=(), **options):
    """Train on five batches of seven examples, which two ranks shard unevenly."""
    options = {"epochs": 1, "batch_size": 7, "optimiser": "sgd", "bf16": False} | options
    run = cm.harden(model(), data(), THREAT, addons=[*addons, KeepLastWeightsAddon], **options)
    return flatten_weights(run.model), run.history.epochs[-1]


EQUIVALENT_OPTIONS = {
    "standard": {"method": "standard"},
    "random start": {"method": methods.PgdAt(steps=2), "optimiser": "adamw"},
    "crops and class weights": {
        "method": "fast",
        "augment": "crop-flip",
        "class_weights": [1, 2, 3],
    },
    "trades, awp and ema": {"method": methods.Trades(steps=2), "addons": ["awp", "ema"]},
    "free": {"method": methods.Free(replays=2)},
    "per-example state": {"method": methods.Mma(steps=2, bisections=2), "epochs": 3},
    "stored perturbations": {"method": "atta", "epochs": 3},
    "atda": {"method": "atda"},
    "coral-mmd": {"method": "fast", "addons": [methods.CoralMmd(coral=1e4)]},
    "accumulated": {"method": methods.PgdAt(steps=2), "batch_size": 12, "accumulate": 2},
}


@pytest.mark.parametrize("options", EQUIVALENT_OPTIONS.values(), ids=EQUIVALENT_OPTIONS)
def test_harden_matches_single_process_weights(process_pair, options):
    (first, epoch), (second, second_epoch) = process_pair.run(train_model, **options)
    single_process_weights, expected = train_model(**options | {"accumulate": 1})
    assert torch.equal(first, second) and epoch == second_epoch
    assert (single_process_weights - flatten_weights(build_smooth_net())).abs().max() > 1e-3
    torch.testing.assert_close(first, single_process_weights, rtol=0, atol=1e-10)
    assert epoch.losses == pytest.approx(expected.losses, rel=1e-6)
    assert epoch.metrics["clean"] == pytest.approx(expected.metrics["clean"])


# In these methods an example's attack or loss depends on the rest of its batch.
BATCH_COUPLED_METHODS = [
    methods.AdvInterp(),
    methods.FeatureScatter(),
    methods.Mter(steps=2),
    methods.Tla(steps=2),
    methods.Tup(steps=2, sample=4),
]


@pytest.mark.parametrize("method", BATCH_COUPLED_METHODS, ids=lambda method: method.name)
def test_batch_coupled_method_matches_single_process_weights(process_pair, method):
    (first, _), (second, _) = process_pair.run(train_model, method=method)
    single_process_weights, _ = train_model(method=method)
    assert torch.equal(first, second)
    assert (single_process_weights - flatten_weights(build_smooth_net())).abs().max() > 1e-3
    torch.testing.assert_close(first, single_process_weights, rtol=0, atol=1e-10)


class RoutedNet(nn.Module):
    """Has a branch that is never used, and one used only by the rank with the brightest example."""

    def __init__(self):
        super().__init__()
        self.default, self.rare, self.unused = (build_smooth_net() for _ in range(3))
        x = build_blob_splits().train.take(torch.arange(35)).x
        self.threshold = x.flatten(1).sum(1).max() - 1e-9

    def forward(self, x):
        is_rare = (x.flatten(1).sum(1) > self.threshold)[:, None]
        return self.default(x) + is_rare * self.rare(x) if is_rare.any() else self.default(x)


def test_harden_handles_parameters_unused_on_some_or_all_ranks(process_pair):
    options = {"model": RoutedNet, "method": "standard", "weight_decay": 0.1}
    (first, _), (second, _) = process_pair.run(train_model, **options)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, train_model(**options)[0], rtol=0, atol=1e-10)


def train_with_batch_norm(**options):
    options = {"epochs": 2, "batch_size": 15, "seed": 1} | options
    # Each rank starts from different weights.
    run = cm.harden(build_small_net(seed=dist.get_rank()), generate_blobs(60), THREAT, **options)
    return hash_state(run.model.state_dict()), [event.id for event in run.history.events]


@pytest.mark.parametrize(
    "options",
    [
        {"method": methods.Trades(steps=2), "addons": ["awp"]},
        {"method": "fast", "epochs": None, "budget": 0.2},
        {"method": "fast", "detect": ["kde"], "false_alarms": 0.2, "out": "detector-run"},
    ],
    ids=["trades", "budget", "detector"],
)
def test_harden_gives_all_ranks_the_same_batch_norm_model(process_pair, options):
    first, second = process_pair.run(train_with_batch_norm, **options)
    assert first == second and "diverged" not in first[1]
    if "out" in options:
        assert process_pair.run(train_with_batch_norm, **options) == [first, first]
        directories = process_pair.working_directories
        assert [(directory / "detector-run").exists() for directory in directories] == [True, False]


def train_atop():
    hashes_by_step = {}

    class HashRecorderAddon(methods.Addon):
        def after_update(self, session):
            hashes_by_step[session.step] = {
                name: hash_state(n.state_dict()) for name, n in session.networks.items()
            }

    atop = build_component("method", "atop", width=4, steps=1, votes=1)
    options = {"epochs": 2, "batch_size": 9, "addons": [HashRecorderAddon]}
    run = cm.harden(
        build_smooth_net().float(),
        build_blob_splits(18, dtype=torch.float32),
        THREAT,
        method=atop,
        **options,
    )
    return hash_state(run.model.state_dict()), hashes_by_step


def test_atop_trains_the_same_purifier_and_critic_on_all_ranks(process_pair):
    first, second = process_pair.run(train_atop)
    assert first[0] == second[0]
    critics = [
        [step["critic"] for step in hashes_by_step.values()]
        for _, hashes_by_step in (first, second)
    ]
    assert critics[0] == critics[1] and len(set(critics[0])) == 4


def count_all_reduces_per_step(steps):
    counts = []
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:

        class CountingPgdAt(methods.PgdAt):
            def perturb(self, session, batch):
                before = all_reduce.call_count
                adversarial = super().perturb(session, batch)
                counts.append((before, all_reduce.call_count))
                return adversarial

        train_model(method=CountingPgdAt(steps=steps))
    (start, after_attack), (next_start, _) = counts[1:3]
    return after_attack - start, next_start - start


@pytest.mark.parametrize("steps", [1, 4])
def test_training_step_all_reduces_twice_and_never_during_the_attack(process_pair, steps):
    assert process_pair.run(count_all_reduces_per_step, steps) == [(0, 2)] * 2


def build_distributed_session(hooks, **options):
    with mock.patch.object(contract, "Session", partial(Session, ranks=Ranks.from_environment())):
        return contract.session_with(hooks, **{"count": 14, "batch_size": 7, "epochs": 2} | options)


def train_and_hash_networks(entry_id):
    entry = next(entry for entry in contract.ENTRIES if entry.id == entry_id)
    trainer = Trainer(build_distributed_session(contract.quick(entry)))
    history, session = trainer.run(), trainer.session
    # Hash all state with one row per example, to detect any that a method does not declare.
    state = {n: v for n, v in session.state.items() if v.ndim and len(v) == len(session.train)}
    weights = {name: dict(network.named_parameters()) for name, network in session.networks.items()}
    return (
        hash_state(trainer.final_weights),
        hash_state(weights),
        hash_state(state),
        dataclasses.asdict(history),
    )


@pytest.mark.parametrize("entry", contract.ENTRIES, ids=lambda entry: entry.id)
def test_entry_gives_all_ranks_the_same_networks(process_pair, entry):
    first, second = process_pair.run(train_and_hash_networks, entry.id)
    assert first == second
    assert "diverged" not in str(first[-1]["events"])


def compute_coupled_gradient():
    """Return the averaged gradient of per-rank losses on shards of unequal size, and all rows."""
    ranks, rows = Ranks.from_environment(), torch.arange(5.0).double()
    weight = torch.ones((), dtype=torch.float64, requires_grad=True)
    shard = rows.tensor_split(ranks.size)[ranks.rank]
    ranks.weight = ranks.size * len(shard) / len(rows)
    scaled = shard * weight
    (scaled[:, None] * ranks.joined(scaled)).sin().sum(1).mean().backward()
    ranks.average_gradients([weight])
    return float(weight.grad), ranks.joined(shard.long()).tolist()


def test_ranks_joined_gives_the_full_batch_gradient(process_pair):
    gradient, rows = compute_coupled_gradient()
    assert process_pair.run(compute_coupled_gradient) == [(pytest.approx(gradient), rows)] * 2


def publish_budgets():
    session = build_distributed_session(methods.Mma(steps=1))
    indices = session.ranks.share(torch.arange(14))
    session.state["budgets"][indices] = indices.float()
    session.publish(indices)
    return session.state["budgets"].tolist()


def test_session_publish_sends_per_example_state_to_all_ranks(process_pair):
    assert process_pair.run(publish_budgets) == [list(range(14))] * 2


@dataclasses.dataclass(frozen=True)
class FailingAddon(methods.Addon):
    rank: int
    failure: str

    def feed(self, session, batch):
        if session.step == 2 and session.ranks.rank == self.rank:
            if self.failure == "collective":
                session.ranks.gather(None)
            raise {"bug": ZeroDivisionError, "input": cm.CasemateError}[self.failure](
                "injected failure"
            )
        return batch


@pytest.mark.parametrize(
    ("rank", "failure", "messages"),
    [
        (1, "bug", ["Process 1 failed (ZeroDivisionError: injected failure)", "injected failure"]),
        (0, "bug", ["injected failure", "Process 0 failed (ZeroDivisionError: injected failure)"]),
        (1, "input", ["In process 1: injected failure", "injected failure"]),
        (1, "collective", ["The processes are out of step"] * 2),
    ],
)
def test_harden_raises_one_ranks_error_on_all_ranks(process_pair, rank, failure, messages):
    errors = process_pair.collect_errors(
        train_model, method="standard", addons=[FailingAddon(rank, failure)]
    )
    assert all(str(e).startswith(message) for e, message in zip(errors, messages, strict=True))
    assert isinstance(errors[1 - rank], cm.CasemateError)
    assert process_pair.collect_errors(train_model, method="standard") == [None, None]


def train_with_mismatch(setting):
    rank = dist.get_rank()
    options = (
        {"data": partial(build_blob_splits, 35 + rank)}
        if setting == "data"
        else {setting: 1 + rank}
    )
    train_model(method="standard", **options)


@pytest.mark.parametrize("setting", ["data", "epochs"])
def test_harden_rejects_settings_that_differ_between_ranks(process_pair, setting):
    for error in process_pair.collect_errors(train_with_mismatch, setting):
        assert f"Processes 0 and 1 differ in their {setting};" in str(error)


def publish_with_local_state():
    session = build_distributed_session(methods.Mma(steps=1))
    session.state["local"] = torch.full((len(session.train),), session.ranks.rank)
    session.publish(session.ranks.share(torch.arange(len(session.train))))
    return session.state["local"].unique().tolist()


def test_session_publish_skips_undeclared_state_of_the_dataset_length(process_pair):
    assert process_pair.run(publish_with_local_state) == [[0], [1]]
