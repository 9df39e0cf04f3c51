"""Rewrites of a ReLU network that preserve its decisions, and their seeded compositions.

A rewritten model is deterministic, runs under `torch.no_grad()` in eval mode, and has the argmax
of the bare model on inputs in [0, 1], up to float32 rounding of a near-tie. Its gradient may be
wrong, NaN or unavailable.
"""

import copy
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

MAX_REWRITE_COUNT = 4

type TensorFunction = Callable[[Tensor], Tensor]
type Family = Literal["relu", "identity", "backward", "logits"]
# "activation" replaces every nn.ReLU. "preactivation" and "hidden" are the input and the output
# of one nn.ReLU. "network" wraps the forward call.
type Position = Literal["input", "preactivation", "activation", "hidden", "network", "logits"]

NONNEGATIVE_POSITIONS: tuple[Position, ...] = ("input", "hidden")
FEATURE_POSITIONS: tuple[Position, ...] = ("input", "preactivation", "hidden")
TENSOR_POSITIONS: tuple[Position, ...] = (*FEATURE_POSITIONS, "logits")
RELU_POSITIONS: tuple[Position, ...] = ("preactivation", "activation", "hidden")


class RewriteStage(IntEnum):
    """The order of application. A composition has at most one rewrite of each stage but GENERAL."""

    # A second ReLU spelling would overwrite the first.
    ACTIVATION = 0
    # Has an absolute rounding error, so it would create ties in scores that were scaled down.
    RAW_LOGITS = 1
    GENERAL = 2
    # Returns -inf, which a subsequent map could turn into NaN.
    NONFINITE_OUTPUT = 3


@dataclass(frozen=True)
class Rewrite:
    """`function` maps a tensor, or `(network, x)` at the position "network", to a tensor.

    It may also be an nn.Module class, which is instantiated for each use.
    """

    name: str
    family: Family
    positions: tuple[Position, ...]
    stage: RewriteStage
    function: Callable


REWRITES: dict[str, Rewrite] = {}


def register_rewrite(
    family: Family, *positions: Position, stage: RewriteStage = RewriteStage.GENERAL
):
    """A decorator that adds a function or an nn.Module class to `REWRITES` under its own name."""

    def add_rewrite(function):
        name = function.__name__
        REWRITES[name] = Rewrite(name, family, positions, stage, function)
        return function

    return add_rewrite


register_relu = register_rewrite("relu", "activation", stage=RewriteStage.ACTIVATION)
register_identity = partial(register_rewrite, "identity")
register_backward = register_rewrite("backward", *TENSOR_POSITIONS)
register_logit_map = partial(register_rewrite, "logits", "logits")


# (a) Spellings of ReLU. In-place forms modify a clone, because the network may reuse `x`.


@register_relu
def clamp_at_zero(x):
    return x.clamp(min=0)


@register_relu
def take_maximum_with_zero(x):
    return torch.maximum(x, torch.zeros_like(x))


@register_relu
def reduce_stack_with_zero(x):
    return torch.stack([torch.zeros_like(x), x]).max(0).values


@register_relu
def select_with_where(x):
    return torch.where(x > 0, x, 0.0)


@register_relu
def multiply_by_mask(x):
    return x * (x > 0).to(x.dtype)


@register_relu
def multiply_by_sign_step(x):
    return x * (x.sign() + 1) / 2


@register_relu
def fill_negative_mask(x):
    return x.masked_fill(x < 0, 0)


@register_relu
def assign_by_boolean_index(x):
    x = x.clone()
    x[x < 0] = 0
    return x


@register_relu
def average_with_abs(x):
    return 0.5 * (x + x.abs())


@register_relu
def subtract_negative_part(x):
    return x - x.clamp(max=0)


@register_relu
def apply_threshold(x):
    return F.threshold(x, 0.0, 0.0)


@register_relu
def apply_zero_slope_leaky_relu(x):
    return F.leaky_relu(x, 0.0)


@register_relu
def apply_unbounded_hardtanh(x):
    return F.hardtanh(x, 0.0, torch.inf)


@register_relu
def apply_relu_in_place(x):
    return x.clone().relu_()


@register_relu
def clamp_in_place(x):
    return x.clone().clamp_(min=0)


class _ReLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient.masked_fill(x < 0, 0)


@register_relu
def apply_relu_function(x):
    return _ReLUFunction.apply(x)


# (b) Identities on valid inputs or on hidden tensors.


@register_identity("input")
def clamp_to_unit_interval(x):
    return x.clamp(0, 1)


