"""Step size schedules."""

import math


def anneal_cosine(progress: float, initial: float = 1.0, final: float = 0.0) -> float:
    """Interpolate from `initial` to `final` along a cosine as `progress` goes from 0 to 1."""
    return final + (initial - final) * (1 + math.cos(math.pi * progress)) / 2
