"""Copies of a user's classifier as the branches of a larger network."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, get_args, get_type_hints

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from casemate.data.batch import Batch
from casemate.defenses.pipeline.base_model import BaseModelWrapper
from casemate.errors import CasemateError, require_choice
from casemate.models.classifier import Classifier
from casemate.models.execution.modules import get_weight_device
from casemate.models.execution.state import hook_layers
from casemate.models.interface.outputs import OutputAdapter, Selector
from casemate.runtime.randomness import Randomness

OUTPUT_KINDS = get_args(get_type_hints(OutputAdapter)["kind"])
WEIGHTED_LAYERS = (nn.Linear, _ConvNd)
PROBE_COUNT = 8
LARGE_INPUT_VALUES, MAX_INPUT_VALUES = 2**16, 2**24


class Branch(BaseModelWrapper):
    """A classifier whose output is converted to logits.

    The output kind is saved with the weights, as detection could differ after they change.
    """

    form_number: Tensor

    def __init__(self, model: nn.Module, select: Selector | None, sample: Batch) -> None:
        super().__init__(model, None, select)
        self.training = model.training
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                BaseModelWrapper.forward(self.eval(), sample.x, sample.lengths)
        classifier = Classifier(model, sample, select=select)
        kind = classifier.adapter.kind
        self.class_count, self._adapter = classifier.class_count, OutputAdapter(kind)
        kind_index = torch.tensor(OUTPUT_KINDS.index(kind), device=sample.device)
        self.register_buffer("form_number", kind_index)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return self._adapter.compute_logits(partial(super().forward, x, lengths), len(x))

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        require_choice("The stored form_number", int(self.form_number), range(len(OUTPUT_KINDS)))
        self._adapter = OutputAdapter(OUTPUT_KINDS[int(self.form_number)])


class MultiBranchModel(nn.Module, ABC):
    """Several classifiers of the same inputs, whose outputs `combine_logits` merges."""

    def __init__(self, branches: list[nn.Module]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        self.training = self.branches.training = branches[0].training
        self._active_index: int | None = None

    @abstractmethod
    def combine_logits(self, logits: Tensor) -> Tensor:
        """Reduce `logits` from (examples, branches, classes) to (examples, classes)."""

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        if self._active_index is not None:
            return self.branches[self._active_index](x, lengths)
        # Cloned, as a branch may modify its input in place.
        logits = [branch(x.clone(), lengths) for branch in self.branches]
        return self.combine_logits(torch.stack(logits, 1))

    @contextmanager
    def use_branch(self, index: int | None) -> Iterator[None]:
        """Run only branch `index` within the context, or all branches if it is None."""
        previous, self._active_index = self._active_index, index
        try:
            yield
        finally:
            self._active_index = previous

    @classmethod
    def find_in(cls, module: nn.Module) -> Self:
        """Return the outermost instance of this class in `module`, which may be a pipeline."""
        for submodule in module.modules():
            if isinstance(submodule, cls):
                return submodule
        raise CasemateError(f"The model contains no {cls.__name__}; let `harden` build one.")


def build_probe_batch(module: nn.Module, shape: tuple[int, ...]) -> Batch:
    """Return random inputs of `shape` for tracing `module`, as a stored run has no data."""
    if not shape:
        raise CasemateError("This method needs numeric inputs, not text; choose another method.")
    if min(shape) < 1 or math.prod(shape) > MAX_INPUT_VALUES:
        raise CasemateError(
            f"Inputs have shape {shape}; expected 1 to {MAX_INPUT_VALUES:,} values."
        )
    count = PROBE_COUNT if math.prod(shape) <= LARGE_INPUT_VALUES else 2
    x = Randomness(0).uniform(torch.empty(count, *shape))
    batch = Batch.of(x, torch.zeros(count, dtype=torch.long), torch.full((count,), shape[-1]))
    return batch.to(get_weight_device(module) or x.device)


def trace_completion_order(module: nn.Module, run: Callable[[], object]) -> dict[str, int]:
    """Map each submodule name in `module` to the batch size of its last output during `run`.

    Names are in order of first completion. The size is 0 for an output that is not a batch.
    """
    names = {submodule: name for name, submodule in module.named_modules()}
    batch_sizes: dict[str, int] = {}

    def record_output(layer: nn.Module, _: object, output: object) -> None:
        batch_sizes[names[layer]] = len(output) if isinstance(output, Tensor) and output.ndim else 0

    with hook_layers(names, record_output), torch.no_grad():
        run()
    return batch_sizes
