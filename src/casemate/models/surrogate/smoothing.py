"""Smoothed gradients, which see units that are inactive at an input but active inside the threat.

The forward pass stays exact. The backward pass averages the derivative of each nonlinearity over
the distance that an attack moves its input.
"""

from collections import Counter
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from casemate.models.execution.modules import get_operation_name
from casemate.models.surrogate.calls import accepts_custom_backward
from casemate.runtime.rows import spread

SiteKey = tuple[torch.Size, int]
"""A site is the input of a nonlinearity, keyed by its per-example shape and its ordinal."""
SiteWidths = dict[torch.Size, list[Tensor]]

# No unit is narrower than this fraction of the mean width of its site.
MIN_WIDTH_FRACTION = 0.05
# Without calibration, the width is this fraction of the site's standard deviation.
DEFAULT_WIDTH_FRACTION = 0.15
# An attack that does not anneal gets this fraction of the best initial smoothing.
CONSTANT_SMOOTHING_FRACTION = 0.3
# A row without smoothing needs a nonzero width too, if other rows are smoothed.
MIN_ROW_SMOOTHING = 1e-3


class SmoothingSites:
    """Gives the smoothing width of each site, in the order of one forward pass."""

    def __init__(
        self, widths: SiteWidths | None, smoothing: float, row_factors: Tensor | None = None
    ) -> None:
        self._widths, self._smoothing, self._row_factors = widths or {}, smoothing, row_factors
        self._counts = Counter[torch.Size]()

    def get_width(self, x: Tensor) -> Tensor | None:
        """Return a width that broadcasts against `x`, or None if `x` is not to be smoothed."""
        shape, ordinal = self._take_next_key(x)
        if not (self._smoothing and x.requires_grad and x.numel()):
            return None
        if widths := self._widths.get(shape):
            # A loop over examples repeats its sites, and may be longer than it was in calibration.
            width = widths[ordinal % len(widths)]
        else:
            width = DEFAULT_WIDTH_FRACTION * x.detach().float().std(correction=0).clamp_min(1e-12)
        return self._get_smoothing(x) * width

    def _get_smoothing(self, x: Tensor) -> Tensor | float:
        if (factors := self._row_factors) is None:
            return self._smoothing
        # Tokens or windows may be folded into the batch, and attention may put the batch second.
        if x.ndim and len(x) % len(factors) == 0:
            factors = spread(factors[:, None].expand(-1, len(x) // len(factors)), x)
        elif x.shape[1:2] == factors.shape:
            factors = spread(factors, x[0])
        else:
            factors = factors.mean()
        return self._smoothing * factors.clamp_min(MIN_ROW_SMOOTHING)

    def _take_next_key(self, x: Tensor) -> SiteKey:
        # Counting by shape confines the effect of a loop over examples to that loop's sites.
        self._counts[x.shape[1:]] += 1
        return x.shape[1:], self._counts[x.shape[1:]] - 1


class SiteRecorder(SmoothingSites):
    """Records the value at each site, and smooths nothing."""

    def __init__(self) -> None:
        super().__init__(None, 0.0)
        self.values: dict[SiteKey, Tensor] = {}

    def get_width(self, x: Tensor) -> None:
        self.values[self._take_next_key(x)] = x.detach().to(torch.float32, copy=True)


def compute_widths(clean: SiteRecorder, attacked: SiteRecorder) -> SiteWidths:
    """Compute the root mean square movement of each site from `clean` to `attacked`."""
    widths: SiteWidths = {}
    for key, value in clean.values.items():
        if key in attacked.values and attacked.values[key].shape == value.shape:
            widths.setdefault(key[0], []).append(_compute_width(attacked.values[key] - value))
    return widths


def _compute_width(movement: Tensor) -> Tensor:
    """Compute one width per channel of a feature map, per unit of a vector, or else per site."""
    squares = movement.nan_to_num(0.0, 0.0, 0.0).square()
    overall = squares.mean().sqrt().clamp_min(1e-12)
    if squares.ndim not in (2, 4):
        return overall
    by_unit = squares.mean((0, 2, 3) if squares.ndim == 4 else 0, keepdim=True).sqrt()
    return by_unit.clamp_min(MIN_WIDTH_FRACTION * overall)


class _SmoothRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inverse_width: Tensor, in_place: bool, mode: Any) -> Tensor:
        ctx.mode, ctx.slope = mode, (x * inverse_width).sigmoid_()
        if in_place:
            ctx.mark_dirty(x)
        output = x.relu_() if in_place else x.relu()
        # Checkpointing recomputes with a plain relu, and expects the tensor that it saves.
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        # A model that differentiates itself at test time must get its true gradient.
        return gradient * (ctx.slope > 0.5 if ctx.mode.is_entered else ctx.slope), None, None, None


class ReluSmoothing(TorchFunctionMode):
    """Gives each `relu` of one forward pass a sigmoid for its derivative.

    This closed form suffices for most networks, and is faster than `SecantMode`.
    """

    def __init__(self, sites: SmoothingSites) -> None:
        super().__init__()
        self._sites, self.is_entered = sites, False

    def __enter__(self) -> Self:
        self.is_entered = True
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self.is_entered = False
        super().__exit__(*exception)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, get_operation_name(func)
        if args and name in ("relu", "relu_") and accepts_custom_backward(args[0]):
            width = self._sites.get_width(args[0])
            if width is not None:
                in_place = name == "relu_" or kwargs.get("inplace", False)
                return _SmoothRelu.apply(args[0], (1 / width).to(args[0].dtype), in_place, self)
        return func(*args, **kwargs)
