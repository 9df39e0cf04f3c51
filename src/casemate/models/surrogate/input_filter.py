"""A convolution fitted to preprocessing outside torch, whose gradient may not be the identity.

A blur, a shift or a change of channel order returns in the input's shape, as rounding does. Only
its response to small changes of the input tells them apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.bpda import as_images
from casemate.runtime.randomness import Randomness, fork_global_rng

# As a fraction of the range of the inputs. It must move values across steps of 8-bit rounding.
PROBE_AMPLITUDE = 0.05
IMAGE_KERNEL_SIDE, SMALL_IMAGE_KERNEL_SIDE, MIN_LARGE_IMAGE_SIDE = 7, 5, 24
SIGNAL_KERNEL_LENGTH = 33
MAX_CHANNELS = 4
# Of a larger input, only the top left corner is fitted.
MAX_FITTED_POSITIONS = 2**12
RIDGE = 1e-4


class InputFilter(NamedTuple):
    """A fitted `kernel`, and the fraction of the step's linear response that it leaves out."""

    kernel: Tensor
    residual_fraction: float


def fit_input_filter(classifier: Classifier, sample: Batch) -> InputFilter | None:
    """Fit the map from `sample` to the last tensor of its shape; None if there is no response."""
    shape, is_image = sample.x.shape, sample.x.ndim == 4
    if len(shape) < 2 or len(shape) > 4 or (len(shape) > 2 and shape[1] > MAX_CHANNELS):
        return None
    noise = Randomness(0, sample.device).sample_signs(sample.x)
    try:
        # Each noise pattern is added to two examples. Their common response is the linear one.
        probes = [_measure_response(classifier, sample, noise.roll(shift, 0)) for shift in (0, 1)]
    except Exception:  # The model may reject noisy inputs, or compute no such tensor.
        return None
    side = IMAGE_KERNEL_SIDE if min(shape[-2:]) >= MIN_LARGE_IMAGE_SIDE else SMALL_IMAGE_KERNEL_SIDE
    size = (side, side) if is_image else (1, SIGNAL_KERNEL_LENGTH)
    inputs, outputs = (_crop_corner(torch.cat(t)).cpu().float() for t in zip(*probes, strict=True))
    patches = functional.unfold(inputs, size, padding=(size[0] // 2, size[1] // 2))
    features, targets = (t.transpose(1, 2).flatten(0, 1) for t in (patches, outputs.flatten(2)))
    gram = features.T @ features
    gram += torch.eye(len(gram)) * (RIDGE * gram.diagonal().mean() + torch.finfo().tiny)
    weights = torch.linalg.solve(gram, features.T @ targets)
    residuals = outputs - (weights.T @ patches).view_as(outputs)
    shared, unexplained = _compute_shared_energy(outputs), _compute_shared_energy(residuals)
    if not shared > 0:
        return None
    kernel = weights.T.reshape(inputs.shape[1], inputs.shape[1], *size)
    return InputFilter(kernel.to(sample.device), unexplained / shared)


@torch.no_grad()
def _measure_response(
    classifier: Classifier, sample: Batch, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the change of the input, and of the step's output, from -`noise` to +`noise`."""
    low, high = sample.x.aminmax()
    inputs, outputs = [], []
    for sign in (1, -1):
        x = (sample.x + sign * PROBE_AMPLITUDE * (high - low) * noise).clamp(low, high)
        with fork_global_rng(0, sample.device):
            _, bpda = classifier.run_traced(sample.with_inputs(x))
        inputs.append(x)
        outputs.append(bpda.get_preprocessed().nan_to_num(0.0, 0.0, 0.0))
    return inputs[0] - inputs[1], outputs[0] - outputs[1]


def _crop_corner(x: Tensor) -> Tensor:
    x = as_images(x)
    height = min(x.shape[2], round(MAX_FITTED_POSITIONS**0.5))
    return x[:, :, :height, : MAX_FITTED_POSITIONS // height]


def _compute_shared_energy(responses: Tensor) -> float:
    first, second = responses.chunk(2)
    return float((first.roll(1, 0) * second).sum())
