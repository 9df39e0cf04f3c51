from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import optimize
from torch.nn import functional

from casemate.defenses import CropRescale, GaussianBlur, Jpeg, ResizePad, TvMin
from casemate.defenses.purifiers.image.total_variation import minimise_total_variation
from casemate.errors import CasemateError
from casemate.registry import build_component

IMAGE_PURIFIERS = [
    "median",
    "mean",
    "gaussian-blur",
    "jpeg",
    "crop-rescale",
    "tv-min",
    "resize-pad",
]


def generate_images(*shape):
    """Generate smooth 8-bit images with a little noise."""
    x = (GaussianBlur(sigma=2)(torch.randn(shape)) * 1.2 + 0.5 + 0.02 * torch.randn(shape)) * 255
    return x.clamp(0, 255).round() / 255


def resize_images(x, *size):
    return functional.interpolate(x, size, mode="bilinear")


@pytest.mark.parametrize("shape", [(2, 3, 20, 27), (1, 1, 28, 28), (2, 1, 1, 1)])
@pytest.mark.parametrize("quality", [20, 75])
def test_jpeg_matches_a_pillow_round_trip(shape, quality):
    x = generate_images(*shape)
    before, purified = x.clone(), Jpeg(quality=quality)(x)
    assert x.equal(before)
    for image, result in zip(x, purified, strict=True):
        file, pixels = BytesIO(), (image * 255).round().byte().permute(1, 2, 0).squeeze(2)
        Image.fromarray(pixels.numpy()).save(file, "JPEG", quality=quality)
        expected = torch.tensor(np.atleast_3d(Image.open(file))).permute(2, 0, 1) / 255
        assert result.equal(expected)


@pytest.mark.parametrize(("channels", "subsample"), [(1, True), (3, True), (3, False)])
def test_jpeg_surrogate_approximates_the_codec(channels, subsample):
    x, stage = generate_images(4, channels, 32, 40), Jpeg(quality=50, subsample=subsample)
    assert (stage.approximate_codec(x) - stage(x)).abs().mean() < 0.35 * (x - stage(x)).abs().mean()
    small = x[:1, :, :5, :3].double().requires_grad_()
    assert torch.autograd.gradcheck(stage.approximate_codec, small, fast_mode=True)


def test_crop_rescale_samples_every_window():
    x = torch.rand(1, 2, 8, 12)
    windows = [
        resize_images(x[..., i : i + 6, j : j + 9], 8, 12) for i in range(3) for j in range(4)
    ]
    crops = CropRescale(share=0.75)(x.expand(200, -1, -1, -1))
    error, indices = (crops[:, None] - torch.cat(windows)).abs().amax((2, 3, 4)).min(1)
    assert error.max() < 1e-5 and len(indices.unique()) == 12


@pytest.mark.parametrize(("side", "crops"), [(16, 6), (32, 6), (224, 30)])
def test_crop_rescale_scores_are_log_mean_probabilities(side, crops):
    outputs = []

    def rest(x):
        outputs.append(20 * x[:, 0, 0, :3])
        return outputs[-1]

    x = torch.rand(2, 1, side, side) / 2 + torch.tensor([0, 0.5]).view(2, 1, 1, 1)
    scores = CropRescale().around(x, rest)
    by_image = outputs[-1].view(2, crops, 3)
    assert by_image[0].max() <= 10 <= by_image[1].min()
    torch.testing.assert_close(scores, by_image.softmax(2).mean(1).log())


def test_crop_rescale_averages_probability_outputs_correctly():
    x, stage = torch.tensor([0.2, 0.9]).view(2, 1, 1, 1).expand(2, 1, 8, 8), CropRescale()
    single = stage.around(x, lambda x: x.mean((1, 2, 3)).clamp(0, 1))
    torch.testing.assert_close(single.exp(), torch.tensor([[0.8, 0.2], [0.1, 0.9]]))
    pair = stage.around(x, lambda x: torch.stack([x, 1 - x], 1).mean((2, 3, 4)))
    torch.testing.assert_close(pair.exp(), torch.tensor([[0.2, 0.8], [0.9, 0.1]]))


@pytest.mark.parametrize(("grow", "sizes", "canvas"), [(False, (8, 9), 10), (True, (10, 11), 12)])
def test_resize_pad_samples_every_size_and_offset(grow, sizes, canvas):
    x, stage = torch.rand(1, 2, 10, 10), ResizePad(ratio=1.2, grow=grow, fill=0.25)
    possible = [
        functional.pad(resize_images(x, s, s), [j, canvas - s - j, i, canvas - s - i], value=0.25)
        for s in sizes
        for i in range(canvas - s + 1)
        for j in range(canvas - s + 1)
    ]
    outputs = stage(x.expand(300, -1, -1, -1))
    error, indices = (outputs[:, None] - torch.cat(possible)).abs().amax((2, 3, 4)).min(1)
    assert error.max() < 1e-5 and len(indices.unique()) == 13
    assert stage.shape_after((2, 10, 10)) == outputs.shape[1:]


