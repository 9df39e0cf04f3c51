"""Helpers for forward passes whose outputs are compared, and for pairing their examples."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from casemate.data.batch import Batch
from casemate.engine import Session
from casemate.engine.optimisers import list_trainable_parameters
from casemate.models.classifier import Classifier


def concatenate_batches(*batches: Batch) -> Batch:
    """Concatenate `batches`, so that they share batch norm statistics in one forward pass."""
    lengths = [batch.lengths for batch in batches if batch.lengths is not None]
    return Batch(
        torch.cat([batch.x.to(batches[0].x.dtype) for batch in batches]),
        torch.cat([batch.targets for batch in batches]),
        torch.cat([batch.index for batch in batches]),
        torch.cat(lengths) if lengths else None,
    )


@contextmanager
def use_trainable_eval_mode(model: Classifier, *, batch_statistics: bool = False) -> Iterator[None]:
    """Disable dropout and running-statistics updates in `model`, but keep weight gradients."""
    weights = list_trainable_parameters([model.module])
    with model.freeze_module(batch_statistics=batch_statistics):
        for weight in weights:
            weight.requires_grad_()
        yield


@contextmanager
def enable_double_backward(model: Classifier) -> Iterator[None]:
    """Disable fused attention and cuDNN RNN kernels in `model`: they have no second derivative."""
    has_rnn = any(isinstance(layer, nn.RNNBase) for layer in model.module.modules())
    without_cudnn = torch.backends.cudnn.flags(enabled=False) if has_rnn else nullcontext()
    with sdpa_kernel(SDPBackend.MATH), without_cudnn:
        yield


def get_gathered_indices(session: Session, batch: Batch) -> Tensor:
    """Return the indices of `batch`'s examples in the output of `session.ranks.joined`."""
    start = session.batch_slice.start if session.batch_slice else 0
    return torch.arange(start, start + len(batch), device=batch.device)


def build_same_class_mask(session: Session, batch: Batch) -> Tensor:
    """Build a same-class mask with a row per example of `batch` and a column per gathered one."""
    return batch.targets[:, None] == session.ranks.joined(batch.targets)


def find_next_allowed(is_allowed: Tensor, start_indices: Tensor) -> Tensor:
    """Return each row's first `is_allowed` column after `start_indices`, wrapping around.

    A row with no other allowed column gets its start index. Batches are shuffled, so the result is
    a random partner.
    """
    count = is_allowed.shape[1]
    offsets = torch.arange(count, device=start_indices.device) - start_indices[:, None]
    return ((offsets - 1) % count).where(is_allowed | (offsets == 0), count).argmin(1)
