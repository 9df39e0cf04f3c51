"""Tests of the methods adp, gal and dverge, and of the ensemble that they train."""

import math

import pytest
import torch
from support.models import WrappedNet, build_image_task
from support.training import (
    THREAT,
    build_linear_net,
    build_session,
    build_small_net,
    generate_blobs,
    has_same_weights,
)
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.defenses.composite import EnsembleModel, EnsembleSpec
from casemate.engine import Trainer
from casemate.methods import Adp, Dverge, Gal
from casemate.methods.ensembles.diversity import (
    EnsembleMethod,
    compute_alignment,
    compute_log_diversity,
)
from casemate.methods.ensembles.dverge import DISTILLED, compute_flat_output
from casemate.models.classifier import Classifier
from casemate.models.surrogate.build import build_surrogates

SHAPE = (1, 6, 6)


def build_ensemble_session(method, model=None, classes=3, **options):
    ensemble = method.assembly.around(
        model or build_linear_net(classes=classes), SHAPE, trained=False
    )
    return ensemble, *build_session(
        ensemble, *generate_blobs(24, classes=classes), method, **options
    )


def test_ensemble_outputs_the_mean_probability_and_never_underflows():
    ensemble = EnsembleSpec().around(build_linear_net(), SHAPE, trained=False)
    x = generate_blobs(5)[0]
    expected = torch.stack([member(x).softmax(1) for member in ensemble.branches]).mean(0)
    torch.testing.assert_close(ensemble(x).exp(), expected)
    huge = (1e4 * x).requires_grad_()
    assert ensemble(huge).isfinite().all()
    assert torch.autograd.grad(ensemble(huge).amin(1).sum(), huge)[0].flatten(1).any(1).all()


def test_build_surrogates_leaves_out_each_member_of_an_ensemble():
    ensemble = EnsembleSpec().around(build_linear_net(), SHAPE, trained=True)
    x, _ = generate_blobs(8)
    batch = Batch.of(x, ensemble(x).argmax(1))
    surrogates = build_surrogates(
        Classifier(ensemble.requires_grad_(False), batch), batch
    ).surrogates
    subsets = {item.surrogate.head.indices for item in surrogates if item.surrogate.head}
    assert {(0, 1, 2), (1, 2), (0, 2), (0, 1)} <= subsets


def test_ensemble_members_start_different_and_keep_a_trained_model():
    model, x, y = build_image_task()
    pretrained, fresh = (
        EnsembleSpec().around(model, x.shape[1:], trained=t) for t in (True, False)
    )
    for ensemble in (pretrained, fresh):
        first, second, third = ensemble.branches
        assert has_same_weights(first.model, build_image_task()[0])
        assert not has_same_weights(first, second) and not has_same_weights(second, third)
    agreement = [
        (e.branches[1](x).argmax(1) == model(x).argmax(1)).sum() for e in (pretrained, fresh)
    ]
    assert agreement[0] > 0.9 * len(y) and agreement[1] < 0.4 * len(y)


def test_ensemble_members_share_frozen_weights():
    model = build_small_net()
    model[0].requires_grad_(False)
    second = EnsembleSpec().around(model, SHAPE, trained=False).branches[1].model
    assert has_same_weights(second[0], model[0]) and not has_same_weights(second[3], model[3])


def test_log_diversity_is_the_log_squared_volume_of_wrong_class_predictions():
    label = torch.tensor([3])
    apart = 50 * torch.eye(4)[None, :3] + torch.tensor([0, 0, 0, 99.0])
    assert float(compute_log_diversity(apart, label)) == pytest.approx(0, abs=1e-4)
    # Directions (1, 0) and (1, 1) are 45° apart.
    oblique = torch.tensor([[[50.0, 0, 7], [0, 0, 7]]])
    assert float(compute_log_diversity(oblique, label - 1).exp()) == pytest.approx(0.5, abs=1e-4)
    same = torch.randn(1, 1, 4).repeat(1, 3, 1).requires_grad_()
    assert compute_log_diversity(same, label) < -20
    assert torch.autograd.grad(compute_log_diversity(same, label).sum(), same)[0].isfinite().all()


