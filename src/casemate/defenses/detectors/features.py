"""Operations on an observation: class margins, sampled logits and feature maps."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.modules.conv import _ConvNd

from casemate.defenses.batching import compute_max_rows
from casemate.defenses.tensor_ops import is_traced
from casemate.models.observation import Observation
from casemate.runtime.rows import flatten_examples, select_per_example

MIN_SCORE = 1e-12
RANGE_TOLERANCE = 1e-3


def compute_safe_log(score: Tensor, floor: float = MIN_SCORE) -> Tensor:
    """Return log(`score` + `floor`), which keeps the ranking and has a gradient near zero."""
    return (score.clamp_min(0) + floor).log()


def compute_class_margins(logits: Tensor, top_class: Tensor) -> Tensor:
    """Subtract the logit of `top_class` from `logits`, whose last dimension is the class."""
    index = top_class.view(-1, *[1] * (logits.ndim - 1)).expand(*logits.shape[:-1], 1)
    return logits - logits.gather(-1, index)


def drop_top_class(values: Tensor, top_class: Tensor) -> Tensor:
    """Remove the column `top_class` from each row of `values`."""
    others = torch.arange(values.shape[1] - 1, device=values.device)
    return values.gather(1, others + (others >= top_class[:, None]))


def sample_logits(
    observation: Observation, sample_count: int, perturb: Callable[[Tensor], Tensor]
) -> Tensor:
    """Return (inputs, `sample_count`, classes) logits of `observation` under `perturb`."""
    x, chunks = observation.x, []
    chunk_size = sample_count if is_traced(x) else compute_max_rows(x)
    for start in range(0, sample_count, chunk_size):
        count = min(chunk_size, sample_count - start)
        copies = perturb(x.repeat_interleave(count, 0))
        chunks.append(observation.of(copies).logits.unflatten(0, (-1, count)))
    return torch.cat(chunks, 1)


def add_clipped_noise(x: Tensor, noise: Tensor) -> Tensor:
    """Return `x + noise`, clipped for the inputs that are images in [0, 1]."""
    if x.ndim != 4:
        return x + noise
    is_in_range = flatten_examples((x - 0.5).abs()).amax(1) <= 0.5 + RANGE_TOLERANCE
    return select_per_example(is_in_range, (x + noise).clamp(0, 1), x + noise)


def extract_feature_maps(observation: Observation) -> list[Tensor]:
    """Return each feature map of `observation`, even if flattened, as (inputs, channels, -1)."""
    maps = [layer.flatten(2) for layer in observation.layers if layer.ndim > 2]
    convolutions = [m for m in observation.classifier.modules() if isinstance(m, _ConvNd)]
    if not convolutions:
        return []
    channels = convolutions[-1].out_channels
    flat = next((layer for layer in observation.layers if layer.ndim == 2), None)
    if flat is not None and flat.shape[1] > channels and not flat.shape[1] % channels:
        maps.append(flat.unflatten(1, (channels, -1)))
    return maps


def is_grey_image(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is that of a single-channel image."""
    return len(shape) == 3 and shape[0] == 1
