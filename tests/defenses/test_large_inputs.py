"""The fast paths for ImageNet-sized inputs match reference implementations."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

import casemate as cm
from casemate.defenses import Forest, GaussianBlur, Jpeg, Mean, Median
from casemate.defenses.pca import PrincipalComponents
from casemate.defenses.purifiers.image.jpeg import _encode_jpeg
from casemate.defenses.purifiers.in_model import forest


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_principal_components_match_an_svd(shape):
    x = torch.randn(shape) * torch.logspace(0, -2, shape[1])
    actual, (_, singular_values, axes) = (
        PrincipalComponents(x),
        torch.linalg.svd(x, full_matrices=False),
    )
    torch.testing.assert_close(actual.variances, singular_values**2 / len(x))
    torch.testing.assert_close(
        (actual.compute_axes(12) @ axes.T).abs(), torch.eye(12), atol=1e-3, rtol=0
    )


def test_principal_components_axis_beyond_the_rank_is_zero():
    x = torch.rand(5, 40)
    assert not PrincipalComponents(x - x.mean(0)).compute_axes(5)[-1].any()


@pytest.mark.parametrize(
    ("stage", "reference"),
    [
        (Mean(size=4), lambda x: ndimage.uniform_filter(x, (1, 1, 4, 4))),
        (GaussianBlur(sigma=2.6), lambda x: ndimage.gaussian_filter(x, (0, 0, 2.6, 2.6))),
        (Median(size=2), lambda x: ndimage.median_filter(x, (1, 1, 2, 2))),
        (Median(size=5), lambda x: ndimage.median_filter(x, (1, 1, 5, 5))),
    ],
)
def test_filters_match_scipy_on_large_images(stage, reference):
    x = torch.rand(2, 1, 131, 70)
    torch.testing.assert_close(stage(x), torch.tensor(reference(x.numpy())))


@pytest.mark.parametrize("shape", [(1, 13, 21), (3, 9, 8), (1, 1, 1)])
def test_jpeg_batched_encoding_matches_per_image_encoding(shape):
    levels = torch.randint(256, (5, *shape), dtype=torch.uint8)
    alone = [_encode_jpeg(image.movedim(0, 2).squeeze(2).numpy(), 75, False) for image in levels]
    actual = 255 * Jpeg(subsample=False)(levels / 255).movedim(1, 3).squeeze(3)
    assert np.array_equal(actual.round(), np.stack(alone))


@pytest.mark.parametrize("depth", [None, 2])
def test_forest_fitted_in_chunks_matches_scikit_learn(depth, monkeypatch):
    ensemble = pytest.importorskip("sklearn.ensemble")
    monkeypatch.setattr(forest, "MAX_FIT_VALUES", 1)
    x, y, stage = torch.rand(200, 4), 2 * (torch.arange(200) % 40), Forest(trees=5, depth=depth)
    torch.manual_seed(0)
    seed = int(torch.randint(2**31, ()))
    torch.manual_seed(0)
    stage.fit_features(x, y, 80)
    reference = ensemble.RandomForestClassifier(5, max_depth=depth, random_state=seed).fit(x, y)
    queries = torch.rand(30, 4)
    expected = torch.tensor(reference.predict_proba(queries)).float()
    torch.testing.assert_close(stage.predict_vote_fractions(queries)[:, ::2], expected)
    assert depth or stage.shares.shape[1] == forest.TOP_CLASS_COUNT


def test_dense_autoencoder_rejects_large_images_before_training():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    with pytest.raises(cm.CasemateError, match="convolutional denoiser"):
        cm.Pipeline(model, "dae").fit((torch.rand(20, 3, 224, 224), torch.arange(20) % 2))