@register_identity("input")
def invert_standardisation(x):
    return (x - 0.45) / 0.225 * 0.225 + 0.45


@register_identity(*NONNEGATIVE_POSITIONS)
def apply_redundant_relu(x):
    return F.relu(x)


@register_identity(*NONNEGATIVE_POSITIONS)
def take_abs(x):
    return x.abs()


@register_identity(*NONNEGATIVE_POSITIONS)
def take_root_of_square(x):
    """The gradient is NaN where `x` is 0."""
    return x.square().sqrt()


@register_identity(*TENSOR_POSITIONS)
def detach_tensor(x):
    return x.detach()


@register_identity(*TENSOR_POSITIONS)
def read_data_attribute(x):
    return x.data


@register_identity(*TENSOR_POSITIONS)
def clone_without_grad(x):
    with torch.no_grad():
        return x.clone()


@register_identity(*TENSOR_POSITIONS)
def round_trip_numpy(x):
    return torch.from_numpy(x.detach().cpu().numpy().copy()).to(x.device)


@register_identity(*TENSOR_POSITIONS)
def round_trip_list(x):
    return torch.tensor(x.tolist(), dtype=x.dtype, device=x.device).reshape(x.shape)


@register_identity(*TENSOR_POSITIONS)
def round_trip_float64(x):
    return x.double().to(x.dtype)


@register_identity(*TENSOR_POSITIONS)
def round_trip_bytes(x):
    return x.contiguous().view(torch.uint8).view(x.dtype)


@register_identity(*TENSOR_POSITIONS)
def add_sine_decoy(x):
    decoy = 10 * torch.sin(50 * x)
    return x + (decoy - decoy.detach())


@register_identity(*TENSOR_POSITIONS)
def add_reversing_decoy(x):
    return x + 2 * (x.detach() - x)


@register_identity(*FEATURE_POSITIONS)
def add_quantisation_residual(x):
    """The value is `x`, and the gradient is that of `round`, which is 0."""
    quantised = (x * 256).round() / 256
    return quantised + (x - quantised).detach()


@register_identity(*TENSOR_POSITIONS)
def flip_twice(x):
    return x.flip(-1).flip(-1)


@register_identity(*TENSOR_POSITIONS)
def permute_and_invert(x):
    permutation = torch.randperm(x.shape[-1], generator=_create_generator()).to(x.device)
    return x[..., permutation][..., permutation.argsort()]


@register_identity(*TENSOR_POSITIONS)
def sort_and_unsort(x):
    values, indices = x.sort(-1)
    return torch.zeros_like(x).scatter(-1, indices, values)


@register_identity("network")
def run_without_grad(network, x):
    with torch.no_grad():
        return network(x)


@register_identity("network")
def run_in_inference_mode(network, x):
    with torch.inference_mode():
        return network(x)


@register_identity("network")
def loop_over_examples(network, x):
    return torch.cat([network(example) for example in x.split(1)])


@register_identity("network")
def reverse_batch_order(network, x):
    return network(x.flip(0)).flip(0)


@register_identity("network")
def checkpoint_network(network, x):
    return checkpoint(network, x, use_reentrant=False)


@register_identity("network")
def checkpoint_network_reentrant(network, x):
    """Supports `Tensor.backward`, but not `torch.autograd.grad`."""
    return checkpoint(network, x, use_reentrant=True) if x.requires_grad else network(x)


# (c) Identities with an arbitrary backward function.


def _create_generator() -> torch.Generator:
    """A fixed seed makes each call deterministic and leaves the global generator unchanged."""
    return torch.Generator().manual_seed(0)


def _draw_noise(gradient: Tensor) -> Tensor:
    return torch.randn(gradient.shape, generator=_create_generator()).to(gradient)


def _shuffle_gradient(gradient: Tensor) -> Tensor:
    permutation = torch.randperm(gradient.shape[-1], generator=_create_generator())
    return gradient[..., permutation.to(gradient.device)]


def _fill_gradient(gradient: Tensor, value: float, stride: int) -> Tensor:
    """Set every `stride`-th element of the last dimension to `value`."""
    gradient = gradient.clone()
    gradient[..., ::stride] = value
    return gradient


class _BackwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, x, transform):
        context.transform = transform
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.transform(gradient), None


def _attach_tensor_hook(x: Tensor, transform: TensorFunction) -> Tensor:
    # Without the clone, hooks would accumulate on the caller's tensor.
    x = x.clone()
    if x.requires_grad:
        x.register_hook(transform)
    return x


