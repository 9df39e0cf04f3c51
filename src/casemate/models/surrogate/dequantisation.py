"""A floating-point copy of an int8 model, whose own kernels have no gradient."""

import copy

from torch import nn
from torch.ao.nn import quantized

_FLOAT_CONVOLUTIONS = {
    quantized.Conv1d: nn.Conv1d,
    quantized.Conv2d: nn.Conv2d,
    quantized.Conv3d: nn.Conv3d,
}
_CONVOLUTION_OPTIONS = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)
_FLOAT_OPERATIONS = {
    quantized.Quantize: nn.Identity,
    quantized.DeQuantize: nn.Identity,
    quantized.QFunctional: quantized.FloatFunctional,
    quantized.ReLU6: nn.ReLU6,
    quantized.Hardswish: nn.Hardswish,
}


def is_quantised(model: nn.Module) -> bool:
    """Return whether `model` has an int8 linear or convolutional layer."""
    types = (quantized.Linear, *_FLOAT_CONVOLUTIONS)
    return any(isinstance(layer, types) for layer in model.modules())


def build_dequantised(model: nn.Module) -> nn.Module:
    """Return a float copy of `model`, with the same rounded weights and exact activations."""
    layers = {id(old): new for old in model.modules() if (new := _convert_layer(old))}
    # The memo makes deepcopy put each float layer where the quantised one was.
    return copy.deepcopy(model, layers).eval().requires_grad_(False)


def _convert_layer(layer: nn.Module) -> nn.Module | None:
    if type(layer) in _FLOAT_OPERATIONS:
        return _FLOAT_OPERATIONS[type(layer)]()
    converted: nn.Module
    if isinstance(layer, quantized.Linear):
        converted = nn.Linear(layer.in_features, layer.out_features, device="meta")
    elif types := [new for old, new in _FLOAT_CONVOLUTIONS.items() if isinstance(layer, old)]:
        options = {name: getattr(layer, name) for name in _CONVOLUTION_OPTIONS}
        converted = types[0](**options, device="meta")
    else:
        return None
    weight, bias = layer._weight_bias()  # type: ignore[operator]
    converted.weight = nn.Parameter(weight.dequantize())
    converted.register_parameter("bias", None if bias is None else nn.Parameter(bias.clone()))
    is_fused = type(layer).__name__.startswith(("LinearReLU", "ConvReLU"))
    return nn.Sequential(converted, nn.ReLU()) if is_fused else converted
