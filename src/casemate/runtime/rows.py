"""Per-example operations on tensors of any rank whose first dimension is the batch."""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from casemate.runtime.device import move_to_device

ExampleSelector = Tensor | slice
"""Indices, a mask or a slice that selects examples."""


@dataclass(frozen=True, eq=False)
class PerExample:
    """A record in which every tensor, list and nested record has one row for each example."""

    def select(self, rows: ExampleSelector) -> Self:
        """Return the record of the examples that `rows` selects. Indices may repeat."""
        if isinstance(rows, Tensor) and rows.dtype == torch.bool:
            rows = find_true_indices(rows)
        values = {f.name: _select_field(getattr(self, f.name), rows) for f in fields(self)}
        return type(self)(**values)


def _select_field(value: Any, rows: ExampleSelector) -> Any:
    if isinstance(value, Tensor):
        return value[rows] if isinstance(rows, slice) else select_rows(value, rows)
    if isinstance(value, PerExample):
        return value.select(rows)
    if isinstance(value, list):
        return value[rows] if isinstance(rows, slice) else [value[i] for i in rows.tolist()]
    return value


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows of `values` at `indices`, which may be on the host."""
    return values.index_select(0, move_to_device(indices, values.device))


def find_true_indices(mask: Tensor) -> Tensor:
    """Return the indices at which the one-dimensional `mask` is true."""
    return mask.nonzero().squeeze(1)


def flatten_examples(x: Tensor) -> Tensor:
    """Reshape `x` to (examples, values)."""
    return x.flatten(1) if x.ndim > 1 else x[:, None]


def spread(values: Tensor, like: Tensor) -> Tensor:
    """Reshape per-example values to broadcast against a batch.

    Args:
        values: One value for each example.
        like: The batch, of any rank.
    """
    return values.reshape(-1, *[1] * (like.ndim - 1))


def select_per_example(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Take each example from `if_true` where `mask` is true, and otherwise from `if_false`."""
    return torch.where(spread(mask, if_true), if_true, if_false)


def compute_lp_norms(x: Tensor, p: float) -> Tensor:
    """Return the L`p` norm of each example of `x`."""
    # The general routine is several times slower on a CPU for these two.
    if p == 1:
        return flatten_examples(x).abs().sum(1)
    if p == torch.inf:
        return flatten_examples(x).abs().amax(1)
    return torch.linalg.vector_norm(flatten_examples(x), p, dim=1)


def normalise_examples(x: Tensor, p: float) -> Tensor:
    """Scale each example of `x` to an L`p` norm of 1. Zero examples stay zero."""
    # Scale by the maximum first, or the squares of a saturated model's gradient underflow.
    for order in (torch.inf, p) if 1 < p < torch.inf else (p,):
        x = x / spread(compute_lp_norms(x, order).clamp_min(torch.finfo(x.dtype).tiny), x)
    return x


def compute_dot_products(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product of each example of `a` with that of `b`."""
    return flatten_examples(a * b).sum(1)


def find_group_argmax(group_indices: Tensor, scores: Tensor) -> Tensor:
    """Return the index of the highest of `scores` in each group, sorted by `group_indices`."""
    by_score = scores.argsort(descending=True, stable=True)
    order = by_score[group_indices[by_score].argsort(stable=True)]
    grouped = group_indices[order]
    is_first = torch.ones_like(grouped, dtype=torch.bool)
    is_first[1:] = grouped[1:] != grouped[:-1]
    return order[is_first]
