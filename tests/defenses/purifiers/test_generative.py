"""The behaviour of Defense-GAN, PuVAE and PixelDefend."""

from itertools import product

import pytest
import torch
from support.models import build_image_task
from support.purifiers import (
    assert_handles_unusual_images,
    assert_resumes_exactly,
    call_with_seed,
    get_shape_options,
    train_purifier,
)

from casemate.defenses import DefenseGan, PixelDefend, PuVae
from casemate.defenses.purifiers.learned.generative.pixel_cnn import PixelCnn


@pytest.mark.parametrize("id", ["defense-gan", "puvae", "pixel-defend"])
def test_generative_purifier_resumes_exactly_and_handles_unusual_images(id):
    assert_resumes_exactly(id)
    assert_handles_unusual_images(id)


def test_defense_gan_projects_onto_its_range_with_the_projection_gradient():
    stage = DefenseGan(
        latent=3, steps=150, restarts=2, step_size=0.2, **get_shape_options((1, 4, 4))
    ).double()
    basis = torch.linalg.qr(torch.randn(16, 3, dtype=torch.float64))[0].T
    stage.generate_images = lambda codes: (0.5 + 0.2 * codes @ basis).view(-1, 1, 4, 4)
    x, weights = torch.rand(2, 5, 1, 4, 4, dtype=torch.float64)
    projected = stage(x.requires_grad_())
    expected = 0.5 + (x.flatten(1) - 0.5) @ basis.T @ basis
    torch.testing.assert_close(projected.flatten(1), expected, atol=0.01, rtol=0)
    (gradient,) = torch.autograd.grad((projected * weights).sum(), x)
    expected = weights.flatten(1) @ basis.T @ basis
    torch.testing.assert_close(gradient.flatten(1), expected, atol=0.005, rtol=0)
    assert stage.list_gradients()[0] is None and len(stage.list_gradients()) == 2


def test_defense_gan_learns_the_data_from_its_critic_alone():
    x, options = build_image_task()[1], {"width": 8, "latent": 8, "steps": 10, "restarts": 2}
    (stage,) = train_purifier(DefenseGan(epochs=2, **options), count=2400, batch_size=16).purifiers
    assert (stage(x) - x).square().mean() < 0.8 * (x.mean(0) - x).square().mean()


@pytest.fixture(scope="module")
def puvae():
    return train_purifier(PuVae(width=8, latent=8, noise=0, epochs=5))


def test_puvae_selects_the_nearest_class_reconstruction(puvae):
    (stage,), (_, x, y) = puvae.purifiers, build_image_task()
    reconstructions, errors = stage.reconstruct_per_class(x, 0)
    assert not stage.stochastic
    assert torch.allclose((stage(x) - x).square().mean((1, 2, 3)).sqrt(), errors.amin(1))
    predicted = puvae.bare(reconstructions.flatten(0, 1)).argmax(1).view(-1, 10)
    assert (predicted == torch.arange(10)).float().mean() > 0.7
    assert (puvae(x).argmax(1) == y).float().mean() > 0.55


def test_puvae_surrogate_gradient_changes_the_selected_class(puvae):
    (stage,), x = puvae.purifiers, build_image_task()[1]

    def compute_unchanged_fraction(transform):
        leaf, chosen = x.clone().requires_grad_(), stage.reconstruct_per_class(x, 0)[1].argmin(1)
        loss = torch.nn.functional.cross_entropy(puvae.bare(transform(leaf)), chosen)
        moved = x + 0.05 * torch.autograd.grad(loss, leaf)[0].sign()
        return (stage.reconstruct_per_class(moved, 0)[1].argmin(1) == chosen).float().mean()

    assert (
        compute_unchanged_fraction(stage.list_gradients()[0])
        < compute_unchanged_fraction(stage.purify) - 0.1
    )


@pytest.mark.parametrize("shape", [(1, 5, 6), (3, 4, 3), (2, 4, 1), (1, 1, 4)])
def test_pixel_defend_matches_a_naive_raster_scan(shape):
    stage = PixelDefend(width=8, radius=40, **get_shape_options(shape)).double()
    for weight in stage.parameters():
        weight.normal_(0, 0.5)
    x = torch.randint(256, (2, *shape)).double() / 255
    image = (x * 255).round().long().permute(0, 2, 3, 1).contiguous()
    for row, column, channel in product(*map(range, image.shape[1:])):
        logits = stage.network(image)[:, row * shape[2] + column, channel]
        is_far = (torch.arange(256) - image[:, row, column, channel, None]).abs() > 40
        image[:, row, column, channel] = logits.masked_fill(is_far, -torch.inf).argmax(1)
    assert torch.equal(stage(x), image.permute(0, 3, 1, 2).double() / 255)


def test_pixel_cnn_predicts_a_sub_pixel_from_earlier_ones_only():
    network, image = PixelCnn(3, 16, 2), torch.randint(128, (1, 4, 5, 3))
    before = network(image).flatten(0, 2)
    for index in range(image.numel() - 1):
        other = image.clone()
        other.view(-1)[index] += 100
        is_changed = (network(other).flatten(0, 2) != before).any(1)
        assert not is_changed[: index + 1].any() and is_changed.any()


def test_pixel_defend_cleans_a_background_within_its_radius():
    x = build_image_task()[1]
    (stage,) = train_purifier(PixelDefend(width=16, depth=1, epochs=2)).purifiers
    noisy = (x + torch.randint_like(x, 13) / 255).clamp(0, 1)
    cleaned = call_with_seed(stage, noisy)
    assert (cleaned - noisy).abs().max() <= 16.01 / 255
    assert (cleaned[x == 0] == 0).float().mean() > 0.9
