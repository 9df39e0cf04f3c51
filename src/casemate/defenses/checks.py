"""Option constraints and input checks that purifiers and detectors share."""

from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor

from casemate.errors import CasemateError, describe_bounds
from casemate.models.stages import Stage
from casemate.registry import get_registered_id

MAX_REPEATS = 10_000
RepeatCount = Annotated[int, Interval(ge=1, le=MAX_REPEATS)]


def convert_to_tensor(name: str, inputs: Any) -> Tensor:
    """Convert `inputs` to a tensor, or raise an error that names the parameter `name`."""
    try:
        return torch.as_tensor(inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CasemateError(f"{name} must be a tensor or an array, got {inputs!r:.60}.") from error


def require_instance(name: str, value: object, types: Any, expected: str) -> None:
    """Raise unless `value` of the option `name` is one of `types`, described as `expected`."""
    if not isinstance(value, types):
        raise CasemateError(f"{name} must be {expected}, got {value!r:.60}.")


def require_floats(stage: Stage, x: Tensor) -> None:
    """Raise unless `x`, an input to `stage`, has a floating-point dtype."""
    if not x.is_floating_point():
        name, bounds = get_registered_id(stage), describe_bounds(*stage.bounds)
        raise CasemateError(f"{name} got {x.dtype}; give floats {bounds}.")


def require_fitted(stage: Stage, is_fitted: bool) -> None:
    """Raise an error that names `stage` unless `is_fitted`."""
    if not is_fitted:
        name = get_registered_id(stage)
        raise CasemateError(f"{name} must learn from data first; call the pipeline's `fit`.")


def require_fitted_shape(stage: Stage, values: Tensor, shape: tuple[int, ...] | None) -> None:
    """Raise unless `stage` is fitted, and each row of `values` has the fitted `shape`."""
    require_fitted(stage, shape is not None and 0 not in shape)
    if shape is not None and values.shape[1:] != shape:
        raise CasemateError(
            f"{get_registered_id(stage)} was fitted to values of shape {tuple(shape)}, got "
            f"{tuple(values.shape[1:])}; give inputs like the training data, or fit a new stage."
        )
