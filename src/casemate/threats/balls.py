"""Lp balls intersected with the box of valid inputs."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import compute_lp_norms, flatten_examples, normalise_examples, spread
from casemate.threats.base import ContinuousRegion

# How far past the radius float32 rounding may carry an allowed point.
RELATIVE_TOLERANCE = 1e-5
ROUNDING_ULPS = 4

# Enough to reach float32's last digit; near points need about half.
MAX_L1_BISECTIONS = 24
# The L1 norm is almost linear in the threshold once it varies by this fraction of the radius.
L1_LINEAR_FRACTION = 0.003
L2_NEWTON_STEPS = 8


@dataclass(frozen=True, eq=False)
class Ball(ContinuousRegion):
    """Inputs within `radius` of the clean ones. Points are the inputs themselves.

    Attributes:
        radius: The radius for each example.
        low, high: The box, in the inputs' shape. They are equal where a value may not change.
    """

    p: ClassVar[float]
    dual: ClassVar[float]

    radius: Tensor
    low: Tensor
    high: Tensor

    def replace_radius(self, radius: Tensor) -> Self:
        return replace(self, radius=radius)

    def compute_distance(self, point: Tensor) -> Tensor:
        return compute_lp_norms(point - self.origin, self.p)

    def clip(self, point: Tensor) -> Tensor:
        """Clamp `point` to the box, regardless of its distance."""
        return point.clamp(self.low, self.high)

    def is_in_box(self, point: Tensor) -> Tensor:
        return flatten_examples(self.clip(point) == point).all(1)

    def compute_headroom(self, direction: Tensor) -> Tensor:
        """Return how far each clean value can move along the sign of `direction` in the box."""
        return torch.where(direction > 0, self.high - self.origin, self.origin - self.low)

    def mask_blocked_gradient(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Zero the components of `gradient` that point out of the box at `point`."""
        # Selecting by a mask would take several times as long on a CPU.
        can_rise, can_fall = (self.high - point).gt_(0), (point - self.low).gt_(0)
        return can_rise.mul_(gradient.clamp_min(0)).addcmul_(can_fall, gradient.clamp_max(0))

    def contains(self, point: Tensor) -> Tensor:
        magnitude = compute_lp_norms(self.origin, torch.inf) + self.radius
        rounding = ROUNDING_ULPS * torch.finfo(point.dtype).eps * magnitude * (self.radius > 0)
        limit = self.radius * (1 + RELATIVE_TOLERANCE) + rounding
        return (self.compute_distance(point) <= limit) & self.is_in_box(point)

    def _apply_clipped_offset(self, offset: Tensor) -> Tensor:
        """Return the clean input plus `offset`, scaled down to the radius if it is longer."""
        length = compute_lp_norms(offset, self.p).clamp_min(torch.finfo(offset.dtype).tiny)
        scale = spread((self.radius / length).clamp_max(1), offset)
        return torch.addcmul(self.origin, offset, scale).clamp_(self.low, self.high)

    def _sample_radius(self, random: Randomness) -> Tensor:
        """Sample the distance from the centre of a uniform point in the ball."""
        weight = random.uniform(self.radius) ** (1 / self.origin.shape[1:].numel())
        return spread(self.radius * weight, self.origin)


@dataclass(frozen=True, eq=False)
class LinfBall(Ball):
    """An L∞ ball."""

    p: ClassVar[float] = torch.inf
    dual: ClassVar[float] = 1

    @cached_property
    def feature_radius(self) -> Tensor:
        """How far each value may move. It broadcasts against the inputs."""
        return spread(self.radius, self.origin)

    @cached_property
    def point_bounds(self) -> tuple[Tensor, Tensor]:
        """The intersection of the ball and the box, which is a smaller box."""
        low, high = self.origin - self.feature_radius, self.origin + self.feature_radius
        return low.clamp_min_(self.low), high.clamp_max_(self.high)

    def sample(self, random: Randomness) -> Tensor:
        noise = random.uniform(self.origin, -1, 1)
        return self.project(torch.addcmul(self.origin, noise, self.feature_radius))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        return gradient.sign().mul_(self.feature_radius)

    def project(self, point: Tensor) -> Tensor:
        return point.clamp(*self.point_bounds)

    def ascend(self, point: Tensor, gradient: Tensor, step: float) -> Tensor:
        moved = torch.addcmul(point, gradient.sign(), self.feature_radius, value=step)
        return moved.clamp_(*self.point_bounds)


