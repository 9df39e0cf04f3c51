"""Fine-tuning, coresets and early stopping."""

import copy
from dataclasses import dataclass, replace

import pytest
import torch
from support.models import build_image_task
from support.training import (
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)

import casemate as cm
from casemate.attacks import ApgdCe
from casemate.engine import Trainer
from casemate.methods import Coreset, EarlyStop, Finetune, Standard
from casemate.methods.efficient.coreset import iterate_group_means, solve_facility_location

FARE = Finetune(label_free=True, steps=3)


@dataclass(frozen=True)
class ScriptedScoreMethod(Standard):
    scores: tuple[float, ...] = ()

    def validate(self, session):
        return {"clean": self.scores[session.epoch]}


def test_finetune_trains_on_two_steps_of_apgd():
    session, batch = build_session(*build_image_task(), Finetune())
    adversarial = session.method.perturb(session, batch)
    assert session.model.passes.backward == 2 * len(batch)
    session.reseed("prepare")
    assert torch.equal(adversarial.x, session.attack(batch, ApgdCe(steps=2, stop_early=False)).x)


def test_fare_loss_is_zero_at_zero_epsilon():
    session, batch = build_session(build_small_net().train(), *generate_blobs(20), FARE, cm.Linf(0))
    losses = session.method.loss(session, batch, session.method.perturb(session, batch))
    assert losses["displacement"] == 0


def test_fare_reads_no_labels_and_reduces_feature_displacement():
    start, x, y = build_image_task()
    models = []
    for labels in (y, torch.full_like(y, -1)):
        model = copy.deepcopy(start)
        session, batch = build_session(model, x, y, FARE, optimiser="adamw", learning_rate=1e-3)
        batch, recorded = replace(batch, targets=labels), []
        session.networks.set_training(True)
        for _ in range(15):
            adversarial = session.method.perturb(session, batch)
            recorded.append(session.method.loss(session, batch, adversarial)["displacement"].item())
            session.learn(batch, adversarial)
        assert recorded[-1] < 0.9 * recorded[0]
        models.append(model)
    assert has_same_weights(*models)
    assert has_same_weights(models[0][-1], start[-1])
    assert has_same_weights(session.networks["finetune.original"], start)


def test_facility_location_takes_one_point_from_each_cluster():
    points = torch.tensor([0.0, 0.1, 0.2, 5, 5.1, 5.2, 5.1, 9])[:, None]
    counts = solve_facility_location(points, 3)
    assert counts[counts > 0].tolist() == [3, 4, 1]
    assert solve_facility_location(torch.zeros(4, 2), 4).tolist() == [1, 1, 1, 1]


def test_coreset_starts_after_warm_up_and_its_weights_sum_to_the_dataset_size():
    model = build_linear_net()
    session, batch = build_session(model, *generate_blobs(200), Coreset(group_size=5), epochs=10)
    method, selections = session.method, []
    for session.epoch in range(6):
        method.before_epoch(session)
        selections.append(method.rows(session).tolist())
    assert [len(rows) for rows in selections] == [200] * 3 + [100] * 3
    assert selections[3] == selections[4] != selections[5]
    weights = session.state["coreset.weights"]
    assert weights.sum() == 200 and weights.max() > 2
    losses = torch.nn.functional.cross_entropy(model(batch.x), batch.targets, reduction="none")
    subset = batch.select(method.rows(session))
    torch.testing.assert_close(
        method.loss(session, subset, subset)["adversarial"], losses @ weights / 200
    )


@pytest.mark.parametrize(
    ("addon", "ramp", "epochs"),
    [
        (EarlyStop(patience=2), 0, 6),
        (EarlyStop(patience=1), 0, 3),
        (EarlyStop(patience=2, least_gain=0.2), 0, 4),
        (EarlyStop(patience=1), 0.5, 5),
        (EarlyStop(), 0, 8),
    ],
)
def test_early_stop_ends_after_patience_epochs_and_keeps_the_best_checkpoint(addon, ramp, epochs):
    scores = (0.1, 0.6, 0.5, 0.7, 0.7, 0.6, 0.9, 0.1)
    # With this many validation examples, every difference between the scores is significant.
    options = {"addons": (addon,), "epochs": 8, "ramp": ramp, "batch_size": 1000}
    session, _ = build_session(
        build_linear_net(), *generate_blobs(1000), ScriptedScoreMethod(scores), **options
    )
    history = Trainer(session).run()
    assert len(history.epochs) == epochs
    assert scores[history.best_epoch - 1] == max(scores[:epochs])


def test_early_stop_requires_epochs():
    with pytest.raises(cm.CasemateError, match="requires epochs"):
        cm.harden("mlp", generate_blobs(60), "linf:0.03", addons=[EarlyStop()], budget=1)


@pytest.mark.parametrize("part", [1, 4, 23])
def test_group_means_are_independent_of_chunk_size(part):
    rows = torch.arange(69.0).view(23, 3).square()
    groups = rows.tensor_split(5)
    means = iterate_group_means(iter(rows.split(part)), map(len, groups))
    assert torch.equal(torch.stack(list(means)), torch.stack([group.mean(0) for group in groups]))
