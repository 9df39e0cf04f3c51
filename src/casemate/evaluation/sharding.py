"""Divides an audit's examples between processes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from casemate.evaluation.attack_state import AuditTimeoutError
from casemate.evaluation.result import CurvePoint
from casemate.runtime.ranks import Ranks

# The diagnostics need samples of about this size.
MIN_SHARD_SIZE = 32


@dataclass(frozen=True)
class Shard:
    """The examples that one process audits together, and the name of their checkpoint."""

    name: int | str
    indices: Tensor


def plan_shards(groups: list[Tensor], process_count: int) -> list[list[Shard]]:
    """Arrange `groups` in rounds of `process_count` shards, one for each rank.

    Each group is one shard, but a last round with too few groups is split again evenly.
    """
    shards = [Shard(number, indices) for number, indices in enumerate(groups)]
    plan = [shards[first : first + process_count] for first in range(0, len(shards), process_count)]
    last = plan[-1]
    parts = _split_evenly(torch.cat([shard.indices for shard in last]).sort().values, process_count)
    if len(parts) > len(last):
        name = f"{last[0].name}-onwards-{{}}-of-{len(parts)}"
        plan[-1] = [Shard(name.format(number), part) for number, part in enumerate(parts, 1)]
    return plan


def measure_sharded_curve(
    ranks: Ranks, groups: list[Tensor], measure: Callable[[Tensor], list[CurvePoint]]
) -> list[CurvePoint] | None:
    """Pool `measure` of all `groups` over the `ranks`. Return None if any times out."""
    local_curves = None
    with suppress(AuditTimeoutError):
        splits = [_split_evenly(indices, ranks.size) for indices in groups if len(indices)]
        local_curves = [measure(parts[ranks.rank]) for parts in splits if ranks.rank < len(parts)]
    gathered = ranks.gather(local_curves)
    if None in gathered:
        return None
    curves = [curve for local in gathered for curve in local or ()]
    if len(curves) == 1:
        return curves[0]
    return [_merge_curve_points(points) for points in zip(*curves, strict=True)]


def _split_evenly(indices: Tensor, process_count: int) -> list[Tensor]:
    count = max(1, min(process_count, len(indices) // MIN_SHARD_SIZE))
    return [indices[first::count].contiguous() for first in range(count)]


def _merge_curve_points(points: tuple[CurvePoint, ...]) -> CurvePoint:
    examples = sum(point.examples for point in points)
    survivors = sum(round(point.accuracy * point.examples) for point in points)
    return replace(points[0], accuracy=survivors / examples, examples=examples)
