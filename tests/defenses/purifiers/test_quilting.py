from copy import deepcopy
from itertools import pairwise, product

import pytest
import torch

from casemate.data.batch import Batch
from casemate.defenses import Fitting, Quilt
from casemate.defenses.purifiers.image.neighbour_index import NeighbourIndex
from casemate.defenses.purifiers.image.quilting import join_patches
from casemate.errors import CasemateError


def fit_quilt(x, **options):
    stage, batches = (
        Quilt(**options),
        [Batch.of(chunk, torch.zeros(len(chunk))) for chunk in x.split(2)],
    )
    stage.fit(Fitting(lambda _: iter(batches), torch.nn.Flatten(), 2, None, None, None))
    return stage


@pytest.mark.parametrize(("patch", "overlap"), [(4, 0), (3, 1), (5, 2), (6, 3)])
def test_quilt_restores_a_noisy_training_image_from_its_own_patches(patch, overlap):
    stride = patch - overlap
    x = torch.rand(3, 2, patch + 2 * stride, patch + 3 * stride)
    stage = fit_quilt(x, patch=patch, overlap=overlap, neighbours=1, candidates=999, dimensions=99)
    assert not stage.stochastic
    assert stage(x + 0.02 * torch.randn_like(x)).equal(x)


def test_quilt_samples_uniformly_from_the_nearest_patches():
    stage = fit_quilt(torch.rand(4, 1, 8, 8), patch=5, neighbours=4, dimensions=25)
    x = torch.rand(1, 1, 5, 5)
    distances = torch.cdist(stage(x.expand(800, -1, -1, -1)).flatten(1), stage.bank.flatten(1))
    indices, counts = distances.argmin(1).unique(return_counts=True)
    nearest = torch.cdist(x.flatten(1), stage.bank.flatten(1))[0].argsort()[:4]
    assert indices.equal(nearest.sort().values) and counts.min() > 160


@pytest.mark.parametrize(("side", "patch"), [(32, 4), (65, 5)])
def test_quilt_default_patch_follows_the_resolution(side, patch):
    assert fit_quilt(torch.rand(1, 1, side, side), patches=50).bank.shape == (50, 1, patch**2)


def test_quilt_bank_samples_uniformly_from_all_batches():
    x = (torch.arange(6) / 6).view(6, 1, 1, 1).expand(6, 1, 24, 24)
    counts = fit_quilt(x, patches=600).bank[:, 0, 0].unique(return_counts=True)[1]
    assert counts.sum() == 600 and len(counts) == 6 and counts.min() > 70


@pytest.mark.parametrize("overlap", [2, 3, 4])
def test_join_patches_cuts_along_the_cheapest_connected_seam(overlap):
    patches = torch.rand(2, 8, 3, 5, 6)
    line = join_patches(patches, overlap)
    paths = [
        path
        for path in product(range(overlap), repeat=5)
        if all(abs(a - b) <= 1 for a, b in pairwise(path))
    ]
    for image in range(6):
        earlier, later = patches[0, -overlap:, ..., image], patches[1, :overlap, ..., image]
        errors = (earlier - later).square().sum(1)
        seam = torch.tensor(paths)[errors[torch.tensor(paths), torch.arange(5)].sum(1).argmin()]
        expected = later.where(torch.arange(overlap)[:, None, None] >= seam, earlier)
        assert line[8 - overlap : 8, ..., image].equal(expected)


def test_neighbour_index_finds_most_true_neighbours():
    scales = 0.4 ** torch.arange(12)
    points, queries = torch.randn(3000, 12) * scales, torch.randn(200, 12)
    index = NeighbourIndex.from_points(points, 8, 64)
    truth = torch.cdist(queries * scales, points).topk(5, largest=False).indices
    nearest = index.find_nearest(queries * scales, 5)
    assert len(index.shortlists) == 128
    assert (nearest[:, None] == truth[..., None]).any(2).float().mean() > 0.8


@pytest.mark.parametrize("size", [(13, 9), (2, 3)])
def test_quilt_gives_the_same_samples_after_loading_at_any_size(size):
    stage, loaded = fit_quilt(torch.rand(4, 3, 16, 16)), Quilt()
    loaded.load_state_dict(stage.state_dict())
    x, results = torch.rand(2, 3, *size, dtype=torch.float64), []
    for quilt in (stage, loaded, deepcopy(stage).double()):
        torch.manual_seed(1)
        results.append(quilt(x))
    assert (results[0].shape, results[0].dtype) == (x.shape, x.dtype)
    assert results[0].equal(results[1])
    assert torch.isin(results[2], stage.bank.double()).all()


def test_quilt_raises_if_unfitted_or_given_other_channels():
    with pytest.raises(CasemateError, match="learn from data"):
        Quilt()(torch.rand(1, 3, 8, 8))
    with pytest.raises(CasemateError, match="3 channels"):
        fit_quilt(torch.rand(2, 3, 8, 8))(torch.rand(1, 1, 8, 8))
