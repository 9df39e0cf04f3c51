"""SSP: an attack on hidden features, which needs neither labels nor predictions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from casemate.attacks.base import Attack
from casemate.attacks.goals import Goal, Target
from casemate.attacks.gradient.pgd import Pgd
from casemate.attacks.problem import Problem, UnsupportedProblemError
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.execution.copying import copy_module
from casemate.models.execution.modules import get_weight_device, get_weight_dtype
from casemate.models.execution.state import freeze_module
from casemate.models.observation import Observation
from casemate.models.surrogate.bpda import resolve_gradient
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.runtime.rows import flatten_examples
from casemate.threats.base import ContinuousRegion


@register("attack", "ssp", paper="Naseer et al. 2020", cost="steps gradients of the features")
@dataclass(frozen=True, kw_only=True)
class Ssp(Attack):
    """Move hidden features as far as possible from those of the clean input, using no labels.

    The paper uses VGG-16 up to conv3_3. The default here is a middle layer of the attacked model.

    Args:
        steps: Number of steps from a random start.
        step_size: Step size as a fraction of the budget; by default 2.5 / steps.
        network: Another module to take features from. It receives the inputs unchanged.
        layer: Name of the layer whose output is the features; "" for the network's own output.
    """

    steps: PositiveInt = 100
    step_size: NonNegativeFloat | None = None
    network: nn.Module | None = None
    layer: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.network, nn.Module | None):
            raise CasemateError(f"network must be an nn.Module, got {self.network!r:.60}.")
        if not isinstance(self.layer, str | None):
            raise CasemateError(f"layer must be a name from named_modules(), got {self.layer!r}.")

    def run(self, problem: Problem) -> Tensor:
        region = problem.region_as(ContinuousRegion)
        if isinstance(problem.goal, Target):
            raise UnsupportedProblemError("it uses no labels, so it cannot aim at a class")
        x, network = region.batch.x, self.network
        if network is not None:
            placement = get_weight_device(network), get_weight_dtype(network)
            if placement != (x.device, x.dtype):
                network = copy_module(network).to(x.device, x.dtype)
        extract_features = replace(self, network=network).extract_features
        goal = _MaximiseFeatureDistance(extract_features, x.new_zeros(len(x), 1))
        with freeze_module(problem.model.module if network is None else network):
            clean = problem.replace_goal(goal).value(region.origin, exact=False).outputs
            pgd = Pgd(steps=self.steps, step_size=self.step_size, keep_best=False)
            return pgd.run(problem.replace_goal(replace(goal, reference=clean)))

    def extract_features(self, model: Classifier, batch: Batch) -> Tensor:
        """Return flat, differentiable features of `batch`, from `network` or else from `model`."""
        if self.network is None:
            module, call = model.module, partial(model.logits, batch)
        else:
            module, call = self.network, partial(self.network, batch.x.clone())
        if self.layer is not None:
            output = _capture_layer_output(module, self.layer, call)
            return flatten_examples(output).to(batch.x.dtype)
        layers = capture_layer_inputs(module, batch, call)
        return flatten_examples(layers[(len(layers) - 1) // 2])


@dataclass(frozen=True, eq=False)
class _MaximiseFeatureDistance(Goal):
    extract_features: Callable[[Classifier, Batch], Tensor]
    reference: Tensor

    def observe(self, model: Classifier, batch: Batch, exact: bool) -> Tensor:
        return self.extract_features(model, batch)

    def loss(self, outputs: Tensor) -> Tensor:
        return (outputs - self.reference).square().mean(1)

    def reached(self, outputs: Tensor) -> Tensor:
        return torch.zeros(len(outputs), dtype=torch.bool, device=outputs.device)


def capture_layer_inputs(
    module: nn.Module, batch: Batch, call: Callable[[], Tensor]
) -> list[Tensor]:
    """Return the inputs of the convolutional and linear layers of `module` during `call`."""
    observation = Observation(batch.x, batch.lengths, lambda *_: call(), module, resolve_gradient)
    observation.logits  # noqa: B018  The model's own errors must not be caught below.
    try:
        return observation.layers
    except CasemateError as error:
        raise UnsupportedProblemError(
            "it reads hidden features, and the model shows no convolutional or linear layer with "
            "a row for each input"
        ) from error


def _capture_layer_output(module: nn.Module, layer: str, call: Callable[[], object]) -> Tensor:
    # Wrappers prefix the module names of the user's model.
    modules = dict(module.named_modules())
    names = [name for name in modules if f".{name}".endswith(f".{layer}")]
    outputs: list[Tensor] = []

    def record_output(_: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor):
            outputs.append(resolve_gradient(output).clone())  # The next layer may work in place.

    if names:
        with modules[min(names, key=len)].register_forward_hook(record_output):
            call()
    if not outputs:
        raise CasemateError(f"No layer {layer!r} runs and returns a tensor; see named_modules().")
    return outputs[0]
