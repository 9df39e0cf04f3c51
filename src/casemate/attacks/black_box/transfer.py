"""Transfer attack: adversarial inputs computed on surrogate models."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from casemate.attacks.base import Attack, Knowledge
from casemate.attacks.gradient.fgsm_variants import MiFgsm
from casemate.attacks.problem import Problem
from casemate.attacks.surrogate.ranking import select_surrogate
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.models.execution.copying import copy_module
from casemate.models.execution.modules import Model, as_module, get_weight_device
from casemate.models.interface.wrapped_models import resolve_model_io
from casemate.models.model_io import ModelIO
from casemate.models.surrogate.fast_copy import open_fast_copy
from casemate.registry import register
from casemate.runtime.constraints import NonNegativeFloat, PositiveInt
from casemate.threats.base import ContinuousRegion

SAMPLE_SIZE = 8


@register("attack", "transfer", paper="Dong et al. 2018", cost="steps gradients of each surrogate")
@dataclass(frozen=True, kw_only=True)
class Transfer(Attack):
    """MI-FGSM on the mean logits of surrogate models. The target model is never queried.

    Args:
        surrogates: One or more models with the target's inputs and classes. A model from
            `harden` or `load` keeps its own mean and std.
        steps: Number of steps.
        step_size: Step size as a fraction of the budget; by default 2.5 / steps.
        momentum: Decay factor of the accumulated gradient.
    """

    knowledge: ClassVar[Knowledge] = "transfer"

    surrogates: Model | Sequence[Model]
    steps: PositiveInt = 20
    step_size: NonNegativeFloat | None = None
    momentum: NonNegativeFloat = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._list_modules():
            raise CasemateError("surrogates must contain at least one model, got none.")

    def run(self, problem: Problem) -> Tensor:
        problem.region_as(ContinuousRegion)
        region = problem.region.select(slice(0, SAMPLE_SIZE))
        sample = region.batch
        models = [build_transfer_classifier(m, problem.model, sample) for m in self._list_modules()]

        def compute_mean_logits(x: Tensor, lengths: Tensor | None = None) -> Tensor:
            batch = Batch.of(x, sample.targets.new_zeros(len(x)), lengths)
            return torch.stack([model.logits(batch) for model in models]).mean(0)

        with ExitStack() as stack:
            copies = [stack.enter_context(open_fast_copy(model, sample)) for model in models]
            models = [select_surrogate(model, region) for model in copies]
            chunk = min(filter(None, (model.chunk_size for model in models)), default=None)
            ensemble = Classifier(compute_mean_logits, sample).replace_chunk_size(chunk)
            # A point that barely fools a surrogate seldom transfers, so there is no early stop.
            attack = MiFgsm(
                steps=self.steps, step_size=self.step_size, momentum=self.momentum, stop_early=False
            )
            return attack.run(problem.replace_model(ensemble))

    def _list_modules(self) -> list[nn.Module]:
        models = self.surrogates
        if isinstance(models, Sequence | nn.ModuleList) and not isinstance(models, str):
            return [as_module(model) for model in models]
        return [as_module(models)]


def build_transfer_classifier(
    module: nn.Module, target_model: Classifier, sample: Batch
) -> Classifier:
    """Wrap the surrogate `module` as a classifier with the preprocessing of `target_model`."""
    if get_weight_device(module) not in (None, sample.device):
        module = copy_module(module).to(sample.device)
    model_io = resolve_model_io(module, sample)
    prepare = target_model.prepare if model_io == ModelIO() else model_io.prepare
    surrogate = Classifier(module, sample, prepare=prepare, select=model_io.select)
    if surrogate.class_count != target_model.class_count:
        raise CasemateError(
            f"A surrogate has {surrogate.class_count} classes and the model has "
            f"{target_model.class_count}; give surrogates for the same task."
        )
    return surrogate
