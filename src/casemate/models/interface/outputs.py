"""Finding logits in whatever a model returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from casemate.errors import CasemateError
from casemate.models.execution.modules import get_operation_name

Selector = int | str | Callable[[Any], Tensor]
"""Where the scores are in a model's output: a position, a key or attribute, or a function."""

_OUTPUT_ACTIVATIONS = frozenset({"softmax", "log_softmax", "sigmoid", "exp", "special_expit"})


def compute_log_mean_probabilities(logits: Tensor) -> Tensor:
    """Average the softmax of `logits` (examples, members, classes) over members, in log space."""
    return logits.log_softmax(2).logsumexp(1) - math.log(logits.shape[1])


def extract_scores(output: Any, row_count: int, select: Selector | None) -> Tensor:
    """Return the scores in a model's `output` for `row_count` inputs, located by `select`."""
    if select is not None:
        output = _apply_selector(output, select)
    elif isinstance(output, Mapping) and "logits" in output:
        output = output["logits"]
    elif hasattr(output, "logits"):
        output = output.logits
    elif isinstance(output, Mapping | tuple | list):
        output = _find_score_tensor(output)
    if isinstance(output, np.ndarray):
        output = torch.as_tensor(output)
    if not isinstance(output, Tensor) or not output.is_floating_point():
        actual = output.dtype if isinstance(output, Tensor) else type(output).__name__
        raise CasemateError(
            f"The model must return float scores, one for each class, got {actual}."
        )
    if row_count == 1 and output.ndim <= 1:
        # A final squeeze() drops the batch dimension of a lone example.
        return output.reshape(1, -1)
    # A convolutional head leaves trailing dimensions of size 1.
    return output.flatten(1) if output.ndim > 2 and output.shape[2:].numel() == 1 else output


def _apply_selector(output: Any, select: Selector) -> Any:
    if callable(select):
        return select(output)
    if _is_score_array(output):
        return output  # Some models add other outputs only in evaluation mode.
    try:
        by_name = isinstance(select, str) and not isinstance(output, Mapping)
        return getattr(output, str(select)) if by_name else output[select]
    except (LookupError, AttributeError, TypeError) as error:
        raise CasemateError(
            f"The model's output has no part {select!r}; set `select` to the part with the scores."
        ) from error


def _is_score_array(output: Any) -> bool:
    return isinstance(output, Tensor | np.ndarray) and output.ndim <= 2


def _find_score_tensor(output: Mapping[Any, Any] | Sequence[Any]) -> Any:
    items = output.items() if isinstance(output, Mapping) else enumerate(output)
    keys = [k for k, v in items if isinstance(v, Tensor) and v.is_floating_point() and v.ndim]
    if len(keys) > 1:
        keys = [key for key in keys if output[key].ndim <= 2] or keys
    if len(keys) != 1:
        raise CasemateError(
            f"The model's output has {len(keys)} parts that could be its scores {keys}; "
            "set `select` to the right key or position."
        )
    return output[keys[0]]


class _PreActivationCapture(TorchFunctionMode):
    """Records the input of the last softmax or sigmoid, which has not saturated yet."""

    pre_activation: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if get_operation_name(func) in _OUTPUT_ACTIVATIONS and args:
            self.pre_activation = args[0]
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class OutputAdapter:
    """Converts one model's output to logits.

    `squashed` outputs come from a softmax or sigmoid whose input can be captured. For
    `probabilities` it cannot, so the logarithm is used.
    """

    kind: Literal["logits", "squashed", "probabilities"] = "logits"
    select: Selector | None = None

    @classmethod
    def from_calls(
        cls, calls: Sequence[Callable[[], Any]], row_count: int, select: Selector | None
    ) -> Self:
        """Detect the format from `calls` of the model: first on real inputs, then extreme ones."""
        with _PreActivationCapture() as capture:
            output = calls[0]()
            scores = _promote_to_float32(extract_scores(output, row_count, select))
        if isinstance(select, int | str) and _is_score_array(output):
            raise CasemateError("The model returns its scores alone; leave out `select`.")
        if scores.ndim > 3:  # A generator's images, whose last sigmoid is no probability.
            return cls("logits", select)
        if _is_pre_activation(capture.pre_activation, scores):
            return cls("squashed", select)
        if _is_single_column(scores):
            extremes = (extract_scores(call(), row_count, select) for call in calls[1:])
            values = torch.cat([scores, *map(_promote_to_float32, extremes)])
            is_bounded = not bool(((values < 0) | (values > 1)).any())
        else:
            is_bounded = bool((scores >= 0).all() & ((scores.sum(-1) - 1).abs() < 1e-2).all())
        return cls("probabilities" if is_bounded else "logits", select)

    def compute_logits(self, call: Callable[[], Any], row_count: int) -> Tensor:
        """Return the unsaturated logits of `call`, in at least float32."""
        return self.to_logits(self.capture_scores(call, row_count))

    def capture_scores(self, call: Callable[[], Any], row_count: int) -> Tensor:
        """Return the scores of `call`, from before the softmax or sigmoid if `squashed`."""
        if self.kind != "squashed":
            return extract_scores(call(), row_count, self.select)
        with _PreActivationCapture() as capture:
            scores = extract_scores(call(), row_count, self.select)
        # Some models apply the activation only in evaluation mode.
        if capture.pre_activation is not None and capture.pre_activation.numel() == scores.numel():
            return capture.pre_activation.reshape(scores.shape)
        return scores

    def to_logits(self, captured: Tensor) -> Tensor:
        """Convert `captured`, a result of `capture_scores`, to logits."""
        scores = _promote_to_float32(captured)
        if self.kind != "probabilities":
            return _expand_binary_logits(scores)
        return _expand_binary_probabilities(scores).clamp_min(torch.finfo(scores.dtype).tiny).log()

    def to_scores(self, output: Any, row_count: int) -> Tensor:
        """Return the unchanged scores in `output`, with a column for each class."""
        scores = _promote_to_float32(extract_scores(output, row_count, self.select))
        expand = _expand_binary_logits if self.kind == "logits" else _expand_binary_probabilities
        return expand(scores)


def _is_pre_activation(candidate: Tensor | None, scores: Tensor) -> bool:
    if candidate is None or candidate.numel() != scores.numel():
        return False
    candidate = _promote_to_float32(candidate).reshape(scores.shape)
    pairs = [(candidate.sigmoid(), scores)]
    if not _is_single_column(scores):
        pairs += [(candidate.softmax(-1), scores), (candidate.softmax(-1), scores.exp())]
    return any(torch.allclose(a, b, rtol=2e-2, atol=1e-4) for a, b in pairs)


def _promote_to_float32(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def _is_single_column(scores: Tensor) -> bool:
    return scores.ndim <= 1 or scores.shape[1:] == (1,)


def _expand_binary_logits(logits: Tensor) -> Tensor:
    if not _is_single_column(logits):
        return logits
    return torch.nn.functional.pad(logits.reshape(-1, 1), (1, 0))


def _expand_binary_probabilities(scores: Tensor) -> Tensor:
    if not _is_single_column(scores):
        return scores
    return torch.stack([1 - scores.reshape(-1), scores.reshape(-1)], dim=1)
