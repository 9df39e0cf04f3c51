"""Folding batch norm into the convolution before it, which halves a ResNet's memory traffic."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.execution.state import hook_layers

# Not their subclasses, which may standardise weights or add an activation.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def fold_batch_norms(classifier: Classifier, sample: Batch) -> Tensor:
    """Fold `classifier.module` in place, and return its logits on `sample` from before.

    Check the result against them, as a convolution may have other readers.
    """
    pairs, logits = _find_conv_norm_pairs(classifier, sample)
    for conv, name in pairs.items():
        norm: Any = classifier.module.get_submodule(name)
        statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
        classifier.module.set_submodule(name, nn.Identity())
    return logits


def can_fold(module: nn.Module) -> bool:
    """Return whether `module` has a batch norm that may be folded."""
    return any(type(layer) in _NORMS for layer in module.modules())


def _find_conv_norm_pairs(classifier: Classifier, sample: Batch) -> tuple[dict[Any, str], Tensor]:
    """Map each convolution that feeds a batch norm to that norm's name. Return the logits too."""
    names = {layer: name for name, layer in classifier.module.named_modules()}
    pairs: dict[Any, str] = {}
    last: tuple[Any, Any] = (None, None)

    def record_layer(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last
        if type(layer) in _CONVOLUTIONS:
            last = layer, output
        elif inputs and inputs[0] is last[1] and layer.running_mean is not None:
            pairs[last[0]] = names[layer]

    layers = [layer for layer in names if type(layer) in (*_CONVOLUTIONS, *_NORMS)]
    with hook_layers(layers, record_layer), torch.no_grad():
        return pairs, classifier.logits(sample)
