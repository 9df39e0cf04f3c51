"""Deployed inference: the predicted class of each input, and whether it is rejected."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from casemate.data.batch import Batch
from casemate.defenses.batching import choose_inference_batch_size
from casemate.defenses.checks import convert_to_tensor
from casemate.defenses.detectors.base import compute_alarm_mask
from casemate.defenses.pipeline.base import PipelineBase
from casemate.errors import CasemateError, summarise_error
from casemate.models.execution.modules import get_weight_device
from casemate.models.execution.state import freeze_module
from casemate.models.surrogate.cpu_kernels import MMAP_THRESHOLD_BYTES
from casemate.registry import get_registered_id
from casemate.runtime.device import is_out_of_memory
from casemate.runtime.rows import flatten_examples, select_per_example

MALFORMED = "malformed"


@dataclass(frozen=True)
class Prediction:
    """The result of `Pipeline.predict`.

    Attributes:
        labels: The predicted class of each input.
        rejected: A mask of the rejected inputs.
        refused_by: A mask of rejected inputs per detector id. The key `malformed` covers inputs
            that are not finite, are out of a detector's range or have no finite logits.
        logits: The class scores; zeros for a malformed input.
    """

    labels: Tensor
    rejected: Tensor
    refused_by: dict[str, Tensor]
    logits: Tensor


def predict_batch(pipeline: PipelineBase, inputs: Any, lengths: Tensor | None) -> Prediction:
    """Run `pipeline` in evaluation mode on `inputs` with `lengths`, and apply its rejections."""
    x = convert_to_tensor("x", inputs)
    if not x.ndim or 0 in x.shape[1:]:
        raise CasemateError(f"x must be a batch of non-empty inputs, got shape {tuple(x.shape)}.")
    x = x / 255 if x.dtype == torch.uint8 else x
    labels, names = torch.zeros(len(x), dtype=torch.long, device=x.device), pipeline.alarm_names
    if not len(x):
        empty = labels.bool()
        return Prediction(labels, empty, dict.fromkeys(names, empty), x.new_zeros(0, 0))
    with freeze_module(pipeline), torch.no_grad():
        outputs = _screen_in_chunks(pipeline, Batch.of(x, labels, lengths))
    logits, is_alarm, is_valid = (output.to(x.device) for output in outputs)
    refused_by = dict[str, Tensor]()
    for name, column in zip(names, is_alarm.T, strict=True):
        refused_by[name] = column | refused_by.get(name, False)
    if (voter := pipeline.voting_stage) and (is_abstention := voter.find_abstentions(logits)).any():
        refused_by[get_registered_id(voter)] = is_abstention
    if not is_valid.all():
        refused_by[MALFORMED] = ~is_valid
        logits = select_per_example(is_valid, logits, torch.zeros_like(logits))
    rejected = torch.stack([~is_valid, *refused_by.values()]).any(0)
    return Prediction(logits.argmax(1), rejected, refused_by, logits)


def _screen_in_chunks(pipeline: PipelineBase, batch: Batch) -> list[Tensor]:
    device = get_weight_device(pipeline.bare) or batch.device
    copies = math.prod(stage.fan_out(batch.x) for stage in pipeline.purifiers)
    size, start, results = choose_inference_batch_size(batch.x[0], device, copies), 0, []
    # Freeing a large block raises malloc's mmap threshold, so that chunks reuse their memory.
    torch.empty(MMAP_THRESHOLD_BYTES, dtype=torch.uint8)
    while start < len(batch):
        try:
            chunk = batch.select(slice(start, start + size)).to(device)
            results.append(_screen_chunk(pipeline, chunk))
            start += size
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise CasemateError(
                    f"The pipeline fails on inputs of shape {tuple(batch.x.shape[1:])} "
                    f"({summarise_error(error)}); give a batch of inputs that the model expects."
                ) from error
            size //= 2
    return [torch.cat(column) for column in zip(*results, strict=True)]


def _screen_chunk(pipeline: PipelineBase, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the logits, the alarm mask, and a mask of the well-formed inputs."""
    # Copied, as the model may modify its input in place.
    x = batch.x.to(pipeline.input_dtype, copy=True)
    checks = [detector.is_in_range(x) for detector in pipeline.detectors]
    checks.append(flatten_examples(x).sum(1).isfinite())
    logits, suspicion = pipeline.screen(x, batch.lengths)
    is_valid = torch.stack([*checks, logits.amax(1).isfinite()]).all(0)
    return logits, compute_alarm_mask(suspicion), is_valid
