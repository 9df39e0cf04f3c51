"""LPIPS without learned weights (Laidlaw et al. 2021): a distance between hidden activations."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from casemate.data.batch import Batch
from casemate.errors import CasemateError, summarise_error
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import get_weight_dtype
from casemate.models.execution.state import freeze_module, hook_layers
from casemate.models.stages import list_stages
from casemate.runtime.device import is_out_of_memory

# Keeps the normalised features at zero where every channel is zero.
NORM_EPSILON = 1e-12

LayerFeatures = list[Tensor]


@dataclass(frozen=True, eq=False)
class Lpips:
    """A network's LPIPS features, always computed in evaluation mode and its own precision.

    Attributes:
        layers: The names of the layers to compare. By default, the last activation at each
            resolution of a convolution; failing that, the last hidden layer, or the output.
    """

    network: nn.Module
    run: Callable[[Batch], Any]
    layers: tuple[str, ...] = ()

    @classmethod
    def from_network(cls, network: nn.Module, layers: tuple[str, ...] = ()) -> Self:
        """Use the `layers` of `network`, which takes inputs in the threat's units."""
        return cls(network, partial(_run_network, network), layers)

    @classmethod
    def from_classifier(cls, classifier: Classifier, layers: tuple[str, ...] = ()) -> Self:
        if classifier.eot_samples > 1 or list_stages(classifier.deployed):
            raise CasemateError(
                "A random or purified model cannot measure a perceptual distance for itself; "
                "give a plain one, as in cm.Perceptual(0.5, network=classifier)."
            )
        return cls(classifier.deployed, classifier.score_with_gradient, layers)

    def extract_features(self, batch: Batch) -> LayerFeatures:
        """Return the features of `batch`: unit length at each position, weighted per layer."""
        capture = self._capture_named_layers if self.layers else self._capture_default_layers
        with freeze_module(self.network), torch.autocast(batch.device.type, enabled=False):
            activations = capture(batch)
        return [_normalise_features(layer.to(batch.x.dtype)) for layer in activations]

    def _capture_named_layers(self, batch: Batch) -> LayerFeatures:
        modules, outputs = dict(self.network.named_modules()), {}
        names = {modules[name]: name for name in self.layers if name in modules}

        def record_output(layer: nn.Module, _: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                outputs[names[layer]] = output.clone()  # The next layer may work in place.

        with hook_layers(names, record_output):
            self.run(batch)
        if missing := [name for name in self.layers if name not in outputs]:
            raise CasemateError(
                f"The network has no layer {missing[0]!r} that gives a tensor; "
                "see its named_modules()."
            )
        # For image inputs, a 3-D output holds a transformer's tokens, with channels last.
        return [y.mT if y.ndim == 3 != batch.x.ndim else y for y in outputs.values()]

    def _capture_default_layers(self, batch: Batch) -> LayerFeatures:
        last: dict[torch.Size, Tensor] = {}
        convolved: dict[torch.Size, torch.Size] = {}

        def record_output(layer: nn.Module, _: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim > 1 and len(output) == len(batch):
                last[output.shape] = output
                if isinstance(layer, _ConvNd) and output.shape[2:].numel() > 1:
                    convolved[output.shape[2:]] = output.shape

        with hook_layers(self.network.modules(), record_output):
            output = self.run(batch)
        if convolved:
            return [last[shape] for shape in convolved.values()]
        if not isinstance(output, Tensor):
            raise CasemateError("The network has no layers to compare by default; name `layers`.")
        ends = (output.shape, batch.x.flatten(1).shape)
        hidden = [y for shape, y in last.items() if len(shape) == 2 and shape not in ends]
        return hidden[-1:] or [output]


def compute_lpips_distance(first: LayerFeatures, second: LayerFeatures) -> Tensor:
    """Compute the distance of `first` and `second` per example; the gradient is 0 if equal."""
    layers = [(a - b).flatten(1).norm(dim=1) for a, b in zip(first, second, strict=True)]
    return torch.stack(layers).norm(dim=0)


def _normalise_features(features: Tensor) -> Tensor:
    squares = features.square().sum(1, keepdim=True) + NORM_EPSILON
    return features * (squares * math.prod(features.shape[2:])).rsqrt()


def _run_network(network: nn.Module, batch: Batch) -> Any:
    try:
        return network(batch.x.to(get_weight_dtype(network) or batch.x.dtype, copy=True))
    except Exception as error:  # User code may raise any exception.
        if is_out_of_memory(error):
            raise
        raise CasemateError(
            f"The perceptual network fails on inputs of shape {tuple(batch.x.shape[1:])} "
            f"({summarise_error(error)}); give one that takes them as they are."
        ) from error
