"""A network for the rows of a table, which takes each column in its own units."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from casemate.data.examples import Examples
from casemate.data.tabular.schemas import TableSchema
from casemate.models.architectures.common import require_rank
from casemate.models.architectures.small import Mlp
from casemate.registry import register

MAX_FIT_ROWS = 20_000


class ColumnScale(nn.Module):
    """Imputes NaN, scales each of `width` columns robustly, and compresses their tails."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))

    def fit_statistics(self, x: Tensor, fill: Tensor | None = None) -> None:
        """Fit to the rows `x`. `fill` replaces missing values; by default it is the median."""
        centre = x.median(0).values if fill is None else fill.to(x)
        distance = (x - centre).abs()
        # The median distance ignores outliers, but is zero where most rows agree.
        spread = distance.where(distance > 0, torch.nan).nanmedian(0).values.nan_to_num(1.0)
        self.centre.copy_(centre)
        self.spread.copy_(spread)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.centre) / self.spread).nan_to_num().asinh()


@register("model", "table-mlp", modalities=("table",), cost="0.1 M multiply-adds at 200 columns")
class TableMlp(nn.Module):
    """A fully connected network that scales each column itself, by the training rows.

    Args:
        depth: Hidden layers.
        width: Units in each hidden layer.
    """

    def __init__(
        self, input_shape: Sequence[int], classes: int, *, depth: int = 2, width: int = 256
    ) -> None:
        super().__init__()
        require_rank("table-mlp", input_shape, 1, "rows", "flatten them, or use the model 'mlp'")
        self.scale = ColumnScale(input_shape[0])
        mlp = Mlp(input_shape, classes, depth=depth, width=width)
        self.layers = nn.Sequential(*(p for p in mlp if isinstance(p, nn.Linear | nn.ReLU)))

    def fit_scaler(self, train: Examples) -> None:
        """Fit the scale of each column to `train`. `harden` calls this on a new model."""
        schema = train.schema
        fill = schema.encode_fill() if isinstance(schema, TableSchema) else None
        self.scale.fit_statistics(train.spread(min(len(train), MAX_FIT_ROWS)).x, fill)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.scale(x))
