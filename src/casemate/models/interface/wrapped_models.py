"""The `ModelIO` of any module, including one that calls a loaded model from the user's own code.

A wrapper may standardise the inputs itself or pass them on, and only a call shows which.
"""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from casemate.data.audio.reading import AudioSchema
from casemate.data.batch import Batch
from casemate.data.standardisation import Standardisation
from casemate.data.tabular import TableSchema
from casemate.errors import CasemateError
from casemate.models.execution.modules import get_weight_device, get_weight_dtype, takes_lengths
from casemate.models.execution.state import freeze_module, restore_buffers_on_exit
from casemate.models.interface.outputs import Selector
from casemate.models.model_io import (
    DATA_FORMAT_FIELDS,
    ModelIO,
    format_standardisation,
    get_model_io,
    is_same_standardisation,
    unwrap_module,
)
from casemate.runtime.device import use_exact_arithmetic
from casemate.runtime.randomness import fork_global_rng

STANDARDISATION_TOLERANCE = 0.25


@dataclass
class _WrapperTrace:
    """What one call of a wrapper did.

    Attributes:
        calls: The `ModelIO` and the input of each outermost loaded model that was called.
        has_other_network: Whether layers outside those models received the wrapper's own input.
    """

    calls: list[tuple[ModelIO, Tensor]] = field(default_factory=list)
    has_other_network: bool = False
    returns_tensor: bool = True


def find_model_io(module: nn.Module) -> ModelIO | None:
    """Return the `ModelIO` of `module`, or else the data format that its inner models share."""
    return get_model_io(module) or _merge_data_formats(_list_inner_model_ios(module))


def resolve_model_io(
    module: nn.Module,
    sample: Batch,
    standardisation: Standardisation | None = None,
    select: Selector | None = None,
) -> ModelIO:
    """Combine what `module` carries or does on `sample` with `standardisation` and `select`."""
    if (attached := get_model_io(module)) is not None:
        return attached.merge_options(standardisation, select)
    trace = _trace_call(module, sample) if isinstance(sample.inputs, Tensor) else _WrapperTrace()
    inner = [model_io for model_io, _ in trace.calls] or _list_inner_model_ios(module)
    if not inner:
        return ModelIO(standardisation, select=select)
    if select is None and not trace.returns_tensor:
        select = inner[0].select
    result = replace(_merge_data_formats(inner) or ModelIO(), select=select)
    if trace.calls and all(_is_unchanged(sample.x, inputs) for _, inputs in trace.calls):
        result = replace(result, pixel_range=inner[0].pixel_range)
    if not any(model_io.standardisation for model_io in inner) and standardisation is None:
        return result
    standardisation, is_included = _infer_standardisation(trace, sample.x, inner, standardisation)
    return replace(result, standardisation=standardisation, includes_standardisation=is_included)


def _infer_standardisation(
    trace: _WrapperTrace, x: Tensor, inner: list[ModelIO], declared: Standardisation | None
) -> tuple[Standardisation | None, bool]:
    """Return the wrapper's standardisation, and whether the wrapper applies it itself."""
    expected = next((io.standardisation for io in inner if io.standardisation), None)
    is_unchanged = bool(trace.calls) and all(_is_unchanged(x, inputs) for _, inputs in trace.calls)
    errors = [_measure_standardisation_error(io, x, inputs) for io, inputs in trace.calls]
    if expected is None and not is_unchanged:
        return declared, False
    if errors and max(errors) <= STANDARDISATION_TOLERANCE:
        ModelIO(expected).merge_options(declared, None)
        return expected, True
    if declared and is_same_standardisation(declared, None) and not is_unchanged:
        return None, False
    if all(is_same_standardisation(io.external_standardisation, expected) for io in inner):
        ModelIO(expected).merge_options(declared, None)
        if is_unchanged and not trace.has_other_network:
            return expected, False
        if declared and min(errors, default=1) >= 1 - STANDARDISATION_TOLERANCE:
            return expected, False
    raise CasemateError(
        f"The model wraps a loaded model that was trained with {format_standardisation(expected)}, "
        "and its inputs do not arrive standardised in that way. Give those mean and std to apply "
        "them before the wrapper, or mean=0 and std=1 to apply none; or wrap "
        "cm.Pipeline(loaded_model), which standardises its own inputs."
    )


