"""The contract of every region, on inputs that often lie on the edge of the box."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from casemate.data.batch import Batch
from casemate.runtime.randomness import Randomness
from casemate.threats import L0, L1, L2, Flow, Linf, Patch

IMAGES = [(1, 5, 5), (3, 4, 7), (2, 1, 6), (1, 1, 1)]
OTHERS = [(1,), (9,), (2, 11), (2, 2, 3, 3)]
BUDGETS = {
    Linf: st.floats(0, 0.9),
    L2: st.floats(0, 5),
    L1: st.floats(0, 20),
    L0: st.integers(0, 40),
    Flow: st.floats(0, 0.9),
    Patch: st.integers(0, 8) | st.tuples(st.integers(1, 5), st.integers(1, 5)),
}
for_each_threat = pytest.mark.parametrize("kind", BUDGETS)


def draw_region(data, kind, *, masked=False, padded=False):
    shape = data.draw(st.sampled_from(IMAGES if kind in (Flow, Patch) else IMAGES + OTHERS))
    random = Randomness(data.draw(st.integers(0, 1000)))
    low, high = data.draw(st.sampled_from([(0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)]))
    x = low + (high - low) * random.uniform(torch.empty(4, *shape), -0.3, 1.3).clamp(0, 1)
    mask = random.uniform(x[0]) < 0.5 if masked else None
    lengths = 1 + random.integers(shape[-1], (4,)) if padded else None
    threat = kind(data.draw(BUDGETS[kind]), bounds=(low, high), mask=mask)
    return threat, threat.around(Batch.of(x, torch.zeros(4).long(), lengths)), random


def list_allowed_points(region, random):
    sample, gradient = region.sample(random), random.normal(region.origin)
    return [
        region.origin,
        sample,
        region.project(region.origin + 300 * gradient),
        region.project(sample + 0.1 * gradient),
        region.ascend(sample, gradient, 0.3),
        region.extreme(gradient),
        region.extreme(torch.zeros_like(gradient)),
    ]


@for_each_threat
@given(data=st.data())
def test_region_points_are_contained_and_render_within_the_bounds(kind, data):
    threat, region, random = draw_region(data, kind)
    for point in list_allowed_points(region, random):
        x = region.render(point).x
        assert region.contains(point).all()
        assert x.shape == region.batch.x.shape
        assert threat.bounds[0] <= x.min() <= x.max() <= threat.bounds[1]


@for_each_threat
@given(data=st.data())
def test_region_project_leaves_allowed_points_unchanged(kind, data):
    threat, region, random = draw_region(data, kind)
    tolerance = 1e-5 * threat.bounds[1] if kind in (L1, L2) else 0
    for point in list_allowed_points(region, random):
        torch.testing.assert_close(region.project(point), point, rtol=0, atol=tolerance)


@for_each_threat
@given(data=st.data())
def test_region_origin_and_zero_budget_render_the_clean_input(kind, data):
    threat, region, random = draw_region(data, kind)
    assert torch.equal(region.render(region.origin).x, region.batch.x)
    empty = threat.scaled(0).around(region.batch)
    for point in list_allowed_points(empty, random):
        assert torch.equal(empty.render(point).x, region.batch.x)


@for_each_threat
@given(data=st.data())
def test_region_never_moves_masked_features_or_padding(kind, data):
    threat, region, random = draw_region(data, kind, masked=True, padded=True)
    clean = region.batch.x
    for point in list_allowed_points(region, random):
        is_moved = region.render(point).x != clean
        assert not (is_moved & ~threat.mask).any()
        for row, length in zip(is_moved, region.batch.lengths, strict=True):
            assert not row[..., length:].any()


@for_each_threat
@given(data=st.data())
def test_region_excludes_non_finite_values(kind, data):
    _, region, random = draw_region(data, kind)
    point = region.sample(random).contiguous()
    cells = point.view(4, -1)
    cells[0, 0], cells[1, -1], cells[2, 0] = torch.nan, torch.nan, torch.inf
    assert region.contains(point).tolist() == [False, False, False, True]


@for_each_threat
@given(data=st.data())
def test_region_select_keeps_each_examples_region(kind, data):
    _, region, random = draw_region(data, kind, masked=True)
    indices, point = torch.tensor([3, 0, 3]), region.sample(random)
    subset = region.select(indices)
    assert subset.contains(point[indices]).all()
    torch.testing.assert_close(subset.render(point[indices]).x, region.render(point).x[indices])


@pytest.mark.parametrize("kind", [Linf, L2, L1, L0])
def test_region_keeps_each_feature_within_its_bounds(kind):
    low, high = torch.tensor([0.0, -5, 100]), torch.tensor([1.0, 5, 101])
    region = kind(3, bounds=(low, high)).around(Batch.of((low + high)[None] / 2, torch.zeros(1)))
    for point in list_allowed_points(region, Randomness(0)):
        assert ((low <= point) & (point <= high)).all()