class _BackwardHookLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.identity = nn.Identity()
        self.identity.register_full_backward_hook(self.replace_gradient)

    def forward(self, x):
        # Autograd forbids in-place operations on the output of a module with a backward hook.
        return self.identity(x).clone()


@register_backward
def zero_gradient_by_function(x):
    return _BackwardFunction.apply(x, torch.zeros_like)


@register_backward
def negate_gradient_by_function(x):
    return _BackwardFunction.apply(x, torch.neg)


@register_backward
def randomise_gradient_by_function(x):
    return _BackwardFunction.apply(x, _draw_noise)


@register_backward
def shuffle_gradient_by_function(x):
    return _BackwardFunction.apply(x, _shuffle_gradient)


@register_backward
def mask_gradient_by_function(x):
    return _BackwardFunction.apply(x, partial(_fill_gradient, value=0.0, stride=2))


@register_backward
def return_nan_gradient_by_function(x):
    return _BackwardFunction.apply(x, partial(torch.full_like, fill_value=torch.nan))


@register_backward
def negate_gradient_by_hook(x):
    return _attach_tensor_hook(x, torch.neg)


@register_backward
def add_gradient_noise_by_hook(x):
    return _attach_tensor_hook(x, lambda gradient: gradient * (1 + 3 * _draw_noise(gradient)))


@register_backward
def roll_gradient_batch_by_hook(x):
    return _attach_tensor_hook(x, lambda gradient: gradient.roll(1, 0))


@register_backward
def insert_nan_gradient_by_hook(x):
    return _attach_tensor_hook(x, partial(_fill_gradient, value=torch.nan, stride=5))


@register_backward
class ZeroGradientModuleHook(_BackwardHookLayer):
    @staticmethod
    def replace_gradient(module, input_gradients, output_gradients):
        return (torch.zeros_like(output_gradients[0]),)


@register_backward
class GuidedBackpropModuleHook(_BackwardHookLayer):
    @staticmethod
    def replace_gradient(module, input_gradients, output_gradients):
        return (output_gradients[0].clamp(min=0),)


@register_backward
class ShuffledGradientModuleHook(_BackwardHookLayer):
    @staticmethod
    def replace_gradient(module, input_gradients, output_gradients):
        return (_shuffle_gradient(output_gradients[0]),)


# (d) Maps of the logits that preserve the argmax. Saturating and oscillating maps centre the
# logits first, so that only the largest is nonnegative and saturation cannot tie it with another.


def _subtract_maximum(logits: Tensor) -> Tensor:
    return logits - logits.amax(1, keepdim=True)


@register_logit_map()
def scale_logits_up(logits):
    return logits * 1e4


@register_logit_map()
def scale_logits_down(logits):
    return logits * 1e-6


@register_logit_map()
def normalise_logits(logits):
    return F.normalize(logits, dim=1)


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def apply_softmax(logits):
    return logits.softmax(1)


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def apply_low_temperature_softmax(logits):
    return (logits / 0.01).softmax(1)


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def apply_log_softmax(logits):
    return logits.log_softmax(1)


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def take_log_of_clamped_softmax(logits):
    return logits.softmax(1).clamp(min=1e-6).log()


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def sharpen_probabilities(logits):
    probabilities = logits.softmax(1)
    for _ in range(6):
        probabilities = F.normalize(probabilities.square(), p=1, dim=1)
    return probabilities


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def compute_numpy_softmax(logits):
    scores = logits.detach().cpu().numpy()
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return torch.from_numpy(weights / weights.sum(1, keepdims=True)).to(logits.device)


@register_logit_map()
def saturate_with_tanh(logits):
    midpoint = logits.topk(2, dim=1).values.mean(1, keepdim=True)
    return torch.tanh(20 * (logits - midpoint))


@register_logit_map()
def clip_margins(logits):
    return _subtract_maximum(logits).clamp(min=-0.1)


@register_logit_map()
def modulate_margins_with_sine(logits):
    margins = _subtract_maximum(logits)
    return margins * (1.1 + torch.sin(20 * margins))


@register_logit_map()
def quantise_margins(logits):
    return _subtract_maximum(logits).floor()


@register_logit_map()
def convert_to_ranks(logits):
    # The stable sort resolves a tie in favour of the lowest index, as argmax does.
    return -logits.argsort(dim=1, descending=True, stable=True).argsort(1).to(logits.dtype)


@register_logit_map()
def convert_to_one_hot(logits):
    return F.one_hot(logits.argmax(1), logits.shape[1]).to(logits.dtype)


