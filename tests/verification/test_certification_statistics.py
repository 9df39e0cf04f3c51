"""The bounds against closed forms, and the sequential test's risks computed exactly."""

import numpy as np
import pytest
from scipy.stats import binom, laplace, norm

from casemate.defenses.purifiers.smoothing import SmoothingNoise
from casemate.verification.smoothing import bounds
from casemate.verification.smoothing.procedure import SequentialTest

SIGMA = 0.5
PROBABILITIES = np.concatenate([np.linspace(0.3, 0.99, 70), 1 - np.logspace(-2, -9, 30)])


def build_test(**options):
    defaults = {"noise": SmoothingNoise(SIGMA), "bound": "smooth", "classes": 2, "alpha": 0.01}
    return SequentialTest(**defaults | {"selection": 100, "draws": 2000, "radius": SIGMA} | options)


def list_outcomes(test, probability):
    """List every way for the test to stop on two classes: its probability, radius and draws."""
    mass, draw_count, results = np.ones(1), 0, []
    for interim in test.interim_tests:
        new = interim.sample_count - draw_count
        mass, draw_count = (
            np.convolve(mass, binom.pmf(np.arange(new + 1), new, probability)),
            interim.sample_count,
        )
        hits = np.arange(draw_count + 1)
        is_active = test.should_continue(hits, draw_count - hits, interim)
        radius = test.compute_bounds(hits, draw_count - hits, interim)[1]
        results.append(np.stack([mass, radius, np.full(draw_count + 1, draw_count)])[:, ~is_active])
        mass = mass * is_active
    return np.concatenate(results, 1)


@pytest.mark.parametrize("radius", [None, 0, 0.25, 0.5, 1.0])
@pytest.mark.parametrize("truth", [0.001, 0.25, 0.5, 1.0])
def test_sequential_test_errs_with_probability_at_most_alpha(radius, truth):
    test = build_test(radius=radius)
    mass, results, _ = list_outcomes(test, norm.cdf(truth / SIGMA))
    assert mass.sum() == pytest.approx(1)
    assert mass[results > truth].sum() <= test.alpha
    if radius == truth:
        assert mass[results > truth].sum() > test.alpha / 4


def test_interim_tests_spend_alpha_and_end_at_draws():
    for draws in (30, 33, 2000, 100_000):
        interim_tests = build_test(draws=draws, radius=0.1).interim_tests
        assert sum(interim.alpha for interim in interim_tests) == pytest.approx(0.01)
        assert [interim.sample_count for interim in interim_tests] == sorted(
            {interim.sample_count for interim in interim_tests}
        )
        assert interim_tests[-1].sample_count == draws
    assert build_test(radius=None).interim_tests == [(2000, 0.01)]


@pytest.mark.parametrize(("probability", "max_draws"), [(0.999, 100), (0.95, 300), (0.5, 50)])
def test_sequential_test_stops_early_on_easy_and_hopeless_examples(probability, max_draws):
    mass, _, draws = list_outcomes(build_test(), probability)
    assert mass @ draws < max_draws


def test_sequential_test_certifies_nearly_as_many_as_a_fixed_test():
    def compute_certified_fraction(radius):
        ends = (list_outcomes(build_test(radius=radius), p) for p in np.linspace(0.8, 1, 20))
        return np.mean([mass[results > SIGMA].sum() for mass, results, _ in ends])

    assert compute_certified_fraction(SIGMA) == pytest.approx(
        compute_certified_fraction(None), abs=0.015
    )


def test_lower_bound_is_clopper_pearson():
    hits = np.arange(1, 51)
    lower = bounds.compute_lower_bound(hits, 50, 0.01)
    np.testing.assert_allclose(binom.sf(hits - 1, 50, lower), 0.01)
    assert (bounds.compute_lower_bound(0, 50, 0.01), bounds.compute_upper_bound(50, 50, 0.01)) == (
        0,
        1,
    )
    ceiling = build_test(radius=None, draws=100_000, alpha=0.001).max_radius
    assert ceiling == pytest.approx(3.81 * SIGMA, abs=0.002)


@pytest.mark.parametrize("fraction", [1, 0.3, 0.01])
def test_pixel_dp_stays_within_the_exact_gaussian_radius(fraction):
    runner_up = fraction * (1 - PROBABILITIES)
    results = bounds.compute_pixel_dp_radius(PROBABILITIES, runner_up, SmoothingNoise(SIGMA))
    exact = np.maximum(SIGMA / 2 * (norm.ppf(PROBABILITIES) - norm.ppf(runner_up)), 0)
    assert (results <= exact).all()
    assert ((results > 0) == (1.0101 * runner_up < PROBABILITIES)).all()


def test_pixel_dp_matches_the_gaussian_mechanism_at_its_limit():
    delta = (0.999 - np.e**2 * 0.001) / (1 + np.e)
    results = bounds.compute_pixel_dp_radius(
        np.array(0.999), np.array(0.001), SmoothingNoise(SIGMA)
    )
    assert results == pytest.approx(SIGMA / np.sqrt(2 * np.log(1.25 / delta)))


def test_pixel_dp_under_laplace_noise_stays_within_the_distance_to_a_threshold():
    noise, distance = SmoothingNoise(SIGMA, "laplace"), np.linspace(0.01, 3, 50)
    probability = laplace.cdf(distance, scale=noise.laplace_scale)
    results = bounds.compute_pixel_dp_radius(probability, 1 - probability, noise)
    assert (distance / 2 <= results).all() and (results <= distance).all()


@pytest.mark.parametrize("radius", [0, 0.1, 0.5, 2])
def test_renyi_bound_stays_below_the_probability_of_a_half_space(radius):
    bound = bounds.compute_attacked_probability(PROBABILITIES, SIGMA, radius)
    assert (bound <= norm.cdf(norm.ppf(PROBABILITIES) - radius / SIGMA)).all()
    assert bound[-1] == pytest.approx(np.exp(-(radius**2) / (2 * SIGMA**2)), abs=1e-6)


def test_renyi_radius_is_where_the_probability_drops_to_a_half():
    radii = bounds.compute_renyi_radius(PROBABILITIES, SIGMA)
    is_positive = radii > 0
    assert (
        is_positive.any() and (radii <= bounds.compute_smoothing_radius(PROBABILITIES, SIGMA)).all()
    )
    np.testing.assert_allclose(
        bounds.compute_attacked_probability(PROBABILITIES, SIGMA, radii)[is_positive], 0.5
    )
