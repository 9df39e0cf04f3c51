"""Projections and extreme points against optima that are found another way."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq, linprog
from torch.nn.functional import affine_grid, grid_sample

from casemate.data.batch import Batch
from casemate.runtime.randomness import Randomness
from casemate.threats import L0, L1, L2, Flow, Linf, Patch

seeds = st.integers(0, 1000)


def build_region(threat, seed, shape):
    """Return a region around one input, that input, and a random vector of its shape."""
    random = Randomness(seed)
    x = random.uniform(torch.empty(1, *shape), -0.2, 1.2).clamp(0, 1)
    return threat.around(Batch.of(x, torch.zeros(1).long())), x, random.normal(x)


def compute_headroom(x, direction):
    return torch.where(direction > 0, 1 - x, x)[0].double().numpy()


@given(seeds, st.floats(0.01, 10), st.sampled_from([0.1, 1, 5, 100, 1e4]))
def test_l1_projection_is_the_nearest_point(seed, eps, scale):
    region, x, noise = build_region(L1(eps), seed, (40,))
    size, headroom = (scale * noise[0]).abs().double().numpy(), compute_headroom(x, noise)

    def compute_excess(threshold):
        return np.clip(size - threshold, 0, headroom).sum() - eps

    threshold = brentq(compute_excess, 0, size.max()) if compute_excess(0) > 0 else 0
    actual = (region.project(x + scale * noise) - x)[0] * noise[0].sign()
    # Far away, float32 itself rounds the point.
    tolerance = 1e-3 * eps + 5e-7 * size.max()
    np.testing.assert_allclose(actual, np.clip(size - threshold, 0, headroom), atol=tolerance)


@given(seeds, st.floats(0.01, 30))
def test_l1_extreme_solves_the_linear_programme(seed, eps):
    region, x, gradient = build_region(L1(eps), seed, (40,))
    limits = [(0, headroom) for headroom in compute_headroom(x, gradient)]
    best = -linprog(-gradient[0].abs().numpy(), np.ones((1, 40)), [eps], bounds=limits).fun
    assert (gradient * (region.extreme(gradient) - x)).sum() == pytest.approx(best, rel=1e-4)


@given(seeds, st.floats(0.01, 5))
def test_l2_extreme_solves_the_box_constrained_problem(seed, eps):
    region, x, gradient = build_region(L2(eps), seed, (40,))
    magnitude, headroom = gradient[0].abs().double().numpy(), compute_headroom(x, gradient)

    def compute_excess(level):
        return np.linalg.norm(np.minimum(level * magnitude, headroom)) - eps

    level = brentq(compute_excess, 0, 1e9) if compute_excess(1e9) > 0 else 1e9
    best = magnitude @ np.minimum(level * magnitude, headroom)
    assert (gradient * (region.extreme(gradient) - x)).sum() == pytest.approx(best, rel=1e-3)


@given(seeds, st.floats(0, 0.9))
def test_linf_extreme_is_the_signed_step(seed, eps):
    region, x, gradient = build_region(Linf(eps), seed, (40,))
    torch.testing.assert_close(region.extreme(gradient), (x + eps * gradient.sign()).clamp(0, 1))


@pytest.mark.parametrize("threat_class", [Linf, L2, L1])
def test_ball_excludes_a_point_just_past_the_radius(threat_class):
    region = threat_class(0.1).around(Batch.of(torch.full((2, 8), 0.5), torch.zeros(2)))
    point = region.origin.clone()
    point[:, 0] += torch.tensor([0.1, 0.1001])
    assert region.contains(point).tolist() == [True, False]


@given(seeds, st.integers(1, 4))
def test_l0_projection_and_extreme_beat_every_other_choice_of_pixels(seed, count):
    region, x, noise = build_region(L0(count), seed, (3, 2, 3))
    subsets = torch.tensor(list(itertools.combinations(range(6), count)))
    is_selected = torch.zeros(len(subsets), 6).bool().scatter(1, subsets, True).view(-1, 1, 2, 3)
    point = x + noise
    nearest = (point.clamp(0, 1).where(is_selected, x) - point).square().sum((1, 2, 3)).min()
    furthest = ((noise > 0).float().where(is_selected, x) * noise).sum((1, 2, 3)).max()
    torch.testing.assert_close((region.project(point) - point).square().sum(), nearest)
    torch.testing.assert_close((region.extreme(noise) * noise).sum(), furthest)


@pytest.mark.parametrize(("shape", "distance"), [((3, 2, 2), 4), ((3, 4), 12), ((12,), 12)])
def test_l0_counts_pixels_of_images_and_values_of_other_inputs(shape, distance):
    x = torch.zeros(2, *shape)
    region = L0(1).around(Batch.of(x, torch.zeros(2)))
    region = region.replace_radius(torch.tensor([distance - 1.0, distance]))
    assert region.compute_distance(x + 1e-30).tolist() == [distance, distance]
    assert region.contains(x + 1e-30).tolist() == [False, True]
    assert region.compute_distance(region.project(x + 1)).tolist() == [distance - 1, distance]


@given(seeds, st.floats(0, 0.9))
def test_flow_render_matches_grid_sample(seed, eps):
    region, x, _ = build_region(Flow(eps), seed, (3, 5, 8))
    flow = region.sample(Randomness(seed))
    grid = affine_grid(torch.eye(2, 3)[None], list(x.shape), align_corners=False)
    expected = grid_sample(x, grid + flow.flip(1).permute(0, 2, 3, 1), align_corners=False)
    torch.testing.assert_close(region.render(flow).x, expected)


def test_flow_has_a_gradient_at_zero_even_on_black_pixels():
    x = torch.tensor([0.0, 1, 1, 1]).expand(1, 1, 4, 4)
    region = Flow(0.1).around(Batch.of(x, torch.zeros(1)))
    flow = region.origin.requires_grad_()
    region.render(flow).x.sum().backward()
    assert flow.grad[0, 1, 0].tolist() == [2, 0, 0, 0]


def test_flow_excludes_a_point_past_its_bound():
    region, _, _ = build_region(Flow(0.1), 0, (1, 8, 8))
    flow = region.origin
    flow[0, 0, 4, 4] = 0.1001
    assert not region.contains(flow)


@given(seeds, st.integers(1, 4), st.integers(1, 4))
def test_patch_extreme_is_at_the_best_position(seed, height, width):
    region, x, gradient = build_region(Patch((height, width)), seed, (2, 5, 6))
    gain = gradient * ((gradient > 0).float() - x)
    corners = itertools.product(range(6 - height), range(7 - width))
    best = max(gain[..., top : top + height, left : left + width].sum() for top, left in corners)
    point = region.extreme(torch.cat([torch.zeros(1, 2), gradient.flatten(1)], 1))
    torch.testing.assert_close((gradient * (region.render(point).x - x)).sum(), best)


@pytest.mark.parametrize(
    ("position", "pixel", "is_allowed"),
    [
        ((1, 2), (2, 4), True),
        ((1, 2), (3, 4), False),
        ((1, 2), (2, 1), False),
        ((1.5, 2), (2, 3), False),
        ((4, 0), (4, 0), False),
        ((-1, 0), (0, 0), False),
    ],
)
def test_patch_contains_only_changes_under_an_aligned_rectangle(position, pixel, is_allowed):
    x = torch.zeros(1, 1, 5, 6)
    changed = x.clone()
    changed[0, 0, *pixel] = 1
    point = torch.cat([torch.tensor([position]), changed.flatten(1)], 1)
    assert Patch((2, 3)).around(Batch.of(x, torch.zeros(1))).contains(point).item() == is_allowed