def _is_unchanged(x: Tensor, inputs: Tensor) -> bool:
    """Return whether `inputs` hold the values of `x`, in any shape."""
    return x.numel() == inputs.numel() and torch.equal(x.to(inputs).flatten(), inputs.flatten())


def _measure_standardisation_error(model_io: ModelIO, x: Tensor, inputs: Tensor) -> float:
    """Return 0 if `inputs` have the mean and std of the standardised `x`, and 1 for those of `x`.

    Unlike the values themselves, these change little under resizing, cropping or filtering.
    """
    if model_io.prepare is None:
        return 0.0
    try:
        prepared = model_io.prepare(x)
    except CasemateError:  # The wrapper changes the number of channels.
        prepared = model_io.prepare(x[:, :1].expand(-1, inputs.shape[1], *x.shape[2:]))
    raw, expected, actual = (
        torch.stack(torch.std_mean(values.float())).cpu() for values in (x, prepared, inputs)
    )
    return float((actual - expected).norm() / (raw - expected).norm().clamp_min(1e-4))


def _trace_call(module: nn.Module, sample: Batch) -> _WrapperTrace:
    """Trace with global hooks, which also see non-submodules, as in `lambda x: run.model(x)`."""
    module, trace, depth = unwrap_module(module), _WrapperTrace(), 0
    sample = sample.to(get_weight_device(module) or sample.device)
    x = sample.x.to(get_weight_dtype(module) or sample.x.dtype)

    def enter_module(submodule: nn.Module, arguments: tuple[Any, ...]) -> None:
        nonlocal depth
        model_io = get_model_io(submodule)
        if depth == 0 and arguments and isinstance(inputs := arguments[0], Tensor):
            if model_io is not None:
                trace.calls.append((model_io, inputs.clone()))
            elif next(submodule.parameters(recurse=False), None) is not None:
                trace.has_other_network |= _is_unchanged(x, inputs)
        depth += model_io is not None

    def exit_module(submodule: nn.Module, *_: Any) -> None:
        nonlocal depth
        depth -= get_model_io(submodule) is not None

    # A model that fails here fails again in `Classifier`, which explains the error.
    with (
        suppress(Exception),
        freeze_module(module),
        restore_buffers_on_exit(module),
        fork_global_rng(0, x.device),
        use_exact_arithmetic(),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        register_module_forward_pre_hook(enter_module),
        register_module_forward_hook(exit_module),
    ):
        has_lengths = sample.lengths is not None and takes_lengths(module)
        output = module(x.clone(), *[sample.lengths] * has_lengths)
        trace.returns_tensor = isinstance(output, Tensor)
    return trace


def _list_inner_model_ios(module: nn.Module) -> list[ModelIO]:
    """List the `ModelIO` of each outermost submodule that has one."""
    if (model_io := get_model_io(module)) is not None:
        return [model_io]
    return [value for child in module.children() for value in _list_inner_model_ios(child)]


def _is_same_layout(first: object, second: object) -> bool:
    """Compare two format fields, ignoring the ranges and padded lengths that vary by file."""
    if isinstance(first, TableSchema) and isinstance(second, TableSchema):
        return (first.names, first.categories) == (second.names, second.categories)
    if isinstance(first, AudioSchema) and isinstance(second, AudioSchema):
        return first.rate == second.rate
    return first == second


def _merge_data_formats(model_ios: list[ModelIO]) -> ModelIO | None:
    """Keep each field of the data format on which all `model_ios` that set it agree."""
    shared: dict[str, Any] = {}
    for name in (*DATA_FORMAT_FIELDS, "array_columns"):
        values = [value for model_io in model_ios if (value := getattr(model_io, name)) is not None]
        if values and all(_is_same_layout(value, values[0]) for value in values):
            shared[name] = values[0]
    return ModelIO(**shared) if model_ios else None
