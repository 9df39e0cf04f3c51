"""A two-sample test of whether a batch has the distribution of clean data."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.defenses.checks import convert_to_tensor
from casemate.defenses.detectors.base import DEFAULT_FALSE_POSITIVE_RATE
from casemate.defenses.registration import register_image_table_detector
from casemate.errors import CasemateError, require_seed
from casemate.runtime.constraints import PositiveInt, Validated
from casemate.runtime.randomness import Randomness
from casemate.runtime.rows import flatten_examples

# The pairwise kernel matrix must fit in memory.
MAX_INPUTS = 10_000


@dataclass(frozen=True)
class Discrepancy:
    """The result of `Mmd.test`.

    Attributes:
        statistic: The squared maximum mean discrepancy.
        p_value: The p-value of the permutation test.
        rejected: Whether `p_value` is at most `Mmd.false_alarms`.
    """

    statistic: float
    p_value: float
    rejected: bool


@register_image_table_detector(
    "mmd", paper="Grosse et al. 2017", cost="a kernel for each pair of inputs"
)
@dataclass(frozen=True, kw_only=True)
class Mmd(Validated):
    """A two-sample test on a whole batch, by its maximum mean discrepancy from clean inputs.

    It does not score individual inputs, so it cannot be part of a pipeline.

    Args:
        bandwidth: The σ of the kernel exp(−distance² / σ²); by default the median distance.
        permutations: The number of random permutations from which the p-value is estimated.
        false_alarms: The significance level: the fraction of clean batches that may be rejected.
    """

    bandwidth: Annotated[float, Interval(ge=1e-9)] | None = None
    permutations: PositiveInt = 999
    false_alarms: Annotated[float, Interval(ge=0, le=0.5)] = DEFAULT_FALSE_POSITIVE_RATE

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.false_alarms * (self.permutations + 1) < 1 - 1e-9:
            raise CasemateError(
                f"With {self.permutations} permutations no p-value is as low as false_alarms "
                f"({self.false_alarms}); raise either of them."
            )

    def test(self, clean: Any, batch: Any, *, seed: int = 0) -> Discrepancy:
        """Test whether two sets of inputs have the same distribution.

        Args:
            clean: Clean inputs, as a tensor or an array. uint8 values are scaled to [0, 1].
            batch: The inputs to test, in the same form.
            seed: The seed of the permutations.
        """
        require_seed(seed)
        clean, batch = _convert_inputs("clean", clean), _convert_inputs("batch", batch)
        if clean.shape[1:] != batch.shape[1:] or len(clean) + len(batch) > MAX_INPUTS:
            raise CasemateError(
                f"mmd got sets of shapes {tuple(clean.shape)} and {tuple(batch.shape)}; give "
                f"inputs of one shape, and at most {MAX_INPUTS} in total."
            )
        kernel = self._compute_kernel(flatten_examples(torch.cat([clean, batch])))
        weights = torch.full((len(kernel),), 1 / len(clean), dtype=kernel.dtype)
        weights[len(clean) :] = -1 / len(batch)
        random = Randomness(seed)
        shuffled = (weights[random.permutation(len(weights))] for _ in range(self.permutations))
        splits = torch.stack([weights, *shuffled])
        statistics = ((splits @ kernel) * splits).sum(1)
        # A permutation that gives the same split must count as a tie despite rounding.
        p_value = int((statistics >= statistics[0] - 1e-12).sum()) / len(statistics)
        return Discrepancy(float(statistics[0]), p_value, p_value <= self.false_alarms)

    def _compute_kernel(self, pooled: Tensor) -> Tensor:
        distances = torch.cdist(pooled, pooled).fill_diagonal_(0)
        nonzero = distances[distances > 0]
        bandwidth = self.bandwidth or (float(nonzero.median()) if len(nonzero) else 1.0)
        return distances.div_(bandwidth).square_().neg_().exp_()


def _convert_inputs(name: str, inputs: Any) -> Tensor:
    x = convert_to_tensor(name, inputs).detach().cpu()
    if not x.ndim or len(x) < 2 or not x.isfinite().all():
        raise CasemateError(f"{name} must contain at least two inputs, all finite.")
    return x.double() / 255 if x.dtype == torch.uint8 else x.double()