@dataclass(frozen=True, eq=False)
class WeightedLinfBall(LinfBall):
    """Each value may move by its own fraction of `radius`.

    Attributes:
        weights: From 0 to 1, in the inputs' shape. `low` and `high` are equal where a weight is 0.
    """

    weights: Tensor

    @cached_property
    def feature_radius(self) -> Tensor:
        return spread(self.radius, self.origin) * self.weights

    def compute_distance(self, point: Tensor) -> Tensor:
        weights = self.weights.where(self.weights > 0, 1)
        return compute_lp_norms((point - self.origin) / weights, self.p)

    def contains(self, point: Tensor) -> Tensor:
        # Checked per value, since the distance magnifies rounding errors under a small weight.
        radius = self.feature_radius
        rounding = ROUNDING_ULPS * torch.finfo(point.dtype).eps * (self.origin.abs() + radius)
        limit = radius * (1 + RELATIVE_TOLERANCE) + rounding * (radius > 0)
        return flatten_examples((point - self.origin).abs() <= limit).all(1) & self.is_in_box(point)


@dataclass(frozen=True, eq=False)
class L2Ball(Ball):
    """An L2 ball."""

    p: ClassVar[float] = 2
    dual: ClassVar[float] = 2

    def sample(self, random: Randomness) -> Tensor:
        direction = normalise_examples(random.normal(self.origin), 2)
        return self.project(torch.addcmul(self.origin, direction, self._sample_radius(random)))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        return normalise_examples(gradient, 2).mul_(spread(self.radius, gradient))

    def project(self, point: Tensor) -> Tensor:
        # Clipping first spends none of the radius on moves that the box forbids.
        return self._apply_clipped_offset(self.clip(point).sub_(self.origin))

    def extreme(self, gradient: Tensor) -> Tensor:
        direction = normalise_examples(gradient, 2).abs_()
        headroom = self.compute_headroom(gradient)
        scale = spread(self.radius, direction)
        for _ in range(L2_NEWTON_STEPS):
            is_free = direction * scale < headroom
            spare = self.radius**2 - compute_lp_norms(headroom * ~is_free, 2) ** 2
            length = compute_lp_norms(direction * is_free, 2).clamp_min(1e-12)
            scale = torch.maximum(scale, spread(spare.clamp_min(0).sqrt() / length, direction))
        offset = torch.minimum(direction * scale, headroom) * gradient.sign()
        return self._apply_clipped_offset(offset)


@dataclass(frozen=True, eq=False)
class L1Ball(Ball):
    """An L1 ball."""

    p: ClassVar[float] = 1
    dual: ClassVar[float] = torch.inf

    def sample(self, random: Randomness) -> Tensor:
        noise = random.uniform(self.origin, -1, 1)
        laplace = noise.sign() * -(1 - noise.abs()).clamp_min(1e-12).log()
        direction = normalise_examples(laplace, 1)
        return self.clip(torch.addcmul(self.origin, direction, self._sample_radius(random)))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Scale `gradient` to the ball's L2 extent; projection then makes the step sparse.

        That gains more for each step than equal steps on the few largest gradients do.
        """
        direction = normalise_examples(self.mask_blocked_gradient(point, gradient), 2)
        return direction.mul_(spread(self._l2_extent, gradient))

    @cached_property
    def _l2_extent(self) -> Tensor:
        widest = compute_lp_norms(self.high - self.low, torch.inf)
        return (self.radius * torch.minimum(self.radius, widest)).sqrt()

    def project(self, point: Tensor) -> Tensor:
        """Project `point` in Euclidean distance, by the smallest soft threshold that fits."""
        offset = point - self.origin
        size = flatten_examples(offset.abs())
        headroom = flatten_examples(self.clip(point).sub_(self.origin).abs_())

        def apply_threshold(threshold: Tensor) -> Tensor:
            return (size - threshold[:, None]).clamp_min_(0).clamp_max_(headroom)

        low, high = torch.zeros_like(self.radius), size.amax(1)
        upper, lower = headroom.sum(1), torch.zeros_like(low)
        for _ in range(MAX_L1_BISECTIONS):
            is_open = (upper > self.radius) & (upper - lower > L1_LINEAR_FRACTION * self.radius)
            # Only on a CPU is this check free of a device synchronisation.
            if is_open.is_cpu and not is_open.any():
                break
            middle = (low + high) / 2
            total = apply_threshold(middle).sum(1)
            over, under = is_open & (total > self.radius), is_open & (total <= self.radius)
            low, upper = middle.where(over, low), total.where(over, upper)
            high, lower = middle.where(under, high), total.where(under, lower)
        weight = (self.radius - lower) / (upper - lower).clamp_min(1e-30)
        sizes = torch.lerp(apply_threshold(high), apply_threshold(low), weight.clamp(0, 1)[:, None])
        return self._apply_clipped_offset(sizes.view_as(offset) * offset.sign())

    def extreme(self, gradient: Tensor) -> Tensor:
        order = flatten_examples(gradient).abs().argsort(1, descending=True)
        headroom = flatten_examples(self.compute_headroom(gradient)).gather(1, order)
        headroom = headroom.clamp_max(self.radius[:, None])
        remaining = (self.radius[:, None] - (headroom.cumsum(1) - headroom)).clamp_min(0)
        sizes = torch.zeros_like(headroom).scatter_(1, order, torch.minimum(headroom, remaining))
        return self._apply_clipped_offset(sizes.view_as(gradient) * gradient.sign())
