"""Two heads on one trunk, and a small network that merges their logits."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from casemate.defenses.composite.base import Assembly
from casemate.defenses.composite.branches import (
    WEIGHTED_LAYERS,
    Branch,
    MultiBranchModel,
    build_probe_batch,
    trace_completion_order,
)
from casemate.errors import CasemateError
from casemate.models.execution.copying import copy_module
from casemate.models.execution.modules import get_weight_device, get_weight_dtype
from casemate.models.execution.state import freeze_module
from casemate.runtime.constraints import UnitFloat

MERGER_FILTERS, MERGER_UNITS = 8, 32


class TwoHeadModel(MultiBranchModel):
    """Two complete classifiers, `main` and `second`, that share their trunk layers.

    This supports any architecture, including skip connections, but runs the trunk twice.
    """

    def __init__(self, main: Branch, second: nn.Module) -> None:
        super().__init__([main, second])
        correction = nn.Linear(MERGER_UNITS, main.class_count)
        for weight in correction.parameters():
            nn.init.zeros_(weight)
        across_heads = nn.Conv1d(2, MERGER_FILTERS, 1)
        across_classes = nn.Linear(MERGER_FILTERS * main.class_count, MERGER_UNITS)
        merger = nn.Sequential(across_heads, nn.ReLU(), nn.Flatten(), across_classes, correction)
        self.merger = merger.to(get_weight_device(main), get_weight_dtype(main))
        self.merger.train(self.training)

    def combine_logits(self, logits: Tensor) -> Tensor:
        """Return the mean of the heads plus a learned correction, initially zero."""
        centred = logits - logits.mean(2, keepdim=True)
        return centred.mean(1) + self.merger(centred.to(get_weight_dtype(self.merger)))


@dataclass(frozen=True, kw_only=True)
class TwoHeadSpec(Assembly):
    """The classifier, with a copy of its later layers as a second head.

    Attributes:
        trunk: The fraction of the convolutional and linear layers that the heads share.
    """

    id: ClassVar[str] = "second-head"

    trunk: UnitFloat = 0.35

    def around(self, module: nn.Module, shape: tuple[int, ...], *, trained: bool) -> nn.Module:
        sample = build_probe_batch(module, shape)
        main = Branch(module, self.select, sample)
        with freeze_module(main):
            names = trace_completion_order(main, partial(main, sample.x, sample.lengths))
        layers = [(name, main.get_submodule(name)) for name in names]
        weighted = [i for i, (_, layer) in enumerate(layers) if isinstance(layer, WEIGHTED_LAYERS)]
        if len(weighted) < 2:
            raise CasemateError(
                "A second head needs a model with at least two convolutional or linear layers, "
                f"got {len(weighted)}."
            )
        shared_count = min(max(1, round(self.trunk * len(weighted))), len(weighted) - 1)
        second = copy_module(main)
        for name, layer in layers[: weighted[shared_count]]:
            second.set_submodule(name, layer)
        return TwoHeadModel(main, second)
