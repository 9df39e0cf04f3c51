"""Timing, metrics, and a result cache that lets a long benchmark resume."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from casemate.runtime.files import write_text


def time_call(call: Callable[..., Any], /, *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Return the duration of `call`, including queued accelerator work, and its result."""
    start = time.perf_counter()
    result = call(*arguments, **options)
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start, result


def load_or_measure(path: Path, measure: Callable[[], Any], *, force: bool = False) -> Any:
    """Return the JSON in `path`. Write `measure()` first if it is missing or `force` is set."""
    if force or not path.exists():
        write_text(path, json.dumps(measure()))
    return json.loads(path.read_bytes())


def compute_auc(clean: Tensor, attacked: Tensor) -> float:
    """Return the probability that an `attacked` score exceeds a `clean` one. Ties count half."""
    return float((attacked[:, None] > clean).double().add(attacked[:, None] >= clean).mean()) / 2
