"""Threats that bound the size of a perturbation in an Lp norm."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.examples import Examples
from casemate.errors import CasemateError, require_number
from casemate.registry import get_registered_id, register
from casemate.runtime.rows import flatten_examples, spread
from casemate.threats.balls import Ball, L1Ball, L2Ball, LinfBall, WeightedLinfBall
from casemate.threats.base import Threat
from casemate.threats.boxed import BoxedThreat
from casemate.threats.per_example import convert_array, convert_scalar
from casemate.threats.tabular.columns import convert_lp_to_columns

# Its square, and a step of this length, stay finite in float32.
MAX_RADIUS = 1e15


@dataclass(frozen=True)
class NormThreat(BoxedThreat):
    """A perturbation of size at most `eps`.

    Args:
        eps: The budget, in the inputs' units: a number, or an array with one for each example.
            For Linf, the array may also have one for each feature.
    """

    ball_class: ClassVar[type[Ball]]

    eps: Any

    def __post_init__(self) -> None:
        eps = convert_scalar(self.eps)
        if isinstance(eps, list | tuple) or getattr(eps, "ndim", 0) > 0:
            eps = convert_scalar(convert_array("eps", eps, torch.float64))
        vars(self)["eps"] = eps
        for extreme in self._get_eps_range():
            require_number("eps", extreme)
        super().__post_init__()

    @property
    def scalar_eps(self) -> float | None:
        """`eps`, unless it is an array."""
        return None if isinstance(self.eps, Tensor) else float(self.eps)

    def around(self, batch: Batch) -> Ball:
        low, high = self.build_box(batch)
        if not isinstance(self.eps, Tensor):
            return self.ball_class(batch, build_radii(batch, self.eps), low, high)
        x = batch.x
        eps = self._select_rows("eps", self.eps, batch).clamp_max(MAX_RADIUS)
        # An accelerator may lack float64.
        eps = eps.to(x.dtype).to(x.device)
        radius = flatten_examples(eps).amax(1).expand(len(x)).contiguous()
        if eps[:1].numel() <= 1:
            return self.ball_class(batch, radius, low, high)
        if self.ball_class is not LinfBall:
            raise CasemateError(
                f"The eps of {get_registered_id(self)} bounds a total over all features, but has "
                f"shape {tuple(self.eps.shape)}; give one for each example, a mask, or use Linf."
            )
        weights = (eps / spread(radius, x)).nan_to_num_(0).expand_as(x)
        low, high = low.where(weights > 0, x), high.where(weights > 0, x)
        return WeightedLinfBall(batch, radius, low, high, weights)

    def resolve_for_data(self, examples: Examples) -> Threat:
        # Compared by identity, since explicit bounds count even if they equal the default.
        is_plain = self.bounds is BoxedThreat.bounds and self.mask is None
        if not isinstance(self.eps, Tensor):
            p = self.ball_class.p
            table_threat = convert_lp_to_columns(p, self.eps, examples) if is_plain else None
            return table_threat or super().resolve_for_data(examples)
        if is_plain and examples.schema and examples.schema.modality == "table":
            raise CasemateError(
                "eps is an array, and the data is a table; give each column its budget with "
                "ByColumn(budgets=...), or give the threat bounds in the table's own units."
            )
        input_shape = examples.input_shape or ()
        example_count = len(examples.locate_source(torch.arange(0))[0])
        if self.eps.shape == (example_count,) == input_shape[:1]:
            ones = (1,) * (len(input_shape) - 1)
            raise CasemateError(
                f"eps has {example_count} values, and the data has as many examples of shape "
                f"{input_shape}; give it shape {(example_count, 1, *ones)} for one for each "
                f"example, or {(1, example_count, *ones)} for one for each feature."
            )
        return super().resolve_for_data(examples)

    def scaled(self, factor: float) -> Self:
        return self._replace_unchecked(eps=self.eps * factor)

    def _list_arrays(self) -> dict[str, Tensor]:
        return super()._list_arrays() | ({"eps": self.eps} if self.scalar_eps is None else {})

    def _get_eps_range(self) -> tuple[Any, Any]:
        if not isinstance(self.eps, Tensor):
            return self.eps, self.eps
        return (self.eps.min().item(), self.eps.max().item()) if self.eps.numel() else ([], [])

    def _format_eps(self, template: str = "a limit that varies from {} to {}") -> str:
        if not isinstance(self.eps, Tensor):
            return format_budget(self.eps)
        extremes = (convert_scalar(np.float32(eps)) for eps in self._get_eps_range())
        texts = (text if "/" in (text := format_budget(eps)) else f"{eps:.4g}" for eps in extremes)
        return template.format(*texts)

    def __str__(self) -> str:
        return f"{get_registered_id(self)}:{self._format_eps('{}..{}')}"


def build_radii(batch: Batch, eps: float) -> Tensor:
    """Return `eps`, capped at `MAX_RADIUS`, for each example of `batch`."""
    return batch.x.new_full((len(batch),), float(min(eps, MAX_RADIUS)))


def require_image_size(batch: Batch, threat: Threat) -> tuple[int, int]:
    """Return the height and width of `batch`, or raise an error that `threat` needs images."""
    x = batch.x
    if x.ndim != 4:
        raise CasemateError(
            f"The threat {threat} needs images of shape (channels, height, width), got inputs of "
            f"shape {tuple(x.shape[1:])}; reshape them or choose another threat."
        )
    return x.shape[2], x.shape[3]


def format_budget(eps: float) -> str:
    """Format `eps`, writing an integer number of grey levels as in 8/255."""
    levels = round(eps * 255)
    is_integer = 0 < levels < 255 and abs(eps * 255 - levels) < 1e-9 and levels % 51 != 0
    return f"{levels}/255" if is_integer else f"{eps:.10g}"


@register("threat", "linf")
@dataclass(frozen=True)
class Linf(NormThreat):
    """Every value may move by at most eps."""

    ball_class: ClassVar[type[Ball]] = LinfBall

    def __post_init__(self) -> None:
        super().__post_init__()
        span = float(self._span.max())
        smallest, eps = self._get_eps_range()
        if smallest >= span or eps > span:
            raise CasemateError(
                f"An L∞ budget of {eps:g} allows any input at all, as values span {span:g}; "
                f"for {eps:g} grey levels write {eps:g}/255, or else set the bounds."
            )

    def _describe_budget(self) -> str:
        span, fraction = float(self._span.max()), ""
        if span < torch.inf and self.scalar_eps is not None:
            fraction = f" ({float(f'{100 * self.eps / span:.2g}'):g}% of its range)"
        return f"The attacker may change every input value by up to {self._format_eps()}{fraction}."


@register("threat", "l2")
@dataclass(frozen=True)
class L2(NormThreat):
    """The change may have a Euclidean length of at most eps."""

    ball_class: ClassVar[type[Ball]] = L2Ball

    def _describe_budget(self) -> str:
        return (
            "The attacker may make any change to an input whose overall (Euclidean) size is at "
            f"most {self._format_eps()}."
        )


@register("threat", "l1")
@dataclass(frozen=True)
class L1(NormThreat):
    """The absolute changes may add up to at most eps."""

    ball_class: ClassVar[type[Ball]] = L1Ball

    def _describe_budget(self) -> str:
        return (
            "The attacker may change any input values, as long as the changes add up to at most "
            f"{self._format_eps()}."
        )
