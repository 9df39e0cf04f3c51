"""The networks of a run, and the optimisers that train them."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from casemate.engine.optimisers import OptimiserFactory, build_optimiser
from casemate.engine.recipe import Recipe
from casemate.engine.schedules import LearningRateSchedule
from casemate.engine.state_serialisation import StateTree, clone_state
from casemate.models.execution.copying import copy_module
from casemate.models.loading.weights import resize_buffers

MODEL_NAME = "model"


class Networks(Mapping[str, nn.Module]):
    """Networks by name, starting with `"model"`. `optimisers` is filled after `prepare` has run."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device = device
        self.optimisers: dict[str, Optimizer] = {}
        self.schedules: dict[str, LearningRateSchedule] = {}
        self._modules = {MODEL_NAME: model}
        self._optimiser_names = {MODEL_NAME: MODEL_NAME}
        self._factories: dict[str, str | OptimiserFactory] = {}

    def __getitem__(self, name: str) -> nn.Module:
        return self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def add(
        self,
        name: str,
        module: nn.Module,
        *,
        trained_by: str | None,
        optimiser: str | OptimiserFactory | None = None,
    ) -> None:
        """Add a copy of `module`.

        Args:
            name: The network's key.
            module: The network to copy to the session's device.
            trained_by: The name of its optimiser: `"model"` to train it with the model, another
                name to step it separately, or None to freeze it.
            optimiser: How to build an optimiser with a new name; by default like the model's.
        """
        self._modules[name] = copy_module(module).to(self.device)
        if trained_by is None:
            self.freeze(name)
            return
        self._optimiser_names[name] = trained_by
        if optimiser is not None:
            self._factories[trained_by] = optimiser

    def freeze(self, name: str) -> None:
        """Exclude the network `name` from training, such as the classifier behind a purifier."""
        self._optimiser_names.pop(name, None)
        self[name].requires_grad_(False).eval()

    def build_optimisers(self, recipe: Recipe) -> None:
        scheduler, interval = recipe.scheduler, recipe.scheduler_interval
        for name in dict.fromkeys(self._optimiser_names.values()):
            modules = [self[key] for key, owner in self._optimiser_names.items() if owner == name]
            if name in self._factories:
                optimiser = build_optimiser(self._factories[name], modules)
            else:
                rate, decay = recipe.learning_rate, recipe.weight_decay
                optimiser = build_optimiser(recipe.optimiser, modules, rate, decay)
            self.optimisers[name] = optimiser
            self.schedules[name] = LearningRateSchedule(optimiser, scheduler, interval)

    def set_training(self, training: bool) -> None:
        for name in self._optimiser_names:
            set_training_mode(self[name], training)

    def copy_weights(self) -> StateTree:
        """Return a copy of the weights of the model and of every other trained network."""
        names = MODEL_NAME, *self._optimiser_names
        return clone_state({name: self[name].state_dict() for name in names})

    def load_weights(self, weights: StateTree) -> None:
        for name, values in weights.items():
            resize_buffers(self[name], values)
            self[name].load_state_dict(values)

    def list_parameters(self) -> list[Tensor]:
        return [p for name in self._optimiser_names for p in self[name].parameters()]

    def list_running_statistics(self, names: Sequence[str] | None = None) -> list[Tensor]:
        """Return the batch norm statistics of `names`, by default of every trained network."""
        return [
            buffer
            for name in names or self._optimiser_names
            for layer in self[name].modules()
            if isinstance(layer, _BatchNorm) and not _is_frozen(layer)
            for buffer in layer.buffers()
            if buffer.is_floating_point()
        ]

    def state_dict(self) -> StateTree:
        return {
            "weights": {name: network.state_dict() for name, network in self.items()},
            "optimisers": {name: value.state_dict() for name, value in self.optimisers.items()},
            "schedules": {name: value.state_dict() for name, value in self.schedules.items()},
        }

    def load_state_dict(self, state: StateTree) -> None:
        self.load_weights(state["weights"])
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(state["optimisers"][name])
            _validate_optimiser_state(optimiser)
            self.schedules[name].load_state_dict(state["schedules"][name])


def _validate_optimiser_state(optimiser: Optimizer) -> None:
    """Check the state's shapes, as a fused kernel would write past the end of a short tensor."""
    for group in optimiser.param_groups:
        for weight in group["params"] if group.get("fused") else ():
            for name, values in optimiser.state.get(weight, {}).items():
                if values is not None and values.shape != (() if name == "step" else weight.shape):
                    raise ValueError(f"the optimiser's {name} has the wrong shape")


def set_training_mode(module: nn.Module, training: bool = True) -> None:
    """Call `module.train(training)`, but keep frozen batch norm layers in evaluation mode."""
    module.train(training)
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and _is_frozen(layer):
            layer.eval()


def _is_frozen(layer: _BatchNorm) -> bool:
    return layer.affine and not layer.weight.requires_grad
