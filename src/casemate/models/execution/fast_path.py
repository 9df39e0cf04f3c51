"""Choosing the fast path: try each optimisation against full precision on the user's model."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import get_weight_dtype
from casemate.models.execution.state import restore_buffers_on_exit
from casemate.runtime.device import FastPath, copy_to_host, has_fast_bf16
from casemate.runtime.randomness import fork_global_rng
from casemate.runtime.rows import flatten_examples

# bf16 moves a healthy model's logits by about 1% of their spread and barely turns its gradient.
MAX_LOGIT_DRIFT = 0.1
MIN_GRADIENT_COSINE = 0.9
MAX_SIGN_FLIP_FRACTION = 0.03
MAX_MEAN_MEDIAN_RATIO = 10
# A text model with fewer weights in its linear layers spends its time elsewhere.
MIN_TEXT_WEIGHT_COUNT = 10**6
AVX2_FLOATS = 8

LogitsAndGradient = tuple[Tensor, Tensor]


def apply_fast_path(classifier: Classifier, fast_path: FastPath) -> Classifier:
    """Return `classifier` with `fast_path`, changing its weights' memory format in place."""
    layout = torch.channels_last if fast_path.channels_last else torch.contiguous_format
    if fast_path.channels_last != classifier.fast_path.channels_last:
        for parameter in classifier.module.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=layout)
    return classifier.replace(fast_path=fast_path)


def reset_memory_format(module: nn.Module) -> None:
    """Make the weights of `module` contiguous and drop their gradients, as after loading."""
    for parameter in module.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        parameter.grad = None


def select_fast_path(
    classifier: Classifier,
    sample: Batch,
    *,
    bf16: bool = True,
    channels_last: bool = True,
    keep_signs: bool = False,
    reference: LogitsAndGradient | None = None,
) -> Classifier:
    """Return `classifier` with each optimisation that is fast on its device and safe on `sample`.

    The choice depends on the hardware and not on timings, so that a seed fixes the result.
    `keep_signs` also requires correct signs of tiny gradients, for attacks with no exact steps.
    `reference` is the result of `compute_logits_and_gradient`, if the caller has it.
    """
    is_float32 = get_weight_dtype(classifier.module) == torch.float32
    bf16 = bf16 and is_float32 and has_fast_bf16(classifier.device)
    if not isinstance(sample.inputs, Tensor):
        return _try_bf16_on_text(classifier, sample) if bf16 else classifier
    channels_last = channels_last and sample.x.ndim == 4 and _supports_channels_last(classifier)
    names = ("channels_last",) * channels_last + ("bf16",) * bf16
    if not names:
        return classifier
    original = classifier.fast_path
    with classifier.freeze_module(), restore_buffers_on_exit(classifier.module):
        reference = reference or compute_logits_and_gradient(classifier, sample)
        if reference is None:
            return classifier
        # Most models tolerate every option, so try them together first.
        for options in dict.fromkeys([names, *zip(names)]):
            fast_path = replace(original, **dict.fromkeys(options, True))
            classifier = apply_fast_path(classifier, fast_path)
            if _matches_reference(reference, classifier, sample, keep_signs):
                return classifier
        return apply_fast_path(classifier, original)


def _supports_channels_last(classifier: Classifier) -> bool:
    """Rule out strided 1 × 1 convolutions of few channels, whose AVX2 kernel overruns memory."""
    if classifier.device.type != "cpu":
        return classifier.device.type != "mps"
    return not any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels < AVX2_FLOATS
        for layer in classifier.module.modules()
        if isinstance(layer, nn.Conv2d)
    )


def _try_bf16_on_text(classifier: Classifier, sample: Batch) -> Classifier:
    """Enable bf16 if the logits barely change. Text has no gradient to compare."""
    linear = [layer for layer in classifier.module.modules() if isinstance(layer, nn.Linear)]
    if sum(layer.weight.numel() for layer in linear) < MIN_TEXT_WEIGHT_COUNT:
        return classifier
    reduced = classifier.replace(fast_path=replace(classifier.fast_path, bf16=True))
    drift = torch.inf
    with classifier.freeze_module(), restore_buffers_on_exit(classifier.module), torch.no_grad():
        exact = classifier.logits(sample)
        with suppress(Exception):  # User code may raise any exception.
            drift = float((reduced.logits(sample) - exact).std(-1).mean())
    return reduced if drift <= MAX_LOGIT_DRIFT * exact.std(-1).mean() else classifier


def compute_logits_and_gradient(classifier: Classifier, sample: Batch) -> LogitsAndGradient | None:
    """Return the logits of `sample` and the gradient of their variance; None on any failure."""
    x = sample.x.detach().requires_grad_()
    try:
        with fork_global_rng(0, classifier.device):
            logits = classifier.logits(sample.with_inputs(x))
            return logits.detach(), compute_variance_gradient(logits, x)
    except Exception:  # User code may raise anything: from .view(), .numpy() or its own checks.
        return None


def compute_variance_gradient(logits: Tensor, x: Tensor) -> Tensor:
    """Differentiate the variance of each row of `logits` by `x`; zero if there is no graph."""
    if not logits.requires_grad:
        return torch.zeros_like(x)
    variance = logits.nan_to_num(0.0, 0.0, 0.0).var(-1).sum()
    (gradient,) = torch.autograd.grad(variance, x, materialize_grads=True)
    return gradient.nan_to_num(0.0)


def _matches_reference(
    reference: LogitsAndGradient, classifier: Classifier, sample: Batch, keep_signs: bool
) -> bool:
    if (result := compute_logits_and_gradient(classifier, sample)) is None:
        return False
    logits, gradient, expected_logits, expected_gradient = copy_to_host(*result, *reference)
    drift = (logits - expected_logits).std(-1).mean()
    expected, actual = flatten_examples(expected_gradient), flatten_examples(gradient)
    cosine = torch.cosine_similarity(actual, expected, eps=1e-30)
    is_rotated = (cosine < MIN_GRADIENT_COSINE) & expected.any(1)
    return bool(
        drift <= MAX_LOGIT_DRIFT * expected_logits.std(-1).mean()
        and is_rotated.float().mean() <= 0.25
        and not (keep_signs and _has_sign_flips(expected, actual))
    )


def _has_sign_flips(exact: Tensor, rounded: Tensor) -> bool:
    """Return whether mostly tiny gradients flip signs, which an L∞ step follows in full."""
    flipped = (exact.sign() * rounded.sign() < 0).float().mean()
    skew = exact.abs().mean(1) / exact.abs().median(1).values
    return bool(flipped > MAX_SIGN_FLIP_FRACTION and skew.nanmedian() > MAX_MEAN_MEDIAN_RATIO)
