"""Stochastic activation pruning."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.purifiers.in_model.interception import ACTIVATIONS, intercept_layers
from casemate.defenses.registration import register_purifier
from casemate.defenses.tensor_ops import is_traced, sort_ascending
from casemate.models.stages import Stage, Transform
from casemate.runtime.rows import flatten_examples

# Avoids 0 / 0 in the values and gradients of inactive units.
MIN_PROBABILITY = 1e-12
MIN_SORTED_UNITS = 256


@register_purifier("sap", paper="Dhillon et al. 2018", cost="a random draw for each activation")
@dataclass(eq=False, kw_only=True)
class Sap(Stage):
    """Stochastic activation pruning: sample units by magnitude, and rescale those kept.

    It acts after every activation, preserves each unit's expected value, and needs no retraining.

    Args:
        ratio: The number of samples per layer, as a multiple of its number of units.
        sampling: multinomial samples units with replacement, as in the paper. independent keeps
            each unit with the same marginal probability, and is faster.
    """

    stochastic = True
    gradient: ClassVar[Literal["unreliable"]] = "unreliable"
    acts_on_inputs: ClassVar[bool] = False

    ratio: Annotated[float, Interval(ge=0.001, le=100)] = 1.0
    sampling: Literal["multinomial", "independent"] = "multinomial"

    def around(self, x: Tensor, rest: Transform) -> Tensor:
        return intercept_layers(self, ACTIVATIONS, lambda call: self(call.output), rest, x)

    def purify(self, x: Tensor) -> Tensor:
        magnitudes = flatten_examples(x).abs().to(torch.promote_types(x.dtype, torch.float32))
        total = magnitudes.sum(1, keepdim=True)
        max_probability = 1 - torch.finfo(magnitudes.dtype).eps
        probabilities = (magnitudes / total.where(total > 0, 1)).clamp_max(max_probability)
        sample_count = math.ceil(self.ratio * magnitudes.shape[1])
        keep_rates = -torch.expm1(sample_count * torch.log1p(-probabilities))
        if self.sampling == "independent":
            is_kept = torch.rand(keep_rates.shape, device=x.device) < keep_rates
        else:
            is_kept = _sample_keep_mask(probabilities, sample_count)
        return (x * (is_kept / keep_rates.clamp_min(MIN_PROBABILITY)).view(x.shape)).to(x.dtype)


def _sample_keep_mask(probabilities: Tensor, sample_count: int) -> Tensor:
    """Return a mask of the sampled units. `torch.multinomial` fails on an all-zero layer."""
    cumulative = probabilities.detach().cumsum(1)
    uniform = torch.rand(len(cumulative), sample_count, device=cumulative.device)
    samples = cumulative[:, -1:] * uniform
    units = _find_bins(cumulative, samples).clamp_max(cumulative.shape[1] - 1)
    return torch.zeros_like(cumulative, dtype=torch.bool).scatter_(1, units, True)


def _find_bins(cumulative: Tensor, samples: Tensor) -> Tensor:
    supports_numpy = cumulative.device.type == "cpu" and not is_traced(cumulative)
    if not supports_numpy or cumulative.shape[1] < MIN_SORTED_UNITS or not len(cumulative):
        return torch.searchsorted(cumulative, samples, right=True)
    # NumPy starts each search where the last one ended, so it is far faster on sorted samples.
    rows = zip(cumulative.numpy(), sort_ascending(samples).numpy(), strict=True)
    return torch.from_numpy(np.stack([row.searchsorted(keys, "right") for row, keys in rows]))