def test_adp_loss_is_cross_entropy_minus_entropy_and_diversity():
    ensemble, session, batch = build_ensemble_session(Adp(), classes=5)
    probabilities = torch.stack([member(batch.x).softmax(1) for member in ensemble.branches], 1)
    is_target = nn.functional.one_hot(batch.targets).bool()[:, None]
    rows = nn.functional.normalize(probabilities.masked_fill(is_target, 0), dim=2).double()
    expected = {
        "members": -probabilities.masked_select(is_target).log().sum() / len(batch),
        "entropy": -2 * torch.special.entr(probabilities.mean(1)).sum(1).mean(),
        "diversity": -0.5 * (rows @ rows.mT + 1e-6 * torch.eye(3)).logdet().mean().float(),
    }
    losses = session.method.loss(session, batch, batch)
    torch.testing.assert_close(losses, expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("members", [2, 4])
def test_gal_alignment_is_maximal_for_identical_members(members):
    ensemble, session, batch = build_ensemble_session(Gal(members=members, weight=1))
    for member in ensemble.branches:
        member.load_state_dict(ensemble.branches[0].state_dict())
    aligned = session.method.loss(session, batch, batch)["alignment"].item()
    assert aligned == pytest.approx(1 + math.log(members * (members - 1) / 2), abs=1e-5)


def test_gal_measures_cross_entropy_gradient_alignment_and_training_reduces_it():
    def measure_alignment(ensemble, batch):
        x = batch.x.clone().requires_grad_()
        losses = [nn.functional.cross_entropy(m(x), batch.targets) for m in ensemble.branches]
        gradients = [torch.autograd.grad(loss, x)[0].flatten(1) for loss in losses]
        return compute_alignment(torch.stack(gradients, 1)).mean()

    options = {"epochs": 15, "optimiser": "adamw", "learning_rate": 0.05}
    ensemble, session, batch = build_ensemble_session(Gal(weight=1), **options)
    loss = session.method.loss(session, batch, batch)["alignment"]
    torch.testing.assert_close(loss, measure_alignment(ensemble, batch))
    plain, other, _ = build_ensemble_session(EnsembleMethod(), **options)
    Trainer(session).run(), Trainer(other).run()
    assert measure_alignment(ensemble, batch) < measure_alignment(plain, batch) - 0.3


def test_dverge_moves_each_input_towards_another_examples_features():
    ensemble, session, batch = build_ensemble_session(Dverge(pretrain=0))
    session.method.perturb(session, batch)
    for member, distilled in zip(ensemble.branches, session.step_cache[DISTILLED], strict=True):
        target = member(batch.x).roll(1, 0)
        before, after = ((member(b.x) - target).norm(dim=1) for b in (batch, distilled))
        assert (after < before).all()
        assert (distilled.x - batch.x).abs().max() <= THREAT.eps + 1e-6
        assert torch.equal(distilled.targets, batch.targets)


def test_dverge_member_never_trains_on_its_own_inputs():
    ensemble, session, batch = build_ensemble_session(Dverge(pretrain=0))
    adversarial, recorded = session.method.perturb(session, batch), []
    for member in ensemble.branches:
        member.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0]))
    session.method.loss(session, batch, adversarial)
    a, b, c = (item.x for item in session.step_cache[DISTILLED])
    torch.testing.assert_close(recorded, [torch.cat(pair) for pair in ((b, c), (a, c), (a, b))])


def test_dverge_skips_layers_that_have_no_row_for_each_example():
    class GatedLinearNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.head = nn.Linear(2, 6), build_linear_net()

        def forward(self, x):
            return self.head(x * self.gate(torch.ones(6, 2)))

    _, session, batch = build_ensemble_session(Dverge(pretrain=0, steps=1), GatedLinearNet())
    for session.step in range(8):
        assert not torch.equal(session.method.perturb(session, batch).x, batch.x)
    assert compute_flat_output(session.model, "branches.0.model.head.1", batch).shape == (24, 3)


def test_dverge_never_selects_a_pretraining_checkpoint():
    _, session, _ = build_ensemble_session(Dverge(pretrain=0.7, steps=1), epochs=4, learning_rate=0)
    history = Trainer(session).run()
    assert ["distilled" in epoch.losses for epoch in history.epochs] == [False] * 3 + [True]
    assert history.best_epoch == 4


def test_ensemble_methods_reject_unsupported_models_and_options():
    two = generate_blobs(40, classes=2)
    shapeless = WrappedNet(
        nn.Embedding(36, 2), before=lambda x: torch.arange(36).expand(len(x), 36)
    )
    invalid_calls = {
        "two classes leave only one": lambda: cm.harden("mlp", two, THREAT, method=Adp()),
        "reads hidden layers": lambda: build_session(
            EnsembleSpec().around(
                WrappedNet(shapeless, after=lambda z: z.mean(1)), SHAPE, trained=False
            ),
            *two,
            Dverge(),
        ),
        "members must be .* got 1": lambda: Gal(members=1),
        "not text": lambda: EnsembleSpec().around(build_linear_net(), (), trained=False),
        "contains no EnsembleModel": lambda: EnsembleModel.find_in(build_linear_net()),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(cm.CasemateError, match=message):
            call()
