import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from casemate.defenses import BitDepth, GaussianBlur, Mean, Median, PcaProject, Pipeline, Threshold
from casemate.errors import CasemateError
from casemate.models.stages import use_stage_gradient


def compute_gradient(stage, x, gradient_index):
    x = x.clone().requires_grad_()
    with use_stage_gradient(stage, gradient_index):
        return torch.autograd.grad(stage(x).sum(), x)[0]


@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (1, 1, 2, 3)])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(
    ("stage", "reference"), [(Median, ndimage.median_filter), (Mean, ndimage.uniform_filter)]
)
def test_window_filters_match_scipy(stage, reference, size, shape):
    x = torch.rand(shape, dtype=torch.float64)
    np.testing.assert_allclose(stage(size=size)(x), reference(x.numpy(), (1, 1, size, size)))


@pytest.mark.parametrize(("side", "sigma"), [(32, 0.5), (80, 1.0)])
def test_gaussian_blur_default_sigma_follows_the_resolution(side, sigma):
    x = torch.rand(1, 2, side, side + 7, dtype=torch.float64)
    expected = ndimage.gaussian_filter(x.numpy(), (0, 0, sigma, sigma))
    np.testing.assert_allclose(GaussianBlur()(x), expected)


def test_gaussian_blur_impulse_response_is_gaussian():
    x = torch.zeros(1, 1, 21, 21)
    x[..., 10, 10] = 1
    expected = math.exp(-(1 + 4) / (2 * 1.5**2)) / (2 * math.pi * 1.5**2)
    assert GaussianBlur(sigma=1.5)(x)[0, 0, 11, 12].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("size", [2, 3])
def test_median_offers_the_mean_gradient_and_its_own(size):
    x, median = torch.rand(1, 1, 5, 5, dtype=torch.float64), Median(size=size)
    torch.testing.assert_close(
        compute_gradient(median, x, 0), compute_gradient(Mean(size=size), x, None)
    )
    wins = (median(x).flatten() == x.view(-1, 1)).sum(1).view_as(x)
    torch.testing.assert_close(compute_gradient(median, x, 1), wins.double())


def test_mean_has_a_gradient_after_first_use_in_inference_mode():
    x = torch.rand(1, 1, 13, 13)
    with torch.inference_mode():
        Mean(size=7)(x)
    torch.testing.assert_close(compute_gradient(Mean(size=7), x, None), torch.ones_like(x))


@pytest.mark.parametrize("shape", [(4,), (1, 4), (1, 2, 2), (1, 1, 1, 2, 2)])
def test_quantisers_accept_any_rank(shape):
    x = torch.tensor([0.1, 0.5, 0.51, 0.9]).view(shape)
    assert Threshold()(x).equal(torch.tensor([0.0, 0, 1, 1]).view(shape))
    assert BitDepth(bits=2)(x).equal(torch.tensor([0, 2, 2, 3]).view(shape) / 3)


def test_bit_depth_of_eight_preserves_every_byte():
    x = torch.arange(256) / 255
    assert BitDepth(bits=8)(x).equal(x)


def test_quantisers_have_identity_and_sigmoid_surrogates():
    x = torch.tensor([0.0, 0.3, 0.5, 0.7])
    assert compute_gradient(BitDepth(), x, None).eq(0).all()
    assert compute_gradient(BitDepth(), x, 0).eq(1).all()
    far, below, at, above = compute_gradient(Threshold(), x, 0).tolist()
    assert 0 < far < below == pytest.approx(above) and above < at


def fit_projection(x, **options):
    stage = PcaProject(**options)
    Pipeline(torch.nn.Flatten(), stage).fit((x, torch.arange(len(x)) % 2))
    return stage


@pytest.mark.parametrize("shape", [(12,), (2, 6), (3, 2, 2)])
def test_pca_project_finds_the_data_subspace(shape):
    axes = torch.linalg.qr(torch.randn(12, 3)).Q.T.reshape(3, *shape)
    x = 0.5 + torch.tensordot(torch.rand(100, 2) * torch.tensor([0.4, 0.2]), axes[:2], 1)
    stage = fit_projection(x)
    assert len(stage.basis) == 2
    torch.testing.assert_close(stage(x + 0.1 * axes[2]), x)
    first_axis = fit_projection(x, components=1).basis[0]
    assert abs(first_axis @ axes[0].flatten()) > 0.98


def test_pca_project_rejects_invalid_options_and_inputs():
    x = torch.rand(40, 5)
    with pytest.raises(CasemateError, match="at most 5 components"):
        fit_projection(x, components=6)
    with pytest.raises(CasemateError, match="fitted to values of shape"):
        fit_projection(x)(torch.rand(2, 6))
    with pytest.raises(CasemateError, match="learn from data"):
        PcaProject()(x)
