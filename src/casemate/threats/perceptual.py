"""The threat that bounds the LPIPS distance between hidden activations."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.execution.copying import copy_module
from casemate.models.execution.modules import get_weight_device
from casemate.models.lpips import LayerFeatures, Lpips, compute_lpips_distance
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import flatten_examples, normalise_examples, select_per_example, spread
from casemate.threats.base import ContinuousRegion
from casemate.threats.boxed import BoxedThreat
from casemate.threats.lp import build_radii
from casemate.threats.per_example import convert_scalar

# The length of the finite difference that measures how fast the distance grows.
FINITE_DIFFERENCE_STEP = 0.1
MIN_RATE = 1e-4
BISECTIONS = 12
# A network rounds differently in batches of other sizes, so projections stop just short.
SAFE_RADIUS_FRACTION = 0.999
# Features are far larger than inputs, so only this many input values are measured at once.
CHUNK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False)
class PerceptualRegion(ContinuousRegion):
    """The valid inputs within an LPIPS distance. It need not be convex.

    Attributes:
        radius: The bound on the distance, for each example.
        low, high: The box of valid inputs.
        lpips: The metric; None until `bind_model`, if the attacked model defines it.
    """

    radius: Tensor
    low: Tensor
    high: Tensor
    lpips: Lpips | None
    layers: tuple[str, ...]

    def bind_model(self, model: Classifier) -> Self:
        # Only the first model counts, so a surrogate cannot change what is allowed.
        if self.lpips:
            return self
        return replace(self, lpips=Lpips.from_classifier(model, self.layers))

    def extract_features(self, point: Tensor) -> LayerFeatures:
        if self.lpips is None:
            raise CasemateError(
                "There is no model here to measure a perceptual distance; give one, as in "
                "cm.Perceptual(0.5, network=classifier)."
            )
        return self.lpips.extract_features(self.render(point))

    def compute_distance(self, point: Tensor) -> Tensor:
        def measure_distance(region: Self, x: Tensor) -> Tensor:
            features = region.extract_features(x)
            return compute_lpips_distance(features, region.extract_features(region.origin))

        return self._map_chunks(measure_distance, point)

    def contains(self, point: Tensor) -> Tensor:
        is_valid = flatten_examples(self.clip(point) == point).all(1)
        is_unchanged = flatten_examples(point == self.origin).all(1)
        is_inside = (self.compute_distance(point) <= self.radius) & (self.radius > 0)
        return is_unchanged | (is_valid & is_inside)

    def is_within_safe_radius(self, distance: Tensor) -> Tensor:
        return distance < SAFE_RADIUS_FRACTION * self.radius

    def clip(self, point: Tensor) -> Tensor:
        return point.clamp(self.low, self.high)

    def sample(self, random: Randomness) -> Tensor:
        return self.project(self.origin + random.normal(self.origin))

    def direction(self, point: Tensor, gradient: Tensor) -> Tensor:
        def compute_step(chunk: Self, x: Tensor, g: Tensor) -> Tensor:
            return chunk.compute_direction(x, g, chunk.extract_features(x))

        return self._map_chunks(compute_step, point, gradient)

    def compute_direction(self, point: Tensor, gradient: Tensor, features: LayerFeatures) -> Tensor:
        """Compute `direction` from the precomputed `features` at `point`."""
        direction = normalise_examples(gradient, 2)
        moved = self.extract_features(point + FINITE_DIFFERENCE_STEP * direction)
        rate = compute_lpips_distance(moved, features) / FINITE_DIFFERENCE_STEP
        return direction * spread(self.radius / (rate + MIN_RATE), direction)

    def project(self, point: Tensor) -> Tensor:
        """Bisect the line from `point` to the clean input for a point inside the region."""
        return self._map_chunks(PerceptualRegion._project_by_bisection, self.clip(point))

    def _project_by_bisection(self, point: Tensor) -> Tensor:
        clean = self.extract_features(self.origin)

        def is_inside(trial: Tensor) -> Tensor:
            distance = compute_lpips_distance(self.extract_features(trial), clean)
            return self.is_within_safe_radius(distance)

        inside, outside = select_per_example(is_inside(point), point, self.origin), point
        for _ in range(BISECTIONS):
            middle = self.clip(inside.lerp(outside, 0.5))
            is_within = is_inside(middle)
            inside = select_per_example(is_within, middle, inside)
            outside = select_per_example(is_within, outside, middle)
        return inside

    def _map_chunks(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        size = max(1, CHUNK_ELEMENTS // self.origin.shape[1:].numel())
        chunks = (slice(start, start + size) for start in range(0, len(self.batch) or 1, size))
        with torch.no_grad():
            parts = [function(self.select(rows), *(c[rows] for c in tensors)) for rows in chunks]
        return torch.cat(parts)


@register("threat", "perceptual", paper="Laidlaw et al. 2021", modalities=("image",))
@dataclass(frozen=True)
class Perceptual(BoxedThreat):
    """Any change that moves a network's hidden activations by at most eps (LPIPS).

    Args:
        eps: The bound on the distance; 0.5 in the paper.
        network: The network that measures it, on inputs in the threat's units. The default is the
            attacked model, so that the threat differs between models.
        layers: The names of the layers to compare; by default the last at each resolution.
    """

    eps: NonNegativeFloat
    _: KW_ONLY
    network: nn.Module | None = None
    layers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        vars(self)["eps"] = convert_scalar(self.eps)
        super().__post_init__()
        # A run stores only the network's name, so a string is valid until the threat is used.
        if not isinstance(self.network, nn.Module | str | None):
            raise CasemateError(f"network must be an nn.Module, got {self.network!r:.60}.")
        if not isinstance(self.layers, list | tuple):
            raise CasemateError(f"layers must be a list of names, got {self.layers!r:.60}.")
        vars(self).update(layers=tuple(self.layers), _moved={})

    def around(self, batch: Batch) -> PerceptualRegion:
        radius = build_radii(batch, self.eps)
        box = self.build_box(batch)
        return PerceptualRegion(batch, radius, *box, self._build_lpips(batch.device), self.layers)

    def _build_lpips(self, device: torch.device) -> Lpips | None:
        network, moved = self.network, vars(self)["_moved"]
        if network is None:
            return None
        if not isinstance(network, nn.Module):
            raise CasemateError(
                f"The perceptual network is only named here ({network:.30}); give the threat "
                "with the module itself."
            )
        if get_weight_device(network) not in (None, device) and device not in moved:
            moved[device] = copy_module(network).to(device)
        return Lpips.from_network(moved.get(device, network), self.layers)

    def scaled(self, factor: float) -> Self:
        return self._replace_unchecked(eps=self.eps * factor)

    def _describe_budget(self) -> str:
        opening = f"The attacker may make any change of perceptual size (LPIPS) up to {self.eps:g}"
        if self.network is not None:
            return f"{opening}, as a separate network measures it."
        return (
            f"{opening}, as the model itself measures it: a model that is more sensitive faces "
            "smaller changes, so this figure does not rank models."
        )

    def __str__(self) -> str:
        return f"perceptual:{self.eps:.10g}"
