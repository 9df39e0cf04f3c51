"""The behaviour of each denoiser, and the SSP attack on features."""

import pytest
import torch
from support.models import build_image_task, build_linear_task, build_problem
from support.purifiers import (
    THREAT,
    assert_handles_unusual_images,
    assert_resumes_exactly,
    build_image_splits,
    build_quick_purifier,
    build_stage_trainer,
    get_shape_options,
    train_purifier,
)
from torch import nn

import casemate as cm
from casemate.attacks import Target
from casemate.attacks.gradient.ssp import Ssp
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.defenses import Cae, Dae, Gcn
from casemate.defenses.purifiers.learned.denoisers.guided import extract_top_features
from casemate.models.classifier import Classifier

RESIDUAL = ["pixel-denoiser", "hgd-fgd", "hgd-lgd", "hgd-cgd", "nrp", "gcn"]
ALL = ["ae", "dae", "cae", *RESIDUAL]


def compute_accuracy(model, x, y):
    return float((model(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize("id", ALL)
@pytest.mark.slow
def test_denoiser_resumes_exactly_and_handles_unusual_images(id):
    assert_resumes_exactly(id)
    assert_handles_unusual_images(id)


@pytest.mark.parametrize("id", ["ae", *RESIDUAL])
@pytest.mark.slow
def test_denoiser_undoes_an_attack_on_the_undefended_classifier(id):
    model, x, y = build_image_task()
    attacked = cm.attack(model, x, y, THREAT, attack="pgd", steps=3)
    pipeline = train_purifier(build_quick_purifier(id, epochs=5, steps=2))
    assert compute_accuracy(pipeline, attacked, y) > compute_accuracy(model, attacked, y) + 0.15
    assert compute_accuracy(pipeline, x, y) > compute_accuracy(model, x, y) - 0.15


@pytest.mark.parametrize("id", ALL)
@pytest.mark.slow
def test_denoiser_uses_labels_only_to_attack_the_classifier(id):
    stage, batch = (
        build_quick_purifier(id, **get_shape_options()),
        build_image_splits(16).train.take(torch.arange(16)),
    )
    weights = []
    for labels in (batch.targets, batch.targets.roll(1)):
        examples = InMemory(batch.x, labels)
        trainer = build_stage_trainer(stage, examples, examples)
        trainer.run()
        weights.append(
            torch.cat([tensor.flatten() for tensor in trainer.final_weights["model"].values()])
        )
    assert torch.equal(*weights) == (id in ("dae", "cae", "nrp"))


def test_guided_denoiser_computes_its_loss_at_its_own_layer():
    model, x, y = build_image_task()
    batch, restored, examples = Batch.of(x, y), x.flip(3), build_image_splits(16).train
    expected = {
        "pixel-denoiser": (restored - x).abs().mean(),
        "hgd-fgd": (model[:3](restored) - model[:3](x)).abs().mean(),
        "hgd-lgd": (model(restored) - model(x)).abs().mean(),
        "hgd-cgd": nn.functional.cross_entropy(model(restored), y),
    }
    for id, loss in expected.items():
        method = build_stage_trainer(
            build_quick_purifier(id, **get_shape_options()), examples, examples
        ).session.method
        (actual,) = method.learner.compute_restoration_losses(
            method._lesson, restored, batch
        ).values()
        assert torch.allclose(actual, loss)


def test_extract_top_features_returns_those_after_the_last_convolution():
    convolutions = [nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*convolutions, nn.Linear(12, 5), nn.ReLU(), nn.Linear(5, 2))
    batch = Batch.of(torch.rand(2, 1, 6, 6), torch.arange(2))
    assert torch.equal(extract_top_features(Classifier(model, batch), batch), model[:5](batch.x))


def test_dae_removes_its_training_noise():
    x = build_image_task()[1]
    noisy = x + 0.5 * torch.randn_like(x)
    plain, denoising = (
        train_purifier(Dae(width=64, sigma=s, epochs=6)).purifiers[0] for s in (0, 0.5)
    )
    assert (denoising(noisy) - x).square().mean() < 0.9 * (plain(noisy) - x).square().mean()


def test_cae_penalty_matches_autograd_and_reduces_sensitivity():
    stage, x = Cae(width=6, **get_shape_options((1, 2, 3))), torch.rand(1, 1, 2, 3)
    activations, total = stage.compute_activations(x), 0
    inputs, after = [x.flatten(1) - 0.5, *activations], [nn.ELU()] * 3 + [nn.Sigmoid()]
    for layer, activation, values in zip(stage.layers, after, inputs, strict=False):
        total += torch.func.jacrev(nn.Sequential(layer, activation))(values[0]).square().sum()
    assert torch.allclose(stage.compute_jacobian_penalty(activations), total)

    x = build_image_task()[1]
    noisy = x + 0.05 * torch.randn_like(x)
    unpenalised, penalised = (
        train_purifier(Cae(width=64, weight=w, epochs=6)).purifiers[0] for w in (0, 0.1)
    )
    assert (penalised(noisy) - penalised(x)).norm() < 0.8 * (
        unpenalised(noisy) - unpenalised(x)
    ).norm()


def test_gcn_quantiser_is_unbiased_and_gives_integer_coefficients():
    from scipy import fft

    x = torch.rand(1, 1, 8, 8, dtype=torch.float64)
    draws = Gcn(quantum=51).quantise_dct(x.expand(4000, -1, -1, -1))
    coefficients = torch.tensor(fft.dctn(draws.numpy(), axes=(2, 3), norm="ortho")) * 5
    assert torch.allclose(coefficients, coefficients.round())
    assert (draws.mean(0) - x).abs().max() < 0.01 < draws.std(0).min()


def test_nrp_uses_an_external_feature_network_if_given(tmp_path):
    file = tmp_path / "features.py"
    file.write_text("from torch import nn\n\ndef make():\n    return nn.Conv2d(1, 4, 3)\n")
    custom = train_purifier(
        build_quick_purifier("nrp", features=f"{file}:make", layer=""), count=32
    ).purifiers[0]
    default = train_purifier(build_quick_purifier("nrp"), count=32).purifiers[0]
    assert custom.state_dict().keys() == default.state_dict().keys()
    assert not torch.equal(custom.network.head.weight, default.network.head.weight)


def test_ssp_finds_the_top_singular_direction_of_linear_features():
    model, x, y = build_linear_task((4,), count=6)
    network = nn.Linear(4, 4)
    network.weight.data = torch.diag(torch.tensor([1.0, 3, 1, 0.5]))
    point = Ssp(network=network, layer="", step_size=1).run(build_problem(model, x, y, cm.L2(0.2)))
    assert torch.allclose((point - x).abs(), torch.tensor([0, 0.2, 0, 0]), atol=1e-3)


def test_ssp_ignores_the_labels_and_with_a_network_the_classifier():
    model, x, y = build_image_task()
    other = nn.Sequential(nn.Flatten(), nn.Linear(196, 10))

    def run_ssp(classifier, labels, **options):
        return Ssp(steps=10, **options).run(build_problem(classifier, x, labels, THREAT))

    point = run_ssp(model, y)
    assert torch.equal(point, run_ssp(model, y.roll(1)))
    assert torch.equal(point, run_ssp(other, y, network=model))
    assert torch.equal(point, run_ssp(model, y, layer="2"))
    noisy = (x + 0.1 * torch.randn_like(x).sign()).clamp(0, 1)
    attack_distance, noise_distance = (
        (model[:3](tensor) - model[:3](x)).norm() for tensor in (point, noisy)
    )
    assert attack_distance > 1.3 * noise_distance


def test_ssp_rejects_unknown_layers_targets_and_function_models():
    model, x, y = build_linear_task(count=3)
    invalid_cases = {
        "No layer 'head'": (Ssp(layer="head"), model, None),
        "cannot aim": (Ssp(), model, Target(y)),
        "hidden features": (Ssp(), lambda x: x.flatten(1)[:, :5], None),
    }
    for message, (attack, classifier, goal) in invalid_cases.items():
        with pytest.raises(cm.CasemateError, match=message):
            attack.run(build_problem(classifier, x, y, THREAT, goal=goal))