def compute_objective(u, x, keep_mask, weight):
    variation = u.diff(dim=2).abs().sum() + u.diff(dim=3).abs().sum()
    return ((keep_mask * (u - x)).square().sum() + weight * variation).item()


def test_minimise_total_variation_matches_a_general_solver():
    x, keep_mask = torch.rand(1, 1, 4, 5).double(), (torch.rand(1, 1, 4, 5) < 0.6).double()
    basis = torch.eye(20).view(20, 4, 5)
    edges = torch.cat([basis.diff(dim=1).flatten(1), basis.diff(dim=2).flatten(1)], 1).T.numpy()
    values, mask, bounds = x.flatten().numpy(), keep_mask.flatten().numpy(), np.eye(len(edges))
    best = optimize.minimize(
        lambda v: mask @ (v[:20] - values) ** 2 + 0.1 * v[20:].sum(),
        np.ones(20 + len(edges)),
        constraints=optimize.LinearConstraint(np.block([[edges, bounds], [-edges, bounds]]), 0),
        tol=1e-12,
    )
    reached = compute_objective(
        minimise_total_variation(x, keep_mask, 0.1, 1000), x, keep_mask, 0.1
    )
    assert reached == pytest.approx(best.fun, rel=1e-5)


def test_tv_min_shrinks_a_step_edge_by_the_closed_form():
    x = torch.tensor([0.0, 0, 0, 1, 1, 1]).expand(2, 3, 4, 6)
    shift = 0.12 / (2 * 3)
    torch.testing.assert_close(TvMin(keep=1, weight=0.12, steps=500)(x), x + shift * (1 - 2 * x))


def test_tv_min_defaults_are_near_optimal_and_ignore_dropped_pixels():
    x, keep_mask, stage = (
        generate_images(2, 3, 24, 24),
        (torch.rand(2, 1, 24, 24) < 0.5).float(),
        TvMin(),
    )
    quick, slow = (
        minimise_total_variation(x, keep_mask, stage.weight, n) for n in (stage.steps, 1000)
    )
    assert compute_objective(quick, x, keep_mask, stage.weight) < 1.01 * compute_objective(
        slow, x, keep_mask, stage.weight
    )
    alone = minimise_total_variation((x * keep_mask)[1:], keep_mask[1:], stage.weight, stage.steps)
    torch.testing.assert_close(alone, quick[1:])


@pytest.mark.parametrize("id", IMAGE_PURIFIERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_image_stage_keeps_shape_and_dtype_and_declares_its_randomness(id, dtype):
    stage, one = build_component("purifier", id), generate_images(1, 3, 17, 22).to(dtype)
    x = one.repeat(8, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    purified = stage(x)
    assert (purified.shape, purified.dtype) == (x.shape, dtype)
    assert stage.stochastic != torch.allclose(purified, stage(one), atol=1e-6)
    assert stage(x[:0]).shape == x[:0].shape
    for surrogate in stage.list_gradients():
        output = (surrogate or stage)(one.requires_grad_())
        assert torch.autograd.grad(output.sum(), one)[0].abs().sum() > 0


@pytest.mark.parametrize("id", [*IMAGE_PURIFIERS, "quilt"])
@pytest.mark.parametrize("x", [torch.ones(2, 9), torch.ones(2, 3, 8, 8, dtype=torch.uint8)])
def test_image_stage_rejects_non_image_inputs(id, x):
    with pytest.raises(CasemateError, match=f"{id} (takes images|got torch.uint8)"):
        build_component("purifier", id).around(x, torch.nn.Flatten())


def test_jpeg_rejects_channels_last():
    with pytest.raises(CasemateError, match="1 or 3 channels"):
        Jpeg()(torch.rand(1, 8, 8, 3))


@pytest.mark.parametrize(
    ("id", "option", "value"),
    [
        ("threshold", "level", 2),
        ("bit-depth", "bits", 0),
        ("median", "size", 2.5),
        ("gaussian-blur", "sigma", 0),
        ("jpeg", "quality", 101),
        ("crop-rescale", "share", 1.5),
        ("resize-pad", "ratio", 0.9),
        ("tv-min", "keep", 0),
        ("quilt", "overlap", 3),
        ("quilt", "candidates", 9),
        ("pca-project", "components", 0),
    ],
)
def test_purifier_error_names_the_invalid_option(id, option, value):
    with pytest.raises(CasemateError, match=option):
        build_component("purifier", id, **{option: value})