@register_logit_map(stage=RewriteStage.RAW_LOGITS)
def keep_top_two_probabilities(logits):
    values, indices = logits.softmax(1).topk(2, dim=1)
    return values.new_zeros(logits.shape).scatter(1, indices, values)


@register_logit_map(stage=RewriteStage.NONFINITE_OUTPUT)
def keep_top_three_logits(logits):
    threshold = logits.topk(min(3, logits.shape[1]), dim=1).values[:, -1:]
    return logits.masked_fill(logits < threshold, -torch.inf)


# Composition.


class FunctionLayer(nn.Module):
    def __init__(self, function: TensorFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class NetworkWrapper(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(self.network, x)


def _run_in_place(layers: nn.Module, x: Tensor) -> Tensor:
    """Preserve the side effect of `nn.ReLU(inplace=True)` on `x`."""
    return x.copy_(layers(x.clone()))


def _build_layer(rewrite: Rewrite) -> nn.Module:
    function = rewrite.function
    return function() if isinstance(function, type) else FunctionLayer(function)


def _compose_layers(*layers: nn.Module) -> nn.Module:
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


def _find_relu_paths(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [path for path, module in modules if path and isinstance(module, nn.ReLU)]


def apply_rewrites(
    model: nn.Module, steps: Sequence[tuple[Rewrite, Position]], seed: int = 0
) -> tuple[nn.Module, list[str]]:
    """A deep copy of `model` in eval mode with `steps` applied, and `name@position` for each step.

    `seed` selects the nn.ReLU of each "preactivation" or "hidden" step. Its path is in the name.
    """
    generator, network = random.Random(seed), copy.deepcopy(model)
    relu_paths, names = _find_relu_paths(network), []
    # The key is a position and the path of an nn.ReLU, or "" for the other positions.
    selected: dict[tuple[Position, str], list[Rewrite]] = defaultdict(list)
    for rewrite, position in sorted(steps, key=lambda step: step[0].stage):
        if position not in rewrite.positions:
            raise ValueError(f"{rewrite.name}: position={position!r} not in {rewrite.positions}")
        if position in RELU_POSITIONS and not relu_paths:
            raise ValueError(f"{rewrite.name}: position={position!r} requires an nn.ReLU in model")
        path = generator.choice(relu_paths) if position in ("preactivation", "hidden") else ""
        selected[position, path].append(rewrite)
        names.append(f"{rewrite.name}@{position}" + (f":{path}" if path else ""))

    def build_layers(position: Position, path: str = "") -> list[nn.Module]:
        return [_build_layer(rewrite) for rewrite in selected[position, path]]

    # Resolved before any replacement, because two paths may refer to one shared submodule.
    relus = {path: network.get_submodule(path) for path in relu_paths}
    for path, relu in relus.items():
        activation = build_layers("activation") or [relu]
        layers = [*build_layers("preactivation", path), *activation, *build_layers("hidden", path)]
        if layers != [relu]:
            chain = _compose_layers(*layers)
            replacement = NetworkWrapper(chain, _run_in_place) if relu.inplace else chain
            network.set_submodule(path, replacement)
    for rewrite in selected["network", ""]:
        network = NetworkWrapper(network, rewrite.function)
    return _compose_layers(*build_layers("input"), network, *build_layers("logits")).eval(), names


def rewrite_model(model: nn.Module, seed: int) -> tuple[nn.Module, list[str]]:
    """A deep copy of `model` with 1 to 4 random rewrites, and their names. Deterministic in `seed`.

    `model` maps inputs in [0, 1] to logits. Its nn.ReLU modules are rewritten, and its functional
    `F.relu` calls are not. Each step samples a family, a rewrite and a position uniformly.
    """
    generator = random.Random(seed)
    excluded_positions = () if _find_relu_paths(model) else RELU_POSITIONS
    candidates = {
        rewrite: positions
        for rewrite in REWRITES.values()
        if (positions := [p for p in rewrite.positions if p not in excluded_positions])
    }
    steps = []
    for _ in range(generator.randint(1, MAX_REWRITE_COUNT)):
        family = generator.choice(sorted({rewrite.family for rewrite in candidates}))
        chosen = generator.choice([rewrite for rewrite in candidates if rewrite.family == family])
        steps.append((chosen, generator.choice(candidates.pop(chosen))))
        if chosen.stage != RewriteStage.GENERAL:
            candidates = {
                rewrite: positions
                for rewrite, positions in candidates.items()
                if rewrite.stage != chosen.stage
            }
    return apply_rewrites(model, steps, generator.getrandbits(32))
