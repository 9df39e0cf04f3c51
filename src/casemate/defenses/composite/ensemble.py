"""An ensemble of classifiers that averages their probabilities."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from annotated_types import Interval
from torch import Tensor, nn

from casemate.defenses.composite.base import Assembly
from casemate.defenses.composite.branches import Branch, MultiBranchModel, build_probe_batch
from casemate.engine.optimisers import list_trainable_parameters
from casemate.models.execution.copying import copy_module
from casemate.models.interface.outputs import compute_log_mean_probabilities

MAX_MEMBERS = 16
# Relative to a layer's standard deviation: it separates the members without undoing training.
JITTER = 0.05


class EnsembleModel(MultiBranchModel):
    """An ensemble whose logits are the logarithms of its members' mean probabilities."""

    def combine_logits(self, logits: Tensor) -> Tensor:
        return compute_log_mean_probabilities(logits)


@dataclass(frozen=True, kw_only=True)
class EnsembleSpec(Assembly):
    """An ensemble of the classifier and `members` - 1 perturbed or reinitialised copies."""

    id: ClassVar[str] = "ensemble"

    members: Annotated[int, Interval(ge=2, le=MAX_MEMBERS)] = 3

    @property
    def copy_count(self) -> int:
        return self.members

    def around(self, module: nn.Module, shape: tuple[int, ...], *, trained: bool) -> nn.Module:
        first = Branch(module, self.select, build_probe_batch(module, shape))
        others = [copy_module(first) for _ in range(1, self.members)]
        with torch.no_grad():
            for weight in list_trainable_parameters(others):
                if weight.ndim > 1 and weight.numel() > 1:
                    weight.copy_(_perturb_weight(weight) if trained else _shuffle_weight(weight))
        return EnsembleModel([first, *others])


def _perturb_weight(weight: Tensor) -> Tensor:
    return weight + JITTER * weight.std() * torch.randn_like(weight)


def _shuffle_weight(weight: Tensor) -> Tensor:
    """Permute `weight`, which resamples it from the model's own initial distribution."""
    order = torch.randperm(weight.numel(), device=weight.device)
    return weight.flatten()[order].view(weight.shape)
