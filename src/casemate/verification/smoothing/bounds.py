"""Confidence bounds on class probabilities, and the certified radii that follow from them."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, entr, ndtri

from casemate.defenses.purifiers.smoothing import SmoothingNoise

Bound = Literal["smooth", "pixel-dp", "renyi-bound"]
FloatArray = NDArray[np.float64]

# Each gives a valid radius. The Gaussian mechanism's analysis holds only up to 1.
PRIVACY_EPSILONS = np.linspace(0, 1, 201)[1:]


def compute_lower_bound(vote_counts: ArrayLike, sample_count: int, alpha: float) -> FloatArray:
    """Return the Clopper-Pearson lower bound on `vote_counts / sample_count` at level `alpha`."""
    counts = np.asarray(vote_counts, dtype=np.float64)
    bound = betaincinv(np.maximum(counts, 1), sample_count - counts + 1, alpha)
    return np.where(counts > 0, bound, 0.0)


def compute_upper_bound(vote_counts: ArrayLike, sample_count: int, alpha: float) -> FloatArray:
    """Return the Clopper-Pearson upper bound on `vote_counts / sample_count` at level `alpha`."""
    return 1 - compute_lower_bound(sample_count - np.asarray(vote_counts), sample_count, alpha)


def compute_smoothing_radius(probability: FloatArray, sigma: float) -> FloatArray:
    """Return the L2 radius of Cohen et al. 2019, which is tight given the top `probability`."""
    return sigma * ndtri(np.maximum(probability, 0.5))


def compute_pixel_dp_radius(
    probability: FloatArray, runner_up: FloatArray, noise: SmoothingNoise
) -> FloatArray:
    """Return the radius of Lécuyer et al. 2019: L2 for Gaussian `noise`, and L1 for Laplace.

    The prediction holds while probability > exp(2ε) runner_up + (1 + exp(ε)) δ, where the noise
    makes a change of that radius (ε, δ)-differentially private.
    """
    if noise.kind == "laplace":
        return noise.laplace_scale / 2 * np.log(np.maximum(probability / runner_up, 1))
    growth = np.exp(PRIVACY_EPSILONS)
    delta = (probability[..., None] - growth**2 * runner_up[..., None]) / (1 + growth)
    multiplier = np.sqrt(2 * np.log(1.25 / np.where(delta > 0, delta, 1)))
    return np.where(delta > 0, noise.sigma * PRIVACY_EPSILONS / multiplier, 0).max(-1)


def compute_attacked_probability(
    probability: FloatArray, sigma: float, radius: float
) -> FloatArray:
    """Bound one noisy pass's top `probability` (> 0.5) after a change of size `radius`.

    By Pinot et al. 2019, it drops by at most 1 − exp(−divergence − entropy). The Rényi divergence
    of the noisy inputs is smallest at order 1, and the entropy is that of top class versus rest.
    """
    divergence = (radius / sigma) ** 2 / 2
    bound = probability - 1 + np.exp(-divergence - _compute_binary_entropy(probability))
    return np.where(probability > 0.5, np.maximum(bound, 0), 0)


def compute_renyi_radius(probability: FloatArray, sigma: float) -> FloatArray:
    """Return the radius at which `compute_attacked_probability` drops to 0.5."""
    divergence = -_compute_binary_entropy(probability) - np.log(1.5 - probability)
    return sigma * np.sqrt(2 * np.maximum(divergence, 0))


def _compute_binary_entropy(probability: FloatArray) -> FloatArray:
    return entr(probability) + entr(1 - probability)


# The bounds that need only the top class's probability. pixel-dp also needs the runner-up's.
RADIUS_FUNCTIONS = {"smooth": compute_smoothing_radius, "renyi-bound": compute_renyi_radius}
