"""Batches of texts and of tokens, for any text model."""

import math
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from casemate.errors import CasemateError


def require_texts(texts: object) -> None:
    """Raise `CasemateError` unless `texts` is a non-empty list or tuple of strings."""
    if not isinstance(texts, list | tuple) or set(map(type, texts)) - {str, np.str_} or not texts:
        raise CasemateError(f"The model takes text, got {texts!r:.40}; give strings in a list.")


def map_length_buckets(
    sequences: Sequence[Sequence[int]],
    run: Callable[[Tensor, Tensor], Tensor],
    device: torch.device,
    *,
    max_tokens: int,
    max_padding: float = math.inf,
) -> Tensor:
    """Call `run` on groups of `sequences` of similar length; return results in the input order.

    `run` takes zero-padded tokens on `device` and a mask of the real ones. A group has at most
    `max_tokens` tokens, and `max_padding` is a fraction of its shortest row.
    """
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    order = lengths.argsort(kind="stable")
    results, pending = [], order
    while len(pending):
        sizes = lengths[pending]
        fits = sizes * np.arange(1, len(pending) + 1) <= max_tokens
        fits &= sizes <= sizes[0] * (1 + max_padding)
        group, pending = np.split(pending, [max(1, int(fits.sum()))])
        mask = np.arange(lengths[group[-1]]) < lengths[group, None]
        tokens = np.zeros(mask.shape, np.int64)
        values = chain.from_iterable(sequences[i] for i in group.tolist())
        tokens[mask] = np.fromiter(values, np.int64)
        results.append(run(_to_device(tokens, device), _to_device(mask, device)))
    return torch.cat(results)[_to_device(order.argsort(), device)]


def _to_device(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda")
