"""Batch sizes for inference, and collection of outputs over batches."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.data.labels import are_labels
from casemate.errors import CasemateError
from casemate.models.stages import Stage
from casemate.registry import get_registered_id

BATCH_VALUES = 2**21
INFERENCE_VALUES = 2**19
# A CPU is several times faster while the activations fit in its cache.
ROWS_PER_THREAD = 96


def compute_max_rows(example: Tensor, max_values: int = INFERENCE_VALUES) -> int:
    """Return how many copies of `example` fit in `max_values` values, and at least 1."""
    return max(1, max_values // max(1, example.numel()))


def choose_inference_batch_size(example: Tensor, device: torch.device, copy_count: int = 1) -> int:
    """Return the batch size on `device` for inputs like `example`, each run `copy_count` times."""
    rows = compute_max_rows(example)
    if device.type != "cpu":
        return rows
    return min(rows, math.ceil(ROWS_PER_THREAD * torch.get_num_threads() / copy_count))


def _split_for_inference(batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        size = choose_inference_batch_size(batch.x[0], batch.device)
        yield from (batch.select(slice(i, i + size)) for i in range(0, len(batch), size))


def collect_outputs(
    stage: Stage, batches: Iterable[Batch], extract: Callable[[Batch], Sequence[Tensor]]
) -> list[Tensor]:
    """Concatenate each output of `extract` over `batches`. `stage` needs all to be finite."""
    with torch.no_grad():
        outputs = [torch.cat(chunks) for chunks in zip(*map(extract, batches), strict=True)]
    if not all(output.isfinite().all() for output in outputs):
        name = get_registered_id(stage)
        raise CasemateError(f"Some inputs to {name} are not finite; check the data and the model.")
    return outputs


def collect_labelled_features(
    stage: Stage, batches: Iterable[Batch], extract: Callable[[Batch], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the output of `extract` over `batches`, and the class labels that `stage` needs."""
    chunks = _split_for_inference(batches)
    features, labels = collect_outputs(stage, chunks, lambda batch: (extract(batch), batch.targets))
    if not are_labels(labels):
        raise CasemateError(f"{get_registered_id(stage)} needs labels; give one class per example.")
    return features, labels
