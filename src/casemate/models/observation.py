"""A detector's inputs: the logits and activations of a batch, from one shared forward pass."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from casemate.errors import CasemateError
from casemate.models.execution.state import hook_layers

LogitsFunction = Callable[[Tensor, Tensor | None], Tensor]


class Observation:
    """The model's response to `x`: computed on first use, differentiable, in the dtype of `x`.

    Args:
        x: The inputs before any purifier.
        lengths: The unpadded length of each sequence, or None.
        compute_logits: Runs the purifiers and the classifier on inputs and lengths.
        classifier: The user's module.
        transform_activation: Applied to the input of each layer as it runs.
    """

    def __init__(
        self,
        x: Tensor,
        lengths: Tensor | None,
        compute_logits: LogitsFunction,
        classifier: nn.Module,
        transform_activation: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self.x, self.lengths, self.classifier = x, lengths, classifier
        self._compute_logits, self._transform_activation = compute_logits, transform_activation
        # Detector scores are computed in full precision, but the model may run in bf16.
        self._uses_autocast = torch.is_autocast_enabled(x.device.type)

    @property
    def logits(self) -> Tensor:
        return self._forward_result[0]

    @property
    def features(self) -> Tensor:
        """The input of the classifier's last layer, flattened."""
        return self._filter_activations(self._forward_result[1])[-1].flatten(1).to(self.x.dtype)

    @cached_property
    def layers(self) -> list[Tensor]:
        """The input of each convolutional and linear layer after the first, in order."""
        hidden = self._filter_activations(self._forward_result[1])
        return [layer.to(self.x.dtype) for layer in hidden[1:] or hidden]

    def of(self, x: Tensor, lengths: Tensor | None = None) -> "Observation":
        """Observe other inputs with the same model.

        Args:
            x: The new inputs.
            lengths: Their lengths. By default, those of `self`, each repeated for consecutive rows.
        """
        lengths = repeat_lengths(self.lengths, len(x)) if lengths is None else lengths
        other = Observation(x, lengths, self._compute_logits, self.classifier)
        other._uses_autocast = self._uses_autocast
        return other

    @cached_property
    def _forward_result(self) -> tuple[Tensor, list[Tensor]]:
        # Inputs, unlike outputs, survive in-place activations and the folding of batch norm.
        activations: dict[int, Tensor] = {}

        def record_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            activations[id(inputs[0])] = self._transform_activation(inputs[0])

        layers = [m for m in self.classifier.modules() if isinstance(m, _ConvNd | nn.Linear)]
        autocast = torch.autocast(self.x.device.type, torch.bfloat16, self._uses_autocast, False)
        with hook_layers(layers, record_input, before=True), autocast:
            logits = self._compute_logits(self.x, self.lengths)
        return logits.to(self.x.dtype), list(activations.values())

    def _filter_activations(self, activations: list[Tensor]) -> list[Tensor]:
        if not activations or len(activations[-1]) != len(self.x):
            raise CasemateError(
                "This detector reads hidden layers, so it needs a classifier made of convolutional "
                "or linear layers, with no voting stage before it; choose another detector."
            )
        return [layer for layer in activations if len(layer) == len(self.x)]


def repeat_lengths(lengths: Tensor | None, row_count: int) -> Tensor | None:
    """Repeat `lengths` for `row_count` rows, where each example has several consecutive rows."""
    if lengths is None or len(lengths) == row_count:
        return lengths
    return lengths.repeat_interleave(row_count // len(lengths))
