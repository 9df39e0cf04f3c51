"""The built-in optimisers, and validation of custom ones."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.optim import SGD, AdamW, Optimizer

from casemate.errors import CasemateError, summarise_error
from casemate.runtime.device import has_fast_bf16

OptimiserFactory = Callable[[list[Parameter]], Optimizer]

# The peak learning rate and the weight decay of each, for training from scratch.
OPTIMISERS = {"muon": (0.06, 0.01), "adamw": (0.003, 0.01), "sgd": (0.05, 5e-4)}

# Muon leaves some parameters to AdamW, at this fraction of its learning rate.
ADAMW_RATE_FACTOR = 0.15
MUON_MOMENTUM = 0.9
# Jordan et al. 2024: an odd polynomial that sends singular values in (0, 1] close to 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# Three steps equalise all but the smallest singular values, and train as well as the usual five.
NEWTON_SCHULZ_STEPS = 3


class Muon(AdamW):
    """Orthogonalised momentum for `hidden` weights (Jordan et al. 2024), and AdamW for `others`.

    `torch.optim.Muon` accepts only matrices, and so no convolution weights.
    """

    def __init__(
        self, hidden: list[Parameter], others: list[Parameter], learning_rate: float, decay: float
    ) -> None:
        adamw_rate = learning_rate * ADAMW_RATE_FACTOR
        groups = [
            {"params": hidden, "hidden": True, "weight_decay": decay},
            {"params": others, "hidden": False, "weight_decay": 0.0, "lr": adamw_rate},
        ]
        super().__init__(groups, learning_rate, betas=(0.9, 0.99), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        group = self.param_groups[0]
        if weights := [weight for weight in group["params"] if weight.grad is not None]:
            self._step_hidden(weights, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _step_hidden(self, weights: list[Tensor], learning_rate: float, decay: float) -> None:
        """Update `weights` in a few kernels for each distinct shape."""
        by_shape = defaultdict[torch.Size, list[Tensor]](list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
            if not self.state[weight]:
                # AdamW looks for a step count in every state that it loads.
                self.state[weight].update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients: list[Any] = [weight.grad for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MUON_MOMENTUM)
        torch._foreach_mul_(weights, 1 - learning_rate * decay)
        for shape, members in by_shape.items():
            stacked = torch.stack([cast(Tensor, weight.grad).flatten(1) for weight in members])
            rate = learning_rate * max(1, stacked.shape[1] / stacked.shape[2]) ** 0.5
            for weight, update in zip(members, orthogonalise_matrices(stacked), strict=True):
                weight.sub_(update.reshape(shape), alpha=rate)
                weight.grad = None  # Otherwise AdamW would step it too.


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Return matrices with the singular vectors of `matrices`, and singular values near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
    x = x.mT if is_tall else x
    if has_fast_bf16(x.device):
        x = x.bfloat16()
        for _ in range(NEWTON_SCHULZ_STEPS):
            x = _evaluate_polynomial(x @ x.mT) @ x
    else:
        # float32 is precise enough to iterate on the Gram matrix alone, which is smaller.
        gram = x @ x.mT
        product = factor = _evaluate_polynomial(gram)
        for _ in range(NEWTON_SCHULZ_STEPS - 1):
            gram = factor @ gram @ factor
            factor = _evaluate_polynomial(gram)
            product = factor @ product
        x = product @ x
    return x.mT if is_tall else x


def _evaluate_polynomial(gram: Tensor) -> Tensor:
    """Return the matrix by which one Newton-Schulz step multiplies the factor of `gram`."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    result = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
    result.diagonal(dim1=1, dim2=2).add_(linear)
    return result


def list_trainable_parameters(networks: Sequence[nn.Module]) -> list[Parameter]:
    """Return the distinct parameters of `networks` that require gradients."""
    return [p for p in nn.ModuleList(networks).parameters() if p.requires_grad]


def list_hidden_weights(networks: Sequence[nn.Module]) -> list[Parameter]:
    """Return the trainable linear and convolution weights of `networks`, except output layers."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    hidden: set[Tensor] = set()
    for network in networks:
        layers = [layer for layer in network.modules() if isinstance(layer, kinds)]
        inner = (layer for layer in layers[:-1] if not _is_ensemble_head(layer, layers[-1]))
        hidden.update(p for layer in inner for p in layer.parameters(recurse=False))
    return [p for p in list_trainable_parameters(networks) if p in hidden and p.ndim > 1]


def _is_ensemble_head(layer: nn.Module, last: nn.Module) -> bool:
    """Return whether `layer` is another member's output layer, which has the shape of `last`."""
    if not (isinstance(layer, nn.Linear) and isinstance(last, nn.Linear)):
        return False
    return layer.weight.shape == last.weight.shape and last.in_features != last.out_features


def build_optimiser(
    spec: str | OptimiserFactory,
    networks: Sequence[nn.Module],
    learning_rate: float | None = None,
    weight_decay: float | None = None,
) -> Optimizer:
    """Build the optimiser `spec` for `networks`; `learning_rate` and `weight_decay` override it."""
    parameters = list_trainable_parameters(networks)
    if not parameters:
        raise CasemateError(
            "The model has no weights to train; call requires_grad_() on the layers to train."
        )
    if not isinstance(spec, str):
        overrides = {"lr": learning_rate, "weight_decay": weight_decay}
        return _build_custom_optimiser(spec, parameters, overrides)
    learning_rate = OPTIMISERS[spec][0] if learning_rate is None else learning_rate
    weight_decay = OPTIMISERS[spec][1] if weight_decay is None else weight_decay
    if spec == "muon":
        hidden = list_hidden_weights(networks)
        hidden_set = set(hidden)
        others = [p for p in parameters if p not in hidden_set]
        return Muon(hidden, others, learning_rate, weight_decay)
    kernel: dict[str, Any] = {"fused" if parameters[0].is_cuda else "foreach": True}
    if spec == "adamw":
        return AdamW(parameters, learning_rate, weight_decay=weight_decay, **kernel)
    return SGD(
        parameters, learning_rate, momentum=0.9, weight_decay=weight_decay, nesterov=True, **kernel
    )


def _build_custom_optimiser(
    factory: OptimiserFactory, parameters: list[Parameter], overrides: dict[str, float | None]
) -> Optimizer:
    remedy = "give a function such as lambda parameters: SGD(parameters, lr=0.1)."
    try:
        optimiser = factory(parameters)
    except (TypeError, ValueError) as error:
        cause = summarise_error(error)
        raise CasemateError(f"The optimiser cannot be built ({cause}); {remedy}") from error
    if not isinstance(optimiser, Optimizer) or not set(parameters).issuperset(
        p for group in optimiser.param_groups for p in group["params"]
    ):
        raise CasemateError(f"The optimiser must train the parameters passed to it; {remedy}")
    for group in optimiser.param_groups:
        group.update({name: value for name, value in overrides.items() if value is not None})
    return optimiser
